#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "headrace/base/buffer.h"
#include "headrace/kernels/detail/dense/matrix.h"

namespace headrace::dense {

/// With a thousand inputs, a tile's rows and a first layer's weights fit into the second cache.
inline constexpr std::size_t kTileRows = 48;

/// The rows of a batch that go through a network together.
struct Tile {
  std::size_t index;
  std::size_t first_row;
  std::size_t rows;
};

/// Independent pieces of work, for any threads.
using Jobs = std::vector<std::function<void()>>;

/// An input within one tile. Backward adds to `gradient` if an earlier branch has written it.
struct TileInput {
  std::size_t columns;
  Rows<const float> values;
  Rows<float> gradient{};
  bool accumulates = false;
};

/// Uninitialised floats from a pool.
class Floats {
 public:
  Floats() = default;
  Floats(const std::shared_ptr<BufferPool>& pool, std::size_t count)
      : buffer_(pool), data_(buffer_.reset<float>(count)) {}

  float* data() const { return data_; }

 private:
  Buffer buffer_;
  float* data_ = nullptr;
};

/// Uninitialised rows, each padded to whole panels.
struct OwnedRows {
  OwnedRows() = default;
  OwnedRows(const std::shared_ptr<BufferPool>& pool, std::size_t count, std::size_t columns)
      : memory(pool, count * padded(columns)), rows{memory.data(), padded(columns)} {}

  Floats memory;
  Rows<float> rows;
};

/// The gradient of a short parameter. Each tile sums its own rows, and finish() adds the tiles up
/// in order.
class TileSums {
 public:
  TileSums() = default;
  TileSums(const std::shared_ptr<BufferPool>& pool, std::size_t rows, std::size_t count)
      : tiles_(ceil_div(rows, kTileRows)), count_(count), sums_(pool, tiles_ * padded(count)) {}

  /// The tile's sums, set to zero.
  float* start(const Tile& tile) const {
    float* sums = sums_.data() + tile.index * padded(count_);
    std::fill_n(sums, count_, 0.0F);
    return sums;
  }

  void finish(float* __restrict total) const {
    if (total == nullptr) return;
    std::fill_n(total, count_, 0.0F);
    for (std::size_t tile = 0; tile < tiles_; ++tile) {
      const float* sums = sums_.data() + tile * padded(count_);
      for (std::size_t i = 0; i < count_; ++i) total[i] += sums[i];
    }
  }

 private:
  std::size_t tiles_ = 0;
  std::size_t count_ = 0;
  Floats sums_;
};

}  // namespace headrace::dense
