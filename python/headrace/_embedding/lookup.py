from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._data.ragged import Ragged
from headrace._embedding.inputs import Input, as_matrix
from headrace._embedding.selection import Selection
from headrace._errors import ConfigError


@dataclass(frozen=True, eq=False, repr=False)
class Prepared:
    """What ``Embeddings.prepare`` returns, for one ``lookup``."""

    owner: _core.Embeddings
    native: _core.Prepared
    selection: Selection
    inputs: Sequence[Input]
    training: bool
    requests: tuple[NDArray[np.uint8], list[int]] | None
    row_fraction: float | None


class Lookup(Mapping[str, Any]):
    """The result of ``Embeddings.lookup``: a mapping from feature name to float32 vectors.

    A pooled feature is a ``[rows, dim]`` array. A sequence is ``[rows, max_length, dim]``, padded
    with zeros at the end, or else a ``Ragged`` of vectors.

    Attributes:
        num_rows (int): The number of rows in the batch.
    """

    __module__ = "headrace"

    def __init__(self, native: _core.Lookup, prepared: Prepared) -> None:
        self._native = native
        self._features = prepared.selection.numbered
        self._inputs = prepared.inputs
        # Among workers, this one's fraction of the batch's rows.
        self._row_fraction = prepared.row_fraction
        self.num_rows: int = native.num_rows

    @cached_property
    def packed(self) -> NDArray[np.float32]:
        """All pooled features side by side, in the order declared. Each is a view of this."""
        return self._native.packed()

    def __getitem__(self, name: str) -> Any:
        return self._shape(name, self._native.vectors(self._features[name][0]))

    def __contains__(self, name: object) -> bool:
        return name in self._features

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def lengths(self, name: str) -> NDArray[np.int64]:
        """Returns the number of vectors in each row of the sequence ``name``, without padding."""
        index, feature = self._features[name]
        if feature.pooling is not None:
            raise ConfigError(f'feature "{name}" is pooled, so it has no lengths.')
        return np.diff(self._native.offsets(index))

    def mask(self, name: str) -> NDArray[np.bool_]:
        """Returns ``[rows, max_length]`` for the padded sequence ``name``: false at the padding."""
        feature = self._features[name][1]
        if not feature._padded:
            raise ConfigError(f'feature "{name}" is not padded, so it has no mask.')
        return np.arange(feature.max_length or 0) < self.lengths(name)[:, None]

    def _shape(self, name: str, vectors: Any) -> Any:
        """Gives a feature's flat vectors, as an array or a tensor, their public shape."""
        index, feature = self._features[name]
        if feature.pooling is not None:
            return vectors
        if feature._padded:
            return vectors.reshape(self.num_rows, feature.max_length, vectors.shape[-1])
        offsets = self._inputs[index][1]
        if len(offsets) < 2 or feature.max_length is not None or feature.inner_pooling is not None:
            offsets = (self._native.offsets(index),)
        return Ragged._unchecked(vectors, offsets)

    def _gradient(self, name: str, gradient: Any) -> NDArray[np.float32]:
        found = self[name]
        shape = found.values.shape if isinstance(found, Ragged) else found.shape
        return as_matrix(f'the gradient of feature "{name}"', gradient, shape)
