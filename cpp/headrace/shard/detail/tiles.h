#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "headrace/shard/detail/gradients.h"
#include "headrace/shard/detail/route.h"

// Pooling on the host, forward and backward. A task takes a tile: a run of segments whose vectors
// are neighbours in the output. A tile that would hold up the other threads is split, by bags in
// the forward pass and by ids in the backward pass, so that no sum changes its order.

namespace headrace {

/// Where a feature's vectors lie in a pooled route.
Vectors vectors_of(Route& route, std::size_t feature);

/// The weights of a route's distinct ids.
struct Gatherer {
  /// Writes those of a segment's ids [first, end).
  std::function<void(Segment&, std::size_t first, std::size_t end, float*)> gather;
  /// Whether each call must be for a whole segment.
  bool needs_whole_segments;
};

/// Makes the route's vectors.
void pool_route(Route& route, const Gatherer& gatherer, int threads,
                const std::shared_ptr<BufferPool>& buffers);

/// Sums the gradients of each segment's ids. `start` gives a segment's Gradient without its values,
/// or an empty one if the segment takes none.
std::vector<Gradient> unpool_route(const Route& route, std::span<const FeatureGradient> gradients,
                                   const std::function<Gradient(const Segment&)>& start,
                                   int threads);

}  // namespace headrace
