// The build lets the compiler fuse multiplies with adds in this file alone.

#include "headrace/kernels/detail/dense/matrix.h"

#include <algorithm>
#include <cstring>

#include "headrace/base/detail/isa.h"
#include "headrace/kernels/detail/dense/product_kernel.h"

namespace headrace::dense {

void multiply(const Product& product) {
  if (product.depth == 0 && product.accumulates) return;
#ifdef HEADRACE_AVX2
  if (active_isa() == Isa::kAvx512) return run_avx512([&] { multiply_with<16, 4>(product); });
  if (active_isa() == Isa::kAvx2) return run_avx2([&] { multiply_with<8, 2>(product); });
#endif
  multiply_with<4, 2>(product);
}

void pack(Rows<const float> source, std::size_t rows, std::size_t columns, Panels<float> panels,
          std::size_t first_row) {
  with_best_isa([=] {
    for (std::size_t column = 0; column < columns; column += kPanelColumns) {
      const std::size_t count = std::min(kPanelColumns, columns - column);
      for (std::size_t row = 0; row < rows; ++row) {
        const float* from = source.row(row) + column;
        float* to = panels.at(first_row + row, column);
        if (count == kPanelColumns) {
          std::memcpy(to, from, kPanelColumns * sizeof(float));
        } else {
          std::fill_n(to, kPanelColumns, 0.0F);
          for (std::size_t i = 0; i < count; ++i) to[i] = from[i];
        }
      }
    }
  });
}

void pack_transposed(Rows<const float> source, std::size_t rows, std::size_t columns,
                     Panels<float> panels) {
  for (std::size_t column = 0; column < columns; column += kPanelColumns) {
    const std::size_t count = std::min(kPanelColumns, columns - column);
    if (count < kPanelColumns) std::fill_n(panels.at(0, column), rows * kPanelColumns, 0.0F);
    transpose(source.from(column), count, rows, {panels.at(0, column), kPanelColumns});
  }
}

void transpose(Rows<const float> source, std::size_t rows, std::size_t columns, Rows<float> out) {
  using Vector = Simd<4>::Vector;
  const auto load = [=](std::size_t row, std::size_t column) {
    return load_unaligned<Vector>(source.row(row) + column);
  };
  const auto store = [=](std::size_t row, std::size_t column, Vector values) {
    std::memcpy(out.row(row) + column, &values, sizeof(values));
  };
  const std::size_t whole_rows = rows / 4 * 4;
  const std::size_t whole_columns = columns / 4 * 4;
  for (std::size_t j = 0; j < whole_columns; j += 4) {
    for (std::size_t i = 0; i < whole_rows; i += 4) {
      const Vector low01 = __builtin_shufflevector(load(i, j), load(i + 1, j), 0, 4, 1, 5);
      const Vector high01 = __builtin_shufflevector(load(i, j), load(i + 1, j), 2, 6, 3, 7);
      const Vector low23 = __builtin_shufflevector(load(i + 2, j), load(i + 3, j), 0, 4, 1, 5);
      const Vector high23 = __builtin_shufflevector(load(i + 2, j), load(i + 3, j), 2, 6, 3, 7);
      store(j, i, __builtin_shufflevector(low01, low23, 0, 1, 4, 5));
      store(j + 1, i, __builtin_shufflevector(low01, low23, 2, 3, 6, 7));
      store(j + 2, i, __builtin_shufflevector(high01, high23, 0, 1, 4, 5));
      store(j + 3, i, __builtin_shufflevector(high01, high23, 2, 3, 6, 7));
    }
  }
  for (std::size_t i = 0; i < rows; ++i) {
    for (std::size_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      out.row(j)[i] = source.row(i)[j];
    }
  }
}

}  // namespace headrace::dense
