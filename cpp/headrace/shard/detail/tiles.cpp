#include "headrace/shard/detail/tiles.h"

#include <algorithm>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/kernels/detail/partition.h"
#include "headrace/kernels/detail/pooling.h"

namespace headrace {
namespace {

constexpr std::size_t kTasksPerThread = 3;
constexpr std::size_t kMinPartIds = 2048;
constexpr std::size_t kLineFloats = 16;

// In floats.
struct TileLimits {
  // Up to this width, a tile grows even beyond one task's share of the work.
  std::size_t min_width;
  std::size_t max_width;
  // Of its distinct rows, which should stay in a near cache.
  std::size_t max_rows;
};

// Tiles that meet within a cache line both fetch it, so there they are wider.
constexpr TileLimits kWholeLines{0, 128, 80 << 10};
constexpr TileLimits kSharedLinesForward{128, 256, 256 << 10};
constexpr TileLimits kSharedLinesBackward{0, 128, 160 << 10};

struct Tile {
  std::size_t first;
  std::size_t end;
  std::size_t width = 0;
  std::size_t row_floats = 0;
  std::size_t ids = 0;
  std::size_t cost = 0;
};

std::size_t dim_of(const Route& route, const Segment& segment) {
  return route.layout->features[segment.feature].dim;
}

// Reading an id's index takes about as long as moving eight floats.
std::size_t cost_of(const Route& route, const Segment& segment) {
  return std::max(segment.num_ids(), segment.num_bags) * (dim_of(route, segment) + 8);
}

std::size_t cost_of(const Route& route) {
  std::size_t cost = 0;
  for (const Segment& segment : route.segments) cost += cost_of(route, segment);
  return cost;
}

std::size_t task_cost(const Route& route, int threads) {
  return threads == 1 ? SIZE_MAX
                      : cost_of(route) / (kTasksPerThread * static_cast<std::size_t>(threads)) + 1;
}

std::vector<Tile> cut_tiles(const Route& route, int threads, TileLimits if_lines_are_shared) {
  const TileLimits limits =
      route.layout->packed_width % kLineFloats == 0 ? kWholeLines : if_lines_are_shared;
  const std::size_t max_cost = task_cost(route, threads);
  std::vector<Tile> tiles;
  bool is_open = false;
  for (std::size_t index = 0; index < route.segments.size(); ++index) {
    const Segment& segment = route.segments[index];
    const std::size_t dim = dim_of(route, segment);
    const std::size_t cost = cost_of(route, segment);
    const std::size_t row_floats = segment.num_distinct() * dim;
    const bool may_join = route.layout->features[segment.feature].config.pooling &&
                          segment.num_bags == route.num_rows;
    const auto fits = [&](const Tile& tile) {
      return tile.width + dim <= limits.max_width &&
             tile.row_floats + row_floats <= limits.max_rows &&
             (tile.cost + cost <= max_cost || tile.width < limits.min_width);
    };
    if (!is_open || !may_join || !fits(tiles.back())) tiles.push_back({index, index});
    Tile& tile = tiles.back();
    tile.end = index + 1;
    tile.width += dim;
    tile.row_floats += row_floats;
    tile.ids += segment.num_ids();
    tile.cost += cost;
    is_open = may_join;
  }
  return tiles;
}

// One segment's backward pass, split by id.
class SplitBackward {
 public:
  SplitBackward(const UnpoolInput& input, std::size_t ids, std::size_t parts)
      : input_(input),
        partition_({&ids, 1}, parts),
        bags_(input.bags.starts == nullptr ? 0 : ids) {}

  const Partition& partition() const { return partition_; }
  std::size_t num_bags_to_list() const { return bags_.empty() ? 0 : input_.bags.count; }

  void list_bags(std::size_t first, std::size_t end) {
    const std::uint32_t* starts = input_.bags.starts;
    for (std::size_t bag = first; bag < end; ++bag)
      std::fill(bags_.data() + starts[bag], bags_.data() + starts[bag + 1], bag);
  }

  // The frequent ids come first, so the parts take turns, a cache line of sums at a time.
  void sort_block(std::size_t block) {
    const auto per_line = static_cast<std::uint32_t>(ceil_div(kLineFloats, input_.dim));
    const auto parts = static_cast<std::uint32_t>(partition_.num_parts());
    partition_.sort_block(
        block, [](std::size_t, std::size_t) { return true; },
        [&](std::size_t, std::size_t i) { return input_.bags.indices[i] / per_line % parts; });
  }

  void sum(std::size_t part) const {
    std::vector<std::uint32_t> positions;
    positions.reserve(partition_.size_of(part));
    partition_.for_each(part, [&](std::size_t, std::uint32_t i) { positions.push_back(i); });
    count_work(positions.size());
    unpool_some(input_, positions, bags_);
  }

 private:
  UnpoolInput input_;
  Partition partition_;
  std::vector<std::uint32_t> bags_;
};

template <class Item, class Size>
std::vector<std::size_t> sizes_of(const std::vector<Item>& items, const Size& size) {
  std::vector<std::size_t> sizes(items.size());
  std::ranges::transform(items, sizes.begin(), size);
  return sizes;
}

void unpool_split(std::vector<SplitBackward>& split, const std::vector<Gradient*>& gradients,
                  int threads) {
  const std::vector<std::size_t> entries = sizes_of(gradients, &Gradient::size);
  parallel_ranges(threads, entries, [&](std::size_t i, std::size_t first, std::size_t end) {
    const std::size_t dim = gradients[i]->dim;
    std::ranges::fill(gradients[i]->values.as<float>().subspan(first * dim, (end - first) * dim),
                      0.0F);
  });
  parallel_ranges(
      threads, sizes_of(split, &SplitBackward::num_bags_to_list),
      [&](std::size_t i, std::size_t first, std::size_t end) { split[i].list_bags(first, end); });
  parallel_for_each(threads,
                    sizes_of(split, [](const auto& each) { return each.partition().num_blocks(); }),
                    [&](std::size_t i, std::size_t block) { split[i].sort_block(block); });
  parallel_for_each(threads,
                    sizes_of(split, [](const auto& each) { return each.partition().num_parts(); }),
                    [&](std::size_t i, std::size_t part) { split[i].sum(part); });
  parallel_ranges(threads, entries, [&](std::size_t i, std::size_t first, std::size_t end) {
    gradients[i]->drop_missing(first, end);
  });
  measure_gradients(gradients, threads);
}

}  // namespace

Vectors vectors_of(Route& route, std::size_t feature) {
  const FeatureLayout::Feature& resolved = route.layout->features.at(feature);
  const std::size_t count = route.count_vectors(feature);
  if (resolved.config.pooling) {
    return {route.packed.data + (count > 0 ? resolved.column : 0), count, resolved.dim,
            route.layout->packed_width};
  }
  return {route.sequences[feature].vectors.data, count, resolved.dim, resolved.dim};
}

void pool_route(Route& route, const Gatherer& gatherer, int threads,
                const std::shared_ptr<BufferPool>& buffers) {
  route.for_outputs([&](Route::Output& output, std::size_t floats) {
    output.memory = Buffer(buffers);
    output.data = output.memory.reset<float>(floats);
  });
  threads = route.useful_threads(threads);
  const std::vector<Tile> tiles = cut_tiles(route, threads, kSharedLinesForward);
  const std::vector<std::size_t> parts =
      sizes_of(tiles, [cost = task_cost(route, threads)](const Tile& tile) {
        return std::max<std::size_t>(std::min(tile.cost / cost, tile.ids / kMinPartIds), 1);
      });
  std::vector<Buffer> gathered(route.segments.size());
  const auto make_room = [&](std::size_t index) {
    const Segment& segment = route.segments[index];
    gathered[index] = Buffer(buffers);
    gathered[index].reset<float>(segment.num_distinct() * dim_of(route, segment));
  };
  const auto gather = [&](std::size_t index, std::size_t first, std::size_t end) {
    Segment& segment = route.segments[index];
    gatherer.gather(segment, first, end,
                    gathered[index].as<float>().data() + first * dim_of(route, segment));
  };

  // The parts of a tile share its rows, which are therefore gathered beforehand.
  std::vector<std::size_t> shared(route.segments.size());
  for (std::size_t tile = 0; tile < tiles.size(); ++tile) {
    for (std::size_t i = tiles[tile].first; parts[tile] > 1 && i < tiles[tile].end; ++i) {
      make_room(i);
      shared[i] = gatherer.needs_whole_segments ? 1 : route.segments[i].num_distinct();
    }
  }
  if (gatherer.needs_whole_segments) {
    parallel_for_each(threads, shared, [&](std::size_t index, std::size_t) {
      gather(index, 0, route.segments[index].num_distinct());
    });
  } else {
    parallel_ranges(threads, shared, gather);
  }

  parallel_for_each(threads, parts, [&](std::size_t number, std::size_t part) {
    const Tile& tile = tiles[number];
    std::vector<PoolInput> inputs;
    for (std::size_t index = tile.first; index < tile.end; ++index) {
      const Segment& segment = route.segments[index];
      if (parts[number] == 1) {
        make_room(index);
        gather(index, 0, segment.num_distinct());
      }
      inputs.push_back(
          {segment.bags(), dim_of(route, segment), gathered[index].as<float>().data()});
    }
    const Segment& segment = route.segments[tile.first];
    const Vectors out = vectors_of(route, segment.feature);
    count_work(tile.ids / parts[number]);
    pool(inputs, segment.num_bags * part / parts[number],
         segment.num_bags * (part + 1) / parts[number],
         {out.data + segment.first_bag * out.stride, out.stride, out.count * out.stride});
    // The next tile then finds this memory in the cache.
    for (std::size_t index = tile.first; parts[number] == 1 && index < tile.end; ++index)
      gathered[index].release();
  });
}

std::vector<Gradient> unpool_route(const Route& route, std::span<const FeatureGradient> gradients,
                                   const std::function<Gradient(const Segment&)>& start,
                                   int threads) {
  threads = route.useful_threads(threads);
  const std::vector<Tile> tiles = cut_tiles(route, threads, kSharedLinesBackward);
  // Splitting doubles the work, so it is for a tile that would take more than two threads' share.
  const std::vector<std::size_t> parts =
      sizes_of(tiles, [&, all = cost_of(route)](const Tile& tile) {
        const std::size_t shares = ceil_div(tile.cost * static_cast<std::size_t>(threads), all + 1);
        return shares <= 2 ? 1 : std::clamp<std::size_t>(tile.ids / kMinPartIds, 1, 2 * shares);
      });
  std::vector<Gradient> reduced(route.segments.size());
  const auto input_of = [&](std::size_t index) {
    const Segment& segment = route.segments[index];
    const auto [data, stride] = gradients[segment.feature];
    return UnpoolInput{segment.bags(), reduced[index].dim, data + segment.first_bag * stride,
                       stride, reduced[index].values.as<float>().data()};
  };
  parallel_for(threads, tiles.size(), [&](std::size_t number) {
    const Tile& tile = tiles[number];
    std::vector<UnpoolInput> inputs;
    for (std::size_t index = tile.first; index < tile.end; ++index) {
      reduced[index] = start(route.segments[index]);
      if (reduced[index].size() == 0 || parts[number] > 1) continue;
      std::ranges::fill(reduced[index].values.as<float>(), 0.0F);
      inputs.push_back(input_of(index));
    }
    if (inputs.empty()) return;
    count_work(tile.ids);
    unpool(inputs);
    for (std::size_t index = tile.first; index < tile.end; ++index)
      reduced[index].drop_missing_and_measure();
  });

  // A tile that is split has one segment: a second would not have fitted.
  std::vector<SplitBackward> split;
  std::vector<Gradient*> split_gradients;
  for (std::size_t number = 0; number < tiles.size(); ++number) {
    const std::size_t index = tiles[number].first;
    if (parts[number] == 1 || reduced[index].size() == 0) continue;
    split.emplace_back(input_of(index), tiles[number].ids, parts[number]);
    split_gradients.push_back(&reduced[index]);
  }
  if (!split.empty()) unpool_split(split, split_gradients, threads);
  return reduced;
}

}  // namespace headrace
