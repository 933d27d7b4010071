#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "headrace/checkpoint/detail/snapshot.h"
#include "headrace/embedding/detail/shard.h"

namespace headrace {

class PartReader;

/// Fills a new table with one worker's shard of a chain of snapshots: first load_part() for each
/// part of the last complete one, and then finish(). Each part has its own range of row numbers,
/// so calls of load_part() may overlap each other.
class TableLoader {
 public:
  /// `index` is the table's place in each snapshot. Borrows `chain`.
  TableLoader(std::unique_ptr<Table> table, Shard shard, std::span<const Snapshot> chain,
              std::size_t index, PartReadOptions options);

  std::size_t num_parts() const { return parts_.size(); }
  void load_part(std::size_t number);
  /// Applies the deltas, and hands over the table.
  std::unique_ptr<Table> finish();

 private:
  using Entries = std::vector<std::pair<std::int64_t, std::uint32_t>>;
  struct Part {
    const SavedPart* saved;
    std::size_t first_row;
    /// How many of its rows and candidates are in this worker's shard.
    std::size_t rows;
    std::size_t candidates;
    /// The entries that IdIndex::insert_new() left.
    Entries left_rows{};
    Entries left_candidates{};
  };

  Part measure(const SavedPart& part, std::size_t first_row) const;
  bool takes_candidates(const Snapshot& snapshot) const;
  bool takes_state(const PartReader& file) const;
  void apply_delta(const Snapshot& snapshot, const SavedPart& part);
  /// Reads all tensors after the candidates. `rows` is where the file's rows go from `first` on.
  void read_rows(PartReader& file, const SavedTable& saved, const SavedPart& part,
                 std::size_t first, std::span<const RowNumber> rows);

  std::unique_ptr<Table> table_;
  Shard shard_;
  // From the last complete snapshot on.
  std::span<const Snapshot> chain_;
  std::size_t index_;
  PartReadOptions options_;
  std::vector<Part> parts_;
  IdIndex* row_index_ = nullptr;
};

}  // namespace headrace
