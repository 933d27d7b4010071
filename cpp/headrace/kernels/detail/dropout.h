#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace headrace {

/// Writes `columns` factors for each row: 0 with the chance `rate`, else 1 / (1 - rate). A factor
/// depends on `key`, its row's key and its column alone, so a row has the same mask in any batch
/// and on any worker. Throws ConfigError unless 0 <= rate < 1.
void dropout_factors(std::span<const std::int64_t> row_keys, std::size_t columns, std::uint64_t key,
                     double rate, float* out);

}  // namespace headrace
