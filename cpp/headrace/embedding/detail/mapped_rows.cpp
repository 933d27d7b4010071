#include "headrace/embedding/detail/mapped_rows.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <numeric>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/hash.h"
#include "headrace/base/error.h"

namespace headrace {
namespace {

// A level is merged into the one before it unless that is this many times as large.
constexpr std::size_t kLevelRatio = 4;

void require_numbers_for(std::size_t rows) {
  if (rows >= kNoRow) throw CheckpointError("it has more rows than one process can open");
}

[[noreturn]] void out_of_order() { throw CheckpointError("its ids are out of order"); }

// Finds places in a list of ids that is sorted by hash_id().
class Directory {
 public:
  Directory() = default;
  // `for_ids(visit)` calls `visit(id)` on each of the `size` ids.
  template <class ForIds>
  Directory(std::size_t size, const ForIds& for_ids) {
    require_numbers_for(size);
    starts_.resize(size / 4 + 2);
    bool is_first = true;
    std::uint64_t previous = 0;
    for_ids([&](std::int64_t id) {
      if (!std::exchange(is_first, false) && hash_id(id) <= previous) out_of_order();
      previous = hash_id(id);
      ++starts_[slot_of(id) + 1];
    });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  }

  std::size_t bytes() const { return starts_.size() * sizeof(RowNumber); }

  // Calls `found(i, place)` for each of `ids` that the list has. `id_at(place)` points into it.
  template <class IdAt, class Found>
  void find(std::span<const std::int64_t> ids, const IdAt& id_at, const Found& found) const {
    constexpr std::size_t kAhead = 8;
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (i + 2 * kAhead < ids.size()) {
        __builtin_prefetch(&starts_[slot_of(ids[i + 2 * kAhead])]);
        const RowNumber soon = starts_[slot_of(ids[i + kAhead])];
        if (soon < starts_.back()) __builtin_prefetch(id_at(soon));
      }
      const std::size_t slot = slot_of(ids[i]);
      RowNumber place = starts_[slot];
      while (place < starts_[slot + 1] && *id_at(place) != ids[i]) ++place;
      if (place < starts_[slot + 1]) found(i, place);
    }
  }

 private:
  std::size_t slot_of(std::int64_t id) const { return scale_to(hash_id(id), starts_.size() - 1); }

  // The first place of each equal range of hashes, and then the number of ids.
  std::vector<RowNumber> starts_;
};

// The rows of one file.
struct Source {
  std::shared_ptr<const void> owner;
  const std::byte* weights;
  std::size_t row_bytes;
};

struct Change {
  std::int64_t id;
  std::uint32_t source;
  // Among the source's rows, or kNoRow if the id was removed.
  RowNumber row;
};

// The newest state of the ids that some deltas name, sorted by hash_id().
struct Changes {
  std::vector<Change> list;
  std::vector<Source> sources;
};

std::uint64_t hash_of(const Change& change) { return hash_id(change.id); }

// Where both have an id, `newer` counts.
std::vector<Change> unite(const std::vector<Change>& newer, const std::vector<Change>& older) {
  std::vector<Change> all;
  all.reserve(newer.size() + older.size());
  std::ranges::set_union(newer, older, std::back_inserter(all), {}, hash_of, hash_of);
  return all;
}

Changes changes_of(std::vector<MappedRows::Part> parts, std::size_t row_bytes) {
  Changes changes;
  std::vector<Change> written;
  std::vector<Change> removed;
  for (MappedRows::Part& part : parts) {
    const auto source = static_cast<std::uint32_t>(changes.sources.size());
    for (RowNumber row = 0; row < part.ids.size(); ++row)
      written.push_back({part.ids[row], source, row});
    for (const std::int64_t id : part.removed) removed.push_back({id, source, kNoRow});
    changes.sources.push_back({std::move(part.owner), part.weights, row_bytes});
  }
  if (!std::ranges::is_sorted(written, {}, hash_of) ||
      !std::ranges::is_sorted(removed, {}, hash_of))
    out_of_order();
  changes.list = unite(written, removed);
  return changes;
}

Changes merged(Changes newer, const Changes& older) {
  for (Change& change : newer.list)
    change.source += static_cast<std::uint32_t>(older.sources.size());
  newer.sources.insert(newer.sources.begin(), older.sources.begin(), older.sources.end());
  return {unite(newer.list, older.list), std::move(newer.sources)};
}

// Lets go of the files whose rows have all been replaced.
void drop_unused_sources(Changes& changes) {
  constexpr std::uint32_t kUnused = UINT32_MAX;
  std::vector<std::uint32_t> numbers(changes.sources.size(), kUnused);
  std::vector<Source> used;
  for (Change& change : changes.list) {
    if (change.row == kNoRow) {
      change.source = 0;
      continue;
    }
    if (numbers[change.source] == kUnused) {
      numbers[change.source] = static_cast<std::uint32_t>(used.size());
      used.push_back(std::move(changes.sources[change.source]));
    }
    change.source = numbers[change.source];
  }
  changes.sources = std::move(used);
}

bool has_row(const MappedRows& rows, std::int64_t id) {
  RowNumber row = kNoRow;
  rows.find({&id, 1}, {&row, 1});
  return row != kNoRow;
}

}  // namespace

// The rows of the full save, which have the first numbers.
class MappedRows::Base {
 public:
  Base(std::vector<Part> parts, std::size_t row_bytes)
      : parts_(std::move(parts)), row_bytes_(row_bytes) {
    for (const Part& part : parts_) starts_.push_back(starts_.back() + part.ids.size());
    directory_ = Directory(size(), [this](const auto& visit) {
      for (const Part& part : parts_) std::ranges::for_each(part.ids, visit);
    });
  }

  std::size_t size() const { return starts_.back(); }
  std::size_t bytes() const { return directory_.bytes(); }
  std::size_t row_bytes() const { return row_bytes_; }
  const std::vector<Part>& parts() const { return parts_; }

  std::span<const std::byte> stored(RowNumber row) const {
    const std::size_t part = part_of(row);
    return {parts_[part].weights + (row - starts_[part]) * row_bytes_, row_bytes_};
  }

  void find(std::span<const std::int64_t> ids, std::span<RowNumber> rows) const {
    const auto id_at = [this](RowNumber row) {
      const std::size_t part = part_of(row);
      return &parts_[part].ids[row - starts_[part]];
    };
    std::ranges::fill(rows.first(ids.size()), kNoRow);
    directory_.find(ids, id_at, [rows](std::size_t i, RowNumber row) { rows[i] = row; });
  }

 private:
  std::size_t part_of(RowNumber row) const {
    return static_cast<std::size_t>(std::ranges::upper_bound(starts_, row) - starts_.begin() - 1);
  }

  std::vector<Part> parts_;
  std::size_t row_bytes_;
  std::vector<std::size_t> starts_{0};
  Directory directory_;
};

// The changes of one or more deltas. Their rows are numbered from `first`, in the list's order.
class MappedRows::Level {
 public:
  Level(Changes changes, std::size_t first) : changes_(std::move(changes)), first_(first) {
    drop_unused_sources(changes_);
    changes_.list.shrink_to_fit();
    require_numbers_for(end());
    directory_ = Directory(size(), [this](const auto& visit) {
      for (const Change& change : changes_.list) visit(change.id);
    });
  }

  const Changes& changes() const { return changes_; }
  std::size_t size() const { return changes_.list.size(); }
  std::size_t end() const { return first_ + size(); }
  std::size_t bytes() const { return size() * sizeof(Change) + directory_.bytes(); }

  std::span<const std::byte> stored(RowNumber row) const {
    const Change& change = changes_.list[row - first_];
    const Source& source = changes_.sources[change.source];
    return {source.weights + change.row * source.row_bytes, source.row_bytes};
  }

  // Changes only the rows of the ids that it knows.
  void correct(std::span<const std::int64_t> ids, std::span<RowNumber> rows) const {
    const Change* list = changes_.list.data();
    directory_.find(
        ids, [list](RowNumber place) { return &list[place].id; },
        [&](std::size_t i, RowNumber place) {
          rows[i] = list[place].row == kNoRow ? kNoRow : static_cast<RowNumber>(first_ + place);
        });
  }

 private:
  Changes changes_;
  std::size_t first_;
  Directory directory_;
};

MappedRows::MappedRows(std::vector<Part> parts, std::size_t row_bytes)
    : base_(std::make_shared<Base>(std::move(parts), row_bytes)),
      row_bytes_(row_bytes),
      size_(base_->size()) {}

MappedRows MappedRows::with_delta(std::vector<Part> parts, std::size_t row_bytes) const {
  if (row_bytes < row_bytes_) throw CheckpointError("its rows are shorter than its parent's");
  MappedRows next = *this;
  next.row_bytes_ = row_bytes;
  Changes changes = changes_of(std::move(parts), row_bytes);
  if (changes.list.empty()) return next;
  for (const Change& change : changes.list) {
    if (change.row != kNoRow) ++next.size_;
    if (has_row(*this, change.id)) --next.size_;
  }
  auto& levels = next.levels_;
  while (!levels.empty() && levels.back()->size() < kLevelRatio * changes.list.size()) {
    changes = merged(std::move(changes), levels.back()->changes());
    levels.pop_back();
  }
  // A removal is only worth keeping while it hides an older row.
  std::erase_if(changes.list, [&](const Change& change) {
    return change.row == kNoRow && !has_row(next, change.id);
  });
  const std::size_t first = levels.empty() ? base_->size() : levels.back()->end();
  levels.push_back(std::make_shared<Level>(std::move(changes), first));
  return next;
}

std::size_t MappedRows::bytes() const {
  std::size_t bytes = base_->bytes();
  for (const auto& level : levels_) bytes += level->bytes();
  return bytes;
}

void MappedRows::find(std::span<const std::int64_t> ids, std::span<RowNumber> rows) const {
  base_->find(ids, rows);
  for (const auto& level : levels_) level->correct(ids, rows);
}

bool MappedRows::has_short_rows() const { return base_->row_bytes() < row_bytes_; }

std::span<const std::byte> MappedRows::stored(RowNumber row) const {
  if (row < base_->size()) return base_->stored(row);
  auto level = levels_.begin();
  while (row >= (*level)->end()) ++level;
  return (*level)->stored(row);
}

void MappedRows::copy_row(RowNumber row, std::byte* out) const {
  std::fill(std::ranges::copy(stored(row), out).out, out + row_bytes_, std::byte{});
}

void MappedRows::for_each(const std::function<void(std::int64_t, RowNumber)>& visit) const {
  RowNumber next = 0;
  // Takes the ids of the next numbers, and skips those whose row is now another or none.
  const auto visit_current = [&](std::span<const std::int64_t> ids) {
    std::array<RowNumber, 256> rows;
    for (std::size_t first = 0; first < ids.size(); first += rows.size()) {
      const auto run = ids.subspan(first, std::min(rows.size(), ids.size() - first));
      std::iota(rows.begin(), rows.end(), next);
      for (const auto& level : levels_) level->correct(run, rows);
      for (std::size_t i = 0; i < run.size(); ++i, ++next) {
        if (rows[i] == next) visit(run[i], next);
      }
    }
  };
  for (const Part& part : base_->parts()) visit_current(part.ids);
  for (const auto& level : levels_) {
    std::vector<std::int64_t> ids;
    std::ranges::transform(level->changes().list, std::back_inserter(ids), &Change::id);
    visit_current(ids);
  }
}

}  // namespace headrace
