#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "headrace/base/detail/archive.h"
#include "headrace/io/detail/csv/data_rows.h"
#include "headrace/io/detail/csv/type_guess.h"
#include "headrace/io/detail/spool.h"

namespace headrace {

/// Whole rows, of about a megabyte.
struct TextPiece {
  /// Where the piece is stored: in the file, or in a spool.
  Spool::Extent extent;
  std::int64_t lines_before = 0;
  std::int64_t rows = 0;
  /// Rows after those that do not count: totals, or empty rows at the end of the file.
  std::int64_t dropped_rows = 0;
};

struct ColumnFacts {
  Evidence evidence;
  std::int64_t bytes = 0;
};

/// What consecutive pieces of a text hold. Each piece is examined by itself, so the result does not
/// depend on which thread or worker examined which. Lines count from the span's start.
struct TextSpan {
  /// The last piece that has values. It is kept apart, because its last row may hold totals.
  struct Last {
    std::size_t piece = 0;
    /// The rows up to the last one that is not empty, and that row's start and line in the piece.
    std::int64_t filled_rows = 0;
    std::size_t row_start = 0;
    std::int64_t row_line = 0;
    std::vector<ColumnFacts> columns;
  };

  /// A span without text, at `offset`.
  static TextSpan empty_at(std::int64_t offset) { return {.start = offset, .end = offset}; }

  /// Adds the span that starts at `end`.
  void append(TextSpan next);

  std::int64_t start = 0;
  std::int64_t end = 0;
  std::int64_t lines = 0;
  /// Those that have rows.
  std::vector<TextPiece> pieces{};
  /// Of the pieces before `last`. Empty if none of them has values.
  std::vector<ColumnFacts> columns{};
  std::optional<Last> last{};
};

inline void transfer(Archive& archive, TextPiece& piece) {
  archive(piece.extent.offset, piece.extent.stored_bytes, piece.extent.bytes, piece.lines_before,
          piece.rows, piece.dropped_rows);
}
inline void transfer(Archive& archive, ColumnFacts& facts) { archive(facts.evidence, facts.bytes); }
inline void transfer(Archive& archive, TextSpan::Last& last) {
  archive(last.piece, last.filled_rows, last.row_start, last.row_line, last.columns);
}
inline void transfer(Archive& archive, TextSpan& span) {
  archive(span.start, span.end, span.lines, span.pieces, span.columns, span.last);
}

/// Adds `more` to `columns`. Either may be empty.
void merge_facts(std::span<const ColumnFacts> more, std::vector<ColumnFacts>& columns);

/// Throws BadLine unless `text` is UTF-8.
void check_utf8(std::string_view text, OptionStyle style);

/// The span of one piece, which lies at `offset`. Only the `wanted` columns get evidence. Eight
/// bytes past `text` must be readable. Throws BadLine.
TextSpan examine_piece(std::string_view text, std::int64_t offset, const CsvLayout& layout,
                       const CsvOptions& options, std::span<const std::size_t> wanted);

}  // namespace headrace
