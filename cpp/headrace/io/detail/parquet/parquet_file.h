#pragma once

#include <parquet/schema.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/data/detail/data_file.h"
#include "headrace/io/detail/location.h"
#include "headrace/io/detail/parquet/leaf.h"
#include "headrace/io/detail/scan.h"

namespace headrace {

/// What files with the same Parquet schema share.
struct ParquetSchema {
  std::vector<Leaf> leaves;
  std::vector<StoredColumn> columns;
  /// For each leaf, what Arrow's decoders need to know of it.
  std::vector<parquet::ColumnDescriptor> descriptors;
  /// The leaves that may be read, and for each leaf its place among those.
  std::vector<int> wanted;
  std::vector<std::size_t> place_in_wanted;
};

/// A Parquet file's footer, cut down to the places of the wanted column chunks. A parsed footer
/// is dozens of times larger, too much to keep for thousands of files.
class ParquetFile final : public DataFile {
 public:
  struct Chunk {
    std::int64_t offset;
    std::int64_t bytes;
    std::int64_t levels;
    float text_bytes;
    std::uint8_t codec;
    /// The dictionary and one page, decompressed.
    std::uint16_t reader_kibibytes;
  };

  ChunkSize chunk_size(std::size_t group, std::size_t column) const override;
  std::unique_ptr<ColumnReader> open(std::size_t group, std::size_t column,
                                     const ColumnRequest& request,
                                     ReadContext& context) const override;

  const Chunk& chunk(std::size_t group, std::size_t column) const {
    return chunks[group * schema->wanted.size() + schema->place_in_wanted[column]];
  }

  Location location;
  std::shared_ptr<const ParquetSchema> schema;
  std::vector<Chunk> chunks;
  /// Arrow before version 3 compressed pages that it marked as uncompressed.
  bool always_compressed = false;
};

/// Reads footers. Any number of threads may call it.
class ParquetCatalog {
 public:
  /// Borrows `scan`. Only the columns that it wants can be read afterwards.
  explicit ParquetCatalog(const Scan& scan) : scan_(&scan) {}

  /// Throws DataError.
  std::shared_ptr<DataFile> describe(const Location& location);

 private:
  std::shared_ptr<const ParquetSchema> intern(std::vector<Leaf> leaves);

  const Scan* scan_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<const ParquetSchema>> schemas_;
};

}  // namespace headrace
