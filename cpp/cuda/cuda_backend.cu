#include <cuda_runtime.h>
#include <dlfcn.h>
#include <thrust/system/cuda/execution_policy.h>

#include <cub/device/device_radix_sort.cuh>
#include <cuda/std/tuple>
#include <map>
#include <mutex>
#include <new>
#include <string>

#include "cuda/launch.h"

namespace headrace::device {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  // Otherwise Thrust would take it for a failure of its own next launch.
  static_cast<void>(cudaGetLastError());
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw std::runtime_error(cudaGetErrorString(status));
}

// Makes a GPU the thread's own for a while. Going back by cudaSetDevice() would create a context on
// GPU 0 for a thread that had none, so this asks the driver.
class OnDevice {
 public:
  explicit OnDevice(int ordinal) noexcept {
    if (driver().get != nullptr) driver().get(&before_);
    static_cast<void>(cudaSetDevice(ordinal));
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (before_ != nullptr) driver().set(before_);
  }

 private:
  struct Driver {
    int (*get)(void**) = nullptr;
    int (*set)(void*) = nullptr;
  };

  static const Driver& driver() {
    static const Driver found = [] {
      void* library = dlopen("libcuda.so.1", RTLD_NOW);
      if (library == nullptr) return Driver{};
      return Driver{reinterpret_cast<int (*)(void**)>(dlsym(library, "cuCtxGetCurrent")),
                    reinterpret_cast<int (*)(void*)>(dlsym(library, "cuCtxSetCurrent"))};
    }();
    return found;
  }

  void* before_ = nullptr;
};

// One for each GPU, never destroyed: PyTorch's allocator remembers the stream of each block that it
// caches, for longer than any table lives.
cudaStream_t own_stream(int ordinal) {
  static std::mutex mutex;
  static std::map<int, cudaStream_t> streams;
  const std::scoped_lock lock(mutex);
  if (!streams.contains(ordinal)) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    streams[ordinal] = stream;
  }
  return streams[ordinal];
}

// CUB numbers the bits from the last member: the id's come first, and the group's follow.
struct Digits {
  static constexpr U32 kFirstOfGroup = 64;

  __host__ __device__::cuda::std::tuple<U32&, std::int64_t&> operator()(Key& key) const {
    return {key.group, key.id};
  }
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int ordinal) : ordinal_(ordinal) {
    int count = 0;
    check(cudaGetDeviceCount(&count));
    if (ordinal >= count) throw std::runtime_error("CUDA sees " + std::to_string(count) + " GPUs");
    const OnDevice guard(ordinal_);
    stream_ = own_stream(ordinal_);
    check(cudaEventCreateWithFlags(&reached_, cudaEventDisableTiming));
  }
  ~CudaBackend() override { static_cast<void>(cudaEventDestroy(reached_)); }

  bool is_emulated() const override { return false; }

  void* allocate(std::size_t bytes) override {
    const OnDevice guard(ordinal_);
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    return memory;
  }
  void release(void* memory, std::size_t /*bytes*/) noexcept override {
    const OnDevice guard(ordinal_);
    static_cast<void>(cudaStreamSynchronize(stream_));
    static_cast<void>(cudaFree(memory));
  }
  void* allocate_pinned(std::size_t bytes) override {
    const OnDevice guard(ordinal_);
    void* memory = nullptr;
    check(cudaMallocHost(&memory, bytes));
    return memory;
  }
  void release_pinned(void* memory) noexcept override {
    const OnDevice guard(ordinal_);
    static_cast<void>(cudaFreeHost(memory));
  }

  std::uintptr_t stream() const override { return reinterpret_cast<std::uintptr_t>(stream_); }
  void use_stream(std::uintptr_t stream) override {
    order(reinterpret_cast<cudaStream_t>(stream), stream_);
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    const OnDevice guard(ordinal_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
  }
  void fill(void* to, std::uint8_t value, std::size_t bytes) override {
    const OnDevice guard(ordinal_);
    check(cudaMemsetAsync(to, value, bytes, stream_));
  }
  void run(const Kernel& kernel, U32 items, U32 lane_shift) override {
    const OnDevice guard(ordinal_);
    launch(thrust::cuda::par_nosync.on(stream_), kernel, items, lane_shift,
           [](std::size_t) { return thrust::counting_iterator<std::size_t>(0); });
  }
  void sort(Key* keys, U32 count, KeyBits bits, Allocator& scratch) override {
    const OnDevice guard(ordinal_);
    const std::size_t bytes = count * sizeof(Key);
    cub::DoubleBuffer<Key> buffers(keys, static_cast<Key*>(scratch.allocate(bytes)));
    const auto sort_by = [&](U32 first_bit, U32 end_bit) {
      if (first_bit == end_bit) return;
      std::size_t needed = 0;
      const auto call = [&](void* memory) {
        check(cub::DeviceRadixSort::SortKeys(memory, needed, buffers, count, Digits{},
                                             static_cast<int>(first_bit), static_cast<int>(end_bit),
                                             stream_));
      };
      call(nullptr);
      call(scratch.allocate(needed));
    };
    if (bits.id == Digits::kFirstOfGroup) {
      sort_by(0, bits.id + bits.group);
    } else {
      sort_by(0, bits.id);
      sort_by(Digits::kFirstOfGroup, Digits::kFirstOfGroup + bits.group);
    }
    if (buffers.Current() != keys) copy(keys, buffers.Current(), bytes);
  }
  void synchronize() override {
    const OnDevice guard(ordinal_);
    check(cudaStreamSynchronize(stream_));
  }
  void synchronize_all() override {
    const OnDevice guard(ordinal_);
    check(cudaDeviceSynchronize());
  }
  void hand_over(std::uintptr_t stream) override {
    order(stream_, reinterpret_cast<cudaStream_t>(stream));
  }

 private:
  // A stream waits for what the event held when it was told to, so one event serves every time.
  void order(cudaStream_t earlier, cudaStream_t later) {
    const OnDevice guard(ordinal_);
    check(cudaEventRecord(reached_, earlier));
    check(cudaStreamWaitEvent(later, reached_));
  }

  int ordinal_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t reached_ = nullptr;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) Backend* headrace_open_backend(
    int ordinal, std::size_t kernel_bytes) {
  require_same_build(kernel_bytes);
  return new CudaBackend(ordinal);
}

}  // namespace headrace::device
