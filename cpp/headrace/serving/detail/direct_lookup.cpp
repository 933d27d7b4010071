#include "headrace/serving/detail/direct_lookup.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "headrace/base/buffer.h"
#include "headrace/base/detail/isa.h"
#include "headrace/kernels/detail/blocks.h"
#include "headrace/kernels/detail/dedupe.h"
#include "headrace/kernels/detail/pooling.h"

namespace headrace {
namespace {

using Ids = std::span<const std::int64_t>;

// The rows of this many ids are read at once, which bounds the memory that long lists take.
constexpr std::size_t kRunIds = 256;

// Writes the row number and the vector of each of at most kRunIds ids.
void read_run(const Table& table, Ids ids, RowNumber* rows, float* vectors) {
  std::array<std::int64_t, kRunIds> mapped;
  if (table.config().fixed_rows) {
    map_ids(table.config(), ids, mapped.data());
    ids = {mapped.data(), ids.size()};
  }
  table.find(ids, {rows, ids.size()});
  table.gather({rows, ids.size()}, /*averaged=*/true, vectors);
}

// Writes the vectors of `ids`, and counts them.
void read_rows(const Table& table, Ids ids, float* out, IdCounts& counts) {
  std::array<RowNumber, kRunIds> rows;
  for (std::size_t first = 0; first < ids.size(); first += kRunIds) {
    const std::size_t count = std::min(kRunIds, ids.size() - first);
    read_run(table, ids.subspan(first, count), rows.data(), out + first * table.format().dim);
    counts.unknown +=
        static_cast<std::size_t>(std::count(rows.begin(), rows.begin() + count, kNoRow));
  }
  counts.ids += ids.size();
}

// Writes the vector of each row's one id.
void look_up_singles(const Table& table, Ids ids, LookupOutput out, IdCounts& counts) {
  std::array<std::int64_t, kRunIds> distinct;
  std::array<std::uint32_t, kRunIds> indices;
  std::array<RowNumber, kRunIds> rows;
  Buffer scratch;
  const std::size_t dim = table.format().dim;
  for (std::size_t first = 0; first < ids.size(); first += kRunIds) {
    const Ids run = ids.subspan(first, std::min(kRunIds, ids.size() - first));
    const std::size_t count = dedupe(run, distinct.data(), indices.data());
    auto* vectors = scratch.reset<float>(count * dim);
    read_run(table, {distinct.data(), count}, rows.data(), vectors);
    for (std::size_t i = 0; i < run.size(); ++i)
      counts.unknown += rows[indices[i]] == kNoRow ? 1 : 0;
    const PoolInput input{{run.size(), indices.data(), nullptr, nullptr, nullptr}, dim, vectors};
    pool({&input, 1}, 0, run.size(), {out.data + first * out.stride, out.stride, run.size() * dim});
  }
  counts.ids += ids.size();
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
  if (feature.pooling && ids.offsets.empty()) {
    if (ids.rows == 1) {
      read_rows(table, ids.values<std::int64_t>(), out.data, counts);
    } else {
      look_up_singles(table, ids.values<std::int64_t>(), out, counts);
    }
    return counts;
  }
  Buffer scratch;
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
    for (std::size_t first = 0; first < list.size(); first += kRunIds) {
      const Ids run = list.subspan(first, std::min(kRunIds, list.size() - first));
      auto* vectors = scratch.reset<float>(run.size() * dim);
      read_rows(table, run, vectors, counts);
      add_vectors(vectors, run.size(), dim, result);
    }
    if (feature.pooling == Pooling::kSum || list.empty()) continue;
    const auto size = static_cast<float>(list.size());
    const float divisor = feature.pooling == Pooling::kMean ? size : std::sqrt(size);
    for (std::size_t i = 0; i < dim; ++i) result[i] /= divisor;
  }
  return counts;
}

}  // namespace headrace
