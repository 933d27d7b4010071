#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "headrace/base/buffer.h"
#include "headrace/io/detail/csv/data_rows.h"

namespace headrace {

/// Some columns of one piece of a text file. Their fields are copied out of the rows while those
/// are in cache, so that reading a column later touches little but its own text.
class PieceFields {
 public:
  explicit PieceFields(const std::shared_ptr<BufferPool>& pool) : text_(pool), cells_(pool) {}

  /// Takes the `wanted` columns of the next `count` of `rows`, which are cut from `text`. That has
  /// a Buffer's slack. Returns false if there are fewer. Throws BadLine.
  bool take(DataRows& rows, std::size_t count, std::string_view text,
            std::span<const std::size_t> wanted, const Dialect& dialect);

  /// Eight bytes past it are readable.
  std::string_view text() const { return {text_.as<char>().data(), text_.size()}; }
  /// The fields of wanted column `index`. None is escaped, and a null is empty and not quoted.
  std::span<const Cell> column(std::size_t index) const {
    return cells_.as<Cell>().subspan(index * rows_, rows_);
  }

 private:
  Buffer text_;
  Buffer cells_;
  std::size_t rows_ = 0;
};

}  // namespace headrace
