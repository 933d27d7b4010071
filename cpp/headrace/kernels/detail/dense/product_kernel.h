#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "headrace/kernels/detail/dense/matrix.h"

// The product of two matrices, written once for vectors of any number of lanes.

namespace headrace::dense {

inline constexpr std::size_t kKernelRows = 6;
inline constexpr std::size_t kBlockRows = 8 * kKernelRows;

template <std::size_t Lanes>
struct Simd {
  using Vector [[gnu::vector_size(Lanes * sizeof(float))]] = float;
};

/// Up to kKernelRows rows of a product, whose sums stay in registers.
struct KernelCall {
  std::size_t rows;
  std::size_t depth;
  const float* left;
  std::size_t left_row_stride;
  std::size_t left_depth_stride;
  const float* right;
  std::size_t panel_stride;
  Rows<float> out;
  bool accumulates;
  /// Values of the left side that are needed soon. The kernel prefetches as it would read a row.
  const float* ahead;
};

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops the vector attribute.
template <std::size_t Lanes, std::size_t Vectors>
[[gnu::always_inline]] inline void run_kernel(const KernelCall& call) {
  using Vector = typename Simd<Lanes>::Vector;
  // Rows beyond the last repeat it, and store the same values again.
  const float* left[kKernelRows];
  float* out[kKernelRows];
  Vector sums[kKernelRows][Vectors];
#pragma GCC unroll 6
  for (std::size_t i = 0; i < kKernelRows; ++i) {
    const std::size_t row = std::min(i, call.rows - 1);
    left[i] = call.left + row * call.left_row_stride;
    out[i] = call.out.row(row);
    __builtin_prefetch(out[i] + 2 * Lanes * Vectors, 1);
#pragma GCC unroll 4
    for (std::size_t v = 0; v < Vectors; ++v) {
      Vector start{};
      if (call.accumulates) std::memcpy(&start, out[i] + v * Lanes, sizeof(Vector));
      sums[i][v] = start;
    }
  }
  const float* const end = call.right + call.depth * kPanelColumns;
  const std::size_t step = call.left_depth_stride;
  const std::size_t panel_stride = call.panel_stride;
  std::size_t at = 0;
#pragma GCC unroll 4
  for (const float* right = call.right; right != end; right += kPanelColumns, at += step) {
    // Keeps one index for all rows. The compiler would make six pointers, and spill them.
    asm("" : "+r"(at));  // NOLINT(portability-no-assembler): it has no instruction.
    __builtin_prefetch(call.ahead + at, 0, 2);
    Vector factors[Vectors];
#pragma GCC unroll 4
    for (std::size_t v = 0; v < Vectors; ++v) {
      const std::size_t column = v * Lanes;
      Vector loaded;
      std::memcpy(&loaded, right + column / kPanelColumns * panel_stride + column % kPanelColumns,
                  sizeof(Vector));
      factors[v] = loaded;
    }
#pragma GCC unroll 6
    for (std::size_t i = 0; i < kKernelRows; ++i) {
      const float value = left[i][at];
#pragma GCC unroll 4
      for (std::size_t v = 0; v < Vectors; ++v) sums[i][v] += value * factors[v];
    }
  }
#pragma GCC unroll 6
  for (std::size_t i = 0; i < kKernelRows; ++i) {
#pragma GCC unroll 4
    for (std::size_t v = 0; v < Vectors; ++v) {
      const Vector sum = sums[i][v];
      std::memcpy(out[i] + v * Lanes, &sum, sizeof(Vector));
    }
  }
}
// NOLINTEND(*-avoid-c-arrays)

/// For the last `columns` of a product, which are fewer than the kernel writes.
template <std::size_t Lanes, std::size_t Vectors>
[[gnu::always_inline]] inline void run_kernel_on_edge(KernelCall call, std::size_t columns) {
  std::array<float, kKernelRows * Lanes * Vectors> memory{};
  const Rows<float> whole{memory.data(), Lanes * Vectors};
  const Rows<float> out = call.out;
  for (std::size_t row = 0; call.accumulates && row < call.rows; ++row) {
    std::copy_n(out.row(row), columns, whole.row(row));
  }
  call.out = whole;
  run_kernel<Lanes, Vectors>(call);
  for (std::size_t row = 0; row < call.rows; ++row) {
    std::copy_n(whole.row(row), columns, out.row(row));
  }
}

/// Covers the next columns of a block of rows with the widest kernel that fits into the `columns`
/// that are left. Returns how many it covered.
template <std::size_t Lanes, std::size_t Vectors>
[[gnu::always_inline]] inline std::size_t run_kernels(KernelCall call, std::size_t columns) {
  constexpr std::size_t kWidth = Lanes * Vectors;
  if constexpr (kWidth > kPanelColumns) {
    if (columns < kWidth) return run_kernels<Lanes, Vectors / 2>(call, columns);
  }
  const KernelCall block = call;
  for (std::size_t row = 0; row < block.rows; row += kKernelRows) {
    call.rows = std::min(kKernelRows, block.rows - row);
    call.left = block.left + row * block.left_row_stride;
    call.ahead = block.ahead + row * block.left_row_stride;
    call.out.data = block.out.row(row);
    if (kWidth > kPanelColumns || columns >= kWidth) {
      run_kernel<Lanes, Vectors>(call);
    } else {
      run_kernel_on_edge<Lanes, Vectors>(call, columns);
    }
  }
  return kWidth;
}

/// `Vectors` times kKernelRows sums, and `Vectors` factors, must fit into the registers.
template <std::size_t Lanes, std::size_t Vectors>
[[gnu::always_inline]] inline void multiply_with(const Product& product) {
  // A transposed left side takes a cache line per step of depth, and a wide kernel four of the
  // right side. Those must stay in the first cache for a block of rows.
  const std::size_t block_depth =
      product.left_is_transposed || Lanes * Vectors > kPanelColumns ? 128 : 1024;
  KernelCall call{};
  call.left_row_stride = product.left_is_transposed ? 1 : product.left.stride;
  call.left_depth_stride = product.left_is_transposed ? product.left.stride : 1;
  call.panel_stride = product.right.depth * kPanelColumns;
  for (std::size_t start = 0; start == 0 || start < product.depth; start += block_depth) {
    call.depth = std::min(block_depth, product.depth - start);
    call.accumulates = product.accumulates || start > 0;
    for (std::size_t row = 0; row < product.rows; row += kBlockRows) {
      call.rows = std::min(kBlockRows, product.rows - row);
      call.left = product.left.data + row * call.left_row_stride + start * call.left_depth_stride;
      for (std::size_t column = 0; column < product.columns;) {
        const std::size_t in_panel = column % kPanelColumns;
        call.right = product.right.at(start, column - in_panel) + in_panel;
        // The passes over a block share out the prefetching of the next.
        const std::size_t pass = column / (Lanes * Vectors) % kKernelRows;
        call.ahead = call.left + (kBlockRows + pass) * call.left_row_stride;
        call.out = {product.out.row(row) + column, product.out.stride};
        column += run_kernels<Lanes, Vectors>(call, product.columns - column);
      }
    }
  }
}

}  // namespace headrace::dense
