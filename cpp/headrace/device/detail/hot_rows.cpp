#include "headrace/device/detail/hot_rows.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "headrace/base/error.h"

namespace headrace::device {
namespace {

// A swap waits for the device, so a full cache is rebalanced only now and then.
constexpr std::size_t kRoundsPerSwap = 8;
constexpr std::size_t kRoundsPerCooling = 256;
constexpr std::size_t kProbesPerCandidate = 4;
// Gradients may wait over many lookups, during which nothing moves.
constexpr std::size_t kMaxPromotions = std::size_t{1} << 20;

}  // namespace

HotRows::HotRows(Table& table, DeviceTables& device_tables, std::size_t number)
    : table_(&table), device_tables_(&device_tables), number_(number) {
  const TableConfig& config = table.config();
  const std::size_t row_bytes = table.format().bytes() + Store::kBytesPerRecord;
  max_rows_ = std::min({static_cast<std::size_t>(config.device_memory.value_or(0)) / row_bytes,
                        static_cast<std::size_t>(config.fixed_rows.value_or(INT32_MAX)),
                        static_cast<std::size_t>(config.max_rows.value_or(INT32_MAX))});
  try {
    device_tables.reserve(number, DeviceTables::kRows, max_rows_, true);
  } catch (const CapacityError&) {
    throw CapacityError("table \"", config.name, "\": GPU ", device_tables.device().ordinal(),
                        " has no room for its device_memory of ",
                        config.device_memory.value_or(0) >> 20, " MiB. Lower it.");
  }
}

void HotRows::note(std::span<const std::int64_t> ids, std::span<const RowNumber> rows) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const RowNumber row = rows[i];
    if (row == kNoRow) continue;
    if (row >= known_rows_) {
      const std::size_t known = std::size_t{row} + row / 4 + 4096;
      positions_.reserve(known);
      use_counts_.reserve(known);
      known_rows_ = known;
    }
    if (use_counts_[row] < UINT8_MAX) ++use_counts_[row];
    const bool may_move =
        hot_.size() < max_rows_ || (rounds_ % kRoundsPerSwap == 0 && use_counts_[row] > 1);
    if (may_move && !holds(row) && promotion_candidates_.size() < kMaxPromotions)
      promotion_candidates_.push_back({ids[i], row});
  }
}

void HotRows::drop_forgotten() {
  if (forgotten_.empty()) return;
  device_tables_->erase_rows(number_, forgotten_);
  forgotten_.clear();
}

void HotRows::rebalance() {
  if (++rounds_ % kRoundsPerCooling == 0) {
    for (RowNumber row = 0; row < known_rows_; ++row) use_counts_[row] /= 2;
  }
  // A candidate's row may have been evicted since it was noted.
  std::vector<Row> candidates = std::exchange(promotion_candidates_, {});
  std::erase_if(candidates, [this](Row candidate) {
    RowNumber now = kNoRow;
    table_->find({&candidate.id, 1}, {&now, 1});
    return now != candidate.number;
  });
  std::ranges::sort(candidates, {}, [this](Row candidate) {
    return std::pair(-use_counts_[candidate.number], candidate.number);
  });
  candidates.erase(std::ranges::unique(candidates, {}, &Row::number).begin(), candidates.end());

  std::size_t promoted = std::min(candidates.size(), max_rows_ - hot_.size());
  std::vector<Row> cooled;
  for (std::size_t probes =
           std::min(hot_.size(), kProbesPerCandidate * (candidates.size() - promoted));
       probes > 0 && promoted < candidates.size(); --probes) {
    const Row row = hot_[hand_++ % hot_.size()];
    if (use_counts_[row.number] + 1 >= use_counts_[candidates[promoted].number]) continue;
    cooled.push_back(row);
    ++promoted;
  }
  download(cooled);
  for (const Row row : cooled) {
    table_->note_change(row.number);
    release(row.number);
  }
  drop_forgotten();
  candidates.resize(promoted);
  device_tables_->reserve(number_, DeviceTables::kRows, promoted, true);
  upload(candidates, false);
  for (const Row row : candidates) {
    hot_.push_back(row);
    positions_[row.number] = static_cast<std::uint32_t>(hot_.size());
  }
}

std::vector<HotRows::Row> HotRows::held(std::span<const RowNumber> rows) const {
  std::vector<Row> found;
  for (const RowNumber row : rows) {
    if (holds(row)) found.push_back(hot_[positions_[row] - 1]);
  }
  std::ranges::sort(found, {}, &Row::number);
  found.erase(std::ranges::unique(found, {}, &Row::number).begin(), found.end());
  return found;
}

void HotRows::download(std::span<const Row> rows) {
  std::vector<std::int64_t> ids(rows.size());
  std::ranges::transform(rows, ids.begin(), &Row::id);
  const std::size_t bytes = table_->format().bytes();
  device_tables_->read(number_, ids, bytes, [&](std::size_t i, const std::byte* row) {
    std::memcpy(table_->writable_row(rows[i].number), row, bytes);
  });
}

void HotRows::upload(std::span<const Row> rows, bool changed) {
  std::vector<Record> records;
  records.reserve(rows.size());
  for (const Row row : rows) records.push_back({row.id, 0, 0, 0, true, changed});
  const std::size_t bytes = table_->format().bytes();
  device_tables_->put(
      number_, DeviceTables::kRows, records, bytes,
      [&](std::size_t i, std::byte* row) { std::memcpy(row, table_->row(rows[i].number), bytes); });
}

void HotRows::write_back(std::span<const RowNumber> rows) { download(held(rows)); }

void HotRows::reload(std::span<const RowNumber> rows) { upload(held(rows), true); }

void HotRows::write_back_all() {
  drop_forgotten();
  const std::vector<std::int64_t> ids = ids_of(store().select({.only_changed = true}));
  std::vector<RowNumber> rows(ids.size());
  table_->find(ids, rows);
  write_back(rows);
  for (const RowNumber row : rows) table_->note_change(row);
  device_tables_->device().run(ClearChanges{store().view()}, store().capacity());
}

void HotRows::release(RowNumber row) {
  const std::uint32_t position = positions_[row];
  forgotten_.push_back(hot_[position - 1].id);
  hot_[position - 1] = hot_.back();
  positions_[hot_.back().number] = position;
  positions_[row] = 0;
  hot_.pop_back();
}

void HotRows::forget(RowNumber row) {
  if (holds(row)) release(row);
  if (row < known_rows_) use_counts_[row] = 0;
}

}  // namespace headrace::device
