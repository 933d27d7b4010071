#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/thread_pool.h"

namespace headrace {

/// Deals the entries of several lists out to parts, so that no part has to scan those of the
/// others. Blocks of entries are sorted side by side, and then the parts are read side by side.
class Partition {
 public:
  Partition(std::span<const std::size_t> list_sizes, std::size_t parts) : parts_(parts) {
    constexpr std::size_t kMinBlock = 2048;
    const std::size_t all = std::reduce(list_sizes.begin(), list_sizes.end());
    const std::size_t length = std::max(kMinBlock, ceil_div(all, parts));
    for (std::size_t list = 0; list < list_sizes.size(); ++list) {
      for (std::size_t first = 0; first < list_sizes[list]; first += length)
        blocks_.push_back({list, first, std::min(first + length, list_sizes[list])});
    }
  }

  std::size_t num_parts() const { return parts_; }
  std::size_t num_blocks() const { return blocks_.size(); }

  /// Puts each entry for which `is_wanted(list, index)` holds into `part_of(list, index)`.
  template <class IsWanted, class PartOf>
  void sort_block(std::size_t number, const IsWanted& is_wanted, const PartOf& part_of) {
    Block& block = blocks_[number];
    count_work(block.end - block.first);
    std::vector<std::uint32_t> wanted(block.end - block.first);
    std::uint32_t count = 0;
    for (std::size_t index = block.first; index < block.end; ++index) {
      wanted[count] = static_cast<std::uint32_t>(index);
      count += is_wanted(block.list, index) ? 1 : 0;
    }
    if (parts_ == 1) {
      block.starts = {0, count};
      block.order = std::move(wanted);
      return;
    }
    std::vector<std::uint32_t> parts(count);
    block.starts.assign(parts_ + 2, 0);
    for (std::size_t i = 0; i < count; ++i) {
      parts[i] = static_cast<std::uint32_t>(part_of(block.list, wanted[i]));
      ++block.starts[parts[i] + 2];
    }
    std::partial_sum(block.starts.begin(), block.starts.end(), block.starts.begin());
    block.order.resize(count);
    for (std::size_t i = 0; i < count; ++i) block.order[block.starts[parts[i] + 1]++] = wanted[i];
  }

  std::size_t size_of(std::size_t part) const {
    std::size_t size = 0;
    for (const Block& block : blocks_) size += block.starts[part + 1] - block.starts[part];
    return size;
  }

  /// Calls `visit(list, index)` on a part's entries, in the order of the lists.
  template <class Visit>
  void for_each(std::size_t part, const Visit& visit) const {
    for (const Block& block : blocks_) {
      for (std::size_t i = block.starts[part]; i < block.starts[part + 1]; ++i)
        visit(block.list, block.order[i]);
    }
  }

 private:
  struct Block {
    std::size_t list;
    std::size_t first;
    std::size_t end;
    std::vector<std::uint32_t> order{};
    std::vector<std::uint32_t> starts{};
  };

  std::size_t parts_;
  std::vector<Block> blocks_;
};

/// The number of parts for `entries` among `all_entries`: one, unless they would hold up the rest.
inline std::size_t count_parts(std::size_t entries, std::size_t all_entries, int threads) {
  constexpr std::size_t kMinPart = 1024;
  const std::size_t shares =
      entries * static_cast<std::size_t>(threads) / std::max<std::size_t>(all_entries, 1);
  return shares < 2 ? 1 : std::clamp<std::size_t>(entries / kMinPart, 1, 2 * shares);
}

}  // namespace headrace
