#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "headrace/base/buffer.h"
#include "headrace/embedding/detail/id_index.h"
#include "headrace/shard/embeddings.h"

namespace headrace {

/// Summed gradients of distinct ids of one table.
struct Gradient {
  Gradient() = default;
  Gradient(std::size_t table_index, std::size_t width, const std::shared_ptr<BufferPool>& pool)
      : table(table_index), dim(width), ids(pool), rows(pool), values(pool) {}

  std::size_t size() const { return ids.as<std::int64_t>().size(); }
  /// Makes entry `index` count for nothing.
  void drop(std::size_t index);
  /// Drops those of the entries [first, end) that have no row.
  void drop_missing(std::size_t first, std::size_t end);
  /// Drops the entries that have no row, and sets the norm.
  void drop_missing_and_measure();

  std::size_t table = 0;
  std::size_t dim = 0;
  Buffer ids;
  /// kNoRow for a dropped entry, whose values are zeros.
  Buffer rows;
  Buffer values;
  /// The squared norm of `values`.
  double squared_norm = 0;
};

/// Sets each gradient's norm. It does not depend on `threads`.
void measure_gradients(std::span<Gradient* const> gradients, int threads);

/// The gradients that wait for the next step, at the owner of their rows. Needs exclusive access.
class PendingGradients {
 public:
  /// `counted` says for each table whether it adds to squared_norm().
  PendingGradients(std::vector<bool> counted, int threads, std::shared_ptr<BufferPool> pool);

  /// Takes the result of one backward pass. Empty gradients are left out.
  void add(std::vector<Gradient> gradients);
  void clear();
  bool empty() const { return gradients_.empty(); }
  bool counts(std::size_t table) const { return counted_[table]; }

  /// Leaves each id with one live entry: the sum of its entries, in the order added.
  void merge();
  /// The squared norm of the entries as they are, merged or not.
  double squared_norm() const;
  std::vector<double> squares_by_table() const;
  /// Multiplies each table's gradients by its factor.
  void scale(std::span<const double> factors);
  /// Merges, clips and returns the squared norm. If that is not finite, nothing is clipped.
  double clip(const Clipping& clipping);
  std::vector<std::vector<Gradient*>> by_table();
  /// Calls `work` on every gradient, in parallel.
  void for_each(const std::function<void(Gradient&)>& work);
  /// Covers the entries of all gradients with calls of `work(gradient, first, end)`, in parallel.
  void for_ranges(const std::function<void(Gradient&, std::size_t, std::size_t)>& work);

 private:
  void clip_tables(const std::function<std::optional<Clipping>(std::size_t)>& clipping_of);
  void compact();

  std::vector<bool> counted_;
  int threads_;
  std::shared_ptr<BufferPool> pool_;
  std::vector<Gradient> gradients_;
  bool merged_ = true;
  std::size_t passes_ = 0;
  std::size_t entries_ = 0;
  std::size_t compacted_entries_ = 0;
};

}  // namespace headrace
