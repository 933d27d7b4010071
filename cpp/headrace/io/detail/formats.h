#pragma once

#include <memory>
#include <string>

#include "headrace/io/detail/parquet/parquet_file.h"
#include "headrace/io/detail/scan.h"

namespace headrace {

/// Whether its name says that it is Parquet or ORC.
bool has_columnar_suffix(const Location& location);
/// The first bytes of a file, which tell its format. Throws DataError.
std::string read_head(const Location& location);

/// Tells the format of a file from its content. Any number of threads may call it.
class Formats {
 public:
  /// Borrows `scan`.
  explicit Formats(const Scan& scan) : scan_(&scan), parquet_(scan) {}

  /// Throws DataError.
  std::shared_ptr<DataFile> describe(const Location& location);

 private:
  std::shared_ptr<DataFile> describe_by_content(const Location& location);

  const Scan* scan_;
  ParquetCatalog parquet_;
};

}  // namespace headrace
