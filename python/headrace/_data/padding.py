"""Lists and null ids as plain arrays, for frameworks that have no ragged ones."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace._data.ragged import Ragged
from headrace._errors import DataError

# Every int64 is an id, 0 and -1 included, so this is an arbitrary one that data is checked for.
PADDING = -0x7EAD_2ACE_7EAD_2ACE
"""The id that pads lists and replaces null ids in plain tensors. Embedding layers skip it."""

# A tensor has no nulls, and PADDING would ruin a column of numbers. So the layers that skip it say
# which columns they read as ids, for as long as they live.
_id_columns: weakref.WeakKeyDictionary[object, list[str]] = weakref.WeakKeyDictionary()
_id_columns_lock = threading.Lock()


def declare_id_columns(layer: object, columns: Iterable[str]) -> None:
    with _id_columns_lock:
        _id_columns[layer] = list(columns)


def declared_id_columns() -> set[str]:
    with _id_columns_lock:
        return set().union(*_id_columns.values())


def pad_single_ids(name: str, ids: NDArray[Any] | Ragged) -> NDArray[Any]:
    """Takes ``Batch.ids`` of a column of single ids, and puts ``PADDING`` in the rows with none."""
    values = ids.values if isinstance(ids, Ragged) else ids
    if values.dtype == np.int64 and (values == PADDING).any():
        raise DataError(f'column "{name}" holds the id {PADDING}, which marks a null. Replace it.')
    if not isinstance(ids, Ragged):
        return ids
    if values.dtype != np.int64:
        raise DataError(
            f'column "{name}" has null ids, which a tensor of {values.dtype} cannot mark. Give its '
            'field dtype="int64", or a default.'
        )
    padded = np.full(len(ids), PADDING, np.int64)
    padded[np.diff(ids.offsets[0]) > 0] = values
    return padded


def pad(name: str, lists: Ragged, fill: object = PADDING) -> NDArray[Any]:
    """Integers become int64, padded with ``fill``. All else is padded with zeros or empty text."""
    if lists.values.dtype.kind not in "iu":
        return lists.to_dense(b"" if lists.values.dtype == object else None)
    values = lists.values.astype(np.int64, copy=False)
    if fill == PADDING and (values == PADDING).any():
        raise DataError(
            f'column "{name}" holds the id {PADDING}, which marks padding. Use lists="ragged".'
        )
    return Ragged._unchecked(values, lists.offsets).to_dense(fill)


def unpad(ids: NDArray[Any], beside: NDArray[Any] | None = None) -> Any:
    """The lists of ``ids``, or of the array ``beside`` them. Empty inner lists are lost.

    Single ids become lists of at most one if some are ``PADDING``. An array beside those keeps one
    value per row, because other columns with other nulls may have it beside them too.
    """
    if beside is None and ids.ndim == 1 and ids.dtype == np.int64 and (ids == PADDING).any():
        ids = ids[:, None]
    values = ids if beside is None else beside
    if ids.ndim < 2 or ids.shape != values.shape or ids.dtype != np.int64:
        return values
    kept, offsets = ids != PADDING, []
    flat = values[kept]
    while kept.ndim > 1:
        lengths = kept.sum(axis=-1)
        kept = lengths > 0
        offsets.append(
            np.concatenate([[0], np.cumsum(lengths[kept] if kept.ndim > 1 else lengths)])
        )
    return Ragged._unchecked(flat, tuple(reversed(offsets)))
