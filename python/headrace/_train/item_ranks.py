"""Where each user's target ranks among all items, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._data.ragged import Ragged

Vectors = NDArray[np.float32]
Multiply = Callable[[Vectors, Vectors], Vectors]
"""``users @ items.T``, of ``[rows, dim]`` and ``[items, dim]``, in full float32 precision."""

# A block of scores is 2 MB, and is counted while it is still in the cache.
_BLOCK_USERS = 256
_BLOCK_ITEMS = 2048


def _product(users: Vectors, items: Vectors) -> Vectors:
    with np.errstate(all="ignore"):
        return users @ items.T


class VectorRanks:
    """Ranks by the product of vectors. Every tie, and every NaN, is ahead of the target."""

    def __init__(self, vectors: Vectors, multiply: Multiply | None = None) -> None:
        self._vectors = np.ascontiguousarray(vectors, np.float32)
        squares = np.einsum("ij,ij->i", self._vectors, self._vectors, dtype=np.float64)
        with np.errstate(over="ignore"):
            self._norms = np.sqrt(squares).astype(np.float32)
        self._multiply = multiply or _product

    def of(
        self, users: Vectors, targets: NDArray[np.int64], seen: Ragged | None
    ) -> NDArray[np.int64]:
        """Ranks from 1, or 0 where the target's score is not finite.

        ``targets`` and ``seen`` hold positions among the items. Those seen take no place.
        """
        vectors, ranks = self._vectors, np.zeros(len(users), np.int64)
        for start in range(0, len(users), _BLOCK_USERS):
            rows = slice(start, start + _BLOCK_USERS)
            for first in range(0, len(vectors), _BLOCK_ITEMS):
                block = slice(first, first + _BLOCK_ITEMS)
                scores = self._multiply(users[rows], vectors[block])
                ranks[rows] += _core.count_ahead(
                    users[rows], vectors, targets[rows], first, self._norms[block], scores
                )
        if seen is not None:
            ranks -= _core.count_listed_ahead(users, vectors, targets, seen.values, *seen.offsets)
        is_finite = np.isfinite(users).all(axis=1) & np.isfinite(self._norms[targets])
        return np.where(is_finite, ranks.clip(min=0), 0)


class PopularityRanks:
    """Ranks by counts, the same for every user, under the rules of ``VectorRanks``."""

    def __init__(self, counts: NDArray[np.int64]) -> None:
        _, levels, sizes = np.unique(counts, return_inverse=True, return_counts=True)
        self._ranks: NDArray[np.int64] = sizes[::-1].cumsum()[::-1][levels]
        # Unlike the counts, their levels are small enough to be exact as floats.
        self._vectors = levels.astype(np.float32)[:, None]

    def of(self, targets: NDArray[np.int64], seen: Ragged | None) -> NDArray[np.int64]:
        ranks = self._ranks[targets]
        if seen is not None:
            users = np.ones((len(targets), 1), np.float32)
            ranks -= _core.count_listed_ahead(
                users, self._vectors, targets, seen.values, *seen.offsets
            )
        return ranks
