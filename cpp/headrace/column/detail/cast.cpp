#include "headrace/column/detail/cast.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <sstream>
#include <type_traits>
#include <utility>

#include "headrace/base/detail/half.h"

namespace headrace {
namespace {

struct Half {
  std::uint16_t bits;
};

template <class Kernel>
void with_type(DType dtype, const Kernel& kernel) {
  switch (dtype) {
    case DType::kBool:
      return kernel(bool{});
    case DType::kInt8:
      return kernel(std::int8_t{});
    case DType::kInt16:
      return kernel(std::int16_t{});
    case DType::kInt32:
      return kernel(std::int32_t{});
    case DType::kUInt8:
      return kernel(std::uint8_t{});
    case DType::kUInt16:
      return kernel(std::uint16_t{});
    case DType::kUInt32:
      return kernel(std::uint32_t{});
    case DType::kUInt64:
      return kernel(std::uint64_t{});
    case DType::kFloat16:
      return kernel(Half{});
    case DType::kFloat32:
      return kernel(float{});
    case DType::kFloat64:
      return kernel(double{});
    default:
      return kernel(std::int64_t{});
  }
}

// Every value passes through int64, uint64 or double, which saves a loop for each pair of types.
template <class T>
auto widen(T value) {
  if constexpr (std::is_same_v<T, Half>) {
    return static_cast<double>(from_float16(value.bits));
  } else if constexpr (std::is_floating_point_v<T>) {
    return static_cast<double>(value);
  } else if constexpr (std::is_same_v<T, std::uint64_t>) {
    return value;
  } else {
    return static_cast<std::int64_t>(value);
  }
}

template <class To, class Wide>
bool fits_integer(Wide value) {
  using Limits = std::numeric_limits<To>;
  if constexpr (std::is_floating_point_v<Wide>) {
    return value >= static_cast<double>(Limits::min()) &&
           value < static_cast<double>(Limits::max()) + 1.0 && value == std::trunc(value);
  } else {
    return std::cmp_greater_equal(value, +Limits::min()) &&
           std::cmp_less_equal(value, +Limits::max());
  }
}

template <class To, class Wide>
bool narrow(Wide value, To& out) {
  if constexpr (std::is_integral_v<To>) {
    if (!fits_integer<To>(value)) return false;
    out = static_cast<To>(value);
    return true;
  } else {
    if constexpr (std::is_same_v<To, Half>) {
      out.bits = to_float16(static_cast<float>(value));
    } else {
      out = static_cast<To>(value);
    }
    const double result = widen(out);
    if constexpr (std::is_floating_point_v<Wide>) {
      return std::isfinite(result) || !std::isfinite(value);
    } else {
      return fits_integer<Wide>(result) && static_cast<Wide>(result) == value;
    }
  }
}

template <class Wide>
[[noreturn]] void fail(std::size_t index, Wide value) {
  std::ostringstream text;
  text.precision(std::numeric_limits<double>::digits10);
  text << value;
  throw CastFailure{index, text.str()};
}

template <class Wide>
void narrow_all(std::span<const Wide> values, std::size_t first, DType to, void* out) {
  with_type(to, [&]<class To>(To) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!narrow(values[i], static_cast<To*>(out)[first + i])) fail(first + i, values[i]);
    }
  });
}

void to_finer_unit(const std::int64_t* source, std::size_t count, std::int64_t factor,
                   std::int64_t* out) {
  for (std::size_t i = 0; i < count; ++i) {
    if (__builtin_mul_overflow(source[i], factor, &out[i])) fail(i, source[i]);
  }
}

DType common_integer(DType a, DType b) {
  if (is_signed(a) == is_signed(b)) return std::max(a, b);
  const auto [with_sign, without] = std::minmax(a, b);
  if (size_of(without) >= 4) return DType::kInt64;
  return std::max(with_sign, without == DType::kUInt8 ? DType::kInt16 : DType::kInt32);
}

}  // namespace

std::int64_t nanoseconds_in(DType unit) {
  constexpr std::array<std::int64_t, 4> kUnits{86'400'000'000'000, 1'000'000, 1000, 1};
  return kUnits[static_cast<std::size_t>(unit) - static_cast<std::size_t>(DType::kDate)];
}

bool can_cast(DType from, DType to) {
  if (is_bytes(from) || is_bytes(to)) return is_bytes(from) && is_bytes(to);
  if (is_time(to)) return is_time(from) ? from <= to : is_integer(from);
  return true;
}

std::optional<DType> common_type(DType a, DType b) {
  if (a == b) return a;
  if (is_integer(a) && is_integer(b)) return common_integer(a, b);
  for (const auto same_family : {is_float, is_time, is_bytes}) {
    if (same_family(a) && same_family(b)) return std::max(a, b);
  }
  return std::nullopt;
}

void cast(DType from, const void* source, std::size_t count, DType to, void* out) {
  if (is_time(from) && is_time(to)) {
    to_finer_unit(static_cast<const std::int64_t*>(source), count,
                  nanoseconds_in(from) / nanoseconds_in(to), static_cast<std::int64_t*>(out));
    return;
  }
  with_type(from, [&]<class From>(From sample) {
    using Wide = decltype(widen(sample));
    if (to == (std::is_floating_point_v<Wide> ? DType::kFloat64 : DType::kInt64) &&
        !std::is_unsigned_v<Wide>) {
      const auto* values = static_cast<const From*>(source);
      std::transform(values, values + count, static_cast<Wide*>(out),
                     [](From value) { return widen(value); });
      return;
    }
    std::array<Wide, 512> wide;
    for (std::size_t first = 0; first < count; first += wide.size()) {
      const std::size_t run = std::min(wide.size(), count - first);
      const From* values = static_cast<const From*>(source) + first;
      for (std::size_t i = 0; i < run; ++i) wide[i] = widen(values[i]);
      narrow_all<Wide>({wide.data(), run}, first, to, out);
    }
  });
}

void approximate(DType from, const void* source, std::span<double> out) {
  with_type(from, [&]<class From>(From) {
    const From* values = static_cast<const From*>(source);
    for (double& value : out) value = static_cast<double>(widen(*values++));
  });
}

void to_exact(DType from, const void* source, std::span<long double> out) {
  with_type(from, [&]<class From>(From) {
    const From* values = static_cast<const From*>(source);
    for (long double& value : out) value = static_cast<long double>(widen(*values++));
  });
}

}  // namespace headrace
