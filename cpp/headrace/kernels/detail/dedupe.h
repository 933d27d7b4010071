#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace headrace {

/// Writes the distinct ids to `distinct` in order of first appearance, and each id's index among
/// them to `indices`. Returns their number. Both need room for as many values as `ids`, which are
/// fewer than 2^31.
std::size_t dedupe(std::span<const std::int64_t> ids, std::int64_t* distinct,
                   std::uint32_t* indices);

/// Whether the ids are from 0 to 255, as those of buckets are, and outnumber that range.
bool are_small(std::span<const std::int64_t> ids);
/// Like dedupe() for ids that are_small(), but in ascending order. They index an array directly.
std::size_t dedupe_small(std::span<const std::int64_t> ids, std::int64_t* distinct,
                         std::uint32_t* indices);

}  // namespace headrace
