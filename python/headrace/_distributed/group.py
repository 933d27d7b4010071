"""The collectives that Headrace's policies are written in. With one worker they cost nothing."""

from __future__ import annotations

import functools
import json
import os
import socket
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace import _errors

# Exit handlers run last to first, so this early one runs after those of the program.
from headrace._distributed import shutdown  # noqa: F401
from headrace._distributed.mail import ALIGNMENT, Bytes, Mail, PaddedMail, split
from headrace._distributed.place import place, restarts, running_group
from headrace._distributed.shared_memory import share_memory
from headrace._errors import ConfigError, Error, WorkerError

if TYPE_CHECKING:
    import torch

    from headrace._distributed.gloo import Connector, Transport

T = TypeVar("T")
# Bytes from or for all workers in the order of their ranks, and how many are each one's.
Buffers = tuple[Bytes, list[int]]
# The same as one array for each worker.
Part = Sequence[Bytes]

# Every message starts with its phase, the checksum of what must agree, and the sizes of its parts.
# Workers that are out of step thus get an error instead of each other's bytes.
_HEADER = struct.Struct("44sI")


class PendingSum:
    """Values that travel with a group's next exchange, instead of in one of their own."""

    def __init__(
        self, group: Group, phase: str, values: Callable[[], ArrayLike], carrier: str | None
    ) -> None:
        self.phase, self.carrier = phase, carrier
        self.total: NDArray[np.float64] | None = None
        self._group, self._values = group, values

    @functools.cached_property
    def own(self) -> NDArray[np.float64]:
        return np.array(self._values(), np.float64)

    def result(self) -> NDArray[np.float64]:
        """The sum over the workers. If no exchange has carried the values yet, it makes one."""
        if self._group.size == 1:
            return self.own
        if self.total is None:
            self.carrier = None
            self._group.exchange_many(self.phase, [])
        assert self.total is not None
        return self.total


class Group:
    """All workers must make the same calls in the same order, from one thread at a time.

    Attributes:
        ahead, files: The same workers again, for the threads that read ahead and that save.
        context: What all workers know to come next; by default, the phase that came last.
        collectives, bytes_sent: All that went over the transport, headers and padding included.
    """

    def __init__(self, rank: int = 0, size: int = 1, transport: Transport | None = None) -> None:
        self.rank, self.size, self.transport = rank, size, transport
        self.ahead = self.files = self
        self.connector: Connector | None = None
        self.context = ""
        self._mail: Mail = PaddedMail(rank, self._all_to_all)
        self._pending: list[PendingSum] = []
        self._transports: dict[torch.device, Transport] = {}
        self.seconds, self.collectives, self.bytes_sent = 0.0, 0, 0

    def try_shared_memory(self) -> None:
        gather = functools.partial(self.gather, "connecting")
        self._mail = share_memory(self.rank, self.size, gather, self._count) or self._mail

    def exchange(self, phase: str, data: Bytes, sizes: Sequence[int], check: str = "") -> Buffers:
        """Sends each worker its ``sizes`` bytes of ``data``, and returns what they sent here.

        All must name the same ``phase``, and have the same ``check``, which says what must agree.
        """
        return join(self.exchange_many(phase, [split(data, sizes)], check)[0])

    def exchange_many(self, phase: str, parts: Sequence[Part], check: str = "") -> list[Part]:
        """Several exchanges as one collective. What it returns is valid until the next one."""
        if self.transport is None:
            return list(parts)
        pending = [each for each in self._pending if each.carrier in (None, phase)]
        self._pending = [each for each in self._pending if each not in pending]
        parts = [*parts, *([each.own.view(np.uint8)] * self.size for each in pending)]
        agreed = [check, len(parts), *((each.phase, len(each.own)) for each in pending)]
        header = _HEADER.pack(phase.encode(), zlib.crc32(repr(agreed).encode()))
        pieces = [[part[worker] for part in parts] for worker in range(self.size)]
        messages = [
            [] if worker == self.rank else _pack(header, each) for worker, each in enumerate(pieces)
        ]
        # After a disagreement, too, all workers must have the same context.
        context, self.context, start = self.context, "", time.perf_counter()
        arrived = self._mail.deliver(phase, messages, context)
        self.seconds += time.perf_counter() - start
        for worker, message in enumerate(arrived):
            if worker == self.rank:
                continue
            if (theirs := message[: _HEADER.size].tobytes()) != header:
                raise self._out_of_step(phase, check, worker, theirs)
            pieces[worker] = _unpack(message, len(parts))
        self.context = phase
        received: list[Part] = list(zip(*pieces, strict=True))
        for each in reversed(pending):
            each.total = sum_of(received.pop())
        return received

    @contextmanager
    def carrying(
        self, phase: str, values: ArrayLike | Callable[[], ArrayLike], carrier: str | None = None
    ) -> Iterator[PendingSum]:
        """Like ``sum``, but the values go with the next exchange within the block.

        With a ``carrier``, only an exchange of that phase takes them. A function gives them then.
        """
        pending = PendingSum(self, phase, values if callable(values) else lambda: values, carrier)
        if self.size > 1:
            self._pending.append(pending)
        try:
            yield pending
        finally:
            if pending in self._pending:
                self._pending.remove(pending)

    def _all_to_all(
        self, phase: str, data: Bytes, sizes: Sequence[int], expected: Sequence[int]
    ) -> Bytes:
        assert self.transport is not None
        self._count(sum(sizes) - sizes[self.rank])
        return self.transport.all_to_all(phase, data, sizes, expected)

    def _count(self, size: int) -> None:
        self.collectives += 1
        self.bytes_sent += size

    def broadcast(self, phase: str, data: Bytes, check: str) -> None:
        """Overwrites ``data`` with the first worker's. ``check`` must imply its size."""
        if self.transport is None:
            return
        self.send(phase, {}, check)
        if len(data):
            self.collectives += 1
            self.bytes_sent += len(data) if self.rank == 0 else 0
            with self.waiting():
                self.transport.broadcast(phase, data)

    def exchange_tensors(
        self, phase: str, data: torch.Tensor, sizes: Sequence[int]
    ) -> tuple[torch.Tensor, list[int]]:
        """Like ``exchange``, for bytes on a device. Between GPUs they go by NCCL."""
        told, _ = self.exchange(phase, np.array(sizes, np.int64).view(np.uint8), [8] * self.size)
        expected = told.view(np.int64).tolist()
        transport, device = self.transport_for(data.device), data.device
        if transport is self.transport:
            data = data.cpu()
        self.collectives += 1
        self.bytes_sent += sum(sizes) - sizes[self.rank]
        with self.waiting():
            return transport.all_to_all_tensors(phase, data, sizes, expected).to(device), expected

    def devices(self, device: torch.device) -> list[Any]:
        """Each worker's host and GPU, or ``None``."""
        import torch

        name = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        return self.gather("comparing devices", name and [socket.gethostname(), name])

    def transport_for(self, device: torch.device) -> Transport:
        """NCCL if every worker has a GPU of its own, and else the host's."""
        assert self.transport is not None
        assert self.connector is not None
        if device not in self._transports:
            devices = self.devices(device)
            has_own = all(each and devices.count(each) == 1 for each in devices)
            self._transports[device] = (
                self.connector.connect(f"nccl-{self.collectives}", "nccl")
                if has_own
                else self.transport
            )
        return self._transports[device]

    @contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

    def send(self, phase: str, messages: Mapping[int, bytes], check: str = "") -> list[bytes]:
        """Sends to the workers that ``messages`` names, and returns what each sent here."""
        parts = [np.frombuffer(messages.get(each, b""), np.uint8) for each in range(self.size)]
        return [each.tobytes() for each in self.exchange_many(phase, [parts], check)[0]]

    def gather_arrays(self, phase: str, array: NDArray[Any], check: str = "") -> list[NDArray[Any]]:
        """Each worker's array, flat. All have the same dtype."""
        messages = dict.fromkeys(range(self.size), array.tobytes())
        return [np.frombuffer(part, array.dtype) for part in self.send(phase, messages, check)]

    def gather(self, phase: str, value: Any) -> list[Any]:
        """Each worker's value, which is plain JSON data."""
        if self.size == 1:
            return [value]
        return list(
            map(
                json.loads,
                self.send(phase, dict.fromkeys(range(self.size), json.dumps(value).encode())),
            )
        )

    def sum(self, phase: str, values: ArrayLike, check: str = "") -> NDArray[np.float64]:
        """Sums ``values`` over the workers. The result is bitwise the same on all."""
        own = np.asarray(values, np.float64)
        if self.transport is None:
            return own
        return sum_of(
            self.exchange_many(phase, [[own.ravel().view(np.uint8)] * self.size], check)[0]
        )

    def jointly(self, phase: str, work: Callable[[], T]) -> T:
        """Runs ``work`` on every worker. If it fails on one, it fails on all."""
        try:
            result = work()
        except Exception as error:
            self.gather(
                phase,
                [type(error).__name__ if isinstance(error, Error) else "WorkerError", str(error)],
            )
            raise
        for worker, failure in enumerate(self.gather(phase, None)):
            if failure is not None:
                raise getattr(_errors, failure[0], Error)(f"on worker {worker}: {failure[1]}")
        return result

    def on_first(self, phase: str, work: Callable[[], Any]) -> Any:
        """Runs ``work`` on the first worker, and gives all its result as plain JSON data."""
        return self.gather(phase, self.jointly(phase, work if self.rank == 0 else lambda: None))[0]

    def was_restarted(self) -> bool:
        """Whether a launcher has started the job again. Only the one that saw a failure counts."""
        return any(self.gather("comparing restarts", restarts()))

    def require_same(self, what: str, settings: Mapping[str, Any]) -> None:
        first, *others = self.gather("comparing settings", dict(settings))
        for worker, other in enumerate(others, 1):
            for key in {**first, **other}:
                if first.get(key) != other.get(key):
                    raise ConfigError(
                        f"the workers differ in {what}: {key} is {first.get(key)!r} on "
                        "worker 0, but "
                        f"{other.get(key)!r} on worker {worker}. Give all the same."
                    )

    def _out_of_step(self, phase: str, check: str, other: int, header: bytes) -> WorkerError:
        theirs = _HEADER.unpack(header)[0].rstrip(b"\0").decode()
        if theirs == phase:
            return WorkerError(
                f"workers {self.rank} and {other} differ in {phase}. Here it is: "
                f"{check or 'other data'}. Give all the same."
            )
        return WorkerError(
            f"worker {self.rank} is in {phase}, but worker {other} is in {theirs}. "
            "All workers must make the same calls in the same order."
        )


def _pack(header: bytes, pieces: Sequence[Bytes]) -> list[Bytes]:
    """Pads each piece, so that all arrive aligned."""
    message = [np.frombuffer(header + struct.pack(f"{len(pieces)}q", *map(len, pieces)), np.uint8)]
    for piece in pieces:
        message.append(piece)
        if padding := -len(piece) % ALIGNMENT:
            message.append(np.zeros(padding, np.uint8))
    return message


def _unpack(message: Bytes, count: int) -> list[Bytes]:
    pieces, start = [], _HEADER.size + struct.calcsize(f"{count}q")
    for size in struct.unpack_from(f"{count}q", message.data, _HEADER.size):
        pieces.append(message[start : start + size])
        start += size + -size % ALIGNMENT
    return pieces


def join(part: Part) -> Buffers:
    return np.concatenate(part), list(map(len, part))


def sum_of(part: Part) -> NDArray[np.float64]:
    """The sum of one float64 array from each worker."""
    with np.errstate(all="ignore"):
        return np.asarray(np.concatenate(part).view(np.float64).reshape(len(part), -1).sum(axis=0))


ALONE = Group()
_lock = threading.Lock()
# The group, and the process and the program's own group that it was made in.
_connected: tuple[Group, int, object] | None = None


def current_group() -> Group:
    """The first call among several workers connects them, so all must make it."""
    global _connected
    rank, size = place()
    if size == 1:
        return ALONE
    with _lock:
        distributed = running_group()
        world = distributed and distributed.group.WORLD
        if _connected is None or _connected[2] not in (None, world):
            from headrace._distributed.gloo import Connector

            connector = Connector()
            group, ahead, files = (
                Group(rank, size, connector.connect(name)) for name in ("main", "ahead", "files")
            )
            for each in (group, ahead):
                each.try_shared_memory()
            group.ahead, group.files, group.connector = ahead, files, connector
            _connected = group, os.getpid(), world
        if _connected[1] != os.getpid():
            raise ConfigError(
                "a forked process cannot act as a worker. Start it with spawn instead."
            )
        return _connected[0]
