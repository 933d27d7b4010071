#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "headrace/device/detail/device_gradients.h"
#include "headrace/embedding/detail/table.h"
#include "headrace/kernels/detail/pooling.h"

namespace headrace::device {

/// The host's description of a SegmentView.
struct Source {
  enum class Kind : std::uint8_t {
    /// The table is on the device. `ids` has one per occurrence.
    kOnDevice,
    /// All distinct rows are sent, and the device knows nothing of their ids.
    kSent,
    /// The distinct rows that the device lacks are sent, with a RowLocation for every id.
    kMixed,
    /// The rows are on the device, where `locate` says.
    kLocated,
  };

  Kind kind = Kind::kOnDevice;
  /// The caller fills in `table`, `out` and the settings.
  SegmentView segment{};
  std::size_t num_occurrences = 0;
  Bags bags{};
  std::span<const std::int64_t> ids{};
  std::span<const U32> counts{};
  const Table* table = nullptr;
  std::span<const RowNumber> rows{};
  std::function<void(RowLocation*)> locate{};
};

/// The gradient of one segment, and where its sums go.
struct Sink {
  const float* gradient = nullptr;
  std::size_t stride = 0;
  /// How many sums the host takes and, unless empty, each distinct id's number among them or
  /// kNoRow.
  std::size_t copies = 0;
  std::vector<U32> copy_numbers{};
};

/// One lookup on the device: a single transfer, and as many kernel launches as one table needs.
class DeviceLookup {
 public:
  /// Queues the lookup. With a `step`, it admits; the caller has made room for that.
  DeviceLookup(DeviceTables& device_tables, std::span<const Source> sources,
               std::optional<std::int64_t> step, int threads);

  /// Sums each distinct id's gradient. Those that stay on the device join `kept`. The others are
  /// in the result, one segment after another.
  Download reduce(DeviceTables& device_tables, std::span<const Sink> sinks,
                  DeviceGradients& kept) const;

 private:
  void send(Device& device, std::span<const Source> sources, int threads);
  void admit(DeviceTables& device_tables, std::int64_t step) const;
  const SegmentView* sent_segments() const { return as<SegmentView>(sent_); }

  std::vector<SegmentView> segments_;
  U32 num_occurrences_ = 0;
  U32 num_bags_ = 0;
  // Enough for every key's id, and for the ids of the entries that they become.
  U32 id_bits_ = 0;
  Block sent_;
  Block occurrences_;
  Block keys_;
};

}  // namespace headrace::device
