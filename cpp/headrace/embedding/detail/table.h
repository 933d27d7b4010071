#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "headrace/embedding/detail/any_table.h"
#include "headrace/embedding/detail/eviction_queue.h"
#include "headrace/embedding/detail/id_index.h"
#include "headrace/embedding/detail/mapped_rows.h"
#include "headrace/embedding/detail/row_format.h"
#include "headrace/embedding/detail/row_store.h"
#include "headrace/embedding/table_config.h"
#include "headrace/kernels/detail/update.h"

namespace headrace {

/// Whether training needs to know how often each id occurs in a batch.
inline bool needs_occurrences(const TableConfig& config) {
  return !config.frozen && (config.admit_after > 1 ||
                            (config.max_rows && config.eviction == Eviction::kLeastFrequent));
}

/// Holds copies of some of a table's rows, which may be newer than the table's own.
class RowCache {
 public:
  virtual ~RowCache() = default;
  virtual std::size_t device_bytes() const = 0;
  virtual bool holds(RowNumber row) const = 0;
  /// Copies cached rows back to the host. Rows that are not cached are skipped.
  virtual void write_back(std::span<const RowNumber> rows) = 0;
  /// Copies the host's rows over their cached copies. Rows that are not cached are skipped.
  virtual void reload(std::span<const RowNumber> rows) = 0;
  virtual void write_back_all() = 0;
  virtual void forget(RowNumber row) = 0;
};

/// A table in the host's memory.
///
/// Without a cache, const calls may overlap each other, and so may calls of update() on different
/// rows. Any other call needs exclusive access.
class Table final : public AnyTable {
 public:
  /// Distinct ids of one lookup, with their rows as find() gave them.
  struct Request {
    std::span<const std::int64_t> ids;
    /// Occurrences of each id. May be empty unless needs_occurrences().
    std::span<const std::uint32_t> counts;
    std::span<RowNumber> rows;
    std::size_t missing;
  };

  /// With `mapped`, the table is read-only.
  Table(TableConfig settings, std::uint64_t seed,
        std::unique_ptr<const MappedRows> mapped = nullptr);

  std::size_t size() const override { return mapped_ ? mapped_->size() : keys_->index.size(); }
  std::size_t num_candidates() const override { return keys_->metadata.candidates.size(); }
  TableStats stats() const override;
  std::vector<std::int64_t> ids() const override;
  void read(std::span<const std::int64_t> ids, float* weights, int threads) const override;
  void write(std::span<const std::int64_t> ids, const float* weights, std::int64_t step) override;
  std::size_t erase(std::span<const std::int64_t> ids) override;
  std::vector<EvictionQueue::Entry> eviction_candidates(std::size_t count) override;
  void evict_lowest(std::size_t count) override;
  void evict_ids(std::span<const std::int64_t> ids) override;
  void clear_candidates() override { keys_->metadata.candidates = {}; }
  std::vector<std::int64_t> candidate_histogram() const override;
  std::shared_ptr<const Table> on_host(bool only_changes) override;

  /// Null unless the rows are mapped from files.
  const MappedRows* mapped() const { return mapped_.get(); }
  /// Throws ConfigError if the rows are mapped from files.
  void require_writable() const;
  void set_cache(std::unique_ptr<RowCache> cache) { cache_ = std::move(cache); }
  RowCache* cache() const { return cache_.get(); }

  void find(std::span<const std::int64_t> ids, std::span<RowNumber> rows) const;
  /// Writes each row's weights, or zeros for kNoRow. It does not ask the cache. Lazy rows give
  /// their average if `averaged`, as inference wants it.
  void gather(std::span<const RowNumber> rows, bool averaged, float* out) const;

  /// All that one training lookup does to the table: counts the ids, gives rows to those that have
  /// earned one, and notes the use of every row.
  void admit(std::span<const Request> requests, std::int64_t step);
  /// One optimizer step on each row. Entries with kNoRow are skipped.
  void update(std::span<const std::int64_t> ids, std::span<const RowNumber> rows,
              const float* gradients, UpdateStep step);

  /// From now on shares the index, the candidates and the row numbers of `leader`, which admits and
  /// evicts for both. It does nothing unless the two have the same ids, counts and limits, so no
  /// result changes, but this table's rows get other numbers. The caller must separate() the two
  /// before they train on different ids, and must destroy them together.
  void follow(Table& leader);
  /// Null unless this table follows another.
  const Table* leader() const { return leader_; }
  /// Gives this table, and each of its followers, an index of its own again.
  void separate();

  /// Gives each id a row. New ones have fresh optimizer state, and weights yet to be written.
  void create(std::span<const std::int64_t> ids, std::span<RowNumber> rows, std::int64_t step);
  void reserve(std::size_t rows);
  /// For loading a new table: takes the rows from 0 to `rows` - 1, with nothing written. The caller
  /// fills them, and enters their ids in the index that this returns.
  IdIndex& allocate_for_loading(std::size_t rows) {
    reserve(rows);
    for (std::size_t i = 0; i < rows; ++i) rows_.allocate();
    return keys_->index;
  }
  /// The index of all rows, or null if only for_each() can list them.
  const IdIndex* index() const { return mapped_ ? nullptr : &keys_->index; }

  /// Calls `visit(id, row)` on every row, in no useful order.
  template <class Visit>
  void for_each(const Visit& visit) const {
    if (mapped_) {
      mapped_->for_each(visit);
    } else {
      keys_->index.for_each(visit);
    }
  }
  /// A mapped row may be short; see MappedRows.
  const std::byte* row(RowNumber number) const {
    return mapped_ ? (*mapped_)[number] : rows_[number];
  }
  std::byte* writable_row(RowNumber number) { return rows_[number]; }
  float* writable_state(RowNumber number) {
    return reinterpret_cast<float*>(rows_[number] + format().state_offset());
  }

  /// What a save holds beside the rows. Only a table that is being loaded may have it changed
  /// from outside.
  struct RowMetadata {
    /// The step of each row's last use, if keeps_ages().
    RowArray<std::uint32_t> last_steps;
    /// Each row's occurrences since its admission, if keeps_counts().
    RowArray<std::uint32_t> counts;
    /// Occurrences of the ids that have no row yet.
    IdIndex candidates;
    std::int64_t admissions = 0;
    std::int64_t evictions = 0;
  };
  const RowMetadata& metadata() const { return keys_->metadata; }
  RowMetadata& metadata() { return keys_->metadata; }

  /// Whether the row has changed since track_changes(). Requires knows_changes().
  bool changed(RowNumber row) const { return changed_[row] != 0; }
  void note_change(RowNumber row) {
    if (knows_changes()) changed_[row] = 1;
  }
  /// Like track_changes(), but as if the table had been `older` until now. That has the same
  /// precision, and no longer rows. If no row is as it was, this does nothing.
  void track_changes_since(const MappedRows& older);

 protected:
  void drop_used_until(std::uint32_t step) override;
  bool prune_with(std::span<const std::int64_t> histogram, std::uint64_t key) override;
  void clear_changes() override;
  [[noreturn]] void out_of_memory() const override;

 private:
  friend class Admission;

  // All that depends only on the ids that the table has seen. A follower shares its leader's.
  struct Keys {
    IdIndex index;
    RowMetadata metadata;
  };

  void locate(std::span<const RowNumber> rows, const std::byte** addresses) const;
  RowNumber add_row(std::int64_t id, std::int64_t step);
  // Takes a row number, in the followers too, and sets the row's age and count.
  RowNumber allocate_row(std::int64_t id, std::int64_t step);
  // Gives a new row its optimizer state.
  void start_row(RowNumber row);
  bool has_keys_of(const Table& other) const;
  bool remove(std::int64_t id);
  std::uint64_t eviction_score(RowNumber row) const;
  void update_rounded(std::span<const std::int64_t> ids, std::span<const RowNumber> rows,
                      const float* gradients, UpdateStep step);

  std::unique_ptr<const MappedRows> mapped_;
  std::shared_ptr<Keys> keys_ = std::make_shared<Keys>();
  Table* leader_ = nullptr;
  std::vector<Table*> followers_;
  RowStore rows_;
  // What an id without a row reads.
  std::vector<std::byte> zero_row_;
  EvictionQueue by_age_;
  EvictionQueue by_frequency_;
  RowArray<std::uint8_t> changed_;
  std::unique_ptr<RowCache> cache_;
};

}  // namespace headrace
