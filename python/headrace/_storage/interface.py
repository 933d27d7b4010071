"""Where a run's files are kept. Names are relative to the run, with "/" between their parts."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from headrace._errors import CheckpointError, StoreError
from headrace._storage.stores import is_outage


@contextlib.contextmanager
def reporting(failure: str) -> Iterator[None]:
    """Turns an error of a disk or a store into ours, which starts with ``failure``."""
    try:
        yield
    except OSError as error:
        kind = StoreError if is_outage(error) else CheckpointError
        raise kind(f"{failure}: {error.strerror or error}.") from None


class Storage(ABC):
    """A folder is written in a local draft, and exists only once it is committed.

    Attributes:
        address: What opens it again. Unlike ``name``, it may hold secrets.
        local: The run's folder, or for an object store one of this process's own.
    """

    name: str
    address: str
    local: Path

    @abstractmethod
    def claim(self) -> AbstractContextManager[None]:
        """Keeps other jobs out. If one takes over all the same, every change fails from then on."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """What is in a folder, sorted; nothing if it does not exist."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """``None`` if there is no such file."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Replaces a file atomically."""

    @abstractmethod
    def persist(self, folder: str, files: Iterable[str]) -> None:
        """Makes files of the folder's draft durable."""

    @abstractmethod
    def commit(self, folder: str, marker: str) -> None:
        """Lets the folder exist. ``marker`` is the file of its draft that shows it to be whole."""

    @abstractmethod
    def remove(self, name: str, marker: str = "") -> None:
        """A folder loses its ``marker`` first."""

    @abstractmethod
    def fetch(self, names: Iterable[str]) -> None:
        """Brings files to the same names under ``local``."""

    @abstractmethod
    def send(self, names: Iterable[str]) -> None:
        """Takes files under ``local`` to the same names in the run, in this order."""

    def publish(self, folder: str) -> None:
        """Sends all files of a folder under ``local``."""
        self.send(f"{folder}/{path.name}" for path in sorted((self.local / folder).glob("*")))

    def draft(self, folder: str) -> Path:
        path = self.local / folder
        return path.with_name(f".{path.name}.tmp")

    def doing(self, action: str, name: str = "") -> AbstractContextManager[None]:
        return reporting(f"cannot {action} {self.name}/{name}")
