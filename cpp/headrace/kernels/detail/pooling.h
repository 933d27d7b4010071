#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace headrace {

/// Groups of ids, each of which becomes one vector. An id is given by its index among the distinct
/// ones.
struct Bags {
  std::size_t count;
  const std::uint32_t* indices;
  /// Bag b holds indices [starts[b], starts[b + 1]). If null, it holds index b alone, and there are
  /// neither weights nor divisors.
  const std::uint32_t* starts;
  /// One per id, or null.
  const float* weights;
  /// One per bag, or null. A divisor of 0 gives zeros.
  const float* divisors;
};

/// A feature's bags, and `dim` weights for each of its distinct ids.
struct PoolInput {
  Bags bags;
  std::size_t dim;
  const float* rows;
};

/// Where the vectors of neighbouring features go: those of bag b side by side at data + b * stride.
struct PoolOutput {
  float* data;
  std::size_t stride;
  /// The size of the whole output that `data` lies in.
  std::size_t all_floats;
};

/// Whether each vector of `dim` floats is made of whole cache lines.
bool fills_lines(std::size_t dim, const float* data, std::size_t stride);

/// Writes the weighted sum of each bag's rows, over its divisor, for the bags [first, end).
void pool(std::span<const PoolInput> inputs, std::size_t first, std::size_t end, PoolOutput out);

/// A feature's bags, their gradients, and `dim` sums for each of its distinct ids.
struct UnpoolInput {
  Bags bags;
  std::size_t dim;
  const float* gradients;
  std::size_t stride;
  float* sums;
};

/// The transpose of pool(): adds each bag's gradient to the sums of its ids, in order. All inputs
/// have the same number of bags.
void unpool(std::span<const UnpoolInput> inputs);
/// The share of unpool() that falls to some ids, given by their `positions` in Bags::indices.
/// `bags` holds the bag of every position; it is empty if Bags::starts is null.
void unpool_some(const UnpoolInput& input, std::span<const std::uint32_t> positions,
                 std::span<const std::uint32_t> bags);

/// The sum of squares in double precision. It is finite unless a value is not.
double squared_norm(std::span<const float> values);

}  // namespace headrace
