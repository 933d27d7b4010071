#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "headrace/shard/embeddings.h"

// Saves and loads tables in the format of docs/formats.md, which Python reads and writes too.
//
// Any thread may call these, also while others train. A file that cannot be written, read or
// trusted is a CheckpointError that names it. Processes that use one folder take turns, where the
// file system has locks.

namespace headrace {

struct SaveOptions {
  /// The folder that the tables were last saved to or loaded from. Makes the save a delta, which
  /// holds only what has changed since.
  std::optional<std::filesystem::path> parent{};
};

/// Saves rows, optimizer state, counts, ages and the step number, and creates `folder` if need be.
/// An earlier save in `folder` stays whole until this one is.
void save(Embeddings& embeddings, const std::filesystem::path& folder,
          const SaveOptions& options = {});

struct LoadOptions {
  /// False gives every row fresh optimizer state.
  bool optimizer_state = true;
  /// A table that the save lacks starts empty, one that only the save has is left out, and one
  /// with a larger `dim` than was saved gets rows that end in zeros.
  bool partial = false;
};

/// Replaces the tables by a save. A delta finds its parents. On any error, nothing changes.
void load(Embeddings& embeddings, const std::filesystem::path& folder, LoadOptions options = {});
/// Loads a chain of deltas whose folders have moved. `folders` lists them oldest first.
void load(Embeddings& embeddings, std::span<const std::filesystem::path> folders,
          LoadOptions options = {});

struct OpenOptions {
  /// Loads the tables. Otherwise the rows stay in their files, memory-mapped, read-only and without
  /// optimizer state, which a delta of a proximal table with its state does not allow.
  bool writable = false;
  /// Whether mapped files are read once, to check their checksums.
  bool verify = true;
  /// Takes the place of the saved features.
  std::optional<std::vector<FeatureConfig>> features{};
  std::optional<int> threads{};
};

/// The tables and features saved in `folder`, as they were declared and in that order. A delta
/// finds its parents.
Embeddings open_embeddings(const std::filesystem::path& folder, const OpenOptions& options = {});

}  // namespace headrace
