#pragma once

#include <cstddef>
#include <span>

#include "headrace/kernels/detail/dense/matrix.h"
#include "headrace/kernels/detail/dense/tile.h"

// The interactions of network.h, on the rows of one tile.

namespace headrace::dense {

void concatenate(std::span<const TileInput> inputs, std::size_t rows, Rows<float> out);
/// Gives each input its columns of the concatenation's gradient.
void split_gradient(std::span<const TileInput> inputs, std::size_t rows,
                    Rows<const float> gradient);

class DotProducts {
 public:
  /// Each input is a whole number of vectors.
  DotProducts(std::span<const TileInput> inputs, std::size_t dim,
              const std::shared_ptr<BufferPool>& pool);

  static std::size_t width(std::size_t vectors, std::size_t dim) {
    return dim + vectors * (vectors - 1) / 2;
  }

  void forward(std::size_t rows, Rows<float> out) const;
  void backward(std::size_t rows, Rows<const float> gradient) const;

 private:
  std::span<const TileInput> inputs_;
  std::size_t dim_;
  std::size_t count_ = 0;
  /// For one row: its vectors side by side, the same as panels, and a value for each pair.
  Floats vectors_;
  Floats panels_;
  Floats pairs_;
};

struct Factorization {
  TileInput input;
  std::size_t dim;
  /// Optional.
  const float* gates;

  /// Writes `dim` products per row.
  void forward(std::size_t rows, Rows<float> out) const;
  /// Adds to `of_gates`, if there are gates.
  void backward(std::size_t rows, Rows<const float> gradient, float* of_gates) const;
};

}  // namespace headrace::dense
