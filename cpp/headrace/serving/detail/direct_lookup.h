#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/embedding/detail/table.h"
#include "headrace/features/encoder.h"
#include "headrace/shard/feature.h"

// The lookup of a request. It gives the vectors of Embeddings::lookup(), bit for bit, but does not
// plan segments and tiles, which cost a small batch more than they save.

namespace headrace {

struct IdCounts {
  std::size_t ids = 0;
  /// Those that have no row.
  std::size_t unknown = 0;
};

/// Where a feature's result goes: that of each row `stride` floats after the one before.
struct LookupOutput {
  float* data;
  std::size_t stride;
  /// For a sequence, which is padded to its `max_length`: the number of vectors in each row.
  std::int64_t* lengths = nullptr;
};

/// Writes the result of each row of `ids`. The caller holds the lock of the table's Engine.
IdCounts look_up_directly(const Table& table, const FeatureConfig& feature, ColumnView ids,
                          LookupOutput out);

}  // namespace headrace
