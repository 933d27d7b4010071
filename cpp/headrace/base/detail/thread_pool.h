#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>

// The process has one pool. It starts on first use, grows to the largest thread count asked for,
// and starts afresh in the child of a fork().

namespace headrace {

/// `requested`, or else the cores that this process may use, over the LOCAL_WORLD_SIZE workers that
/// a launcher started on them. Throws ConfigError.
int resolve_threads(std::optional<int> requested);

/// Runs `task`, which must not throw, on a pool of at least `threads` threads.
void run_in_background(int threads, std::function<void()> task);

/// Calls `body` with every index below `count` on up to `threads` threads, the caller's included.
/// It goes ahead of background tasks. After an exception no more indices start, and the exception
/// of the lowest index is rethrown.
void parallel_for(int threads, std::size_t count, const std::function<void(std::size_t)>& body);

/// One parallel_for() over `body(item, index)`, for every index below `counts[item]`.
void parallel_for_each(int threads, std::span<const std::size_t> counts,
                       const std::function<void(std::size_t, std::size_t)>& body);

/// Covers [0, sizes[item]) of every item with calls of `body(item, first, end)`. Tasks are equally
/// long, whatever the items' sizes, so the cuts depend on `threads`.
void parallel_ranges(int threads, std::span<const std::size_t> sizes,
                     const std::function<void(std::size_t, std::size_t, std::size_t)>& body);

/// Work, in the units given to count_work().
struct Work {
  std::size_t total = 0;
  /// The sum of each parallel loop's longest task, and of all that is outside of such loops.
  std::size_t critical_path = 0;
};

/// Calls `body`, whose parallel loops are cut as usual but run on this thread, and counts its work.
/// This shows on any machine how a step would spread over a large one.
Work measure_work(const std::function<void()>& body);
/// Does nothing outside of measure_work().
void count_work(std::size_t units);

/// The two entry points of an OpenMP runtime that the program already uses.
struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
  int (*max_threads)();
};

/// From now on, this thread's loops run on its OpenMP team if that is large enough. Those threads
/// spin for a while after each of the program's own loops, and would take the cores from ours.
void borrow_team(OpenMp runtime);

}  // namespace headrace
