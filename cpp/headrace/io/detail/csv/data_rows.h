#pragma once

#include <algorithm>
#include <bitset>
#include <span>
#include <string_view>
#include <vector>

#include "headrace/column/detail/parse_text.h"
#include "headrace/data/csv_options.h"
#include "headrace/io/detail/csv/layout.h"

namespace headrace {

/// The rows of data in a piece of a file: without blank lines, and without the further headers of
/// files that were joined. It borrows all that it is given.
class DataRows {
 public:
  DataRows(std::string_view text, const CsvLayout& layout, const CsvOptions& options);

  /// A field for each column; none after the last row. Throws BadLine.
  std::span<const Cell> next() {
    const std::size_t columns = layout_->names.size();
    while (true) {
      row_start_ = scanner_.position();
      const std::span<const Cell> cells = scanner_.next();
      if (cells.empty()) return {};
      if (scanner_.lines() > scanner_.row_line() + 1) check_quotes();
      is_empty_ = is_blank(cells);
      if (is_empty_ ? !keeps_empty_rows_ || cells.size() < columns : is_heading(cells)) continue;
      if (cells.size() >= columns && is_blank(cells.subspan(columns))) return cells.first(columns);
      refuse_length(cells.size());
    }
  }

  const RowScanner& scanner() const { return scanner_; }
  /// Where the last row starts, and whether it is nothing but separators.
  std::size_t row_start() const { return row_start_; }
  bool is_empty() const { return is_empty_; }

  /// The row's `cells`, with each null as an empty field without quotes. Valid until the next call.
  std::span<const Cell> with_nulls_emptied(std::span<const Cell> cells) {
    if (!layout_->dialect.quoted_nulls && options_->null_values.empty()) return cells;
    emptied_.assign(cells.begin(), cells.end());
    for (Cell& cell : emptied_) {
      if (is_null(cell)) cell = {cell.start, 0, 0, 0};
    }
    return emptied_;
  }

 private:
  bool is_null(Cell cell) const {
    if (cell.size == 0) return cell.quoted == 0 || layout_->dialect.quoted_nulls;
    return !options_->null_values.empty() &&
           std::ranges::count(options_->null_values, cell.in(text_)) > 0;
  }

  bool is_blank(std::span<const Cell> cells) const {
    return std::ranges::all_of(cells, [this](Cell cell) {
      return (cell.quoted == 0 || layout_->dialect.quoted_nulls) &&
             trim_spaces(cell.in(text_)).empty();
    });
  }

  bool is_heading(std::span<const Cell> cells) const {
    return heading_starts_[key_of(trim_spaces(cells.front().in(text_)))] && repeats_heading(cells);
  }
  static std::size_t key_of(std::string_view value) {
    return value.empty() ? 0
                         : static_cast<unsigned char>(value.front()) + 256 * (value.size() % 16);
  }

  bool repeats_heading(std::span<const Cell> cells) const;
  void check_quotes() const;
  [[noreturn]] void refuse_length(std::size_t fields) const;

  std::string_view text_;
  const CsvLayout* layout_;
  const CsvOptions* options_;
  RowScanner scanner_;
  bool keeps_empty_rows_;
  // The key_of() of each name and unit. It rules out most rows without a comparison.
  std::bitset<std::size_t{256} * 16> heading_starts_;
  std::vector<Cell> emptied_;
  std::size_t row_start_ = 0;
  bool is_empty_ = false;
};

}  // namespace headrace
