"""Batches as tensors, and their way to a device."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace import _arguments
from headrace._data.batch import Batch
from headrace._data.dataset import Dataset
from headrace._data.ragged import Ragged
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.inputs import BatchView
from headrace._embedding.lookup import Prepared
from headrace._errors import ConfigError, DataError
from headrace.torch._transfer import Transfer, require_device, side_stream, to_device


@dataclass(frozen=True)
class _InTransfer:
    """Stands for the tensor at ``index`` in a ``Transfer``."""

    index: int


def _as_tensor(array: Any) -> Any:
    if isinstance(array, np.ndarray) and array.dtype.kind in "biufM":
        return torch.from_numpy(array.view(np.int64) if array.dtype.kind == "M" else array)
    return array


def _map_arrays(column: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(column, Ragged):
        return Ragged._unchecked(change(column.values), tuple(map(change, column.offsets)))
    return change(column)


class TensorBatch(BatchView):
    """A batch as a mapping from column name to tensor. On the CPU it shares the batch's memory.

    A list column is an ``hr.Ragged`` of tensors, times become int64 counts, and text stays as it
    is. The attributes ``num_rows``, ``epoch``, ``step`` and ``is_last`` are those of the
    ``hr.Batch``.

    Args:
        batch: An ``hr.Batch``, or any mapping from column name to array.
        device: Where the tensors go.
        on_host: Columns that stay on the CPU, such as the ids of tables that are kept there.
    """

    def __init__(
        self,
        batch: Mapping[str, Any],
        device: torch.device | str = "cpu",
        *,
        on_host: Collection[str] = (),
        _extras: Sequence[NDArray[Any]] = (),
        _stream: torch.cuda.Stream | None = None,
    ) -> None:
        self._batch, self._device = batch, require_device(device)
        self._on_host = on_host
        self._prepared: dict[Embeddings, Prepared] = {}
        self._columns: dict[str, Any] = {}
        # On the CPU, only the columns that are used become tensors.
        moved = (
            [] if self._device.type == "cpu" else [name for name in batch if name not in on_host]
        )
        self._sent: Sequence[Tensor] | Transfer = [torch.from_numpy(array) for array in _extras]
        tensors = list(self._sent)

        def enlist(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if not value.is_cpu or value.requires_grad or value.layout != torch.strided:
                return value.to(self._device)
            tensors.append(value)
            return _InTransfer(len(tensors) - 1)

        self._moved_columns = {
            name: _map_arrays(batch[name], lambda array: enlist(_as_tensor(array)))
            for name in moved
        }
        if self._device.type != "cpu":
            self._sent = Transfer(tensors, self._device, _stream)
        if isinstance(batch, Batch):
            self.num_rows, self.epoch, self.step, self.is_last = (
                batch.num_rows,
                batch.epoch,
                batch.step,
                batch.is_last,
            )

    def __getitem__(self, name: str) -> Any:
        if name not in self._columns:
            self._columns[name] = (
                _map_arrays(self._moved_columns[name], self._arrived)
                if name in self._moved_columns
                else _map_arrays(self._batch[name], _as_tensor)
            )
        return self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._batch

    def __iter__(self) -> Iterator[str]:
        return iter(self._batch)

    def __len__(self) -> int:
        return len(self._batch)

    def _prepare(self, embeddings: Embeddings, training: bool) -> None:
        """Routes the ids ahead, if this batch is one that the tables can read as it is."""
        if all(
            name in self._batch
            for _, *names in embeddings._columns
            for name in names
            if name is not None
        ):
            # A model may well turn such a column into ids itself.
            with (
                contextlib.suppress(DataError)
                if embeddings._shards is None
                else contextlib.nullcontext()
            ):
                self._prepared[embeddings] = embeddings.prepare(self._batch, training)

    def _for_lookup(
        self, embeddings: Embeddings, training: bool, features: Sequence[str] | None
    ) -> Mapping[str, Any] | Prepared:
        prepared = self._prepared.pop(embeddings, None) if features is None else None
        return prepared if prepared is not None and prepared.training == training else self._batch

    def ids(self, name: str) -> Any:
        """Returns column ``name`` as a lookup reads it, on the CPU. A null row has no id."""
        batch = self._batch
        column = batch.ids(name) if isinstance(batch, (Batch, BatchView)) else batch[name]
        return _map_arrays(column, _as_tensor)

    def valid(self, name: str) -> Tensor:
        """Returns a bool per row: false where column ``name`` was null, or the file lacked it."""
        if not isinstance(self._batch, Batch):
            raise ConfigError("what map returned has no valid(). Return it as a column.")
        return to_device(self._batch.valid(name), self._device)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> TensorBatch:
        """Returns the batch on ``device``. ``non_blocking`` is accepted and ignored.

        Frameworks such as Lightning call this; they would otherwise rebuild the batch without its
        nulls.
        """
        if require_device(device) == self._device:
            return self
        return TensorBatch(self._batch, device, on_host=self._on_host)

    def _arrived(self, value: Any) -> Any:
        return self._sent[value.index] if isinstance(value, _InTransfer) else value


class Loader:
    """Iterates over an ``hr.Dataset`` as ``TensorBatch`` objects, in place of a ``DataLoader``.

    Args:
        dataset: The data. Its ``state_dict()`` still gives the position after the last batch that
            the loader handed out.
        device: Where the tensors go.
        ahead: How many batches are copied to a GPU ahead of their use.
        on_host: Columns that stay on the CPU, such as the ids of tables that are kept there.
    """

    def __init__(
        self,
        dataset: Dataset,
        device: torch.device | str = "cpu",
        *,
        ahead: int = 2,
        on_host: Collection[str] = (),
    ) -> None:
        if _arguments.integer("ahead", ahead) < 0:
            raise ConfigError(f"ahead must not be negative, but is {ahead}.")
        self.dataset, self._device = dataset, require_device(device)
        self._ahead = 0 if self._device.type == "cpu" else ahead
        self._on_host = frozenset(_arguments.texts("on_host", on_host))

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def sampler(self) -> Dataset:
        """The dataset. Lightning looks here for ``set_epoch``, as it does in a ``DataLoader``."""
        return self.dataset

    def state_dict(self) -> dict[str, Any]:
        """Returns the dataset's position. Lightning stores it in its checkpoints."""
        return self.dataset.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration continue at ``state``."""
        self.dataset.load_state_dict(state)

    def __iter__(self) -> Iterator[TensorBatch]:
        """The epoch starts with its first batch: Lightning makes iterators that it never reads."""
        epoch, stream = self.dataset._start_epoch(), side_stream(self._device)
        waiting: deque[tuple[TensorBatch, Any]] = deque()
        failure: Exception | None = None
        unreported = epoch.unreported()
        while True:
            try:
                for batch, position in islice(unreported, self._ahead + 1 - len(waiting)):
                    waiting.append(
                        (
                            TensorBatch(batch, self._device, on_host=self._on_host, _stream=stream),
                            position,
                        )
                    )
            except Exception as error:
                # The batches before it are handed out first.
                failure, unreported = error, iter(())
            if not waiting:
                break
            tensors, position = waiting.popleft()
            epoch.report(position)
            yield tensors
        if failure is not None:
            raise failure
