#pragma once

#include <array>
#include <cstddef>

#include "headrace/base/detail/arithmetic.h"

namespace headrace::dense {

/// Rows of floats that lie `stride` apart. It owns nothing.
template <class Float>
struct Rows {
  Float* data = nullptr;
  std::size_t stride = 0;

  Float* row(std::size_t index) const { return data + index * stride; }
  /// The rows from `first_row` on, starting at `first_column`. Null rows stay null.
  Rows from(std::size_t first_row, std::size_t first_column = 0) const {
    return {data == nullptr ? nullptr : row(first_row) + first_column, stride};
  }
  Rows<const Float> as_const() const { return {data, stride}; }
};

inline constexpr std::size_t kPanelColumns = 16;

constexpr std::size_t padded(std::size_t columns) { return round_up(columns, kPanelColumns); }

/// The right side of a product, cut into panels of kPanelColumns columns. Each panel holds its rows
/// one after another, and the last is filled up to its full width.
template <class Float>
struct Panels {
  Float* data = nullptr;
  /// The rows of a panel.
  std::size_t depth = 0;

  /// `column` is the first of a panel.
  Float* at(std::size_t row, std::size_t column) const {
    return data + column * depth + row * kPanelColumns;
  }
  /// The rows from `first_row` on, for reading.
  Panels<const Float> from(std::size_t first_row) const { return {at(first_row, 0), depth}; }
};

/// `out = left * right`, where `left` is `rows` by `depth` and `right` is `depth` by `columns`.
struct Product {
  std::size_t rows;
  std::size_t depth;
  std::size_t columns;
  Rows<const float> left;
  /// Whether `left` holds the transpose, `depth` by `rows`.
  bool left_is_transposed = false;
  Panels<const float> right;
  Rows<float> out;
  /// Whether to add to `out`, and not to overwrite it.
  bool accumulates = false;
};

/// Runs on the caller's thread. Each element is summed in the order of `depth`, so it depends on no
/// other row or column. AVX2 and AVX-512 use fused multiply-adds, and so differ from the baseline
/// in rounding.
void multiply(const Product& product);

/// Copies `rows` by `columns` values into panels, and fills the last one up with zeros.
void pack(Rows<const float> source, std::size_t rows, std::size_t columns, Panels<float> panels,
          std::size_t first_row = 0);

/// Like pack(), from a `source` that holds the transpose, `columns` by `rows`.
void pack_transposed(Rows<const float> source, std::size_t rows, std::size_t columns,
                     Panels<float> panels);

/// Writes the transpose of `source`, which is `rows` by `columns`.
void transpose(Rows<const float> source, std::size_t rows, std::size_t columns, Rows<float> out);

/// The sum of `term(i)` for i below `count`, in an order that suits vector instructions.
template <class Term>
[[gnu::always_inline]] inline float sum_over(std::size_t count, const Term& term) {
  std::array<float, 8> sums{};
  std::size_t start = 0;
  for (; start + sums.size() <= count; start += sums.size()) {
#pragma GCC unroll 1  // Unrolled, the lanes would be taken for eight scalar sums.
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += term(start + lane);
  }
  float total =
      ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
  for (; start < count; ++start) total += term(start);
  return total;
}

}  // namespace headrace::dense
