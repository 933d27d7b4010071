#include "headrace/data/detail/pipeline.h"

#include <algorithm>
#include <functional>
#include <new>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/buffer_pool.h"
#include "headrace/base/detail/streaming.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/column/detail/append.h"
#include "headrace/data/detail/transform.h"

namespace headrace {
namespace {

constexpr std::size_t kPieceRows = 8192;
// A lane that gives a step fewer rows is not worth shuffling by itself.
constexpr std::size_t kMinSegmentRows = 32;
constexpr int kThreadsPerPool = 2;
constexpr std::int64_t kLimitPerPool = std::int64_t{32} << 20;

}  // namespace

Pipeline::Pipeline(std::shared_ptr<const Manifest> manifest, EpochOrder order, Options options)
    : manifest_(std::move(manifest)),
      order_(std::move(order)),
      options_(options),
      next_step_(options.first_step),
      planned_step_(options.first_step) {
  ReadContext context(nullptr, options.memory_limit);
  context.deferred_checks = &checks_;
  const auto pools = std::min<std::int64_t>(options.threads / kThreadsPerPool,
                                            options.memory_limit / kLimitPerPool);
  do {
    contexts_.push_back(context.with_pool(std::make_shared<BufferPool>()));
  } while (std::ssize(contexts_) < pools);

  std::vector<std::size_t> columns(manifest_->plans.size());
  for (std::size_t column = 0; column < columns.size(); ++column) columns[column] = column;
  std::ranges::stable_sort(columns, std::ranges::greater{},
                           [this](std::size_t column) { return manifest_->value_bytes[column]; });
  for (const std::size_t column : columns)
    chains_.push_back(new_chain(column, contexts_[chains_.size() % contexts_.size()]));
  if (const std::optional<std::size_t> column = manifest_->bucket_column)
    lengths_ = new_chain(*column, contexts_.back());
}

Pipeline::Chain Pipeline::new_chain(std::size_t column, ReadContext& context) {
  Chain chain{column, &context, {}};
  for (std::size_t i = 0; i < order_.num_cursors(); ++i)
    chain.cursors.emplace_back(*manifest_, column, context);
  return chain;
}

void Pipeline::start() {
  const std::scoped_lock lock(mutex_);
  plan_blocks();
}

void Pipeline::stop() noexcept {
  if (fork_guard_.forked()) {
    // Locks and readers were copied in mid-use, so they are never to be destroyed.
    new (std::nothrow) std::shared_ptr<Pipeline>(weak_from_this().lock());
    return;
  }
  stopped_ = true;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return running_ == 0; });
  runnable_.clear();
  chains_.clear();
  lengths_.reset();
  splitter_.reset();
  blocks_.clear();
  // The last task to end may destroy this object, but must not be the one to release foreign
  // arrays.
  manifest_.reset();
  for (const ReadContext& context : contexts_) context.pool()->close();
}

bool Pipeline::ready() const {
  if (blocks_.empty()) return true;
  const Block& block = *blocks_.front();
  return block.done && (block.error || next_step_ < block.end_ready_step);
}

bool Pipeline::wait(std::chrono::milliseconds timeout) {
  fork_guard_.check("dataset iterator");
  std::unique_lock lock(mutex_);
  if (blocks_.empty()) plan_blocks();
  return ready() || changed_.wait_for(lock, timeout, [this] { return ready(); });
}

std::optional<Batch> Pipeline::next() {
  while (!wait(std::chrono::seconds(1))) {
  }
  const std::scoped_lock lock(mutex_);
  if (blocks_.empty()) return std::nullopt;
  Block& block = *blocks_.front();
  if (block.error) std::rethrow_exception(block.error);

  const auto index = static_cast<std::size_t>(next_step_++ - block.first_ready_step);
  Piece& piece = block.pieces[index / block.piece_steps];
  const std::size_t step = index % block.piece_steps;
  Batch batch(manifest_->schema, piece.columns, piece.starts[step],
              piece.starts[step + 1] - piece.starts[step]);
  if (step + 1 == block.piece_steps) piece.columns.reset();
  if (next_step_ == block.plan.end_step) {
    blocks_.pop_front();
    ++first_block_;
    if (options_.blocks_ahead > 1) plan_blocks();
  }
  start_part_if_needed();
  return batch;
}

std::unique_ptr<Pipeline::Block> Pipeline::new_block() const {
  auto block = std::make_unique<Block>();
  block->plan = order_.block_from(planned_step_);
  const std::vector<std::size_t>& starts = block->plan.step_starts;
  const std::size_t steps = starts.size() - 1;
  block->piece_steps =
      order_.reorders() ? ceil_div(kPieceRows, std::max<std::size_t>(starts[1], 1)) : steps;
  for (std::size_t first = 0; first < steps; first += block->piece_steps) {
    Piece& piece =
        block->pieces.emplace_back(Piece{std::make_shared<Batch::Columns>(chains_.size()), {}});
    for (std::size_t step = first; step <= std::min(first + block->piece_steps, steps); ++step) {
      piece.starts.push_back(starts[step] - starts[first]);
    }
  }
  block->first_ready_step = block->plan.first_step;
  block->end_ready_step = block->plan.end_step;
  for (const EpochOrder::Run& run : block->plan.runs)
    block->decoded_rows += static_cast<std::size_t>(run.rows);
  for (const Chain& chain : chains_) {
    if (has_varying_size(manifest_->plans[chain.column])) continue;
    block->bytes +=
        block->decoded_rows * static_cast<std::size_t>(manifest_->value_bytes[chain.column]);
  }
  std::set<std::size_t> groups;
  for (const EpochOrder::Read& read : block->plan.reads) {
    for (std::int64_t done = 0; done < read.rows;) {
      const EpochOrder::Place place = order_.locate(read.source, read.start + done);
      const Manifest::RowGroup& group = manifest_->groups[place.group];
      if (manifest_->sources[group.source].file->loaded_bytes(group.index) > 0 &&
          groups.insert(place.group).second) {
        block->loads.emplace_back(place.group, nullptr);
      }
      done += group.rows - place.row;
    }
  }
  block->tasks_left = chains_.size();
  block->done = chains_.empty();
  block->picks = Buffer(contexts_.front().pool());
  if (order_.shuffles() && starts[1] >= kMinSegmentRows * block->plan.runs.size())
    block->segments.resize(block->plan.runs.size());
  return block;
}

void Pipeline::plan_blocks() {
  while (std::ssize(blocks_) < options_.blocks_ahead && planned_step_ < order_.num_steps()) {
    planned_step_ = blocks_.emplace_back(new_block())->plan.end_step;
    decoded_rows_ += static_cast<std::int64_t>(blocks_.back()->decoded_rows);
  }
  for (std::size_t chain = 0; chain < chains_.size(); ++chain) schedule(chain);
  add_runners();
}

void Pipeline::schedule(std::size_t chain) {
  Chain& state = chains_[chain];
  if (state.scheduled || state.next_block >= first_block_ + std::ssize(blocks_)) return;
  runnable_.emplace(state.next_block, chain);
  state.scheduled = true;
}

void Pipeline::add_runners() {
  const std::size_t wanted =
      std::min(static_cast<std::size_t>(options_.threads), running_ + runnable_.size());
  for (; runners_ < wanted && !stopped_; ++runners_) {
    run_in_background(options_.threads, [self = shared_from_this()] { self->run_task(); });
  }
}

// One task at a time, so that more urgent work gets the thread in between.
void Pipeline::run_task() {
  std::unique_lock lock(mutex_);
  if (stopped_ || runnable_.empty()) {
    --runners_;
    return;
  }
  const auto [block_number, chain_number] = runnable_.extract(runnable_.begin()).value();
  Block& block = *blocks_[static_cast<std::size_t>(block_number - first_block_)];
  Chain& chain = chains_[chain_number];
  ++running_;
  lock.unlock();

  std::exception_ptr error;
  try {
    load_groups(block);
    fill(block, chain);
  } catch (...) {
    error = std::current_exception();
  }

  lock.lock();
  if (!error) {
    ++chain.next_block;
    chain.scheduled = false;
    schedule(chain_number);
  } else if (!block.error || chain.column < block.failed_column) {
    // The chain stays marked as scheduled, and so never runs again.
    block.error = std::move(error);
    block.failed_column = chain.column;
  }
  if (--block.tasks_left == 0) {
    add_runners();
    lock.unlock();
    check_files(block);
    finish(block);
    lock.lock();
    block.done = true;
    start_part_if_needed();
  }
  --running_;
  --runners_;
  if (block.done || stopped_) changed_.notify_all();
  add_runners();
}

void Pipeline::start_part_if_needed() {
  if (stopped_ || ready() || !blocks_.front()->done) return;
  blocks_.front()->done = false;
  run_in_background(options_.threads, [self = shared_from_this()] { self->run_part(); });
}

void Pipeline::run_part() {
  std::unique_lock lock(mutex_);
  if (stopped_) return;
  Block& block = *blocks_.front();
  ++running_;
  lock.unlock();
  try {
    if (!splitter_) {
      splitter_ = std::make_unique<BlockSplitter>(
          *manifest_, order_, contexts_.front(), stopped_,
          BlockSplitter::Options{.threads = options_.threads,
                                 .memory_limit = options_.memory_limit,
                                 .part_bytes = options_.part_bytes,
                                 .max_batch_bytes = options_.max_batch_bytes});
    }
    BlockSplitter::Part part =
        splitter_->read(block.plan, block.picks.as<std::uint32_t>(), block.end_ready_step);
    if (manifest_->finish.has_work() && !stopped_)
      manifest_->finish.apply(part.columns, part.starts, contexts_.front().pool());
    block.piece_steps = part.starts.size() - 1;
    block.first_ready_step = block.end_ready_step;
    block.end_ready_step += static_cast<std::int64_t>(block.piece_steps);
    block.pieces = {
        {std::make_shared<Batch::Columns>(std::move(part.columns)), std::move(part.starts)}};
  } catch (...) {
    block.error = std::current_exception();
  }
  check_files(block);
  lock.lock();
  block.done = true;
  --running_;
  changed_.notify_all();
}

// A file that was replaced is also the cause of any damage that its readers have seen.
void Pipeline::check_files(Block& block) {
  if (stopped_) return;
  try {
    checks_.run(options_.threads);
  } catch (...) {
    block.error = std::current_exception();
  }
}

// Every task helps, so loading runs on all threads.
void Pipeline::load_groups(Block& block) {
  for (std::size_t i = block.next_load++; i < block.loads.size() && !stopped_;
       i = block.next_load++) {
    const Manifest::RowGroup& group = manifest_->groups[block.loads[i].first];
    block.loads[i].second =
        manifest_->sources[group.source].file->load(group.index, contexts_[i % contexts_.size()]);
  }
}

void Pipeline::fill(Block& block, Chain& chain) {
  const ColumnPlan& plan = manifest_->plans[chain.column];
  const std::shared_ptr<BufferPool>& pool = chain.context->pool();
  if (order_.reorders()) pick_rows(block);
  if (!block.segments.empty() && plan.read.type.depth == 0 && !has_varying_size(plan))
    return fill_by_lane(block, chain);
  const std::shared_ptr<Column> decoded = decode(block, chain);
  if (stopped_ || block.too_large) return;
  auto picks = block.picks.as<std::uint32_t>();
  for (const Piece& piece : block.pieces) {
    std::shared_ptr<Column> column = decoded;
    if (order_.reorders()) {
      column = std::make_shared<Column>(plan.read.type.dtype, plan.read.type.depth, pool);
      take(*decoded, picks.first(piece.starts.back()), *column);
      picks = picks.subspan(piece.starts.back());
    }
    transform(plan, *column, pool);
    (*piece.columns)[chain.column] = std::move(column);
  }
}

// Each lane is shuffled straight after it is decoded, while it is in the core's own cache.
void Pipeline::fill_by_lane(Block& block, Chain& chain) {
  if (stopped_ || block.too_large) return;
  const ColumnPlan& plan = manifest_->plans[chain.column];
  const DType dtype = plan.read.type.dtype;
  const std::shared_ptr<BufferPool>& pool = chain.context->pool();
  std::vector<std::shared_ptr<Column>> columns;
  for (const Piece& piece : block.pieces) {
    Column& column = *columns.emplace_back(std::make_shared<Column>(dtype, 0, pool));
    column.rows = piece.starts.back();
    column.values.resize(column.rows * size_of(dtype));
  }
  const auto picks = block.picks.as<std::uint32_t>();
  Column lane(dtype, 0, pool);
  for (std::size_t index = 0; index < block.plan.runs.size(); ++index) {
    const EpochOrder::Run& run = block.plan.runs[index];
    lane.clear();
    lane.values.reserve(static_cast<std::size_t>(run.rows) * size_of(dtype));
    for (const EpochOrder::Read& read :
         std::span(block.plan.reads).subspan(index * order_.num_sources(), order_.num_sources())) {
      read_fixed_size(read, chain, lane);
      park_readers_if_needed(chain);
    }
    if (stopped_) return;
    for (const Segment& segment : block.segments[index]) {
      take_into(lane, picks.subspan(segment.first_in_block, segment.rows), run.rows_before,
                *columns[segment.piece], segment.first_in_piece);
    }
    finish_streaming();
  }
  for (std::size_t piece = 0; piece < columns.size(); ++piece) {
    transform(plan, *columns[piece], pool);
    (*block.pieces[piece].columns)[chain.column] = std::move(columns[piece]);
  }
}

void Pipeline::read_fixed_size(const EpochOrder::Read& read, Chain& chain, Column& column) {
  for (std::int64_t done = 0; done < read.rows && !stopped_;) {
    done += chain.cursors[read.cursor].read(order_.locate(read.source, read.start + done),
                                            read.rows - done, column);
  }
}

// Incomplete if the pipeline was stopped, or the block is too large.
std::shared_ptr<Column> Pipeline::decode(Block& block, Chain& chain) {
  const ColumnPlan& plan = manifest_->plans[chain.column];
  const ColumnType& type = plan.read.type;
  auto decoded = std::make_shared<Column>(type.dtype, type.depth, chain.context->pool());
  const std::size_t rows = block.decoded_rows;
  const double spare = decoded->offsets.empty() ? 1.0 : 1.125;
  decoded->values.reserve(static_cast<std::size_t>(static_cast<double>(rows + 1) *
                                                   manifest_->value_bytes[chain.column] * spare));
  if (!decoded->offsets.empty()) decoded->offsets[0].reserve((rows + 2) * sizeof(std::int64_t));

  SliceReader slices(order_, options_.memory_limit);
  const std::function<bool(std::size_t)> fits = [&](std::size_t added) {
    block.bytes += added;
    if (block.bytes > options_.max_block_bytes) block.too_large = true;
    return !block.too_large && !stopped_;
  };
  for (const EpochOrder::Read& read : block.plan.reads) {
    if (block.too_large || stopped_) break;
    if (has_varying_size(plan)) {
      slices.read(read, chain.cursors[read.cursor], *decoded, fits);
    } else {
      read_fixed_size(read, chain, *decoded);
    }
    if (chain.cursors.size() > 1) park_readers_if_needed(chain);
  }
  park_readers_if_needed(chain);
  return decoded;
}

std::vector<std::int64_t> Pipeline::read_lengths(const Block& block, Chain& chain) {
  const ColumnType& type = manifest_->plans[chain.column].read.type;
  Column lists(type.dtype, type.depth, chain.context->pool());
  SliceReader slices(order_, options_.memory_limit);
  std::vector<std::int64_t> lengths;
  for (const EpochOrder::Read& read : block.plan.reads) {
    slices.read(read, chain.cursors[read.cursor], lists, [&](std::size_t) {
      const auto offsets = lists.offsets[0].as<std::int64_t>();
      for (std::size_t row = 0; row < lists.rows; ++row)
        lengths.push_back(offsets[row + 1] - offsets[row]);
      lists.clear();
      return !stopped_;
    });
    park_readers_if_needed(chain);
  }
  return lengths;
}

void Pipeline::pick_rows(Block& block) {
  std::unique_lock lock(block.picking);
  if (!block.picking_began) {
    if (lengths_) {
      try {
        block.lengths = read_lengths(block, *lengths_);
      } catch (...) {
        // A reader that has thrown is unusable, and the next column will try again.
        for (Cursor& cursor : lengths_->cursors) cursor.close();
        throw;
      }
    }
    if (stopped_) return;
    block.picks.reset<std::uint32_t>(block.plan.step_starts.back());
    block.picking_began = true;
  }
  const std::size_t runs = block.plan.runs.size();
  while (block.runs_taken < runs) {
    const std::size_t run = block.runs_taken++;
    lock.unlock();
    std::exception_ptr error;
    try {
      pick_run(block, run);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) block.picking_error = error;
    if (++block.runs_picked < runs) continue;
    block.lengths = std::vector<std::int64_t>();
    block.picked.notify_all();
  }
  block.picked.wait(lock, [&] { return block.runs_picked == runs; });
  if (block.picking_error) std::rethrow_exception(block.picking_error);
}

void Pipeline::pick_run(Block& block, std::size_t run) const {
  const EpochOrder::Block& plan = block.plan;
  order_.pick_rows(plan, plan.runs[run], block.lengths, block.picks.as<std::uint32_t>());
  if (block.segments.empty()) return;
  for (std::int64_t step = plan.first_step; step < plan.end_step; ++step) {
    const auto [start, end] = order_.rows_from(plan, plan.runs[run], step);
    if (start == end) continue;
    const std::size_t piece = static_cast<std::size_t>(step - plan.first_step) / block.piece_steps;
    const auto first = static_cast<std::uint32_t>(start);
    block.segments[run].push_back(
        {.piece = static_cast<std::uint32_t>(piece),
         .first_in_piece =
             first - static_cast<std::uint32_t>(plan.step_starts[piece * block.piece_steps]),
         .first_in_block = first,
         .rows = static_cast<std::uint32_t>(end - start)});
  }
}

void Pipeline::finish(Block& block) noexcept {
  if (block.too_large) {
    block.pieces.clear();
    block.end_ready_step = block.first_ready_step;
    return;
  }
  block.picks.release();
  block.loads.clear();
  if (!manifest_->finish.has_work() || block.error || stopped_) return;
  try {
    parallel_for(options_.threads, block.pieces.size(), [&](std::size_t i) {
      manifest_->finish.apply(*block.pieces[i].columns, block.pieces[i].starts,
                              contexts_[i % contexts_.size()].pool());
    });
  } catch (...) {
    block.error = std::current_exception();
  }
}

void Pipeline::park_readers_if_needed(Chain& chain) {
  const auto count_held = [&] {
    std::size_t held = 0;
    for (const Cursor& cursor : chain.cursors) held += cursor.held_bytes();
    const std::size_t before = std::exchange(chain.held_bytes, held);
    return held_bytes_ += held - before;
  };
  if (count_held() <= options_.reader_bytes) return;
  for (Cursor& cursor : chain.cursors) cursor.park();
  count_held();
}

}  // namespace headrace
