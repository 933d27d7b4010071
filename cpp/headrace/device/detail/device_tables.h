#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "headrace/device/detail/eviction_lists.h"
#include "headrace/device/detail/store.h"
#include "headrace/embedding/detail/any_table.h"

namespace headrace::device {

/// What all tables of an engine keep on the device, by table number.
///
/// The stores' sizes are known only there. The host keeps bounds on them, and reads them whenever
/// it waits anyway, so that it seldom has to wait in order to make room.
class DeviceTables {
 public:
  enum Which : std::uint8_t { kRows, kCandidates };

  DeviceTables(std::shared_ptr<Device> device, std::span<const std::unique_ptr<AnyTable>> tables);

  Device& device() const { return *device_; }
  U32 num_tables() const { return static_cast<U32>(views_.size()); }
  /// A typical width of the tables' rows: the geometric mean of their lanes.
  std::size_t width() const { return width_; }
  /// The device's copy of all views.
  const TableView* views();
  EvictionLists& eviction_lists() { return eviction_lists_; }

  const Store& store(std::size_t table, Which which) const { return stores_[2 * table + which]; }
  const TableCounters& counters(std::size_t table);
  /// Makes room for `extra` more records.
  void reserve(std::size_t table, Which which, std::size_t extra, bool exact = false);
  /// To be called, after all calls of reserve(), before kernels that may insert that many.
  void expect(std::size_t table, Which which, std::size_t extra);
  /// To be called after kernels that change counters.
  void counters_changed();
  /// Erases the rows of distinct ids, which all have one. Unlike counters_changed(), it leaves
  /// counters that were known known.
  void erase_rows(std::size_t table, std::span<const std::int64_t> ids);
  /// Empties all stores, and hands back their memory.
  void clear();

  /// Gives `use(index, bytes)` the first `row_bytes` of each id's row, or zeros.
  void read(std::size_t table, std::span<const std::int64_t> ids, std::size_t row_bytes,
            const std::function<void(std::size_t, const std::byte*)>& use);
  /// Inserts or overwrites distinct records, for which there is room. `make(index, bytes)` writes
  /// the first `row_bytes` of each row.
  void put(std::size_t table, Which which, std::span<const Record> records, std::size_t row_bytes,
           const std::function<void(std::size_t, std::byte*)>& make = {});

 private:
  StoreCounters& bound(std::size_t table, Which which) {
    return which == kRows ? bounds_[table].rows : bounds_[table].candidates;
  }
  TableView view(std::size_t table) const;
  void refresh();

  std::shared_ptr<Device> device_;
  Block quantiles_;
  Block counters_;
  std::vector<TableView> views_;
  Block sent_views_;
  std::vector<Store> stores_;
  EvictionLists eviction_lists_;
  std::size_t width_ = 1;
  std::vector<TableCounters> bounds_;
  // Set while `bounds_` may be above the truth.
  bool is_stale_ = false;
  std::optional<Download> latest_;
};

std::vector<std::int64_t> ids_of(std::span<const Record> records);

}  // namespace headrace::device
