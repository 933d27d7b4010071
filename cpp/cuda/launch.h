#pragma once

#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/sort.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <variant>

#include "headrace/device/detail/backend.h"

// How kernels run, under any of Thrust's back ends.

namespace headrace::device {

template <class Work>
inline constexpr bool kTakesLane = std::is_invocable_v<Work, U32, Lane>;

template <class Work>
struct Thread {
  Work work;
  U32 lane_shift;

  HEADRACE_SHARED void operator()(std::size_t index) const {
    if constexpr (kTakesLane<Work>) {
      const std::size_t lanes = std::size_t{1} << lane_shift;
      work(static_cast<U32>(index >> lane_shift), Lane{index & (lanes - 1), lanes});
    } else {
      work(static_cast<U32>(index));
    }
  }
};

/// `numbering(count)` gives an iterator over the numbers of that many threads.
template <class Policy, class Numbering>
void launch(Policy policy, const Kernel& kernel, U32 items, U32 lane_shift,
            const Numbering& numbering) {
  std::visit(
      [&](const auto& work) {
        using Work = std::decay_t<decltype(work)>;
        const std::size_t count = std::size_t{items} << (kTakesLane<Work> ? lane_shift : 0);
        thrust::for_each_n(policy, numbering(count), count, Thread<Work>{work, lane_shift});
      },
      kernel);
}

/// The order of a radix sort over `bits`, which flips an id's sign bit.
struct Earlier {
  KeyBits bits;

  static std::uint64_t low(std::uint64_t value, U32 count) {
    return count == 64 ? value : value & ((std::uint64_t{1} << count) - 1);
  }
  auto digits(const Key& key) const {
    return std::pair(low(key.group, bits.group),
                     low(static_cast<std::uint64_t>(key.id) ^ (std::uint64_t{1} << 63), bits.id));
  }
  bool operator()(const Key& a, const Key& b) const { return digits(a) < digits(b); }
};

/// Backend::sort() for the host. CUDA's is CUB's.
template <class Policy>
void sort_keys(Policy policy, Key* keys, U32 count, KeyBits bits) {
  thrust::stable_sort(policy, keys, keys + count, Earlier{bits});
}

inline void require_same_build(std::size_t kernel_bytes) {
  if (kernel_bytes != sizeof(Kernel))
    throw std::runtime_error("its library is of another build of Headrace");
}

}  // namespace headrace::device
