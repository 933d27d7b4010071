#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "headrace/base/detail/mapping.h"
#include "headrace/embedding/detail/id_index.h"

namespace headrace {

/// One value per row number, zero at first. Growth neither copies nor touches memory.
template <class T>
class RowArray {
 public:
  void reserve(std::size_t rows) { mapping_.grow(rows * sizeof(T)); }
  T& operator[](RowNumber row) { return reinterpret_cast<T*>(mapping_.data())[row]; }
  const T& operator[](RowNumber row) const { return reinterpret_cast<T*>(mapping_.data())[row]; }

  RowArray copy() const {
    RowArray other;
    other.mapping_.grow(mapping_.size());
    std::copy_n(mapping_.data(), mapping_.size(), other.mapping_.data());
    return other;
  }

 private:
  Mapping mapping_;
};

/// Rows of a fixed size, at least 4 bytes, that keep their numbers. Freed rows are used again.
class RowStore {
 public:
  RowStore(std::size_t row_bytes, Mapping mapping)
      : row_bytes_(row_bytes), mapping_(std::move(mapping)) {}

  std::size_t capacity() const {
    return std::min<std::size_t>(mapping_.size() / row_bytes_, kNoRow);
  }
  /// All row numbers ever given out are below this.
  std::size_t extent() const { return extent_; }

  /// Makes capacity() at least `rows`, and may move the rows. Throws std::bad_alloc.
  void reserve(std::size_t rows) {
    if (rows > capacity()) mapping_.grow(std::max(rows, capacity() + capacity() / 4) * row_bytes_);
  }

  /// There must be capacity. The row's contents are unspecified.
  RowNumber allocate() {
    if (first_free_ == kNoRow) return extent_++;
    const RowNumber row = first_free_;
    std::memcpy(&first_free_, (*this)[row], sizeof(RowNumber));
    return row;
  }

  void free(RowNumber row) {
    std::memcpy((*this)[row], &first_free_, sizeof(RowNumber));
    first_free_ = row;
  }

  /// For a new store: takes and frees the rows that `other` has, so that both go on to give out the
  /// same numbers. Throws std::bad_alloc.
  void number_like(const RowStore& other) {
    reserve(other.extent_);
    extent_ = other.extent_;
    first_free_ = other.first_free_;
    for (RowNumber row = first_free_; row != kNoRow;) {
      std::memcpy((*this)[row], other[row], sizeof(RowNumber));
      std::memcpy(&row, other[row], sizeof(RowNumber));
    }
  }

  std::byte* operator[](RowNumber row) const { return mapping_.data() + row * row_bytes_; }

 private:
  std::size_t row_bytes_;
  Mapping mapping_;
  RowNumber extent_ = 0;
  // Each free row holds the number of the next.
  RowNumber first_free_ = kNoRow;
};

}  // namespace headrace
