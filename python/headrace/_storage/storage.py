"""A run in a local folder, and the choice between that and an object store."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from headrace import _core
from headrace._arguments import StrPath
from headrace._errors import ConfigError
from headrace._storage.durable import locked, replacing, sync
from headrace._storage.interface import Storage
from headrace._storage.object_storage import ObjectStorage
from headrace._storage.stores import local_path


class LocalStorage(Storage):
    def __init__(self, folder: StrPath) -> None:
        self.name, self.local = os.fspath(folder), Path(folder).absolute()
        self.address = str(self.local)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        existed = self.local.exists()
        try:
            self.local.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot create the folder {self.name}: {error.strerror}.") from None
        with locked(self.local, exclusive=True, wait=False):
            try:
                yield
            except BaseException:
                if not existed:
                    with contextlib.suppress(OSError):
                        self.local.rmdir()
                raise

    def names(self, folder: str = "") -> list[str]:
        with self.doing("list", folder), contextlib.suppress(FileNotFoundError):
            return sorted(os.listdir(self.local / folder))
        return []

    def read(self, name: str) -> bytes | None:
        with self.doing("read", name), contextlib.suppress(FileNotFoundError):
            return (self.local / name).read_bytes()
        return None

    def write(self, name: str, content: bytes) -> None:
        with self.doing("write", name), replacing(self.local / name) as draft:
            draft.write_bytes(content)

    def persist(self, folder: str, files: Iterable[str]) -> None:
        draft = self.draft(folder)
        _core.sync_paths([draft / file for file in files])

    def commit(self, folder: str, marker: str) -> None:
        draft = self.draft(folder)
        with self.doing("write", folder):
            for path in (
                draft / marker,
                *(path for path in draft.iterdir() if path.is_dir()),
                draft,
            ):
                sync(path)
            self.remove(folder)
            draft.rename(self.local / folder)
            sync(draft.parent)
            sync(self.local)

    def remove(self, name: str, marker: str = "") -> None:
        path = self.local / name
        with self.doing("remove", name):
            if path.is_dir():
                hidden = path.with_name(f".{path.name.lstrip('.')}.old")
                if hidden != path:
                    shutil.rmtree(hidden, ignore_errors=True)
                shutil.rmtree(path.rename(hidden))
            else:
                path.unlink(missing_ok=True)

    def fetch(self, names: Iterable[str]) -> None:
        """The files of a local run are already in place."""

    def send(self, names: Iterable[str]) -> None:
        """The files of a local run are already in place."""


def open_storage(place: StrPath) -> Storage:
    if not isinstance(place, str | os.PathLike):
        raise ConfigError(f"a run must be a folder or a URI, not {place!r}.")
    path = local_path(place)
    return ObjectStorage(os.fspath(place)) if path is None else LocalStorage(path)
