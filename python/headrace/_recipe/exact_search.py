"""The items of the highest inner product with each user's vector, by scoring them all."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._data.ragged import Ragged

Vectors = NDArray[np.float32]
Integers = NDArray[np.int64]

_NONE = np.empty(0, np.int64)


class Hits(NamedTuple):
    """Both are ``[rows, k]``, best first. Where the items run out, the position is -1."""

    positions: Integers
    scores: Vectors


def top_items(
    users: Vectors,
    vectors: Vectors,
    k: int,
    threads: int,
    *,
    ids: Integers = _NONE,
    seen: Ragged | None = None,
    candidates: Integers = _NONE,
) -> Hits:
    """Of equal scores, the lower position comes first. A row's hits depend on that row alone.

    Args:
        seen: For each row, those of the vectors' ``ids`` that it is not given.
        candidates: For each row, the only positions to score, among which -1 is none.
    """
    hits = Hits(np.empty((len(users), k), np.int64), np.empty((len(users), k), np.float32))
    seen_ids, offsets = (_NONE, _NONE) if seen is None else (seen.values, seen.offsets[0])
    _core.top_items(users, vectors, ids, seen_ids, offsets, candidates, threads, *hits)
    return hits
