#include "headrace/serving/detail/export_schema.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <system_error>

#include "headrace/base/detail/hash.h"
#include "headrace/base/error.h"
#include "headrace/checkpoint/detail/json.h"
#include "headrace/checkpoint/detail/seal.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Names = std::vector<std::string>;

constexpr int kSchemaVersion = 1;
// In the order of Coercion::Kind.
constexpr std::array kKinds{"id", "number", "time", "vector"};

// JSON has no number for "inf", "-inf" and "nan", so these are text.
double parse_number(const Json& json) {
  if (json == "inf") return INFINITY;
  if (json == "-inf") return -INFINITY;
  if (json == "nan") return NAN;
  return json.get<double>();
}

std::vector<double> parse_numbers(const Json& json) {
  std::vector<double> numbers;
  for (const Json& number : json) numbers.push_back(parse_number(number));
  return numbers;
}

template <class T>
std::optional<T> parse_optional(const Json& json) {
  if (json.is_null()) return std::nullopt;
  return json.get<T>();
}

std::optional<std::int64_t> parse_length(const Json& json) {
  if (json.is_number_float()) throw Error(json.dump(), " is not a length.");
  return parse_optional<std::int64_t>(json);
}

std::optional<Scalar> parse_default(const Json& json) {
  if (json.is_null()) return std::nullopt;
  if (json.is_object()) return json.at("text").get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned() && json.get<std::uint64_t>() > INT64_MAX)
    return json.get<std::uint64_t>();
  if (json.is_number_integer()) return json.get<std::int64_t>();
  return parse_number(json);
}

Field parse_field(const Json& json) {
  const auto* kind = std::ranges::find(kKinds, json.at("kind").get<std::string>());
  if (kind == kKinds.end()) throw Error("no kind is named ", json.at("kind").dump(), ".");
  return {.name = json.at("name").get<std::string>(),
          .default_value = parse_default(json.at("default")),
          .hash = json.at("hash").get<bool>(),
          .length = parse_length(json.at("length")),
          .max_length = parse_length(json.at("max_length")),
          .column = json.at("column").get<std::string>(),
          .split = parse_optional<std::string>(json.at("split")),
          .coercion = Coercion{.kind = static_cast<Coercion::Kind>(kind - kKinds.begin()),
                               .list = parse_optional<bool>(json.at("lists")),
                               .verbatim = json.at("verbatim").get<bool>(),
                               .round = json.at("round").get<bool>(),
                               .minimum = parse_number(json.at("minimum")),
                               .maximum = parse_number(json.at("maximum")),
                               .stored_units = json.at("stored_units").get<bool>()},
          .loose_name = json.at("loose_name").get<bool>()};
}

ExportSchema parse_schema(const Json& json) {
  if (json.at("version") != kSchemaVersion) {
    throw Error("its schema has version ", json.at("version").dump(), ", but this release reads ",
                kSchemaVersion, ". Upgrade Headrace.");
  }
  ExportSchema schema;
  FeatureSchema& features = schema.features;
  for (const Json& field : json.at("fields")) features.fields.push_back(parse_field(field));
  for (const Json& number : json.at("numbers")) {
    features.numbers.push_back(
        {number.at("field").get<std::string>(), parse_number(number.at("mean")),
         parse_number(number.at("deviation")), parse_numbers(number.at("boundaries")),
         parse_number(number.at("minimum")), parse_number(number.at("maximum"))});
  }
  for (const Json& vector : json.at("vectors")) {
    features.vectors.push_back({vector.at("field").get<std::string>(),
                                parse_numbers(vector.at("means")),
                                parse_numbers(vector.at("deviations"))});
  }
  json.at("times").get_to(features.times);
  for (const Json& cross : json.at("crosses"))
    features.crosses.push_back(
        {cross.at("name").get<std::string>(), cross.at("columns").get<Names>()});
  json.at("lookups").get_to(schema.lookups);
  json.at("histories").get_to(schema.histories);
  json.at("labels").get_to(schema.labels);
  return schema;
}

std::string read_file(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw CheckpointError("cannot read ", path.string(), ": ",
                          std::generic_category().message(errno),
                          ". Name the --output of `headrace export`.");
  }
  std::ostringstream content;
  content << file.rdbuf();
  return std::move(content).str();
}

[[noreturn]] void refuse_altered(const fs::path& path) {
  throw CheckpointError(path.string(),
                        " was altered or damaged: its checksum is wrong. Restore it from a copy.");
}

}  // namespace

ExportSchema parse_export_schema(std::string_view json) {
  try {
    return parse_schema(parse_json<Json>(json));
  } catch (const std::exception& error) {
    throw CheckpointError("cannot read the export's schema: ", error.what());
  }
}

ExportFiles read_export_files(const fs::path& folder) {
  const fs::path path = folder / "export.json";
  const std::string text = read_file(path);
  if (!has_intact_seal(text)) refuse_altered(path);
  ExportFiles files;
  std::string checksum;
  try {
    const Json json = parse_json<Json>(text);
    if (json.at("format") != "headrace.export") throw Error("it describes no export.");
    if (json.contains("module"))
      throw Error("it is from Trainer.export, and only hr.Predictor can make its model's inputs.");
    if (!json.contains("schema")) {
      throw Error(
          "it has no schema for C++ to read. Write it again with `headrace export FOLDER "
          "--output NEW_FOLDER`, where FOLDER is this export or its run.");
    }
    files.schema = parse_schema(json.at("schema"));
    json.at("model").get_to(checksum);
  } catch (const std::exception& error) {
    throw CheckpointError("cannot open ", path.string(), ": ", error.what());
  }
  files.onnx = read_file(folder / "model.onnx");
  if (to_hex(hash_text(files.onnx)) != checksum) refuse_altered(folder / "model.onnx");
  return files;
}

}  // namespace headrace
