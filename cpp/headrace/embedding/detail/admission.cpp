#include "headrace/embedding/detail/admission.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <new>
#include <numeric>

#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/kernels/detail/dedupe.h"
#include "headrace/kernels/detail/initialize.h"
#include "headrace/kernels/detail/partition.h"

namespace headrace {
namespace {

constexpr std::size_t kAhead = 16;

std::vector<std::size_t> sizes_of(std::span<const Table::Request> requests) {
  std::vector<std::size_t> sizes;
  for (const Table::Request& request : requests)
    sizes.push_back(request.missing > 0 ? request.ids.size() : 0);
  return sizes;
}

std::size_t count_missing(const TableRequests& table) {
  std::size_t missing = 0;
  for (const Table::Request& request : table.requests) missing += request.missing;
  return table.table->config().frozen ? 0 : missing;
}

}  // namespace

// Counts one table's ids that have no row, and gives rows to those that have earned one. The tasks
// of a phase may run side by side.
class Admission {
 public:
  enum class Phase : std::uint8_t { kReserve, kSort, kCount, kAllocate, kCreate, kFinish };
  static constexpr std::array kPhases = {Phase::kReserve,  Phase::kSort,   Phase::kCount,
                                         Phase::kAllocate, Phase::kCreate, Phase::kFinish};

  Admission(const TableRequests& asked, std::int64_t step, std::size_t parts)
      : table_(asked.table),
        requests_(asked.requests),
        missing_(count_missing(asked)),
        step_(step),
        partition_(sizes_of(requests_), parts),
        parts_(parts) {}

  std::size_t count_tasks(Phase phase) const {
    if (phase == Phase::kSort) return partition_.num_blocks();
    return phase == Phase::kCount || phase == Phase::kCreate ? parts_.size() : 1;
  }

  void run(Phase phase, std::size_t task) try {
    switch (phase) {
      case Phase::kReserve:
        return reserve();
      case Phase::kSort:
        return sort(task);
      case Phase::kCount:
        return count(task);
      case Phase::kAllocate:
        return allocate();
      case Phase::kCreate:
        return create(task);
      case Phase::kFinish:
        return finish();
    }
  } catch (const std::bad_alloc&) {
    table_->out_of_memory();
  }

  void run_all() {
    for (const Phase phase : kPhases) {
      for (std::size_t task = 0; task < count_tasks(phase); ++task) run(phase, task);
    }
  }

  // Notes the use of some rows. Other threads may be at the same rows, for another request.
  static void touch(Table& table, const Table::Request& request, std::size_t first, std::size_t end,
                    std::int64_t step) {
    count_work(end - first);
    const auto note_change = [](Table& each, RowNumber row) {
      if (each.knows_changes()) std::atomic_ref(each.changed_[row]).store(1, kRelaxed);
    };
    Table::RowMetadata& metadata = table.metadata();
    const bool counts = table.keeps_counts();
    for (std::size_t i = first; i < end; ++i) {
      if (i + kAhead < end && request.rows[i + kAhead] != kNoRow && counts)
        __builtin_prefetch(&metadata.counts[request.rows[i + kAhead]]);
      const RowNumber row = request.rows[i];
      if (row == kNoRow) continue;
      if (counts) {
        const std::atomic_ref count(metadata.counts[row]);
        std::uint32_t old = count.load(kRelaxed);
        while (!count.compare_exchange_weak(old, saturating_add(old, request.counts[i]), kRelaxed))
          continue;
      }
      std::atomic_ref(metadata.last_steps[row]).store(static_cast<std::uint32_t>(step), kRelaxed);
      note_change(table, row);
      for (Table* follower : table.followers_) note_change(*follower, row);
    }
  }

 private:
  static constexpr std::memory_order kRelaxed = std::memory_order_relaxed;

  struct Part {
    // Where each entry of the requests wants its row, and the index of its id.
    std::vector<RowNumber*> targets;
    std::vector<std::uint32_t> indices;
    // One of each per distinct id.
    std::vector<std::int64_t> ids;
    std::vector<std::uint32_t> counts;
    std::vector<RowNumber> rows;
    // Indices of ids: those that get a row, and those that IdIndex::Part did not cover.
    std::vector<std::uint32_t> earned;
    std::vector<std::uint32_t> deferred;
  };

  IdIndex& candidates() const { return table_->metadata().candidates; }
  bool is_counting() const { return table_->config().admit_after > 1; }

  void reserve() {
    table_->reserve(table_->size() + missing_);
    if (is_counting()) candidates().reserve(candidates().size() + missing_);
  }

  void sort(std::size_t block) {
    partition_.sort_block(
        block,
        [this](std::size_t list, std::size_t i) { return requests_[list].rows[i] == kNoRow; },
        [this](std::size_t list, std::size_t i) {
          return IdIndex::part_of(requests_[list].ids[i], parts_.size());
        });
  }

  // All occurrences count before any decision: an id may be in several requests.
  void collect(std::size_t number) {
    Part& part = parts_[number];
    const std::size_t size = partition_.size_of(number);
    part.targets.resize(size);
    part.indices.resize(size);
    part.ids.resize(size);
    part.counts.resize(size);
    std::size_t next = 0;
    partition_.for_each(number, [&, counting = is_counting()](std::size_t list, std::size_t i) {
      const Table::Request& request = requests_[list];
      part.targets[next] = &request.rows[i];
      part.ids[next] = request.ids[i];
      part.counts[next++] = counting ? request.counts[i] : 1;
    });
    if (requests_.size() == 1) return std::iota(part.indices.begin(), part.indices.end(), 0);
    std::vector<std::int64_t> distinct(size);
    distinct.resize(dedupe(part.ids, distinct.data(), part.indices.data()));
    std::vector<std::uint32_t> sums(distinct.size());
    for (std::size_t i = 0; i < size; ++i)
      sums[part.indices[i]] = saturating_add(sums[part.indices[i]], part.counts[i]);
    part.ids = std::move(distinct);
    part.counts = std::move(sums);
  }

  void count(std::size_t number) {
    collect(number);
    Part& part = parts_[number];
    count_work(2 * part.targets.size());
    const std::size_t size = part.ids.size();
    part.rows.assign(size, kNoRow);
    part.earned.reserve(size);
    part.deferred.reserve(size);
    if (!is_counting()) {
      part.earned.resize(size);
      return std::iota(part.earned.begin(), part.earned.end(), 0);
    }
    IdIndex::Part counts(candidates(), number, parts_.size());
    for (std::size_t i = 0; i < std::min(kAhead, size); ++i) candidates().prefetch(part.ids[i]);
    for (std::uint32_t i = 0; i < size; ++i) {
      if (i + kAhead < size) candidates().prefetch(part.ids[i + kAhead]);
      if (counts.covers(part.ids[i])) {
        count_id(counts, part, i);
      } else {
        part.deferred.push_back(i);
      }
    }
  }

  void count_id(IdIndex::Part& counts, Part& part, std::uint32_t i) const {
    std::uint32_t& count = counts.find_or_insert(part.ids[i], 0);
    count = saturating_add(count, part.counts[i]);
    if (count < table_->config().admit_after) return;
    counts.erase(part.ids[i]);
    part.earned.push_back(i);
  }

  void allocate() {
    IdIndex::Part counts(candidates(), 0, 1);
    for (Part& part : parts_) {
      count_work(part.deferred.size());
      for (const std::uint32_t i : part.deferred) count_id(counts, part, i);
      part.deferred.clear();
      for (const std::uint32_t i : part.earned)
        part.rows[i] = table_->allocate_row(part.ids[i], step_);
      table_->metadata().admissions += static_cast<std::int64_t>(part.earned.size());
    }
  }

  void create(std::size_t number) {
    Part& part = parts_[number];
    count_work(2 * part.earned.size());
    IdIndex& index = table_->keys_->index;
    IdIndex::Part rows(index, number, parts_.size());
    for (std::size_t next = 0; next < part.earned.size(); ++next) {
      if (next + kAhead < part.earned.size()) index.prefetch(part.ids[part.earned[next + kAhead]]);
      const std::uint32_t i = part.earned[next];
      if (rows.covers(part.ids[i])) {
        rows.find_or_insert(part.ids[i], part.rows[i]);
      } else {
        part.deferred.push_back(i);
      }
    }
    initialize(*table_, part);
    for (Table* follower : table_->followers_) initialize(*follower, part);
    for (std::size_t i = 0; i < part.targets.size(); ++i)
      *part.targets[i] = part.rows[part.indices[i]];
  }

  static void initialize(Table& table, const Part& part) {
    const RowFormat format = table.format();
    std::vector<float> rounded(format.precision == Precision::kFloat32 ? 0 : format.dim);
    for (const std::uint32_t i : part.earned) {
      const std::uint64_t key = combine(table.key(), static_cast<std::uint64_t>(part.ids[i]));
      std::byte* row = table.writable_row(part.rows[i]);
      float* weights = rounded.empty() ? reinterpret_cast<float*>(row) : rounded.data();
      initialize_row(table.config().initializer, key, {weights, format.dim});
      if (!rounded.empty()) format.store_weights(weights, row);
      table.start_row(part.rows[i]);
    }
  }

  void finish() {
    for (const Part& part : parts_) {
      count_work(part.deferred.size());
      for (const std::uint32_t i : part.deferred)
        table_->keys_->index.find_or_insert(part.ids[i], part.rows[i]);
    }
  }

  Table* table_;
  std::span<const Table::Request> requests_;
  std::size_t missing_;
  std::int64_t step_;
  Partition partition_;
  std::vector<Part> parts_;
};

namespace {

void admit_missing(std::span<const TableRequests> tables, std::int64_t step, int threads) {
  std::size_t all_missing = 0;
  for (const TableRequests& table : tables) all_missing += count_missing(table);
  std::vector<const TableRequests*> whole;
  std::vector<Admission> split;
  for (const TableRequests& table : tables) {
    const std::size_t missing = count_missing(table);
    if (const std::size_t parts = count_parts(missing, all_missing, threads); parts > 1) {
      split.emplace_back(table, step, parts);
    } else if (missing > 0) {
      whole.push_back(&table);
    }
  }
  parallel_for(threads, whole.size(),
               [&](std::size_t i) { Admission(*whole[i], step, 1).run_all(); });
  if (split.empty()) return;
  std::vector<std::size_t> tasks(split.size());
  for (const Admission::Phase phase : Admission::kPhases) {
    std::ranges::transform(split, tasks.begin(),
                           [phase](const Admission& each) { return each.count_tasks(phase); });
    parallel_for_each(threads, tasks,
                      [&](std::size_t i, std::size_t task) { split[i].run(phase, task); });
  }
}

}  // namespace

void admit_all(std::span<const TableRequests> tables, std::int64_t step, int threads) {
  admit_missing(tables, step, threads);
  std::vector<std::pair<Table*, const Table::Request*>> used;
  std::vector<std::size_t> sizes;
  for (const auto& [table, requests] : tables) {
    if (!table->keeps_ages()) continue;
    for (const Table::Request& request : requests) {
      used.emplace_back(table, &request);
      sizes.push_back(request.rows.size());
    }
  }
  if (used.empty()) return;
  parallel_ranges(threads, sizes, [&](std::size_t i, std::size_t first, std::size_t end) {
    Admission::touch(*used[i].first, *used[i].second, first, end, step);
  });
}

}  // namespace headrace
