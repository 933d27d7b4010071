#pragma once

#include <cstddef>

#include "headrace/base/detail/isa.h"
#include "headrace/kernels/detail/dense/matrix.h"

namespace headrace::dense {

/// The elementwise part of DCNv2's layer, `first * product + residual`, on the rows of one tile.
struct Cross {
  std::size_t rows;
  std::size_t columns;
  Rows<const float> first;
  Rows<const float> product;

  void forward(Rows<const float> residual, Rows<float> out) const {
    with_widest_isa([=, *this] {
      for (std::size_t row = 0; row < rows; ++row) {
        float* __restrict values = out.row(row);
        for (std::size_t i = 0; i < columns; ++i) {
          values[i] = first.row(row)[i] * product.row(row)[i] + residual.row(row)[i];
        }
      }
    });
  }

  /// `gradient` is also the residual's. Adds to `of_first`, and overwrites `of_product`.
  void backward(Rows<const float> gradient, Rows<float> of_first, Rows<float> of_product) const {
    with_widest_isa([=, *this] {
      for (std::size_t row = 0; row < rows; ++row) {
        float* __restrict sums = of_first.row(row);
        float* __restrict values = of_product.row(row);
        for (std::size_t i = 0; i < columns; ++i) {
          sums[i] += gradient.row(row)[i] * product.row(row)[i];
          values[i] = gradient.row(row)[i] * first.row(row)[i];
        }
      }
    });
  }
};

}  // namespace headrace::dense
