#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "headrace/base/buffer.h"
#include "headrace/kernels/detail/dense/matrix.h"

namespace headrace::dense {

/// Borrowed, contiguous values. Backward overwrites `gradient`, unless that is null.
struct Parameter {
  const float* values = nullptr;
  float* gradient = nullptr;
};

/// A linear layer, and then optionally layer normalisation, ReLU and dropout.
struct Layer {
  std::size_t outputs = 0;
  /// `outputs` by the layer's inputs.
  Parameter weight;
  /// Optional.
  Parameter bias{};
  /// The scale and the shift of the normalisation. Both are null if there is none.
  Parameter norm_weight{};
  Parameter norm_bias{};
  float norm_epsilon = 0;
  bool relu = false;
  /// Below 1, and only with `relu`.
  float dropout = 0;
  /// If not 0, this and the layers before it, so many in all, make one cross layer of DCNv2: their
  /// product times the interaction's result, plus their input. None of them has an activation.
  std::size_t cross_layers = 0;
};

/// Borrowed columns, which may be a part of wider rows. Backward overwrites `gradient`, unless that
/// is null.
struct Input {
  std::size_t columns = 0;
  Rows<const float> values;
  Rows<float> gradient{};
};

/// What a branch makes of its inputs, before its layers. The last two read vectors of `dim`.
enum class Interaction : std::uint8_t {
  /// The first layer reads the inputs where they lie.
  kNone,
  /// A copy of the inputs side by side, which cross layers need.
  kConcatenation,
  /// DLRM's: the first vector, and then the dot product of each vector with every earlier one.
  kDotProducts,
  /// A factorisation machine's, of one input: the sum of the elementwise products of all pairs.
  kFactorization,
};

struct Branch {
  /// Indices of the network's inputs.
  std::vector<std::size_t> inputs;
  Interaction interaction = Interaction::kNone;
  std::size_t dim = 0;
  /// Optional, for kFactorization: a factor for each vector.
  Parameter gates{};
  /// Only a network's sole branch may have none, and then needs an interaction.
  std::vector<Layer> layers{};
};

/// A dense model that is the sum of its branches. It takes a tile of rows through all of them while
/// the tile is in the cache. Every input must be read by a branch.
///
/// The work is cut by the shapes alone, so results do not depend on the number of threads.
struct Network {
  std::size_t rows = 0;
  std::vector<Input> inputs;
  std::vector<Branch> branches;
  /// Selects the units that dropout clears.
  std::uint64_t seed = 0;
  int threads = 1;
  std::shared_ptr<BufferPool> pool;

  /// The columns that the first layer of a branch reads.
  std::size_t interaction_width(const Branch& branch) const;
  std::size_t outputs() const;
  /// The floats per row that forward() leaves for backward().
  std::size_t saved_width() const;

  /// Writes `rows` by `outputs()`. `saved` is null if backward() will not follow.
  void forward(float* out, float* saved) const;
  /// From the gradient of forward()'s `out`, and what it saved.
  void backward(const float* gradient, const float* saved) const;
};

}  // namespace headrace::dense
