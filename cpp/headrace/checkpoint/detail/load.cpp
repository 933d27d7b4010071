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

std::unique_ptr<Table> map_table(const Engine& engine, const Snapshot& snapshot, std::size_t index,
                                 PartReadOptions options) {
  const SavedTable& saved = snapshot.tables[index];
  TableConfig config = engine.tables()[index]->config();
  if (!saved.complete) {
    throw CheckpointError(snapshot.folder, " is a delta, which cannot be mapped. Load it, and ",
                          "save it in full.");
  }
  config.precision = saved.precision;
  config.frozen = true;
  std::vector<MappedRows::Part> parts(saved.parts.size());
  parallel_for(engine.threads(), parts.size(), [&](std::size_t i) {
    PartReader file(snapshot.folder, saved, saved.parts[i]);
    if (options.verify) file.finish();
    const std::shared_ptr<const std::byte> data = file.map();
    const auto* ids = reinterpret_cast<const std::int64_t*>(data.get() + file.layout().ids_offset);
    parts[i] = {data, {ids, saved.parts[i].rows}, data.get() + file.layout().weights_offset};
  });
  const std::size_t row_bytes = RowFormat{saved.dim, saved.precision, 0}.weight_bytes();
  try {
    auto table = std::make_unique<Table>(config, engine.seed(),
                                         std::make_unique<MappedRows>(std::move(parts), row_bytes));
    table->metadata().admissions = saved.admissions;
    table->metadata().evictions = saved.evictions;
    return table;
  } catch (const CheckpointError& error) {
    throw CheckpointError(snapshot.folder, ", table \"", saved.name, "\": ", error.what(), ".");
  }
}

}  // namespace

LoadedTables load_tables(const Engine& engine, std::span<const Snapshot> chain,
                         PartReadOptions options) {
  const auto lock = engine.lock_shared();
  if (chain.empty()) throw CheckpointError("there is no snapshot to load.");
  for (std::size_t i = 0; i < engine.tables().size(); ++i) {
    if (const Table* table = engine.host_table(i)) table->require_writable();
  }
  for (const Snapshot& snapshot : chain) check(engine, snapshot, options);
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

LoadedTables map_tables(const Engine& engine, const Snapshot& snapshot, PartReadOptions options) {
  const auto lock = engine.lock_shared();
  if (std::ranges::any_of(engine.layout().tables, &TableConfig::on_device))
    throw ConfigError("tables on a GPU cannot be mapped.");
  check(engine, snapshot, {.optimizer_state = false});
  std::vector<std::unique_ptr<Table>> tables;
  tables.reserve(snapshot.tables.size());
  for (std::size_t i = 0; i < snapshot.tables.size(); ++i) {
    tables.push_back(map_table(engine, snapshot, i, options));
  }
  return {std::move(tables), snapshot.steps};
}

}  // namespace headrace
