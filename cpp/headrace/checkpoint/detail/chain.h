#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "headrace/checkpoint/detail/table_manifest.h"
#include "headrace/shard/embeddings.h"

// Follows chains of deltas, and loads them in two phases: staging can fail and changes nothing, so
// several workers can agree before any of them commits. The caller holds the last folder's
// FolderLock while it stages.

namespace headrace {

/// The saves that `folder` builds on and then itself, oldest first.
std::vector<TableManifest> read_chain(const std::filesystem::path& folder);

/// Whether every id would find the row in `table` that it had in `saved`.
bool keeps_its_rows(const TableConfig& saved, const TableConfig& table);

struct StageOptions {
  /// False gives every row fresh optimizer state.
  bool optimizer_state = true;
  /// Reads only these tables, which may have grown since. The others start empty.
  std::optional<std::set<std::string>> only{};
};

struct StagedLoad {
  LoadedTables loaded;
  /// The save that the next delta may build on; unset if only a part of it was read.
  std::optional<std::string> save_id;
};

/// Reads this worker's shard of the first folder's chain, and then of the deltas in the others.
StagedLoad stage_load(const Embeddings& embeddings, std::span<const std::filesystem::path> folders,
                      const StageOptions& options);
/// Maps the files of a chain, oldest first, read-only. If it starts with a delta, the caller has
/// checked that `parent` is the mapping of what that builds on. `parent` does not change.
StagedLoad stage_mapping(const Embeddings& embeddings, std::span<const TableManifest> chain,
                         const Embeddings* parent, PartReadOptions options);
/// Makes the next delta of freshly loaded tables hold their differences from `parent`, which is
/// mapped. It will hold a table whole if the parent's table of that name is of no use to it.
void track_changes_since(Embeddings& embeddings, const Embeddings& parent);
/// Puts staged tables in place of the present ones.
void commit_load(Embeddings& embeddings, StagedLoad staged);

}  // namespace headrace
