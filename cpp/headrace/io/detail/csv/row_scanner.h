#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/data/csv_options.h"

namespace headrace {

/// The longest row, in bytes.
inline constexpr std::size_t kLongestLine = std::size_t{16} << 20;
inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// How the rows of one file are written.
struct Dialect {
  char separator = ',';
  std::optional<char> quote = '"';
  bool trim = false;
  /// Whether "" is a null, as it is where everything is quoted.
  bool quoted_nulls = false;
  /// For messages.
  OptionStyle style = OptionStyle::kPython;
};

/// A field's range in the text, without its quotes.
struct Cell {
  static constexpr std::uint32_t kSizeMask = (1U << 30) - 1;

  std::uint32_t start;
  std::uint32_t size : 30;
  std::uint32_t quoted : 1;
  /// Whether the field holds doubled quotes.
  std::uint32_t escaped : 1;

  std::string_view in(std::string_view text) const { return {text.data() + start, size}; }
  /// The field's text, with each doubled quote made single.
  std::string unescaped(std::string_view text, const Dialect& dialect) const;
};

/// Thrown for a line that cannot be read. `line` counts the line ends before it, within the text
/// that is being scanned.
struct BadLine {
  std::int64_t line;
  std::string problem;
};

/// Cuts text into rows of fields. A line ends with LF, CR LF or CR. It may start with a
/// byte-order mark, as it does where files were joined.
class RowScanner {
 public:
  /// Eight bytes past `text` must be readable. Unless it is `whole`, its last row may be cut off.
  RowScanner(std::string_view text, const Dialect& dialect, bool whole)
      : text_(text), dialect_(dialect), whole_(whole) {}

  /// The next row's fields, until the next call; none after the last complete row. Throws BadLine.
  std::span<const Cell> next();

  /// Where the next row starts, and the line ends before that.
  std::size_t position() const { return position_; }
  std::int64_t lines() const { return lines_; }
  /// The line ends before the last row.
  std::int64_t row_line() const { return row_line_; }

 private:
  std::span<const Cell> next_plain();
  std::size_t end_of_field(std::size_t start) const;
  std::size_t skip_spaces(std::size_t at) const;
  std::optional<std::size_t> add_quoted(std::size_t start, std::int64_t& lines);
  void add_cell(std::size_t start, std::size_t end, bool quoted, bool escaped);

  std::string_view text_;
  Dialect dialect_;
  bool whole_;
  std::vector<Cell> cells_;
  // Room for the fields of a plain row.
  std::vector<Cell> plain_;
  std::size_t position_ = 0;
  std::int64_t lines_ = 0;
  std::int64_t row_line_ = 0;
};

std::int64_t count_line_ends(std::string_view text);

/// The length of the complete rows at the start of `text`, as RowScanner takes it.
std::size_t complete_rows(std::string_view text, const Dialect& dialect);

}  // namespace headrace
