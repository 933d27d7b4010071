#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "headrace/column/batch.h"
#include "headrace/data/dataset.h"
#include "headrace/data/detail/column_plan.h"
#include "headrace/data/detail/finish.h"
#include "headrace/data/detail/order.h"

namespace headrace {

class Reconciler;

/// Threads for reading from an object store.
inline constexpr int kRemoteThreads = 16;

/// Everything about the data that footers tell: the row groups, and one type for each column.
struct Manifest {
  /// Files that are read as one, and their weight if they are mixed with others.
  struct Part {
    std::vector<std::shared_ptr<const DataFile>> files;
    double weight = 1;
  };

  struct Source {
    std::shared_ptr<const DataFile> file;
    /// For each plan, its index in `file->columns`, or Reconciler::kLacking.
    std::shared_ptr<const std::vector<int>> indices;
  };

  struct RowGroup {
    std::uint32_t source;
    std::uint32_t index;
    std::int64_t rows;
    /// Decoded, over the columns asked for.
    double bytes;
  };

  /// Throws DataError if the files disagree with each other or with the fields.
  /// An epoch has `epoch_rows` rows; by default, as many as the files.
  Manifest(const std::vector<Part>& all_parts, const DatasetOptions& options,
           std::optional<std::int64_t> epoch_rows = {});

  /// Remote files get more threads than there are cores, which mostly wait.
  int threads(const DatasetOptions& options) const;
  std::vector<std::int64_t> group_rows() const;
  /// The decoded size of `rows` rows, and the reverse, if they are from the heaviest row groups.
  double max_bytes_in(std::int64_t rows) const;
  std::int64_t min_rows_in(double bytes) const;

  std::vector<Source> sources;
  /// In file order. None is empty.
  std::vector<RowGroup> groups;
  std::vector<EpochOrder::Share> shares;
  /// The fields, and then the columns that only `finish` needs.
  std::vector<ColumnPlan> plans;
  Finish finish;
  /// The plan whose lengths the shuffle sorts by.
  std::optional<std::size_t> bucket_column;
  std::shared_ptr<const Batch::Schema> schema;
  /// For each plan, the mean bytes of values per row.
  std::vector<double> value_bytes;
  /// About what the open readers of all columns of a row group hold, on average.
  double reader_bytes = 0;
  std::int64_t num_rows = 0;
  std::uint64_t fingerprint = 0;

 private:
  void plan_columns(Reconciler& reconciler, const DatasetOptions& options, bool any_rows);
  std::size_t plain_column(Reconciler& reconciler, const std::string& name, bool as_ids);
  void add_groups(std::uint32_t source, std::int64_t memory_limit);
  double decoded_bytes(std::size_t column, ChunkSize size, std::int64_t rows);
  void apportion(const std::vector<Part>& parts, std::optional<std::int64_t> epoch_rows);
  std::vector<RowGroup> heaviest_first() const;
};

}  // namespace headrace
