"""Finds every save of tables that a FOLDER stands for, and changes them in place."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from headrace import _core
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.manifest import MANIFEST, Manifest, read_manifest
from headrace._errors import CheckpointError
from headrace._recipe.config import Config
from headrace._recipe.export_chain import EXPORT_FILE, FORMAT, VERSION, Link, map_chain, relatives
from headrace._recipe.migrate import stored_config
from headrace._storage.sealed import unseal
from headrace._storage.storage import LocalStorage
from headrace._train.checkpoint import MARKER, Checkpoint, fetch_tables, tables_folder
from headrace._train.run_folder import CHECKPOINTS, MODEL, RUN_FILE, RunFolder

# From a run down to checkpoints/step-N/tables.
_MAX_DEPTH = 3
_INNER_FOLDER = re.compile(rf"{MODEL}|{CHECKPOINTS}|step-\d+\+*|tables(-\d+)?")


class SavedTables:
    """A run, a checkpoint, an export or a folder that tables were saved to, local or in a store.

    A save is named by its folder, relative to that place.
    """

    def __init__(self, place: str) -> None:
        self.run = RunFolder(place)
        self.storage, self.name = self.run.storage, self.run.name
        self._is_local = isinstance(self.storage, LocalStorage)
        self._names = self.storage.names()
        self.is_model = bool({RUN_FILE, EXPORT_FILE, MARKER} & {*self._names})

    @classmethod
    def around(cls, place: str) -> SavedTables:
        """The whole run or export, if ``place`` is one of its folders."""
        named = cls(place)
        if not {MANIFEST, MARKER, "tables"} & {*named._names} or RUN_FILE in named._names:
            return named
        address, mark, options = place.partition("?")
        if named._is_local:
            address, mark, options = os.path.realpath(named.storage.local), "", ""
        for _ in range(_MAX_DEPTH):
            address, _, inner = address.rstrip("/").rpartition("/")
            if address.endswith(":/") or not _INNER_FOLDER.fullmatch(inner):
                break
            outer = cls(f"{address}/{mark}{options}")
            if {RUN_FILE, EXPORT_FILE} & {*outer._names}:
                return outer
        return named

    def config(self) -> Config | None:
        """The schema, unless the tables were trained from Python."""
        if RUN_FILE in self._names:
            stored, version = self.run.config()
            return None if stored is None else stored_config(stored, version)
        if text := self.storage.read(EXPORT_FILE):
            content = unseal(f"{self.name}/{EXPORT_FILE}", text, FORMAT, VERSION)
            return stored_config(content["config"], content["version"])
        return None

    def current(self) -> list[str]:
        """The saves that the model consists of: one for each of its sets of tables."""
        if RUN_FILE in self._names or MARKER in self._names:
            return _saves_of(self.run.model())
        if MANIFEST in self._names:
            return [""]
        if "tables" in self._names and MANIFEST in self.storage.names("tables"):
            return ["tables"]
        return []

    def require_current(self) -> list[str]:
        if saves := self.current():
            return saves
        raise CheckpointError(
            f"{self.name} holds no tables. Name a run, an export or a folder that tables were "
            "saved to."
        )

    def all_versions(self) -> list[str]:
        """Of a run, the saves of its model and of every checkpoint. Parents precede deltas."""
        if RUN_FILE not in self._names:
            return self.require_current()
        names = [MODEL] if MARKER in self.storage.names(MODEL) else []
        names += self.run.checkpoints()
        return [save for name in names for save in _saves_of(Checkpoint(self.storage, name))]

    def relatives(self) -> tuple[list[str], list[str]]:
        """Of a save outside a run: those that it builds on, and their other deltas beside it.

        In both lists, parents precede deltas.
        """
        if RUN_FILE in self._names or not self.current():
            return [], []
        if EXPORT_FILE in self._names:
            related = relatives(link := Link(self.storage.address))
            addresses, place = [each.storage.address for each in related], related.index(link)
            return addresses[:place], addresses[place + 1 :]
        [save, *_] = self.current()
        manifest = self.manifest(save)
        if not self._is_local:
            if manifest.parent:
                raise CheckpointError(f"{self.name} is a delta. Name the run that it belongs to.")
            return [], []
        own = folder = (self.storage.local / save).resolve()
        parents: list[Path] = []
        family = {manifest.id}
        while manifest.parent:
            expected, folder = manifest.parent["id"], (folder / manifest.parent["path"]).resolve()
            manifest = read_manifest(folder)
            if manifest.id != expected or expected in family:
                raise CheckpointError(
                    f"{self.name} builds on a save that {folder} no longer holds."
                )
            family.add(manifest.id)
            parents.insert(0, folder)
        beside = {}
        for path in sorted(own.parent.glob(f"*/{MANIFEST}")):
            with contextlib.suppress(CheckpointError):
                beside[path.parent] = read_manifest(path.parent)
        deltas: list[Path] = []
        while found := {
            path: each.id
            for path, each in beside.items()
            if each.id not in family and each.parent and each.parent["id"] in family
        }:
            deltas += found
            family.update(found.values())
        return list(map(str, parents)), list(map(str, deltas))

    def manifest(self, save: str) -> Manifest:
        self.storage.fetch([posixpath.join(save, MANIFEST)])
        return read_manifest(self.storage.local / save)

    def open(self, save: str) -> Embeddings:
        """The save's rows, over those that it builds on."""
        if EXPORT_FILE in self._names:
            return map_chain(Link(self.storage.address)).embeddings
        folder = fetch_tables(self.storage, save)
        return Embeddings.open(folder, writable=read_manifest(folder).parent is not None)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps jobs out, and removes what they left half written, which may hold any row."""
        with self.storage.claim():
            self._names = self.storage.names()
            if RUN_FILE in self._names:
                whole = self.run.checkpoints()
                for name in self.storage.names(CHECKPOINTS):
                    path = f"{CHECKPOINTS}/{name}"
                    if name.lstrip(".").startswith("step-") and path not in whole:
                        self.storage.remove(path)
                for name in {MODEL, f".{MODEL}.tmp", f".{MODEL}.old"} & {*self._names}:
                    if name != MODEL or MARKER not in self.storage.names(MODEL):
                        self.storage.remove(name)
            yield

    def edit(
        self, save: str, tables: list[str], change: Callable[[_core.TableManifest, str], None]
    ) -> None:
        """Calls ``change`` on each of ``tables`` that the save has. The caller holds the claim.

        A crash leaves the save as it was or as it will be; the next edit removes any spare parts.
        """
        storage, folder = self.storage, self.storage.local / save

        def inside(file: str) -> str:
            return posixpath.join(save, file)

        with contextlib.ExitStack() as stack:
            # The claim is the lock of the folder that was named.
            if self._is_local and save:
                stack.callback(_core.FolderLock(folder, writing=True).close)
            manifest = self.manifest(save)
            before = set(manifest.native.part_files())
            for table in filter(manifest.tables.__contains__, tables):
                storage.fetch(inside(part["file"]) for part in manifest.tables[table]["parts"])
                change(manifest.native, table)
            after = set(manifest.native.part_files())
            if after != before:
                storage.send(map(inside, after - before))
                storage.write(inside(MANIFEST), manifest.native.text().encode())
            for file in storage.names(save):
                if _core.is_part_name(Path(file)) and file not in after:
                    storage.remove(inside(file))
            if not self._is_local:
                for file in before | after:
                    (folder / file).unlink(missing_ok=True)


def _saves_of(checkpoint: Checkpoint) -> list[str]:
    return [
        posixpath.join(checkpoint.name, tables_folder(index))
        for index in range(checkpoint.num_tables)
    ]
