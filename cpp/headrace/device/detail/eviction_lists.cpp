#include "headrace/device/detail/eviction_lists.h"

#include <algorithm>
#include <span>
#include <utility>

namespace headrace::device {

EvictionLists::Lists& EvictionLists::of(std::size_t table) {
  while (!logs_.empty()) read_oldest_log();
  return tables_[table];
}

std::size_t EvictionLists::bytes(std::size_t table) const {
  return tables_[table].by_age.bytes() + tables_[table].by_frequency.bytes();
}

void EvictionLists::log(std::size_t rows, const std::function<void(UseLog)>& queue) {
  while (!logs_.empty() && logs_.front().size.has_arrived()) read_oldest_log();
  if (std::ranges::none_of(tables_, [](const Lists& lists) {
        return lists.by_age.bound() || lists.by_frequency.bound();
      }))
    return queue({});
  std::vector<UseLog::Bounds> bounds;
  bounds.reserve(tables_.size());
  for (const Lists& lists : tables_) {
    bounds.push_back({lists.by_age.bound().value_or(Selection::lowest()),
                      lists.by_frequency.bound().value_or(Selection::lowest())});
  }
  const Block sent = device_->upload<UseLog::Bounds>(bounds);
  const Block size = device_->zeros<U32>(1);
  // The kernel writes straight to the host, since a copy would have to wait for the log's size.
  Block changes = device_->pinned(rows * sizeof(UseLog::Change));
  change([&] {
    queue({as<UseLog::Bounds>(sent), as<U32>(size), as<UseLog::Change>(changes)});
    logs_.push_back({std::move(changes), device_->download(size.get(), sizeof(U32))});
  });
}

void EvictionLists::read_oldest_log() {
  change([&] {
    const Log& oldest = logs_.front();
    const std::span changes(as<UseLog::Change>(oldest.changes), *oldest.size.get<U32>());
    device_->count_download(changes.size_bytes());
    for (const UseLog::Change& each : changes) {
      for (LowestRows* list : {&tables_[each.table].by_age, &tables_[each.table].by_frequency}) {
        if (!each.is_new) list->remove(each.before);
        list->add(each.after);
      }
    }
    logs_.pop_front();
    for (Lists& lists : tables_) {
      lists.by_age.compact();
      lists.by_frequency.compact();
    }
  });
}

void EvictionLists::reset() {
  logs_.clear();
  for (Lists& lists : tables_) lists = {};
}

}  // namespace headrace::device
