#include "headrace/io/detail/parquet/parquet_file.h"

#include <arrow/type.h>
#include <parquet/arrow/schema.h>
#include <parquet/exception.h>
#include <parquet/file_reader.h>
#include <parquet/metadata.h>
#include <parquet/properties.h>
#include <parquet/size_statistics.h>
#include <parquet/statistics.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/io/detail/arrow/arrays.h"
#include "headrace/io/detail/parquet/chunk_reader.h"

namespace headrace {
namespace {

using parquet::ApplicationVersion;

// parquet-mr before 1.2.9 left the dictionary page's header out of a chunk's size.
constexpr std::int64_t kForgottenHeader = 100;

// The encoded size says little about dictionary-encoded text, so prefer what the writer counted.
double text_bytes_of(const parquet::ColumnChunkMetaData& chunk, const Leaf& leaf) {
  if (!leaf.column.dtype || !is_bytes(*leaf.column.dtype)) return 0;
  const auto values = static_cast<double>(chunk.num_values());
  if (leaf.physical == parquet::Type::FIXED_LEN_BYTE_ARRAY) return values * leaf.type_length;
  const auto sizes = chunk.size_statistics();
  if (sizes && sizes->unencoded_byte_array_data_bytes) {
    return static_cast<double>(*sizes->unencoded_byte_array_data_bytes);
  }
  double typical = 0;
  if (const auto bounds = chunk.statistics(); bounds && bounds->HasMinMax()) {
    typical = static_cast<double>(bounds->EncodeMin().size() + bounds->EncodeMax().size()) / 2;
  }
  return std::max(values * typical, static_cast<double>(chunk.total_uncompressed_size()));
}

// The dictionary is taken to be compressed like the rest of the chunk, which starts at `offset`.
double reader_bytes_of(const parquet::ColumnChunkMetaData& chunk, std::int64_t offset) {
  constexpr double kUsualPage = 1 << 20;
  const auto all = static_cast<double>(chunk.total_uncompressed_size());
  const double dictionary = all * static_cast<double>(chunk.data_page_offset() - offset) /
                            std::max(static_cast<double>(chunk.total_compressed_size()), 1.0);
  double pages = 0;
  for (const parquet::PageEncodingStats& each : chunk.encoding_stats()) {
    if (each.page_type != parquet::PageType::DICTIONARY_PAGE) pages += each.count;
  }
  const double rest = all - dictionary;
  return dictionary + (pages > 0 ? rest / pages : std::min(rest, kUsualPage));
}

ParquetFile::Chunk describe_chunk(const ParquetFile& file,
                                  const parquet::ColumnChunkMetaData& chunk, const Leaf& leaf,
                                  std::int64_t rows, std::int64_t padding) {
  const auto fail = [&](const char* problem) {
    throw DataError(file.where(leaf.column.name), ": ", problem);
  };
  if (chunk.crypto_metadata()) fail("it is encrypted. Decrypt the file first.");
  if (!chunk.file_path().empty()) fail("its values are in another file. Read that one instead.");
  std::int64_t offset = chunk.data_page_offset();
  if (chunk.has_dictionary_page() && chunk.dictionary_page_offset() > 0) {
    offset = std::min(offset, chunk.dictionary_page_offset());
  }
  const std::int64_t bytes = chunk.total_compressed_size();
  const std::int64_t levels = chunk.num_values();
  if (offset < 0 || bytes < 0 || bytes > file.bytes - offset || levels < rows) {
    fail("the footer's account of it is impossible. The file is damaged; write it again.");
  }
  return {
      offset,
      std::min(bytes + padding, file.bytes - offset),
      levels,
      static_cast<float>(std::clamp(text_bytes_of(chunk, leaf), 0.0, 1e18)),
      static_cast<std::uint8_t>(chunk.compression()),
      static_cast<std::uint16_t>(std::clamp(reader_bytes_of(chunk, offset) / 1024, 0.0, 65535.0))};
}

void describe_groups(const parquet::FileMetaData& footer, ParquetFile& file) {
  const ApplicationVersion& writer = footer.writer_version();
  file.always_compressed = writer.VersionLt(ApplicationVersion::PARQUET_CPP_10353_FIXED_VERSION());
  const std::int64_t padding =
      writer.VersionLt(ApplicationVersion::PARQUET_816_FIXED_VERSION()) ? kForgottenHeader : 0;
  file.chunks.reserve(static_cast<std::size_t>(footer.num_row_groups()) *
                      file.schema->wanted.size());
  for (int index = 0; index < footer.num_row_groups(); ++index) {
    const auto group = footer.RowGroup(index);
    const std::int64_t rows = group->num_rows();
    if (rows < 0 || rows > INT64_MAX - file.group_starts.back()) {
      throw parquet::ParquetException("a row group has an impossible number of rows");
    }
    if (rows == 0) continue;
    file.group_starts.push_back(file.group_starts.back() + rows);
    for (const int leaf : file.schema->wanted) {
      file.chunks.push_back(describe_chunk(file, *group->ColumnChunk(leaf),
                                           file.schema->leaves[static_cast<std::size_t>(leaf)],
                                           rows, padding));
    }
  }
}

std::vector<Leaf> leaves_in(const parquet::FileMetaData& footer, const Scan& scan,
                            const std::string& file) {
  std::vector<Leaf> leaves = leaves_of(*footer.schema());
  for (Leaf& leaf : leaves) {
    if (leaf.physical != parquet::Type::INT96 || !leaf.column.dtype) continue;
    // INT96 spans more years than nanoseconds in 64 bits do, so it is read in the unit asked for.
    const std::optional<DType> asked = scan.dtype_for(leaf.column.name);
    if (asked && is_time(*asked)) leaf.column.dtype = asked;
  }
  // Parquet has no type for durations: only the Arrow schema in the footer has their unit.
  std::shared_ptr<arrow::Schema> schema;
  if (footer.num_rows() == 0 ||
      !parquet::arrow::FromParquetSchema(footer.schema(), parquet::ArrowReaderProperties(),
                                         footer.key_value_metadata(), &schema)
           .ok())
    return leaves;
  for (const ArrowLeaf& counted : leaves_of(*schema)) {
    if (counted.unit.empty()) continue;
    for (Leaf& leaf : leaves) {
      if (leaf.column.name == counted.column.name)
        scan.units->check(leaf.column, counted.unit, file);
    }
  }
  return leaves;
}

}  // namespace

ChunkSize ParquetFile::chunk_size(std::size_t group, std::size_t column) const {
  const Chunk& found = chunk(group, column);
  return {found.levels, static_cast<std::int64_t>(found.text_bytes),
          std::int64_t{found.reader_kibibytes} << 10};
}

std::unique_ptr<ColumnReader> ParquetFile::open(std::size_t group, std::size_t column,
                                                const ColumnRequest& request,
                                                ReadContext& context) const {
  return std::make_unique<ChunkReader>(*this, group, column, request, context);
}

std::shared_ptr<DataFile> ParquetCatalog::describe(const Location& location) {
  auto file = std::make_shared<ParquetFile>();
  file->location = location;
  file->name = location.name;
  file->format = "Parquet";
  file->bytes = location.info.size();
  try {
    const auto footer = parquet::ReadMetaData(location.open());
    file->schema = intern(leaves_in(*footer, *scan_, file->name));
    file->columns = {file->schema, &file->schema->columns};
    describe_groups(*footer, *file);
  } catch (const parquet::ParquetException& error) {
    throw DataError(file->name, " is not a whole Parquet file: it may be cut short, damaged or ",
                    "still being written. (", error.what(), ")");
  }
  return file;
}

std::shared_ptr<const ParquetSchema> ParquetCatalog::intern(std::vector<Leaf> leaves) {
  const std::scoped_lock lock(mutex_);
  for (const auto& known : std::views::reverse(schemas_)) {
    if (known->leaves == leaves) return known;
  }
  auto schema = std::make_shared<ParquetSchema>();
  for (const Leaf& leaf : leaves) {
    schema->place_in_wanted.push_back(schema->wanted.size());
    if (scan_->wants(leaf.column.name)) {
      schema->wanted.push_back(static_cast<int>(schema->columns.size()));
    }
    schema->columns.push_back(leaf.column);
    schema->descriptors.emplace_back(
        parquet::schema::PrimitiveNode::Make(leaf.column.name, parquet::Repetition::REQUIRED,
                                             leaf.physical, parquet::ConvertedType::NONE,
                                             leaf.type_length),
        0, 0);
  }
  schema->leaves = std::move(leaves);
  return schemas_.emplace_back(std::move(schema));
}

}  // namespace headrace
