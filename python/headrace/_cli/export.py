"""``headrace export``."""

from __future__ import annotations

from argparse import Namespace

from rich.filesize import decimal

from headrace._cli.imports import lasting_objects
from headrace._cli.run_index import index_if_large
from headrace._cli.trained_run import TrainedRun
from headrace._embedding.manifest import Manifest, read_manifest
from headrace._recipe.export_chain import EXPORT_FILE, TABLES, Link, path_to_parent, read_chain
from headrace._recipe.export_folder import Export, rewrite_export, write_export
from headrace._recipe.export_items import StoredItems
from headrace._storage.interface import Storage
from headrace._storage.outputs import empty_folder
from headrace._storage.storage import open_storage
from headrace._storage.stores import without_secrets


def export(arguments: Namespace) -> None:
    storage = empty_folder(arguments.output)
    if arguments.parent is not None:
        # Before the slow tracing.
        path_to_parent(storage, read_chain(Link(arguments.parent))[-1])
    if EXPORT_FILE in open_storage(arguments.model).names():
        size = rewrite_export(storage, Link(arguments.model), arguments.tables, arguments.parent)
    else:
        size = _export_run(storage, arguments)
    if arguments.parent is not None:
        changes = _describe_changes(read_manifest(storage.local / TABLES))
        print(f"Since {without_secrets(arguments.parent)}: {changes}")
    print(
        f"Wrote {decimal(size)} to {storage.name}. `headrace serve` and hr.Predictor can open it."
    )


def _export_run(storage: Storage, arguments: Namespace) -> int:
    run = TrainedRun(arguments.model)
    with lasting_objects():
        from headrace.torch._onnx import checked_onnx
        from headrace.torch._recommender import Recommender, read_config
        from headrace.torch._retriever import Retriever
        from headrace.torch._tracing import require_exporter

    require_exporter()
    model = (Recommender if read_config(run).target is None else Retriever).open(run)
    exported = Export(model.config, model.wants, checked_onnx(model))
    if isinstance(model, Retriever):
        index = index_if_large(items := model.items())
        exported = exported._replace(items=StoredItems(items, index.clustering if index else None))
    return write_export(storage, exported, run.model().tables(), arguments.tables, arguments.parent)


def _describe_changes(manifest: Manifest) -> str:
    tables = manifest.tables.values()
    rows, removed = (
        sum(part[key] for table in tables for part in table["parts"]) for key in ("rows", "removed")
    )
    whole = sum(table["complete"] for table in tables)
    in_full = f" {whole} of {len(tables)} tables are stored in full." if whole else ""
    return f"{rows:,} rows written and {removed:,} removed.{in_full}"
