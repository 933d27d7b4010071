#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "headrace/device/detail/backend.h"

namespace headrace::device {

/// Memory that goes back where it came from with its last owner.
using Block = std::shared_ptr<std::byte>;

template <class T>
T* as(const Block& block) {
  return reinterpret_cast<T*>(block.get());
}

struct DeviceOptions {
  int ordinal = 0;
  /// Null means CUDA's own allocator.
  std::shared_ptr<Allocator> allocator{};
};

/// What has crossed the bus, how often the host has waited, and what kernels were given.
struct Traffic {
  std::uint64_t bytes_up = 0;
  std::uint64_t bytes_down = 0;
  std::uint64_t uploads = 0;
  std::uint64_t waits = 0;
  std::uint64_t items = 0;
  std::uint64_t threads = 0;
  /// The bits that sorts looked at, times their keys.
  std::uint64_t sorted_bits = 0;
};

class Device;

/// Bytes on their way to the host.
class Download {
 public:
  Download() = default;
  Download(Device* device, Block pinned, std::uint64_t waits)
      : device_(device), pinned_(std::move(pinned)), waits_(waits) {}

  bool has_arrived() const;
  /// Waits until the bytes have arrived.
  template <class T>
  const T* get() const {
    wait();
    return as<T>(pinned_);
  }

 private:
  void wait() const;

  Device* device_ = nullptr;
  Block pinned_;
  std::uint64_t waits_ = 0;
};

/// A GPU with its memory. Calls need exclusive access, but any thread may drop a Block.
/// They throw Error if CUDA fails, and CapacityError if the GPU is full.
class Device : public std::enable_shared_from_this<Device> {
 public:
  /// Loads the CUDA library. Throws ConfigError if that or the GPU is absent.
  explicit Device(DeviceOptions options);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  int ordinal() const { return ordinal_; }
  bool is_emulated() const { return backend_->is_emulated(); }
  const Traffic& traffic() const { return traffic_; }

  /// Recycled memory for one step. Queued work may still use a block after it is dropped.
  template <class T = std::byte>
  Block scratch(std::size_t count) {
    return recycled(idle_scratch_, count * sizeof(T));
  }
  template <class T>
  Block zeros(std::size_t count) {
    Block block = scratch<T>(count);
    fill(block.get(), 0, count * sizeof(T));
    return block;
  }
  /// Scratch that the caller's work on the stream of this call will use. Once it is dropped, it is
  /// not used again until our work follows that stream's.
  Block lend(std::size_t bytes);
  /// Allocates exactly `bytes`. The first trim() after the block is dropped frees it.
  Block allocate_persistent(std::size_t bytes);
  /// Waits, and hands back the persistent blocks that were dropped and, if asked, all idle scratch.
  void trim(bool scratch = false);
  /// Hands back idle scratch beyond a fixed amount. Every wait and hand_over() does so too.
  void shed();

  /// Starts a call that reads what the caller has queued on `stream`.
  void use_stream(std::uintptr_t stream);
  void copy(void* to, const void* from, std::size_t bytes);
  void fill(void* to, std::uint8_t value, std::size_t bytes);
  /// `width` is that of a typical row, for a kernel that takes a Lane.
  void run(const Kernel& kernel, std::size_t items, std::size_t width = 1);
  /// A stable sort by group and id. The ids differ only in their low `id_bits`, and the groups are
  /// below `groups` or are Key::kLeftOut.
  void sort(Key* keys, std::size_t count, U32 id_bits, std::size_t groups);
  void synchronize();
  /// Ends a call that began with use_stream(), and whose results the caller's work will read.
  void hand_over();

  /// Host memory for one send(), or for a kernel to write.
  Block pinned(std::size_t bytes);
  void send(void* to, const Block& pinned, std::size_t bytes);
  template <class T>
  Block upload(std::span<const T> values) {
    Block block = scratch<T>(values.size());
    upload_to(block.get(), std::as_bytes(values));
    return block;
  }
  void upload_to(void* to, std::span<const std::byte> bytes);
  Download download(const void* from, std::size_t bytes);
  /// Counts bytes that a kernel wrote into pinned memory.
  void count_download(std::size_t bytes) { traffic_.bytes_down += bytes; }

 private:
  class SortScratch;
  struct Piece {
    void* memory;
    std::size_t bytes;
    std::uintptr_t lent_to;
  };
  // The latest to be dropped is last.
  using Idle = std::list<Piece>;

  Allocator& allocator() const { return allocator_ ? *allocator_ : *backend_; }
  void* allocate(std::size_t bytes);
  void* take(Idle& idle, std::size_t bytes);
  Idle take_all(Idle& idle);
  void give(Idle& idle, Idle pieces) noexcept;
  Block block_of(Idle& idle, void* memory, std::size_t bytes);
  Block recycled(Idle& when_dropped, std::size_t bytes);
  template <class Work>
  void call(const Work& work) const;

  int ordinal_;
  std::unique_ptr<Backend> backend_;
  std::shared_ptr<Allocator> allocator_;
  Traffic traffic_;
  // The stream of the latest use_stream(). Once that call has ended, it is only compared.
  std::uintptr_t caller_ = 0;
  std::mutex mutex_;
  Idle idle_scratch_;
  Idle returned_;
  Idle dropped_;
  Idle idle_pinned_;
  // Queued copies may use these until the next wait.
  Idle dropped_pinned_;
  std::size_t pinned_since_wait_ = 0;
};

}  // namespace headrace::device
