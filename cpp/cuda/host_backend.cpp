// The kernels under Thrust's host back end, for tests. It is as awkward as a GPU may be: work waits
// until something synchronizes, threads run out of order, new memory holds rubbish, and the
// device's memory cannot be touched between kernels. HEADRACE_EMULATED_BYTES bounds that memory.
// Built with HEADRACE_HOST_THREADS above 1, it shows ThreadSanitizer the races within a kernel.

#include <sys/mman.h>
#include <thrust/execution_policy.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <new>
#include <thread>
#include <utility>
#include <vector>

#include "cuda/launch.h"

namespace headrace::device {
namespace {

constexpr int kRubbish = 0xA5;
constexpr std::size_t kThreads = HEADRACE_HOST_THREADS;

// A prime above any count makes this a permutation.
std::size_t shuffled(std::size_t index, std::size_t count) {
  return static_cast<std::size_t>(static_cast<__uint128_t>(index + 1) * 0x1FFFFFFFFFFFFFFF % count);
}

// Neighbours go to different threads, between which nothing makes an order.
void scatter(std::size_t count, const std::function<void(std::size_t)>& work) {
  const auto run_share = [&](std::size_t thread) {
    const std::size_t share = (count - thread + kThreads - 1) / kThreads;
    for (std::size_t i = 0; i < share; ++i) work(thread + kThreads * shuffled(i, share));
  };
  std::vector<std::jthread> others;
  for (std::size_t thread = 1; thread < std::min(kThreads, count); ++thread)
    others.emplace_back(run_share, thread);
  run_share(0);
}

// A policy of Thrust's, which finds the function below by it.
struct Scattered : thrust::device_execution_policy<Scattered> {};

template <class Iterator, class Size, class Work>
Iterator for_each_n(Scattered& /*policy*/, Iterator first, Size count, Work work) {
  scatter(count, [&](std::size_t index) { work(first[static_cast<std::ptrdiff_t>(index)]); });
  return first + static_cast<std::ptrdiff_t>(count);
}

std::size_t memory_limit() {
  const char* text = std::getenv("HEADRACE_EMULATED_BYTES");  // NOLINT(concurrency-mt-unsafe)
  return text == nullptr ? SIZE_MAX : std::strtoull(text, nullptr, 10);
}

class HostBackend final : public Backend {
 public:
  bool is_emulated() const override { return true; }

  void* allocate(std::size_t bytes) override {
    const std::scoped_lock lock(mutex_);
    if (bytes > limit_ - used_) throw std::bad_alloc();
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    std::memset(memory, kRubbish, bytes);
    if (!is_open_) mprotect(memory, bytes, PROT_NONE);
    blocks_.emplace(memory, bytes);
    used_ += bytes;
    return memory;
  }
  void release(void* memory, std::size_t bytes) noexcept override {
    const std::scoped_lock lock(mutex_);
    munmap(memory, bytes);
    blocks_.erase(memory);
    used_ -= bytes;
  }
  void* allocate_pinned(std::size_t bytes) override {
    return std::memset(::operator new(bytes), kRubbish, bytes);
  }
  void release_pinned(void* memory) noexcept override { ::operator delete(memory); }

  void use_stream(std::uintptr_t /*stream*/) override {}
  void copy(void* to, const void* from, std::size_t bytes) override {
    queue_.emplace_back([=] { std::memcpy(to, from, bytes); });
  }
  void fill(void* to, std::uint8_t value, std::size_t bytes) override {
    queue_.emplace_back([=] { std::memset(to, value, bytes); });
  }
  void run(const Kernel& kernel, U32 items, U32 lane_shift) override {
    queue_.emplace_back([=] {
      launch(Scattered{}, kernel, items, lane_shift,
             [](std::size_t) { return thrust::counting_iterator<std::size_t>(0); });
    });
  }
  void sort(Key* keys, U32 count, KeyBits bits, Allocator& /*scratch*/) override {
    queue_.emplace_back([=] { sort_keys(thrust::device, keys, count, bits); });
  }
  void synchronize() override {
    const std::scoped_lock lock(mutex_);
    if (!is_open_) protect(PROT_READ | PROT_WRITE);
    for (const std::function<void()>& work : std::exchange(queue_, {})) work();
    if (!is_open_) protect(PROT_NONE);
  }
  // The caller's own work runs on the host, so from now on that may touch the memory.
  void hand_over(std::uintptr_t /*stream*/) override {
    synchronize();
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(is_open_, true)) protect(PROT_READ | PROT_WRITE);
  }

 private:
  void protect(int access) const {
    for (const auto& [memory, bytes] : blocks_) mprotect(memory, bytes, access);
  }

  std::mutex mutex_;
  std::map<void*, std::size_t> blocks_;
  std::vector<std::function<void()>> queue_;
  std::size_t limit_ = memory_limit();
  std::size_t used_ = 0;
  bool is_open_ = false;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] Backend* headrace_open_backend(int ordinal,
                                                                         std::size_t kernel_bytes) {
  require_same_build(kernel_bytes);
  if (ordinal >= 8) throw std::runtime_error("8 are emulated");
  return new HostBackend();
}

}  // namespace headrace::device
