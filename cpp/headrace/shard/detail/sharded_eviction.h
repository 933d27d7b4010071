#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "headrace/embedding/detail/eviction_queue.h"

namespace headrace {

class AnyTable;
class Engine;

/// Brings an engine's sharded tables within their limits at the end of one step. The same rows and
/// counts go as on one worker.
///
/// It works in rounds of send() and receive(), between which the caller moves one message between
/// each pair of workers, until done(). A table takes three rounds:
///
/// 1. All workers learn its size. If that is within its limits, it is done.
/// 2. Each sends its lowest rows, or the histogram of its counts, to the table's coordinator.
/// 3. The coordinator tells all up to which row to evict, and which counts to drop.
///
/// Only the third changes a table, and it waits until the engine has applied the step. So the first
/// two can travel with the step's other messages. All calls lock the engine themselves.
class ShardedEviction {
 public:
  using Message = std::vector<std::int64_t>;

  /// Borrows `engine`, which has made a step's lookups but has not applied it.
  explicit ShardedEviction(Engine& engine);

  /// The same on all workers.
  bool done() const;
  /// One message for each worker.
  std::vector<Message> send();
  /// Takes every worker's message. Throws Error if one does not fit.
  void receive(std::vector<std::span<const std::int64_t>> messages);

 private:
  using Parts = std::span<const std::span<const std::int64_t>>;
  enum class Phase : std::uint8_t { kCount, kReport, kVerdict, kDone };

  struct State {
    std::size_t table;
    std::size_t coordinator;
    Phase phase = Phase::kCount;
    /// How many rows each worker reports.
    std::size_t quota = 0;
    bool has_excess_candidates = false;
    std::uint64_t pruning_round = 0;
    /// The rows that this worker reported, lowest first.
    std::vector<EvictionQueue::Entry> reported{};
    /// Only the coordinator has it before the third round.
    Message verdict{};
  };

  bool takes_part(const State& state) const;
  void count(State& state, Parts counts) const;
  Message report(State& state) const;
  Message decide(const State& state, Parts reports) const;
  void carry_out(State& state, std::span<const std::int64_t> verdict) const;
  AnyTable& table_of(const State& state) const;

  Engine* engine_;
  std::int64_t step_ = 0;
  std::vector<State> states_;
};

}  // namespace headrace
