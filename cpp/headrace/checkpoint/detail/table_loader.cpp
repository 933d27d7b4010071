#include "headrace/checkpoint/detail/table_loader.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/error.h"
#include "headrace/checkpoint/detail/part_file.h"
#include "headrace/kernels/detail/update.h"

namespace headrace {
namespace {

template <class T>
std::vector<T> read_array(PartReader& file, std::size_t count) {
  std::vector<T> values(count);
  file.read_into(std::as_writable_bytes(std::span(values)));
  return values;
}

// Ids are in the order of their hashes, so those of one worker lie together.
std::span<const std::int64_t> owned(std::span<const std::int64_t> ids, Shard shard) {
  return std::ranges::equal_range(ids, shard.rank, {},
                                  [shard](std::int64_t id) { return shard.owner_of(id); });
}

// Ids in order, within ranges that do not overlap, are distinct.
std::vector<std::int64_t> read_ids(PartReader& file, const SavedPart& part, std::size_t count) {
  std::vector<std::int64_t> ids = read_array<std::int64_t>(file, count);
  if (!ids.empty() &&
      (hash_id(ids.front()) < part.first_hash || hash_id(ids.back()) > part.last_hash ||
       std::ranges::adjacent_find(ids, std::greater_equal{},
                                  [](std::int64_t id) { return hash_id(id); }) != ids.end())) {
    file.finish();
    file.altered("its ids are out of order");
  }
  return ids;
}

struct Candidates {
  std::vector<std::int64_t> ids;
  std::vector<std::uint32_t> counts;
};

Candidates read_candidates(PartReader& file, const SavedPart& part, Shard shard) {
  const std::vector<std::int64_t> all = read_ids(file, part, part.candidates);
  const auto counts = read_array<std::uint32_t>(file, part.candidates);
  const std::span<const std::int64_t> ids = owned(all, shard);
  Candidates own{{ids.begin(), ids.end()}, {}};
  for (const std::uint32_t count : std::span(counts).subspan(ids.data() - all.data(), ids.size()))
    own.counts.push_back(std::min(count, kNoRow - 1));
  return own;
}

}  // namespace

TableLoader::TableLoader(std::unique_ptr<Table> table, Shard shard, std::span<const Snapshot> chain,
                         std::size_t index, PartReadOptions options)
    : table_(std::move(table)), shard_(shard), index_(index), options_(options) {
  std::size_t base = chain.size() - 1;
  while (base > 0 && !chain[base].tables[index].complete) --base;
  chain_ = chain.subspan(base);
  const SavedTable& saved = chain[base].tables[index];
  if (!saved.complete)
    throw CheckpointError(chain[base].folder, " is a delta, and its parent is needed too.");

  std::size_t rows = 0;
  std::size_t candidates = 0;
  for (const SavedPart& part : saved.parts) {
    if (!shard.overlaps(part.first_hash, part.last_hash)) continue;
    if (part.first_hash > part.last_hash ||
        (!parts_.empty() && parts_.back().saved->last_hash >= part.first_hash)) {
      throw CheckpointError(chain[base].folder, ": the parts of table \"", saved.name,
                            "\" are out of order.");
    }
    parts_.push_back(measure(part, rows));
    rows += parts_.back().rows;
    candidates += parts_.back().candidates;
  }
  row_index_ = &table_->allocate_for_loading(rows);
  if (takes_candidates(chain[base])) table_->metadata().candidates.reserve(candidates);
}

TableLoader::Part TableLoader::measure(const SavedPart& part, std::size_t first_row) const {
  if (scale_to(part.first_hash, shard_.workers) == scale_to(part.last_hash, shard_.workers))
    return {&part, first_row, part.rows, part.candidates};
  PartReader file(chain_.front().folder, chain_.front().tables[index_], part);
  read_ids(file, part, part.removed);
  const std::size_t rows = owned(read_ids(file, part, part.rows), shard_).size();
  return {&part, first_row, rows, owned(read_ids(file, part, part.candidates), shard_).size()};
}

// Every snapshot lists all candidates, so only the last one's count.
bool TableLoader::takes_candidates(const Snapshot& snapshot) const {
  return &snapshot == &chain_.back() && table_->config().admit_after > 1 &&
         !table_->config().frozen;
}

bool TableLoader::takes_state(const PartReader& file) const {
  const RowFormat& from = file.layout().format;
  const RowFormat& to = table_->format();
  return options_.optimizer_state && from.state_size > 0 && to.state_size > 0 && from.dim == to.dim;
}

void TableLoader::load_part(std::size_t number) {
  Part& part = parts_[number];
  Table& table = *table_;
  const Snapshot& snapshot = chain_.front();
  const SavedTable& saved = snapshot.tables[index_];
  PartReader file(snapshot.folder, saved, *part.saved);
  read_ids(file, *part.saved, part.saved->removed);
  const std::vector<std::int64_t> all_ids = read_ids(file, *part.saved, part.saved->rows);
  const std::span<const std::int64_t> ids = owned(all_ids, shard_);
  const Candidates candidates = read_candidates(file, *part.saved, shard_);
  if (ids.size() != part.rows || candidates.ids.size() != part.candidates)
    file.altered("it changed while it was read");

  std::vector<RowNumber> rows(ids.size());
  std::iota(rows.begin(), rows.end(), static_cast<RowNumber>(part.first_row));
  if (table.format().state_size > 0 && !takes_state(file)) {
    for (const RowNumber row : rows)
      initialize_state(table.config().optimizer, table.format().dim, table.writable_state(row));
  }
  if (table.keeps_ages() && !saved.has_ages) {
    for (const RowNumber row : rows)
      table.metadata().last_steps[row] = static_cast<std::uint32_t>(snapshot.steps);
  }
  for (const std::size_t i : row_index_->insert_new(ids, rows))
    part.left_rows.emplace_back(ids[i], rows[i]);
  if (takes_candidates(snapshot)) {
    for (const std::size_t i :
         table.metadata().candidates.insert_new(candidates.ids, candidates.counts))
      part.left_candidates.emplace_back(candidates.ids[i], candidates.counts[i]);
  }
  read_rows(file, saved, *part.saved, static_cast<std::size_t>(ids.data() - all_ids.data()), rows);
}

std::unique_ptr<Table> TableLoader::finish() {
  Table::RowMetadata& metadata = table_->metadata();
  for (const Part& part : parts_) {
    for (const auto& [id, row] : part.left_rows) row_index_->find_or_insert(id, row);
    for (const auto& [id, count] : part.left_candidates)
      metadata.candidates.find_or_insert(id, count);
  }
  const SavedTable& last = chain_.back().tables[index_];
  const bool begins_run = last.proximal && (options_.widen || !options_.optimizer_state);
  if (last.proximal && !begins_run) table_->set_run_steps(last.proximal->steps);
  for (const Snapshot& snapshot : chain_.subspan(1)) {
    for (const SavedPart& part : snapshot.tables[index_].parts) {
      if (shard_.overlaps(part.first_hash, part.last_hash)) apply_delta(snapshot, part);
    }
  }
  metadata.admissions = shard_.rank == 0 ? last.admissions : 0;
  metadata.evictions = shard_.rank == 0 ? last.evictions : 0;
  // A delta only makes sense on top of exactly what the files hold.
  if (options_.optimizer_state && !begins_run && last.precision == table_->config().precision &&
      last.dim == table_->format().dim)
    table_->track_changes();
  return std::move(table_);
}

void TableLoader::apply_delta(const Snapshot& snapshot, const SavedPart& part) {
  const SavedTable& saved = snapshot.tables[index_];
  PartReader file(snapshot.folder, saved, part);
  table_->erase(owned(read_ids(file, part, part.removed), shard_));
  const std::vector<std::int64_t> all_ids = read_ids(file, part, part.rows);
  const std::span<const std::int64_t> ids = owned(all_ids, shard_);
  std::vector<RowNumber> rows(ids.size());
  table_->create(ids, rows, snapshot.steps);
  const Candidates candidates = read_candidates(file, part, shard_);
  if (takes_candidates(snapshot)) {
    for (std::size_t i = 0; i < candidates.ids.size(); ++i)
      table_->metadata().candidates.find_or_insert(candidates.ids[i], candidates.counts[i]);
  }
  read_rows(file, saved, part, static_cast<std::size_t>(ids.data() - all_ids.data()), rows);
}

void TableLoader::read_rows(PartReader& file, const SavedTable& saved, const SavedPart& part,
                            std::size_t first, std::span<const RowNumber> rows) {
  Table& table = *table_;
  const SavedTable& newest = chain_.back().tables[index_];
  const RowFormat from = file.layout().format;
  const RowFormat to = table.format();
  const bool with_state = takes_state(file);
  Table::RowMetadata& metadata = table.metadata();
  // Calls `use(row, item)` on this worker's items of the next tensor, or only reads past them.
  const auto read_items = [&](std::size_t item_bytes, bool wanted, const auto& use) {
    if (item_bytes == 0) return;
    const std::size_t piece = ceil_div(std::size_t{256} << 10, item_bytes);
    for (std::size_t start = 0; start < part.rows; start += piece) {
      const std::size_t end = std::min<std::size_t>(start + piece, part.rows);
      const std::byte* data = file.next((end - start) * item_bytes);
      if (!wanted) continue;
      for (std::size_t i = std::max(start, first); i < std::min(end, first + rows.size()); ++i)
        use(rows[i - first], data + (i - start) * item_bytes);
    }
  };
  const auto into = [](RowArray<std::uint32_t>& array) {
    return [&array](RowNumber row, const std::byte* item) {
      array[row] = load_unaligned<std::uint32_t>(item);
    };
  };
  read_items(saved.has_ages ? 4 : 0, table.keeps_ages(), into(metadata.last_steps));
  read_items(saved.has_counts ? 4 : 0, table.keeps_counts(), into(metadata.counts));
  std::vector<float> weights(to.dim);
  std::vector<std::byte> rounded(from.weight_bytes());
  // Lazy rows that have had a gradient take their weights from their saved state.
  std::vector<bool> has_weights(saved.proximal ? part.rows : 0);
  std::size_t index = 0;
  read_items(from.state_bytes(), with_state || saved.proximal,
             [&](RowNumber row, const std::byte* item) {
               if (with_state) copy_item(table.writable_state(row), item, to.state_bytes());
               if (!saved.proximal) return;
               const auto* state = reinterpret_cast<const float*>(item);
               const bool continues = with_state && !options_.widen;
               if (with_state && !continues) table.writable_state(row)[kProximalStep] = 0;
               has_weights[index++] = Proximal::last_step(state) != 0;
               if (!has_weights[index - 1]) return;
               std::copy_n(state + kProximalAverage + from.dim, from.dim, weights.begin());
               // The saved average is that of this part's own step, which later deltas may have
               // passed.
               if (!continues) {
                 catch_up(newest.proximal.value_or(*saved.proximal), /*averaged=*/true, from.dim,
                          {&state, 1}, weights.data());
                 // By way of the saved precision, so that a row converts to the same bytes now as
                 // after a later run that leaves it alone.
                 from.store_weights(weights.data(), rounded.data());
                 from.load_weights(rounded.data(), weights.data());
               }
               to.store_weights(weights.data(), table.writable_row(row));
             });
  index = 0;
  read_items(from.weight_bytes(), true, [&](RowNumber row, const std::byte* item) {
    if (saved.proximal && has_weights[index++]) return;
    if (from.precision == to.precision) {
      std::byte* stored = table.writable_row(row);
      copy_item(stored, item, from.weight_bytes());
      std::fill(stored + from.weight_bytes(), stored + to.weight_bytes(), std::byte{});
    } else {
      from.load_weights(item, weights.data());
      to.store_weights(weights.data(), table.writable_row(row));
    }
  });
  file.finish();
}

}  // namespace headrace
