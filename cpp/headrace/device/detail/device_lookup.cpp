#include "headrace/device/detail/device_lookup.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/device/detail/hot_rows.h"

namespace headrace::device {
namespace {

constexpr std::size_t kAhead = 16;
constexpr std::size_t kMinParallelBytes = std::size_t{256} << 10;

// Lays out arrays in a transfer. Without memory, it only measures.
class Packer {
 public:
  Packer(std::byte* host, std::byte* device) : host_(host), device_(device) {}

  std::size_t size() const { return size_; }

  // Returns where the array will be on the device, having let `fill` write it.
  template <class T, class Fill>
  const T* make(std::size_t count, const Fill& fill) {
    const std::size_t start = std::exchange(size_, size_ + round_up(count * sizeof(T), 16));
    if (host_ == nullptr) return nullptr;
    fill(reinterpret_cast<T*>(host_ + start));
    return reinterpret_cast<const T*>(device_ + start);
  }

  template <class T>
  const T* copy(const T* values, std::size_t count) {
    return values == nullptr ? nullptr
                             : make<T>(count, [&](T* out) { std::copy_n(values, count, out); });
  }

 private:
  std::byte* host_;
  std::byte* device_;
  std::size_t size_ = 0;
};

// The bytes from one sent row to the next: its weights and, if it is lazy, its optimizer state.
std::size_t sent_bytes(const Table& table) {
  return table.is_lazy() ? table.format().bytes() : table.format().state_offset();
}

// Copies the rows that `is_sent` picks, as they are stored. kNoRow gives zeros.
template <class IsSent>
const std::byte* pack_rows(const Source& source, const IsSent& is_sent, Packer& packer) {
  const std::size_t stride = sent_bytes(*source.table);
  const std::size_t bytes =
      source.table->is_lazy() ? stride : source.table->format().weight_bytes();
  const std::span<const RowNumber> rows = source.rows;
  const auto count = static_cast<std::size_t>(std::ranges::count_if(rows, is_sent));
  return packer.make<std::byte>(count * stride, [&](std::byte* out) {
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (i + kAhead < rows.size() && rows[i + kAhead] != kNoRow)
        prefetch(source.table->row(rows[i + kAhead]), bytes);
      if (!is_sent(rows[i])) continue;
      if (rows[i] == kNoRow) {
        std::memset(out, 0, bytes);
      } else {
        std::memcpy(out, source.table->row(rows[i]), bytes);
      }
      out += stride;
    }
  });
}

void pack(const Source& source, SegmentView& segment, Packer& packer) {
  const Bags& bags = source.bags;
  segment.numbers = packer.copy(bags.indices, source.num_occurrences);
  segment.starts = packer.copy(bags.starts, bags.count + 1);
  segment.weights = packer.copy(bags.weights, source.num_occurrences);
  segment.divisors = packer.copy(bags.divisors, bags.count);
  if (source.table != nullptr) segment.row_bytes = sent_bytes(*source.table);
  switch (source.kind) {
    case Source::Kind::kOnDevice:
      segment.ids = packer.copy(source.ids.data(), source.ids.size());
      segment.counts = packer.copy(source.counts.data(), source.counts.size());
      return;
    case Source::Kind::kSent:
      segment.rows = pack_rows(source, [](RowNumber) { return true; }, packer);
      return;
    case Source::Kind::kMixed: {
      const auto* hot = static_cast<const HotRows*>(source.table->cache());
      const auto is_sent = [hot](RowNumber row) {
        return row != kNoRow && (hot == nullptr || !hot->holds(row));
      };
      const std::byte* next = pack_rows(source, is_sent, packer);
      segment.locations = packer.make<RowLocation>(source.ids.size(), [&](RowLocation* locations) {
        for (std::size_t i = 0; i < source.ids.size(); ++i) {
          locations[i] = {
              source.ids[i],
              is_sent(source.rows[i]) ? std::exchange(next, next + segment.row_bytes) : nullptr,
              nullptr};
        }
      });
      return;
    }
    case Source::Kind::kLocated:
      segment.locations = packer.make<RowLocation>(source.ids.size(), source.locate);
  }
}

U32 count_id_bits(std::span<const Source> sources) {
  std::uint64_t bits = 0;
  for (const Source& source : sources) {
    // The keys of other tables than the device's are numbers among the distinct ids.
    if (source.kind != Source::Kind::kOnDevice) bits |= source.num_occurrences;
    if (source.kind == Source::Kind::kSent) continue;
    for (const std::int64_t id : source.ids) bits |= static_cast<std::uint64_t>(id);
  }
  return static_cast<U32>(std::bit_width(bits));
}

}  // namespace

DeviceLookup::DeviceLookup(DeviceTables& device_tables, std::span<const Source> sources,
                           std::optional<std::int64_t> step, int threads) {
  for (const Source& source : sources) {
    if (std::max(num_occurrences_ + source.num_occurrences, num_bags_ + source.bags.count) >
        INT32_MAX)
      throw DataError("a batch on a GPU must have fewer than 2^31 ids. Use smaller batches.");
    SegmentView& segment = segments_.emplace_back(source.segment);
    segment.averaged = !step;
    segment.num_bags = static_cast<U32>(source.bags.count);
    segment.first_occurrence = std::exchange(
        num_occurrences_, num_occurrences_ + static_cast<U32>(source.num_occurrences));
    segment.first_bag = std::exchange(num_bags_, num_bags_ + segment.num_bags);
  }
  if (segments_.empty()) return;
  Device& device = device_tables.device();
  send(device, sources, threads);
  const auto num_segments = static_cast<U32>(segments_.size());
  occurrences_ = device.scratch<Occurrence>(num_occurrences_);
  if (step) keys_ = device.scratch<Key>(num_occurrences_);
  device.run(ListOccurrences{sent_segments(), num_segments, device_tables.num_tables(),
                             as<Occurrence>(occurrences_), as<Key>(keys_)},
             num_occurrences_);
  if (step) {
    id_bits_ = count_id_bits(sources);
    device.sort(as<Key>(keys_), num_occurrences_, id_bits_,
                device_tables.num_tables() + segments_.size());
    admit(device_tables, *step);
  }
  device.run(FindRows{device_tables.views(), sent_segments(), as<Occurrence>(occurrences_)},
             num_occurrences_);
  if (std::ranges::any_of(segments_, &SegmentView::counts_unknown)) {
    device.run(CountUnknown{device_tables.views(), sent_segments(), as<Occurrence>(occurrences_),
                            num_occurrences_},
               ceil_div(num_occurrences_, CountUnknown::kChunk));
  }
  device.run(PoolBags{sent_segments(), num_segments, as<Occurrence>(occurrences_)}, num_bags_,
             device_tables.width());
  device_tables.counters_changed();
}

void DeviceLookup::send(Device& device, std::span<const Source> sources, int threads) {
  std::vector<std::size_t> starts{round_up(segments_.size() * sizeof(SegmentView), 16)};
  for (std::size_t i = 0; i < sources.size(); ++i) {
    Packer measure(nullptr, nullptr);
    pack(sources[i], segments_[i], measure);
    starts.push_back(starts.back() + measure.size());
  }
  sent_ = device.scratch(starts.back());
  const Block staged = device.pinned(starts.back());
  parallel_for(starts.back() < kMinParallelBytes ? 1 : threads, sources.size(), [&](std::size_t i) {
    Packer packer(staged.get() + starts[i], sent_.get() + starts[i]);
    pack(sources[i], segments_[i], packer);
  });
  std::ranges::copy(segments_, as<SegmentView>(staged));
  device.send(sent_.get(), staged, starts.back());
}

void DeviceLookup::admit(DeviceTables& device_tables, std::int64_t step) const {
  if (std::ranges::none_of(segments_, [](const SegmentView& segment) {
        return segment.ids != nullptr && segment.learns;
      }))
    return;
  Device& device = device_tables.device();
  const Block block = device.scratch<Admission>(num_occurrences_);
  const TableView* tables = device_tables.views();
  const Key* keys = as<Key>(keys_);
  auto* admissions = as<Admission>(block);
  device.run(ProbeRuns{tables, device_tables.num_tables(), sent_segments(),
                       as<Occurrence>(occurrences_), keys, num_occurrences_, admissions},
             num_occurrences_);
  device_tables.eviction_lists().log(num_occurrences_, [&](UseLog log) {
    device.run(AdmitRuns{tables, keys, admissions, static_cast<U32>(step), log}, num_occurrences_);
  });
  device.run(StartRows{tables, device_tables.num_tables(), keys, admissions}, num_occurrences_,
             device_tables.width());
}

Download DeviceLookup::reduce(DeviceTables& device_tables, std::span<const Sink> sinks,
                              DeviceGradients& kept) const {
  Device& device = device_tables.device();
  const auto floats_of = [this](std::size_t i) {
    return std::size_t{
               (i + 1 < segments_.size() ? segments_[i + 1].first_occurrence : num_occurrences_) -
               segments_[i].first_occurrence} *
           segments_[i].dim;
  };
  std::size_t summed = 0;
  std::size_t copied = 0;
  std::vector<U32> numbers;
  bool drops = false;
  bool keeps = false;
  bool keeps_located = false;
  for (std::size_t i = 0; i < sinks.size(); ++i) {
    const SegmentView& segment = segments_[i];
    drops |= segment.learns && sinks[i].gradient == nullptr;
    keeps_located |= segment.learns && segment.ids == nullptr;
    if (sinks[i].gradient == nullptr) continue;
    keeps |= segment.ids != nullptr || segment.locations != nullptr;
    summed += floats_of(i);
    copied += sinks[i].copies * segment.dim;
    numbers.insert(numbers.end(), sinks[i].copy_numbers.begin(), sinks[i].copy_numbers.end());
  }
  if (summed == 0) return {};

  OwnedEntries entries(device, num_occurrences_);
  const Block sums = entries.floats.emplace_back(device.scratch<float>(summed));
  const Block copies = device.scratch<float>(copied);
  const Block sent_numbers = device.upload<U32>(numbers);
  std::vector<Flow> flows(sinks.size());
  Flow next{nullptr, 0, as<float>(sums), as<float>(copies), as<U32>(sent_numbers)};
  for (std::size_t i = 0; i < sinks.size(); ++i) {
    const Sink& sink = sinks[i];
    if (sink.gradient == nullptr) continue;
    flows[i] = {sink.gradient, sink.stride, next.sums, sink.copies > 0 ? next.copies : nullptr,
                sink.copy_numbers.empty() ? nullptr : next.copy_numbers};
    next.sums += floats_of(i);
    next.copies += sink.copies * segments_[i].dim;
    next.copy_numbers += sink.copy_numbers.size();
  }
  const Block sent_flows = device.upload<Flow>(flows);
  const Block keys = drops ? device.scratch<Key>(num_occurrences_) : keys_;
  if (drops) {
    device.run(DropOccurrences{as<Flow>(sent_flows), as<Occurrence>(occurrences_), as<Key>(keys_),
                               as<Key>(keys)},
               num_occurrences_);
    // The keys that stay are in order already.
    device.sort(as<Key>(keys), num_occurrences_, 0, device_tables.num_tables() + segments_.size());
  }
  const SortedOccurrences sorted{sent_segments(), as<Flow>(sent_flows),
                                 as<Occurrence>(occurrences_), as<Key>(keys), num_occurrences_};
  for (const Level level : kLevels)
    device.run(SumOccurrences{sorted, level}, num_occurrences_, device_tables.width());
  device.run(EmitSums{sorted, as<Key>(entries.keys), as<float*>(entries.values)}, num_occurrences_,
             device_tables.width());
  entries.id_bits = id_bits_;
  entries.merged = !keeps_located;
  if (keeps) kept.add(std::move(entries));
  return copied == 0 ? Download() : device.download(copies.get(), copied * sizeof(float));
}

}  // namespace headrace::device
