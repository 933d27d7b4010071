"""Finds the newest export that opens, and follows newer ones."""

from __future__ import annotations

import contextlib
import copy
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow.fs

from headrace._errors import CheckpointError, DataError, Error, StoreError
from headrace._recipe.export_chain import EXPORT_FILE
from headrace._serve.predictor import Predictor
from headrace._serve.server.crosses import ListCrosses
from headrace._serve.server.log import log
from headrace._serve.server.mirror import Mirror
from headrace._storage.storage import open_storage
from headrace._storage.stores import child_of, local_path, open_store

_NUMBER = re.compile("[0-9]+")
# How long a version that did not open is left alone while nothing changes.
_RETRY_SECONDS = 60


class Version(NamedTuple):
    """A model and its folder's name. The predictor is never updated."""

    name: str
    predictor: Predictor
    list_crosses: ListCrosses


@dataclass
class _Failure:
    """Why a version did not open, and the state of the folder then and at the last poll."""

    message: str
    retry_at: float
    state_tried: object
    state_seen: object


class Versions:
    """One thread may call ``poll`` while any number read the attributes.

    Args:
        shared_folder: Where several workers keep one copy of the exports of a store.

    Attributes:
        current: What to answer with. A request must read it once.
        newest: The highest number in the folder, whether or not it opened.
    """

    def __init__(self, folder: str, threads: int, shared_folder: Path | None = None) -> None:
        self._folder, self._threads = folder, threads
        self._storage = open_storage(folder)
        self._mirror = None
        if shared_folder is not None and local_path(folder) is None:
            self._mirror = Mirror(shared_folder)
        self._failures: dict[str, _Failure] = {}
        self._listing_failure = ""
        names = self._storage.names()
        self.follows = EXPORT_FILE not in names
        if self.follows:
            numbered = _numbered(names)
            self.current = self._open_first(numbered)
            self.newest = int(numbered[0])
        else:
            self.current, self.newest = self._open("1", folder, None), 1

    def poll(self) -> None:
        """Takes the highest newer version that opens. Failures are logged, once each."""
        try:
            names = _numbered(self._storage.names())
        except Error as error:
            if str(error) != self._listing_failure:
                log(f"Still serving version {self.current.name}: {error}")
            self._listing_failure = str(error)
            return
        self._listing_failure = ""
        newer = [name for name in names if int(name) > int(self.current.name)]
        self.newest = int(newer[0] if newer else self.current.name)
        self._failures = {name: each for name, each in self._failures.items() if name in newer}
        for name in newer:
            # A delta may have been waiting for its parent, so the other folders count too.
            state = (self._files(name), names, self.current.name)
            if self._is_worth_trying(name, state) and self._try(name, state):
                return

    def _open_first(self, names: list[str]) -> Version:
        if not names:
            raise CheckpointError(
                f"{self._storage.name} is not an export, and holds none in a folder named by a "
                f"number. Write one with: headrace export RUN --output {self._storage.name}/1"
            )
        errors = []
        for name in names:
            try:
                return self._open(name, child_of(self._folder, name), None)
            except StoreError:
                raise  # An outage is no reason to start with an old model.
            except Error as error:
                errors.append(error)
                self._note_failure(name, None, error)
        raise CheckpointError(f"no version in {self._storage.name} opens: {errors[0]}")

    def _is_worth_trying(self, name: str, state: object) -> bool:
        """After a failure: once its files have changed, and have then stopped changing."""
        if (failure := self._failures.get(name)) is None:
            return True
        is_steady, failure.state_seen = state == failure.state_seen, state
        return is_steady and (state != failure.state_tried or time.monotonic() > failure.retry_at)

    def _try(self, name: str, state: object) -> bool:
        try:
            self.current = self._open(name, child_of(self._folder, name), self.current.predictor)
        except Exception as error:  # No export, however odd, may end the old model's service.
            self._note_failure(name, None if isinstance(error, StoreError) else state, error)
            return False
        log(f"Serving version {name}.")
        return True

    def _note_failure(self, name: str, state: object, error: Exception) -> None:
        message = str(error) if isinstance(error, Error) else repr(error)
        if name not in self._failures or self._failures[name].message != message:
            log(f"Skipping version {name} until it opens: {message}")
        self._failures[name] = _Failure(message, time.monotonic() + _RETRY_SECONDS, state, state)

    def _open(self, name: str, place: str, previous: Predictor | None) -> Version:
        with contextlib.ExitStack() as stack:
            if self._mirror is not None:
                known = None if previous is None else previous._model.opened._chain
                place = stack.enter_context(self._mirror.local_copy(place, known))
            if previous is None:
                predictor = Predictor(place, threads=self._threads)
            else:
                predictor = copy.copy(previous)
                predictor.update(place)
        # The first call is slow, and shows whether the dense model runs. A model may refuse nulls.
        call = predictor.predict if predictor.target is None else predictor.recommend
        with contextlib.suppress(DataError):
            call([dict.fromkeys(predictor.columns)])
        return Version(name, predictor, ListCrosses(predictor))

    def _files(self, name: str) -> list[tuple[str, int | None, int | None]]:
        """The paths, sizes and times of a version's files; nothing if they cannot be listed."""
        place = child_of(self._folder, name)
        with contextlib.suppress(OSError, Error):
            if local_path(place) is None:
                store, path = open_store(place)
            else:
                store, path = pyarrow.fs.LocalFileSystem(), os.path.abspath(place)
            found = store.get_file_info(pyarrow.fs.FileSelector(path, recursive=True))
            return sorted((each.path, each.size, each.mtime_ns) for each in found if each.is_file)
        return []


def _numbered(names: list[str]) -> list[str]:
    """The names of versions, highest first."""
    return sorted(filter(_NUMBER.fullmatch, names), key=int, reverse=True)
