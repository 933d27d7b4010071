#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "headrace/base/buffer.h"
#include "headrace/embedding/detail/id_index.h"
#include "headrace/embedding/table_config.h"
#include "headrace/kernels/detail/pooling.h"
#include "headrace/shard/feature.h"

namespace headrace {

/// The features of an Embeddings, resolved against its tables. It never changes.
struct FeatureLayout {
  struct Feature {
    FeatureConfig config;
    std::size_t table;
    std::size_t dim;
    /// If pooled, its first column among the packed ones.
    std::size_t column;
  };

  /// Throws ConfigError.
  FeatureLayout(std::vector<TableConfig> table_configs, std::vector<FeatureConfig> feature_configs,
                bool is_sharded);

  /// A layout of the same tables, with only the features that have these numbers in `all`.
  static std::shared_ptr<const FeatureLayout> select(std::shared_ptr<const FeatureLayout> all,
                                                     std::span<const std::size_t> numbers);

  bool is_on_device(std::size_t table) const {
    return tables[table].on_device && !tables[table].device_memory;
  }
  /// Whether the GPU deduplicates the table's ids. A segment's `ids` then hold every occurrence,
  /// and it has no `indices`.
  bool dedupes_on_device(std::size_t table) const { return is_on_device(table) && !sharded; }

  std::vector<TableConfig> tables;
  std::vector<Feature> features;
  std::size_t packed_width = 0;
  bool sharded;
  /// The layout that these features were selected from, if any.
  std::shared_ptr<const FeatureLayout> whole;
};

/// Consecutive rows of one feature, with their ids deduplicated: the unit of parallel work.
struct Segment {
  Segment(std::size_t feature_index, std::size_t table_index,
          const std::shared_ptr<BufferPool>& pool);

  Bags bags() const;
  /// Sets `counts`.
  void count_occurrences();
  std::size_t num_distinct() const { return ids.as<std::int64_t>().size(); }
  std::size_t num_ids() const {
    if (original != nullptr) return original->num_ids();
    return indices.empty() ? num_distinct() : indices.as<std::uint32_t>().size();
  }

  /// Among the features of its route's layout.
  std::size_t feature;
  std::size_t table;
  std::size_t first_row = 0;
  std::size_t end_row = 0;
  /// The range of the segment's vectors among those of the feature.
  std::size_t first_bag = 0;
  std::size_t num_bags = 0;

  /// The distinct ids.
  Buffer ids;
  /// An earlier segment with the same input and bags, as a wide weight's is to its vector's. This
  /// one then has a copy of its `ids`, and uses its arrays of Bags.
  const Segment* original = nullptr;
  /// The arrays of Bags. A buffer is empty where Bags has a null pointer.
  Buffer indices;
  Buffer starts;
  Buffer weights;
  Buffer divisors;

  /// Set by the table's owner: each distinct id's row, and at least the number that have none.
  Buffer rows;
  std::size_t missing = 0;
  /// Each distinct id's occurrences, if the table needs them.
  Buffer counts;
  /// Among several workers: each distinct id's index among those of its table sent to its owner.
  Buffer slots;
};

struct DeviceRoute;

/// One batch on its way through a step.
struct Route {
  /// Vectors, which lie in `memory` unless they are on the GPU.
  struct Output {
    float* data = nullptr;
    Buffer memory;
  };
  struct Sequence {
    std::vector<std::int64_t> offsets;
    Output vectors;
  };

  /// Calls `work(index)` for every segment. Neighbours share a task, which keeps small ones cheap
  /// and keeps threads out of each other's cache lines.
  void for_segments(int threads, const std::function<void(std::size_t)>& work) const;
  /// `threads`, or 1 if the batch is too small to share.
  int useful_threads(int threads) const { return task_starts.size() > 2 ? threads : 1; }
  std::size_t count_vectors(std::size_t feature) const;
  /// Calls `visit(output, floats)` for the packed vectors and each sequence.
  void for_outputs(const std::function<void(Output&, std::size_t)>& visit);

  std::shared_ptr<const FeatureLayout> layout;
  std::size_t num_rows = 0;
  std::vector<Segment> segments;
  /// The first segment of each task, and then the number of segments.
  std::vector<std::size_t> task_starts{0};

  Output packed;
  /// One per feature; unused for pooled ones.
  std::vector<Sequence> sequences;
  /// Among several workers: the ids that each was asked for, table by table.
  std::vector<std::uint32_t> asked;

  /// Null unless the batch was pooled on the GPU.
  std::shared_ptr<DeviceRoute> device;

  bool training = false;
  /// The Engine's generation when the segments got their rows.
  std::uint64_t generation = 0;
};

/// The first phase of a step: checks the inputs, cuts them into segments and deduplicates those.
/// It reads no table, so it can run ahead. How it cuts depends on the inputs alone, because that
/// decides the order of sums. Throws DataError.
std::shared_ptr<Route> make_route(std::shared_ptr<const FeatureLayout> layout,
                                  std::span<const FeatureInput> inputs, int threads,
                                  const std::shared_ptr<BufferPool>& pool);

}  // namespace headrace
