"""The collectives between the phases of a save or a load. The phases themselves are in C++."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from headrace import _core
from headrace._arguments import StrPath
from headrace._distributed.group import Group
from headrace._embedding.config import Feature, Table
from headrace._embedding.manifest import describe_features
from headrace._errors import ConfigError
from headrace._storage.stores import without_secrets


class TableFiles:
    """Saves and loads the tables of one ``Embeddings``. All workers make the same calls."""

    def __init__(
        self,
        native: _core.Embeddings,
        group: Group,
        tables: Mapping[str, Table],
        features: Mapping[str, Feature],
    ) -> None:
        self.group = group
        self._native, self._tables, self._features = native, tables, features
        self._one_at_a_time = threading.Lock()

    @property
    def last_save_id(self) -> str | None:
        """The id of the save that a delta would build on."""
        return _core.last_save_id(self._native)

    def save(
        self, folder: StrPath, parent: StrPath | None = None, *, restart_changes: bool = True
    ) -> None:
        """With ``restart_changes``, the next delta counts from this save."""
        path = _as_path(folder)

        def begin() -> _core.ParentLink | None:
            link = _core.begin_save(
                self._native, path, None if parent is None else _as_path(parent)
            )
            if self.group.rank == 0:
                stack.callback(_core.FolderLock(path, writing=True).close)
            return link

        with self._one_at_a_time, contextlib.ExitStack() as stack:
            link = self.group.jointly("save()", begin)
            manifest, _ = self.write_parts(path, link, restart_changes=restart_changes)
            self.group.on_first("save()", manifest.commit)

    def write_parts(
        self,
        folder: Path,
        parent: _core.ParentLink | None,
        *,
        restart_changes: bool = True,
        sync: bool = True,
        save_id: str | None = None,
    ) -> tuple[_core.TableManifest, list[str]]:
        """Writes each worker's parts under new names, or leaves none.

        Returns a manifest, which on the first worker is the one that commits all parts, and the
        names of this worker's files.
        """
        proposals = self.group.gather(
            "save()", [save_id or _core.new_save_id(), _core.known_changes(self._native)]
        )
        chosen = proposals[0][0]
        by_table = zip(*(known for _, known in proposals), strict=True)

        def write() -> tuple[_core.TableManifest, str]:
            settings = {name: table._to_json() for name, table in self._tables.items()}
            shard = _core.save_shard(
                self._native,
                folder,
                id=chosen,
                parent=parent,
                known_changes=[all(known) for known in by_table],
                restart_changes=restart_changes,
                sync=sync,
                table_settings=json.dumps(settings),
                feature_settings=json.dumps(describe_features(self._features)),
            )
            return shard, shard.text() if self.group.rank > 0 else ""

        try:
            own, text = self.group.jointly("save()", write)
        except BaseException:
            _core.abandon_save(self._native, folder, chosen)
            raise
        texts = self.group.send("save()", {0: text.encode()})
        if self.group.rank > 0:
            return own, own.part_files()
        others = [_core.TableManifest.parse(folder, each.decode()) for each in texts[1:]]
        return _core.TableManifest.merge([own, *others]), own.part_files()

    def load(
        self,
        folders: StrPath | Sequence[StrPath],
        *,
        optimizer_state: bool = True,
        partial: bool = False,
    ) -> None:
        only = self._tables if partial else None
        with self._one_at_a_time:
            commit = self.group.jointly(
                "load()", lambda: self.stage(folders, optimizer_state=optimizer_state, only=only)
            )
            commit()

    def stage(
        self,
        folders: StrPath | Sequence[StrPath],
        *,
        optimizer_state: bool,
        only: Collection[str] | None,
    ) -> Callable[[], None]:
        """The half of a load that can fail; see the function ``stage``."""
        listed = folders if isinstance(folders, list | tuple) and folders else [folders]
        paths = [_as_path(folder) for folder in listed]
        with reading(paths[-1]):
            staged = _core.stage_load(
                self._native,
                paths,
                optimizer_state=optimizer_state,
                only=None if only is None else set(only),
            )
        return lambda: staged.commit(self._native)

    def map_read_only(
        self, chain: Sequence[_core.TableManifest], parent: TableFiles | None, *, verify: bool
    ) -> None:
        """``chain`` is oldest first. If it starts with a delta, that builds on ``parent``."""
        older = None if parent is None else parent._native
        _core.stage_mapping(self._native, chain, parent=older, verify=verify).commit(self._native)

    def track_changes_since(self, parent: TableFiles) -> None:
        """Makes the next delta of freshly loaded tables their difference from mapped ones."""
        _core.track_changes_since(self._native, parent._native)


class HasTableFiles(Protocol):
    """All that code which saves or loads needs of an ``Embeddings``."""

    _files: TableFiles


def stage(
    embeddings: HasTableFiles,
    folders: StrPath | Sequence[StrPath],
    *,
    optimizer_state: bool = True,
    only: Collection[str] | None = None,
) -> Callable[[], None]:
    """Reads this worker's shard, and returns the call that puts it in place. No collective runs.

    With ``only``, those tables are read, and may have grown since; the others start empty.
    """
    return embeddings._files.stage(folders, optimizer_state=optimizer_state, only=only)


def reading(folder: StrPath) -> contextlib.AbstractContextManager[object]:
    """Keeps other processes from saving to ``folder``."""
    return contextlib.closing(_core.FolderLock(_as_path(folder), writing=False))


def keeps_its_rows(saved: Table, table: Table) -> bool:
    """Whether every id would find the row in ``table`` that it had in ``saved``."""
    return _core.keeps_its_rows(saved._to_native("saved"), table._to_native("declared"))


def _as_path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or "\0" in str(folder):
        raise ConfigError(f"a folder must be a path, not {folder!r}.")
    if "://" in str(folder):
        shown = without_secrets(str(folder))
        raise ConfigError(f"tables are saved in local folders, not at {shown}.")
    return Path(folder)
