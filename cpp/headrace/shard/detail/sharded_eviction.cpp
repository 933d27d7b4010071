#include "headrace/shard/detail/sharded_eviction.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/shard/detail/engine.h"

// A message has one part for each table that takes part in the round: its length, and then
//
//     count:    rows, candidates
//     report:   rows, N, the score and id of N rows, a histogram
//     verdict:  whether rows are still in excess, the score and id of the last to go, a histogram

namespace headrace {
namespace {

using Entry = EvictionQueue::Entry;
using Values = std::span<const std::int64_t>;

// In a verdict that evicts nothing. No row has it, since counts stay below kNoRow.
constexpr std::int64_t kNoScore = -1;

Values take(Values& rest, std::int64_t count) {
  if (count < 0 || count > std::ssize(rest))
    throw Error("the workers' eviction messages do not fit their tables.");
  const Values taken = rest.first(static_cast<std::size_t>(count));
  rest = rest.subspan(taken.size());
  return taken;
}

std::int64_t take(Values& rest) { return take(rest, 1)[0]; }

std::size_t excess_of(const AnyTable& table, std::int64_t rows) {
  const std::int64_t max_rows = table.config().max_rows.value_or(INT64_MAX);
  return static_cast<std::size_t>(std::max<std::int64_t>(rows - max_rows, 0));
}

}  // namespace

ShardedEviction::ShardedEviction(Engine& engine) : engine_(&engine) {
  const auto lock = engine.lock_shared();
  step_ = engine.steps();
  for (std::size_t number = 0; number < engine.tables().size(); ++number) {
    const TableConfig& config = engine.tables()[number]->config();
    if (!config.replicated && !config.frozen && (config.max_rows || config.admit_after > 1))
      states_.push_back({.table = number, .coordinator = states_.size() % engine.shard().workers});
  }
}

AnyTable& ShardedEviction::table_of(const State& state) const {
  return *engine_->tables()[state.table];
}

bool ShardedEviction::done() const {
  return std::ranges::all_of(states_, [](const State& each) { return each.phase == Phase::kDone; });
}

bool ShardedEviction::takes_part(const State& state) const {
  if (state.phase == Phase::kDone) return false;
  if (state.phase == Phase::kCount || engine_->steps() > step_) return true;
  // Applying the step drops the rows that are too old. By age, those are the lowest rows anyway,
  // but by frequency they may be any, and the report must wait until they are gone.
  const AnyTable& table = table_of(state);
  return state.phase == Phase::kReport && !(table.keeps_counts() && table.config().ttl_steps);
}

std::vector<ShardedEviction::Message> ShardedEviction::send() {
  const auto lock = engine_->lock_exclusive();
  std::vector<Message> messages(engine_->shard().workers);
  for (State& state : states_) {
    if (!takes_part(state)) continue;
    const AnyTable& table = table_of(state);
    Message part = state.verdict;
    if (state.phase == Phase::kCount) {
      part = {static_cast<std::int64_t>(table.size()),
              static_cast<std::int64_t>(table.num_candidates())};
    } else if (state.phase == Phase::kReport) {
      part = report(state);
    } else if (state.coordinator != engine_->shard().rank) {
      continue;
    }
    for (std::size_t worker = 0; worker < messages.size(); ++worker) {
      if (state.phase == Phase::kReport && worker != state.coordinator) continue;
      messages[worker].push_back(std::ssize(part));
      messages[worker].insert(messages[worker].end(), part.begin(), part.end());
    }
  }
  return messages;
}

void ShardedEviction::receive(std::vector<Values> messages) {
  const auto lock = engine_->lock_exclusive();
  const auto part_from = [&](std::size_t worker) {
    const std::int64_t length = take(messages.at(worker));
    return take(messages[worker], length);
  };
  const auto parts_from_all = [&] {
    std::vector<Values> parts(engine_->shard().workers);
    for (std::size_t worker = 0; worker < parts.size(); ++worker) parts[worker] = part_from(worker);
    return parts;
  };
  for (State& state : states_) {
    if (!takes_part(state)) continue;
    if (state.phase == Phase::kCount) {
      count(state, parts_from_all());
    } else if (state.phase == Phase::kVerdict) {
      carry_out(state, part_from(state.coordinator));
    } else {
      if (state.coordinator == engine_->shard().rank)
        state.verdict = decide(state, parts_from_all());
      state.phase = Phase::kVerdict;
    }
  }
}

void ShardedEviction::count(State& state, Parts counts) const {
  std::int64_t rows = 0;
  std::int64_t candidates = 0;
  for (Values part : counts) {
    rows += take(part);
    candidates += take(part);
  }
  const std::size_t excess = excess_of(table_of(state), rows);
  // The lowest rows are spread by their hashes, so twice a worker's part nearly always suffices.
  state.quota = std::min(excess, 2 * excess / counts.size() + 64);
  state.has_excess_candidates = std::cmp_greater(candidates, table_of(state).candidate_limit());
  state.phase = excess > 0 || state.has_excess_candidates ? Phase::kReport : Phase::kDone;
}

ShardedEviction::Message ShardedEviction::report(State& state) const {
  AnyTable& table = table_of(state);
  state.reported.clear();
  if (state.quota > 0) state.reported = table.eviction_candidates(state.quota);
  Message message{static_cast<std::int64_t>(table.size()), std::ssize(state.reported)};
  for (const Entry entry : state.reported)
    message.insert(message.end(), {static_cast<std::int64_t>(entry.score), entry.id});
  if (state.has_excess_candidates) {
    std::vector<std::int64_t> histogram = table.candidate_histogram();
    while (!histogram.empty() && histogram.back() == 0) histogram.pop_back();
    message.insert(message.end(), histogram.begin(), histogram.end());
  }
  return message;
}

ShardedEviction::Message ShardedEviction::decide(const State& state, Parts reports) const {
  std::int64_t rows = 0;
  std::vector<Entry> entries;
  std::vector<std::int64_t> histogram;
  // A worker that filled its quota may have unreported rows just above its last entry, so only
  // the entries up to the lowest such one are sure to be the lowest of all.
  Entry bound{UINT64_MAX, INT64_MAX};
  for (Values rest : reports) {
    rows += take(rest);
    const std::int64_t listed = take(rest);
    for (std::int64_t i = 0; i < listed; ++i) {
      const Values entry = take(rest, 2);
      entries.push_back({static_cast<std::uint64_t>(entry[0]), entry[1]});
    }
    if (listed > 0 && std::cmp_equal(listed, state.quota)) bound = std::min(bound, entries.back());
    histogram.resize(std::max(histogram.size(), rest.size()));
    std::ranges::transform(rest, histogram, histogram.begin(), std::plus{});
  }
  std::erase_if(entries, [bound](Entry entry) { return entry > bound; });
  const std::size_t excess = excess_of(table_of(state), rows);
  const std::size_t evicted = std::min(excess, entries.size());
  Message verdict{evicted < excess ? 1 : 0, kNoScore, 0};
  if (evicted > 0) {
    const auto last = entries.begin() + static_cast<std::ptrdiff_t>(evicted - 1);
    std::ranges::nth_element(entries, last);
    verdict[1] = static_cast<std::int64_t>(last->score);
    verdict[2] = last->id;
  }
  verdict.insert(verdict.end(), histogram.begin(), histogram.end());
  return verdict;
}

void ShardedEviction::carry_out(State& state, Values verdict) const {
  AnyTable& table = table_of(state);
  bool counts_again = take(verdict) != 0;
  const Values last = take(verdict, 2);
  if (last[0] != kNoScore) {
    std::vector<std::int64_t> ids;
    for (const Entry entry : state.reported) {
      if (entry <= Entry{static_cast<std::uint64_t>(last[0]), last[1]}) ids.push_back(entry.id);
    }
    table.evict_ids(ids);
  }
  // Pruning drops a random number of counts, which may be too few.
  if (state.has_excess_candidates)
    counts_again |= table.prune(verdict, step_, state.pruning_round++);
  state.phase = counts_again ? Phase::kCount : Phase::kDone;
}

}  // namespace headrace
