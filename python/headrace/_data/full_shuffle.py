"""A dataset whose rows are shuffled all together, through a scratch file on each machine."""

from __future__ import annotations

import fcntl
import os
import secrets
import socket
import zlib
from contextlib import ExitStack
from typing import Any

from headrace import _core
from headrace._data.dataset import Dataset, _to_options
from headrace._data.source import Mix
from headrace._distributed.group import Group
from headrace._errors import DataError

# In file order long rows may sit together, so that a whole batch of them would not fit.
_MAX_COPIED_ROWS = 64


class FullyShuffled(Dataset):
    """A shuffled ``dataset`` that reads a copy of its fields in random order.

    The copy depends only on the data and the seed. Every worker of ``group`` must make this call.
    Those that share a machine and a ``TMPDIR`` share one copy, which has no name and so disappears
    with them.
    """

    def __init__(self, dataset: Dataset, group: Group) -> None:
        dataset._pin(group.on_first("shuffling the data", lambda: dataset._snapshots))
        vars(self).update(vars(dataset))
        self._group = group
        self._shuffle()

    def _open(self, mix: Mix) -> None:
        """All workers move to another snapshot together."""
        super()._open(mix)
        self._shuffle()

    def _shuffle(self) -> None:
        group = self._group
        folder = os.environ.get("TMPDIR") or "/tmp"
        token = group.on_first("shuffling the data", lambda: secrets.token_hex(16))
        path = f"{folder}/headrace-{token}-{zlib.crc32(socket.gethostname().encode()):08x}"
        options = _to_options(self._settings | {"lanes": self._lanes})
        with ExitStack() as stack:
            with ExitStack() as naming:
                descriptor, is_writer = group.jointly(
                    "shuffling the data", lambda: _open_shared(path, stack, naming)
                )

            def fill() -> None:
                if not is_writer:
                    # Unlike a collective, a lock has no timeout.
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
                    return
                try:
                    _core.write_shuffled_copy(_in_order(self), folder, descriptor, options)
                finally:
                    fcntl.flock(descriptor, fcntl.LOCK_UN)

            group.jointly("shuffling the data", fill)
            self._native = _core.open_shuffled_copy(self._native, folder, descriptor, options)
        self._move_to(self._start_of(0))

    def _identity(self) -> tuple[str, dict[str, Any]]:
        files, settings = super()._identity()
        return files, settings | {"full_shuffle": True}


def _open_shared(path: str, closing: ExitStack, naming: ExitStack) -> tuple[int, bool]:
    """Opens the file, and says whether this worker created it and so holds its lock.

    ``closing`` closes the file, and ``naming`` removes its name.
    """
    try:
        try:
            descriptor, created = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), True
        except FileExistsError:
            descriptor, created = os.open(path, os.O_RDONLY), False
        closing.callback(os.close, descriptor)
        if created:
            naming.callback(os.unlink, path)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        raise DataError(
            f"cannot create a scratch file in {os.path.dirname(path)}: {error.strerror}. Set "
            "TMPDIR to a folder with room for a decoded copy of the data."
        ) from error
    return descriptor, created


def _in_order(dataset: Dataset) -> _core.Dataset:
    """All of the rows, in batches no larger than a worker's."""
    rows = min(max(dataset._settings["batch_size"] // dataset._world_size, 1), _MAX_COPIED_ROWS)
    native = dataset._variant(
        batch_size=rows, shuffle=False, drop_remainder=False, rank=0, world_size=1
    )._native
    if native.fingerprint != dataset._native.fingerprint:
        raise DataError("the files have changed since the dataset was opened. Start again.")
    return native
