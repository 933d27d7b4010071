"""The folder of an exported model, as docs/formats.md specifies it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from headrace._arguments import StrPath
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.manifest import read_manifest
from headrace._errors import CheckpointError, ConfigError
from headrace._recipe.config import Config
from headrace._recipe.migrate import stored_config
from headrace._recipe.tables import Wants
from headrace._storage.durable import sync
from headrace._storage.interface import Storage, reporting
from headrace._storage.sealed import altered, checksum, seal, unseal
from headrace._storage.storage import LocalStorage, open_storage

EXPORT_FILE = "export.json"
MODEL_FILE = "model.onnx"
FORMAT = "headrace.export"
VERSION = 2
_SERVING_KEYS = ("preset", "csv", "labels", "weight", "group", "features", "unused", "model")


class Export(NamedTuple):
    config: Config
    wants: Wants
    model: bytes


@dataclass(frozen=True)
class OpenExport:
    """An export with its tables memory-mapped. It keeps the local copy of one in a store alive."""

    export: Export
    embeddings: Embeddings
    _storage: Storage


def open_export(
    folder: StrPath, *, threads: int | None = None, previous: OpenExport | None = None
) -> OpenExport:
    """``previous`` stays valid and unchanged, whatever happens."""
    storage = open_storage(folder)
    export = read_export(storage)
    return OpenExport(export, Embeddings.open(storage.local / "tables", threads=threads), storage)


def write_export(storage: Storage, export: Export, tables: Path, dtype: Any) -> int:
    """It can be opened only once it is whole. Returns its size in bytes."""
    manifest = read_manifest(tables)
    frozen = {
        name: replace(table, frozen=True, dtype=dtype or table.dtype)
        for name, table in manifest.declared_tables().items()
    }
    embeddings = Embeddings(frozen, manifest.declared_features(), manifest.seed, sharded=False)
    embeddings.load(tables, optimizer_state=False)
    stored = export.config.stored()
    content = {
        "config": {key: stored[key] for key in _SERVING_KEYS},
        "wants": export.wants._asdict(),
        "model": checksum(export.model),
    }
    folder = Path(os.path.realpath(storage.local))
    with reporting(f"cannot write {storage.name}"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as parent:
            draft = Path(parent, "export")
            embeddings.save(draft / "tables")
            for name, data in (
                (MODEL_FILE, export.model),
                (EXPORT_FILE, seal(FORMAT, VERSION, content)),
            ):
                (draft / name).write_bytes(data)
                sync(draft / name)
            sync(draft)
            os.replace(draft, folder)
        sync(folder.parent)
    if not isinstance(storage, LocalStorage):
        _send(storage)
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _send(storage: Storage) -> None:
    with storage.claim():
        if storage.names():
            raise ConfigError(f"another job has written {storage.name}. Choose another --output.")
        try:
            storage.publish("tables")
            storage.send([MODEL_FILE, EXPORT_FILE])
        except BaseException:
            with contextlib.suppress(CheckpointError):
                for name in (EXPORT_FILE, MODEL_FILE, "tables"):
                    storage.remove(name)
            raise


def read_export(storage: Storage) -> Export:
    """Its tables are then in the folder "tables" of ``storage.local``."""

    def read(name: str) -> bytes:
        if (content := storage.read(name)) is None:
            raise CheckpointError(
                f"{storage.name}/{name} is missing. Name the --output of `headrace export`."
            )
        return content

    content = unseal(f"{storage.name}/{EXPORT_FILE}", read(EXPORT_FILE), FORMAT, VERSION)
    model = read(MODEL_FILE)
    if checksum(model) != content["model"]:
        raise altered(f"{storage.name}/{MODEL_FILE}")
    storage.fetch(f"tables/{name}" for name in storage.names("tables"))
    return Export(
        stored_config(content["config"], content["version"]), Wants(**content["wants"]), model
    )
