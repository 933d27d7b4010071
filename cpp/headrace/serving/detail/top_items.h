#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace headrace {

/// A search for each user's `k` items of the highest inner product. Matrices are row-major.
struct ItemSearch {
  std::size_t dim = 0;
  std::size_t k = 0;
  std::span<const float> users{};
  std::span<const float> items{};
  /// The id of each item. It may be empty if `seen_offsets` is.
  std::span<const std::int64_t> item_ids{};
  /// The ids that each user is not given, in any order, and the users + 1 bounds of those lists.
  std::span<const std::int64_t> seen_ids{};
  std::span<const std::int64_t> seen_offsets{};
  /// Equally many distinct positions among the items for each user, where -1 is none. If this is
  /// empty, all items are candidates.
  std::span<const std::int64_t> candidates{};
  int threads = 1;
};

/// Fills `k` positions and scores for each user, best first, and of equal scores the lower position
/// first. Where the items run out, positions are -1 and scores are minus infinity.
///
/// A score has the same bits whatever the other users, the candidates, the threads and the
/// processor. Memory does not grow with the items. Throws ConfigError if sizes do not match.
void find_top_items(const ItemSearch& search, std::span<std::int64_t> positions,
                    std::span<float> scores);

}  // namespace headrace
