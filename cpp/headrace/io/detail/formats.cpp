#include "headrace/io/detail/formats.h"

#include <arrow/buffer.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "headrace/io/detail/arrow/orc_file.h"
#include "headrace/io/detail/csv/csv_file.h"
#include "headrace/io/detail/csv/text_input.h"

namespace headrace {
namespace {

constexpr std::int64_t kHeadBytes = 256;

}  // namespace

bool has_columnar_suffix(const Location& location) {
  return location.name.ends_with(".parquet") || location.name.ends_with(".orc");
}

std::string read_head(const Location& location) {
  const std::int64_t bytes = std::min(kHeadBytes, location.info.size());
  if (bytes == 0) return "";
  return value_or_throw(location.open()->ReadAt(0, bytes), location.name)->ToString();
}

std::shared_ptr<DataFile> Formats::describe(const Location& location) {
  std::shared_ptr<DataFile> file;
  // A suffix that is right saves a read.
  if (location.name.ends_with(".parquet")) {
    try {
      file = parquet_.describe(location);
    } catch (const DataError&) {
      const std::exception_ptr as_parquet = std::current_exception();
      try {
        file = describe_by_content(location);
      } catch (const DataError&) {
        std::rethrow_exception(as_parquet);
      }
    }
  } else {
    file = describe_by_content(location);
  }
  file->remote = !location.is_local();
  return file;
}

std::shared_ptr<DataFile> Formats::describe_by_content(const Location& location) {
  const std::string head = read_head(location);
  // A header may start with the same letters.
  const auto has_magic = [&](std::string_view magic) {
    return head == magic || (head.starts_with(magic) && looks_binary(head));
  };
  if (has_magic("PAR1") || has_magic("PARE")) return parquet_.describe(location);
  if (has_magic("ORC")) return describe_orc(location, *scan_);
  if (has_magic("ARROW1")) {
    throw DataError(
        location.name,
        " is an Arrow IPC file. Open it with pyarrow, and pass the table as the source.");
  }
  std::shared_ptr<DataFile> file = describe_csv(location, head, *scan_);
  // Any scrap of text would pass as one column.
  if (file->columns->size() < 2 && has_columnar_suffix(location)) {
    throw DataError(
        location.name,
        " is not a Parquet or ORC file: it may be empty, damaged or still being written.");
  }
  return file;
}

}  // namespace headrace
