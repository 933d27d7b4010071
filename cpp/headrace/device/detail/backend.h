#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "headrace/device/detail/message_kernels.h"
#include "headrace/device/detail/table_kernels.h"

namespace headrace::device {

using Kernel =
    std::variant<ClearRecords, LinkRecords, ClearChanges, SelectRecords, FindIds, CopyRecords,
                 EraseRecords, CopyRows, PutRecords, ListOccurrences, ProbeRuns, AdmitRuns,
                 StartRows, FindRows, CountUnknown, PoolBags, DropOccurrences, SumOccurrences,
                 EmitSums, JoinEntries, AddEntries, CheckEntries, MeasureEntries, SumSquares,
                 AccumulateRows, UpdateRows, FindGroups, PackEntries, UnpackEntries>;

/// The low bits of the ids and of the groups that a sort looks at.
struct KeyBits {
  U32 id;
  U32 group;
};

/// A source of the device's memory. Work queued on the Backend's stream may still use a block when
/// it is released, so only later work of that stream may use it again at once.
class Allocator {
 public:
  virtual ~Allocator() = default;
  /// Names that stream, before the first allocation.
  virtual void set_stream(std::uintptr_t /*stream*/) {}
  /// Throws std::bad_alloc.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void release(void* memory, std::size_t bytes) noexcept = 0;
};

/// One GPU, behind the library that is loaded only when one is asked for. Work is queued in order
/// on a stream of its own, and only synchronize() waits for it. Failures are std::runtime_error or
/// std::bad_alloc.
class Backend : public Allocator {
 public:
  /// Whether the device is really the host, under Thrust's back end for it.
  virtual bool is_emulated() const = 0;
  virtual void* allocate_pinned(std::size_t bytes) = 0;
  virtual void release_pinned(void* memory) noexcept = 0;

  /// Its own stream, which lasts as long as the process.
  virtual std::uintptr_t stream() const { return 0; }
  /// Later work follows what the caller has queued on `stream` so far. The handle is not kept.
  virtual void use_stream(std::uintptr_t stream) = 0;
  /// Queues a copy. Each of `to` and `from` is device memory or pinned host memory.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void fill(void* to, std::uint8_t value, std::size_t bytes) = 0;
  /// A kernel that takes a Lane gets 2^`lane_shift` threads per item, shared out as Thread says.
  virtual void run(const Kernel& kernel, U32 items, U32 lane_shift) = 0;
  /// Stable: it does not look at positions.
  virtual void sort(Key* keys, U32 count, KeyBits bits, Allocator& scratch) = 0;
  virtual void synchronize() = 0;
  /// Waits for the work of every stream, the caller's too.
  virtual void synchronize_all() { synchronize(); }
  /// What the caller queues on `stream` from now on follows all work so far. The handle is not
  /// kept.
  virtual void hand_over(std::uintptr_t stream) = 0;
};

/// The library's one symbol. It throws if there is no such GPU, or if `kernel_bytes` shows that the
/// library is of another build.
using OpenBackend = Backend* (*)(int ordinal, std::size_t kernel_bytes);

}  // namespace headrace::device
