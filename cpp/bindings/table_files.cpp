#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "bindings/addresses.h"
#include "bindings/bindings.h"
#include "headrace/base/error.h"
#include "headrace/checkpoint/detail/chain.h"
#include "headrace/checkpoint/detail/commit.h"
#include "headrace/checkpoint/detail/edit.h"
#include "headrace/checkpoint/detail/folder.h"
#include "headrace/checkpoint/detail/seal.h"

namespace headrace::bindings {
namespace {

using Path = std::filesystem::path;

struct Staged {
  /// Null once it is committed.
  std::shared_ptr<StagedLoad> load;
};

// Lets Ctrl-C end the wait for a lock.
void run_signal_handlers() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void bind_manifests(nb::module_& module) {
  module.attr("TABLE_MANIFEST_NAME") = kTableManifestName;
  module.def("seal_json", seal_json);
  module.def("has_intact_seal",
             [](const nb::bytes& text) { return has_intact_seal({text.c_str(), text.size()}); });
  module.def("is_part_name",
             [](const Path& name) { return !save_id_of_part(name.native()).empty(); });
  nb::class_<ParentLink>(module, "ParentLink")
      .def(nb::init<std::string, std::string>(), nb::arg("id"), nb::arg("path"));
  nb::class_<TableManifest>(module, "TableManifest")
      .def_static("read", read_table_manifest, WithoutGil())
      .def_static("read_chain", read_chain, WithoutGil())
      .def_static("parse", parse_table_manifest)
      .def_static("merge",
                  [](const std::vector<TableManifest>& shards) { return merge_shards(shards); })
      .def("text", [](const TableManifest& manifest) { return to_text(manifest); })
      .def(
          "part_files",
          [](const TableManifest& manifest, std::size_t rank, std::size_t workers) {
            return part_files(manifest, {rank, workers});
          },
          nb::arg("rank") = 0, nb::arg("workers") = 1)
      .def("require_parts", require_parts, WithoutGil())
      .def("write", write_table_manifest, WithoutGil())
      .def("commit", commit_save, WithoutGil());
  nb::class_<FolderLock>(module, "FolderLock")
      .def(
          "__init__",
          [](FolderLock* self, const Path& folder, bool writing) {
            const GilReleased release;
            new (self)
                FolderLock(folder, writing ? FolderLock::Access::kWrite : FolderLock::Access::kRead,
                           run_signal_handlers);
          },
          nb::arg("folder"), nb::kw_only(), nb::arg("writing"))
      .def("close", &FolderLock::release);
}

void bind_saving(nb::module_& module) {
  module.def("new_save_id", new_save_id);
  module.def("last_save_id", last_save_id, WithoutGil());
  module.def("known_changes", known_changes, WithoutGil());
  module.def("track_changes_since", track_changes_since, WithoutGil());
  module.def("begin_save", begin_save, nb::arg("embeddings"), nb::arg("folder"),
             nb::arg("parent").none(), WithoutGil());
  module.def(
      "save_shard",
      [](Embeddings& embeddings, const Path& folder, const std::string& id,
         const std::optional<ParentLink>& parent, const std::vector<bool>& known,
         bool restart_changes, bool sync, const std::string& tables, const std::string& features) {
        return save_shard(embeddings, folder,
                          {id, parent, known, restart_changes, sync, tables, features});
      },
      nb::arg("embeddings"), nb::arg("folder"), nb::kw_only(), nb::arg("id"),
      nb::arg("parent").none(), nb::arg("known_changes"), nb::arg("restart_changes"),
      nb::arg("sync"), nb::arg("table_settings"), nb::arg("feature_settings"), WithoutGil());
  module.def("sync_paths", [](const std::vector<Path>& paths) { sync_paths(paths); }, WithoutGil());
  module.def("abandon_save", abandon_save, WithoutGil());
}

void bind_loading(nb::module_& module) {
  module.def("keeps_its_rows", keeps_its_rows);
  nb::class_<Staged>(module, "StagedLoad")
      .def(
          "commit",
          [](Staged& staged, Embeddings& embeddings) {
            if (!staged.load) throw CheckpointError("these tables are already in use.");
            commit_load(embeddings, std::move(*std::exchange(staged.load, nullptr)));
          },
          WithoutGil());
  module.def(
      "stage_load",
      [](const Embeddings& embeddings, const std::vector<Path>& folders, bool optimizer_state,
         const std::optional<std::set<std::string>>& only) {
        return Staged{
            std::make_shared<StagedLoad>(stage_load(embeddings, folders, {optimizer_state, only}))};
      },
      nb::arg("embeddings"), nb::arg("folders"), nb::kw_only(), nb::arg("optimizer_state"),
      nb::arg("only").none(), WithoutGil());
  module.def(
      "stage_mapping",
      [](const Embeddings& embeddings, const std::vector<TableManifest>& chain,
         const Embeddings* parent, bool verify) {
        return Staged{std::make_shared<StagedLoad>(
            stage_mapping(embeddings, chain, parent, {.verify = verify}))};
      },
      nb::arg("embeddings"), nb::arg("chain"), nb::kw_only(), nb::arg("parent").none(),
      nb::arg("verify"), WithoutGil());
}

void bind_editing(nb::module_& module) {
  using SavedIds = nb::ndarray<const std::int64_t, nb::c_contig, nb::device::cpu>;
  using SavedRows = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
  module.def("erase_saved_rows",
             [](TableManifest& manifest, const std::string& table, const SavedIds& ids) {
               const GilReleased release;
               return erase_saved_rows(manifest, table, {ids.data(), ids.size()});
             });
  module.def("write_saved_rows", [](TableManifest& manifest, const std::string& table,
                                    const SavedIds& ids, const SavedRows& rows) {
    const GilReleased release;
    write_saved_rows(manifest, table, {ids.data(), ids.size()}, {rows.data(), rows.size()});
  });
}

}  // namespace

void bind_table_files(nb::module_& module) {
  bind_manifests(module);
  bind_saving(module);
  bind_loading(module);
  bind_editing(module);
  bind_addresses(module);
}

}  // namespace headrace::bindings
