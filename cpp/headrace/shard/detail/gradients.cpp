#include "headrace/shard/detail/gradients.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/kernels/detail/blocks.h"
#include "headrace/kernels/detail/dedupe.h"
#include "headrace/kernels/detail/partition.h"
#include "headrace/kernels/detail/pooling.h"

namespace headrace {
namespace {

constexpr std::size_t kMinTaskEntries = 1024;
// A norm is the sum, in order, of those of blocks of this many entries.
constexpr std::size_t kNormEntries = 1024;
// A step of this many backward passes starts to fold them, so that its memory stays bounded.
constexpr std::size_t kPassesBeforeCompacting = 4;

std::vector<std::size_t> sizes_of(std::span<Gradient* const> gradients) {
  std::vector<std::size_t> sizes(gradients.size());
  std::ranges::transform(gradients, sizes.begin(), &Gradient::size);
  return sizes;
}

double measure_block(const Gradient& gradient, std::size_t block) {
  const std::size_t first = block * kNormEntries;
  const std::size_t entries = std::min(kNormEntries, gradient.size() - first);
  count_work(entries);
  return squared_norm(
      gradient.values.as<float>().subspan(first * gradient.dim, entries * gradient.dim));
}

// One table's gradients, with their live entries dealt out by id.
struct Merge {
  std::span<Gradient* const> gradients;
  Partition partition;
};

void sort_block(Merge& merge, std::size_t block) {
  merge.partition.sort_block(
      block,
      [&](std::size_t list, std::size_t i) {
        return merge.gradients[list]->rows.as<RowNumber>()[i] != kNoRow;
      },
      [&](std::size_t list, std::size_t i) {
        return IdIndex::part_of(merge.gradients[list]->ids.as<std::int64_t>()[i],
                                merge.partition.num_parts());
      });
}

// Parts touch no common entry, so they run side by side.
void merge_part(const Merge& merge, std::size_t part, const std::shared_ptr<BufferPool>& pool) {
  struct Entry {
    RowNumber* row;
    float* values;
  };
  const std::size_t dim = merge.gradients.front()->dim;
  const std::size_t count = merge.partition.size_of(part);
  count_work(count);
  Buffer memory(pool);
  auto* entries = reinterpret_cast<Entry*>(
      memory.reset(count * (sizeof(Entry) + 2 * sizeof(std::int64_t) + 2 * sizeof(std::uint32_t))));
  auto* ids = reinterpret_cast<std::int64_t*>(entries + count);
  std::int64_t* distinct = ids + count;
  auto* indices = reinterpret_cast<std::uint32_t*>(distinct + count);
  std::uint32_t* firsts = indices + count;

  std::size_t next = 0;
  merge.partition.for_each(part, [&](std::size_t list, std::size_t i) {
    Gradient& gradient = *merge.gradients[list];
    entries[next] = {&gradient.rows.as<RowNumber>()[i], &gradient.values.as<float>()[i * dim]};
    ids[next++] = gradient.ids.as<std::int64_t>()[i];
  });
  const std::size_t num_distinct = dedupe({ids, count}, distinct, indices);
  std::fill_n(firsts, num_distinct, UINT32_MAX);
  with_best_isa([=] {
    for (std::uint32_t i = 0; i < count; ++i) {
      const Entry entry = entries[i];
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

void clip_values(const Clipping& clipping, std::size_t dim, std::span<float> values) {
  const auto scale = static_cast<float>(clipping.scale);
  const auto limit = static_cast<float>(clipping.clipvalue.value_or(INFINITY));
  with_best_isa([=] {
    for (float& value : values) value = std::min(std::max(value * scale, -limit), limit);
  });
  for (std::size_t start = 0; clipping.row_clipnorm && start < values.size(); start += dim) {
    const std::span<float> row = values.subspan(start, dim);
    const double norm = std::sqrt(squared_norm(row));
    if (norm <= *clipping.row_clipnorm) continue;
    const auto factor = static_cast<float>(*clipping.row_clipnorm / norm);
    for (float& value : row) value *= factor;
  }
}

}  // namespace

void Gradient::drop(std::size_t index) {
  rows.as<RowNumber>()[index] = kNoRow;
  std::ranges::fill(values.as<float>().subspan(index * dim, dim), 0.0F);
}

void Gradient::drop_missing(std::size_t first, std::size_t end) {
  // Which entries have a row cannot be predicted, so they are listed without a branch.
  const std::span<const RowNumber> numbers = rows.as<RowNumber>().first(end);
  std::array<std::size_t, 256> missing;
  for (std::size_t next = first; next < numbers.size();) {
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
}

void Gradient::drop_missing_and_measure() {
  drop_missing(0, size());
  squared_norm = 0;
  for (std::size_t block = 0; block * kNormEntries < size(); ++block)
    squared_norm += measure_block(*this, block);
}

void measure_gradients(std::span<Gradient* const> gradients, int threads) {
  const std::vector<std::size_t> sizes = sizes_of(gradients);
  std::vector<std::vector<double>> blocks;
  blocks.reserve(sizes.size());
  for (const std::size_t size : sizes) blocks.emplace_back(ceil_div(size, kNormEntries));
  // A range takes the blocks that start in it.
  parallel_ranges(threads, sizes, [&](std::size_t i, std::size_t first, std::size_t end) {
    for (std::size_t block = ceil_div(first, kNormEntries); block * kNormEntries < end; ++block)
      blocks[i][block] = measure_block(*gradients[i], block);
  });
  for (std::size_t i = 0; i < gradients.size(); ++i)
    gradients[i]->squared_norm = std::accumulate(blocks[i].begin(), blocks[i].end(), 0.0);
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
  const std::vector<std::vector<Gradient*>> tables = by_table();
  std::vector<Merge> merges;
  std::vector<Gradient*> changed;
  std::vector<std::size_t> blocks;
  std::vector<std::size_t> parts;
  for (const std::vector<Gradient*>& table : tables)
    if (table.size() > 1) changed.insert(changed.end(), table.begin(), table.end());
  const auto count_entries = [](std::span<Gradient* const> gradients) {
    const std::vector<std::size_t> sizes = sizes_of(gradients);
    return std::reduce(sizes.begin(), sizes.end());
  };
  const std::size_t entries = count_entries(changed);
  const int threads = entries < kMinTaskEntries ? 1 : threads_;
  for (const std::vector<Gradient*>& table : tables) {
    if (table.size() < 2) continue;
    parts.push_back(count_parts(count_entries(table), entries, threads));
    merges.push_back({table, Partition(sizes_of(table), parts.back())});
    blocks.push_back(merges.back().partition.num_blocks());
  }
  parallel_for_each(threads, blocks,
                    [&](std::size_t i, std::size_t block) { sort_block(merges[i], block); });
  parallel_for_each(threads, parts,
                    [&](std::size_t i, std::size_t part) { merge_part(merges[i], part, pool_); });
  measure_gradients(changed, threads);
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
  clip_tables([&](std::size_t table) {
    return factors[table] == 1 ? std::nullopt : std::optional(Clipping{.scale = factors[table]});
  });
}

void PendingGradients::clip_tables(
    const std::function<std::optional<Clipping>(std::size_t)>& clipping_of) {
  for_ranges([&](Gradient& gradient, std::size_t first, std::size_t end) {
    const std::size_t dim = gradient.dim;
    if (const std::optional<Clipping> clipping = clipping_of(gradient.table))
      clip_values(*clipping, dim,
                  gradient.values.as<float>().subspan(first * dim, (end - first) * dim));
  });
  std::vector<Gradient*> changed;
  for (Gradient& gradient : gradients_) {
    if (clipping_of(gradient.table)) changed.push_back(&gradient);
  }
  measure_gradients(changed, threads_);
}

double PendingGradients::clip(const Clipping& clipping) {
  merge();
  // Every copy of a replicated table must decide alike.
  double unclipped = 0;
  for (const Gradient& gradient : gradients_) unclipped += gradient.squared_norm;
  const bool changes = clipping.scale != 1 || clipping.clipvalue || clipping.row_clipnorm;
  if (!std::isfinite(unclipped)) return unclipped;
  if (!changes) return squared_norm();
  clip_tables([&](std::size_t) { return clipping; });
  return squared_norm();
}

void PendingGradients::for_each(const std::function<void(Gradient&)>& work) {
  parallel_for(entries_ < kMinTaskEntries ? 1 : threads_, gradients_.size(),
               [&](std::size_t i) { work(gradients_[i]); });
}

void PendingGradients::for_ranges(
    const std::function<void(Gradient&, std::size_t, std::size_t)>& work) {
  std::vector<std::size_t> sizes(gradients_.size());
  std::ranges::transform(gradients_, sizes.begin(), &Gradient::size);
  parallel_ranges(threads_, sizes, [&](std::size_t i, std::size_t first, std::size_t end) {
    work(gradients_[i], first, end);
  });
}

}  // namespace headrace
