#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "headrace/base/detail/mapping.h"

#ifdef __x86_64__
#define HEADRACE_AVX2 [[gnu::target("avx2,fma,bmi,bmi2,popcnt")]]
#define HEADRACE_AVX512 \
  [[gnu::target("avx512f,avx512vl,avx512bw,avx512dq,avx2,fma,bmi,bmi2,popcnt")]]
#endif

namespace headrace {

/// Instruction sets. Each includes those before it, so test for one with `>=`. The compiler never
/// fuses a multiply with an add, so one source gives the same bits in all of them.
enum class Isa : std::uint8_t { kBaseline, kAvx2, kAvx512 };

/// The best set that the processor has, or the one that HEADRACE_ISA names. Throws ConfigError if
/// that one is unknown or absent.
Isa detect_isa();
std::string_view name_of(Isa isa);

inline Isa active_isa() {
  static const Isa isa = detect_isa();
  return isa;
}

template <class Kernel>
[[gnu::flatten]] auto run_baseline(const Kernel& kernel) {
  return kernel();
}

#ifdef HEADRACE_AVX2
template <class Kernel>
[[gnu::flatten]] HEADRACE_AVX2 auto run_avx2(const Kernel& kernel) {
  return kernel();
}

template <class Kernel>
[[gnu::flatten]] HEADRACE_AVX512 auto run_avx512(const Kernel& kernel) {
  return kernel();
}
#endif

/// Compiles `kernel`, with all that it calls inline, for the baseline and for AVX2, and runs the
/// better that the processor has.
template <class Kernel>
auto with_best_isa(const Kernel& kernel) {
#ifdef HEADRACE_AVX2
  if (active_isa() >= Isa::kAvx2) return run_avx2(kernel);
#endif
  return run_baseline(kernel);
}

/// Like with_best_isa(), with a third copy for AVX-512. For arithmetic on runs of floats.
template <class Kernel>
auto with_widest_isa(const Kernel& kernel) {
#ifdef HEADRACE_AVX512
  if (active_isa() == Isa::kAvx512) return run_avx512(kernel);
#endif
  return with_best_isa(kernel);
}

/// Starts loading every cache line of [data, data + bytes). `bytes` is not 0.
[[gnu::always_inline]] inline void prefetch(const void* data, std::size_t bytes) {
  const auto* start = static_cast<const char*>(data);
  for (std::size_t offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(start + offset);
  }
  __builtin_prefetch(start + bytes - 1);
}

}  // namespace headrace
