#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/checkpoint/detail/part_file.h"
#include "headrace/checkpoint/detail/snapshot.h"
#include "headrace/checkpoint/detail/table_loader.h"
#include "headrace/shard/detail/engine.h"

namespace headrace {
namespace {

// Also opens every file, so that a missing or short one is noticed before any work is done.
void check(const Engine& engine, const Snapshot& snapshot, PartReadOptions options) {
  const auto& tables = engine.tables();
  if (snapshot.tables.size() != tables.size() || snapshot.steps < 0 ||
      snapshot.steps > UINT32_MAX) {
    throw CheckpointError(snapshot.folder, " does not describe these tables.");
  }
  for (std::size_t i = 0; i < tables.size(); ++i) {
    const TableConfig& config = tables[i]->config();
    const SavedTable& saved = snapshot.tables[i];
    if (saved.dim > config.dim || (saved.dim < config.dim && !options.widen)) {
      throw CheckpointError(snapshot.folder, ": table \"", config.name, "\" was saved with dim ",
                            saved.dim, ", but is declared with ", config.dim, ".");
    }
    if (options.optimizer_state && saved.has_state && !config.frozen &&
        saved.optimizer != config.optimizer.kind) {
      throw CheckpointError(snapshot.folder, ": table \"", config.name,
                            "\" was saved with another ",
                            "optimizer. Pass optimizer_state=False to load the rows alone.");
    }
    for (const SavedPart& part : saved.parts) {
      if (engine.shard_of(*tables[i]).overlaps(part.first_hash, part.last_hash))
        PartReader(snapshot.folder, saved, part);
    }
  }
}

std::vector<MappedRows::Part> map_parts(const std::string& folder, const SavedTable& saved,
                                        int threads, PartReadOptions options) {
  std::vector<MappedRows::Part> parts(saved.parts.size());
  parallel_for(threads, parts.size(), [&](std::size_t i) {
    const SavedPart& part = saved.parts[i];
    PartReader file(folder, saved, part);
    if (options.verify) file.finish();
    const std::shared_ptr<const std::byte> data = file.map();
    const auto* ids = reinterpret_cast<const std::int64_t*>(data.get() + file.layout().ids_offset);
    parts[i] = {.owner = data,
                .removed = {ids - part.removed, part.removed},
                .ids = {ids, part.rows},
                .weights = data.get() + file.layout().weights_offset};
  });
  return parts;
}

// One table as of some save of a chain.
struct MappedTable {
  MappedRows rows;
  Precision precision;
};

std::optional<MappedTable> mapped_table_of(const Engine& engine, const std::string& name) {
  const auto lock = engine.lock_shared();
  const Table* table = host_table_named(engine, name);
  if (table == nullptr || table->mapped() == nullptr) return std::nullopt;
  return MappedTable{*table->mapped(), table->config().precision};
}

MappedTable map_over(const std::optional<MappedTable>& before, const std::string& folder,
                     const SavedTable& saved, int threads, PartReadOptions options) {
  if (!saved.complete && saved.proximal) {
    throw CheckpointError(folder, " is a delta of the proximal table \"", saved.name,
                          "\", which cannot be mapped: its other rows have shrunk too. Load it, ",
                          "and save it in full.");
  }
  if (!saved.complete && (!before || before->precision != saved.precision)) {
    throw CheckpointError(folder, " holds changes of table \"", saved.name,
                          "\" that do not fit its parent.");
  }
  std::vector<MappedRows::Part> parts = map_parts(folder, saved, threads, options);
  const std::size_t row_bytes = RowFormat{saved.dim, saved.precision, 0}.weight_bytes();
  try {
    return {saved.complete ? MappedRows(std::move(parts), row_bytes)
                           : before->rows.with_delta(std::move(parts), row_bytes),
            saved.precision};
  } catch (const CheckpointError& error) {
    throw CheckpointError(folder, ", table \"", saved.name, "\": ", error.what(), ".");
  }
}

std::unique_ptr<Table> map_table(const Engine& engine, std::span<const Snapshot> chain,
                                 std::size_t index, std::optional<MappedTable> mapped,
                                 PartReadOptions options) {
  const SavedTable& last = chain.back().tables[index];
  for (const Snapshot& snapshot : chain.first(chain.size() - 1)) {
    const auto saved = std::ranges::find(snapshot.tables, last.name, &SavedTable::name);
    if (saved == snapshot.tables.end()) {
      mapped.reset();
    } else {
      mapped = map_over(mapped, snapshot.folder, *saved, engine.threads(), options);
    }
  }
  auto rows = std::make_unique<MappedRows>(
      map_over(mapped, chain.back().folder, last, engine.threads(), options).rows);
  TableConfig config = engine.tables()[index]->config();
  config.precision = last.precision;
  config.frozen = true;
  auto table = std::make_unique<Table>(config, engine.seed(), std::move(rows));
  table->metadata().admissions = last.admissions;
  table->metadata().evictions = last.evictions;
  return table;
}

}  // namespace

LoadedTables load_tables(const Engine& engine, std::span<const Snapshot> chain,
                         PartReadOptions options) {
  const auto lock = engine.lock_shared();
  if (chain.empty()) throw CheckpointError("there is no snapshot to load.");
  for (std::size_t i = 0; i < engine.tables().size(); ++i) {
    if (const Table* table = engine.host_table(i)) table->require_writable();
  }
  check(engine, chain.back(), options);
  for (const Snapshot& snapshot : chain.first(chain.size() - 1))
    check(engine, snapshot, {.optimizer_state = options.optimizer_state, .widen = true});
  const std::size_t count = engine.tables().size();
  std::vector<std::optional<TableLoader>> loaders(count);
  parallel_for(engine.threads(), count, [&](std::size_t i) {
    const AnyTable& declared = *engine.tables()[i];
    loaders[i].emplace(std::make_unique<Table>(declared.config(), engine.seed()),
                       engine.shard_of(declared), chain, i, options);
  });
  std::vector<std::pair<TableLoader*, std::size_t>> parts;
  for (std::optional<TableLoader>& loader : loaders) {
    for (std::size_t part = 0; part < loader->num_parts(); ++part)
      parts.emplace_back(&*loader, part);
  }
  parallel_for(engine.threads(), parts.size(),
               [&](std::size_t i) { parts[i].first->load_part(parts[i].second); });
  std::vector<std::unique_ptr<Table>> tables(count);
  parallel_for(engine.threads(), count, [&](std::size_t i) { tables[i] = loaders[i]->finish(); });
  return {std::move(tables), chain.back().steps};
}

LoadedTables map_tables(const Engine& engine, std::span<const Snapshot> chain, const Engine* parent,
                        PartReadOptions options) {
  const auto lock = engine.lock_shared();
  if (std::ranges::any_of(engine.layout().tables, &TableConfig::on_device))
    throw ConfigError("tables on a GPU cannot be mapped.");
  check(engine, chain.back(), {.optimizer_state = false});
  std::vector<std::unique_ptr<Table>> tables;
  for (const SavedTable& saved : chain.back().tables) {
    auto before = parent == nullptr ? std::nullopt : mapped_table_of(*parent, saved.name);
    tables.push_back(map_table(engine, chain, tables.size(), std::move(before), options));
  }
  return {std::move(tables), chain.back().steps};
}

const Table* host_table_named(const Engine& engine, const std::string& name) {
  const std::vector<TableConfig>& tables = engine.layout().tables;
  const auto found = std::ranges::find(tables, name, &TableConfig::name);
  if (found == tables.end()) return nullptr;
  return engine.host_table(static_cast<std::size_t>(found - tables.begin()));
}

}  // namespace headrace
