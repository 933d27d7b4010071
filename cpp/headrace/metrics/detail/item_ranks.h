#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

// An item is ahead of a user's target unless its score is lower: a tie is, NaN is, and so is the
// target itself. A score is the product of two vectors in double precision, in one fixed order, so
// counts do not depend on how users and items are cut into blocks.

namespace headrace {

/// Users with one target each, and all items. Vectors have `dim` floats.
struct RankedUsers {
  std::size_t dim;
  std::span<const float> users;
  std::span<const float> items;
  /// Each user's target, as its position among the items.
  std::span<const std::int64_t> targets;
};

/// For each user, how many items of a block are ahead. `norms` has the length of each vector in the
/// block, which starts at `first_item`. `scores` is the float product of the users and the block,
/// summed in any order; it decides wherever its rounding cannot matter. Throws DataError.
std::vector<std::int64_t> count_ahead(const RankedUsers& ranked, std::size_t first_item,
                                      std::span<const float> norms, std::span<const float> scores);

/// For each user, how many distinct items of its list are ahead, the target left out. A negative
/// position stands for no item. Throws DataError.
std::vector<std::int64_t> count_listed_ahead(const RankedUsers& ranked,
                                             std::span<const std::int64_t> positions,
                                             std::span<const std::int64_t> offsets);

}  // namespace headrace
