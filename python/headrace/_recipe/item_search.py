"""Chooses each user's best unseen items of a catalogue, exactly or through an index."""

from __future__ import annotations

import numbers

import numpy as np
import pyarrow as pa

from headrace import _core
from headrace._data.ragged import Ragged
from headrace._errors import ConfigError
from headrace._recipe.catalogue import take_rows
from headrace._recipe.exact_search import Hits, Integers, Vectors, top_items
from headrace._recipe.item_index import Effort, ItemIndex
from headrace._train.items import Items

MAX_K = 1000
# Bounds the memory of the candidates that are held at once.
_CANDIDATES_AT_A_TIME = 1 << 21


def checked_k(k: object) -> int:
    if isinstance(k, bool) or not isinstance(k, numbers.Integral) or not 1 <= int(k) <= MAX_K:
        raise ConfigError(f"k must be a whole number from 1 to {MAX_K:,}, not {k!r:.40}.")
    return int(k)


class ItemSearch:
    """It never changes, and any number of threads may use it."""

    def __init__(self, items: Items, index: ItemIndex | None, threads: int | None = None) -> None:
        self.items, self._index = items, index
        self._threads = threads or _core.default_threads()

    def search(self, users: Vectors, seen: Ragged | None, k: int) -> Hits:
        """Each row gets ``k`` hits if that many items are not among its ``seen`` ids."""
        users, efforts = np.ascontiguousarray(users), self._index and self._index.clustering.efforts
        if not efforts:
            return self._score(users, seen, k)
        hits = Hits(np.full((len(users), k), -1), np.empty((len(users), k), np.float32))
        # All that a user has seen may outrank the rest.
        depths = np.full(len(users), k) if seen is None else k + np.diff(seen.offsets[0])
        levels = np.searchsorted([effort.depth for effort in efforts], depths)
        # Nearly all items tie for a vector of zeros, and an index would choose any of them.
        levels[~(np.isfinite(users).all(axis=1) & users.any(axis=1))] = len(efforts)

        def fill(rows: Integers, effort: Effort | None) -> None:
            own = None if seen is None else take_rows(seen, rows)
            found = self._score(users[rows], own, k, effort)
            hits.positions[rows], hits.scores[rows] = found

        for level, effort in enumerate(efforts):
            rows, step = np.flatnonzero(levels == level), _CANDIDATES_AT_A_TIME // effort.candidates
            for start in range(0, len(rows), step):
                fill(rows[start : start + step], effort)
        if len(short := np.flatnonzero(hits.positions[:, -1] < 0)):
            fill(short, None)
        return hits

    def lists(self, hits: Hits) -> tuple[pa.Array, pa.Array]:
        """The items as the data spelt them, and their scores, with a list for each row."""
        is_found = hits.positions >= 0
        offsets = pa.array(np.concatenate([[0], is_found.sum(axis=1).cumsum()]), pa.int32())
        return (
            pa.ListArray.from_arrays(offsets, self.items.names.take(hits.positions[is_found])),
            pa.ListArray.from_arrays(offsets, hits.scores[is_found]),
        )

    def _score(
        self, users: Vectors, seen: Ragged | None, k: int, effort: Effort | None = None
    ) -> Hits:
        candidates = np.empty(0, np.int64)
        if self._index and effort:
            candidates = self._index.candidates(users, effort)
        vectors, ids = self.items.vectors, self.items.ids
        return top_items(
            users, vectors, k, self._threads, ids=ids, seen=seen, candidates=candidates
        )
