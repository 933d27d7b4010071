#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "headrace/base/detail/fork_guard.h"
#include "headrace/column/batch.h"
#include "headrace/data/detail/block_splitter.h"
#include "headrace/data/detail/cursor.h"
#include "headrace/data/detail/deferred_checks.h"
#include "headrace/data/detail/manifest.h"
#include "headrace/data/detail/order.h"

namespace headrace {

/// Decodes the blocks of one epoch ahead of their use.
///
/// A task is one column of one block. The tasks of a column run in order, because they share its
/// cursors; different columns run side by side, the heaviest first.
///
/// Footers do not show where long lists or texts sit together. A block that outgrows its share of
/// memory is given up, and a BlockSplitter produces it part by part when its turn comes.
class Pipeline : public std::enable_shared_from_this<Pipeline> {
 public:
  struct Options {
    std::int64_t first_step;
    int threads;
    /// Blocks in hand at once, the current one included.
    int blocks_ahead;
    /// Beyond this, readers are parked between blocks.
    std::size_t reader_bytes;
    std::int64_t memory_limit;
    /// A block that decodes to more is produced in parts of `part_bytes`.
    std::size_t max_block_bytes;
    std::size_t part_bytes;
    /// A larger batch is an error.
    std::size_t max_batch_bytes;
  };

  Pipeline(std::shared_ptr<const Manifest> manifest, EpochOrder order, Options options);

  void start();
  /// Waits for running tasks, and frees what the batches handed out do not hold.
  void stop() noexcept;

  bool wait(std::chrono::milliseconds timeout);
  std::optional<Batch> next();
  std::int64_t decoded_rows() const { return decoded_rows_; }

 private:
  // A few steps of a block, freed with the last of them. So the next block reuses this one's
  // memory, and a batch that the user keeps holds little beside itself.
  struct Piece {
    std::shared_ptr<Batch::Columns> columns;
    // The first row of each step, and then the number of rows.
    std::vector<std::size_t> starts;
  };

  // Consecutive rows of a piece that come from one lane.
  struct Segment {
    std::uint32_t piece;
    std::uint32_t first_in_piece;
    std::uint32_t first_in_block;
    std::uint32_t rows;
  };

  struct Block {
    EpochOrder::Block plan;
    std::size_t piece_steps = 1;
    std::vector<Piece> pieces;
    // The steps that the pieces hold: all of the block's, or those of one part.
    std::int64_t first_ready_step = 0;
    std::int64_t end_ready_step = 0;
    std::size_t decoded_rows = 0;
    // The size of the columns of fixed size, and of what has been decoded of the others.
    std::atomic<std::size_t> bytes{0};
    std::atomic<bool> too_large{false};
    // Row groups that are loaded whole, and are held until all columns have read them.
    std::vector<std::pair<std::size_t, std::shared_ptr<void>>> loads;
    std::atomic<std::size_t> next_load{0};
    bool done = false;
    std::size_t tasks_left = 0;
    std::exception_ptr error;
    std::size_t failed_column = 0;
    // Every task helps to pick rows, a run at a time. The mutex guards all but the picks
    // themselves.
    std::mutex picking;
    std::condition_variable picked;
    bool picking_began = false;
    std::size_t runs_taken = 0;
    std::size_t runs_picked = 0;
    std::exception_ptr picking_error;
    std::vector<std::int64_t> lengths;
    Buffer picks;
    // By run: where its rows go. Empty unless columns are shuffled lane by lane.
    std::vector<std::vector<Segment>> segments;
  };

  struct Chain {
    std::size_t column;
    ReadContext* context;
    std::vector<Cursor> cursors;
    std::int64_t next_block = 0;
    bool scheduled = false;
    std::size_t held_bytes = 0;
  };

  // These need the lock.
  void plan_blocks();
  void schedule(std::size_t chain);
  void add_runners();
  void start_part_if_needed();
  bool ready() const;

  void run_task();
  void run_part();
  std::unique_ptr<Block> new_block() const;
  Chain new_chain(std::size_t column, ReadContext& context);
  void check_files(Block& block);
  void load_groups(Block& block);
  void fill(Block& block, Chain& chain);
  void fill_by_lane(Block& block, Chain& chain);
  std::shared_ptr<Column> decode(Block& block, Chain& chain);
  void read_fixed_size(const EpochOrder::Read& read, Chain& chain, Column& column);
  std::vector<std::int64_t> read_lengths(const Block& block, Chain& chain);
  void pick_rows(Block& block);
  void pick_run(Block& block, std::size_t run) const;
  void finish(Block& block) noexcept;
  void park_readers_if_needed(Chain& chain);

  ForkGuard fork_guard_;
  std::shared_ptr<const Manifest> manifest_;
  EpochOrder order_;
  Options options_;
  DeferredChecks checks_;
  // Each has its own pool, and so its own lock. A column keeps to one, so that no pool holds
  // memory that another lacks.
  std::vector<ReadContext> contexts_;
  std::atomic<std::int64_t> decoded_rows_{0};
  std::atomic<bool> stopped_{false};
  std::atomic<std::size_t> held_bytes_{0};

  // Reads the lengths that the shuffle sorts by. Blocks pick their rows in order, one at a time.
  std::optional<Chain> lengths_;
  // Made for the first block that is too large. It serves only the first of `blocks_`.
  std::unique_ptr<BlockSplitter> splitter_;

  std::mutex mutex_;
  std::condition_variable changed_;
  // Heaviest column first.
  std::vector<Chain> chains_;
  std::deque<std::unique_ptr<Block>> blocks_;
  // Counts the blocks that have been handed out entirely.
  std::int64_t first_block_ = 0;
  std::set<std::pair<std::int64_t, std::size_t>> runnable_;
  std::size_t runners_ = 0;
  std::size_t running_ = 0;
  std::int64_t next_step_;
  std::int64_t planned_step_;
};

}  // namespace headrace
