#include "headrace/kernels/detail/dedupe.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "headrace/base/buffer.h"
#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/isa.h"

namespace headrace {
namespace {

// Collisions are mispredicted branches, so the table is sparse as long as it fits in cache.
constexpr std::size_t kSparseSlots = std::size_t{1} << 16;
constexpr std::size_t kKeptBytes = std::size_t{16} << 20;
constexpr std::size_t kMaxSmallId = 255;

// The first positions of the ids that lost their slot to another id. They are usually few.
class Collisions {
 public:
  explicit Collisions(std::span<const std::int64_t> ids)
      : ids_(ids), slots_(std::bit_ceil(ids.size() / 8 + 4), kEmpty) {}

  [[gnu::noinline]] std::uint32_t first_of(std::uint32_t position) {
    if (4 * size_ >= slots_.size()) grow();
    std::uint32_t& slot = slot_of(ids_[position]);
    size_ += slot == kEmpty ? 1 : 0;
    return slot = std::min(slot, position);
  }

 private:
  static constexpr std::uint32_t kEmpty = UINT32_MAX;

  std::uint32_t& slot_of(std::int64_t id) {
    for (std::size_t at = hash_id(id);; ++at) {
      std::uint32_t& slot = slots_[at & (slots_.size() - 1)];
      if (slot == kEmpty || ids_[slot] == id) return slot;
    }
  }

  void grow() {
    std::vector<std::uint32_t> old(2 * slots_.size(), kEmpty);
    old.swap(slots_);
    for (const std::uint32_t position : old) {
      if (position != kEmpty) slot_of(ids_[position]) = position;
    }
  }

  std::span<const std::int64_t> ids_;
  std::vector<std::uint32_t> slots_;
  std::size_t size_ = 0;
};

// Whether an id is new cannot be predicted, so nothing branches on that. A backward pass leaves in
// each slot the first position that hashes to it; no other slot is read, so none needs clearing.
std::size_t dedupe_with(std::span<std::uint32_t> table, std::span<const std::int64_t> ids,
                        std::int64_t* __restrict distinct, std::uint32_t* __restrict indices) {
  std::uint32_t* __restrict slots = table.data();
  const int shift = 64 - std::countr_zero(table.size());
  const auto slot_of = [shift](std::int64_t id) {
    return static_cast<std::uint64_t>(id) * kGoldenRatio >> shift;
  };
  const auto size = static_cast<std::uint32_t>(ids.size());
  for (std::uint32_t i = size; i-- > 0;) slots[slot_of(ids[i])] = i;

  Collisions collisions(ids);
  for (std::uint32_t i = 0; i < size; ++i) {
    std::uint32_t first = slots[slot_of(ids[i])];
    if (ids[first] != ids[i]) [[unlikely]]
      first = collisions.first_of(i);
    indices[i] = first;
  }

  std::uint32_t count = 0;
  for (std::uint32_t i = 0; i < size; ++i) {
    const std::uint32_t first = indices[i];
    distinct[count] = ids[i];
    slots[i] = count;
    count += first == i ? 1 : 0;
  }
  for (std::uint32_t i = 0; i < size; ++i) indices[i] = slots[indices[i]];
  return count;
}

}  // namespace

std::size_t dedupe(std::span<const std::int64_t> ids, std::int64_t* distinct,
                   std::uint32_t* indices) {
  if (ids.empty()) return 0;
  thread_local Buffer table;
  const std::size_t slots =
      std::bit_ceil(std::max(std::min(8 * ids.size(), kSparseSlots), 2 * ids.size()));
  const std::span span(table.reset<std::uint32_t>(slots), slots);
  const std::size_t count =
      with_best_isa([=] { return dedupe_with(span, ids, distinct, indices); });
  if (table.capacity() > kKeptBytes) table.release();
  return count;
}

bool are_small(std::span<const std::int64_t> ids) {
  // Hashed ids fail at the first.
  if (ids.size() <= kMaxSmallId || static_cast<std::uint64_t>(ids[0]) > kMaxSmallId) return false;
  return with_best_isa([ids] {
    std::uint64_t bits = 0;
    for (const std::int64_t id : ids) bits |= static_cast<std::uint64_t>(id);
    return bits <= kMaxSmallId;
  });
}

std::size_t dedupe_small(std::span<const std::int64_t> ids, std::int64_t* distinct,
                         std::uint32_t* indices) {
  std::array<std::uint32_t, kMaxSmallId + 1> numbers{};
  for (const std::int64_t id : ids) numbers[static_cast<std::size_t>(id)] = 1;
  std::uint32_t count = 0;
  for (std::size_t id = 0; id <= kMaxSmallId; ++id) {
    if (numbers[id] == 0) continue;
    distinct[count] = static_cast<std::int64_t>(id);
    numbers[id] = count++;
  }
  for (const std::int64_t id : ids) *indices++ = numbers[static_cast<std::size_t>(id)];
  return count;
}

}  // namespace headrace
