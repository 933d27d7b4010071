#include "headrace/serving/detail/direct_lookup.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "headrace/base/buffer.h"
#include "headrace/base/detail/isa.h"
#include "headrace/kernels/detail/blocks.h"

namespace headrace {
namespace {

using Ids = std::span<const std::int64_t>;

// The rows of this many ids are read at once, which bounds the memory that long lists take.
constexpr std::size_t kRunIds = 256;

// Writes the vectors of `ids`, and counts them.
void read_rows(const Table& table, Ids ids, float* out, IdCounts& counts) {
  std::array<std::int64_t, kRunIds> mapped;
  std::array<RowNumber, kRunIds> found;
  for (std::size_t first = 0; first < ids.size(); first += kRunIds) {
    Ids run = ids.subspan(first, std::min(kRunIds, ids.size() - first));
    if (table.config().fixed_rows) {
      map_ids(table.config(), run, mapped.data());
      run = {mapped.data(), run.size()};
    }
    const std::span rows(found.data(), run.size());
    table.find(run, rows);
    table.gather(rows, /*averaged=*/true, out + first * table.format().dim);
    counts.unknown += static_cast<std::size_t>(std::ranges::count(rows, kNoRow));
  }
  counts.ids += ids.size();
}

// Calls `visit(first, count, vectors)` for each run of `ids`.
template <class Visit>
void for_runs(const Table& table, Ids ids, Buffer& scratch, IdCounts& counts, const Visit& visit) {
  for (std::size_t first = 0; first < ids.size(); first += kRunIds) {
    const std::size_t count = std::min(kRunIds, ids.size() - first);
    auto* vectors = scratch.reset<float>(count * table.format().dim);
    read_rows(table, ids.subspan(first, count), vectors, counts);
    visit(first, count, vectors);
  }
}

void copy_vectors(const float* vectors, std::size_t count, std::size_t width, float* out,
                  std::size_t stride) {
  with_best_isa([=] {
    with_dim(width, [=](auto dim) {
      for (std::size_t i = 0; i < count; ++i) {
        for_blocks(dim, [=](std::size_t start, auto size) {
          Block<size>(vectors + i * dim + start).store(out + i * stride + start);
        });
      }
    });
  });
}

void add_vectors(const float* vectors, std::size_t count, std::size_t dim, float* sum) {
  with_best_isa([=] {
    for_blocks(dim, [=](std::size_t start, auto size) {
      Block<size> block(sum + start);
      for (std::size_t i = 0; i < count; ++i) block.add(Block<size>(vectors + i * dim + start));
      block.store(sum + start);
    });
  });
}

Ids last_ids(ColumnView column, std::size_t row, std::optional<std::int64_t> max_length) {
  const Ids ids = column.values<std::int64_t>();
  if (column.offsets.empty()) return ids.subspan(row, 1);
  const std::int64_t end = column.offsets[row + 1];
  const std::int64_t count = std::min(end - column.offsets[row], max_length.value_or(INT64_MAX));
  return {ids.begin() + (end - count), ids.begin() + end};
}

}  // namespace

IdCounts look_up_directly(const Table& table, const FeatureConfig& feature, ColumnView ids,
                          LookupOutput out) {
  const std::size_t dim = table.format().dim;
  IdCounts counts;
  Buffer scratch;
  if (feature.pooling && ids.offsets.empty()) {
    for_runs(table, ids.values<std::int64_t>(), scratch, counts,
             [&](std::size_t first, std::size_t count, const float* vectors) {
               copy_vectors(vectors, count, dim, out.data + first * out.stride, out.stride);
             });
    return counts;
  }
  for (std::size_t row = 0; row < ids.rows; ++row) {
    const Ids list = last_ids(ids, row, feature.max_length);
    float* result = out.data + row * out.stride;
    if (!feature.pooling) {
      read_rows(table, list, result, counts);
      std::fill(result + list.size() * dim, result + out.stride, 0.0F);
      out.lengths[row] = std::ssize(list);
      continue;
    }
    std::fill_n(result, dim, 0.0F);
    for_runs(table, list, scratch, counts,
             [&](std::size_t, std::size_t count, const float* vectors) {
               add_vectors(vectors, count, dim, result);
             });
    if (feature.pooling == Pooling::kSum || list.empty()) continue;
    const auto size = static_cast<float>(list.size());
    const float divisor = feature.pooling == Pooling::kMean ? size : std::sqrt(size);
    for (std::size_t i = 0; i < dim; ++i) result[i] /= divisor;
  }
  return counts;
}

}  // namespace headrace
