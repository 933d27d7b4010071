#include "headrace/kernels/detail/dropout.h"

#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/error.h"

namespace headrace {
namespace {

constexpr int kBits = 24;

// A hash in 32-bit arithmetic, which vectorises. The halves of `stream` enter at different rounds,
// so that no row's numbers are another's, shifted.
constexpr std::int32_t draw(std::uint64_t stream, std::uint32_t column) {
  std::uint32_t value = static_cast<std::uint32_t>(stream) + column * 0x9E3779B9U;
  value = ((value ^ (value >> 16)) * 0x85EBCA6BU) ^ static_cast<std::uint32_t>(stream >> 32);
  value = (value ^ (value >> 13)) * 0xC2B2AE35U;
  return static_cast<std::int32_t>(value >> (32 - kBits));
}

void fill_row(std::uint64_t stream, std::int32_t threshold, float kept, std::span<float> factors) {
  std::uint32_t column = 0;
  for (float& factor : factors) factor = draw(stream, column++) < threshold ? 0 : kept;
}

}  // namespace

void dropout_factors(std::span<const std::int64_t> row_keys, std::size_t columns, std::uint64_t key,
                     double rate, float* out) {
  if (!(rate >= 0) || rate >= 1)
    throw ConfigError("a dropout rate must be at least 0 and below 1, not ", rate, ".");
  const auto threshold = static_cast<std::int32_t>(rate * (1 << kBits));
  const auto factor = static_cast<float>(1 / (1 - rate));
  with_widest_isa([=] {
    for (std::size_t row = 0; row < row_keys.size(); ++row) {
      fill_row(combine(key, static_cast<std::uint64_t>(row_keys[row])), threshold, factor,
               {out + row * columns, columns});
    }
  });
}

}  // namespace headrace
