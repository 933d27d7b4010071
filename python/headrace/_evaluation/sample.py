"""A bounded random sample of encoded rows, which does not depend on the number of workers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace._data.batch import Batch
from headrace._data.ragged import Ragged
from headrace._distributed.group import Group
from headrace._evaluation.columns import crosses_of, inputs_by_column
from headrace._recipe.config import Config
from headrace._recipe.encoder import NUMBERS, role_name
from headrace._train.labels import Targets, targets_of


class Sample(NamedTuple):
    """Rows in random order, so that the first few are a sample too."""

    ids: dict[str, pa.Array]
    numbers: NDArray[np.float32]
    targets: Targets

    @property
    def rows(self) -> int:
        return len(self.numbers)

    def part(self, start: int, end: int) -> Sample:
        return Sample(
            {name: array[start:end] for name, array in self.ids.items()},
            self.numbers[start:end],
            Targets(*(each[start:end] for each in self.targets)),
        )

    def inputs(self) -> dict[str, Any]:
        """The columns that a model scores."""
        arrays = {name: from_arrow(array) for name, array in self.ids.items()}
        return arrays | {NUMBERS: self.numbers.copy()}


def to_arrow(column: Any) -> pa.Array:
    """For an array or a ``Ragged`` of one level. The rows of a matrix become lists."""
    if isinstance(column, Ragged):
        return pa.LargeListArray.from_arrays(to_arrow(column.offsets[0]), to_arrow(column.values))
    if column.ndim == 2:
        offsets = np.arange(len(column) + 1) * column.shape[1]
        return pa.LargeListArray.from_arrays(to_arrow(offsets), to_arrow(column.reshape(-1)))
    # pa.array and to_numpy would import pandas if it is installed, which outlasts the sampling.
    buffers = [None, pa.py_buffer(np.ascontiguousarray(column))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(column), buffers)


def _to_numpy(array: pa.Array) -> NDArray[Any]:
    return np.from_dlpack(array)


def from_arrow(array: pa.Array) -> Any:
    """A writable copy, as PyTorch wants it."""
    if not pa.types.is_large_list(array.type):
        return _to_numpy(array).copy()
    offsets = _to_numpy(array.offsets)
    return Ragged._unchecked(_to_numpy(array.flatten()).copy(), (offsets - offsets[0],))


def batch_targets(config: Config, batch: Mapping[str, Any]) -> Targets:
    return targets_of(batch, config.settled_labels(), config.weight and role_name(config.weight))


class Sampler:
    """Gives each row a seeded random key, and keeps the ``size`` rows with the lowest keys."""

    def __init__(self, config: Config, size: int, group: Group) -> None:
        self._config, self._size, self._group = config, size, group
        columns = inputs_by_column(config).values()
        self._names = [*(name for each in columns for name in each.ids), *crosses_of(config)]
        self._random = np.random.default_rng(0)
        # The keys of all workers' rows, so that all agree on the limit without asking.
        self._keys, self._limit = np.empty(0), 1.0
        self._kept: list[pa.RecordBatch] = []

    def update(self, batch: Batch) -> None:
        """All workers call it, with their slices of one batch."""
        counts = self._group.gather("sampling rows", batch.num_rows)
        keys = self._random.random(sum(counts))
        self._keys = np.concatenate([self._keys, keys[keys <= self._limit]])
        own = keys[sum(counts[: self._group.rank]) :][: batch.num_rows]
        if (chosen := own <= self._limit).any():
            columns = [own, batch[NUMBERS], *batch_targets(self._config, batch)]
            columns += [batch.ids(name) for name in self._names]
            names = list(map(str, range(len(columns))))
            self._kept.append(
                pa.record_batch(list(map(to_arrow, columns)), names).take(
                    to_arrow(np.flatnonzero(chosen))
                )
            )
        if len(self._keys) > 2 * self._size:
            self._prune()

    def _prune(self) -> None:
        self._keys = np.sort(self._keys)[: self._size]
        self._limit = self._keys[-1]
        if self._kept:
            rows = pa.concat_batches(self._kept)
            self._kept = [
                rows.take(to_arrow(np.flatnonzero(_to_numpy(rows.column(0)) <= self._limit)))
            ]

    def result(self) -> Sample | None:
        """The whole sample, on every worker. ``None`` if there were no rows."""
        if len(self._keys) == 0:
            return None
        self._prune()
        own = pa.BufferOutputStream()
        for kept in self._kept:
            with pa.ipc.new_stream(own, kept.schema) as stream:
                stream.write_batch(kept)
        messages = dict.fromkeys(range(self._group.size), own.getvalue().to_pybytes())
        parts = filter(None, self._group.send("sampling rows", messages))
        rows = pa.concat_batches([batch for part in parts for batch in pa.ipc.open_stream(part)])
        _, *columns = rows.take(to_arrow(np.argsort(_to_numpy(rows.column(0))))).columns
        numbers, values, weights = (
            _to_numpy(each.flatten()).reshape(len(rows), -1) for each in columns[:3]
        )
        ids = dict(zip(self._names, columns[3:], strict=True))
        return Sample(ids, numbers, Targets(values, weights))
