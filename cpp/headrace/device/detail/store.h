#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "headrace/device/detail/device.h"

namespace headrace::device {

/// Owns the memory behind a StoreView. It grows slab by slab, so never needs twice its size.
class Store {
 public:
  /// An upper bound on the memory of a record and its index slots.
  static constexpr std::size_t kBytesPerRecord = sizeof(Record) + 4 * sizeof(U32);

  Store(Device& device, std::size_t row_bytes, StoreCounters* counters);

  const StoreView& view() const { return view_; }
  std::size_t capacity() const { return capacity_; }
  std::size_t bytes() const;

  /// Whether `extra` more records fit, given the counters or bounds on them.
  bool has_room(StoreCounters counters, std::size_t extra) const;
  /// Makes room for `extra` more records, given the exact counters. Unless `exact`, it leaves some
  /// to spare. It updates the counters.
  void grow(StoreCounters& counters, std::size_t extra, bool exact);

  /// Downloads the selected records, waiting for the device. A `stride` above 1 takes a sample.
  /// Up to `expected` records take one pass and one wait.
  std::vector<Record> select(Selection selection, std::size_t stride = 1,
                             std::size_t expected = 0) const;
  /// Downloads each id's record, which is not live if the id is absent.
  std::vector<Record> records_of(std::span<const std::int64_t> ids) const;
  /// Each id's number, or kNoRow.
  Block find(std::span<const std::int64_t> ids) const;
  /// Erases distinct ids. Returns the number that each had, or kNoRow.
  Block erase(std::span<const std::int64_t> ids) const;

 private:
  void add_records(std::size_t capacity);
  void rebuild_index(std::size_t slots);

  Device* device_;
  StoreView view_;
  std::size_t capacity_ = 0;
  std::size_t num_slots_ = 0;
  std::vector<Block> records_;
  std::vector<Block> rows_;
  Block slabs_;
  Block slots_;
};

}  // namespace headrace::device
