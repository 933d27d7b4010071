// Tables that are trained on the same ids, as a wide weight's and its vector's are, share an index.

#include <new>
#include <tuple>
#include <utility>

#include "headrace/embedding/detail/table.h"

namespace headrace {
namespace {

auto limits_of(const TableConfig& config) {
  return std::tuple(config.admit_after, config.max_candidates, config.ttl_steps, config.max_rows,
                    config.eviction);
}

bool may_share(const TableConfig& config) {
  return !config.frozen && !config.on_device && !config.spill_folder;
}

}  // namespace

bool Table::has_keys_of(const Table& other) const {
  const RowMetadata& own = metadata();
  const RowMetadata& others = other.metadata();
  bool same = size() == other.size() && num_candidates() == other.num_candidates() &&
              own.admissions == others.admissions && own.evictions == others.evictions;
  for_each([&](std::int64_t id, RowNumber row) {
    const RowNumber twin = same ? other.keys_->index.find(id) : kNoRow;
    same = twin != kNoRow && (!keeps_ages() || own.last_steps[row] == others.last_steps[twin]) &&
           (!keeps_counts() || own.counts[row] == others.counts[twin]);
  });
  own.candidates.for_each([&](std::int64_t id, std::uint32_t count) {
    same = same && others.candidates.find(id) == count;
  });
  return same;
}

void Table::follow(Table& leader) {
  if (mapped_ || leader.mapped_ || leader_ != nullptr || leader.leader_ != nullptr ||
      !followers_.empty() || !may_share(config()) || !may_share(leader.config()) ||
      limits_of(config()) != limits_of(leader.config()) || !has_keys_of(leader))
    return;
  RowStore rows(format().bytes(), Mapping());
  RowArray<std::uint8_t> changed;
  try {
    rows.number_like(leader.rows_);
    if (knows_changes()) changed.reserve(rows.capacity());
    leader.followers_.push_back(this);
  } catch (const std::bad_alloc&) {
    return;  // The table works as well by itself.
  }
  for_each([&](std::int64_t id, RowNumber row) {
    const RowNumber renumbered = leader.keys_->index.find(id);
    std::copy_n(rows_[row], format().bytes(), rows[renumbered]);
    if (knows_changes()) changed[renumbered] = changed_[row];
  });
  rows_ = std::move(rows);
  changed_ = std::move(changed);
  by_age_ = by_frequency_ = {};
  keys_ = leader.keys_;
  leader_ = &leader;
}

void Table::separate() {
  while (!followers_.empty()) followers_.back()->separate();
  if (leader_ == nullptr) return;
  try {
    const RowMetadata& shared = metadata();
    keys_ = std::make_shared<Keys>(
        Keys{keys_->index.copy(),
             {shared.last_steps.copy(), shared.counts.copy(), shared.candidates.copy(),
              shared.admissions, shared.evictions}});
  } catch (const std::bad_alloc&) {
    out_of_memory();
  }
  std::erase(std::exchange(leader_, nullptr)->followers_, this);
}

}  // namespace headrace
