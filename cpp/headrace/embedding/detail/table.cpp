#include "headrace/embedding/detail/table.h"

#include <algorithm>
#include <array>
#include <new>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/embedding/detail/admission.h"
#include "headrace/embedding/detail/candidates.h"
#include "headrace/kernels/detail/blocks.h"

namespace headrace {
namespace {

constexpr std::size_t kAhead = 16;

// Calls `visit(i)` for each id without a row, having asked `index` for its bucket in good time.
template <class Visit>
void for_missing(std::span<const std::int64_t> ids, std::span<const RowNumber> rows,
                 const IdIndex& index, const Visit& visit) {
  std::array<std::size_t, 2 * kAhead> missing;
  for (std::size_t next = 0; next < ids.size();) {
    std::size_t count = 0;
    for (; next < ids.size() && count < missing.size(); ++next) {
      missing[count] = next;
      count += rows[next] == kNoRow ? 1 : 0;
    }
    for (const std::size_t i : std::span(missing).first(count)) index.prefetch(ids[i]);
    for (const std::size_t i : std::span(missing).first(count)) visit(i);
  }
}

// Writes the weights of the first `count` rows, and asks for `wanted_bytes` of those that follow.
void load_rows(RowFormat format, std::span<const std::byte* const> rows, std::size_t count,
               std::size_t wanted_bytes, float* out) {
  with_best_isa([=] {
    with_dim(format.dim, [=](auto dim) {
      float* weights = out;
      for (std::size_t i = 0; i < count; ++i, weights += dim) {
        if (i + kAhead < rows.size()) prefetch(rows[i + kAhead], wanted_bytes);
        if (format.precision != Precision::kFloat32) {
          format.load_weights(rows[i], weights);
          continue;
        }
        const auto* stored = reinterpret_cast<const float*>(rows[i]);
        for_blocks(dim, [=](std::size_t start, auto size) {
          Block<size>(stored + start).store(weights + start);
        });
      }
    });
  });
}

void gather_widened(const MappedRows& mapped, RowFormat format, std::span<const RowNumber> rows,
                    float* out) {
  std::vector<std::byte> whole(format.weight_bytes());
  for (std::size_t i = 0; i < rows.size(); ++i, out += format.dim) {
    if (i + kAhead < rows.size() && rows[i + kAhead] != kNoRow)
      __builtin_prefetch(mapped[rows[i + kAhead]]);
    if (rows[i] == kNoRow) {
      std::fill_n(out, format.dim, 0.0F);
    } else {
      mapped.copy_row(rows[i], whole.data());
      format.load_weights(whole.data(), out);
    }
  }
}

}  // namespace

Table::Table(TableConfig settings, std::uint64_t seed, std::unique_ptr<const MappedRows> mapped)
    : AnyTable(std::move(settings), seed),
      mapped_(std::move(mapped)),
      rows_(format().bytes(),
            config().spill_folder ? Mapping::in_folder(*config().spill_folder) : Mapping()),
      zero_row_(format().bytes()) {}

TableStats Table::stats() const {
  const std::size_t own_bytes = rows_.extent() * (format().bytes() + (knows_changes() ? 1 : 0));
  const std::size_t key_bytes =
      rows_.extent() * ((keeps_ages() ? 4 : 0) + (keeps_counts() ? 4 : 0)) + keys_->index.bytes() +
      keys_->metadata.candidates.bytes() + by_age_.bytes() + by_frequency_.bytes();
  const std::size_t bytes = mapped_ ? mapped_->bytes() + size() * format().weight_bytes()
                                    : own_bytes + (leader_ == nullptr ? key_bytes : 0);
  TableStats stats = common_stats();
  stats.device_bytes = cache_ ? static_cast<std::int64_t>(cache_->device_bytes()) : 0;
  stats.bytes += static_cast<std::int64_t>(bytes) + stats.device_bytes;
  stats.admissions = keys_->metadata.admissions;
  stats.evictions = keys_->metadata.evictions;
  return stats;
}

std::vector<std::int64_t> Table::ids() const {
  std::vector<std::int64_t> ids;
  ids.reserve(size());
  for_each([&](std::int64_t id, RowNumber) { ids.push_back(id); });
  return ids;
}

void Table::read(std::span<const std::int64_t> ids, float* weights, int threads) const {
  constexpr std::size_t kChunk = 8192;
  parallel_for(cache_ ? 1 : threads, ceil_div(ids.size(), kChunk), [&](std::size_t chunk) {
    const std::size_t first = chunk * kChunk;
    std::vector<RowNumber> rows(std::min(kChunk, ids.size() - first));
    find(ids.subspan(first, rows.size()), rows);
    if (cache_) cache_->write_back(rows);
    gather(rows, /*averaged=*/true, weights + first * format().dim);
  });
}

std::shared_ptr<const Table> Table::on_host(bool /*only_changes*/) {
  if (cache_) cache_->write_back_all();
  return {std::shared_ptr<void>(), this};
}

void Table::require_writable() const {
  if (mapped_) {
    throw ConfigError("table \"", config().name, "\" was opened read-only. Load it to change it.");
  }
}

void Table::find(std::span<const std::int64_t> ids, std::span<RowNumber> rows) const {
  count_work(ids.size());
  if (mapped_) {
    mapped_->find(ids, rows);
  } else {
    keys_->index.find(ids, rows);
  }
}

void Table::gather(std::span<const RowNumber> rows, bool averaged, float* out) const {
  count_work(rows.size());
  const RowFormat format = this->format();
  if (mapped_ && mapped_->has_short_rows()) {
    gather_widened(*mapped_, format, rows, out);
    return;
  }
  const std::size_t wanted_bytes = !is_lazy() ? format.weight_bytes()
                                   : averaged
                                       ? format.bytes()
                                       : format.state_offset() + kProximalAverage * sizeof(float);
  // In runs that stay in the nearest cache between the two passes.
  constexpr std::size_t kRun = 256;
  std::array<const std::byte*, kRun + kAhead> addresses;
  std::array<const float*, kRun> states;
  for (std::size_t first = 0; first < rows.size(); first += kRun) {
    const std::size_t count = std::min(kRun, rows.size() - first);
    const std::size_t known = std::min(addresses.size(), rows.size() - first);
    locate(rows.subspan(first, known), addresses.data());
    for (std::size_t i = 0; first == 0 && i < std::min(kAhead, known); ++i)
      prefetch(addresses[i], wanted_bytes);
    float* weights = out + first * format.dim;
    load_rows(format, {addresses.data(), known}, count, wanted_bytes, weights);
    if (!is_lazy()) continue;
    for (std::size_t i = 0; i < count; ++i)
      states[i] = reinterpret_cast<const float*>(addresses[i] + format.state_offset());
    catch_up(proximal(), averaged, format.dim, {states.data(), count}, weights);
  }
}

void Table::locate(std::span<const RowNumber> rows, const std::byte** addresses) const {
  const std::byte* zeros = zero_row_.data();
  if (mapped_) {
    for (const RowNumber row : rows) *addresses++ = row == kNoRow ? zeros : (*mapped_)[row];
    return;
  }
  // Which ids have a row cannot be predicted, so this must not be a branch.
  const std::array<const std::byte*, 2> bases{zeros, rows_[0]};
  const std::size_t bytes = format().bytes();
  for (const RowNumber row : rows) {
    const auto exists = static_cast<std::size_t>(row != kNoRow);
    *addresses++ = bases[exists] + exists * row * bytes;
  }
}

void Table::admit(std::span<const Request> requests, std::int64_t step) {
  const TableRequests own{this, {requests.begin(), requests.end()}};
  admit_all({&own, 1}, step, 1);
}

// Returns the id's row if it has one. There must be room.
RowNumber Table::add_row(std::int64_t id, std::int64_t step) {
  RowNumber& row = keys_->index.find_or_insert(id, kNoRow);
  if (row != kNoRow) return row;
  row = allocate_row(id, step);
  keys_->metadata.candidates.erase(id);
  start_row(row);
  return row;
}

RowNumber Table::allocate_row(std::int64_t id, std::int64_t step) {
  const RowNumber row = rows_.allocate();
  for (Table* follower : followers_) follower->rows_.allocate();
  if (keeps_ages()) {
    keys_->metadata.last_steps[row] = static_cast<std::uint32_t>(step);
    by_age_.add({keys_->metadata.last_steps[row], id});
  }
  if (keeps_counts()) {
    keys_->metadata.counts[row] = 0;
    by_frequency_.add({eviction_score(row), id});
  }
  return row;
}

void Table::start_row(RowNumber row) {
  if (format().state_size > 0) {
    initialize_state(config().optimizer, format().dim, writable_state(row));
  }
  note_change(row);
}

void Table::update(std::span<const std::int64_t> ids, std::span<const RowNumber> rows,
                   const float* gradients, UpdateStep step) {
  count_work(rows.size());
  step.run_steps = run_steps();
  if (knows_changes()) {
    for (const RowNumber row : rows) {
      if (row != kNoRow) note_change(row);
    }
  }
  if (format().precision != Precision::kFloat32) {
    update_rounded(ids, rows, gradients, step);
    return;
  }
  const std::size_t dim = format().dim;
  std::array<std::uint32_t, 1024> present;
  std::array<RowUpdate, present.size()> updates;
  for (std::size_t next = 0; next < rows.size();) {
    std::size_t count = 0;
    for (; next < rows.size() && count < present.size(); ++next) {
      present[count] = static_cast<std::uint32_t>(next);
      count += rows[next] != kNoRow ? 1 : 0;
    }
    for (std::size_t i = 0; i < count; ++i) {
      auto* weights = reinterpret_cast<float*>(rows_[rows[present[i]]]);
      updates[i] = {weights, weights + dim, gradients + present[i] * dim};
    }
    update_rows(config().optimizer, step, dim, {updates.data(), count});
  }
}

void Table::update_rounded(std::span<const std::int64_t> ids, std::span<const RowNumber> rows,
                           const float* gradients, UpdateStep step) {
  const std::size_t dim = format().dim;
  const std::uint64_t step_key = rounding_key(step.number);
  std::array<RowUpdate, 2 * kAhead> updates;
  std::array<std::size_t, 2 * kAhead> indices;
  // The kernel prefetches a whole row's worth from each start.
  std::vector<float> weights((updates.size() + 2) * dim + 2);
  for (std::size_t next = 0; next < rows.size();) {
    std::size_t count = 0;
    for (; next < rows.size() && count < updates.size(); ++next) {
      if (rows[next] == kNoRow) continue;
      prefetch(rows_[rows[next]], format().bytes());
      indices[count++] = next;
    }
    for (std::size_t i = 0; i < count; ++i) {
      std::byte* stored = rows_[rows[indices[i]]];
      updates[i] = {&weights[i * dim], reinterpret_cast<float*>(stored + format().state_offset()),
                    gradients + indices[i] * dim};
      format().load_weights(stored, updates[i].weights);
    }
    update_rows(config().optimizer, step, dim, {updates.data(), count});
    for (std::size_t i = 0; i < count; ++i) {
      format().store_weights(updates[i].weights, rows_[rows[indices[i]]],
                             combine(step_key, static_cast<std::uint64_t>(ids[indices[i]])));
    }
  }
}

std::uint64_t Table::eviction_score(RowNumber row) const {
  return (keeps_counts() ? std::uint64_t{keys_->metadata.counts[row]} << 32 : 0) |
         keys_->metadata.last_steps[row];
}

void Table::evict_lowest(std::size_t count) {
  const auto score = [this](RowNumber row) { return eviction_score(row); };
  for (; count > 0; --count) {
    const std::int64_t id =
        (keeps_counts() ? by_frequency_ : by_age_).pop(keys_->index, score, UINT64_MAX).value();
    evict_ids({&id, 1});
  }
}

void Table::drop_used_until(std::uint32_t step) {
  const auto age = [this](RowNumber row) { return std::uint64_t{keys_->metadata.last_steps[row]}; };
  while (const std::optional<std::int64_t> id = by_age_.pop(keys_->index, age, step))
    evict_ids({&*id, 1});
}

std::vector<EvictionQueue::Entry> Table::eviction_candidates(std::size_t count) {
  if (!keeps_ages()) return {};
  const auto score = [this](RowNumber row) { return eviction_score(row); };
  return (keeps_counts() ? by_frequency_ : by_age_).lowest(keys_->index, score, count);
}

void Table::evict_ids(std::span<const std::int64_t> ids) {
  for (const std::int64_t id : ids) keys_->metadata.evictions += remove(id) ? 1 : 0;
}

std::vector<std::int64_t> Table::candidate_histogram() const {
  return count_histogram(keys_->metadata.candidates);
}

bool Table::prune_with(std::span<const std::int64_t> histogram, std::uint64_t key) {
  return prune_candidates(keys_->metadata.candidates, histogram, candidate_limit(), key);
}

bool Table::remove(std::int64_t id) {
  const RowNumber row = keys_->index.find(id);
  if (row == kNoRow) return false;
  note_removal(id, size());
  for (Table* follower : followers_) follower->note_removal(id, size());
  keys_->index.erase(id);
  if (cache_) cache_->forget(row);
  rows_.free(row);
  for (Table* follower : followers_) follower->rows_.free(row);
  return true;
}

void Table::create(std::span<const std::int64_t> ids, std::span<RowNumber> rows,
                   std::int64_t step) {
  require_writable();
  keys_->index.find(ids, rows);
  const auto missing = static_cast<std::size_t>(std::ranges::count(rows, kNoRow));
  if (missing == 0) return;
  separate();
  reserve(size() + missing);
  for_missing(ids, rows, keys_->index, [&](std::size_t i) { rows[i] = add_row(ids[i], step); });
}

void Table::write(std::span<const std::int64_t> ids, const float* weights, std::int64_t step) {
  std::vector<RowNumber> rows(ids.size());
  create(ids, rows, step);
  if (cache_) cache_->write_back(rows);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (i + kAhead < rows.size()) prefetch(rows_[rows[i + kAhead]], format().weight_bytes());
    format().store_weights(weights + i * format().dim, rows_[rows[i]]);
    if (is_lazy()) writable_state(rows[i])[kProximalStep] = 0;
    note_change(rows[i]);
  }
  if (cache_) cache_->reload(rows);
}

std::size_t Table::erase(std::span<const std::int64_t> ids) {
  require_writable();
  separate();
  const std::size_t before = size();
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (i + kAhead < ids.size()) keys_->index.prefetch(ids[i + kAhead]);
    if (!remove(ids[i])) keys_->metadata.candidates.erase(ids[i]);
  }
  return before - size();
}

void Table::reserve(std::size_t rows) {
  if (rows >= kNoRow) {
    throw CapacityError("table \"", config().name, "\" cannot hold more than ", kNoRow - 1,
                        " rows on one worker. Set max_rows or admit_after.");
  }
  try {
    rows_.reserve(rows);
    if (keeps_ages()) keys_->metadata.last_steps.reserve(rows_.capacity());
    if (keeps_counts()) keys_->metadata.counts.reserve(rows_.capacity());
    if (knows_changes()) changed_.reserve(rows_.capacity());
    keys_->index.reserve(rows);
  } catch (const std::bad_alloc&) {
    out_of_memory();
  }
  for (Table* follower : followers_) follower->reserve(rows);
}

void Table::out_of_memory() const {
  throw CapacityError("table \"", config().name, "\" ran out of memory",
                      config().spill_folder ? " or of disk space" : "", " at ", size(), " rows (",
                      stats().bytes >> 20, " MiB). Set max_rows, ttl_steps or admit_after, store ",
                      "rows as float16, or give it a spill_folder with room.");
}

void Table::track_changes_since(const MappedRows& older) {
  require_writable();
  std::vector<bool> is_same(rows_.extent());
  std::vector<std::int64_t> gone;
  std::vector<std::byte> before(format().weight_bytes());
  older.for_each([&](std::int64_t id, RowNumber old_row) {
    const RowNumber row = keys_->index.find(id);
    if (row == kNoRow) {
      gone.push_back(id);
      return;
    }
    older.copy_row(old_row, before.data());
    is_same[row] = std::equal(before.begin(), before.end(), rows_[row]);
  });
  if (std::ranges::find(is_same, true) == is_same.end()) return;
  track_changes();
  for (RowNumber row = 0; row < is_same.size(); ++row) {
    if (!is_same[row]) note_change(row);
  }
  // They are in memory already, so no number of them is too many to keep.
  for (const std::int64_t id : gone) note_removal(id, SIZE_MAX);
}

void Table::clear_changes() {
  if (cache_) cache_->write_back_all();
  changed_ = {};
  changed_.reserve(rows_.capacity());
}

}  // namespace headrace
