"""The folder of an exported model, as docs/formats.md specifies it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from headrace import _core
from headrace._arguments import StrPath
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.manifest import read_manifest
from headrace._errors import CheckpointError, ConfigError
from headrace._recipe.config import Config
from headrace._recipe.export_chain import (
    EXPORT_FILE,
    FORMAT,
    TABLES,
    VERSION,
    Link,
    MappedChain,
    fetched,
    map_chain,
    path_to_parent,
    read_chain,
)
from headrace._recipe.export_items import StoredItems, encode_items, read_items
from headrace._recipe.export_schema import export_schema
from headrace._recipe.migrate import stored_config
from headrace._recipe.module_schema import ModuleSchema
from headrace._recipe.tables import Lookups, Wants
from headrace._storage.durable import sync
from headrace._storage.interface import Storage, reporting
from headrace._storage.sealed import altered, checksum, seal
from headrace._storage.storage import LocalStorage

MODEL_FILE = "model.onnx"
_SERVING_KEYS = ("preset", "csv", "labels", "weight", "group", "features", "unused", "model")
_RETRIEVAL_KEYS = ("target", "history", "item_features")


class Export(NamedTuple):
    config: Config
    wants: Wants
    model: bytes
    module: ModuleSchema | None = None
    """Set for a model that was written in Python. ``config`` is then empty."""
    items: StoredItems | None = None
    """Set for a retrieval model, whose ``model`` gives the user's vector."""


@dataclass(frozen=True)
class OpenExport:
    """An export with its tables memory-mapped. They last as long as ``embeddings`` does."""

    export: Export
    _chain: MappedChain

    @property
    def embeddings(self) -> Embeddings:
        return self._chain.embeddings


def open_export(
    folder: StrPath, *, threads: int | None = None, previous: OpenExport | None = None
) -> OpenExport:
    """If the export builds on ``previous``, only the deltas since then are read.

    ``previous`` stays valid and unchanged, whatever happens.
    """
    link = Link(folder)
    known = None if previous is None else previous._chain
    return OpenExport(read_export(link), map_chain(link, known, threads))


def write_export(
    storage: Storage, export: Export, tables: Path, dtype: Any, parent: StrPath | None = None
) -> int:
    """It can be opened only once it is whole. Returns its size in bytes.

    With the export ``parent`` it is a delta, and ``dtype`` defaults to what that was given.
    """
    return _write(storage, export, [tables], dtype, parent)


def rewrite_export(storage: Storage, source: Link, dtype: Any, parent: StrPath | None) -> int:
    """Like ``write_export``, from another export. Without ``parent``, it folds a chain."""
    # With the same rows and the same id, it can stand in for the source under that one's deltas.
    is_same = parent is None and all(
        dtype in (None, table.dtype) for table in source.manifest.declared_tables().values()
    )
    export, dtype = read_export(source), dtype or source.content.get("dtype")
    with fetched(read_chain(source)) as folders:
        return _write(
            storage, export, folders, dtype, parent, source.manifest.id if is_same else None
        )


def _frozen_tables(export: Export, folders: Sequence[Path], dtype: Any) -> Embeddings:
    manifest = read_manifest(folders[-1])
    tables, features = manifest.declared_tables(), manifest.declared_features()
    if export.items is not None:
        # What only the item's side reads is already in the items' vectors.
        lookups = Lookups(export.config, export.wants)
        features = {name: features[name] for name in lookups.vectors | lookups.sequences}
        tables = {feature.table: tables[feature.table] for feature in features.values()}
    frozen = {
        name: replace(table, frozen=True, dtype=dtype or table.dtype)
        for name, table in tables.items()
    }
    embeddings = Embeddings(frozen, features, manifest.seed, sharded=False)
    embeddings.load(folders, optimizer_state=False, partial=export.items is not None)
    return embeddings


def _describe(export: Export) -> dict[str, Any]:
    stored = export.config.stored()
    keys = _SERVING_KEYS if export.items is None else _SERVING_KEYS + _RETRIEVAL_KEYS
    content: dict[str, Any] = {
        "config": {key: stored[key] for key in keys},
        "wants": export.wants._asdict(),
        "model": checksum(export.model),
    }
    if export.module is not None:
        return content | {"module": export.module.stored()}
    return content | {"schema": export_schema(export.config, export.wants)}


def _write(
    storage: Storage,
    export: Export,
    tables: Sequence[Path],
    dtype: Any,
    parent: StrPath | None,
    save_id: str | None = None,
) -> int:
    content, link = _describe(export), None
    if parent is None:
        embeddings = _frozen_tables(export, tables, dtype)
    else:
        older = Link(parent)
        link = _core.ParentLink(older.manifest.id, path_to_parent(storage, older))
        mapped, dtype = map_chain(older), dtype or older.content.get("dtype")
        embeddings = _frozen_tables(export, tables, dtype)
        embeddings._files.track_changes_since(mapped.embeddings._files)
        content["parent"] = mapped.checksum
    content["dtype"] = dtype
    files: dict[str, bytes | memoryview] = {MODEL_FILE: export.model}
    if export.items is not None:
        content["items"], item_bytes = encode_items(export.items)
        files[content["items"]] = item_bytes
    # A store gets them in this order.
    files[EXPORT_FILE] = seal(FORMAT, VERSION, content)
    folder = Path(os.path.realpath(storage.local))
    with reporting(f"cannot write {storage.name}"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as hidden:
            draft = Path(hidden, "export")
            (draft / TABLES).mkdir(parents=True)
            manifest, _ = embeddings._files.write_parts(draft / TABLES, link, save_id=save_id)
            manifest.commit()
            for name, data in files.items():
                (draft / name).write_bytes(data)
                sync(draft / name)
            sync(draft)
            os.replace(draft, folder)
        sync(folder.parent)
    if not isinstance(storage, LocalStorage):
        _send(storage, list(files))
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _send(storage: Storage, files: list[str]) -> None:
    with storage.claim():
        if storage.names():
            raise ConfigError(f"another job has written {storage.name}. Choose another --output.")
        try:
            storage.publish(TABLES)
            storage.send(files)
        except BaseException:
            with contextlib.suppress(CheckpointError):
                for name in (*reversed(files), TABLES):
                    storage.remove(name)
            raise


def read_export(link: Link) -> Export:
    content, model = link.content, link.read(MODEL_FILE)
    if checksum(model) != content["model"]:
        raise altered(f"{link.name}/{MODEL_FILE}")
    return Export(
        stored_config(content["config"], content["version"]),
        Wants(**content["wants"]),
        model,
        ModuleSchema.from_stored(content["module"]) if "module" in content else None,
        read_items(link),
    )
