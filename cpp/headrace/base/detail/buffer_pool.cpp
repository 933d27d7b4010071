#include "headrace/base/detail/buffer_pool.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <new>

#include "headrace/base/detail/arithmetic.h"

namespace headrace {
namespace {

// Older versions of Clang do not define GCC's macro.
#if !defined(__SANITIZE_ADDRESS__) && defined(__has_feature)
#if __has_feature(address_sanitizer)
#define HEADRACE_SANITIZE_ADDRESS
#endif
#endif

#if defined(__SANITIZE_ADDRESS__) || defined(HEADRACE_SANITIZE_ADDRESS)
constexpr std::size_t kSmallestPooled = SIZE_MAX;  // Lets the sanitizer see every buffer.
#else
constexpr std::size_t kSmallestPooled = std::size_t{16} << 10;
#endif
constexpr std::size_t kSmallestRegion = std::size_t{32} << 20;
// A region that this many allocations did without was made for a one-off request.
constexpr std::uint64_t kIdleAllocations = 16384;

}  // namespace

// glibc's aligned allocation bypasses its thread cache, so align by hand. The byte before the
// block holds its distance from the start.
std::byte* allocate_aligned(std::size_t bytes) {
  auto* raw = static_cast<std::byte*>(::operator new(bytes + kCacheLine));
  const std::size_t lead = kCacheLine - reinterpret_cast<std::uintptr_t>(raw) % kCacheLine;
  raw[lead - 1] = static_cast<std::byte>(lead);
  return raw + lead;
}

void deallocate_aligned(std::byte* data) noexcept {
  ::operator delete(data - std::to_integer<std::size_t>(data[-1]));
}

std::byte* BufferPool::allocate(std::size_t bytes) {
  if (bytes < kSmallestPooled) return allocate_aligned(bytes);
  bytes = round_up(bytes, kCacheLine);
  const std::scoped_lock lock(mutex_);
  if (++allocations_ % kIdleAllocations == 0) drop_empty_regions(allocations_ - kIdleAllocations);

  auto fit = free_by_size_.lower_bound({bytes, nullptr});
  if (fit == free_by_size_.end()) {
    drop_empty_regions(allocations_);
    Mapping mapping(std::max(kSmallestRegion, bytes + bytes / 8));
    std::byte* start = mapping.data();
    add_extent(start, mapping.size());
    regions_[start].mapping = std::move(mapping);
    fit = free_by_size_.lower_bound({bytes, nullptr});
  }
  const auto [size, start] = *fit;
  remove_extent(start, size);
  if (size > bytes) add_extent(start + bytes, size - bytes);
  Region& region = region_of(start);
  region.used += bytes;
  region.last_use = allocations_;
  return start;
}

void BufferPool::deallocate(std::byte* data, std::size_t bytes) noexcept {
  if (bytes < kSmallestPooled) {
    deallocate_aligned(data);
    return;
  }
  if (fork_guard_.forked()) return;
  bytes = round_up(bytes, kCacheLine);
  const std::scoped_lock lock(mutex_);
  Region& region = region_of(data);
  region.used -= bytes;

  // Regions can be neighbours in memory, but an extent must lie within one.
  const Mapping& mapping = region.mapping;
  const auto after = free_by_address_.find(data + bytes);
  if (after != free_by_address_.end() && after->first < mapping.data() + mapping.size()) {
    bytes += after->second;
    remove_extent(after->first, after->second);
  }
  const auto next = free_by_address_.lower_bound(data);
  if (next != free_by_address_.begin() && data > mapping.data()) {
    const auto [start, size] = *std::prev(next);
    if (start + size == data) {
      remove_extent(start, size);
      data = start;
      bytes += size;
    }
  }
  try {
    add_extent(data, bytes);
  } catch (const std::bad_alloc&) {
    return;  // The extent is lost until the pool is destroyed.
  }
  if (!closed_) return;
  if (region.used == 0) {
    drop_empty_regions(allocations_);
  } else {
    discard(data, bytes);
  }
}

void BufferPool::close() noexcept {
  if (fork_guard_.forked()) return;
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  drop_empty_regions(allocations_);
  for (const auto& [start, bytes] : free_by_address_) discard(start, bytes);
}

BufferPool::Region& BufferPool::region_of(std::byte* data) {
  return std::prev(regions_.upper_bound(data))->second;
}

void BufferPool::add_extent(std::byte* start, std::size_t bytes) {
  free_by_address_.emplace(start, bytes);
  free_by_size_.emplace(bytes, start);
}

void BufferPool::remove_extent(std::byte* start, std::size_t bytes) {
  free_by_address_.erase(start);
  free_by_size_.erase({bytes, start});
}

void BufferPool::drop_empty_regions(std::uint64_t unused_since) {
  std::erase_if(regions_, [&](const auto& entry) {
    const auto& [start, region] = entry;
    if (region.used > 0 || region.last_use > unused_since) return false;
    if (!free_by_size_.contains({region.mapping.size(), start})) return false;
    remove_extent(start, region.mapping.size());
    return true;
  });
}

void BufferPool::discard(std::byte* start, std::size_t bytes) {
  const Mapping& mapping = region_of(start).mapping;
  const auto offset = static_cast<std::size_t>(start - mapping.data());
  mapping.discard(offset, offset + bytes);
}

}  // namespace headrace
