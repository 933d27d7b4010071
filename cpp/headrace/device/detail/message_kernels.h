#pragma once

#include "headrace/device/detail/step_kernels.h"

// Gradients into and out of the messages that workers send each other.

namespace headrace::device {

/// One table's part of one worker's message.
struct Region {
  std::int64_t* ids;
  std::byte* values;
  /// When unpacking: its first entry, and room for its values as floats.
  U32 table;
  U32 first;
  float* floats;
};

/// Items: groups, and one more. Each gets its first entry.
struct FindGroups {
  Entries entries;
  U32* starts;

  HEADRACE_SHARED void operator()(U32 group) const {
    starts[group] =
        partition_point(entries.count, [&](U32 i) { return entries.keys[i].group < group; });
  }
};

/// Items: distinct entries, grouped by owner. `regions` has the tables of one worker after another.
struct PackEntries {
  const TableView* tables;
  U32 num_tables;
  U32 workers;
  Entries entries;
  const U32* starts;
  const Region* regions;
  Precision wire;
  float scale;

  HEADRACE_SHARED std::size_t width(U32 i) const { return entries.width(i, tables, num_tables); }
  HEADRACE_SHARED void operator()(U32 i, Lane lane) const {
    const Key key = entries.keys[i];
    const U32 table = key.group % num_tables;
    const U32 owner = key.group / num_tables;
    const std::size_t dim = tables[table].format.dim;
    const std::size_t index = i - starts[key.group];
    for (U32 worker = owner == workers ? 0 : owner;
         worker < (owner == workers ? workers : owner + 1); ++worker) {
      const Region& region = regions[worker * num_tables + table];
      if (lane.first == 0) region.ids[index] = key.id;
      for (std::size_t k = lane.first; k < dim; k += lane.step) {
        const float value = entries.values[i][k] * scale;
        // Unlike a weight, a gradient beyond float16 must become infinite.
        if (wire == Precision::kFloat16) {
          reinterpret_cast<std::uint16_t*>(region.values)[index * dim + k] = to_float16(value);
        } else {
          store_weight(value, region.values, wire, index * dim + k);
        }
      }
    }
  }
};

/// Items: the entries of all regions.
struct UnpackEntries {
  const TableView* tables;
  const Region* regions;
  U32 num_regions;
  Precision wire;
  Entries entries;

  HEADRACE_SHARED const Region& region_of(U32 i) const {
    return regions[partition_point(num_regions, [&](U32 k) { return regions[k].first <= i; }) - 1];
  }
  HEADRACE_SHARED std::size_t width(U32 i) const { return tables[region_of(i).table].format.dim; }
  HEADRACE_SHARED void operator()(U32 i, Lane lane) const {
    const Region& region = region_of(i);
    const std::size_t dim = tables[region.table].format.dim;
    const std::size_t index = i - region.first;
    for (std::size_t k = lane.first; k < dim; k += lane.step)
      region.floats[index * dim + k] = load_weight(region.values, wire, index * dim + k);
    if (lane.first != 0) return;
    entries.keys[i] = {region.ids[index], region.table, i};
    entries.values[i] = region.floats + index * dim;
  }
};

}  // namespace headrace::device
