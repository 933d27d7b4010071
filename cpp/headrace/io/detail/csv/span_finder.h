#pragma once

#include <arrow/io/interfaces.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "headrace/io/detail/csv/piece_cutter.h"
#include "headrace/io/detail/csv/text_span.h"
#include "headrace/io/detail/location.h"
#include "headrace/io/detail/scan.h"

namespace headrace {

/// Examines any blocks of a file whose bytes are its text, on all threads.
///
/// Where a row starts cannot be known without all quotes before it, so a thread guesses. A span
/// counts only if it starts where the one before it ends; the caller checks that.
class SpanFinder {
 public:
  /// Borrows all its arguments.
  SpanFinder(const Location& location, const CsvLayout& layout, std::span<const std::size_t> wanted,
             const Scan& scan);

  /// The number of the first block that starts at `offset` or later.
  static std::int64_t block_from(std::int64_t offset);
  /// The blocks of a file of `bytes`. The last is never full, and may be empty.
  static std::int64_t num_blocks(std::int64_t bytes);

  /// Adds the cutter's next piece to `span`. Throws BadLine, counted from the end of `span`.
  void add_piece(PieceCutter& cutter, TextSpan& span) const;

  /// Spans of the pieces that end in blocks [first, end), in order. There are gaps where no guess
  /// was found or a line is bad. `start`, if given, is where the first piece is known to start.
  std::vector<TextSpan> find(std::int64_t first, std::int64_t end,
                             std::optional<std::int64_t> start) const;
  /// Continues at `start`, the end of a piece.
  PieceCutter cutter_at(std::int64_t start) const;

 private:
  bool read(std::int64_t offset, std::size_t bytes, Buffer& text) const;
  PieceCutter cutter_with(std::int64_t offset, std::int64_t block) const;
  std::optional<PieceCutter> guess_cutter(std::int64_t block) const;
  std::size_t readable_rows(std::string_view text) const;

  const Location* location_;
  const CsvLayout* layout_;
  std::span<const std::size_t> wanted_;
  const Scan* scan_;
  std::shared_ptr<arrow::io::RandomAccessFile> file_;
};

}  // namespace headrace
