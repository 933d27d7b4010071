#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "headrace/base/detail/arithmetic.h"
#include "headrace/base/detail/hash.h"
#include "headrace/base/detail/isa.h"
#include "headrace/base/detail/thread_pool.h"
#include "headrace/checkpoint/detail/folder.h"
#include "headrace/checkpoint/detail/part_file.h"
#include "headrace/checkpoint/detail/snapshot.h"
#include "headrace/shard/detail/engine.h"

namespace headrace {
namespace {

constexpr std::size_t kPartBytes = std::size_t{256} << 20;
constexpr std::size_t kPartEntries = std::size_t{1} << 19;
// The index is in another order than the files, so each scan of it collects several parts. More
// scans would take less memory.
constexpr std::size_t kMaxScans = 6;
constexpr std::size_t kMaxPartsAtOnce = 16;
constexpr std::size_t kAhead = 32;

#pragma pack(push, 4)
struct Entry {
  std::int64_t id;
  /// A row number or a count.
  std::uint32_t value;
};
#pragma pack(pop)
using Entries = std::vector<Entry>;

// The entries of one part, as one list from each task that scanned for them.
using Scanned = std::vector<Entries>;

// Hashes are uniform, so a radix sort on their leading bits leaves few neighbours to put in order.
Entries sort_by_hash(Scanned lists, std::size_t parts) {
  constexpr std::size_t kBits = 11;
  constexpr std::size_t kDigits = std::size_t{1} << kBits;
  const auto hash_of = [](const Entry& entry) { return hash_id(entry.id); };
  const auto key_of = [&](const Entry& entry) {
    return hash_of(entry) * parts >> (64 - 2 * kBits);
  };
  std::size_t size = 0;
  for (const Entries& list : lists) size += list.size();
  if (size < kDigits / 4) {
    Entries few;
    for (const Entries& list : lists) few.insert(few.end(), list.begin(), list.end());
    std::ranges::sort(few, {}, hash_of);
    return few;
  }
  std::array<std::uint32_t, kDigits> low{};
  std::array<std::uint32_t, kDigits> high{};
  for (const Entries& list : lists) {
    for (const Entry& entry : list) {
      const std::size_t key = key_of(entry);
      ++low[key % kDigits];
      ++high[key / kDigits];
    }
  }
  std::exclusive_scan(low.begin(), low.end(), low.begin(), 0U);
  std::exclusive_scan(high.begin(), high.end(), high.begin(), 0U);
  Entries by_low(size);
  for (const Entries& list : lists) {
    for (const Entry& entry : list) by_low[low[key_of(entry) % kDigits]++] = entry;
  }
  lists.clear();
  Entries sorted(size);
  for (const Entry& entry : by_low) sorted[high[key_of(entry) / kDigits]++] = entry;
  for (auto end = sorted.begin();
       (end = std::ranges::is_sorted_until(end, sorted.end(), {}, hash_of)) != sorted.end();) {
    const std::size_t key = key_of(*end);
    auto start = end;
    while (start != sorted.begin() && key_of(start[-1]) == key) --start;
    while (end != sorted.end() && key_of(*end) == key) ++end;
    std::ranges::sort(start, end, {}, hash_of);
  }
  return sorted;
}

// `count` parts from `first` on, among `all` equal ranges of hashes.
struct PartRange {
  std::size_t first;
  std::size_t count;
  std::size_t all;

  // At least `count` for an id of another part.
  std::size_t part_of(std::int64_t id) const { return scale_to(hash_id(id), all) - first; }
  void add(Entry entry, std::vector<Scanned>& parts) const {
    if (part_of(entry.id) < count) parts[part_of(entry.id)].front().push_back(entry);
  }
};

// For each part in `range`, the entries of `index` whose value is `wanted`.
template <class Wanted>
std::vector<Scanned> scan(const IdIndex& index, PartRange range, int threads,
                          const Wanted& wanted) {
  constexpr std::size_t kMinTaskSlices = 64;
  const std::size_t slices = index.num_slices();
  const std::size_t tasks =
      std::min(ceil_div(slices, kMinTaskSlices), static_cast<std::size_t>(threads));
  std::vector<Scanned> parts(range.count, Scanned(tasks));
  parallel_for(threads, tasks, [&, range](std::size_t task) {
    std::vector<Entries> own(range.count);
    // Pages that stay unused cost nothing.
    for (Entries& list : own) list.reserve(std::min(index.size(), 2 * kPartEntries) / tasks);
    std::array<std::int64_t, IdIndex::kMaxPerSlice> ids;
    std::array<std::uint32_t, IdIndex::kMaxPerSlice> values;
    for (std::size_t slice = slices * task / tasks; slice < slices * (task + 1) / tasks; ++slice) {
      const std::size_t size = index.copy_slice(slice, ids.data(), values.data());
      std::size_t kept = 0;
      for (std::size_t i = 0; i < size; ++i) {
        const std::int64_t id = ids[i];
        ids[kept] = id;
        values[kept] = values[i];
        kept += range.part_of(id) < range.count ? 1 : 0;
      }
      for (std::size_t i = 0; i < kept; ++i) {
        if (wanted(values[i])) own[range.part_of(ids[i])].push_back({ids[i], values[i]});
      }
    }
    for (std::size_t part = 0; part < range.count; ++part) parts[part][task] = std::move(own[part]);
  });
  return parts;
}

struct PartEntries {
  Entries rows;
  Entries candidates;
  Entries removed;
};

class TableWriter {
 public:
  TableWriter(std::shared_ptr<const Table> written, Shard shard, std::string folder,
              const std::string& prefix, bool delta)
      : table_(std::move(written)), shard_(shard), folder_(std::move(folder)) {
    const Table& table = *table_;
    const TableConfig& config = table.config();
    saved_ = {.name = config.name,
              .dim = static_cast<std::uint32_t>(config.dim),
              .precision = config.precision,
              .optimizer = config.optimizer.kind,
              .has_state = !config.frozen,
              .has_ages = table.keeps_ages(),
              .has_counts = table.keeps_counts(),
              .complete = !delta || !table.knows_changes(),
              .admissions = table.metadata().admissions,
              .evictions = table.metadata().evictions,
              .parts = {}};
    if (table.is_lazy()) saved_.proximal = table.proximal();
    rows_ = saved_.complete ? table.size() : 0;
    if (!saved_.complete) for_rows([this](std::int64_t, RowNumber) { ++rows_; });
    const std::size_t others =
        table.metadata().candidates.size() + (saved_.complete ? 0 : table.removed().size());
    const std::size_t parts = std::max(ceil_div(rows_ * table.format().bytes(), kPartBytes),
                                       ceil_div(rows_ + others, kPartEntries));
    const auto first_hash = [all = parts * shard.workers,
                             before = parts * shard.rank](std::size_t part) {
      return static_cast<std::uint64_t>(
          ((static_cast<__uint128_t>(before + part) << 64) + all - 1) / all);
    };
    for (std::size_t part = 0; part < parts; ++part) {
      saved_.parts.push_back({.file = prefix + "-" + std::to_string(part) + ".safetensors",
                              .first_hash = first_hash(part),
                              .last_hash = first_hash(part + 1) - 1});
    }
  }

  std::size_t num_parts() const { return saved_.parts.size(); }
  const SavedTable& saved() const { return saved_; }

  // Another worker writes this table.
  void leave_out() {
    saved_.parts.clear();
    saved_.admissions = saved_.evictions = 0;
  }

  void write(int threads) {
    const std::size_t at_once = std::min(kMaxPartsAtOnce, static_cast<std::size_t>(threads));
    const std::size_t per_scan = round_up(ceil_div(num_parts(), kMaxScans), at_once);
    const std::size_t all = num_parts() * shard_.workers;
    for (std::size_t first = 0; first < num_parts(); first += per_scan) {
      const PartRange range{first + num_parts() * shard_.rank,
                            std::min(per_scan, num_parts() - first), all};
      std::vector<Scanned> rows = scan_rows(range, threads);
      std::vector<Scanned> candidates =
          scan(table_->metadata().candidates, range, threads, [](std::uint32_t) { return true; });
      std::vector<Scanned> removed(range.count, Scanned(1));
      if (!saved_.complete) {
        for (const std::int64_t id : table_->removed()) range.add({id, 0}, removed);
      }
      parallel_for(threads, range.count, [&](std::size_t i) {
        write_part(
            {sort_by_hash(std::move(rows[i]), all), sort_by_hash(std::move(candidates[i]), all),
             sort_by_hash(std::move(removed[i]), all)},
            saved_.parts[first + i]);
      });
    }
  }

 private:
  template <class Visit>
  void for_rows(const Visit& visit) const {
    table_->for_each([&](std::int64_t id, RowNumber row) {
      if (saved_.complete || table_->changed(row)) visit(id, row);
    });
  }

  std::vector<Scanned> scan_rows(PartRange range, int threads) const {
    if (const IdIndex* index = table_->index()) {
      return scan(*index, range, threads,
                  [this](RowNumber row) { return saved_.complete || table_->changed(row); });
    }
    std::vector<Scanned> parts(range.count, Scanned(1));
    for_rows([&](std::int64_t id, RowNumber row) { range.add({id, row}, parts); });
    return parts;
  }

  void write_part(PartEntries entries, SavedPart& part) const {
    entries.removed.erase(
        std::ranges::unique(entries.removed, {}, [](const Entry& entry) { return entry.id; })
            .begin(),
        entries.removed.end());
    part.rows = entries.rows.size();
    part.candidates = entries.candidates.size();
    part.removed = entries.removed.size();
    const PartLayout layout(saved_, part);
    PartWriter file(folder_ + "/" + part.file);
    const auto tensor = [&file](const Entries& list, std::size_t bytes, auto address_of) {
      if (bytes == 0) return;
      const std::span items(list);
      const std::size_t run = ceil_div(std::size_t{64} << 10, bytes);
      for (std::size_t first = 0; first < items.size(); first += run) {
        const std::size_t end = std::min(first + run, items.size());
        std::byte* out = file.next((end - first) * bytes);
        for (std::size_t i = first; i < end; ++i, out += bytes) {
          if (i + kAhead < items.size()) prefetch(address_of(items[i + kAhead]), bytes);
          copy_item(out, address_of(items[i]), bytes);
        }
      }
    };
    static_assert(offsetof(Entry, id) == 0);
    const auto id_of = [](const Entry& entry) { return &entry; };
    const Table::RowMetadata& metadata = table_->metadata();
    const RowFormat& format = layout.format;

    std::memcpy(file.next(layout.header.size()), layout.header.data(), layout.header.size());
    tensor(entries.removed, 8, id_of);
    tensor(entries.rows, 8, id_of);
    tensor(entries.candidates, 8, id_of);
    tensor(entries.candidates, 4, [](const Entry& entry) { return &entry.value; });
    tensor(entries.rows, saved_.has_ages ? 4 : 0,
           [&](const Entry& entry) { return &metadata.last_steps[entry.value]; });
    tensor(entries.rows, saved_.has_counts ? 4 : 0,
           [&](const Entry& entry) { return &metadata.counts[entry.value]; });
    if (saved_.proximal) {
      write_lazy_rows(entries.rows, file);
    } else if (const MappedRows* mapped = table_->mapped()) {
      for (const Entry& entry : entries.rows)
        mapped->copy_row(entry.value, file.next(format.weight_bytes()));
    } else {
      tensor(entries.rows, format.state_bytes(),
             [&](const Entry& entry) { return table_->row(entry.value) + format.state_offset(); });
      tensor(entries.rows, format.weight_bytes(),
             [&](const Entry& entry) { return table_->row(entry.value); });
    }
    part.checksum = file.finish();
    part.bytes = layout.file_bytes;
  }

  // The state and the stored weights let training go on exactly; all others read the average.
  void write_lazy_rows(const Entries& rows, PartWriter& file) const {
    const RowFormat& format = table_->format();
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (i + kAhead < rows.size()) prefetch(table_->row(rows[i + kAhead].value), format.bytes());
      const std::byte* row = table_->row(rows[i].value);
      std::memcpy(file.next(format.state_bytes()), row + format.state_offset(),
                  format.state_bytes());
      format.load_weights(row, reinterpret_cast<float*>(file.next(format.dim * sizeof(float))));
    }
    constexpr std::size_t kRunRows = 256;
    std::vector<RowNumber> numbers;
    std::vector<float> averages(kRunRows * format.dim);
    for (std::size_t first = 0; first < rows.size(); first += kRunRows) {
      numbers.clear();
      for (std::size_t i = first; i < std::min(first + kRunRows, rows.size()); ++i)
        numbers.push_back(rows[i].value);
      table_->gather(numbers, /*averaged=*/true, averages.data());
      for (std::size_t i = 0; i < numbers.size(); ++i)
        format.store_weights(&averages[i * format.dim], file.next(format.weight_bytes()));
    }
  }

  std::shared_ptr<const Table> table_;
  Shard shard_;
  std::string folder_;
  SavedTable saved_;
  std::size_t rows_ = 0;
};

}  // namespace

Snapshot save_tables(Engine& engine, const std::string& folder, const PartWriteOptions& options) {
  const auto lock = engine.lock_exclusive();
  const auto& tables = engine.tables();
  Snapshot snapshot{folder, engine.steps(), std::vector<SavedTable>(tables.size())};
  // Small tables on the host are written side by side, and the others one by one.
  std::vector<std::pair<std::size_t, TableWriter>> small;
  for (std::size_t index = 0; index < tables.size(); ++index) {
    const std::string prefix =
        options.prefix + "-" + std::to_string(index) + "-" + std::to_string(engine.shard().rank);
    const bool delta = index < options.delta.size() && options.delta[index];
    TableWriter writer(tables[index]->on_host(delta), engine.shard_of(*tables[index]), folder,
                       prefix, delta);
    if (tables[index]->config().replicated && engine.shard().rank > 0) writer.leave_out();
    if (writer.num_parts() == 1 && engine.host_table(index) != nullptr) {
      small.emplace_back(index, std::move(writer));
    } else {
      writer.write(engine.threads());
      snapshot.tables[index] = writer.saved();
    }
  }
  parallel_for(engine.threads(), small.size(), [&](std::size_t i) {
    small[i].second.write(1);
    snapshot.tables[small[i].first] = small[i].second.saved();
  });
  if (options.sync) {
    std::vector<std::filesystem::path> files;
    for (const SavedTable& table : snapshot.tables) {
      for (const SavedPart& part : table.parts) files.emplace_back(folder + "/" + part.file);
    }
    sync_paths(files);
  }
  if (options.restart_changes) {
    for (const auto& table : engine.tables()) table->track_changes();
  }
  return snapshot;
}

}  // namespace headrace
