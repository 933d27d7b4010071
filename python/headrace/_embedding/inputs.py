"""Turns what users pass into the arrays that C++ takes, copying only where it must."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._data.batch import Batch
from headrace._data.ragged import Offsets, Ragged
from headrace._errors import DataError

Input = tuple[NDArray[np.int64], Offsets, NDArray[np.float32] | None]

_INT64 = np.dtype(np.int64)


class BatchView(Mapping[str, Any]):
    """A framework's view of a ``Batch``, which still knows the batch's null ids."""

    @abstractmethod
    def ids(self, name: str) -> Any:
        """The column as a lookup reads it: see ``Batch.ids``."""


def _on_host(values: Any) -> Any:
    return values.cpu() if getattr(values, "is_cuda", False) else values


def as_ids(where: str, values: Any) -> NDArray[np.int64]:
    """Contiguous int64. A uint64 keeps its bits, so that distinct ids stay distinct."""
    try:
        ids = np.asarray(_on_host(values))
    except ValueError:
        raise DataError(f"{where}: lists of unequal length must be an hr.Ragged.") from None
    if ids.dtype.kind not in "iub" and ids.size > 0:
        advice = " Read text with hr.Field(hash=True)." if ids.dtype.kind in "OUST" else ""
        raise DataError(f"{where}: ids must be 64-bit integers, not {ids.dtype}.{advice}")
    return np.ascontiguousarray(ids, dtype=np.int64)


def as_floats(where: str, values: Any) -> NDArray[np.float32]:
    try:
        return np.asarray(_on_host(values), dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise DataError(f"{where}: expected an array of numbers. ({error})") from None


def as_matrix(where: str, values: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """``values``, which must have ``shape``, as contiguous rows that may lie apart."""
    array = as_floats(where, values.values if isinstance(values, Ragged) else values)
    if array.shape != shape:
        raise DataError(f"{where}: expected the shape {shape}, but found {array.shape}.")
    matrix = array if array.ndim == 2 else array.reshape(-1, shape[-1])
    if matrix.strides[1] == 4 and matrix.strides[0] >= 0 and matrix.flags.aligned:
        return matrix
    return matrix.copy()


def feature_inputs(
    batch: Mapping[str, Any], features: Sequence[tuple[str, str, str | None]]
) -> list[Input]:
    """The input of each ``(name, column, weights)``.

    Features that read the same columns get the same arrays, which C++ then deduplicates once.
    """
    inputs: dict[tuple[str, str | None], Input] = {}
    for name, column, weights in features:
        if (column, weights) not in inputs:
            inputs[column, weights] = feature_input(batch, name, column, weights)
    return [inputs[column, weights] for _, column, weights in features]


def feature_input(batch: Mapping[str, Any], name: str, column: str, weights: str | None) -> Input:
    try:
        ids = batch.ids(column) if isinstance(batch, (Batch, BatchView)) else batch[column]
    except KeyError:
        raise _lacking(batch, name, column) from None
    if type(ids) is np.ndarray and ids.dtype == _INT64 and ids.ndim == 1 and weights is None:
        return ids, (), None

    where = f'feature "{name}", column "{column}"'
    ids, offsets = _flatten(as_ids(where, _values_of(ids)), ids)
    if weights is None:
        return ids, offsets, None
    if weights not in batch:
        raise _lacking(batch, name, weights)
    given = batch[weights]
    floats, weight_offsets = _flatten(as_floats(where, _values_of(given)), given)
    if weight_offsets and not (
        len(offsets) == len(weight_offsets) and all(map(np.array_equal, offsets, weight_offsets))
    ):
        raise DataError(f'{where}: its lists and those of "{weights}" differ in length.')
    if not weight_offsets and len(offsets) == 1 and len(floats) == len(offsets[0]) - 1 > len(ids):
        # Single ids have one weight per row, and a null row has no id to go with its weight.
        lengths = np.diff(offsets[0])
        if lengths.max() <= 1:
            floats = floats[lengths == 1]
    return ids, offsets, floats


def count_rows(inputs: Sequence[Input]) -> int:
    """The rows of a batch, on which all its features agree."""
    if not inputs:
        return 0
    ids, offsets, _ = inputs[0]
    return len(offsets[0]) - 1 if offsets else len(ids)


def _values_of(column: Any) -> Any:
    return column.values if isinstance(column, Ragged) else column


def _flatten(values: NDArray[Any], column: Any) -> tuple[NDArray[Any], Offsets]:
    """Each dimension of an array after its first is a level of lists."""
    offsets = list(map(_on_host, column.offsets)) if isinstance(column, Ragged) else []
    lists = len(values) if values.ndim else 1
    for length in values.shape[1:]:
        offsets.append(np.arange(lists + 1, dtype=np.int64) * length)
        lists *= length
    return np.ascontiguousarray(values).reshape(-1), tuple(offsets)


def _lacking(batch: Mapping[str, Any], name: str, column: str) -> DataError:
    near = _core.suggest(column, [str(key) for key in batch])
    return DataError(f'feature "{name}" reads the column "{column}", which the batch lacks. {near}')
