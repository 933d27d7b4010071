"""Tables spread over workers: the collectives between the phases that C++ offers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._distributed.group import Buffers, Group, Part, join
from headrace._distributed.mail import Bytes, split
from headrace._embedding.config import Table
from headrace._embedding.gpu import Gpu


class Shards:
    def __init__(
        self, native: _core.Embeddings, tables: Mapping[str, Table], group: Group, wire: str
    ) -> None:
        self.group = group
        self._native, self._tables = native, tables
        self.gpu: Gpu | None = None
        self._exchange = _core.Exchange(native, _core.Precision[wire])
        self._inbox = np.empty(0, np.uint8)

    def request(
        self, group: Group, prepared: _core.Prepared, check: str, rows: int, *, training: bool
    ) -> tuple[Buffers, float]:
        """The workers' requests, and this worker's fraction of their ``rows``."""
        phase = "a training lookup" if training else "a lookup"
        with group.carrying("counting rows", [rows]) as total:
            requests = group.exchange(phase, *self._exchange.request(prepared, training), check)
            return requests, rows / max(float(total.result()[0]), 1)

    def answer(
        self,
        prepared: _core.Prepared,
        requests: Buffers,
        *,
        training: bool,
        ahead: bool,
        on_gpu: bool,
    ) -> _core.Lookup:
        if (gpu := self.gpu) is not None:
            rows, sizes = self.group.exchange_tensors(
                "a lookup through GPUs",
                *_core.gpu_serve(self._native, self._exchange, *requests, training, gpu.stream),
            )
            return _core.gpu_pool(
                self._exchange, prepared, rows.data_ptr(), sizes, gpu.stream, on_gpu
            )
        answers = self._exchange.serve(*requests, training)
        phase = "a prepared lookup" if ahead else "the rows of a lookup"
        [received] = self.group.exchange_many(phase, [split(*answers)])
        return self._exchange.pool(prepared, *self._join(received))

    def exchange_gradients(self, scale: float) -> None:
        if (gpu := self.gpu) is not None:
            gradients, sizes = self.group.exchange_tensors(
                "a step through GPUs",
                *_core.gpu_send_gradients(self._native, self._exchange, scale, gpu.stream),
            )
            _core.gpu_receive_gradients(self._exchange, gradients.data_ptr(), sizes, gpu.stream)
            return
        [received] = self.group.exchange_many("a step", [self.send_gradients(scale)])
        self.receive_gradients(received)

    def send_gradients(self, scale: float) -> list[Bytes]:
        """The first half of ``exchange_gradients``, for tables that use no GPU."""
        return split(*self._exchange.send_gradients(scale))

    def receive_gradients(self, received: Part) -> None:
        self._exchange.receive_gradients(*self._join(received))

    def _join(self, part: Part) -> Buffers:
        """Valid until the next call. Fresh memory in each step would cost more than the copy."""
        sizes = list(map(len, part))
        total = sum(sizes)
        if not total <= len(self._inbox) <= 8 * total + (1 << 20):
            self._inbox = np.empty(total + total // 4, np.uint8)
        return np.concatenate(part, out=self._inbox[:total]), sizes

    def owned(
        self, table: str, ids: NDArray[np.int64], rows: NDArray[np.float32] | None, phase: str
    ) -> tuple[NDArray[np.int64], Any]:
        """Sends ``ids`` and ``rows`` to their owners, and returns those that came here."""
        dim, ids = self._tables[table].dim, ids.reshape(-1)
        positions = self._split_by_owner(table, ids, phase)
        arrays: list[NDArray[Any]] = [ids] if rows is None else [ids, rows.reshape(-1, dim)]
        received = self.group.exchange_many(
            phase,
            [[_as_bytes(array[each]) for each in positions] for array in arrays],
            f'table "{table}"',
        )
        own_rows = None if rows is None else join(received[1])[0].view(np.float32).reshape(-1, dim)
        return join(received[0])[0].view(np.int64), own_rows

    def read(self, table: str, ids: NDArray[np.int64], out: NDArray[np.float32]) -> None:
        dim, ids = self._tables[table].dim, ids.reshape(-1)
        positions = self._split_by_owner(table, ids, "read()")
        if self._tables[table]._is_replicated:
            positions = [
                each if worker == self.group.rank else each[:0]
                for worker, each in enumerate(positions)
            ]
        [received] = self.group.exchange_many(
            "read()", [[_as_bytes(ids[each]) for each in positions]], f'table "{table}"'
        )
        asked, sizes = join(received)
        rows = np.empty((len(asked) // ids.itemsize, dim), np.float32)
        self._native.read(table, asked.view(np.int64), rows)
        sizes = [size // ids.itemsize * dim * rows.itemsize for size in sizes]
        answers, _ = self.group.exchange("the rows of read()", _as_bytes(rows), sizes)
        out.reshape(-1, dim)[np.concatenate(positions)] = answers.view(np.float32).reshape(-1, dim)

    def _split_by_owner(self, table: str, ids: NDArray[np.int64], phase: str) -> list[Any]:
        """An id that the table refuses is an error on all workers."""
        return self.group.jointly(phase, lambda: _core.split_by_owner(self._native, table, ids))

    def counts_here(self, table: str) -> bool:
        """Whether this worker's rows add to a total. A replicated table counts on worker 0."""
        return self.group.rank == 0 or not self._tables[table]._is_replicated


class Evictions:
    """One step's rounds of eviction, for all sharded tables. See ``_core.ShardedEviction``."""

    def __init__(self, natives: Iterable[_core.Embeddings]) -> None:
        self._open = [each for each in map(_core.ShardedEviction, natives) if not each.done()]

    def send(self) -> list[list[Bytes]]:
        """This round's parts of an ``exchange_many``; none once all tables are done."""
        return [[message.view(np.uint8) for message in each.send()] for each in self._open]

    def receive(self, parts: Sequence[Part]) -> None:
        for each, received in zip(self._open, parts, strict=True):
            each.receive([message.view(np.int64) for message in received])
        self._open = [each for each in self._open if not each.done()]

    def finish(self, group: Group) -> None:
        """Takes the remaining rounds, once the step is applied."""
        context = group.context
        while parts := self.send():
            group.context = "eviction"
            self.receive(group.exchange_many("eviction", parts))
            group.context = context


def _as_bytes(array: NDArray[Any]) -> Bytes:
    return array.reshape(-1).view(np.uint8)
