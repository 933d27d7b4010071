#include "headrace/device/detail/store.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/error.h"

namespace headrace::device {
namespace {

constexpr std::size_t kSlabBytes = std::size_t{32} << 20;
constexpr std::size_t kMaxRecords = std::size_t{1} << 31;
constexpr std::size_t kFirstSelected = std::size_t{1} << 13;
constexpr std::size_t kMaxSelected = std::size_t{1} << 18;

}  // namespace

Store::Store(Device& device, std::size_t row_bytes, StoreCounters* counters)
    : device_(&device),
      view_{.slabs = nullptr,
            .slots = nullptr,
            .slot_mask = 0,
            .counters = counters,
            .slab_shift =
                static_cast<U32>(std::bit_width(kSlabBytes / (row_bytes + sizeof(Record)))) - 1,
            .row_bytes = static_cast<U32>(row_bytes)} {}

std::size_t Store::bytes() const {
  return capacity_ * (view_.row_bytes + sizeof(Record)) + num_slots_ * sizeof(U32);
}

bool Store::has_room(StoreCounters counters, std::size_t extra) const {
  return counters.size + extra <= capacity_ && counters.used_slots + extra <= num_slots_ * 3 / 4;
}

void Store::grow(StoreCounters& counters, std::size_t extra, bool exact) {
  const std::size_t wanted = counters.size + extra;
  if (wanted > kMaxRecords)
    throw CapacityError("a GPU holds at most ", kMaxRecords, " rows of a table.");
  if (wanted > capacity_) {
    const std::size_t spare = exact ? 0 : std::min(capacity_, std::size_t{1} << view_.slab_shift);
    add_records(std::max(wanted, capacity_ + spare));
  }
  if (counters.used_slots + extra > num_slots_ * 3 / 4) {
    rebuild_index(std::max(num_slots_, std::bit_ceil(2 * wanted)));
    counters.used_slots = counters.size;
  }
  device_->trim();
}

// All that can fail comes before any change.
void Store::add_records(std::size_t capacity) {
  const std::size_t per_slab = std::size_t{1} << view_.slab_shift;
  std::vector<Block> records = records_;
  std::vector<Block> rows = rows_;
  records.resize(ceil_div(capacity, per_slab));
  rows.resize(records.size());
  std::vector<Slab> slabs;
  for (std::size_t slab = 0; slab < records.size(); ++slab) {
    if ((slab + 1) * per_slab > capacity_) {
      const std::size_t count = std::min(per_slab, capacity - slab * per_slab);
      records[slab] = device_->allocate_persistent(count * sizeof(Record));
      rows[slab] = device_->allocate_persistent(count * view_.row_bytes);
    }
    slabs.push_back({as<Record>(records[slab]), rows[slab].get()});
  }
  Block listed = device_->upload<Slab>(slabs);
  if (const std::size_t kept = capacity_ % per_slab; kept > 0) {
    const std::size_t last = records_.size() - 1;
    device_->copy(records[last].get(), records_[last].get(), kept * sizeof(Record));
    device_->copy(rows[last].get(), rows_[last].get(), kept * view_.row_bytes);
  }
  records_ = std::move(records);
  rows_ = std::move(rows);
  slabs_ = std::move(listed);
  view_.slabs = as<Slab>(slabs_);
  device_->run(ClearRecords{view_, static_cast<U32>(capacity_)}, capacity - capacity_);
  capacity_ = capacity;
}

void Store::rebuild_index(std::size_t slots) {
  if (slots != num_slots_) slots_ = device_->allocate_persistent(slots * sizeof(U32));
  num_slots_ = slots;
  view_.slots = as<U32>(slots_);
  view_.slot_mask = slots - 1;
  device_->fill(view_.slots, 0xFF, slots * sizeof(U32));
  device_->fill(&view_.counters->used_slots, 0, sizeof(U32));
  device_->run(LinkRecords{view_}, capacity_);
}

// Few records are usually selected, and one pass finds them. Otherwise it goes chunk by chunk.
std::vector<Record> Store::select(Selection selection, std::size_t stride,
                                  std::size_t expected) const {
  std::vector<Record> selected;
  const std::size_t items = ceil_div(capacity_, stride);
  const std::size_t room = std::min(items, std::max(kMaxSelected, expected));
  const std::size_t at_once = std::min(room, std::max(kFirstSelected, expected));
  const auto take = [&](std::size_t first, std::size_t count) {
    const Block found = device_->zeros<U32>(1);
    const Block records = device_->scratch<Record>(room);
    device_->run(
        SelectRecords{view_, selection, static_cast<U32>(first * stride), static_cast<U32>(stride),
                      static_cast<U32>(room), as<U32>(found), as<Record>(records)},
        count);
    Download download = device_->download(records.get(), at_once * sizeof(Record));
    const U32 size = *device_->download(found.get(), sizeof(U32)).get<U32>();
    if (size > room) return false;
    if (size > at_once) download = device_->download(records.get(), size * sizeof(Record));
    selected.insert(selected.end(), download.get<Record>(), download.get<Record>() + size);
    return true;
  };
  if (items == 0 || take(0, items)) return selected;
  for (std::size_t first = 0; first < items; first += room)
    take(first, std::min(room, items - first));
  return selected;
}

std::vector<Record> Store::records_of(std::span<const std::int64_t> ids) const {
  if (ids.empty()) return {};
  const Block sent = device_->upload(ids);
  const Block records = device_->scratch<Record>(ids.size());
  device_->run(CopyRecords{view_, as<std::int64_t>(sent), as<Record>(records)}, ids.size());
  const Download download = device_->download(records.get(), ids.size() * sizeof(Record));
  return {download.get<Record>(), download.get<Record>() + ids.size()};
}

Block Store::find(std::span<const std::int64_t> ids) const {
  const Block sent = device_->upload(ids);
  Block numbers = device_->scratch<U32>(ids.size());
  device_->run(FindIds{view_, as<std::int64_t>(sent), as<U32>(numbers)}, ids.size());
  return numbers;
}

Block Store::erase(std::span<const std::int64_t> ids) const {
  Block numbers = find(ids);
  device_->run(EraseRecords{view_, as<U32>(numbers)}, ids.size());
  return numbers;
}

}  // namespace headrace::device
