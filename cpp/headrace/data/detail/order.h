#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "headrace/data/dataset.h"

namespace headrace {

std::int64_t steps_per_epoch(std::int64_t rows, const DatasetOptions& options);

/// Which rows each step of one epoch holds: a pure function, specified in docs/formats.md. Stored
/// dataset states depend on it, so it must not change.
///
/// The row groups, permuted if shuffling, form one sequence of rows; the sequences of mixed sources
/// are interleaved into one. Lanes are stretches of it.
/// Each lane fills a fixed share of every batch, and is shuffled one block of steps at a time.
class EpochOrder {
 public:
  /// One source: its row groups, and how many rows an epoch takes from them.
  struct Share {
    std::size_t first_group;
    std::size_t end_group;
    std::int64_t rows;
  };

  /// Rows [start, start + rows) of those that the epoch takes from one source.
  struct Read {
    /// Reads with the same number continue each other.
    std::size_t cursor;
    std::size_t source;
    std::int64_t start;
    std::int64_t rows;
  };

  /// Rows [start, start + rows) of the sequence.
  struct Run {
    std::size_t lane;
    std::int64_t start;
    std::int64_t rows;
    /// The decoded rows of its block that come before it.
    std::uint32_t rows_before = 0;
  };

  /// This worker's part of steps [first_step, end_step).
  struct Block {
    std::int64_t index;
    std::int64_t first_step;
    std::int64_t end_step;
    /// In file order, these are the block's rows.
    std::vector<Run> runs;
    /// What to decode for them.
    std::vector<Read> reads;
    /// The first row of each step within the block, and then the number of rows.
    std::vector<std::size_t> step_starts;
  };

  struct Interval {
    std::int64_t start;
    std::int64_t end;
  };

  struct Place {
    std::size_t group;
    std::int64_t row;
  };

  /// No row group may be empty, and `options.lanes` must be set.
  EpochOrder(std::span<const std::int64_t> group_rows, std::span<const Share> shares,
             const DatasetOptions& options, std::int64_t epoch, std::int64_t block_steps);

  /// Whether a block's rows are in another order than they are decoded in.
  bool reorders() const { return shuffle_ || sources_.size() > 1; }
  bool shuffles() const { return shuffle_; }
  std::size_t num_sources() const { return sources_.size(); }
  std::size_t num_cursors() const { return num_lanes() * sources_.size(); }
  std::size_t num_lanes() const { return lane_starts_.size(); }
  std::int64_t num_steps() const { return num_steps_; }
  std::int64_t batch_size() const { return batch_size_; }

  /// From `step` to the end of its block.
  Block block_from(std::int64_t step) const;
  /// Sets `picks` for the block's rows that come from one of its runs: each one's index among the
  /// decoded rows. With the `lengths` of those, rows of similar length share a step.
  void pick_rows(const Block& block, const Run& run, std::span<const std::int64_t> lengths,
                 std::span<std::uint32_t> picks) const;
  /// The rows of the block that a shuffled run gives to `step`.
  Interval rows_from(const Block& block, const Run& run, std::int64_t step) const;
  /// The row group that holds a row of a Read.
  Place locate(std::size_t source, std::int64_t position) const;

 private:
  // The row groups of one or two passes over a source, of which the epoch starts at `offset`.
  struct Source {
    std::int64_t rows = 0;
    std::int64_t offset = 0;
    std::vector<std::size_t> groups;
    std::vector<std::int64_t> starts{0};
  };

  void add_source(std::span<const std::int64_t> group_rows, Share share, std::uint64_t seed,
                  std::int64_t epoch);
  std::vector<std::int64_t> taken_before(std::int64_t position) const;
  std::vector<std::uint32_t> decoded_places(const Run& run) const;
  void sort_by_length(const Block& block, std::size_t lane, std::span<const std::int64_t> lengths,
                      std::span<std::uint32_t> order) const;

  std::int64_t rows_in(std::int64_t step) const;
  // Both are positions within the step's global batch.
  Interval share(std::size_t lane, std::int64_t step) const;
  Interval slice(std::int64_t step) const;
  Interval overlap(std::size_t lane, std::int64_t step) const;
  std::int64_t lane_rows_before(std::size_t lane, std::int64_t step) const;
  std::int64_t block_start(std::int64_t block) const;

  bool shuffle_;
  int rank_;
  int world_size_;
  std::uint64_t key_;
  std::int64_t rows_;
  std::int64_t batch_size_;
  std::int64_t num_steps_;
  // With the short last step, even if it is dropped: which rows it takes is random too.
  std::int64_t all_steps_;
  std::int64_t num_blocks_;
  std::vector<Source> sources_;
  std::vector<std::int64_t> lane_starts_;
};

}  // namespace headrace
