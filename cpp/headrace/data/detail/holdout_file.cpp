#include "headrace/data/detail/holdout_file.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/hash.h"
#include "headrace/column/detail/append.h"

namespace headrace {
namespace {

// Of each run of `period` rows, a hash chooses one. So no pattern in the data repeats with the
// choice, and yet the number of chosen rows is known without looking at each.
class Choice {
 public:
  explicit Choice(Holdout holdout) : holdout_(holdout) {}

  // How many of the rows before `row` are taken.
  std::int64_t taken_before(std::int64_t row) const {
    const std::int64_t run = row / holdout_.period;
    const std::int64_t held = run + (held_row(run) < row ? 1 : 0);
    return holdout_.takes_held_out ? held : row - held;
  }

  // The row that is taken after `count` others.
  std::int64_t taken_row(std::int64_t count) const {
    if (holdout_.takes_held_out) return held_row(count);
    const std::int64_t run = count / (holdout_.period - 1);
    return count + run + (count + run >= held_row(run) ? 1 : 0);
  }

  // The taken ones among rows [first, end), counted from `first`.
  std::vector<Range> taken_ranges(std::int64_t first, std::int64_t end) const {
    std::vector<Range> ranges;
    ranges.reserve(static_cast<std::size_t>((end - first) / holdout_.period + 3));
    std::int64_t start = 0;
    for (std::int64_t run = first / holdout_.period, last = (end - 1) / holdout_.period;
         run <= last; ++run) {
      const std::int64_t held = held_row(run) - first;
      if (held < 0 || held >= end - first) continue;
      ranges.push_back(holdout_.takes_held_out ? Range{held, held + 1} : Range{start, held});
      start = held + 1;
    }
    if (!holdout_.takes_held_out) ranges.push_back({start, end - first});
    return ranges;
  }

 private:
  std::int64_t held_row(std::int64_t run) const {
    const std::uint64_t hash = combine(0, static_cast<std::uint64_t>(run));
    return run * holdout_.period +
           static_cast<std::int64_t>(scale_to(hash, static_cast<std::uint64_t>(holdout_.period)));
  }

  Holdout holdout_;
};

class HoldoutReader final : public ColumnReader {
 public:
  HoldoutReader(std::unique_ptr<ColumnReader> inner, Choice choice, std::int64_t first_row,
                const ColumnType& type, ReadContext& context)
      : inner_(std::move(inner)),
        choice_(choice),
        next_row_(first_row),
        taken_(choice.taken_before(first_row)),
        piece_(type.dtype, type.depth, context.pool()) {}

  void read(std::size_t rows, Column& column) override {
    constexpr std::size_t kPieceBytes = std::size_t{256} << 10;
    const std::int64_t end = taken_ + static_cast<std::int64_t>(rows);
    // Pieces of lists start small, because one row may be large.
    for (std::int64_t piece_rows = piece_.offsets.empty() ? 4096 : 16; taken_ < end;) {
      const std::int64_t first = choice_.taken_row(taken_);
      if (first > next_row_) inner_->skip(static_cast<std::size_t>(first - next_row_));
      next_row_ = std::min(first + piece_rows, choice_.taken_row(end - 1) + 1);
      piece_.clear();
      inner_->read(static_cast<std::size_t>(next_row_ - first), piece_);
      append_taken(first, column);
      if (piece_.values.size() < kPieceBytes)
        piece_rows = std::min<std::int64_t>(2 * piece_rows, 4096);
    }
    piece_.values.release();
  }

  void skip(std::size_t rows) override { taken_ += static_cast<std::int64_t>(rows); }
  std::size_t held_bytes() const override { return inner_->held_bytes(); }
  void park() override { inner_->park(); }

 private:
  void append_taken(std::int64_t first, Column& column) {
    std::vector<Range> ranges = choice_.taken_ranges(first, next_row_);
    const auto count = static_cast<std::size_t>(choice_.taken_before(next_row_) - taken_);
    taken_ += static_cast<std::int64_t>(count);
    if (piece_.valid.empty()) {
      append_valid_rows(count, column);
    } else {
      Buffer valid;
      copy_ranges(piece_.valid, 1, ranges, valid.reset(count));
      append_validity(valid.as<std::uint8_t>(), column);
    }
    append_entries(piece_, 0, ranges, column);
  }

  std::unique_ptr<ColumnReader> inner_;
  Choice choice_;
  // Both count over all files: the row at which `inner_` stands, and the rows taken or skipped.
  std::int64_t next_row_;
  std::int64_t taken_;
  Column piece_;
};

class HoldoutFile final : public DataFile {
 public:
  HoldoutFile(std::shared_ptr<const DataFile> inner, Holdout holdout, std::int64_t first_row)
      : DataFile(*inner), inner_(std::move(inner)), choice_(holdout), first_row_(first_row) {
    for (std::int64_t& start : group_starts)
      start = choice_.taken_before(first_row + start) - choice_.taken_before(first_row);
    signature = combine(signature, static_cast<std::uint64_t>(
                                       holdout.takes_held_out ? -holdout.period : holdout.period));
  }

  ChunkSize chunk_size(std::size_t group, std::size_t column) const override {
    const ChunkSize all = inner_->chunk_size(group, column);
    const std::int64_t rows = std::max<std::int64_t>(inner_->rows_in(group), 1);
    return {part_start(all.values, rows_in(group), rows),
            part_start(all.text_bytes, rows_in(group), rows), all.reader_bytes};
  }

  std::unique_ptr<ColumnReader> open(std::size_t group, std::size_t column,
                                     const ColumnRequest& request,
                                     ReadContext& context) const override {
    return std::make_unique<HoldoutReader>(inner_->open(group, column, request, context), choice_,
                                           first_row_ + inner_->group_starts[group], request.type,
                                           context);
  }

  std::shared_ptr<void> load(std::size_t group, ReadContext& context) const override {
    return inner_->load(group, context);
  }
  std::int64_t loaded_bytes(std::size_t group) const override {
    return inner_->loaded_bytes(group);
  }
  std::int64_t stored_row(std::int64_t row) const override {
    return choice_.taken_row(choice_.taken_before(first_row_) + row) - first_row_;
  }

 private:
  std::shared_ptr<const DataFile> inner_;
  Choice choice_;
  std::int64_t first_row_;
};

}  // namespace

std::vector<Manifest::Part> with_holdout(std::vector<Manifest::Part> parts, Holdout holdout) {
  for (Manifest::Part& part : parts) {
    std::int64_t first_row = 0;
    for (std::shared_ptr<const DataFile>& file : part.files) {
      const std::int64_t rows = file->group_starts.back();
      if (rows > INT64_MAX / 2 - first_row)
        throw DataError(file->name, ": the footer claims an impossible number of rows.");
      if (rows > 0) file = std::make_shared<HoldoutFile>(file, holdout, first_row);
      first_row += rows;
    }
  }
  return parts;
}

}  // namespace headrace
