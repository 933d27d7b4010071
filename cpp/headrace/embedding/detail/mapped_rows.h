#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "headrace/embedding/detail/id_index.h"

namespace headrace {

/// Rows that stay in their saved files, where they are sorted by hash_id(): those of a full save,
/// and over them those of its deltas. Finding one takes a directory of one byte per row of the full
/// save, and 17 bytes per id of the deltas. It never changes, so any number of threads may use it,
/// and copies share their memory.
class MappedRows {
 public:
  struct Part {
    /// Keeps the arrays mapped.
    std::shared_ptr<const void> owner;
    std::span<const std::int64_t> removed;
    std::span<const std::int64_t> ids;
    const std::byte* weights;
  };

  /// Throws CheckpointError if the ids are out of order, or too many.
  MappedRows(std::vector<Part> parts, std::size_t row_bytes);
  /// These rows after a delta, whose rows may be longer. Averaged over a chain, the work is in
  /// proportion to the delta. Throws like the constructor.
  MappedRows with_delta(std::vector<Part> parts, std::size_t row_bytes) const;

  std::size_t size() const { return size_; }
  /// The memory for finding rows.
  std::size_t bytes() const;

  /// The numbers of rows are distinct, but may exceed size().
  void find(std::span<const std::int64_t> ids, std::span<RowNumber> rows) const;
  /// Whether a delta has widened the table, so that older rows lack the zeros at their end.
  bool has_short_rows() const;
  /// A row as it is stored. It is whole unless has_short_rows().
  const std::byte* operator[](RowNumber row) const { return stored(row).data(); }
  /// Writes the whole row.
  void copy_row(RowNumber row, std::byte* out) const;

  /// Calls `visit(id, row)` on every row.
  void for_each(const std::function<void(std::int64_t, RowNumber)>& visit) const;

 private:
  class Base;
  class Level;

  std::span<const std::byte> stored(RowNumber row) const;

  std::shared_ptr<const Base> base_;
  // Oldest first. Each is several times as large as the next, so there are few.
  std::vector<std::shared_ptr<const Level>> levels_;
  std::size_t row_bytes_;
  std::size_t size_;
};

}  // namespace headrace
