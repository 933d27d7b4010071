#include "headrace/decode/detail/values.h"

#include <algorithm>
#include <array>
#include <bit>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/isa.h"
#include "headrace/column/detail/width.h"
#include "headrace/decode/detail/corrupt_page.h"

#ifdef HEADRACE_AVX2
#include <immintrin.h>
#endif

namespace headrace {
namespace {

template <class T>
void spread_each(const T* dense, std::span<const std::uint8_t> valid, T fill, T* out) {
  for (const std::uint8_t present : valid) {
    // Indexing keeps the compiler from making a branch, which random nulls would defeat.
    const std::array<T, 2> choices{fill, *dense};
    *out++ = choices[present];
    dense += present;
  }
}

#ifdef HEADRACE_AVX2
// For each pattern of valid entries in a vector: the 32-bit lane that each lane comes from, or -1.
template <class T>
constexpr auto kSpreads = [] {
  constexpr unsigned kLanes = sizeof(T) / 4;
  std::array<std::array<std::int8_t, 8>, 1U << (8 / kLanes)> spreads{};
  for (unsigned pattern = 0; pattern < spreads.size(); ++pattern) {
    std::int8_t next = 0;
    for (unsigned lane = 0; lane < 8; ++lane) {
      spreads[pattern][lane] = ((pattern >> (lane / kLanes)) & 1U) != 0 ? next++ : std::int8_t{-1};
    }
  }
  return spreads;
}();

template <class T>
HEADRACE_AVX2 void spread_avx2(const T* dense, std::span<const std::uint8_t> valid, T fill,
                               T* out) {
  constexpr unsigned kPerVector = 32 / sizeof(T);
  const __m256 fills =
      _mm256_castsi256_ps(sizeof(T) == 4 ? _mm256_set1_epi32(static_cast<int>(fill))
                                         : _mm256_set1_epi64x(static_cast<long long>(fill)));
  std::size_t done = 0;
  for (; done + 32 <= valid.size(); done += 32) {
    const __m256i flags = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(&valid[done]));
    auto mask = static_cast<unsigned>(_mm256_movemask_epi8(_mm256_slli_epi16(flags, 7)));
    for (unsigned first = 0; first < 32; first += kPerVector, mask >>= kPerVector) {
      const unsigned pattern = mask & ((1U << kPerVector) - 1);
      const __m256i lanes = _mm256_cvtepi8_epi32(
          _mm_loadl_epi64(reinterpret_cast<const __m128i*>(&kSpreads<T>[pattern])));
      const __m256 values =
          _mm256_permutevar8x32_ps(_mm256_loadu_ps(reinterpret_cast<const float*>(dense)), lanes);
      _mm256_storeu_ps(reinterpret_cast<float*>(out + done + first),
                       _mm256_blendv_ps(values, fills, _mm256_castsi256_ps(lanes)));
      dense += std::popcount(pattern);
    }
  }
  spread_each(dense, valid.subspan(done), fill, out + done);
}
#endif

}  // namespace

void look_up(std::span<const std::byte> dictionary, std::size_t width,
             std::span<const std::uint32_t> indices, std::byte* out) {
  if (indices.empty()) return;
  const std::uint32_t highest = with_best_isa([indices] {
    std::uint32_t result = 0;
    for (const std::uint32_t index : indices) result = std::max(result, index);
    return result;
  });
  if (highest >= dictionary.size() / width) throw CorruptPage("an index is beyond the dictionary");
  with_width(width, [&]<class T>(T) {
    const T* __restrict entries = reinterpret_cast<const T*>(dictionary.data());
    T* __restrict values = reinterpret_cast<T*>(out);
    // The output is cold, and the lookups' own misses keep the hardware from streaming it in.
    constexpr std::size_t kPerLine = kCacheLine / sizeof(T);
    constexpr std::size_t kLinesAhead = 24;
    std::size_t done = 0;
    for (; done + kPerLine <= indices.size(); done += kPerLine) {
      __builtin_prefetch(values + done + kLinesAhead * kPerLine, 1);
#pragma GCC unroll 16
      for (std::size_t i = 0; i < kPerLine; ++i) values[done + i] = entries[indices[done + i]];
    }
    for (; done < indices.size(); ++done) values[done] = entries[indices[done]];
  });
}

void spread(const std::byte* dense, std::size_t width, std::span<const std::uint8_t> valid,
            const void* fill, std::byte* out) {
  with_width(width, [&]<class T>(T) {
    const auto* values = reinterpret_cast<const T*>(dense);
#ifdef HEADRACE_AVX2
    if constexpr (sizeof(T) == 4 || sizeof(T) == 8) {
      if (active_isa() >= Isa::kAvx2) {
        spread_avx2(values, valid, load_unaligned<T>(fill), reinterpret_cast<T*>(out));
        return;
      }
    }
#endif
    spread_each(values, valid, load_unaligned<T>(fill), reinterpret_cast<T*>(out));
  });
}

std::span<const std::uint8_t> split_strings(std::span<const std::uint8_t> bytes,
                                            std::span<std::string_view> strings) {
  for (std::string_view& string : strings) {
    if (bytes.size() < 4) throw CorruptPage("a page ends before its last string");
    const std::size_t length = load_unaligned<std::uint32_t>(bytes.data());
    if (length > bytes.size() - 4) throw CorruptPage("a string is longer than its page");
    string = {reinterpret_cast<const char*>(bytes.data()) + 4, length};
    bytes = bytes.subspan(4 + length);
  }
  return bytes;
}

}  // namespace headrace
