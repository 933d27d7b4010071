#include "headrace/device/detail/device_gradients.h"

#include <algorithm>
#include <utility>

#include "headrace/base/error.h"

namespace headrace::device {

OwnedEntries::OwnedEntries(Device& device, std::size_t size)
    : keys(device.scratch<Key>(size)),
      values(device.scratch<float*>(size)),
      count(static_cast<U32>(size)) {
  if (size > INT32_MAX)
    throw CapacityError("a step on a GPU takes fewer than 2^31 ids. Use smaller or fewer batches.");
}

void DeviceGradients::add(OwnedEntries entries) {
  if (entries.count == 0) return;
  parts_.push_back(std::move(entries));
  numbers_.reset();
}

void DeviceGradients::clear() {
  parts_.clear();
  numbers_.reset();
  squares_.reset();
  device_tables_->device().shed();
}

bool DeviceGradients::are_finite() const {
  if (empty()) return true;
  Device& device = device_tables_->device();
  const Block not_finite = device.zeros<U32>(1);
  for (const OwnedEntries& part : parts_) {
    device.run(CheckEntries{device_tables_->views(), device_tables_->num_tables(), part.view(),
                            as<U32>(not_finite)},
               part.count, device_tables_->width());
  }
  return *device.download(not_finite.get(), sizeof(U32)).get<U32>() == 0;
}

void DeviceGradients::merge(std::size_t workers) {
  Device& device = device_tables_->device();
  std::size_t count = 0;
  for (const OwnedEntries& part : parts_) count += part.count;
  OwnedEntries all(device, count);
  Block values = device.scratch<float*>(count);
  all.id_bits = 0;
  U32 first = 0;
  for (const OwnedEntries& part : parts_) {
    device.run(JoinEntries{device_tables_->views(), device_tables_->num_tables(),
                           static_cast<U32>(workers), part.view(), all.view(), first},
               part.count);
    all.floats.insert(all.floats.end(), part.floats.begin(), part.floats.end());
    all.id_bits = std::max(all.id_bits, part.id_bits);
    first += part.count;
  }
  device.sort(as<Key>(all.keys), count, all.id_bits, (workers + 1) * device_tables_->num_tables());
  device.run(AddEntries{device_tables_->views(), device_tables_->num_tables(), all.view(),
                        as<float*>(values)},
             count, device_tables_->width());
  all.values = std::move(values);
  all.merged = true;
  parts_.assign(1, all);
}

void DeviceGradients::merge_and_clip(const Clip& clip) {
  if (empty()) return;
  if (parts_.size() > 1 || !parts_[0].merged) merge(1);
  Device& device = device_tables_->device();
  const Entries entries = parts_[0].view();
  squares_ = device.scratch<double>(entries.count);
  numbers_ = device.scratch<U32>(entries.count);
  totals_.clear();
  device.run(MeasureEntries{device_tables_->views(), entries, clip, as<U32>(numbers_),
                            as<double>(squares_)},
             entries.count);
}

std::vector<double> DeviceGradients::squares_by_table() {
  const std::size_t tables = device_tables_->num_tables();
  if (empty()) return std::vector<double>(tables);
  if (!numbers_) merge_and_clip();
  if (totals_.empty()) {
    Device& device = device_tables_->device();
    const Block totals = device.zeros<double>(tables);
    for (const Level level : kLevels)
      device.run(SumSquares{parts_[0].view(), level, as<double>(squares_), as<double>(totals)},
                 parts_[0].count);
    const Download download = device.download(totals.get(), tables * sizeof(double));
    totals_.assign(download.get<double>(), download.get<double>() + tables);
  }
  return totals_;
}

void DeviceGradients::apply(std::span<const std::unique_ptr<AnyTable>> tables, UpdateStep step) {
  if (empty()) return;
  if (!numbers_) merge_and_clip();
  std::vector<TableStep> steps;
  bool accumulates = false;
  for (const std::unique_ptr<AnyTable>& table : tables) {
    step.run_steps = table->run_steps();
    steps.push_back({rule_of(table->config().optimizer, step), table->rounding_key(step.number)});
    accumulates |= steps.back().rule.kind == OptimizerKind::kRowWiseAdagrad || table->is_lazy();
  }
  Device& device = device_tables_->device();
  const Block sent = device.upload<TableStep>(steps);
  const MeasuredEntries all{device_tables_->views(), device_tables_->num_tables(),
                            as<TableStep>(sent), parts_[0].view(), as<U32>(numbers_)};
  if (accumulates) device.run(AccumulateRows{all}, all.entries.count);
  device.run(UpdateRows{all}, all.entries.count, device_tables_->width());
  clear();
}

OwnedEntries DeviceGradients::take_by_owner(std::size_t workers) {
  // The first merge sums, and the second moves what it has emptied to the end.
  merge(workers);
  merge(workers);
  OwnedEntries all = std::move(parts_[0]);
  clear();
  return all;
}

}  // namespace headrace::device
