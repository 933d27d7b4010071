// The parsers of data files, and of their addresses.

#include <arrow/buffer.h>
#include <arrow/io/memory.h>

#include <algorithm>

#include "headrace/column/detail/cast.h"
#include "headrace/column/detail/formatted_text.h"
#include "headrace/data/detail/value.h"
#include "headrace/io/detail/arrow/orc_index.h"
#include "headrace/io/detail/partitions.h"
#include "headrace/io/detail/store_uri.h"
#include "headrace/io/open_dataset.h"
#include "targets.h"

namespace headrace::fuzz {
namespace {

using namespace std::string_literals;

void fuzz_value(std::string_view text) {
  for (const char decimal : {'.', ','}) {
    const std::optional<double> number = parse_float(text, decimal);
    if (const auto whole = parse_int64(text, decimal))
      require(number == static_cast<double>(*whole));
    if (const auto whole = parse_uint64(text, decimal))
      require(number == static_cast<double>(*whole));
  }
  parse_bool(text);
  parse_unambiguous_number(text);
  parse_moment(text);
  read_date(text).unambiguous();
  plain_integer(canonical_text(text));
  show(text);
  std::vector<Value> entries;
  try {
    if (is_list_text(text)) parse_list_text(text, entries);
  } catch (const CastFailure& failure) {
    throw DataError(failure.value);
  }
  require(entries.size() <= text.size());
  for (const Value& entry : entries) require(to_text(entry).size() < text.size());
}

Seeds value_seeds() {
  return {"-1,234.50e-2",
          "18446744073709551615",
          " 12.0",
          "True",
          "(US$ 1\u00A0234,5)",
          "12,34,567.5%",
          "2026-12-31T23:59:59.123456789+05:30",
          "12/31/26 11:59 PM UTC",
          "Thu, 31st Dec 2026",
          "03.04.2026",
          R"([1, [None, "a b"], 'c' 2.5])"};
}

// Nothing here connects to an address, or lists it.
void fuzz_uri(std::string_view input) {
  const std::string source(input);
  if (!is_remote(source)) return;
  const StoreUri uri(source);
  require(uri.path().empty() || uri.path().starts_with('/'));
  require(uri.without_secrets().starts_with(uri.root()));
  uri.safe_message(source);
  if (!succeeds([&] { uri.root_for_arrow(); })) return;
  const StoreUri stored(uri.for_storing());
  require(stored.path() == uri.path() || !succeeds([&] { stored.root_for_arrow(); }));

  // Secrets that are put around any address do not show.
  const std::string secret = "hush";
  if (source.find(secret) != std::string::npos || source.find('%') != std::string::npos) return;
  const std::size_t host = source.find("://") + 3;
  const StoreUri locked(source.substr(0, host) + "key:" + secret + "@" + source.substr(host));
  require((locked.without_secrets() + " " + locked.for_storing()).find(secret) ==
          std::string::npos);
}

Seeds uri_seeds() {
  return {"s3://key:secret@logs/me@home/day=?/*.csv?region=a&token=b",
          "s3a://key:se/cret@logs",
          "s3://logs?endpoint_override=http%3A%2F%2Fme%3Apass%40127.0.0.1",
          "gs://anonymous@logs/",
          "hdfs://[::1]:8020/a",
          "hdfs://127.0.0.1:8020"};
}

// Each line is the path of a folder.
void fuzz_partitions(std::string_view input) {
  const std::vector<Filter> filters{{"day", Comparison::kAtLeast, {"2026-01-01"s}},
                                    {"hour", Comparison::kIn, {std::int64_t{7}, 2.5, true}},
                                    {"site", Comparison::kNotIn, {"a"s}}};
  Partitions partitions(filters);
  for (std::string_view rest = input; !rest.empty();) partitions.visit(take_until(rest, "\n"));
  while (!input.empty()) {
    for (const Constant& key : partitions.keys_of(take_until(input, "\n"), 8)) {
      const auto& [column, value] = key;
      require(column.dtype == DType::kText || !value || parse_int64(*value));
    }
  }
}

Seeds partition_seeds() {
  return {"/logs/day=2026-01-02/hour=07\n/logs/day=__HIVE_DEFAULT_PARTITION__/hour=7",
          "site=a%2Fb/site=007/=x/hour=-1\nsite=a"};
}

void check(const Batch& batch) {
  for (std::size_t index = 0; index < batch.schema().size(); ++index) {
    const ColumnType& type = batch.schema()[index];
    const BatchColumn column = batch.column(index);
    std::size_t count = batch.num_rows();
    require(column.valid.empty() || column.valid.size() == count);
    require(std::ssize(column.offsets) == type.depth + (is_bytes(type.dtype) ? 1 : 0));
    for (const std::vector<std::int64_t>& offsets : column.offsets) {
      require(offsets.size() == count + 1 && offsets[0] == 0 && std::ranges::is_sorted(offsets));
      count = static_cast<std::size_t>(offsets.back());
    }
    require(column.bytes.size() == count * size_of(type.dtype));
    require(column.bytes.empty() ||
            &column.bytes.back() < column.owner->values.data() + column.owner->values.size());
  }
}

// The file's columns "a" and "b" are read as they are, or as `way` says.
void read_file(const char* name, std::string_view content, unsigned way, CsvOptions csv = {}) {
  using Kind = Coercion::Kind;
  const std::vector<Field> fields{
      {.name = "a", .dtype = DType::kFloat32, .default_value = 0.0},
      {.name = "b", .hash = true, .max_length = 2, .split = ","},
      {.name = "a", .coercion = Coercion{.kind = Kind::kNumber}},
      {.name = "a", .coercion = Coercion{.kind = Kind::kTime}},
      {.name = "a", .max_length = 2, .coercion = Coercion{.list = true}},
      {.name = "b", .hash = true, .coercion = Coercion{}},
      {.name = "b", .length = 2, .coercion = Coercion{.kind = Kind::kVector}}};
  DatasetOptions options{.batch_size = 7,
                         .shuffle = (way & 16U) != 0,
                         .threads = 1,
                         .memory_limit = 64 << 20,
                         .csv = std::move(csv)};
  if (way % 16 >= 9) options.fields = {fields[way % 16 - 9]};
  const std::string path = scratch_folder() / name;
  write_file(path, content);
  const Dataset dataset = open_dataset({&path, 1}, options);
  Epoch epoch = dataset.read({.step = std::min<std::int64_t>(way / 32 % 2, dataset.num_steps())});
  // A few bytes can validly hold billions of rows.
  for (int step = 0; step < 50; ++step) {
    const std::optional<Batch> batch = epoch.next();
    if (!batch) break;
    check(*batch);
  }
}

void fuzz_csv(std::string_view input) {
  const unsigned way = take_byte(input);
  const unsigned flags = take_byte(input);
  CsvOptions csv;
  if ((flags & 1U) != 0) csv.separator = ';';
  if ((flags & 2U) != 0) csv.header = (flags & 4U) != 0;
  if ((flags & 8U) != 0) csv.quote.reset();
  if ((flags & 16U) != 0) csv.null_values = {"-"};
  if ((flags & 32U) != 0) csv.date_order = "dmy";
  if ((flags & 64U) != 0) csv.keep_empty_rows = true;
  if ((flags & 128U) != 0) csv.encoding = "cp1252";
  read_file("rows.csv", input, way, csv);
}

Seeds csv_seeds() {
  return {"\0\0a,b,c\n1,\"x,\"\"y\",true\n-2,,false\n18,\"z\nz\",NA\n"s,
          "\0\0\xEF\xBB\xBFsep=;\r\na;b\r\n1.234,5 €;31.12.2026\r\n7,25 €;01.02.2026\r\n"s,
          "\0\0Report\n\na\tb\tc\nx\t5%\t$1,200.5\ny\t7%\t$30\nTotal\t12%\t$1,230.5\n"s,
          "\0\0\xFF\xFE"
          "a\0,\0b\0\n\0"
          "1\0,\0"
          "2\0\n\0"s,
          "\0\0a title\na title\na,b\n1,2\n3,4\n"s,
          "\x0A\0a,b\n1,\"x,y,z\"\n2,\n"s,
          "\x0C\0a|b\n2026-01-02 03:04:05|1.5\n2026-01-03T00:00:00Z|1e-3\n"s,
          "\x0F\0a,b\n\"[1, 2]\",\"[0.5, 2]\"\n[],\n"s};
}

void fuzz_parquet(std::string_view input) {
  const unsigned way = take_byte(input);
  read_file("rows.parquet", input, way);
}

Seeds parquet_seeds() {
  Seeds seeds;
  for (const std::string name :
       {"dictionary", "plain", "delta", "lists", "lists_v2", "numbers", "times", "structs"}) {
    const std::string file = read_sample("cpp/fuzz/seeds/" + name + ".parquet");
    seeds.insert(seeds.end(), {'\0' + file, '\x30' + file});
  }
  return seeds;
}

// The schema gives the column "a" the physical type 63, in place of INT64.
Seeds bad_parquet() {
  std::string file = read_sample("cpp/fuzz/seeds/plain.parquet");
  file.at(file.find("\x04\x25\x02\x18\x01\x61")) = '\x7E';
  return {'\0' + file};
}

// The numbers of a saved dataset state.
void fuzz_position(std::string_view input) {
  static const Dataset dataset = [] {
    const std::string path = scratch_folder() / "position.parquet";
    write_file(path, read_sample("cpp/fuzz/seeds/dictionary.parquet"));
    return open_dataset({&path, 1}, {.batch_size = 4, .shuffle = true, .threads = 1});
  }();
  const auto number = [&] { return parse_int64(take_until(input, " ")).value_or(1); };
  const Position position{number(), number(), number(), static_cast<int>(number())};
  Epoch epoch = dataset.read(position);
  std::size_t rows = 0;
  while (const std::optional<Batch> batch = epoch.next()) rows += batch->num_rows();
  require(static_cast<std::int64_t>(rows) == dataset.num_rows() - 4 * position.step);
}

Seeds position_seeds() {
  return {"0 1 2 8", "9223372036854775807 4 9223372036854775807 4096", "1 5 4611686018427387904 1"};
}

const Seeds& orc_files() {
  static const Seeds files{read_sample("cpp/fuzz/seeds/uncompressed.orc"),
                           read_sample("cpp/fuzz/seeds/zlib.orc"),
                           read_sample("cpp/fuzz/seeds/zstd.orc")};
  return files;
}

// The ORC library reads a valid file, and only our check of the stripe reads the input.
void fuzz_orc_index(std::string_view input) {
  const auto in_memory = [](std::string_view bytes) {
    return std::make_shared<arrow::io::BufferReader>(std::make_shared<arrow::Buffer>(bytes));
  };
  const std::string& valid = orc_files()[take_byte(input) % orc_files().size()];
  const auto reader =
      arrow::adapters::orc::ORCFileReader::Open(in_memory(valid), arrow::system_memory_pool());
  std::string changed(input);
  changed.resize(valid.size());
  check_row_index(**reader, *in_memory(changed), 0, "rows.orc");
}

Seeds orc_seeds() {
  Seeds seeds;
  for (const std::string& file : orc_files())
    seeds.push_back(static_cast<char>(seeds.size()) + file);
  return seeds;
}

}  // namespace

std::vector<Target> data_targets() {
  return {{"values", fuzz_value, value_seeds},
          {"uri", fuzz_uri, uri_seeds},
          {"partitions", fuzz_partitions, partition_seeds},
          {"csv", fuzz_csv, csv_seeds},
          {"parquet", fuzz_parquet, parquet_seeds, false, bad_parquet},
          {"position", fuzz_position, position_seeds},
          {"orc_index", fuzz_orc_index, orc_seeds}};
}

}  // namespace headrace::fuzz
