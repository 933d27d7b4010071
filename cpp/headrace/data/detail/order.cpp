#include "headrace/data/detail/order.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/random.h"

namespace headrace {
namespace {

constexpr std::uint64_t kGroupStream = 0;
constexpr std::uint64_t kLaneStream = 1;
constexpr std::uint64_t kStepStream = 2;
constexpr std::uint64_t kFirstRowStream = 3;

std::int64_t total_rows(std::span<const EpochOrder::Share> shares) {
  std::int64_t rows = 0;
  for (const EpochOrder::Share& share : shares) rows += share.rows;
  return rows;
}

}  // namespace

std::int64_t steps_per_epoch(std::int64_t rows, const DatasetOptions& options) {
  return options.drop_remainder ? rows / options.batch_size : ceil_div(rows, options.batch_size);
}

EpochOrder::EpochOrder(std::span<const std::int64_t> group_rows, std::span<const Share> shares,
                       const DatasetOptions& options, std::int64_t epoch, std::int64_t block_steps)
    : shuffle_(options.shuffle),
      rank_(options.rank),
      world_size_(options.world_size),
      key_(combine(options.seed, static_cast<std::uint64_t>(epoch))),
      rows_(total_rows(shares)),
      batch_size_(std::clamp<std::int64_t>(rows_, 1, options.batch_size)),
      num_steps_(steps_per_epoch(rows_, options)),
      all_steps_(ceil_div(rows_, batch_size_)),
      num_blocks_(ceil_div(all_steps_, block_steps)) {
  for (const Share& share : shares) add_source(group_rows, share, options.seed, epoch);

  // Data that fits in one block has as many lanes as any other, so that workers share the decoding.
  lane_starts_.resize(shuffle_ ? static_cast<std::size_t>(
                                     std::min<std::int64_t>(options.lanes.value_or(1), batch_size_))
                               : 1);
  std::vector<std::size_t> lanes(num_lanes());
  random_permutation(combine(key_, kLaneStream), std::span(lanes));
  std::int64_t start = 0;
  for (const std::size_t lane : lanes) {
    lane_starts_[lane] = start;
    start += lane_rows_before(lane, all_steps_);
  }
}

// A source goes on where the epoch before left it, and starts a new pass whenever it ends.
void EpochOrder::add_source(std::span<const std::int64_t> group_rows, Share share,
                            std::uint64_t seed, std::int64_t epoch) {
  Source& source = sources_.emplace_back();
  source.rows = share.rows;
  if (share.rows == 0) return;
  const auto own = group_rows.subspan(share.first_group, share.end_group - share.first_group);
  const std::int64_t pass_rows = std::reduce(own.begin(), own.end());
  const __int128_t start = __int128_t{epoch} * share.rows;
  source.offset = static_cast<std::int64_t>(start % pass_rows);
  const auto first_pass = static_cast<std::uint64_t>(start / pass_rows);
  std::vector<std::size_t> order(own.size());
  for (std::uint64_t pass = 0; pass < (share.rows > pass_rows - source.offset ? 2U : 1U); ++pass) {
    std::iota(order.begin(), order.end(), 0);
    const std::uint64_t key = combine(combine(seed, first_pass + pass), kGroupStream);
    if (shuffle_) random_permutation(combine(key, sources_.size() - 1), std::span(order));
    for (const std::size_t group : order) {
      source.groups.push_back(share.first_group + group);
      source.starts.push_back(source.starts.back() + own[group]);
    }
  }
}

// Each source in turn takes its even share of the positions that those before it left.
std::vector<std::int64_t> EpochOrder::taken_before(std::int64_t position) const {
  std::vector<std::int64_t> taken;
  std::int64_t left = rows_;
  for (const Source& source : sources_) {
    taken.push_back(source.rows == 0 ? 0 : part_start(position, source.rows, left));
    position -= taken.back();
    left -= source.rows;
  }
  return taken;
}

// A run is decoded source by source. This follows taken_before() without dividing for each row.
std::vector<std::uint32_t> EpochOrder::decoded_places(const Run& run) const {
  struct Taker {
    std::int64_t rate;
    std::int64_t period;
    std::int64_t credit;
    std::uint32_t next;
  };
  const std::vector<std::int64_t> before = taken_before(run.start);
  const std::vector<std::int64_t> after = taken_before(run.start + run.rows);
  std::vector<Taker> takers;
  std::int64_t position = run.start;
  std::int64_t left = rows_;
  std::uint32_t first = 0;
  for (std::size_t source = 0; source < sources_.size(); ++source) {
    const std::int64_t rate = sources_[source].rows;
    if (rate == 0) continue;
    takers.push_back(
        {rate, left, static_cast<std::int64_t>(__int128_t{position} * rate % left), first});
    first += static_cast<std::uint32_t>(after[source] - before[source]);
    position -= before[source];
    left -= rate;
  }
  std::vector<std::uint32_t> places(static_cast<std::size_t>(run.rows));
  for (std::uint32_t& place : places) {
    auto taker = takers.begin();
    while ((taker->credit += taker->rate) < taker->period) ++taker;
    taker->credit -= taker->period;
    place = taker->next++;
  }
  return places;
}

std::int64_t EpochOrder::rows_in(std::int64_t step) const {
  return std::min(batch_size_, rows_ - step * batch_size_);
}

EpochOrder::Interval EpochOrder::share(std::size_t lane, std::int64_t step) const {
  const auto index = static_cast<std::int64_t>(lane);
  const auto lanes = static_cast<std::int64_t>(num_lanes());
  return {part_start(rows_in(step), index, lanes), part_start(rows_in(step), index + 1, lanes)};
}

EpochOrder::Interval EpochOrder::slice(std::int64_t step) const {
  return {part_start(rows_in(step), rank_, world_size_),
          part_start(rows_in(step), rank_ + 1, world_size_)};
}

EpochOrder::Interval EpochOrder::overlap(std::size_t lane, std::int64_t step) const {
  const Interval a = share(lane, step);
  const Interval b = slice(step);
  const std::int64_t start = std::max(a.start, b.start);
  return {start, std::max(start, std::min(a.end, b.end))};
}

std::int64_t EpochOrder::lane_rows_before(std::size_t lane, std::int64_t step) const {
  if (step == 0) return 0;
  const Interval full = share(lane, 0);
  const Interval last = share(lane, step - 1);
  return (step - 1) * (full.end - full.start) + (last.end - last.start);
}

std::int64_t EpochOrder::block_start(std::int64_t block) const {
  return part_start(all_steps_, block, num_blocks_);
}

EpochOrder::Block EpochOrder::block_from(std::int64_t step) const {
  auto index = static_cast<std::int64_t>(static_cast<__int128_t>(step) * num_blocks_ / all_steps_);
  while (block_start(index + 1) <= step) ++index;
  Block block{index, step, std::min(block_start(index + 1), num_steps_), {}, {}, {0}};

  for (; step < block.end_step; ++step) {
    const auto [start, end] = slice(step);
    block.step_starts.push_back(block.step_starts.back() + static_cast<std::size_t>(end - start));
    if (shuffle_ || start == end) continue;
    if (world_size_ == 1 && !block.runs.empty()) {
      block.runs.back().rows += end - start;
    } else {
      block.runs.push_back({0, step * batch_size_ + start, end - start});
    }
  }
  for (std::size_t lane = 0; shuffle_ && lane < num_lanes(); ++lane) {
    // Only an epoch's last step can differ from the others.
    const Interval first = overlap(lane, block.first_step);
    const Interval last = overlap(lane, block.end_step - 1);
    if (first.start == first.end && last.start == last.end) continue;
    const std::int64_t before = lane_rows_before(lane, block_start(index));
    block.runs.push_back({lane, lane_starts_[lane] + before,
                          lane_rows_before(lane, block_start(index + 1)) - before});
  }
  std::uint32_t decoded_rows = 0;
  for (Run& run : block.runs) {
    run.rows_before =
        std::exchange(decoded_rows, decoded_rows + static_cast<std::uint32_t>(run.rows));
    const std::vector<std::int64_t> before = taken_before(run.start);
    const std::vector<std::int64_t> after = taken_before(run.start + run.rows);
    for (std::size_t source = 0; source < sources_.size(); ++source) {
      block.reads.push_back({run.lane * sources_.size() + source, source, before[source],
                             after[source] - before[source]});
    }
  }
  return block;
}

// All lanes give a step the same quantile of their lengths. A short last step stays as it is.
void EpochOrder::sort_by_length(const Block& block, std::size_t lane,
                                std::span<const std::int64_t> lengths,
                                std::span<std::uint32_t> order) const {
  const std::int64_t first = block_start(block.index);
  const auto steps =
      static_cast<std::size_t>(std::min(block_start(block.index + 1), rows_ / batch_size_) - first);
  const auto rows = static_cast<std::size_t>(lane_rows_before(lane, 1));
  std::vector<std::uint32_t> sorted(order.begin(),
                                    order.begin() + static_cast<std::ptrdiff_t>(steps * rows));
  std::ranges::stable_sort(sorted, {}, [lengths](std::uint32_t row) { return lengths[row]; });
  std::vector<std::size_t> quantiles(steps);
  random_permutation(combine(combine(key_, kStepStream), static_cast<std::uint64_t>(block.index)),
                     std::span(quantiles));
  for (std::size_t step = 0; step < steps; ++step)
    std::copy_n(&sorted[quantiles[step] * rows], rows, &order[step * rows]);
}

void EpochOrder::pick_rows(const Block& block, const Run& run,
                           std::span<const std::int64_t> lengths,
                           std::span<std::uint32_t> picks) const {
  const auto shift = [start = run.rows_before](std::uint32_t row) { return start + row; };
  if (!shuffle_) {
    std::ranges::transform(decoded_places(run), &picks[run.rows_before], shift);
    return;
  }
  std::vector<std::uint32_t> order(static_cast<std::size_t>(run.rows));
  const std::uint64_t lane_key = combine(key_, kFirstRowStream + run.lane);
  random_permutation(combine(lane_key, static_cast<std::uint64_t>(block.index)), std::span(order));
  if (sources_.size() > 1) {
    const std::vector<std::uint32_t> places = decoded_places(run);
    for (std::uint32_t& row : order) row = places[row];
  }
  if (!lengths.empty()) sort_by_length(block, run.lane, lengths.subspan(run.rows_before), order);

  const std::int64_t before = run.start - lane_starts_[run.lane];
  for (std::int64_t step = block.first_step; step < block.end_step; ++step) {
    const auto [start, end] = overlap(run.lane, step);
    if (start == end) continue;
    const auto from = order.begin() + (lane_rows_before(run.lane, step) - before) +
                      (start - share(run.lane, step).start);
    std::transform(from, from + (end - start), picks.begin() + rows_from(block, run, step).start,
                   shift);
  }
}

EpochOrder::Interval EpochOrder::rows_from(const Block& block, const Run& run,
                                           std::int64_t step) const {
  const auto [start, end] = overlap(run.lane, step);
  const std::int64_t shift =
      static_cast<std::int64_t>(
          block.step_starts[static_cast<std::size_t>(step - block.first_step)]) -
      slice(step).start;
  return {start + shift, end + shift};
}

EpochOrder::Place EpochOrder::locate(std::size_t source, std::int64_t position) const {
  const Source& from = sources_[source];
  position = (position + from.offset) % from.starts.back();
  const auto start = std::ranges::upper_bound(from.starts, position) - 1;
  return {from.groups[static_cast<std::size_t>(start - from.starts.begin())], position - *start};
}

}  // namespace headrace
