// The parsers of what Headrace itself wrote. The targets mend checksums, to get past them.

#include <algorithm>
#include <cstring>

#include "headrace/checkpoint/checkpoint.h"
#include "headrace/checkpoint/detail/part_file.h"
#include "headrace/checkpoint/detail/seal.h"
#include "headrace/checkpoint/detail/table_manifest.h"
#include "headrace/io/detail/csv/text_index_cache.h"
#include "headrace/serving/detail/input_builder.h"
#include "targets.h"

namespace headrace::fuzz {
namespace {

namespace fs = std::filesystem;
using Ids = std::vector<std::int64_t>;

constexpr std::string_view kBeforePart = "\n<part>";
constexpr std::string_view kAfterSave = "\n<end>";

TableManifest parse_unsealed(std::string_view text) {
  return parse_table_manifest("tables", seal_json(text));
}

std::string replaced(std::string text, std::string_view before, std::string_view after) {
  return text.replace(text.find(before), before.size(), after);
}

std::string deep_list() { return std::string(200'000, '[') + std::string(200'000, ']'); }

void fuzz_manifest(std::string_view input) {
  const TableManifest manifest = parse_unsealed(input);
  for (const std::string& file : part_files(manifest)) require(file.find('/') == std::string::npos);
  const std::string text = to_text(manifest);
  require(to_text(parse_table_manifest("tables", text)) == text);
}

Seeds manifest_seeds() {
  return {read_sample("python/stored/1/delta/tables.manifest.json"),
          read_sample("python/stored/2/retrieval/export/tables/tables.manifest.json"),
          read_sample("python/stored/2/retrieval/sasrec/model/tables/tables.manifest.json")};
}

Seeds bad_manifests() {
  const std::string proximal =
      read_sample("python/stored/2/model/run/model/tables/tables.manifest.json");
  const auto with_run = [&](const std::string& run) {
    return replaced(proximal, R"("run": )", R"("run": )" + run + R"(, "other": )");
  };
  return {replaced(manifest_seeds()[0], R"("dim": 3)", R"("dim": )" + deep_list()),
          with_run(R"({"steps": 1e300, "rate": 1})"),
          with_run(R"({"steps": 4294967296, "rate": 1})"),
          with_run(R"({"steps": 1, "rate": 1e300})"), with_run(R"({"steps": 1, "rate": -1})")};
}

// Looks up some ids in every feature, and takes a step on them if `mode` says so.
void use(Embeddings& embeddings, std::size_t features, std::int64_t first, Mode mode) {
  const Ids ids{first, first + 1, first + 1, first + 2, first + 2, first + 3};
  const Lookup found = embeddings.lookup(std::vector<FeatureInput>(features, {ids}), mode);
  if (mode != Mode::kTraining) return;
  const std::vector<float> gradient(ids.size() * found.packed().dim, 0.5F);
  embeddings.backward(found, FeatureGradient{gradient.data(), found.packed().dim});
  embeddings.step();
}

// Writes one save: its manifest, and then the tensors of each part. Returns that manifest.
TableManifest write_save(std::string_view input, int number, bool sorts_ids) {
  TableManifest manifest = parse_unsealed(take_until(input, kBeforePart));
  manifest.folder = scratch_folder() / std::to_string(number) / "tables";
  if (number == 0) manifest.parent.reset();
  if (manifest.parent) manifest.parent->path = "../../" + std::to_string(number - 1) + "/tables";
  fs::remove_all(manifest.folder);
  for (SavedTable& table : manifest.tables) {
    for (SavedPart& part : table.parts) {
      const PartLayout layout(table, part);
      std::string file = layout.header + std::string(take_until(input, kBeforePart));
      if (layout.file_bytes < 1 << 20) file.resize(layout.file_bytes);
      auto* ids = reinterpret_cast<std::int64_t*>(file.data() + layout.header.size());
      for (const std::uint64_t count : {part.removed, part.rows, part.candidates}) {
        if (!sorts_ids || file.size() != layout.file_bytes) break;
        std::ranges::sort(ids, ids + count, {}, hash_id);
        ids += count;
      }
      part.checksum = hash_text(file);
      // Its name is digits and dashes.
      write_file(manifest.folder / part.file, file);
    }
  }
  write_file(manifest.folder / kTableManifestName, to_text(manifest));
  return manifest;
}

// The input is a byte of options, and then a save and its deltas.
void fuzz_tables(std::string_view input) {
  const unsigned flags = take_byte(input);
  std::vector<TableManifest> chain;
  do {
    const auto number = static_cast<int>(chain.size());
    chain.push_back(write_save(take_until(input, kAfterSave), number, (flags & 1U) == 0));
  } while (!input.empty() && chain.size() < 4);
  const TableManifest& last = chain.back();
  // A valid declaration may ask for any amount of memory.
  for (const FeatureConfig& feature : last.feature_configs) {
    if (feature.max_length > 100) return;
  }
  const std::size_t features = last.feature_configs.size();

  std::optional<Embeddings> mapped;
  if (succeeds([&] { mapped = open_embeddings(last.folder, {.threads = 1}); }))
    succeeds([&] { use(*mapped, features, 0, Mode::kInference); });

  // The tables that are loaded into are declared like those of the first save, or the last.
  const std::vector<TableConfig>& tables = ((flags & 2U) == 0 ? last : chain[0]).table_configs;
  const int workers = (flags & 4U) == 0 ? 1 : 2;
  Embeddings loaded(tables, last.feature_configs, {.threads = 1, .workers = workers});
  if (workers == 1) use(loaded, features, 100, Mode::kTraining);
  const auto contents = [&] {
    std::vector<Ids> all{{loaded.steps()}};
    for (const TableConfig& table : tables) all.push_back(loaded.ids(table.name));
    return all;
  };
  const std::vector<Ids> before = contents();
  try {
    load(loaded, last.folder,
         {.optimizer_state = (flags & 8U) == 0, .partial = (flags & 16U) != 0});
  } catch (const Error&) {
    require(contents() == before);
    throw;
  }
  if (workers > 1) return;
  for (const TableConfig& table : tables) {
    const Ids ids = loaded.ids(table.name);
    require(std::ranges::adjacent_find(ids, std::greater_equal{}) == ids.end());
    require(std::ssize(ids) == loaded.stats(table.name).rows);
    if (mapped && (flags & 16U) == 0) require(mapped->ids(table.name) == ids);
  }
  use(loaded, features, 2, Mode::kTraining);
}

std::string input_of(const fs::path& folder) {
  const TableManifest manifest = read_table_manifest(folder);
  std::string input = to_text(manifest);
  for (const SavedTable& table : manifest.tables) {
    for (const SavedPart& part : table.parts) {
      input += kBeforePart;
      input += read_sample(folder / part.file).substr(PartLayout(table, part).header.size());
    }
  }
  return input += kAfterSave;
}

Seeds table_seeds() {
  const std::vector<TableConfig> tables{
      {.name = "table",
       .dim = 3,
       .optimizer = {OptimizerKind::kAdam},
       .admit_after = 2,
       .ttl_steps = 1},
      {.name = "table",
       .dim = 2,
       .optimizer = {OptimizerKind::kProximal},
       .precision = Precision::kFloat16},
      {.name = "table",
       .dim = 1,
       .optimizer = {OptimizerKind::kFtrl},
       .max_rows = 5,
       .eviction = Eviction::kLeastFrequent},
      {.name = "table", .dim = 2, .precision = Precision::kBFloat16, .fixed_rows = 6},
      {.name = "table", .dim = 2, .precision = Precision::kInt8, .frozen = true}};
  Seeds seeds;
  for (const TableConfig& table : tables) {
    Embeddings embeddings({table}, {{.name = "feature", .table = table.name}}, {.threads = 1});
    embeddings.write(table.name, Ids{1}, std::vector<float>(table.dim, 1));
    std::string input(1, '\0');
    SaveOptions options;
    for (const std::int64_t first : {0, 2, 5}) {
      const fs::path folder = scratch_folder() / "seeds" / std::to_string(first);
      use(embeddings, 1, first, Mode::kTraining);
      save(embeddings, folder, options);
      options.parent = folder;
      seeds.push_back(input += input_of(folder));
    }
    fs::remove_all(scratch_folder() / "seeds");
  }
  return seeds;
}

// A cell is a null, an integer, a float, a list of such between bars, or else text.
void add_cell(std::string_view cell, RequestBuilder::Input& input) {
  const std::size_t first = input.values.size();
  const bool is_list = cell.starts_with('|');
  if (is_list) cell.remove_prefix(1);
  while (!cell.empty() || (!is_list && input.values.size() == first)) {
    const std::string_view text = take_until(cell, is_list ? "|" : "\n");
    Value value = text.empty() ? Value() : Value(text);
    if (const auto number = parse_float(text)) value = *number;
    if (const auto whole = parse_int64(text)) value = *whole;
    input.values.push_back(value);
  }
  input.end_row(first, is_list);
}

// `rows` has a line for each row, with tabs between the fields. Fields in `shared` are a context.
void encode(const ExportSchema& schema, std::string_view rows, unsigned shared) {
  std::vector<FeatureConfig> features;
  for (const auto& [name, source] : schema.lookups) {
    features.push_back({.name = name, .table = "table"});
    if (std::ranges::count(schema.histories, name) > 0)
      features.back() = {.name = name, .table = "table", .pooling = {}, .max_length = 3};
  }
  Embeddings embeddings({{.name = "table", .dim = 2}}, features, {.threads = 1});
  embeddings.write("table", Ids{1}, std::vector<float>{1, 2});
  const InputBuilder builder(schema, embeddings);
  std::vector<InputBuilder::FieldValues> values(builder.fields().size());
  std::int64_t count = 0;
  do {
    std::string_view row = take_until(rows, "\n");
    for (std::size_t field = 0; field < values.size(); ++field) {
      const std::string_view cell = take_until(row, "\t");
      values[field].is_shared = (shared >> field % 8 & 1U) != 0;
      if (count == 0 || !values[field].is_shared) add_cell(cell, values[field].input);
    }
  } while (++count < 8 && !rows.empty());
  for (const ModelInput& input : builder.build(values, count, 0, {})) {
    std::size_t bytes = size_of(input.dtype);
    for (const std::int64_t size : input.shape) bytes *= size;
    require(input.shape[0] == count && input.values.size() == bytes);
    if (input.dtype != DType::kInt64) continue;
    for (const std::int64_t length : input.values.as<std::int64_t>())
      require(length >= 0 && length <= 3);
  }
}

constexpr std::string_view kRows =
    "u1\t$1,200.5\t2026-01-02 03:04\t[0.5, 2]\t1;2;x\t7.5\n"
    "12\t-3\t1767225600\t|1|2\t|1||3|4\ttrue\n"
    "\tNA\tDec 31, 2026\t\t\t\n";

const std::string& full_schema() {
  static const std::string text = read_sample("cpp/fuzz/seeds/schema.json");
  return text;
}

void fuzz_schema(std::string_view input) {
  const ExportSchema schema = parse_export_schema(input);
  succeeds([&] { encode(schema, "", 0); });
  encode(schema, kRows, 0);
}

Seeds schema_seeds() { return {full_schema()}; }

Seeds bad_schemas() {
  const std::string& good = full_schema();
  const std::string no_vectors =
      replaced(replaced(good, R"("vectors": )", R"("vectors": [], "other": )"),
               R"("picture:present": "picture:present", )", "");
  return {replaced(good, R"("version": 1)", R"("version": )" + deep_list()),
          replaced(good, R"("split": ";")", R"("split": "")"),
          replaced(good, R"("max_length": 3)", R"("max_length": -1)"),
          replaced(good, R"(";", "length": null)", R"(";", "length": 5)"),
          replaced(good, R"("max_length": 3)", R"("max_length": 3.5)"),
          no_vectors,
          replaced(good, R"("user": "user")", R"("user": "picture")"),
          replaced(good, R"("user": "user")", R"("user": ":numbers")"),
          replaced(good, R"("histories": [)", R"("histories": ["other", )")};
}

void fuzz_encoder(std::string_view input) {
  static const ExportSchema schema = parse_export_schema(full_schema());
  const unsigned shared = take_byte(input);
  encode(schema, input, shared);
}

Seeds encoder_seeds() { return {'\0' + std::string(kRows), '\x15' + std::string(kRows)}; }

// What workers tell each other of text files.
void fuzz_text_index(std::string_view input) {
  TextIndexCache cache;
  cache.add_bytes(input);
  require(cache.to_bytes().size() <= input.size());
}

Seeds text_index_seeds() {
  TextIndexCache cache;
  cache.add(1, {{0, 2}, std::vector<TextSpan>(2)});
  return {cache.to_bytes()};
}

}  // namespace

std::vector<Target> saved_targets() {
  return {{"manifest", fuzz_manifest, manifest_seeds, true, bad_manifests},
          {"tables", fuzz_tables, table_seeds, true},
          {"schema", fuzz_schema, schema_seeds, true, bad_schemas},
          {"encoder", fuzz_encoder, encoder_seeds},
          {"text_index", fuzz_text_index, text_index_seeds}};
}

}  // namespace headrace::fuzz
