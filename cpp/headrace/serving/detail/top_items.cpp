#include "headrace/serving/detail/top_items.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"

namespace headrace {
namespace {

// A tile of this many users by this many items is scored in registers, with a user in each lane.
constexpr std::size_t kTile = 8;
constexpr std::size_t kMaxUsersPerTask = 128;
// A task's users all pass over this many floats of items while those are in the cache.
constexpr std::size_t kBlockFloats = std::size_t{1} << 15;

using Lanes [[gnu::vector_size(kTile * sizeof(float))]] = float;
using ItemRows = std::array<const float*, kTile>;
using TileScores = std::array<std::array<float, kTile>, kTile>;

struct Hit {
  float score;
  std::int64_t position;
};

bool is_better(const Hit& left, const Hit& right) {
  return left.score > right.score || (left.score == right.score && left.position < right.position);
}

// One user's best unseen items so far, in a heap with the worst on top.
class BestItems {
 public:
  BestItems(const ItemSearch& search, std::size_t user) : k_(search.k), ids_(search.item_ids) {
    if (search.seen_offsets.empty()) return;
    seen_.assign(search.seen_ids.begin() + search.seen_offsets[user],
                 search.seen_ids.begin() + search.seen_offsets[user + 1]);
    std::ranges::sort(seen_);
  }

  // No score below this can enter.
  float threshold() const { return hits_.size() < k_ ? -INFINITY : hits_.front().score; }

  void offer(Hit hit) {
    const bool is_full = hits_.size() == k_;
    if (std::isnan(hit.score) || (is_full && !is_better(hit, hits_.front()))) return;
    if (!seen_.empty() &&
        std::ranges::binary_search(seen_, ids_[static_cast<std::size_t>(hit.position)])) {
      return;
    }
    if (is_full) {
      std::ranges::pop_heap(hits_, is_better);
      hits_.pop_back();
    }
    hits_.push_back(hit);
    std::ranges::push_heap(hits_, is_better);
  }

  void finish(std::int64_t* positions, float* scores) {
    std::ranges::sort_heap(hits_, is_better);
    hits_.resize(k_, {-INFINITY, -1});
    for (std::size_t rank = 0; rank < k_; ++rank) {
      positions[rank] = hits_[rank].position;
      scores[rank] = hits_[rank].score;
    }
  }

 private:
  std::size_t k_;
  std::span<const std::int64_t> ids_;
  std::vector<std::int64_t> seen_;
  std::vector<Hit> hits_;
};

// Up to kTile users' vectors, as [dim, kTile].
std::vector<float> transposed(const ItemSearch& search, std::size_t first, std::size_t count) {
  std::vector<float> users(search.dim * kTile);
  for (std::size_t lane = 0; lane < count; ++lane) {
    for (std::size_t d = 0; d < search.dim; ++d)
      users[d * kTile + lane] = search.users[(first + lane) * search.dim + d];
  }
  return users;
}

// Gives scores[item][user]. Each is summed in the order of the dimensions.
void score_tile(const float* users, const ItemRows& items, std::size_t dim, TileScores& scores) {
  Lanes sums[kTile] = {};  // NOLINT: std::array would drop the vector attribute.
  for (std::size_t d = 0; d < dim; ++d) {
    Lanes column;
    std::memcpy(&column, users + d * kTile, sizeof column);
#pragma GCC unroll 8
    for (std::size_t item = 0; item < kTile; ++item) sums[item] += column * items[item][d];
  }
#pragma GCC unroll 8
  for (std::size_t item = 0; item < kTile; ++item) {
    const Lanes sum = sums[item];
    std::memcpy(scores[item].data(), &sum, sizeof sum);
  }
}

bool reaches_any(const TileScores& scores, const std::array<float, kTile>& thresholds) {
  Lanes lowest;
  std::memcpy(&lowest, thresholds.data(), sizeof lowest);
  decltype(lowest < Lanes{}) reached = {};
  for (const auto& item : scores) {
    Lanes lanes;
    std::memcpy(&lanes, item.data(), sizeof lanes);
    reached |= lanes >= lowest;
  }
  int any = 0;
  for (std::size_t lane = 0; lane < kTile; ++lane) any |= reached[lane];
  return any != 0;
}

// Offers `count` items, at `position_of(index)`, to the users of one tile.
template <class PositionOf>
void offer_items(const ItemSearch& search, const float* users, std::span<BestItems> best,
                 std::size_t count, const PositionOf& position_of) {
  std::array<float, kTile> thresholds;
  thresholds.fill(INFINITY);
  for (std::size_t lane = 0; lane < best.size(); ++lane) thresholds[lane] = best[lane].threshold();
  const auto row_of = [&](std::size_t index) {
    const auto position = static_cast<std::size_t>(position_of(std::min(index, count - 1)));
    return search.items.data() + position * search.dim;
  };
  for (std::size_t first = 0; first < count; first += kTile) {
    ItemRows rows;
    for (std::size_t item = 0; item < kTile; ++item) {
      rows[item] = row_of(first + item);
      if (best.size() == 1) prefetch(row_of(first + item + 2 * kTile), search.dim * sizeof(float));
    }
    TileScores scores;
    score_tile(users, rows, search.dim, scores);
    if (!reaches_any(scores, thresholds)) continue;
    for (std::size_t item = 0; item < std::min(kTile, count - first); ++item) {
      for (std::size_t lane = 0; lane < best.size(); ++lane) {
        if (scores[item][lane] < thresholds[lane]) continue;
        best[lane].offer({scores[item][lane], position_of(first + item)});
        thresholds[lane] = best[lane].threshold();
      }
    }
  }
}

void search_all(const ItemSearch& search, std::size_t first_user, std::span<BestItems> best) {
  std::vector<std::vector<float>> tiles;
  for (std::size_t user = 0; user < best.size(); user += kTile)
    tiles.push_back(transposed(search, first_user + user, std::min(kTile, best.size() - user)));
  const std::size_t items = search.items.size() / search.dim;
  const std::size_t block = (kBlockFloats / search.dim / kTile + 1) * kTile;
  for (std::size_t start = 0; start < items; start += block) {
    for (std::size_t user = 0; user < best.size(); user += kTile) {
      offer_items(search, tiles[user / kTile].data(),
                  best.subspan(user, std::min(kTile, best.size() - user)),
                  std::min(block, items - start),
                  [start](std::size_t index) { return static_cast<std::int64_t>(start + index); });
    }
  }
}

void search_candidates(const ItemSearch& search, std::size_t first_user,
                       std::span<BestItems> best) {
  const std::size_t width = search.candidates.size() / (search.users.size() / search.dim);
  std::vector<std::int64_t> own;
  for (std::size_t user = 0; user < best.size(); ++user) {
    const auto given = search.candidates.subspan((first_user + user) * width, width);
    own.assign(given.begin(), given.end());
    std::erase(own, -1);
    offer_items(search, transposed(search, first_user + user, 1).data(), best.subspan(user, 1),
                own.size(), [&](std::size_t index) { return own[index]; });
  }
}

bool is_consistent(const ItemSearch& search, std::size_t outputs) {
  if (search.dim == 0 || search.k == 0) return false;
  const std::size_t users = search.users.size() / search.dim;
  const auto items = static_cast<std::int64_t>(search.items.size() / search.dim);
  const std::span<const std::int64_t> offsets = search.seen_offsets;
  if (!offsets.empty() &&
      (offsets.size() != users + 1 || std::ssize(search.item_ids) != items || offsets.front() < 0 ||
       offsets.back() > std::ssize(search.seen_ids) || !std::ranges::is_sorted(offsets))) {
    return false;
  }
  return outputs == users * search.k &&
         std::ranges::all_of(search.candidates,
                             [&](std::int64_t each) { return each >= -1 && each < items; });
}

}  // namespace

void find_top_items(const ItemSearch& search, std::span<std::int64_t> positions,
                    std::span<float> scores) {
  if (!is_consistent(search, positions.size()) || scores.size() != positions.size())
    throw ConfigError("the arrays of an item search do not fit each other.");
  const std::size_t users = search.users.size() / search.dim;
  const std::size_t per_thread = users / static_cast<std::size_t>(std::max(search.threads, 1));
  const std::size_t per_task = std::clamp(per_thread / kTile * kTile, kTile, kMaxUsersPerTask);
  parallel_for(search.threads, (users + per_task - 1) / per_task, [&](std::size_t task) {
    const std::size_t first = task * per_task;
    std::vector<BestItems> best;
    for (std::size_t user = first; user < std::min(first + per_task, users); ++user)
      best.emplace_back(search, user);
    with_best_isa([&] {
      if (search.candidates.empty()) {
        search_all(search, first, best);
      } else {
        search_candidates(search, first, best);
      }
    });
    for (std::size_t user = 0; user < best.size(); ++user) {
      const std::size_t start = (first + user) * search.k;
      best[user].finish(&positions[start], &scores[start]);
    }
  });
}

}  // namespace headrace
