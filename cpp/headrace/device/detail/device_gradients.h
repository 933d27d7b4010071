#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "headrace/device/detail/device_tables.h"
#include "headrace/kernels/detail/update.h"

namespace headrace::device {

/// Entries with the memory that they lie in.
struct OwnedEntries {
  OwnedEntries(Device& device, std::size_t size);

  Entries view() const { return {as<Key>(keys), as<float*>(values), count}; }

  Block keys;
  Block values;
  U32 count;
  std::vector<Block> floats;
  /// The ids have no bit set above these.
  U32 id_bits = 64;
  /// Whether the entries are in the order of their groups, with each id at most once.
  bool merged = false;
};

/// Gradients that wait on the device. Every call needs exclusive access.
class DeviceGradients {
 public:
  explicit DeviceGradients(DeviceTables& device_tables) : device_tables_(&device_tables) {}

  bool empty() const { return parts_.empty(); }
  void add(OwnedEntries entries);
  void clear();
  /// Whether all gradients are finite. Waits for the device.
  bool are_finite() const;

  /// Sums each id's entries, drops those whose row is gone, and clips.
  void merge_and_clip(const Clip& clip = {});
  /// Each table's squared norm as of merge_and_clip(). Waits for the device.
  std::vector<double> squares_by_table();
  void apply(std::span<const std::unique_ptr<AnyTable>> tables, UpdateStep step);

  /// Takes all entries out: summed, grouped as JoinEntries says, and the live ones first.
  OwnedEntries take_by_owner(std::size_t workers);

 private:
  void merge(std::size_t workers);

  DeviceTables* device_tables_;
  std::vector<OwnedEntries> parts_;
  // Set by merge_and_clip().
  Block numbers_;
  Block squares_;
  std::vector<double> totals_;
};

}  // namespace headrace::device
