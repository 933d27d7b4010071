"""Mail between workers that are all on one machine.

A worker writes its messages into nameless memory that the others have mapped, and tells each over
a Unix socket where its own lies. That socket also shows at once that a worker has ended.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import socket
import struct
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from headrace._distributed.failures import lost_a_worker, timeout, waited_in_vain
from headrace._distributed.mail import Bytes
from headrace._errors import CapacityError, ConfigError

# Where a message starts and ends in its sender's outbox.
_NOTICE = struct.Struct("qq")
_RANK = struct.Struct("i")
_CREDENTIALS = struct.Struct("iII")
_MIN_OUTBOX, _MAX_IDLE_OUTBOX = 1 << 16, 1 << 24
_NOTHING = np.empty(0, np.uint8)


class _Outbox:
    """A file in memory, which one worker writes and the others read."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._mapped = descriptor, _NOTHING
        weakref.finalize(self, os.close, descriptor).atexit = False

    def room_for(self, size: int) -> Bytes:
        if not size <= len(self._mapped) <= max(4 * size, _MAX_IDLE_OUTBOX):
            capacity, self._mapped = max(size + size // 4, _MIN_OUTBOX), _NOTHING
            try:
                os.ftruncate(self.descriptor, capacity)
                # A write to a page that cannot be had would end the process with a signal.
                os.posix_fallocate(self.descriptor, 0, capacity)
                self._mapped = np.frombuffer(mmap.mmap(self.descriptor, capacity), np.uint8)
            except OSError as error:
                raise CapacityError(
                    f"cannot share {capacity:,} bytes with the other workers: {error.strerror}. "
                    "Free some memory, or set HEADRACE_SHARED_MEMORY=0."
                ) from None
        return self._mapped[:size]

    def read(self, start: int, end: int) -> Bytes:
        if end > len(self._mapped):
            memory = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
            self._mapped = np.frombuffer(memory, np.uint8)
        return self._mapped[start:end]


class SharedMail:
    """Each worker writes its two outboxes in turn.

    It has heard from all the others in one call before it starts the next, so by then none is
    still reading the outbox of the call before that.

    Args:
        count: Is told the bytes that each call sends.
    """

    def __init__(self, rank: int, size: int, count: Callable[[int], None]) -> None:
        self._rank, self._size, self._count = rank, size, count
        self._links: dict[int, socket.socket] = {}
        self._outboxes = {rank: [_Outbox(os.memfd_create("headrace")) for _ in range(2)]}
        self._turn = 0
        weakref.finalize(self, _close_all, self._links).atexit = False

    def deliver(self, phase: str, messages: Sequence[Sequence[Bytes]], context: str) -> list[Bytes]:
        self._turn = 1 - self._turn
        total = sum(len(piece) for pieces in messages for piece in pieces)
        self._count(total)
        outbox, end = self._outboxes[self._rank][self._turn].room_for(total), 0
        received = [_NOTHING] * self._size
        try:
            for worker, link in self._links.items():
                start = end
                for piece in messages[worker]:
                    outbox[end : end + len(piece)] = piece
                    end += len(piece)
                link.sendall(_NOTICE.pack(start, end), socket.MSG_NOSIGNAL)
            for worker, link in self._links.items():
                notice = link.recv(_NOTICE.size)
                if len(notice) < _NOTICE.size:
                    raise lost_a_worker(phase)
                received[worker] = self._outboxes[worker][self._turn].read(*_NOTICE.unpack(notice))
        except BaseException as error:
            # Half an exchange leaves the turns out of step, so no other may follow it.
            self.close()
            if isinstance(error, TimeoutError):
                raise waited_in_vain(phase) from error
            if isinstance(error, OSError):
                raise lost_a_worker(phase) from error
            raise
        return received

    def close(self) -> None:
        _close_all(self._links)

    def call(self, addresses: Sequence[str]) -> None:
        """Calls the workers of lower rank. Raises ``OSError`` if one is on another machine."""
        for worker, address in enumerate(addresses[: self._rank]):
            self._links[worker] = link = _new_socket()
            link.connect(address)
            self._introduce(link)

    def answer(self, listener: socket.socket) -> None:
        """Once all have called: takes the calls, and then the answers to this worker's own."""
        called = list(self._links.values())
        for _ in range(self._rank + 1, self._size):
            link = listener.accept()[0]
            link.settimeout(listener.gettimeout())
            self._introduce(link)
            self._links[self._meet(link)] = link
        for link in called:
            self._meet(link)

    def _introduce(self, link: socket.socket) -> None:
        credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
            link.close()
            raise PermissionError("the other end belongs to another user")
        own = [outbox.descriptor for outbox in self._outboxes[self._rank]]
        socket.send_fds(link, [_RANK.pack(self._rank)], own)

    def _meet(self, link: socket.socket) -> int:
        message, descriptors, _, _ = socket.recv_fds(link, _RANK.size, 2)
        outboxes = list(map(_Outbox, descriptors))
        if len(message) != _RANK.size or len(outboxes) != 2:
            raise ConnectionError("the other end shared no memory")
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        worker: int = _RANK.unpack(message)[0]
        self._outboxes[worker] = outboxes
        return worker


def share_memory(
    rank: int, size: int, gather: Callable[[Any], list[Any]], count: Callable[[int], None]
) -> SharedMail | None:
    """All workers call this. It gives all ``None`` unless all can share memory."""
    setting = os.environ.get("HEADRACE_SHARED_MEMORY", "1")
    if setting not in ("0", "1"):
        raise ConfigError(f"HEADRACE_SHARED_MEMORY must be 0 or 1, not {setting!r}.")
    # An abstract address leaves nothing behind, and only this network namespace can reach it.
    address = f"\0headrace-{secrets.token_hex(16)}"
    with contextlib.ExitStack() as stack:
        mail = None
        if setting == "1" and _has_descriptors_for(size):
            with contextlib.suppress(OSError):
                listener = stack.enter_context(_new_socket())
                listener.bind(address)
                listener.listen(size)
                mail = SharedMail(rank, size, count)
        addresses = gather(mail and address)
        if mail is None or None in addresses:
            return None
        for step in (partial(mail.call, addresses), partial(mail.answer, listener)):
            succeeded = True
            try:
                step()
            except OSError:
                # The others may be waiting for this worker's answer.
                succeeded = False
                listener.close()
                mail.close()
            if not all(gather(succeeded)):
                return None
    return mail


def _has_descriptors_for(workers: int) -> bool:
    """Each other worker takes a socket, and two for each outbox. The data's files need some too."""
    return 5 * workers <= os.sysconf("SC_OPEN_MAX") // 8


def _new_socket() -> socket.socket:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.settimeout(timeout().total_seconds())
    return link


def _close_all(links: dict[int, socket.socket]) -> None:
    for link in links.values():
        link.close()
