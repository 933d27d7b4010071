#include "headrace/checkpoint/detail/chain.h"

#include <algorithm>
#include <iterator>
#include <system_error>
#include <utility>

#include "headrace/base/detail/thread_pool.h"
#include "headrace/base/error.h"
#include "headrace/checkpoint/detail/folder.h"
#include "headrace/shard/detail/engine.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

void check_link(const TableManifest& parent, const TableManifest& delta) {
  if (delta.parent && delta.parent->id == parent.id) return;
  throw CheckpointError(delta.folder.string(), " is not a delta of the save in ",
                        parent.folder.string(),
                        ": one between them is missing, or that folder was saved to again.");
}

// Exports may get their numbers only after they were written, when they move into one folder.
std::optional<TableManifest> find_among_versions(const fs::path& folder, const std::string& id) {
  const fs::path own = real_path(folder);
  std::error_code error;
  for (fs::directory_iterator entry(own.parent_path().parent_path(), error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    if (entry->path().filename().native().find_first_not_of("0123456789") != std::string::npos)
      continue;
    try {
      TableManifest manifest = read_table_manifest(entry->path() / own.filename());
      if (manifest.id == id) return manifest;
    } catch (const CheckpointError&) {
      continue;
    }
  }
  return std::nullopt;
}

TableManifest read_parent(const TableManifest& delta, const ParentLink& link) {
  try {
    TableManifest parent = read_table_manifest(real_path(delta.folder / link.path));
    if (parent.id == link.id) return parent;
    return find_among_versions(delta.folder, link.id).value_or(std::move(parent));
  } catch (const CheckpointError& error) {
    if (auto moved = find_among_versions(delta.folder, link.id)) return *std::move(moved);
    throw CheckpointError(delta.folder.string(), " is a delta without its parent: ", error.what());
  }
}

Names names_of(const std::vector<TableConfig>& tables) {
  Names names;
  for (const TableConfig& table : tables) names.insert(table.name);
  return names;
}

void require_same_tables(const std::vector<TableConfig>& tables, const TableManifest& manifest) {
  const Names saved = names_of(manifest.table_configs);
  std::vector<std::string> differing;
  std::ranges::set_symmetric_difference(names_of(tables), saved, std::back_inserter(differing));
  if (differing.empty()) return;
  throw CheckpointError(manifest.folder.string(), ": table \"", differing[0], "\" ",
                        saved.contains(differing[0]) ? "is not declared here" : "was not saved",
                        ". Pass partial=True to load the others.");
}

// The manifest's tables, in the order of the declared ones.
Snapshot match_tables(const std::vector<TableConfig>& tables, const TableManifest& manifest,
                      const std::optional<Names>& only) {
  if (!only) require_same_tables(tables, manifest);
  Snapshot snapshot{manifest.folder.string(), manifest.steps, {}};
  const std::vector<TableConfig>& configs = manifest.table_configs;
  for (const TableConfig& table : tables) {
    const auto saved = std::ranges::find(configs, table.name, &TableConfig::name);
    if (saved == configs.end() || (only && !only->contains(table.name))) {
      snapshot.tables.push_back(empty_saved_table(table));
    } else if (keeps_its_rows(*saved, table)) {
      snapshot.tables.push_back(manifest.tables[saved - configs.begin()]);
    } else {
      throw CheckpointError(
          snapshot.folder, ": table \"", table.name, "\" was saved with fixed_rows=",
          saved->fixed_rows ? std::to_string(*saved->fixed_rows) : "None", " and id_mapping='",
          name_of(saved->id_mapping), "'. Declare the same, or its ids would find other rows.");
    }
  }
  return snapshot;
}

// The same for a save below a delta. Only the tables whose changes that holds are needed, and the
// save may have any others.
Snapshot match_parent(const std::vector<TableConfig>& tables, const TableManifest& parent,
                      const Snapshot& delta) {
  const Names saved = names_of(parent.table_configs);
  Names needed;
  for (const SavedTable& table : delta.tables) {
    if (table.complete) continue;
    if (!saved.contains(table.name)) {
      throw CheckpointError(delta.folder, " holds changes of table \"", table.name,
                            "\" that do not fit its parent.");
    }
    needed.insert(table.name);
  }
  return match_tables(tables, parent, needed);
}

}  // namespace

std::vector<TableManifest> read_chain(const fs::path& folder) {
  std::vector<TableManifest> chain;
  chain.push_back(read_table_manifest(folder));
  while (chain.back().parent) {
    TableManifest parent = read_parent(chain.back(), *chain.back().parent);
    check_link(parent, chain.back());
    if (std::ranges::find(chain, parent.id, &TableManifest::id) != chain.end())
      throw CheckpointError(folder.string(), " is among its own parents.");
    chain.push_back(std::move(parent));
  }
  std::ranges::reverse(chain);
  return chain;
}

bool keeps_its_rows(const TableConfig& saved, const TableConfig& table) {
  if (!saved.fixed_rows || !table.fixed_rows) return saved.fixed_rows == table.fixed_rows;
  const bool grown = saved.id_mapping == IdMapping::kBounded && table.fixed_rows > saved.fixed_rows;
  return saved.id_mapping == table.id_mapping && (grown || saved.fixed_rows == table.fixed_rows);
}

StagedLoad stage_load(const Embeddings& embeddings, std::span<const fs::path> folders,
                      const StageOptions& options) {
  if (folders.empty()) throw ConfigError("there is no folder to load tables from.");
  std::vector<TableManifest> chain = read_chain(folders.front());
  for (const fs::path& folder : folders.subspan(1)) {
    TableManifest delta = read_table_manifest(folder);
    check_link(chain.back(), delta);
    chain.push_back(std::move(delta));
  }
  const std::vector<TableConfig>& tables = embeddings.detail().layout().tables;
  std::vector<Snapshot> snapshots(chain.size());
  snapshots.back() = match_tables(tables, chain.back(), options.only);
  for (std::size_t i = chain.size() - 1; i > 0; --i)
    snapshots[i - 1] = match_parent(tables, chain[i - 1], snapshots[i]);
  StagedLoad staged;
  staged.loaded =
      load_tables(embeddings.detail(), snapshots,
                  {.optimizer_state = options.optimizer_state, .widen = options.only.has_value()});
  const Names declared = names_of(tables);
  if (declared == names_of(chain.back().table_configs) &&
      declared == options.only.value_or(declared))
    staged.save_id = chain.back().id;
  return staged;
}

StagedLoad stage_mapping(const Embeddings& embeddings, std::span<const TableManifest> chain,
                         const Embeddings* parent, PartReadOptions options) {
  if (chain.empty()) throw ConfigError("there is no save to map.");
  const Engine& engine = embeddings.detail();
  std::vector<Snapshot> snapshots;
  for (const TableManifest& manifest : chain.first(chain.size() - 1))
    snapshots.push_back({manifest.folder.string(), manifest.steps, manifest.tables});
  snapshots.push_back(match_tables(engine.layout().tables, chain.back(), {}));
  return {map_tables(engine, snapshots, parent == nullptr ? nullptr : &parent->detail(), options),
          {}};
}

void track_changes_since(Embeddings& embeddings, const Embeddings& parent) {
  Engine& engine = embeddings.detail();
  const auto lock = engine.lock_exclusive();
  const auto parent_lock = parent.detail().lock_shared();
  parallel_for(engine.threads(), engine.tables().size(), [&](std::size_t i) {
    Table* table = engine.host_table(i);
    if (table == nullptr) return;
    const TableConfig& config = table->config();
    const Table* old = host_table_named(parent.detail(), config.name);
    if (old != nullptr && old->mapped() != nullptr && old->config().dim <= config.dim &&
        old->config().precision == config.precision && keeps_its_rows(old->config(), config))
      table->track_changes_since(*old->mapped());
  });
}

void commit_load(Embeddings& embeddings, StagedLoad staged) {
  const auto lock = embeddings.detail().lock_exclusive();
  embeddings.detail().replace(std::move(staged.loaded.tables), staged.loaded.steps);
  embeddings.save_state().last_id = std::move(staged.save_id);
}

}  // namespace headrace
