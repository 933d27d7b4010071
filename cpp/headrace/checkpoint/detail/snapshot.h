#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/embedding/detail/table.h"

// Saves and loads the part files of docs/formats.md. A TableManifest describes
// them. Everything here throws a CheckpointError that names the file.

namespace headrace {

class Engine;

/// One file: the ids whose hash_id() is in [first_hash, last_hash].
struct SavedPart {
  std::string file;
  std::uint64_t first_hash = 0;
  std::uint64_t last_hash = 0;
  std::uint64_t rows = 0;
  std::uint64_t removed = 0;
  std::uint64_t candidates = 0;
  std::uint64_t bytes = 0;
  std::uint64_t checksum = 0;
};

struct SavedTable {
  std::string name;
  std::uint32_t dim = 0;
  Precision precision = Precision::kFloat32;
  OptimizerKind optimizer = OptimizerKind::kSgd;
  bool has_state = false;
  bool has_ages = false;
  bool has_counts = false;
  /// False if the parts hold only what changed since the snapshot before.
  bool complete = true;
  std::int64_t admissions = 0;
  std::int64_t evictions = 0;
  /// Set if the rows are lazy: the settings and the step that their saved weights were caught up
  /// with. Each row's saved optimizer state then ends with its weights as they were stored.
  std::optional<Proximal> proximal{};
  std::vector<SavedPart> parts;
};

/// A table of this shape, with no rows.
inline SavedTable empty_saved_table(const TableConfig& config) {
  return {.name = config.name,
          .dim = static_cast<std::uint32_t>(config.dim),
          .precision = config.precision,
          .optimizer = config.optimizer.kind,
          .parts = {}};
}

struct Snapshot {
  std::string folder;
  std::int64_t steps = 0;
  std::vector<SavedTable> tables;
};

struct PartWriteOptions {
  /// Starts the name of every file.
  std::string prefix;
  /// For each table, whether to write only its changes if it knows them. Empty for none.
  std::vector<bool> delta{};
  /// Makes this save the one that the next delta counts from.
  bool restart_changes = true;
  /// False leaves it to the caller to sync the files before it relies on them.
  bool sync = true;
};

/// Writes and syncs new files in `folder`, which must exist. The tables stand still meanwhile.
/// Among several workers each writes its share, and the first also the replicated tables.
Snapshot save_tables(Engine& engine, const std::string& folder, const PartWriteOptions& options);

struct PartReadOptions {
  /// False gives every row fresh optimizer state.
  bool optimizer_state = true;
  /// For map_tables(): whether to read every file once to check its checksum.
  bool verify = true;
  /// Lets a table have a larger dim than was saved. Its rows end in zeros, and have fresh state.
  /// Such a load also begins a new run: lazy rows start again from their average.
  bool widen = false;
};

/// Tables that are ready to take the place of an engine's.
struct LoadedTables {
  std::vector<std::unique_ptr<Table>> tables;
  std::int64_t steps = 0;
};

/// Reads this worker's share of a snapshot and its deltas, oldest first. Each snapshot lists the
/// engine's tables, in the engine's order. A delta may be wider than its parent. The engine does
/// not change.
LoadedTables load_tables(const Engine& engine, std::span<const Snapshot> chain,
                         PartReadOptions options);

/// Like load_tables(), but leaves the rows in their files, read-only. The tables are frozen ones.
/// Only the last snapshot needs to list the engine's tables. The first builds on the mapped tables
/// of `parent`, if that is not null, and the result shares their memory.
LoadedTables map_tables(const Engine& engine, std::span<const Snapshot> chain, const Engine* parent,
                        PartReadOptions options);

/// Null if the engine has no such table on the host. The caller holds the engine's lock.
const Table* host_table_named(const Engine& engine, const std::string& name);

}  // namespace headrace
