// The only file that includes the JSON library, which is slow to compile.

#include "headrace/checkpoint/detail/table_manifest.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cfloat>
#include <charconv>
#include <fstream>
#include <nlohmann/json.hpp>
#include <span>
#include <system_error>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/checkpoint/detail/json.h"
#include "headrace/checkpoint/detail/seal.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;
// The order of tables and features is part of their declaration.
using Json = nlohmann::ordered_json;

constexpr const char* kFormat = "headrace.tables";
constexpr int kVersion = 2;

// The names of each enum's values, in the enum's order.
using Names = std::span<const char* const>;
constexpr std::array kPrecisions{"float32", "float16", "bfloat16", "int8"};
constexpr std::array kEvictions{"lru", "lfu"};
constexpr std::array kIdMappings{"hash", "modulo", "bounded"};
constexpr std::array kOptimizers{"sgd", "adagrad", "row_wise_adagrad", "adam", "ftrl", "proximal"};
constexpr std::array kPoolings{"sum", "mean", "sqrtn"};

template <class Enum>
Json enum_name(Enum value, Names names) {
  return names[static_cast<std::size_t>(value)];
}

template <class Enum>
Enum parse_enum(const Json& json, Names names) {
  const auto found = std::ranges::find(names, json.get<std::string>());
  if (found == names.end()) throw Error("nothing is named ", json.dump(), ".");
  return static_cast<Enum>(found - names.begin());
}

std::int64_t parse_count(const Json& json) {
  if (!json.is_number_unsigned() || json.get<std::uint64_t>() > INT64_MAX)
    throw Error(json.dump(), " is not a count.");
  return json.get<std::int64_t>();
}

std::optional<std::int64_t> parse_limit(const Json& json) {
  if (json.is_null()) return std::nullopt;
  return parse_count(json);
}

Json limit_to_json(std::optional<std::int64_t> limit) { return limit ? Json(*limit) : Json(); }

// Seeds and hashes are text, because JSON readers elsewhere would round them as numbers.
std::uint64_t parse_digits(const Json& json, int base) {
  const auto text = json.get<std::string>();
  const char* end = text.data() + text.size();
  std::uint64_t value = 0;
  const auto result = std::from_chars(text.data(), end, value, base);
  if (result.ec != std::errc() || result.ptr != end) throw Error(json.dump(), " is not a number.");
  return value;
}

using OptimizerSetting = std::pair<const char*, double Optimizer::*>;

std::vector<OptimizerSetting> settings_of(OptimizerKind kind) {
  const OptimizerSetting lr{"lr", &Optimizer::lr};
  const OptimizerSetting decay{"weight_decay", &Optimizer::weight_decay};
  const OptimizerSetting accumulator{"initial_accumulator", &Optimizer::initial_accumulator};
  const OptimizerSetting eps{"eps", &Optimizer::eps};
  switch (kind) {
    case OptimizerKind::kSgd:
      break;
    case OptimizerKind::kAdagrad:
    case OptimizerKind::kRowWiseAdagrad:
      return {lr, decay, accumulator, eps};
    case OptimizerKind::kAdam:
      return {lr, decay, {"beta1", &Optimizer::beta1}, {"beta2", &Optimizer::beta2}, eps};
    case OptimizerKind::kProximal:
      return {lr, decay, {"l2", &Optimizer::l2}, {"beta2", &Optimizer::beta2}, eps};
    case OptimizerKind::kFtrl:
      return {lr,
              decay,
              {"l1", &Optimizer::l1},
              {"l2", &Optimizer::l2},
              {"lr_power", &Optimizer::lr_power},
              accumulator};
  }
  return {lr, decay};
}

Json optimizer_to_json(const Optimizer& optimizer) {
  Json json;
  for (const auto& [key, member] : settings_of(optimizer.kind)) json[key] = optimizer.*member;
  json["kind"] = enum_name(optimizer.kind, kOptimizers);
  return json;
}

Optimizer parse_optimizer(const Json& json) {
  Optimizer optimizer{.kind = parse_enum<OptimizerKind>(json.at("kind"), kOptimizers)};
  for (const auto& [key, member] : settings_of(optimizer.kind))
    optimizer.*member = json.at(key).get<double>();
  return optimizer;
}

Json initializer_to_json(const Initializer& initializer) {
  const auto [distribution, center, spread] = initializer;
  if (distribution == Distribution::kNormal)
    return {{"std", spread}, {"mean", center}, {"kind", "normal"}};
  if (spread == 0) return {{"value", center}, {"kind", "constant"}};
  return {{"low", center - spread}, {"high", center + spread}, {"kind", "uniform"}};
}

Initializer parse_initializer(const Json& json) {
  const auto number = [&](const char* key) { return json.at(key).get<double>(); };
  const auto kind = json.at("kind").get<std::string>();
  if (kind == "normal") return {Distribution::kNormal, number("mean"), number("std")};
  if (kind == "constant") return {Distribution::kUniform, number("value"), 0};
  if (kind != "uniform") throw Error("no initializer is named ", kind, ".");
  return {Distribution::kUniform, (number("low") + number("high")) / 2,
          (number("high") - number("low")) / 2};
}

// The spill folder and the device belong to one machine, and are left out.
Json table_config_to_json(const TableConfig& config) {
  return {{"dim", config.dim},
          {"optimizer", optimizer_to_json(config.optimizer)},
          {"admit_after", config.admit_after},
          {"ttl_steps", limit_to_json(config.ttl_steps)},
          {"max_rows", limit_to_json(config.max_rows)},
          {"eviction", enum_name(config.eviction, kEvictions)},
          {"max_candidates", limit_to_json(config.max_candidates)},
          {"initializer", initializer_to_json(config.initializer)},
          {"dtype", enum_name(config.precision, kPrecisions)},
          {"fixed_rows", limit_to_json(config.fixed_rows)},
          {"id_mapping", enum_name(config.id_mapping, kIdMappings)},
          {"frozen", config.frozen},
          {"replicated", config.replicated ? Json(true) : Json()}};
}

TableConfig parse_table_config(const std::string& name, const Json& json) {
  TableConfig config{.name = name,
                     .dim = parse_count(json.at("dim")),
                     .optimizer = parse_optimizer(json.at("optimizer")),
                     .initializer = parse_initializer(json.at("initializer")),
                     .admit_after = parse_count(json.at("admit_after")),
                     .max_candidates = parse_limit(json.at("max_candidates")),
                     .ttl_steps = parse_limit(json.at("ttl_steps")),
                     .max_rows = parse_limit(json.at("max_rows")),
                     .eviction = parse_enum<Eviction>(json.at("eviction"), kEvictions),
                     .precision = parse_enum<Precision>(json.at("dtype"), kPrecisions),
                     .fixed_rows = parse_limit(json.at("fixed_rows")),
                     .id_mapping = parse_enum<IdMapping>(json.at("id_mapping"), kIdMappings),
                     .frozen = json.at("frozen").get<bool>(),
                     .replicated = json.at("replicated") == true};
  validate(config);
  return config;
}

Json feature_to_json(const FeatureConfig& config) {
  const auto pooling = [](std::optional<Pooling> value) {
    return value ? enum_name(*value, kPoolings) : Json();
  };
  return {{"table", config.table},
          {"pooling", pooling(config.pooling)},
          {"column", nullptr},
          {"max_length", limit_to_json(config.max_length)},
          {"weights", nullptr},
          {"ragged", config.ragged},
          {"inner_pooling", pooling(config.inner_pooling)}};
}

FeatureConfig parse_feature(const std::string& name, const Json& json) {
  const auto pooling = [&](const char* key) -> std::optional<Pooling> {
    if (json.at(key).is_null()) return std::nullopt;
    return parse_enum<Pooling>(json.at(key), kPoolings);
  };
  return {.name = name,
          .table = json.at("table").get<std::string>(),
          .pooling = pooling("pooling"),
          .inner_pooling = pooling("inner_pooling"),
          .max_length = parse_limit(json.at("max_length")),
          .ragged = json.at("ragged").get<bool>()};
}

Json part_to_json(const SavedPart& part) {
  return {{"file", part.file},
          {"rows", part.rows},
          {"removed", part.removed},
          {"candidates", part.candidates},
          {"bytes", part.bytes},
          {"first_hash", to_hex(part.first_hash)},
          {"last_hash", to_hex(part.last_hash)},
          {"checksum", to_hex(part.checksum)}};
}

SavedPart parse_part(const Json& json) {
  const auto count = [&](const char* key) {
    return static_cast<std::uint64_t>(parse_count(json.at(key)));
  };
  const auto file = json.at("file").get<std::string>();
  if (save_id_of_part(file).empty()) throw Error("no part is named ", file, ".");
  return {.file = file,
          .first_hash = parse_digits(json.at("first_hash"), 16),
          .last_hash = parse_digits(json.at("last_hash"), 16),
          .rows = count("rows"),
          .removed = count("removed"),
          .candidates = count("candidates"),
          .bytes = count("bytes"),
          .checksum = parse_digits(json.at("checksum"), 16)};
}

Json table_to_json(const SavedTable& table, const Json& settings) {
  Json parts = Json::array();
  for (const SavedPart& part : table.parts) parts.push_back(part_to_json(part));
  Json json = {{"settings", settings},           {"complete", table.complete},
               {"has_state", table.has_state},   {"has_ages", table.has_ages},
               {"has_counts", table.has_counts}, {"admissions", table.admissions},
               {"evictions", table.evictions},   {"parts", std::move(parts)}};
  if (table.proximal)
    json["run"] = {{"steps", table.proximal->steps}, {"rate", table.proximal->lr}};
  return json;
}

SavedTable parse_table(const TableConfig& config, const Json& json) {
  SavedTable table = empty_saved_table(config);
  table.complete = json.at("complete").get<bool>();
  table.has_state = json.at("has_state").get<bool>();
  table.has_ages = json.at("has_ages").get<bool>();
  table.has_counts = json.at("has_counts").get<bool>();
  table.admissions = parse_count(json.at("admissions"));
  table.evictions = parse_count(json.at("evictions"));
  if (table.has_state && table.optimizer == OptimizerKind::kProximal) {
    const Json& run = json.at("run");
    const std::int64_t steps = parse_count(run.at("steps"));
    const auto rate = run.at("rate").get<double>();
    if (steps > UINT32_MAX || rate < 0 || rate > FLT_MAX) throw Error(run.dump(), " is no run.");
    table.proximal = proximal_of(config.optimizer, static_cast<std::uint32_t>(steps));
    table.proximal->lr = static_cast<float>(rate);
  }
  for (const Json& part : json.at("parts").get_ref<const Json::array_t&>())
    table.parts.push_back(parse_part(part));
  return table;
}

template <class Config>
Json declarations(const std::string& settings, const std::vector<Config>& configs,
                  Json (*config_to_json)(const Config&)) {
  if (!settings.empty()) return Json::parse(settings);
  Json json = Json::object();
  for (const Config& config : configs) json[config.name] = config_to_json(config);
  return json;
}

Json manifest_to_json(const TableManifest& manifest) {
  const Json settings =
      declarations(manifest.table_settings, manifest.table_configs, table_config_to_json);
  Json tables = Json::object();
  for (const SavedTable& table : manifest.tables)
    tables[table.name] = table_to_json(table, settings.at(table.name));
  Json parent;
  if (manifest.parent) parent = {{"id", manifest.parent->id}, {"path", manifest.parent->path}};
  return {{"format", kFormat},
          {"version", kVersion},
          {"id", manifest.id},
          {"steps", manifest.steps},
          {"seed", std::to_string(manifest.seed)},
          {"parent", std::move(parent)},
          {"tables", std::move(tables)},
          {"features",
           declarations(manifest.feature_settings, manifest.feature_configs, feature_to_json)}};
}

TableManifest parse_manifest(const fs::path& folder, const Json& json) {
  TableManifest manifest;
  manifest.folder = folder;
  manifest.id = json.at("id").get<std::string>();
  manifest.steps = parse_count(json.at("steps"));
  manifest.seed = parse_digits(json.at("seed"), 10);
  if (const Json& parent = json.at("parent"); !parent.is_null()) {
    const auto id = parent.at("id").get<std::string>();
    const auto path = parent.at("path").get<std::string>();
    manifest.parent = ParentLink{id, path};
  }
  Json settings = Json::object();
  for (const auto& [name, table] : json.at("tables").get_ref<const Json::object_t&>()) {
    settings[name] = table.at("settings");
    manifest.table_configs.push_back(parse_table_config(name, table.at("settings")));
    manifest.tables.push_back(parse_table(manifest.table_configs.back(), table));
  }
  for (const auto& [name, feature] : json.at("features").get_ref<const Json::object_t&>())
    manifest.feature_configs.push_back(parse_feature(name, feature));
  manifest.table_settings = settings.dump();
  manifest.feature_settings = json.at("features").dump();
  return manifest;
}

}  // namespace

std::string to_text(const TableManifest& manifest) {
  try {
    return seal_json(manifest_to_json(manifest).dump(1, ' ', /*ensure_ascii=*/true));
  } catch (const Json::exception& error) {
    throw CheckpointError("cannot write ", (manifest.folder / kTableManifestName).string(),
                          ", whose names must be UTF-8 and numbers finite: ", error.what());
  }
}

TableManifest parse_table_manifest(const fs::path& folder, std::string_view text) {
  const std::string where = (folder / kTableManifestName).string();
  if (!has_intact_seal(text)) {
    throw CheckpointError(where, " was altered or damaged: its checksum is wrong. Restore it from ",
                          "a copy, or use another save.");
  }
  try {
    const Json json = parse_json<Json>(text);
    if (json.at("format") != kFormat || json.at("version") < 1 || json.at("version") > kVersion) {
      throw CheckpointError(where, " has the format ", json.at("format").get<std::string>(), " ",
                            json.at("version").dump(), ", but this release reads ", kFormat, " ",
                            kVersion, ". Upgrade Headrace.");
    }
    return parse_manifest(folder, json);
  } catch (const CheckpointError&) {
    throw;
  } catch (const Error& error) {
    throw CheckpointError(where, " is not a valid manifest: ", error.what());
  } catch (const Json::exception& error) {
    throw CheckpointError(where, " is not a valid manifest: ", error.what());
  }
}

TableManifest read_table_manifest(const fs::path& folder) {
  const fs::path path = folder / kTableManifestName;
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 16384> piece{};
  while (file.read(piece.data(), piece.size()).gcount() > 0)
    text.append(piece.data(), static_cast<std::size_t>(file.gcount()));
  if (!file.eof()) {
    throw CheckpointError("cannot read ", path.string(), ": ",
                          std::generic_category().message(errno),
                          ". Name a folder that tables were saved to.");
  }
  return parse_table_manifest(folder, text);
}

const char* name_of(IdMapping mapping) { return kIdMappings.at(static_cast<std::size_t>(mapping)); }

std::string_view save_id_of_part(std::string_view name) {
  // The name is ID-TABLE-WORKER-PART.safetensors.
  constexpr std::size_t kIdLength = 16;
  if (name.find_first_not_of("0123456789abcdef") != kIdLength) return {};
  std::string_view rest = name.substr(kIdLength);
  for (int number = 0; number < 3; ++number) {
    const std::size_t end = rest.find_first_not_of("0123456789", 1);
    if (!rest.starts_with('-') || end == 1 || end == std::string_view::npos) return {};
    rest.remove_prefix(end);
  }
  return rest == ".safetensors" ? name.substr(0, kIdLength) : std::string_view();
}

std::vector<std::string> part_files(const TableManifest& manifest, Shard shard) {
  std::vector<std::string> files;
  for (std::size_t i = 0; i < manifest.tables.size(); ++i) {
    // A frozen table may be replicated without saying so.
    const bool whole = manifest.table_configs[i].frozen || manifest.table_configs[i].replicated;
    for (const SavedPart& part : manifest.tables[i].parts) {
      if (whole || shard.overlaps(part.first_hash, part.last_hash)) files.push_back(part.file);
    }
  }
  return files;
}

}  // namespace headrace
