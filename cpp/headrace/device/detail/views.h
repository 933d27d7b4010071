#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/shared.h"
#include "headrace/embedding/detail/id_index.h"
#include "headrace/embedding/detail/row_format.h"
#include "headrace/kernels/detail/initialize.h"
#include "headrace/kernels/detail/proximal.h"

// Tables as kernels see them. Every pointer in this file and in the kernels is the device's.

namespace headrace::device {

using U32 = std::uint32_t;
using Count = unsigned long long;

// For words that several threads of one kernel use. As in CUDA, these order nothing else.

template <class T>
HEADRACE_SHARED T fetch_add(T* address, T value) {
#ifdef __CUDA_ARCH__
  return atomicAdd(address, value);
#else
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
#endif
}

HEADRACE_SHARED inline bool replace_if_equal(U32& word, U32 expected, U32 value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(&word, expected, value) == expected;
#else
  return __atomic_compare_exchange_n(&word, &expected, value, false, __ATOMIC_RELAXED,
                                     __ATOMIC_RELAXED);
#endif
}

HEADRACE_SHARED inline U32 load_shared(const U32& word) {
#ifdef __CUDA_ARCH__
  return static_cast<const volatile U32&>(word);
#else
  return __atomic_load_n(&word, __ATOMIC_RELAXED);
#endif
}

HEADRACE_SHARED inline void store_shared(U32& word, U32 value) {
#ifdef __CUDA_ARCH__
  static_cast<volatile U32&>(word) = value;
#else
  __atomic_store_n(&word, value, __ATOMIC_RELAXED);
#endif
}

/// The first of `count` items for which `is_before` is false.
template <class IsBefore>
HEADRACE_SHARED U32 partition_point(U32 count, const IsBefore& is_before) {
  U32 first = 0;
  while (count > 0) {
    const U32 half = count / 2;
    const bool before = is_before(first + half);
    first += before ? half + 1 : 0;
    count = before ? count - half - 1 : half;
  }
  return first;
}

/// What eviction knows of a row.
struct Use {
  std::int64_t id;
  U32 last_step;
  U32 count;
};

/// The rows up to a score and, at that score, up to an id.
struct Selection {
  std::uint64_t score = UINT64_MAX;
  std::int64_t id = INT64_MAX;
  bool by_count = false;
  bool only_changed = false;

  /// It includes one row at most.
  static Selection lowest() { return {0, INT64_MIN}; }

  HEADRACE_SHARED std::uint64_t score_of(const Use& use) const {
    return (by_count ? std::uint64_t{use.count} << 32 : 0) | use.last_step;
  }
  HEADRACE_SHARED bool includes(const Use& use) const {
    return score_of(use) != score ? score_of(use) < score : use.id <= id;
  }
};

/// What is kept of each id beside its row.
struct Record {
  std::int64_t id;
  U32 last_step;
  U32 count;
  /// The `spare` fields of all records form a stack: from the store's size on, they hold the free
  /// record numbers.
  U32 spare;
  bool live;
  bool changed;

  HEADRACE_SHARED Use use() const { return {id, last_step, count}; }
};

struct Slab {
  Record* records;
  std::byte* rows;
};

struct StoreCounters {
  U32 size;
  /// Slots of the index that are not empty.
  U32 used_slots;
};

/// Numbered records with a hash index. Which number an id gets depends on timing; no result does.
///
/// One kernel may find, or insert, or erase in a store, but never two of these.
struct StoreView {
  static constexpr U32 kErased = kNoRow - 1;

  const Slab* slabs;
  /// Record numbers, probed linearly. Null in a store that has never had room.
  U32* slots;
  std::uint64_t slot_mask;
  StoreCounters* counters;
  U32 slab_shift;
  U32 row_bytes;

  HEADRACE_SHARED Record& record(U32 number) const {
    return slabs[number >> slab_shift].records[number & ((1U << slab_shift) - 1)];
  }
  HEADRACE_SHARED std::byte* row(U32 number) const {
    return slabs[number >> slab_shift].rows +
           std::size_t{number & ((1U << slab_shift) - 1)} * row_bytes;
  }
  HEADRACE_SHARED std::byte* row_of(std::int64_t id) const {
    const U32 number = find(id);
    return number == kNoRow ? nullptr : row(number);
  }

  HEADRACE_SHARED U32 find(std::int64_t id) const {
    if (slots == nullptr) return kNoRow;
    for (std::uint64_t slot = hash_id(id);; ++slot) {
      const U32 number = slots[slot & slot_mask];
      if (number == kNoRow || (number != kErased && record(number).id == id)) return number;
    }
  }

  /// Inserts an id. It must be absent, no other thread may insert it, and there must be room.
  HEADRACE_SHARED U32 insert(std::int64_t id, U32 step) const {
    const U32 number = record(fetch_add(&counters->size, 1U)).spare;
    Record& added = record(number);
    added.id = id;
    added.last_step = step;
    added.count = 0;
    added.live = added.changed = true;
    link(id, number);
    return number;
  }

  HEADRACE_SHARED void link(std::int64_t id, U32 number) const {
    for (std::uint64_t slot = hash_id(id);; ++slot) {
      U32* address = &slots[slot & slot_mask];
      const U32 seen = load_shared(*address);
      if (seen < kErased || !replace_if_equal(*address, seen, number)) continue;
      if (seen == kNoRow) fetch_add(&counters->used_slots, 1U);
      return;
    }
  }

  /// Erases a live record. No other thread may erase it too.
  HEADRACE_SHARED void erase(U32 number) const {
    std::uint64_t slot = hash_id(record(number).id);
    while (load_shared(slots[slot & slot_mask]) != number) ++slot;
    store_shared(slots[slot & slot_mask], kErased);
    record(number).live = false;
    record(fetch_add(&counters->size, ~0U) - 1).spare = number;
  }
};

struct TableCounters {
  StoreCounters rows;
  StoreCounters candidates;
  Count admissions;
  Count unknown;
};

/// One table as kernels see it. For a table that is wholly on the host, the stores are empty.
struct TableView {
  StoreView rows;
  StoreView candidates;
  TableCounters* counters;
  RowFormat format;
  std::uint64_t key;
  Draw draw;
  float initial_accumulator;
  U32 accumulators;
  U32 admit_after;
  bool keeps_ages;
  bool keeps_counts;
  bool replicated;
  bool is_lazy;

  HEADRACE_SHARED float* state(std::byte* row) const {
    return reinterpret_cast<float*>(row + format.state_offset());
  }
  HEADRACE_SHARED void initialize_state(std::byte* row, std::size_t index) const {
    state(row)[index] = index < accumulators ? initial_accumulator : 0;
  }
};

/// What the device sorts. Equal ids of one group form a run, in the order of their positions.
struct Key {
  /// The group of the keys that take no part, which thus sort last.
  static constexpr U32 kLeftOut = UINT32_MAX;

  std::int64_t id;
  U32 group;
  U32 position;

  HEADRACE_SHARED bool same_run(const Key& other) const {
    return group == other.group && id == other.id;
  }
};

HEADRACE_SHARED inline bool starts_run(const Key* keys, std::size_t i) {
  return keys[i].group != Key::kLeftOut && (i == 0 || !keys[i].same_run(keys[i - 1]));
}

/// Neighbouring threads share a row: each takes the elements `first`, `first + step` and so on.
struct Lane {
  std::size_t first;
  std::size_t step;
};

}  // namespace headrace::device
