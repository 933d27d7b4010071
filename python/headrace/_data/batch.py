from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._data.ragged import Ragged


class ColumnType(NamedTuple):
    """What a column of a batch holds."""

    dtype: str
    """A NumPy name, or "str" or "bytes"."""
    depth: int
    """Levels of lists around the values."""
    length: int | None
    """Set if every list has this length."""


Columns = Mapping[str, tuple[int, ColumnType]]


def index_columns(schema: Sequence[_core.ColumnType]) -> Columns:
    return {
        column.name: (index, ColumnType(column.dtype, column.depth, column.length))
        for index, column in enumerate(schema)
    }


class Batch(Mapping[str, Any]):
    """The rows of one step: a read-only mapping from column name to NumPy array or ``Ragged``.

    A ``Dataset`` makes it. The arrays stay valid for as long as you hold them.
    ``batch | {"name": array}`` gives a batch with a column added or replaced.

    Attributes:
        num_rows (int): The number of rows that this worker has.
        epoch (int): The batch's epoch, from 0.
        step (int): The batch's index in its epoch, from 0.
        is_last (bool): Whether it is the last batch of its epoch.
    """

    __slots__ = (
        "_arrays",
        "_columns",
        "_filled",
        "_native",
        "_rows",
        "_shared",
        "_whole",
        "epoch",
        "is_last",
        "num_rows",
        "step",
    )
    __module__ = "headrace"

    def __init__(
        self,
        native: _core.Batch,
        columns: Columns,
        epoch: int,
        step: int,
        is_last: bool,
        shared: str,
        whole: dict[str, NDArray[Any]],
        filled: frozenset[str],
    ) -> None:
        # The columns in which a null has been given a value that counts, such as a default.
        self._filled = filled
        self._shared = shared
        self.epoch, self.step, self.is_last = epoch, step, is_last
        self._native = native
        self._columns = columns
        self._arrays: dict[str, Any] = {}
        self.num_rows: int = native.num_rows
        # Slicing an array that neighbouring batches share costs far less than making one.
        self._whole, self._rows = whole, slice(native.first_row, native.first_row + self.num_rows)

    @classmethod
    def _of(cls, native: _core.Batch) -> Batch:
        """For rows that come from no dataset, and in which every null has been given a value."""
        columns = index_columns(native.schema)
        return cls(native, columns, 0, 0, True, "", {}, frozenset(columns))

    def __getitem__(self, name: str) -> Any:
        array = self._arrays.get(name)
        if array is None:
            whole = self._whole.get(name)
            array = self._arrays[name] = (
                self._make_array(name) if whole is None else whole[self._rows]
            )
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._columns or name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter({**self._columns, **self._arrays})

    def __len__(self) -> int:
        return len(self._columns.keys() | self._arrays.keys())

    def __or__(self, columns: Mapping[str, Any]) -> Batch:
        """A batch with further or other arrays. A column that is replaced keeps its ``valid``."""
        batch = copy.copy(self)
        batch._arrays = {**self._arrays, **columns}
        batch._filled = self._filled.union(columns)
        return batch

    def __repr__(self) -> str:
        return f"<Batch of {self.num_rows} rows: {', '.join(self)}>"

    def valid(self, name: str) -> NDArray[np.bool_]:
        """Returns a bool per row: false where column ``name`` was null, or the file lacked it."""
        added = name in self._arrays and name not in self._columns
        valid = None if added else self._native.validity(self._columns[name][0])
        return np.ones(self.num_rows, np.bool_) if valid is None else valid

    def ids(self, name: str) -> Any:
        """Returns column ``name`` as a lookup reads it: a null without a default is no id, not 0.

        A column of single ids that has such nulls becomes a ``Ragged`` with one id or none in each
        row. Any other column is returned as it is.
        """
        values = self[name]
        if name in self._filled:
            return values
        index, (_, depth, _) = self._columns[name]
        valid = None if depth > 0 else self._native.validity(index)
        if valid is None or valid.all():
            return values
        offsets = np.zeros(self.num_rows + 1, np.int64)
        np.cumsum(valid, out=offsets[1:])
        return Ragged._unchecked(values[valid], (offsets,))

    def _make_array(self, name: str) -> Any:
        index, (dtype, depth, length) = self._columns[name]
        if depth == 0 and length is None and dtype not in ("str", "bytes"):
            whole = self._whole[name] = self._native.whole_column(index).view(dtype)
            return whole[self._rows]
        values, offsets = self._native.column(index)
        if isinstance(values, list):
            values = np.fromiter(values, object, len(values))
        elif dtype.startswith("datetime"):
            values = values.view(dtype)
        if length is not None:
            return values.reshape(self.num_rows, length)
        return Ragged._unchecked(values, tuple(offsets)) if offsets else values
