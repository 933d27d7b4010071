from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace._errors import DataError

Offsets = tuple[NDArray[np.int64], ...]


class Ragged:
    """Lists of varying length, nested to any depth, stored as flat values and offsets.

    ``[[[1], [2, 3]], [[4], [5]]]`` has the values ``[1, 2, 3, 4, 5]`` and the offsets
    ``([0, 2, 4], [0, 1, 3, 4, 5])``. Both arguments are also attributes.

    Args:
        values: The entries of all innermost lists, in order.
        offsets: For each level of lists, outermost first: where each list starts, from 0, and then
            where the last one ends. For one level, a single array will do.
    """

    __slots__ = ("offsets", "values")
    __module__ = "headrace"

    values: Any
    offsets: Offsets

    def __init__(self, values: ArrayLike, offsets: Sequence[ArrayLike] | ArrayLike) -> None:
        self.values = values if hasattr(values, "shape") else np.asarray(values)
        self.offsets = _checked_offsets(offsets, self.values)

    @classmethod
    def _unchecked(cls, values: Any, offsets: Offsets) -> Ragged:
        ragged = cls.__new__(cls)
        ragged.values, ragged.offsets = values, offsets
        return ragged

    def __len__(self) -> int:
        return len(self.offsets[0]) - 1

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"

    def to_list(self) -> list[Any]:
        """Returns nested Python lists."""
        lists: list[Any] = self.values.tolist()
        for offsets in reversed(self.offsets):
            lists = [lists[start:end] for start, end in pairwise(offsets.tolist())]
        return lists

    def to_sparse(self) -> tuple[NDArray[np.int64], Any, tuple[int, ...]]:
        """Returns the COO form: the values' coordinates, the values, and the dense shape."""
        coordinates = [np.arange(len(self), dtype=np.int64)]
        shape = [len(self)]
        for offsets in self.offsets:
            lengths = np.diff(offsets)
            coordinates = [np.repeat(outer, lengths) for outer in coordinates]
            coordinates.append(np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths))
            shape.append(int(lengths.max(initial=0)))
        return np.stack(coordinates, axis=1), self.values, tuple(shape)

    def to_dense(self, fill: object = None) -> NDArray[Any]:
        """Returns an array with each list padded at its end by ``fill``, or by 0 or empty text."""
        values, places, shape = np.asarray(self.values), np.arange(len(self)), [len(self)]
        for offsets in self.offsets:
            lengths = np.diff(offsets)
            shape.append(int(lengths.max(initial=0)))
            places = np.repeat(places * shape[-1] - offsets[:-1], lengths) + np.arange(
                int(offsets[-1])
            )
        dense = np.zeros((math.prod(shape), *values.shape[1:]), values.dtype)
        if fill is None and values.dtype == object and values.size:
            fill = type(values.flat[0])()
        if fill is not None:
            dense[...] = fill
        dense[places] = values
        return dense.reshape(*shape, *values.shape[1:])


def _checked_offsets(offsets: Any, values: Any) -> Offsets:
    if len(values.shape) == 0 or not hasattr(offsets, "__len__") or len(offsets) == 0:
        raise DataError("a Ragged needs an array of values and at least one array of offsets.")
    levels = [np.asarray(level) for level in ([offsets] if np.ndim(offsets[0]) == 0 else offsets)]
    entries = len(values)
    for depth, level in reversed(list(enumerate(levels))):
        shaped = level.ndim == 1 and level.size > 0 and level.dtype.kind in "iu"
        if not shaped or level[0] != 0 or level[-1] != entries or (level[1:] < level[:-1]).any():
            raise DataError(
                f"offsets[{depth}] of a Ragged must be integers that rise from 0 to {entries}. "
                "The outermost offsets come first."
            )
        entries = len(level) - 1
    return tuple(np.ascontiguousarray(level, dtype=np.int64) for level in levels)
