#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "headrace/device/detail/store.h"

namespace headrace::device {

/// The host's list of the rows of a store that are next to go, by one score: all rows up to a
/// bound. One scan of the store finds enough for many steps. In between, it must be told of every
/// row within the bound that comes, goes or is used, and can then choose without the device.
class LowestRows {
 public:
  explicit LowestRows(bool by_count) : by_count_(by_count) {}

  /// Empty until the first scan.
  const std::optional<Selection>& bound() const { return bound_; }
  std::size_t bytes() const { return (listed_.capacity() + outdated_.capacity()) * sizeof(Use); }
  std::uint64_t score_of(const Use& use) const {
    return Selection{.by_count = by_count_}.score_of(use);
  }

  /// Both ignore a row beyond the bound.
  void add(const Use& use) { push(listed_, use); }
  void remove(const Use& use) { push(outdated_, use); }
  /// Drops what is outdated, and lowers the bound, if the list has grown long.
  void compact();
  void reset() { *this = LowestRows(by_count_); }

  /// Scans the store, unless the list has its lowest `count` rows and all up to `score`. `batch` is
  /// about how many rows a step uses.
  void cover(const Store& store, std::size_t count, std::optional<std::uint64_t> score,
             std::size_t batch);
  /// Takes rows off the list, the lowest first, for as long as they are `wanted`.
  std::vector<Use> take_while(const std::function<bool(const Use&)>& wanted);

 private:
  void push(std::vector<Use>& heap, const Use& use);
  Selection up_to(const Use& use) const { return {score_of(use), use.id, by_count_}; }

  bool by_count_;
  std::optional<Selection> bound_;
  // Heaps, with the lowest on top. Each of `outdated_` cancels an equal one of `listed_`.
  std::vector<Use> listed_;
  std::vector<Use> outdated_;
  std::size_t usual_size_ = 0;
};

}  // namespace headrace::device
