#include "headrace/device/detail/device_tables.h"

#include <algorithm>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/device/detail/thread.h"
#include "headrace/kernels/detail/update.h"

namespace headrace::device {
namespace {

// Whole tables cross the bus in chunks, which take less memory than a step does.
std::size_t rows_per_chunk(std::size_t row_bytes) {
  return ceil_div(std::size_t{4} << 20, row_bytes + sizeof(Record));
}

}  // namespace

DeviceTables::DeviceTables(std::shared_ptr<Device> device,
                           std::span<const std::unique_ptr<AnyTable>> tables)
    : device_(std::move(device)),
      quantiles_(device_->upload(normal_quantiles())),
      counters_(device_->scratch<TableCounters>(tables.size())),
      eviction_lists_(*device_, tables.size()) {
  std::size_t lane_shifts = 0;
  for (const std::unique_ptr<AnyTable>& table : tables) {
    const TableConfig& config = table->config();
    views_.push_back(
        {.rows = {},
         .candidates = {},
         .counters = as<TableCounters>(counters_) + views_.size(),
         .format = table->format(),
         .key = table->key(),
         .draw = Draw(config.initializer, as<float>(quantiles_)),
         .initial_accumulator = static_cast<float>(config.optimizer.initial_accumulator),
         .accumulators =
             static_cast<U32>(count_accumulators(config.optimizer.kind, table->format().dim)),
         .admit_after = static_cast<U32>(config.admit_after),
         .keeps_ages = table->keeps_ages(),
         .keeps_counts = table->keeps_counts(),
         .replicated = config.replicated,
         .is_lazy = table->is_lazy()});
    lane_shifts += lane_shift_for(table->format().dim);
  }
  if (!tables.empty()) width_ <<= ceil_div(lane_shifts, tables.size());
  clear();
}

void DeviceTables::clear() {
  stores_.clear();
  eviction_lists_.reset();
  for (const TableView& table : views_) {
    stores_.emplace_back(*device_, table.format.bytes(), &table.counters->rows);
    stores_.emplace_back(*device_, 0, &table.counters->candidates);
  }
  device_->fill(counters_.get(), 0, views_.size() * sizeof(TableCounters));
  bounds_.assign(views_.size(), {});
  is_stale_ = false;
  latest_.reset();
  sent_views_.reset();
  device_->trim(true);
}

TableView DeviceTables::view(std::size_t table) const {
  TableView view = views_[table];
  view.rows = store(table, kRows).view();
  view.candidates = store(table, kCandidates).view();
  return view;
}

const TableView* DeviceTables::views() {
  if (!sent_views_) {
    for (std::size_t table = 0; table < views_.size(); ++table) views_[table] = view(table);
    sent_views_ = device_->upload<TableView>(views_);
  }
  return as<TableView>(sent_views_);
}

void DeviceTables::counters_changed() {
  is_stale_ = true;
  latest_ = device_->download(counters_.get(), views_.size() * sizeof(TableCounters));
}

void DeviceTables::erase_rows(std::size_t table, std::span<const std::int64_t> ids) {
  if (latest_ && latest_->has_arrived()) refresh();
  store(table, kRows).erase(ids);
  bound(table, kRows).size -= static_cast<U32>(ids.size());
  latest_.reset();
  if (is_stale_) counters_changed();
}

void DeviceTables::refresh() {
  if (!is_stale_) return;
  if (!latest_) counters_changed();
  std::copy_n(latest_->get<TableCounters>(), bounds_.size(), bounds_.begin());
  is_stale_ = false;
  latest_.reset();
}

const TableCounters& DeviceTables::counters(std::size_t table) {
  refresh();
  return bounds_[table];
}

void DeviceTables::reserve(std::size_t table, Which which, std::size_t extra, bool exact) {
  Store& grown = stores_[2 * table + which];
  if (latest_ && latest_->has_arrived()) refresh();
  if (!grown.has_room(bound(table, which), extra)) refresh();
  if (!grown.has_room(bound(table, which), extra)) {
    sent_views_.reset();
    grown.grow(bound(table, which), extra, exact);
  }
}

void DeviceTables::expect(std::size_t table, Which which, std::size_t extra) {
  bound(table, which).size += static_cast<U32>(extra);
  bound(table, which).used_slots += static_cast<U32>(extra);
  is_stale_ = true;
  latest_.reset();
}

void DeviceTables::read(std::size_t table, std::span<const std::int64_t> ids, std::size_t row_bytes,
                        const std::function<void(std::size_t, const std::byte*)>& use) {
  const Store& rows = store(table, kRows);
  for (std::size_t first = 0; first < ids.size(); first += rows_per_chunk(row_bytes)) {
    const std::size_t count = std::min(rows_per_chunk(row_bytes), ids.size() - first);
    const Block numbers = rows.find(ids.subspan(first, count));
    const Block out = device_->scratch(count * row_bytes);
    device_->run(
        CopyRows{rows.view(), as<U32>(numbers), static_cast<U32>(row_bytes / 4), as<U32>(out)},
        count, row_bytes / 4);
    const Download copied = device_->download(out.get(), count * row_bytes);
    for (std::size_t i = 0; i < count; ++i) use(first + i, copied.get<std::byte>() + i * row_bytes);
  }
}

void DeviceTables::put(std::size_t table, Which which, std::span<const Record> records,
                       std::size_t row_bytes,
                       const std::function<void(std::size_t, std::byte*)>& make) {
  if (records.empty()) return;
  // Some of the records may be there already, so only the counters can tell the size.
  expect(table, which, records.size());
  const Store& into = store(table, which);
  for (std::size_t first = 0; first < records.size(); first += rows_per_chunk(row_bytes)) {
    const auto chunk =
        records.subspan(first, std::min(rows_per_chunk(row_bytes), records.size() - first));
    const Block numbers = into.find(ids_of(chunk));
    const Block sent = device_->upload(chunk);
    const Block rows = device_->scratch(chunk.size() * row_bytes);
    const Block staged = device_->pinned(chunk.size() * row_bytes);
    for (std::size_t i = 0; row_bytes > 0 && i < chunk.size(); ++i)
      make(first + i, staged.get() + i * row_bytes);
    device_->send(rows.get(), staged, chunk.size() * row_bytes);
    device_->run(PutRecords{view(table), into.view(), as<Record>(sent), as<U32>(numbers),
                            static_cast<U32>(row_bytes / 4), as<U32>(rows)},
                 chunk.size());
  }
  counters_changed();
}

std::vector<std::int64_t> ids_of(std::span<const Record> records) {
  std::vector<std::int64_t> ids(records.size());
  std::ranges::transform(records, ids.begin(), &Record::id);
  return ids;
}

}  // namespace headrace::device
