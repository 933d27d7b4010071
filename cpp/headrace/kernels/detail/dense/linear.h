#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "headrace/kernels/detail/dense/network.h"
#include "headrace/kernels/detail/dense/tile.h"

namespace headrace::dense {

/// The three products of a layer, over inputs that lie apart. It lasts for one pass over a batch.
/// Calls for different tiles may overlap.
class Linear {
 public:
  Linear(const Layer& layer, std::size_t inputs, std::shared_ptr<BufferPool> pool)
      : layer_(&layer), inputs_(inputs), pool_(std::move(pool)) {}

  /// The jobs must have run before forward().
  void prepare_forward(Jobs& jobs);
  /// Adds the product and the bias to `out`, or else overwrites it up to its padded width.
  void forward(const Tile& tile, std::span<const TileInput> inputs, Rows<float> out,
               bool accumulates) const;

  /// `inputs` are the whole batch's, and need a gradient where `wanted`. The jobs must have run
  /// before backward().
  void prepare_backward(std::size_t rows, std::vector<TileInput> inputs,
                        const std::vector<bool>& wanted, Jobs& jobs);
  /// Writes the inputs' gradients, and keeps `gradient` for the weights'.
  void backward(const Tile& tile, Rows<const float> gradient,
                std::span<const TileInput> inputs) const;
  /// After all tiles: `products` and then `sums` write the gradients of the weights and the bias.
  void finish_backward(Jobs& products, Jobs& sums);

 private:
  const Layer* layer_;
  std::size_t inputs_;
  std::shared_ptr<BufferPool> pool_;
  Floats transposed_;

  std::size_t rows_ = 0;
  std::vector<TileInput> batch_inputs_;
  /// Each input's columns of the weights, as panels.
  std::vector<Floats> weights_;
  /// The gradient of the whole batch's outputs, as panels.
  Floats gradient_;
  TileSums of_bias_;
  Floats partial_sums_;
};

}  // namespace headrace::dense
