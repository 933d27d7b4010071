#include "headrace/base/detail/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <exception>
#include <fstream>
#include <memory>
#include <mutex>
#include <numeric>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/fork_guard.h"
#include "headrace/base/error.h"

namespace headrace {
namespace {

constexpr int kMaxThreads = 1024;

enum class Priority : std::uint8_t { kBackground, kUrgent };

// The phases of a step follow each other within microseconds, and waking a sleeper costs tens. An
// urgent wait keeps its core: on a busy machine, a thread that yields is away for milliseconds.
template <class Condition>
bool spin_until(Priority priority, Condition condition) {
  constexpr std::chrono::microseconds kSpin{100};
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    if (priority == Priority::kBackground) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  return true;
}

class ThreadPool {
 public:
  // Never destroyed: its threads are detached, and in a forked child its lock may be held.
  static ThreadPool& instance() {
    static std::atomic<ThreadPool*> current{nullptr};
    [[maybe_unused]] static const int registered = std::atexit([] { instance().stop(); });
    ThreadPool* pool = current.load();
    if (pool != nullptr && !pool->fork_guard_.forked()) return *pool;
    auto fresh = std::make_unique<ThreadPool>();
    return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  void submit(int threads, Priority priority, std::function<void()> task) {
    {
      const std::scoped_lock lock(mutex_);
      start_threads(threads);
      tasks_.insert(priority == Priority::kUrgent ? tasks_.begin() : tasks_.end(),
                    {priority, std::move(task)});
      queued_ = tasks_.size();
    }
    wake_.notify_one();
  }

 private:
  void start_threads(int threads) {
    for (; threads_ < threads; ++threads_) {
      try {
        std::thread([this] { work(); }).detach();
      } catch (const std::system_error& error) {
        if (threads_ > 0) return;
        throw Error("cannot start a thread: ", error.what());
      }
    }
  }

  [[noreturn]] void work() {
    pthread_setname_np(pthread_self(), "headrace");
    // Ctrl-C must reach a thread that can act on it.
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);

    Priority last = Priority::kBackground;
    while (true) {
      spin_until(last, [this] { return queued_.load(std::memory_order_relaxed) > 0; });
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return !tasks_.empty() && !stopped_; });
      last = tasks_.front().first;
      std::function<void()> task = std::move(tasks_.front().second);
      tasks_.pop_front();
      queued_ = tasks_.size();
      ++running_;
      lock.unlock();
      task();
      task = nullptr;
      lock.lock();
      if (--running_ == 0) idle_.notify_all();
    }
  }

  // At exit, tasks must end before the libraries that they call are torn down.
  void stop() {
    std::unique_lock lock(mutex_);
    stopped_ = true;
    idle_.wait(lock, [this] { return running_ == 0; });
  }

  ForkGuard fork_guard_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable idle_;
  std::deque<std::pair<Priority, std::function<void()>>> tasks_;
  std::atomic<std::size_t> queued_{0};
  int threads_ = 0;
  int running_ = 0;
  bool stopped_ = false;
};

// A helper may start after the loop has ended. It then finds no index, and never touches `body_`.
class Loop {
 public:
  Loop(std::size_t count, const std::function<void(std::size_t)>& body)
      : count_(count), body_(&body), failed_index_(count) {
    std::fegetenv(&environment_);
  }

  // Results must not depend on which thread does what, even if the caller flushes subnormals.
  void help() {
    std::fenv_t own{};
    std::fegetenv(&own);
    std::fesetenv(&environment_);
    work();
    std::fesetenv(&own);
  }

  void work() {
    for (std::size_t index = next_++; index < count_; index = next_++) {
      try {
        if (index < failed_index_) (*body_)(index);
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        if (index < failed_index_) {
          failed_index_ = index;
          error_ = std::current_exception();
        }
      }
      if (++done_ == count_) {
        const std::scoped_lock lock(mutex_);
        finished_.notify_one();
      }
    }
  }

  void wait() {
    const auto finished = [this] { return done_ == count_; };
    if (!spin_until(Priority::kUrgent, finished)) {
      std::unique_lock lock(mutex_);
      finished_.wait(lock, finished);
    }
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  std::size_t count_;
  const std::function<void(std::size_t)>* body_;
  std::fenv_t environment_{};
  std::atomic<std::size_t> next_{0};
  std::atomic<std::size_t> done_{0};
  std::atomic<std::size_t> failed_index_;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable finished_;
};

struct Team {
  OpenMp runtime;
  // A forked child has the runtime's state, but not its threads.
  ForkGuard fork_guard{};
  bool is_busy = false;
};

thread_local std::optional<Team> team;

bool run_on_team(int threads, Loop& loop) {
  if (!team || team->is_busy || team->fork_guard.forked() || team->runtime.max_threads() < threads)
    return false;
  struct Shared {
    Loop* loop;
    std::atomic<int> seats;
  } shared{&loop, threads};
  const auto take_part = [](void* data) {
    auto& [joined, seats] = *static_cast<Shared*>(data);
    if (seats-- > 0) joined->help();
  };
  team->is_busy = true;
  // A team of another size than the usual one would end and start threads.
  team->runtime.parallel(take_part, &shared, 0, 0);
  team->is_busy = false;
  return true;
}

thread_local std::optional<Work> measured;

void measure_loop(Work& work, std::size_t count, const std::function<void(std::size_t)>& body) {
  const std::size_t start = work.critical_path;
  std::size_t end = start;
  for (std::size_t index = 0; index < count; ++index) {
    work.critical_path = start;
    body(index);
    end = std::max(end, work.critical_path);
  }
  work.critical_path = end;
}

// The sum of the sizes before each item, and then of all.
std::vector<std::size_t> starts_of(std::span<const std::size_t> sizes) {
  std::vector<std::size_t> starts(sizes.size() + 1);
  std::partial_sum(sizes.begin(), sizes.end(), starts.begin() + 1);
  return starts;
}

std::size_t item_at(const std::vector<std::size_t>& starts, std::size_t position) {
  return static_cast<std::size_t>(std::ranges::upper_bound(starts, position) - starts.begin()) - 1;
}

int usable_cores() {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                  ? CPU_COUNT(&allowed)
                  : static_cast<int>(std::thread::hardware_concurrency());
  // A container usually sees every core of its host, and is held to a quota instead.
  std::ifstream limit("/sys/fs/cgroup/cpu.max");
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (limit >> quota >> period && period > 0) {
    cores = static_cast<int>(std::min<std::int64_t>(cores, ceil_div(quota, period)));
  }
  const char* workers = std::getenv("LOCAL_WORLD_SIZE");  // NOLINT(concurrency-mt-unsafe)
  const std::int64_t sharers = workers == nullptr ? 1 : std::strtol(workers, nullptr, 10);
  return std::clamp(static_cast<int>(cores / std::max<std::int64_t>(sharers, 1)), 1, kMaxThreads);
}

}  // namespace

int resolve_threads(std::optional<int> requested) {
  if (!requested) return usable_cores();
  if (*requested < 1 || *requested > kMaxThreads) {
    throw ConfigError("threads must be from 1 to ", kMaxThreads, ", not ", *requested, ".");
  }
  return *requested;
}

void borrow_team(OpenMp runtime) {
  if (!team) team.emplace(runtime);
}

void run_in_background(int threads, std::function<void()> task) {
  ThreadPool::instance().submit(threads, Priority::kBackground, std::move(task));
}

void parallel_for(int threads, std::size_t count, const std::function<void(std::size_t)>& body) {
  if (threads <= 1 || count <= 1) {
    for (std::size_t index = 0; index < count; ++index) body(index);
    return;
  }
  if (measured) return measure_loop(*measured, count, body);
  const auto loop = std::make_shared<Loop>(count, body);
  if (run_on_team(threads, *loop)) return loop->wait();
  const std::size_t helpers = std::min(static_cast<std::size_t>(threads), count) - 1;
  try {
    for (std::size_t helper = 0; helper < helpers; ++helper) {
      ThreadPool::instance().submit(threads - 1, Priority::kUrgent, [loop] { loop->help(); });
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller does their share.
  }
  loop->work();
  loop->wait();
}

void parallel_for_each(int threads, std::span<const std::size_t> counts,
                       const std::function<void(std::size_t, std::size_t)>& body) {
  const std::vector<std::size_t> starts = starts_of(counts);
  parallel_for(threads, starts.back(), [&](std::size_t task) {
    const std::size_t item = item_at(starts, task);
    body(item, task - starts[item]);
  });
}

void parallel_ranges(int threads, std::span<const std::size_t> sizes,
                     const std::function<void(std::size_t, std::size_t, std::size_t)>& body) {
  // Several tasks for each thread even out their costs, and none is too short to hand over.
  constexpr std::size_t kTasksPerThread = 8;
  constexpr std::size_t kMinTask = 1024;
  const std::vector<std::size_t> starts = starts_of(sizes);
  const std::size_t length = std::max(
      kMinTask, ceil_div(starts.back(), kTasksPerThread * static_cast<std::size_t>(threads)));
  parallel_for(threads, ceil_div(starts.back(), length), [&](std::size_t task) {
    const std::size_t end = std::min((task + 1) * length, starts.back());
    for (std::size_t first = task * length; first < end;) {
      const std::size_t item = item_at(starts, first);
      const std::size_t next = std::min(end, starts[item + 1]);
      body(item, first - starts[item], next - starts[item]);
      first = next;
    }
  });
}

Work measure_work(const std::function<void()>& body) {
  measured.emplace();
  try {
    body();
  } catch (...) {
    measured.reset();
    throw;
  }
  return std::exchange(measured, std::nullopt).value_or(Work{});
}

void count_work(std::size_t units) {
  if (!measured) return;
  measured->total += units;
  measured->critical_path += units;
}

}  // namespace headrace
