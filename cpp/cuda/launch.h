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
#include "headrace/device/detail/thread.h"

// How kernels run, under any of Thrust's back ends.

namespace headrace::device {

/// `numbering(count)` gives an iterator over the numbers of that many threads.
template <class Policy, class Numbering>
void launch(Policy policy, const Kernel& kernel, U32 items, U32 lane_shift,
            const Numbering& numbering) {
  std::visit(
      [&](const auto& work) {
        const Thread<std::decay_t<decltype(work)>> thread{work, items, lane_shift};
        thrust::for_each_n(policy, numbering(thread.count()), thread.count(), thread);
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
