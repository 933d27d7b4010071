#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "headrace/base/detail/mapping.h"

namespace headrace {

using RowNumber = std::uint32_t;
inline constexpr RowNumber kNoRow = UINT32_MAX;

/// Adds counts. The sum stays below kNoRow, so that an IdIndex can hold it.
constexpr std::uint32_t saturating_add(std::uint32_t a, std::uint32_t b) {
  const std::uint64_t sum = std::uint64_t{a} + b;
  return sum < kNoRow ? static_cast<std::uint32_t>(sum) : kNoRow - 1;
}

/// Maps ids to 32-bit values other than kNoRow. Every int64 is a valid id.
///
/// A probe reads one cache line, seldom two. Once large, it takes 16 to 21 bytes per id, also
/// while it grows. Const calls may overlap each other; any other call needs exclusive access.
class IdIndex {
 public:
  std::size_t size() const { return size_; }
  std::size_t bytes() const { return buckets_ * sizeof(Bucket); }

  /// The value of `id`, or kNoRow.
  std::uint32_t find(std::int64_t id) const;
  void find(std::span<const std::int64_t> ids, std::span<std::uint32_t> values) const;
  void prefetch(std::int64_t id) const;

  /// Makes room for `ids` in all. Throws std::bad_alloc, changing nothing.
  void reserve(std::size_t ids);
  /// The value of `id`, which is set to `value` if the id is new. Valid until the next change.
  std::uint32_t& find_or_insert(std::int64_t id, std::uint32_t value);
  /// Returns the value that `id` had, or kNoRow.
  std::uint32_t erase(std::int64_t id);

  /// Adds ids that are distinct and new, in room that reserve() has made. Calls may overlap each
  /// other. Returns the positions of the few ids, if any, that are left for find_or_insert().
  std::vector<std::size_t> insert_new(std::span<const std::int64_t> ids,
                                      std::span<const std::uint32_t> values);

  /// The entries lie in slices, which can be scanned side by side.
  static constexpr std::size_t kMaxPerSlice = 1280;
  std::size_t num_slices() const;
  /// Copies out one slice and returns its size. Both arrays must have room for kMaxPerSlice.
  std::size_t copy_slice(std::size_t slice, std::int64_t* ids, std::uint32_t* values) const;

  IdIndex copy() const;

  /// Which of `parts` parts of any index an id belongs to.
  static std::size_t part_of(std::int64_t id, std::size_t parts);

  /// A range of buckets that one thread changes while others change theirs. The index must have
  /// room for all new ids, and its size() is right again once all parts are destroyed.
  class Part {
   public:
    Part(IdIndex& index, std::size_t part, std::size_t parts);
    Part(const Part&) = delete;
    Part& operator=(const Part&) = delete;
    ~Part();

    /// False for the few ids of the part whose probe leaves its range. They must wait for a Part
    /// that is the only one, which covers all.
    bool covers(std::int64_t id) const;
    std::uint32_t& find_or_insert(std::int64_t id, std::uint32_t value);
    void erase(std::int64_t id);

   private:
    IdIndex* index_;
    bool is_whole_;
    std::size_t first_;
    std::size_t end_;
    std::size_t added_ = 0;
    std::size_t removed_ = 0;
  };

  /// Calls `visit(id, value)` on every entry, in no useful order.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const Bucket& bucket : std::span(buckets(), buckets_)) {
      for (std::size_t i = 0; i < bucket.count; ++i) visit(bucket.ids[i], bucket.values[i]);
    }
  }

 private:
  static constexpr std::size_t kSlots = 5;

  // An id lies in its home bucket or, if all up to there are full, in a later one. Nothing wraps
  // around: there are spare buckets after the last home, and the very last is never full.
  struct alignas(kCacheLine) Bucket {
    std::array<std::int64_t, kSlots> ids;
    std::array<std::uint32_t, kSlots> values;
    std::uint32_t count;

    // The id's slot, or `count` if it is not in this bucket.
    std::size_t slot_of(std::int64_t id) const;
  };

  Bucket* buckets() const { return reinterpret_cast<Bucket*>(mapping_.data()); }
  Bucket* home_of(std::int64_t id) const;
  static std::uint32_t find_from(const Bucket* bucket, std::int64_t id);
  // These two leave `size_` to the caller.
  std::uint32_t& insert_from(Bucket* bucket, std::int64_t id, std::uint32_t value);
  std::uint32_t remove(std::int64_t id);

  Mapping mapping_;
  std::size_t homes_ = 0;
  std::size_t buckets_ = 0;
  std::size_t size_ = 0;
};

}  // namespace headrace
