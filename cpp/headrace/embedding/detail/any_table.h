#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "headrace/embedding/detail/eviction_queue.h"
#include "headrace/embedding/detail/row_format.h"
#include "headrace/embedding/table_config.h"
#include "headrace/kernels/detail/proximal.h"

namespace headrace {

class Table;

/// The rows of one table that this worker owns, wherever they lie, and the policy that bounds them.
///
/// Calls that add rows throw CapacityError before they add any. A `step` argument is the number of
/// steps finished so far.
class AnyTable {
 public:
  AnyTable(TableConfig config, std::uint64_t seed);
  AnyTable(const AnyTable&) = delete;
  AnyTable& operator=(const AnyTable&) = delete;
  virtual ~AnyTable() = default;

  const TableConfig& config() const { return config_; }
  const RowFormat& format() const { return format_; }
  /// The table's hash key. Combined with an id, it seeds that id's new row.
  std::uint64_t key() const { return key_; }
  /// Combined with an id, it seeds the stochastic rounding of that row's update.
  std::uint64_t rounding_key(std::int64_t step_number) const;
  bool keeps_ages() const { return !config_.frozen && (config_.ttl_steps || config_.max_rows); }
  bool keeps_counts() const {
    return !config_.frozen && config_.max_rows && config_.eviction == Eviction::kLeastFrequent;
  }
  /// Whether stored rows lag behind their values, so that readers must catch them up.
  bool is_lazy() const {
    return !config_.frozen && config_.optimizer.kind == OptimizerKind::kProximal;
  }
  /// What catches them up now.
  Proximal proximal() const;
  /// The steps since this run began: since the table was made, or was loaded for a new run.
  std::uint32_t run_steps() const { return run_steps_; }
  void set_run_steps(std::uint32_t steps) { run_steps_ = steps; }
  void set_lr(double lr);
  void count_lookups(std::size_t ids, std::size_t unknown) const;

  virtual std::size_t size() const = 0;
  virtual std::size_t num_candidates() const = 0;
  virtual TableStats stats() const = 0;
  /// The ids that have a row, in no useful order.
  virtual std::vector<std::int64_t> ids() const = 0;
  /// Copies out each id's weights as inference sees them, or zeros for an id without a row.
  virtual void read(std::span<const std::int64_t> ids, float* weights, int threads) const = 0;
  /// The optimizer state stays, but a lazy row's penalty and average start again.
  virtual void write(std::span<const std::int64_t> ids, const float* weights,
                     std::int64_t step) = 0;
  /// Removes the rows of `ids` and their counts towards admission. Returns the number of rows
  /// removed.
  virtual std::size_t erase(std::span<const std::int64_t> ids) = 0;

  /// Ends a step for a table that is whole on this worker: expires, evicts and prunes.
  /// It does nothing unless needs_eviction().
  void evict(std::int64_t step);
  bool needs_eviction(std::int64_t step) const;
  /// Whether `workers` shards as large as this one would exceed `max_rows` or candidate_limit().
  bool exceeds_limits(std::size_t workers) const;
  /// Drops the rows that `ttl_steps` no longer allows.
  void expire(std::int64_t step);
  /// The rows that `max_rows` would drop first, in that order.
  virtual std::vector<EvictionQueue::Entry> eviction_candidates(std::size_t count) = 0;
  /// Evicts the rows of eviction_candidates(count), without listing them.
  virtual void evict_lowest(std::size_t count) = 0;
  /// Evicts the rows of `ids`. Ids without a row here are skipped.
  virtual void evict_ids(std::span<const std::int64_t> ids) = 0;
  std::size_t candidate_limit() const;
  /// Forgets the counts of all ids that have no row yet.
  virtual void clear_candidates() = 0;
  virtual std::vector<std::int64_t> candidate_histogram() const = 0;
  /// One round of prune_candidates(), given the histogram of all workers.
  bool prune(std::span<const std::int64_t> histogram, std::int64_t step, std::uint64_t round);

  /// From now on, notes which rows change and which ids are removed.
  void track_changes();
  /// False before track_changes(), and once the removed ids have become too many to keep.
  bool knows_changes() const { return tracking_; }
  const std::vector<std::int64_t>& removed() const { return removed_; }
  /// Takes over `other`'s record of removed ids, and whether it tracks changes.
  void continue_changes(const AnyTable& other);

  /// The table in the host's memory, for saving. It may lack the unchanged rows if `only_changes`.
  virtual std::shared_ptr<const Table> on_host(bool only_changes) = 0;

 protected:
  virtual void drop_used_until(std::uint32_t step) = 0;
  virtual bool prune_with(std::span<const std::int64_t> histogram, std::uint64_t key) = 0;
  virtual void clear_changes() = 0;
  void note_removal(std::int64_t id, std::size_t rows);
  /// The statistics that all kinds of table have, the counts of lookups included.
  TableStats common_stats() const;
  [[noreturn]] virtual void out_of_memory() const = 0;

 private:
  TableConfig config_;
  std::uint64_t key_;
  // Not by the table's name: tables that see the same ids must forget the same candidates.
  std::uint64_t pruning_key_;
  RowFormat format_;
  std::uint32_t run_steps_ = 0;
  bool tracking_ = false;
  std::vector<std::int64_t> removed_;
  mutable std::atomic<std::size_t> ids_looked_up_{0};
  mutable std::atomic<std::size_t> ids_unknown_{0};
};

/// Turns ids into the numbers that a table with `fixed_rows` keys its rows by. The two arrays may
/// be the same. Throws DataError on an id out of bounds.
void map_ids(const TableConfig& config, std::span<const std::int64_t> ids, std::int64_t* mapped);

}  // namespace headrace
