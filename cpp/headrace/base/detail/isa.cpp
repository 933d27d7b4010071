#include "headrace/base/detail/isa.h"

#include <array>
#include <cstdlib>
#include <string>

#include "headrace/base/error.h"

namespace headrace {
namespace {

constexpr std::array<std::string_view, 3> kNames = {"baseline", "avx2", "avx512"};

Isa best_isa() {
#ifdef HEADRACE_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
    return wide ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kBaseline;
}

}  // namespace

std::string_view name_of(Isa isa) { return kNames.at(static_cast<std::size_t>(isa)); }

Isa detect_isa() {
  const Isa best = best_isa();
  const char* forced = std::getenv("HEADRACE_ISA");  // NOLINT(concurrency-mt-unsafe)
  if (forced == nullptr || *forced == '\0') return best;
  std::string offered;
  for (std::size_t level = 0; level <= static_cast<std::size_t>(best); ++level) {
    if (forced == kNames.at(level)) return static_cast<Isa>(level);
    offered.append(level == 0 ? "\"" : ", \"").append(kNames.at(level)).append("\"");
  }
  throw ConfigError("HEADRACE_ISA is \"", forced, "\", but this processor offers only ", offered,
                    ". Choose from those, or unset it.");
}

}  // namespace headrace
