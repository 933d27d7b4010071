#include "headrace/embedding/detail/any_table.h"

#include <algorithm>
#include <new>
#include <utility>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/hash.h"
#include "headrace/base/error.h"
#include "headrace/kernels/detail/update.h"

namespace headrace {
namespace {

constexpr std::int64_t kMaxCandidates = std::int64_t{1} << 24;
constexpr std::int64_t kMinCandidates = std::int64_t{1} << 20;
constexpr std::size_t kAlwaysKeptRemovals = std::size_t{1} << 16;

}  // namespace

AnyTable::AnyTable(TableConfig config, std::uint64_t seed)
    : config_(std::move(config)),
      key_(combine(seed, hash_text(config_.name))),
      pruning_key_(mix(seed)),
      format_{static_cast<std::size_t>(config_.dim), config_.precision,
              config_.frozen
                  ? 0
                  : state_size(config_.optimizer.kind, static_cast<std::size_t>(config_.dim))} {}

std::uint64_t AnyTable::rounding_key(std::int64_t step_number) const {
  return combine(~key_, static_cast<std::uint64_t>(step_number));
}

Proximal AnyTable::proximal() const { return proximal_of(config_.optimizer, run_steps_); }

void AnyTable::set_lr(double lr) {
  TableConfig changed = config_;
  changed.optimizer.lr = lr;
  validate(changed);
  config_.optimizer.lr = lr;
}

void AnyTable::count_lookups(std::size_t ids, std::size_t unknown) const {
  ids_looked_up_.fetch_add(ids, std::memory_order_relaxed);
  if (unknown > 0) ids_unknown_.fetch_add(unknown, std::memory_order_relaxed);
}

TableStats AnyTable::common_stats() const {
  return {.rows = static_cast<std::int64_t>(size()),
          .candidates = static_cast<std::int64_t>(num_candidates()),
          .bytes = static_cast<std::int64_t>(removed_.size() * sizeof(std::int64_t)),
          .ids_looked_up = static_cast<std::int64_t>(ids_looked_up_),
          .ids_unknown = static_cast<std::int64_t>(ids_unknown_)};
}

bool AnyTable::needs_eviction(std::int64_t step) const {
  return (!config_.frozen && step >= config_.ttl_steps.value_or(INT64_MAX)) || exceeds_limits(1);
}

bool AnyTable::exceeds_limits(std::size_t workers) const {
  if (config_.frozen) return false;
  return (config_.max_rows && std::cmp_greater(size() * workers, *config_.max_rows)) ||
         (config_.admit_after > 1 && num_candidates() * workers > candidate_limit());
}

std::size_t AnyTable::candidate_limit() const {
  const std::int64_t rows = std::min(config_.max_rows.value_or(INT64_MAX), kMaxCandidates / 4);
  return static_cast<std::size_t>(
      config_.max_candidates.value_or(std::max(4 * rows, kMinCandidates)));
}

void AnyTable::evict(std::int64_t step) {
  if (!needs_eviction(step)) return;
  try {
    expire(step);
    bool has_excess_candidates = num_candidates() > candidate_limit();
    const auto max_rows = static_cast<std::size_t>(config().max_rows.value_or(INT64_MAX));
    if (size() > max_rows) evict_lowest(size() - max_rows);
    for (std::uint64_t round = 0; has_excess_candidates; ++round) {
      has_excess_candidates = prune(candidate_histogram(), step, round);
    }
  } catch (const std::bad_alloc&) {
    out_of_memory();
  }
}

void AnyTable::expire(std::int64_t step) {
  if (config_.frozen || !config_.ttl_steps || step < *config_.ttl_steps) return;
  drop_used_until(static_cast<std::uint32_t>(step - *config_.ttl_steps));
}

bool AnyTable::prune(std::span<const std::int64_t> histogram, std::int64_t step,
                     std::uint64_t round) {
  return prune_with(histogram,
                    combine(combine(pruning_key_, static_cast<std::uint64_t>(step)), round));
}

void AnyTable::track_changes() {
  removed_ = std::vector<std::int64_t>();
  tracking_ = false;
  clear_changes();
  tracking_ = true;
}

void AnyTable::continue_changes(const AnyTable& other) {
  removed_ = other.removed_;
  tracking_ = other.tracking_;
}

void AnyTable::note_removal(std::int64_t id, std::size_t rows) {
  if (!tracking_) return;
  if (removed_.size() < std::max(kAlwaysKeptRemovals, rows / 8)) {
    removed_.push_back(id);
  } else {
    tracking_ = false;
    removed_ = std::vector<std::int64_t>();
  }
}

void map_ids(const TableConfig& config, std::span<const std::int64_t> ids, std::int64_t* mapped) {
  const std::int64_t rows = config.fixed_rows.value_or(1);
  for (const std::int64_t id : ids) {
    if (id >= 0 && id < rows) {
      *mapped++ = id;
    } else if (config.id_mapping == IdMapping::kHash) {
      const std::uint64_t hash = combine(0, static_cast<std::uint64_t>(id));
      *mapped++ = static_cast<std::int64_t>(scale_to(hash, static_cast<std::uint64_t>(rows)));
    } else if (config.id_mapping == IdMapping::kModulo) {
      *mapped++ = id % rows + (id % rows < 0 ? rows : 0);
    } else {
      throw DataError("table \"", config.name, "\" takes ids from 0 to ", rows - 1, ", but got ",
                      id, ". Raise fixed_rows, or choose another id_mapping.");
    }
  }
}

}  // namespace headrace
