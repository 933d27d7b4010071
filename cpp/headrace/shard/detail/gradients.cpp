#include "headrace/shard/detail/gradients.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/kernels/detail/blocks.h"
#include "headrace/kernels/detail/dedupe.h"
#include "headrace/kernels/detail/pooling.h"

namespace headrace {
namespace {

constexpr std::size_t kMinTaskEntries = 1024;
constexpr std::size_t kMinPartEntries = 8192;
// A step of this many backward passes starts to fold them, so that its memory stays bounded.
constexpr std::size_t kPassesBeforeCompacting = 4;

std::size_t count_entries(std::span<Gradient* const> gradients) {
  std::size_t entries = 0;
  for (const Gradient* gradient : gradients) entries += gradient->size();
  return entries;
}

// Merges the ids that fall into one part. Parts touch no common entry, so they run side by side.
void merge_part(std::span<Gradient* const> gradients, std::size_t part, std::size_t parts,
                const std::shared_ptr<BufferPool>& pool) {
  struct Entry {
    RowNumber* row;
    float* values;
  };
  const std::size_t dim = gradients.front()->dim;
  const std::size_t capacity = count_entries(gradients);
  Buffer memory(pool);
  auto* entries = reinterpret_cast<Entry*>(memory.reset(
      capacity * (sizeof(Entry) + 2 * sizeof(std::int64_t) + 2 * sizeof(std::uint32_t))));
  auto* ids = reinterpret_cast<std::int64_t*>(entries + capacity);
  std::int64_t* distinct = ids + capacity;
  auto* indices = reinterpret_cast<std::uint32_t*>(distinct + capacity);
  std::uint32_t* firsts = indices + capacity;

  std::size_t count = 0;
  for (Gradient* gradient : gradients) {
    Entry entry{gradient->rows.as<RowNumber>().data(), gradient->values.as<float>().data()};
    for (const std::int64_t id : gradient->ids.as<std::int64_t>()) {
      entries[count] = entry;
      ids[count] = id;
      count += scale_to(static_cast<std::uint64_t>(id) * kGoldenRatio, parts) == part ? 1 : 0;
      entry = {entry.row + 1, entry.values + dim};
    }
  }
  count_work(capacity + count);
  const std::size_t num_distinct = dedupe({ids, count}, distinct, indices);
  std::fill_n(firsts, num_distinct, UINT32_MAX);
  with_best_isa([=] {
    for (std::uint32_t i = 0; i < count; ++i) {
      const Entry entry = entries[i];
      if (*entry.row == kNoRow) continue;
      std::uint32_t& first = firsts[indices[i]];
      first = std::min(first, i);
      if (first == i) continue;
      float* sums = entries[first].values;
      for_blocks(dim, [=](std::size_t start, auto size) {
        Block<size> sum(sums + start);
        sum.add(Block<size>(entry.values + start));
        sum.store(sums + start);
        Block<size>().store(entry.values + start);
      });
      *entry.row = kNoRow;
    }
  });
}

void clip_values(const Clipping& clipping, Gradient& gradient) {
  const std::span<float> values = gradient.values.as<float>();
  const auto scale = static_cast<float>(clipping.scale);
  const auto limit = static_cast<float>(clipping.clipvalue.value_or(INFINITY));
  with_best_isa([=] {
    for (float& value : values) value = std::min(std::max(value * scale, -limit), limit);
  });
  for (std::size_t start = 0; clipping.row_clipnorm && start < values.size();
       start += gradient.dim) {
    const std::span<float> row = values.subspan(start, gradient.dim);
    const double norm = std::sqrt(squared_norm(row));
    if (norm <= *clipping.row_clipnorm) continue;
    const auto factor = static_cast<float>(*clipping.row_clipnorm / norm);
    for (float& value : row) value *= factor;
  }
  gradient.squared_norm = squared_norm(values);
}

}  // namespace

void Gradient::drop(std::size_t index) {
  rows.as<RowNumber>()[index] = kNoRow;
  std::ranges::fill(values.as<float>().subspan(index * dim, dim), 0.0F);
}

void Gradient::drop_missing_and_measure() {
  count_work(size());
  // Which entries have a row cannot be predicted, so they are listed without a branch.
  const std::span<const RowNumber> numbers = rows.as<RowNumber>();
  std::array<std::size_t, 256> missing;
  for (std::size_t next = 0; next < numbers.size();) {
    std::size_t count = 0;
    for (; next < numbers.size() && count < missing.size(); ++next) {
      missing[count] = next;
      count += numbers[next] == kNoRow ? 1 : 0;
    }
    for (const std::size_t i : std::span(missing).first(count)) {
      float* entry = &values.as<float>()[i * dim];
      for_blocks(dim, [=](std::size_t start, auto size) { Block<size>().store(entry + start); });
    }
  }
  squared_norm = headrace::squared_norm(values.as<float>());
}

PendingGradients::PendingGradients(std::vector<bool> counted, int threads,
                                   std::shared_ptr<BufferPool> pool)
    : counted_(std::move(counted)), threads_(threads), pool_(std::move(pool)) {}

void PendingGradients::add(std::vector<Gradient> gradients) {
  gradients_.reserve(gradients_.size() + gradients.size());
  for (Gradient& gradient : gradients) {
    if (gradient.size() == 0) continue;
    entries_ += gradient.size();
    gradients_.push_back(std::move(gradient));
    merged_ = false;
  }
  if (++passes_ >= kPassesBeforeCompacting && entries_ > 2 * compacted_entries_) compact();
}

void PendingGradients::clear() {
  gradients_.clear();
  merged_ = true;
  passes_ = entries_ = compacted_entries_ = 0;
}

std::vector<std::vector<Gradient*>> PendingGradients::by_table() {
  std::vector<std::vector<Gradient*>> tables(counted_.size());
  for (Gradient& gradient : gradients_) tables[gradient.table].push_back(&gradient);
  return tables;
}

void PendingGradients::merge() {
  if (merged_) return;
  struct Task {
    std::size_t table;
    std::size_t part;
    std::size_t parts;
  };
  const std::vector<std::vector<Gradient*>> tables = by_table();
  std::vector<Task> tasks;
  for (std::size_t table = 0; table < tables.size(); ++table) {
    if (tables[table].size() < 2) continue;
    // Each part scans all of the table's entries, so a table gets only a fraction of the threads.
    const std::size_t entries = count_entries(tables[table]);
    const std::size_t parts =
        std::min(ceil_div(entries, kMinPartEntries),
                 ceil_div(entries * static_cast<std::size_t>(threads_), entries_));
    for (std::size_t part = 0; part < parts; ++part) tasks.push_back({table, part, parts});
  }
  parallel_for(entries_ < kMinTaskEntries ? 1 : threads_, tasks.size(), [&](std::size_t i) {
    merge_part(tables[tasks[i].table], tasks[i].part, tasks[i].parts, pool_);
  });
  if (!tasks.empty()) {
    for_each([&](Gradient& gradient) {
      if (tables[gradient.table].size() < 2) return;
      count_work(gradient.size());
      gradient.squared_norm = headrace::squared_norm(gradient.values.as<float>());
    });
  }
  merged_ = true;
}

void PendingGradients::compact() {
  merge();
  const std::vector<std::vector<Gradient*>> tables = by_table();
  std::vector<Gradient> compacted(tables.size());
  parallel_for(threads_, tables.size(), [&](std::size_t table) {
    if (tables[table].empty()) return;
    Gradient& all = compacted[table] = Gradient(table, tables[table].front()->dim, pool_);
    for (const Gradient* gradient : tables[table]) {
      all.squared_norm += gradient->squared_norm;
      const auto rows = gradient->rows.as<RowNumber>();
      for (std::size_t i = 0; i < rows.size(); ++i) {
        if (rows[i] == kNoRow) continue;
        *all.ids.extend<std::int64_t>(1) = gradient->ids.as<std::int64_t>()[i];
        *all.rows.extend<RowNumber>(1) = rows[i];
        std::ranges::copy(gradient->values.as<float>().subspan(i * all.dim, all.dim),
                          all.values.extend<float>(all.dim));
      }
    }
  });
  clear();
  add(std::move(compacted));
  merged_ = true;
  compacted_entries_ = entries_;
}

double PendingGradients::squared_norm() const {
  double total = 0;
  for (const Gradient& gradient : gradients_)
    total += counted_[gradient.table] ? gradient.squared_norm : 0;
  return total;
}

std::vector<double> PendingGradients::squares_by_table() const {
  std::vector<double> squares(counted_.size());
  for (const Gradient& gradient : gradients_)
    squares[gradient.table] += counted_[gradient.table] ? gradient.squared_norm : 0;
  return squares;
}

void PendingGradients::scale(std::span<const double> factors) {
  for_each([&](Gradient& gradient) {
    if (factors[gradient.table] != 1) clip_values({.scale = factors[gradient.table]}, gradient);
  });
}

double PendingGradients::clip(const Clipping& clipping) {
  merge();
  // Every copy of a replicated table must decide alike.
  double unclipped = 0;
  for (const Gradient& gradient : gradients_) unclipped += gradient.squared_norm;
  const bool changes = clipping.scale != 1 || clipping.clipvalue || clipping.row_clipnorm;
  if (!std::isfinite(unclipped)) return unclipped;
  if (!changes) return squared_norm();
  for_each([&](Gradient& gradient) { clip_values(clipping, gradient); });
  return squared_norm();
}

void PendingGradients::for_each(const std::function<void(Gradient&)>& work) {
  const std::size_t task_entries = std::max(kMinTaskEntries, entries_ / 64);
  std::vector<std::size_t> starts;
  std::size_t size = task_entries;
  for (std::size_t i = 0; i < gradients_.size(); size += gradients_[i++].size()) {
    if (size < task_entries) continue;
    starts.push_back(i);
    size = 0;
  }
  starts.push_back(gradients_.size());
  parallel_for(threads_, starts.size() - 1, [&](std::size_t task) {
    for (std::size_t i = starts[task]; i < starts[task + 1]; ++i) work(gradients_[i]);
  });
}

}  // namespace headrace
