#include "headrace/device/detail/device_table.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/embedding/detail/candidates.h"
#include "headrace/kernels/detail/dedupe.h"

namespace headrace::device {
namespace {

// For each distinct id, the index of its last occurrence.
std::vector<std::size_t> last_occurrences(std::span<const std::int64_t> ids) {
  std::vector<std::int64_t> distinct(ids.size());
  std::vector<std::uint32_t> numbers(ids.size());
  std::vector<std::size_t> indices(dedupe(ids, distinct.data(), numbers.data()));
  for (std::size_t i = 0; i < ids.size(); ++i) indices[numbers[i]] = i;
  return indices;
}

}  // namespace

DeviceTable::DeviceTable(const Table& from, std::uint64_t seed, DeviceTables& device_tables,
                         std::size_t number)
    : AnyTable(from.config(), seed),
      seed_(seed),
      device_tables_(&device_tables),
      number_(number),
      admissions_(from.metadata().admissions),
      evictions_(from.metadata().evictions) {
  const Table::RowMetadata& metadata = from.metadata();
  std::vector<Record> records;
  records.reserve(from.size());
  from.for_each([&](std::int64_t id, RowNumber row) {
    records.push_back({.id = id,
                       .last_step = keeps_ages() ? metadata.last_steps[row] : 0,
                       .count = keeps_counts() ? metadata.counts[row] : 0,
                       .spare = row,
                       .live = true,
                       .changed = from.knows_changes() && from.changed(row)});
  });
  make_room(DeviceTables::kRows, records.size(), true);
  device_tables.put(number, DeviceTables::kRows, records, format().bytes(),
                    [&](std::size_t i, std::byte* row) {
                      std::memcpy(row, from.row(records[i].spare), format().bytes());
                    });
  records.clear();
  metadata.candidates.for_each(
      [&](std::int64_t id, U32 count) { records.push_back({id, 0, count, 0, true, false}); });
  make_room(DeviceTables::kCandidates, records.size(), true);
  device_tables.put(number, DeviceTables::kCandidates, records, 0);
  continue_changes(from);
  set_run_steps(from.run_steps());
}

std::unique_ptr<Table> DeviceTable::copy(bool only_changes) const {
  auto table = std::make_unique<Table>(config(), seed_);
  const std::vector<Record> records =
      rows().select({.only_changed = only_changes && knows_changes()});
  const std::vector<std::int64_t> ids = ids_of(records);
  std::vector<RowNumber> numbers(ids.size());
  table->create(ids, numbers, 0);
  table->track_changes();
  Table::RowMetadata& metadata = table->metadata();
  device_tables_->read(number_, ids, format().bytes(), [&](std::size_t i, const std::byte* row) {
    std::memcpy(table->writable_row(numbers[i]), row, format().bytes());
    if (keeps_ages()) metadata.last_steps[numbers[i]] = records[i].last_step;
    if (keeps_counts()) metadata.counts[numbers[i]] = records[i].count;
    if (records[i].changed) table->note_change(numbers[i]);
  });
  table->continue_changes(*this);
  table->set_run_steps(run_steps());
  metadata.candidates = download_candidates();
  metadata.admissions = stats().admissions;
  metadata.evictions = evictions_;
  return table;
}

void DeviceTable::make_room(DeviceTables::Which which, std::size_t extra, bool exact) {
  try {
    device_tables_->reserve(number_, which, extra, exact);
  } catch (const CapacityError&) {
    out_of_memory();
  }
}

void DeviceTable::out_of_memory() const {
  throw CapacityError("table \"", config().name, "\" ran out of memory on GPU ",
                      device_tables_->device().ordinal(), " at ", size(), " rows (",
                      stats().bytes >> 20,
                      " MiB). Give it a device_memory, set max_rows, ttl_steps or ",
                      "admit_after, or store rows as float16.");
}

std::size_t DeviceTable::max_new(std::size_t ids) const {
  return config().frozen
             ? 0
             : std::min(ids, static_cast<std::size_t>(config().fixed_rows.value_or(INT64_MAX)));
}

void DeviceTable::reserve(std::size_t ids) {
  make_room(DeviceTables::kRows, max_new(ids), false);
  if (config().admit_after > 1) make_room(DeviceTables::kCandidates, max_new(ids), false);
}

void DeviceTable::expect(std::size_t ids) {
  batch_ = ids;
  device_tables_->expect(number_, DeviceTables::kRows, max_new(ids));
  if (config().admit_after > 1)
    device_tables_->expect(number_, DeviceTables::kCandidates, max_new(ids));
}

TableStats DeviceTable::stats() const {
  TableStats stats = common_stats();
  stats.device_bytes = static_cast<std::int64_t>(rows().bytes() + candidates().bytes());
  stats.bytes += stats.device_bytes + static_cast<std::int64_t>(lists().bytes(number_));
  stats.admissions =
      admissions_ + static_cast<std::int64_t>(device_tables_->counters(number_).admissions);
  stats.evictions = evictions_;
  return stats;
}

void DeviceTable::read(std::span<const std::int64_t> ids, float* weights, int /*threads*/) const {
  device_tables_->read(number_, ids, is_lazy() ? format().bytes() : format().state_offset(),
                       [&](std::size_t i, const std::byte* row) {
                         float* out = weights + i * format().dim;
                         format().load_weights(row, out);
                         const auto* state =
                             reinterpret_cast<const float*>(row + format().state_offset());
                         if (is_lazy())
                           catch_up(proximal(), /*averaged=*/true, format().dim, {&state, 1}, out);
                       });
}

void DeviceTable::write(std::span<const std::int64_t> ids, const float* weights,
                        std::int64_t step) {
  const std::vector<std::size_t> indices = last_occurrences(ids);
  std::vector<Record> records;
  records.reserve(indices.size());
  for (const std::size_t index : indices)
    records.push_back({ids[index], static_cast<U32>(step), 0, 0, true, true});
  make_room(DeviceTables::kRows, records.size(), false);
  candidates().erase(ids_of(records));
  lists().change([&] {
    auto& [by_age, by_frequency] = lists().of(number_);
    if (by_age.bound() || by_frequency.bound()) {
      const std::vector<Record> before = rows().records_of(ids_of(records));
      for (std::size_t i = 0; i < records.size(); ++i) {
        if (before[i].live) continue;
        by_age.add(records[i].use());
        by_frequency.add(records[i].use());
      }
    }
    device_tables_->put(number_, DeviceTables::kRows, records, format().state_offset(),
                        [&](std::size_t i, std::byte* row) {
                          format().store_weights(weights + indices[i] * format().dim, row);
                        });
  });
}

void DeviceTable::remove(std::span<const Use> uses, const LowestRows* taken_off) {
  if (uses.empty()) return;
  std::vector<std::int64_t> ids(uses.size());
  std::ranges::transform(uses, ids.begin(), &Use::id);
  if (knows_changes()) {
    std::size_t left = size();
    for (const std::int64_t id : ids) note_removal(id, left--);
  }
  device_tables_->erase_rows(number_, ids);
  auto& [by_age, by_frequency] = lists().of(number_);
  for (LowestRows* list : {&by_age, &by_frequency}) {
    if (list == taken_off) continue;
    for (const Use& use : uses) list->remove(use);
  }
}

std::size_t DeviceTable::erase(std::span<const std::int64_t> ids) {
  if (ids.empty()) return 0;
  std::vector<std::int64_t> distinct;
  for (const std::size_t index : last_occurrences(ids)) distinct.push_back(ids[index]);
  candidates().erase(distinct);
  device_tables_->counters_changed();
  std::vector<Use> present;
  for (const Record& record : rows().records_of(distinct)) {
    if (record.live) present.push_back(record.use());
  }
  lists().change([&] { remove(present, nullptr); });
  return present.size();
}

// The ids are usually the lowest rows, which are known without asking the device.
void DeviceTable::evict_ids(std::span<const std::int64_t> ids) {
  std::unordered_set<std::int64_t> rest(ids.begin(), ids.end());
  lists().change([&] {
    const std::vector<Use> uses =
        lowest_rows().take_while([&](const Use& use) { return rest.erase(use.id) > 0; });
    remove(uses, &lowest_rows());
    evictions_ += std::ssize(uses);
  });
  evictions_ += static_cast<std::int64_t>(erase(std::vector(rest.begin(), rest.end())));
}

void DeviceTable::drop_used_until(std::uint32_t step) {
  lists().change([&] {
    LowestRows& by_age = lists().of(number_).by_age;
    by_age.cover(rows(), 0, step, batch_);
    const std::vector<Use> uses =
        by_age.take_while([step](const Use& use) { return use.last_step <= step; });
    remove(uses, &by_age);
    evictions_ += std::ssize(uses);
  });
}

void DeviceTable::evict_lowest(std::size_t count) {
  lists().change([&] {
    const std::vector<Use> uses = take_lowest(count);
    remove(uses, &lowest_rows());
    evictions_ += std::ssize(uses);
  });
}

LowestRows& DeviceTable::lowest_rows() const {
  auto& [by_age, by_frequency] = lists().of(number_);
  return keeps_counts() ? by_frequency : by_age;
}

std::vector<Use> DeviceTable::take_lowest(std::size_t count) const {
  LowestRows& list = lowest_rows();
  list.cover(rows(), count, std::nullopt, batch_);
  std::size_t offered = 0;
  return list.take_while([&](const Use&) { return ++offered <= count; });
}

std::vector<EvictionQueue::Entry> DeviceTable::eviction_candidates(std::size_t count) {
  if (!keeps_ages()) return {};
  std::vector<EvictionQueue::Entry> entries;
  lists().change([&] {
    LowestRows& list = lowest_rows();
    for (const Use& use : take_lowest(count)) {
      entries.push_back({list.score_of(use), use.id});
      list.add(use);
    }
  });
  return entries;
}

IdIndex DeviceTable::download_candidates() const {
  IdIndex counts;
  const std::vector<Record> records = candidates().select({});
  counts.reserve(records.size());
  for (const Record& record : records) counts.find_or_insert(record.id, record.count);
  return counts;
}

void DeviceTable::clear_candidates() {
  candidates().erase(ids_of(candidates().select({})));
  device_tables_->counters_changed();
}

std::vector<std::int64_t> DeviceTable::candidate_histogram() const {
  return count_histogram(download_candidates());
}

// Pruning goes through the host. It is rare, because it leaves a quarter of the limit free.
bool DeviceTable::prune_with(std::span<const std::int64_t> histogram, std::uint64_t key) {
  IdIndex kept = download_candidates();
  std::vector<std::int64_t> dropped;
  kept.for_each([&](std::int64_t id, U32) { dropped.push_back(id); });
  if (!prune_candidates(kept, histogram, candidate_limit(), key)) return false;
  std::erase_if(dropped, [&](std::int64_t id) { return kept.find(id) != kNoRow; });
  candidates().erase(dropped);
  device_tables_->counters_changed();
  return true;
}

void DeviceTable::clear_changes() {
  device_tables_->device().run(ClearChanges{rows().view()}, rows().capacity());
}

}  // namespace headrace::device
