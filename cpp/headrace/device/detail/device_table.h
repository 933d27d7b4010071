#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "headrace/device/detail/device_tables.h"
#include "headrace/embedding/detail/table.h"

namespace headrace::device {

/// A table that is wholly on the device. Lookups and updates are kernels over all tables at once,
/// and this class does everything else. Every call needs exclusive access.
class DeviceTable final : public AnyTable {
 public:
  /// Copies `from` into the empty stores of table `number`.
  DeviceTable(const Table& from, std::uint64_t seed, DeviceTables& device_tables,
              std::size_t number);

  /// Makes room for what a training lookup of that many ids may add.
  void reserve(std::size_t ids);
  void expect(std::size_t ids);

  std::size_t size() const override { return device_tables_->counters(number_).rows.size; }
  std::size_t num_candidates() const override {
    return device_tables_->counters(number_).candidates.size;
  }
  TableStats stats() const override;
  std::vector<std::int64_t> ids() const override { return ids_of(rows().select({})); }
  void read(std::span<const std::int64_t> ids, float* weights, int threads) const override;
  void write(std::span<const std::int64_t> ids, const float* weights, std::int64_t step) override;
  std::size_t erase(std::span<const std::int64_t> ids) override;
  std::vector<EvictionQueue::Entry> eviction_candidates(std::size_t count) override;
  void evict_lowest(std::size_t count) override;
  void evict_ids(std::span<const std::int64_t> ids) override;
  void clear_candidates() override;
  std::vector<std::int64_t> candidate_histogram() const override;
  std::shared_ptr<const Table> on_host(bool only_changes) override { return copy(only_changes); }
  std::unique_ptr<Table> copy(bool only_changes) const;

 protected:
  void drop_used_until(std::uint32_t step) override;
  bool prune_with(std::span<const std::int64_t> histogram, std::uint64_t key) override;
  void clear_changes() override;
  [[noreturn]] void out_of_memory() const override;

 private:
  const Store& rows() const { return device_tables_->store(number_, DeviceTables::kRows); }
  const Store& candidates() const {
    return device_tables_->store(number_, DeviceTables::kCandidates);
  }
  void make_room(DeviceTables::Which which, std::size_t extra, bool exact);
  std::size_t max_new(std::size_t ids) const;
  IdIndex download_candidates() const;
  EvictionLists& lists() const { return device_tables_->eviction_lists(); }
  /// The list by which `max_rows` evicts.
  LowestRows& lowest_rows() const;
  /// Takes the `count` lowest rows off that list, in order.
  std::vector<Use> take_lowest(std::size_t count) const;
  /// Removes distinct rows from the table and from its lists, but for one that they were taken off.
  void remove(std::span<const Use> uses, const LowestRows* taken_off);

  std::uint64_t seed_;
  DeviceTables* device_tables_;
  std::size_t number_;
  // Admissions before the table moved to the device. The device counts the later ones.
  std::int64_t admissions_;
  std::int64_t evictions_;
  // The ids of the latest training lookup.
  std::size_t batch_ = 0;
};

}  // namespace headrace::device
