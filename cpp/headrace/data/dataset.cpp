#include "headrace/data/dataset.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/data/detail/manifest.h"
#include "headrace/data/detail/order.h"
#include "headrace/data/detail/pipeline.h"

namespace headrace {
namespace {

// The memory limit is cut into eighths: three blocks (the one that the user's last batch holds,
// the current one and the next), two for columns not yet shuffled, and two for open readers.
constexpr std::int64_t kBlockShare = 8;
constexpr std::int64_t kReaderShare = 4;
// With no reading ahead: the user's batch, the next one, and the next one before its shuffle.
constexpr double kMinBatches = 3;

// Footers give only averages, so a block or a batch may be this much larger than its share.
constexpr double kTolerance = 1.25;

// Narrow rows stop short of the block's bytes, because a column is shuffled fastest in cache.
constexpr std::int64_t kLimitPerBlockRow = 8192;
constexpr std::int64_t kMinBlockRows = std::int64_t{1} << 18;
constexpr std::int64_t kMaxBlockRows = std::int64_t{1} << 28;
constexpr std::int64_t kMaxBatchRows = std::int64_t{1} << 30;

// In file order, a block is only there to decode each column in long runs.
constexpr std::int64_t kRunRows = 16384;
constexpr double kSmallestRunBytes = 2 << 20;
constexpr int kRunsAhead = 3;

constexpr std::int64_t kMinDefaultLanes = 8;
constexpr std::int64_t kMaxDefaultLanes = 512;
// The fewest rows of a default lane in an epoch, in a block and in a batch.
constexpr std::int64_t kLaneRows = 1'000'000;
constexpr std::int64_t kLaneBlockRows = 2048;
constexpr std::int64_t kLaneBatchRows = 64;

// Workers share the decoding by lanes, so large data should have many. But one worker alone reads
// them all: it needs long runs of each, and must be able to keep all their readers open.
int default_lanes(const Manifest& manifest, const DatasetOptions& options,
                  std::int64_t block_rows) {
  const double lane_bytes = manifest.reader_bytes * static_cast<double>(manifest.shares.size());
  const auto affordable = static_cast<std::int64_t>(static_cast<double>(options.memory_limit) /
                                                    kReaderShare / std::max(lane_bytes, 1.0));
  const std::int64_t lanes = std::min({manifest.num_rows / kLaneRows, block_rows / kLaneBlockRows,
                                       options.batch_size / kLaneBatchRows, affordable});
  return static_cast<int>(std::bit_floor(
      static_cast<std::uint64_t>(std::clamp(lanes, kMinDefaultLanes, kMaxDefaultLanes))));
}

}  // namespace

Dataset::Dataset(std::shared_ptr<const Manifest> manifest, DatasetOptions options)
    : manifest_(std::move(manifest)), options_(std::move(options)) {
  const std::int64_t batch_rows = std::min(options_.batch_size, num_rows());
  const std::int64_t block_bytes = options_.memory_limit / kBlockShare;
  std::int64_t rows = manifest_->min_rows_in(static_cast<double>(block_bytes));
  // Data that is one block needs room for no other, and leaves no reader open.
  if (options_.shuffle && manifest_->max_bytes_in(num_rows()) <=
                              static_cast<double>(options_.memory_limit) / kMinBatches) {
    rows = std::max(rows, num_rows());
  }
  blocks_ahead_ = rows < batch_rows ? 1 : (options_.shuffle ? 2 : kRunsAhead);
  rows = std::min(
      rows, std::clamp(options_.memory_limit / kLimitPerBlockRow, kMinBlockRows, kMaxBlockRows));
  if (!options_.shuffle) {
    const std::int64_t run = std::max(kRunRows, manifest_->min_rows_in(kSmallestRunBytes));
    rows = std::min(rows, run * options_.world_size + batch_rows - 1);
  }
  block_steps_ = std::max<std::int64_t>(1, rows / options_.batch_size);
  if (rows >= num_rows()) block_steps_ = std::max<std::int64_t>(block_steps_, num_steps() + 1);

  lanes_ = options_.lanes ? *options_.lanes : default_lanes(*manifest_, options_, rows);
  const int sharers =
      options_.shuffle ? std::min(options_.world_size, lanes_) : options_.world_size;
  const double needed = kMinBatches * manifest_->max_bytes_in(batch_rows) / sharers;
  if (needed > static_cast<double>(options_.memory_limit) || batch_rows > kMaxBatchRows) {
    throw ConfigError("batches of ", batch_rows, " rows need a memory_limit of about ",
                      std::ceil(needed / (1 << 20)), " MiB, but it is ", options_.memory_limit,
                      " bytes. Raise memory_limit, or lower batch_size.");
  }
}

const Batch::Schema& Dataset::schema() const { return *manifest_->schema; }

std::int64_t Dataset::num_rows() const { return manifest_->num_rows; }

std::int64_t Dataset::num_steps() const { return steps_per_epoch(num_rows(), options_); }

std::uint64_t Dataset::fingerprint() const { return manifest_->fingerprint; }

Epoch Dataset::read(Position position) const {
  const std::int64_t block_steps =
      options_.shuffle ? position.block_steps.value_or(block_steps_) : block_steps_;
  if (position.epoch < 0 || position.step < 0 || position.step > num_steps() || block_steps < 1) {
    throw ConfigError("there is no step ", position.step, " of epoch ", position.epoch,
                      ": an epoch has ", num_steps(), " steps.");
  }
  const auto limit = static_cast<double>(options_.memory_limit);
  const std::int64_t block_rows =
      block_steps >= num_steps() ? num_rows() : block_steps * options_.batch_size;
  const double share = std::clamp(manifest_->max_bytes_in(block_rows),
                                  limit / static_cast<double>(kBlockShare), limit / kMinBatches);
  const Pipeline::Options options{
      .first_step = position.step,
      .threads = manifest_->threads(options_),
      .blocks_ahead = blocks_ahead_,
      .reader_bytes = static_cast<std::size_t>(options_.memory_limit / kReaderShare),
      .memory_limit = options_.memory_limit,
      .max_block_bytes = static_cast<std::size_t>(kTolerance * share),
      .part_bytes = static_cast<std::size_t>(options_.memory_limit / kBlockShare),
      .max_batch_bytes = static_cast<std::size_t>(kTolerance * limit / kMinBatches)};
  DatasetOptions ordering = options_;
  ordering.lanes = position.lanes.value_or(lanes_);
  validate(ordering);
  auto pipeline = std::make_shared<Pipeline>(
      manifest_,
      EpochOrder(manifest_->group_rows(), manifest_->shares, ordering, position.epoch, block_steps),
      options);
  Epoch epoch(pipeline);
  pipeline->start();
  return epoch;
}

Epoch::Epoch(std::shared_ptr<Pipeline> pipeline) : pipeline_(std::move(pipeline)) {}

Epoch::~Epoch() {
  if (pipeline_) pipeline_->stop();
}

bool Epoch::wait(std::chrono::milliseconds timeout) { return pipeline_->wait(timeout); }

std::optional<Batch> Epoch::next() { return pipeline_->next(); }

std::int64_t Epoch::decoded_rows() const { return pipeline_->decoded_rows(); }

}  // namespace headrace
