#include "headrace/decode/detail/bit_unpack.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/isa.h"

#ifdef HEADRACE_AVX2
#include <immintrin.h>
#endif

namespace headrace {
namespace {

static_assert(std::endian::native == std::endian::little);

// A group is 8 values, and so `width` whole bytes.
constexpr std::size_t kGroup = 8;

constexpr std::uint64_t low_bits(unsigned count) { return (std::uint64_t{1} << count) - 1; }

template <class T>
void unpack_each(std::span<const std::uint8_t> packed, unsigned width, std::size_t first,
                 std::size_t count, T* out) {
  for (std::size_t i = 0, bit = first * width; i < count; ++i, bit += width) {
    const std::size_t byte = bit / 8;
    std::uint64_t word = 0;
    if (byte + sizeof(word) <= packed.size()) {
      word = load_unaligned<std::uint64_t>(&packed[byte]);
    } else if (byte < packed.size()) {
      std::memcpy(&word, &packed[byte], packed.size() - byte);
    }
    out[i] = static_cast<T>((word >> (bit % 8)) & low_bits(width));
  }
}

// `unpack_groups` may read `reach` bytes from the start of each group.
template <class T, class Groups>
void unpack(std::span<const std::uint8_t> packed, unsigned width, std::size_t first,
            std::size_t count, T* out, std::size_t reach, const Groups& unpack_groups) {
  if (first % kGroup != 0) {
    const std::size_t head = std::min(count, kGroup - first % kGroup);
    unpack_each(packed, width, first, head, out);
    first += head;
    out += head;
    count -= head;
  }
  const std::size_t start = first / kGroup * width;
  std::size_t groups = ceil_div(count, kGroup);
  if (start + groups * width + reach > packed.size()) {
    groups = packed.size() > start + reach ? (packed.size() - start - reach) / width : 0;
    const std::size_t done = groups * kGroup;
    unpack_each(packed, width, first + done, count - done, out + done);
  }
  if (groups > 0) unpack_groups(&packed[start], width, groups, out);
}

// Moves the fields apart in three halvings, until each has a byte.
void unpack_bytes(const std::uint8_t* packed, unsigned width, std::size_t groups,
                  std::uint8_t* out) {
  const std::uint64_t fours = low_bits(4 * width);
  const std::uint64_t twos = low_bits(2 * width) * 0x0000000100000001;
  const std::uint64_t ones = low_bits(width) * 0x0001000100010001;
  for (std::size_t group = 0; group < groups; ++group) {
    auto word = load_unaligned<std::uint64_t>(packed + group * width);
    word = (word & fours) | (((word >> (4 * width)) & fours) << 32);
    word = (word & twos) | (((word >> (2 * width)) & twos) << 16);
    word = (word & ones) | (((word >> width) & ones) << 8);
    std::memcpy(out + group * kGroup, &word, sizeof(word));
  }
}

#ifdef HEADRACE_AVX2
// Wider values can straddle five bytes.
constexpr unsigned kWidestVector = 25;

struct Shuffle {
  std::array<std::uint32_t, kGroup> bytes;
  std::array<std::uint32_t, kGroup> shifts;
};

constexpr auto kShuffles = [] {
  std::array<Shuffle, kWidestVector + 1> shuffles{};
  for (unsigned width = 0; width <= kWidestVector; ++width) {
    for (unsigned i = 0; i < kGroup; ++i) {
      const unsigned byte = i * width / 8 - (i < kGroup / 2 ? 0 : width / 2);
      shuffles[width].bytes[i] = byte * 0x01010101U + 0x03020100U;
      shuffles[width].shifts[i] = i * width % 8;
    }
  }
  return shuffles;
}();

HEADRACE_AVX2 void unpack_avx2(const std::uint8_t* packed, unsigned width, std::size_t groups,
                               std::uint32_t* out) {
  const Shuffle& shuffle = kShuffles[width];
  const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(&shuffle.bytes));
  const __m256i shifts = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(&shuffle.shifts));
  const __m256i mask = _mm256_set1_epi32(static_cast<int>(low_bits(width)));
  for (std::size_t group = 0; group < groups; ++group, packed += width, out += kGroup) {
    __m256i values = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(packed + width / 2),
                                         reinterpret_cast<const __m128i*>(packed));
    values = _mm256_srlv_epi32(_mm256_shuffle_epi8(values, bytes), shifts);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), _mm256_and_si256(values, mask));
  }
}
#endif

}  // namespace

void bit_unpack(std::span<const std::uint8_t> packed, unsigned width, std::size_t first,
                std::size_t count, std::uint32_t* out) {
#ifdef HEADRACE_AVX2
  if (width > 0 && width <= kWidestVector && active_isa() >= Isa::kAvx2) {
    unpack(packed, width, first, count, out, 32, unpack_avx2);
    return;
  }
#endif
  unpack_each(packed, width, first, count, out);
}

void bit_unpack(std::span<const std::uint8_t> packed, unsigned width, std::size_t first,
                std::size_t count, std::uint8_t* out) {
  if (width == 0) {
    std::fill_n(out, count, 0);
    return;
  }
  unpack(packed, width, first, count, out, sizeof(std::uint64_t), unpack_bytes);
}

}  // namespace headrace
