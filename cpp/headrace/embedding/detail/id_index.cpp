#include "headrace/embedding/detail/id_index.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/isa.h"

namespace headrace {
namespace {

// Four of a bucket's five slots, on average.
constexpr std::size_t kMaxPerHome = 4;
// Below this an index doubles; above, memory matters more than the time to grow.
constexpr std::size_t kLargeHomes = 8192;
constexpr std::size_t kSpareBuckets = 32;
constexpr std::size_t kIdsAhead = 32;

// Not hash_id(): ids from a saved part, or of one worker, cover only a narrow range of that.
constexpr std::uint64_t index_hash(std::int64_t id) {
  return mix(static_cast<std::uint64_t>(id) + kGoldenRatio);
}

}  // namespace

inline std::size_t IdIndex::Bucket::slot_of(std::int64_t id) const {
  unsigned matches = 1U << count;
  for (unsigned slot = 0; slot < kSlots; ++slot) matches |= (ids[slot] == id ? 1U : 0U) << slot;
  return static_cast<std::size_t>(std::countr_zero(matches));
}

inline IdIndex::Bucket* IdIndex::home_of(std::int64_t id) const {
  return buckets() + scale_to(index_hash(id), homes_);
}

inline std::uint32_t IdIndex::find_from(const Bucket* bucket, std::int64_t id) {
  for (;; ++bucket) {
    const std::size_t slot = bucket->slot_of(id);
    if (slot < bucket->count) return bucket->values[slot];
    if (slot < kSlots) return kNoRow;
  }
}

std::uint32_t IdIndex::find(std::int64_t id) const {
  return size_ == 0 ? kNoRow : find_from(home_of(id), id);
}

void IdIndex::find(std::span<const std::int64_t> ids, std::span<std::uint32_t> values) const {
  if (size_ == 0) {
    std::ranges::fill(values, kNoRow);
    return;
  }
  with_best_isa([=, this] {
    std::array<const Bucket*, kIdsAhead> homes{};
    for (std::size_t i = 0; i < ids.size() + kIdsAhead; ++i) {
      const Bucket*& home = homes[i % kIdsAhead];
      if (i >= kIdsAhead) values[i - kIdsAhead] = find_from(home, ids[i - kIdsAhead]);
      if (i >= ids.size()) continue;
      home = home_of(ids[i]);
      __builtin_prefetch(home);
      __builtin_prefetch(home + 1);
    }
  });
}

void IdIndex::prefetch(std::int64_t id) const {
  const Bucket* home = home_of(id);
  __builtin_prefetch(home);
  __builtin_prefetch(home + 1);
}

void IdIndex::reserve(std::size_t ids) {
  if (ids <= homes_ * kMaxPerHome) return;
  IdIndex larger;
  larger.homes_ = std::max({ceil_div(ids, kMaxPerHome), kSpareBuckets,
                            homes_ < kLargeHomes ? 2 * homes_ : homes_ + homes_ * 3 / 10});
  larger.buckets_ = larger.homes_ + std::max(kSpareBuckets, buckets_ - homes_);
  larger.mapping_.grow(larger.bytes());

  // Homes keep their order, so this is one sweep over both, and the old pages can go as it passes.
  constexpr std::size_t kBucketsPerHugePage = kHugePage / sizeof(Bucket);
  for (std::size_t index = 0; index < buckets_; ++index) {
    const Bucket& bucket = buckets()[index];
    for (std::size_t slot = 0; slot < bucket.count; ++slot) {
      larger.insert_from(larger.home_of(bucket.ids[slot]), bucket.ids[slot], bucket.values[slot]);
    }
    if ((index + 1) % kBucketsPerHugePage == 0) {
      const std::size_t end = (index + 1) * sizeof(Bucket);
      mapping_.discard(end - kHugePage, end);
    }
  }
  larger.size_ = size_;
  *this = std::move(larger);
}

inline std::uint32_t& IdIndex::insert_from(Bucket* bucket, std::int64_t id, std::uint32_t value) {
  while (bucket->count == kSlots) ++bucket;
  if (bucket == buckets() + buckets_ - 1) [[unlikely]] {
    mapping_.grow((buckets_ + kSpareBuckets) * sizeof(Bucket));
    bucket = buckets() + buckets_ - 1;
    buckets_ += kSpareBuckets;
  }
  bucket->ids[bucket->count] = id;
  return bucket->values[bucket->count++] = value;
}

std::uint32_t& IdIndex::find_or_insert(std::int64_t id, std::uint32_t value) {
  if (homes_ == 0) reserve(1);
  for (Bucket* bucket = home_of(id);; ++bucket) {
    const std::size_t slot = bucket->slot_of(id);
    if (slot < bucket->count) return bucket->values[slot];
    if (slot == kSlots) continue;
    if (size_ == homes_ * kMaxPerHome) {
      reserve(size_ + 1);
      bucket = home_of(id);
    }
    std::uint32_t& inserted = insert_from(bucket, id, value);
    ++size_;
    return inserted;
  }
}

std::vector<std::size_t> IdIndex::insert_new(std::span<const std::int64_t> ids,
                                             std::span<const std::uint32_t> values) {
  const auto claim_slot = [](Bucket& bucket) {
    const std::atomic_ref count(bucket.count);
    std::uint32_t slot = count.load(std::memory_order_relaxed);
    while (slot < kSlots && !count.compare_exchange_weak(slot, slot + 1, std::memory_order_relaxed))
      continue;
    return slot;
  };
  std::vector<std::size_t> left;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (i + kIdsAhead < ids.size()) __builtin_prefetch(home_of(ids[i + kIdsAhead]), 1);
    const Bucket* last = buckets() + buckets_ - 1;
    Bucket* bucket = home_of(ids[i]);
    std::uint32_t slot = kSlots;
    while (bucket != last && (slot = claim_slot(*bucket)) == kSlots) ++bucket;
    if (bucket == last) {
      left.push_back(i);
    } else {
      bucket->ids[slot] = ids[i];
      bucket->values[slot] = values[i];
    }
  }
  std::atomic_ref(size_).fetch_add(ids.size() - left.size());
  return left;
}

std::size_t IdIndex::num_slices() const { return ceil_div(buckets_, kMaxPerSlice / kSlots); }

std::size_t IdIndex::copy_slice(std::size_t slice, std::int64_t* ids, std::uint32_t* values) const {
  constexpr std::size_t kBuckets = kMaxPerSlice / kSlots;
  const std::size_t first = slice * kBuckets;
  std::size_t count = 0;
  // Copying all slots costs less than a branch on how many are taken.
  for (const Bucket& bucket : std::span(buckets() + first, std::min(kBuckets, buckets_ - first))) {
    std::memcpy(ids + count, bucket.ids.data(), sizeof(bucket.ids));
    std::memcpy(values + count, bucket.values.data(), sizeof(bucket.values));
    count += bucket.count;
  }
  return count;
}

std::uint32_t IdIndex::erase(std::int64_t id) {
  const std::uint32_t value = size_ == 0 ? kNoRow : remove(id);
  size_ -= value != kNoRow ? 1 : 0;
  return value;
}

std::uint32_t IdIndex::remove(std::int64_t id) {
  Bucket* gap = home_of(id);
  std::size_t slot = gap->slot_of(id);
  while (slot == kSlots) slot = (++gap)->slot_of(id);
  if (slot == gap->count) return kNoRow;
  const std::uint32_t value = gap->values[slot];

  // Ids that were pushed past the gap move back, so that no tombstone is needed.
  for (Bucket* later = gap; later->count == kSlots;) {
    ++later;
    for (std::size_t candidate = 0; candidate < later->count; ++candidate) {
      if (home_of(later->ids[candidate]) > gap) continue;
      gap->ids[slot] = later->ids[candidate];
      gap->values[slot] = later->values[candidate];
      gap = later;
      slot = candidate;
      break;
    }
  }
  --gap->count;
  gap->ids[slot] = gap->ids[gap->count];
  gap->values[slot] = gap->values[gap->count];
  return value;
}

IdIndex IdIndex::copy() const {
  IdIndex other;
  if (size_ == 0) return other;
  other.mapping_.grow(bytes());
  std::memcpy(other.mapping_.data(), mapping_.data(), bytes());
  other.homes_ = homes_;
  other.buckets_ = buckets_;
  other.size_ = size_;
  return other;
}

// Homes keep the order of the hash, so the ids of a part have theirs in one range.
std::size_t IdIndex::part_of(std::int64_t id, std::size_t parts) {
  return scale_to(index_hash(id), parts);
}

IdIndex::Part::Part(IdIndex& index, std::size_t part, std::size_t parts)
    : index_(&index),
      is_whole_(parts == 1),
      first_(index.homes_ * part / parts),
      end_(index.homes_ * (part + 1) / parts) {}

IdIndex::Part::~Part() { std::atomic_ref(index_->size_).fetch_add(added_ - removed_); }

// Finding, inserting and erasing all end at the first bucket that is not full.
bool IdIndex::Part::covers(std::int64_t id) const {
  if (is_whole_) return true;
  std::size_t bucket = scale_to(index_hash(id), index_->homes_);
  if (bucket < first_) return false;
  while (bucket < end_ && index_->buckets()[bucket].count == kSlots) ++bucket;
  return bucket < end_;
}

std::uint32_t& IdIndex::Part::find_or_insert(std::int64_t id, std::uint32_t value) {
  for (Bucket* bucket = index_->home_of(id);; ++bucket) {
    const std::size_t slot = bucket->slot_of(id);
    if (slot < bucket->count) return bucket->values[slot];
    if (slot == kSlots) continue;
    std::uint32_t& inserted = index_->insert_from(bucket, id, value);
    ++added_;
    return inserted;
  }
}

void IdIndex::Part::erase(std::int64_t id) { removed_ += index_->remove(id) != kNoRow ? 1 : 0; }

}  // namespace headrace
