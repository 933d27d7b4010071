#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <vector>

#include "headrace/device/detail/lowest_rows.h"

namespace headrace::device {

/// The rows that are next to go from each table on the device. A training lookup logs what it does
/// to them, for all tables at once, and the log arrives with the step's next wait.
class EvictionLists {
 public:
  struct Lists {
    LowestRows by_age{false};
    LowestRows by_frequency{true};
  };

  EvictionLists(Device& device, std::size_t tables) : device_(&device), tables_(tables) {}

  /// A table's lists, up to date. It waits if a log has not arrived.
  Lists& of(std::size_t table);
  std::size_t bytes(std::size_t table) const;
  /// Has `queue` queue a kernel that logs the uses of at most `rows` rows.
  void log(std::size_t rows, const std::function<void(UseLog)>& queue);
  /// Forgets all, so that each list's next use scans its table.
  void reset();

  /// Does work that would leave the lists wrong if it stopped half way.
  template <class Work>
  void change(const Work& work) {
    try {
      work();
    } catch (...) {
      reset();
      throw;
    }
  }

 private:
  struct Log {
    Block changes;
    Download size;
  };

  void read_oldest_log();

  Device* device_;
  std::vector<Lists> tables_;
  std::deque<Log> logs_;
};

}  // namespace headrace::device
