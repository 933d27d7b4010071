#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "headrace/kernels/detail/dense/network.h"
#include "headrace/kernels/detail/dense/tile.h"

namespace headrace::dense {

/// What follows a layer's product: normalisation, ReLU and dropout. It lasts for one pass over a
/// batch. Calls for different tiles may overlap.
///
/// A saved row holds the outputs and, with normalisation, the normalised values and the reciprocal
/// of their deviation.
class Activation {
 public:
  explicit Activation(const Layer& layer) : layer_(&layer) {}

  bool is_identity() const { return !layer_->relu && !normalizes(); }
  std::size_t saved_width() const {
    return normalizes() ? padded(layer_->outputs) + padded(layer_->outputs + 1)
                        : padded(layer_->outputs);
  }

  /// Turns the products at the start of `saved` into the outputs.
  void forward(const Tile& tile, Rows<float> saved, std::uint64_t seed) const;

  void prepare_backward(std::size_t rows, const std::shared_ptr<BufferPool>& pool);
  /// Turns the gradient of the outputs into that of the products.
  void backward(const Tile& tile, Rows<const float> saved, Rows<float> gradient) const;
  /// After all tiles: writes the gradients of the normalisation's parameters.
  void finish_backward() const;

 private:
  bool normalizes() const { return layer_->norm_weight.values != nullptr; }

  const Layer* layer_;
  TileSums of_weight_;
  TileSums of_bias_;
};

}  // namespace headrace::dense
