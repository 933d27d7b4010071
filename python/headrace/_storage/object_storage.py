"""A run in an object store, by way of a temporary folder."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow.fs

from headrace._storage.interface import Storage
from headrace._storage.lease import Lease
from headrace._storage.lease_files import LEASE, LeaseFile, S3LeaseFile
from headrace._storage.stores import PIECE_BYTES, open_store, upload, without_secrets


class ObjectStorage(Storage):
    def __init__(self, uri: str) -> None:
        self.name = without_secrets(uri)
        self._store, self._root = open_store(uri)
        self.local = Path(tempfile.mkdtemp(prefix="headrace-run-"))
        weakref.finalize(self, shutil.rmtree, self.local, ignore_errors=True)
        self.address = uri
        self._lease: Lease | None = None

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        kind = S3LeaseFile if self._store.type_name == "s3" else LeaseFile
        lease = Lease(kind(self.address, self._store, self._root), self.name)
        with lease.held():
            self._lease = lease
            try:
                yield
            finally:
                self._lease = None

    @contextlib.contextmanager
    def _changing(self, action: str, name: str) -> Iterator[None]:
        if self._lease is not None:
            self._lease.require()
        with self.doing(action, name):
            yield

    def names(self, folder: str = "") -> list[str]:
        with self.doing("list", folder):
            found = self._store.get_file_info(
                pyarrow.fs.FileSelector(self._path(folder), allow_not_found=True)
            )
        return sorted(info.base_name for info in found if info.base_name != LEASE)

    def read(self, name: str) -> bytes | None:
        with (
            self.doing("read", name),
            contextlib.suppress(FileNotFoundError),
            self._store.open_input_stream(self._path(name), compression=None) as stream,
        ):
            return bytes(stream.read())
        return None

    def write(self, name: str, content: bytes) -> None:
        with (
            self._changing("write", name),
            self._store.open_output_stream(self._path(name), compression=None) as stream,
        ):
            stream.write(content)

    def _upload(self, path: Path, name: str) -> None:
        with self._changing("write", name):
            upload(path, self._store, self._path(name))

    def persist(self, folder: str, files: Iterable[str]) -> None:
        for file in files:
            self._upload(self.draft(folder) / file, f"{folder}/{file}")
            (self.draft(folder) / file).unlink()

    def commit(self, folder: str, marker: str) -> None:
        self.persist(folder, [marker])

    def remove(self, name: str, marker: str = "") -> None:
        with self._changing("remove", name):
            for path in filter(None, (marker and self._path(f"{name}/{marker}"), self._path(name))):
                kind = self._store.get_file_info(path).type
                if kind != pyarrow.fs.FileType.NotFound:
                    is_file = kind == pyarrow.fs.FileType.File
                    delete = self._store.delete_file if is_file else self._store.delete_dir
                    delete(path)
        shutil.rmtree(self.local / name, ignore_errors=True)

    def fetch(self, names: Iterable[str]) -> None:
        for name in names:
            with self.doing("read", name):
                (self.local / name).parent.mkdir(parents=True, exist_ok=True)
                (self.local / name).unlink(missing_ok=True)
                with (
                    self._store.open_input_stream(self._path(name), compression=None) as stream,
                    (self.local / name).open("wb") as file,
                ):
                    shutil.copyfileobj(stream, file, PIECE_BYTES)

    def send(self, names: Iterable[str]) -> None:
        for name in names:
            self._upload(self.local / name, name)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")
