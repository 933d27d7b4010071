#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/base/detail/fork_guard.h"
#include "headrace/embedding/detail/shard.h"
#include "headrace/embedding/detail/table.h"
#include "headrace/shard/detail/gradients.h"
#include "headrace/shard/detail/route.h"
#include "headrace/shard/detail/tiles.h"
#include "headrace/shard/embeddings.h"

namespace headrace {

class DeviceSide;

/// The tables behind an Embeddings, and the phases of a step:
///
///     route -> serve -> pool -> (dense model) -> reduce -> merge -> apply
///
/// Serving, merging and applying happen where the rows are; the rest happens where the batch is.
/// All but route() need a lock: the shared one if they change nothing, else the exclusive one.
class Engine {
 public:
  Engine(std::vector<TableConfig> tables, std::vector<FeatureConfig> features,
         EmbeddingsOptions options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// Once a GPU is in use, readers also hold a mutex: the device serves one caller at a time.
  using SharedLock = std::pair<std::shared_lock<std::shared_mutex>, std::unique_lock<std::mutex>>;
  SharedLock lock_shared() const;
  std::unique_lock<std::shared_mutex> lock_exclusive();

  /// The layout for lookups of only some features.
  std::shared_ptr<const FeatureLayout> select(std::span<const std::size_t> features) const {
    return FeatureLayout::select(layout_, features);
  }
  /// Takes one input for each feature, or for each of a layout that select() gave.
  std::shared_ptr<Route> route(std::span<const FeatureInput> inputs,
                               std::shared_ptr<const FeatureLayout> selected = nullptr) const;
  /// For one worker: finds the rows, admits new ids in training, and pools.
  void look_up(Route& route, Mode mode, std::optional<Stream> stream);
  /// Makes the route's vectors from its rows. `gather` writes the weights of a segment's ids.
  void pool(Route& route, const std::function<void(Segment&, float*)>& gather = {}) const;
  /// Sums the gradients of each segment's ids, and adds them to those produced.
  void backward(const Route& route, std::span<const FeatureGradient> gradients,
                std::optional<Stream> stream);
  /// A segment's gradient with its ids and their present rows, and room for its values.
  Gradient start_gradient(const Route& route, const Segment& segment) const;
  /// Where backward passes leave their gradients. With one worker, that is pending().
  PendingGradients& produced() { return shard_.workers > 1 ? outgoing_ : pending_; }
  PendingGradients& pending() { return pending_; }
  bool gradients_are_finite() const;
  /// Merges and clips the gradients on the host and the GPU, and returns their squared norm.
  double merge(const Clipping& clipping);
  std::vector<double> squares_by_table();
  void scale_gradients(std::span<const double> factors);
  /// Updates the rows and evicts. Sharded tables only lose their expired rows here: the caller
  /// enforces their other limits with a ShardedEviction.
  void apply(double scale);
  void zero_grad();

  std::size_t erase(AnyTable& table, std::span<const std::int64_t> ids);
  /// Puts other tables in place of the present ones, and discards the waiting gradients.
  void replace(std::vector<std::unique_ptr<Table>> tables, std::int64_t steps);

  /// From now on, pools on the GPU that the options name.
  void use_device();
  /// From now on, pools on `gpu`. Throws ConfigError if another GPU is in use.
  void use_device(int gpu, std::shared_ptr<device::Allocator> allocator);
  /// Null until use_device() is called.
  DeviceSide* device() const { return device_.get(); }

  /// Throws ConfigError if no table has that name.
  AnyTable& table(std::string_view name) const { return *tables_[table_number(name)]; }
  /// Throws ConfigError if no table has that name.
  TableStats stats(std::string_view name) const;
  const std::vector<std::unique_ptr<AnyTable>>& tables() const { return tables_; }
  /// Null if the table is wholly on the device.
  Table* host_table(std::size_t table) const {
    return layout_->is_on_device(table) ? nullptr : static_cast<Table*>(tables_[table].get());
  }
  std::int64_t steps() const { return steps_; }
  std::uint64_t seed() const { return seed_; }
  int threads() const { return threads_; }
  const FeatureLayout& layout() const { return *layout_; }
  const std::shared_ptr<BufferPool>& buffers() const { return pool_; }
  Shard shard() const { return shard_; }
  /// This worker's shard; the whole table if it is replicated.
  Shard shard_of(const AnyTable& table) const {
    return table.config().replicated ? Shard{} : shard_;
  }
  bool forked() const { return fork_guard_.forked(); }

 private:
  Table* table_of(const Segment& segment) const { return host_table(segment.table); }
  bool owns(const Route& route) const {
    return route.layout == layout_ || route.layout->whole == layout_;
  }
  std::size_t table_number(std::string_view name) const;
  // Whether the segment's table has the row numbers of its original's.
  bool follows_original(const Segment& segment) const;
  void share_indices(const Route& route);
  void serve(Route& route);
  void admit(Route& route);

  ForkGuard fork_guard_;
  mutable std::shared_mutex mutex_;
  mutable std::mutex device_mutex_;
  std::shared_ptr<const FeatureLayout> layout_;
  std::uint64_t seed_;
  int threads_;
  Shard shard_;
  std::shared_ptr<BufferPool> pool_;
  int gpu_;
  std::shared_ptr<device::Allocator> allocator_;
  std::unique_ptr<DeviceSide> device_;
  std::vector<std::unique_ptr<AnyTable>> tables_;
  std::map<std::string, std::size_t, std::less<>> table_numbers_;
  PendingGradients pending_;
  PendingGradients outgoing_;
  std::int64_t steps_ = 0;
  // Comparing two tables takes a pass over both, so it is done once for new tables.
  bool has_compared_tables_ = false;
  // Rises whenever a row number may have passed to another id.
  std::uint64_t generation_ = 0;
};

/// The occurrences of a served segment's ids that have no row.
std::size_t count_unknown(const Segment& segment);

}  // namespace headrace
