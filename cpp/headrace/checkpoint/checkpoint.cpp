#include "headrace/checkpoint/checkpoint.h"

#include <mutex>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/checkpoint/detail/chain.h"
#include "headrace/checkpoint/detail/commit.h"
#include "headrace/checkpoint/detail/folder.h"
#include "headrace/shard/detail/engine.h"

namespace headrace {

namespace fs = std::filesystem;

void save(Embeddings& embeddings, const fs::path& folder, const SaveOptions& options) {
  if (embeddings.detail().shard().workers > 1)
    throw ConfigError("these tables are one worker's shard, which cannot be saved by itself.");
  SaveState& state = embeddings.save_state();
  const std::scoped_lock one_at_a_time(state.mutex);
  const ShardSaveOptions shard_options{.id = new_save_id(),
                                       .parent = begin_save(embeddings, folder, options.parent),
                                       .table_settings = state.table_settings,
                                       .feature_settings = state.feature_settings};
  const FolderLock lock(folder, FolderLock::Access::kWrite);
  commit_save(save_shard(embeddings, folder, shard_options));
}

void load(Embeddings& embeddings, const fs::path& folder, LoadOptions options) {
  load(embeddings, std::span(&folder, 1), options);
}

void load(Embeddings& embeddings, std::span<const fs::path> folders, LoadOptions options) {
  if (folders.empty()) throw ConfigError("there is no folder to load tables from.");
  StageOptions staging{.optimizer_state = options.optimizer_state};
  if (options.partial) {
    staging.only.emplace();
    for (const TableConfig& table : embeddings.detail().layout().tables)
      staging.only->insert(table.name);
  }
  const std::scoped_lock one_at_a_time(embeddings.save_state().mutex);
  const FolderLock lock(folders.back(), FolderLock::Access::kRead);
  commit_load(embeddings, stage_load(embeddings, folders, staging));
}

Embeddings open_embeddings(const fs::path& folder, const OpenOptions& options) {
  const FolderLock lock(folder, FolderLock::Access::kRead);
  const std::vector<TableManifest> chain = read_chain(folder);
  const TableManifest& manifest = chain.back();
  std::vector<TableConfig> tables = manifest.table_configs;
  for (TableConfig& table : tables) table.frozen = table.frozen || !options.writable;
  Embeddings embeddings(std::move(tables), options.features.value_or(manifest.feature_configs),
                        {.seed = manifest.seed, .threads = options.threads});
  if (!options.features) embeddings.save_state().feature_settings = manifest.feature_settings;
  if (options.writable) {
    embeddings.save_state().table_settings = manifest.table_settings;
    commit_load(embeddings, stage_load(embeddings, std::span(&folder, 1), {}));
  } else {
    commit_load(embeddings, stage_mapping(embeddings, chain, nullptr, {.verify = options.verify}));
  }
  return embeddings;
}

}  // namespace headrace
