#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "headrace/device/detail/views.h"

// What each thread of a kernel does.

namespace headrace::device {

template <class Work>
inline constexpr bool kTakesLane = std::is_invocable_v<Work, U32, Lane>;

/// A row of this width is shared by 2 to the power of the result threads, a warp at most.
HEADRACE_SHARED inline U32 lane_shift_for(std::size_t width) {
  U32 shift = 0;
  while (shift < 5 && (std::size_t{1} << shift) < width) ++shift;
  return shift;
}

/// The items of a kernel that takes a Lane are in tiles, each with 2^`lane_shift` warps. A tile
/// gives its items the lanes that their width calls for, and takes as many turns as that needs.
/// Its two ends decide, since a table's items lie together. No result depends on the lanes.
template <class Work>
struct Thread {
  static constexpr U32 kTileShift = 5;
  static constexpr U32 kTile = 1U << kTileShift;

  Work work;
  U32 items;
  U32 lane_shift;

  std::size_t count() const {
    if constexpr (kTakesLane<Work>) {
      return (std::size_t{items} + kTile - 1) / kTile << (kTileShift + lane_shift);
    } else {
      return items;
    }
  }

  HEADRACE_SHARED void operator()(std::size_t index) const {
    if constexpr (kTakesLane<Work>) {
      const U32 threads = kTile << lane_shift;
      const U32 first = static_cast<U32>(index >> (kTileShift + lane_shift)) * kTile;
      const U32 size = std::min(items - first, U32{kTile});
      const U32 shift = lane_shift_for(std::max(work.width(first), work.width(first + size - 1)));
      const U32 lanes = 1U << shift;
      for (U32 slot = static_cast<U32>(index) & (threads - 1); slot < size * lanes; slot += threads)
        work(first + (slot >> shift), Lane{slot & (lanes - 1), lanes});
    } else {
      work(static_cast<U32>(index));
    }
  }
};

}  // namespace headrace::device
