#include "headrace/metrics/detail/item_ranks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "headrace/base/detail/isa.h"
#include "headrace/base/error.h"

namespace headrace {
namespace {

// Scores are compared in runs of this many. Only a run with a close call is read again.
constexpr std::size_t kRun = 256;

double dot(const float* a, const float* b, std::size_t dim) {
  std::array<double, 8> sums{};
  std::size_t i = 0;
  for (; i + sums.size() <= dim; i += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane)
      sums[lane] += static_cast<double>(a[i + lane]) * b[i + lane];
  }
  for (; i < dim; ++i) sums[0] += static_cast<double>(a[i]) * b[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

class User {
 public:
  User(const RankedUsers& ranked, std::size_t row)
      : dim_(ranked.dim),
        vector_(ranked.users.data() + row * dim_),
        items_(ranked.items.data()),
        target_score_(score(static_cast<std::size_t>(ranked.targets[row]))) {}

  bool ranks_ahead(std::size_t item) const { return !(score(item) < target_score_); }

  std::int64_t count_ahead(std::size_t first_item, std::span<const float> norms,
                           const float* scores) const {
    const auto target = static_cast<float>(target_score_);
    // Times an item's norm, it bounds the rounding of its score and of `target`.
    const auto error =
        static_cast<float>(static_cast<double>(dim_ + 2) * std::numeric_limits<float>::epsilon() *
                           std::sqrt(dot(vector_, vector_, dim_)));
    const auto is_ahead = [=](std::size_t i) { return !(scores[i] - target < error * norms[i]); };
    const auto is_behind = [=](std::size_t i) { return target - scores[i] > error * norms[i]; };
    std::int64_t count = 0;
    for (std::size_t start = 0; start < norms.size(); start += kRun) {
      const std::size_t end = std::min(start + kRun, norms.size());
      std::uint32_t ahead = 0;
      std::uint32_t behind = 0;
      for (std::size_t i = start; i < end; ++i) {
        ahead += is_ahead(i) ? 1 : 0;
        behind += is_behind(i) ? 1 : 0;
      }
      count += ahead;
      if (ahead + behind == end - start) continue;
      for (std::size_t i = start; i < end; ++i) {
        const bool is_close = is_ahead(i) == is_behind(i);
        if (is_close && ranks_ahead(first_item + i)) ++count;
      }
    }
    return count;
  }

 private:
  double score(std::size_t item) const { return dot(vector_, items_ + item * dim_, dim_); }

  std::size_t dim_;
  const float* vector_;
  const float* items_;
  double target_score_;
};

std::size_t checked_num_items(const RankedUsers& ranked) {
  if (ranked.dim == 0 || ranked.users.size() != ranked.targets.size() * ranked.dim)
    throw DataError("each target needs a user's vector of ", ranked.dim, " values.");
  const std::size_t items = ranked.items.size() / ranked.dim;
  for (const std::int64_t target : ranked.targets) {
    if (target < 0 || std::cmp_greater_equal(target, items))
      throw DataError("there is no item ", target, " among ", items, ".");
  }
  return items;
}

}  // namespace

std::vector<std::int64_t> count_ahead(const RankedUsers& ranked, std::size_t first_item,
                                      std::span<const float> norms, std::span<const float> scores) {
  std::vector<std::int64_t> counts(ranked.targets.size());
  if (first_item + norms.size() > checked_num_items(ranked) ||
      scores.size() != counts.size() * norms.size())
    throw DataError("the scores must be ", counts.size(), " rows of ", norms.size(), ".");
  with_best_isa([&] {
    for (std::size_t row = 0; row < counts.size(); ++row) {
      counts[row] =
          User(ranked, row).count_ahead(first_item, norms, scores.data() + row * norms.size());
    }
  });
  return counts;
}

std::vector<std::int64_t> count_listed_ahead(const RankedUsers& ranked,
                                             std::span<const std::int64_t> positions,
                                             std::span<const std::int64_t> offsets) {
  const auto items = static_cast<std::int64_t>(checked_num_items(ranked));
  std::vector<std::int64_t> counts(ranked.targets.size());
  if (offsets.size() != counts.size() + 1 || offsets.front() < 0 ||
      !std::ranges::is_sorted(offsets) || std::cmp_greater(offsets.back(), positions.size()) ||
      std::ranges::any_of(positions, [items](std::int64_t item) { return item >= items; }))
    throw DataError("each of ", counts.size(), " users needs a list of positions among the items.");
  std::vector<std::int64_t> listed;
  for (std::size_t row = 0; row < counts.size(); ++row) {
    listed.assign(positions.begin() + offsets[row], positions.begin() + offsets[row + 1]);
    const User user(ranked, row);
    std::erase_if(listed, [&](std::int64_t item) {
      return item < 0 || item == ranked.targets[row] ||
             !user.ranks_ahead(static_cast<std::size_t>(item));
    });
    std::ranges::sort(listed);
    counts[row] = std::ranges::unique(listed).begin() - listed.begin();
  }
  return counts;
}

}  // namespace headrace
