#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/column/batch.h"
#include "headrace/data/csv_options.h"
#include "headrace/data/field.h"
#include "headrace/data/filter.h"

namespace headrace {

/// Splits the rows in two: a hash holds out one of each `period` consecutive rows.
struct Holdout {
  std::int64_t period = 10;
  /// Whether to read the held-out rows, and not the others.
  bool takes_held_out = false;
};

struct DatasetOptions {
  /// Rows of one step over all workers.
  std::int64_t batch_size = 0;
  /// All columns if unset.
  std::optional<std::vector<Field>> fields{};
  /// Columns to leave out of that default.
  std::vector<std::string> exclude{};
  bool shuffle = false;
  std::uint64_t seed = 0;
  bool drop_remainder = false;
  int rank = 0;
  int world_size = 1;
  std::optional<int> threads{};
  std::int64_t memory_limit = std::int64_t{2} << 30;
  /// Places in the data that a shuffled batch draws from. By default 8, and more for large data.
  std::optional<int> lanes{};
  /// Columns that follow the fields.
  std::vector<Cross> crosses{};
  /// A row must pass all. They shrink batches, and never move a row to another step.
  std::vector<Filter> filters{};
  /// A field of lists. Shuffling then puts rows of similar length in the same batch.
  std::optional<std::string> bucket_by{};
  /// For files whose rows are blocks, with a list in each column: each index column, and the
  /// columns that it points into. Every other list has one entry per row.
  std::map<std::string, std::vector<std::string>> expand{};
  CsvOptions csv{};
  /// Columns that the data is known to have, beside the fields. They help to find a text header.
  std::vector<std::string> known_columns{};
  std::optional<Holdout> holdout{};
};

/// A place in the data order.
struct Position {
  std::int64_t epoch = 0;
  std::int64_t step = 0;
  /// Dataset::block_steps() when the epoch began, if it was begun by another Dataset.
  std::optional<std::int64_t> block_steps{};
  /// Likewise, Dataset::lanes() when the epoch began.
  std::optional<int> lanes{};
};

struct Manifest;
class Pipeline;

/// The batches of one epoch, read ahead on the thread pool. For one thread at a time.
/// Destruction stops the reading and frees all that the batches handed out do not hold.
class Epoch {
 public:
  explicit Epoch(std::shared_ptr<Pipeline> pipeline);
  Epoch(Epoch&&) noexcept = default;
  Epoch& operator=(Epoch&&) = delete;
  ~Epoch();

  /// Whether next() would now return without waiting.
  bool wait(std::chrono::milliseconds timeout);
  /// Nothing after the last batch. Throws DataError, and then keeps throwing it.
  std::optional<Batch> next();
  /// The rows that this worker has set out to decode so far, those of other workers included.
  std::int64_t decoded_rows() const;

 private:
  std::shared_ptr<Pipeline> pipeline_;
};

/// A description of data and its order; see open_dataset(). It never changes, holds no open file,
/// and any number of threads may use it.
class Dataset {
 public:
  Dataset(std::shared_ptr<const Manifest> manifest, DatasetOptions options);

  const Batch::Schema& schema() const;
  /// Rows of an epoch, over all workers and before filters.
  std::int64_t num_rows() const;
  /// Steps per epoch, the same on every worker.
  std::int64_t num_steps() const;
  /// Steps whose rows are shuffled together.
  std::int64_t block_steps() const { return block_steps_; }
  /// The lanes that were asked for, or chosen from the data. They never depend on the workers.
  int lanes() const { return lanes_; }
  /// Changes when the files or their order do.
  std::uint64_t fingerprint() const;

  /// Starts reading at `position`, up to the end of its epoch.
  Epoch read(Position position = {}) const;

 private:
  std::shared_ptr<const Manifest> manifest_;
  DatasetOptions options_;
  std::int64_t block_steps_ = 1;
  int blocks_ahead_ = 1;
  int lanes_ = 1;
};

/// Throws ConfigError on an option that cannot work, whatever the data.
void validate(const DatasetOptions& options);

}  // namespace headrace
