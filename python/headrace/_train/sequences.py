"""Lets a causal model learn from whole sequences, though the data has a row for each event.

A row's history repeats the rows before it, so one pass over the last row of a user can stand for
all of them. An event is known by a hash of its item and the few before it. Each position of a kept
row is weighted by the rows that have its event, over the kept rows that pass through it. An epoch
then has the loss of one over all rows, and a position that no training row has, such as a held-out
one, has no weight.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._data.ragged import Ragged
from headrace._train.items import positions_of

# It takes about 50 bytes for each row, on every worker.
MAX_ROWS = 50_000_000
_HASHED_ITEMS = 12
# Of the rows whose history is long enough to be cut soon, one in so many is kept.
_WINDOW_STEP = 16
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Ids = NDArray[np.int64]


class Positions(NamedTuple):
    """What the model is to predict after each start of a row's history, the empty one included."""

    items: Ids
    offsets: Ids
    """Where each row's positions start, and then their number."""

    @classmethod
    def of(cls, history: Ragged, targets: Ids) -> Positions:
        ends = history.offsets[0]
        return cls(np.insert(history.values, ends[1:], targets), ends + np.arange(len(ends)))

    @property
    def lasts(self) -> Ids:
        return self.offsets[1:] - 1

    @property
    def lengths(self) -> Ids:
        return np.diff(self.offsets)

    def within_rows(self) -> Ids:
        return np.arange(len(self.items)) - np.repeat(self.offsets[:-1], self.lengths)

    def events(self) -> Ids:
        items, within = _mixed(self.items.view(np.uint64)), self.within_rows()
        hashes = items.copy()
        for back in range(1, _HASHED_ITEMS):
            items = items * _MULTIPLIER
            hashes[back:] += items[:-back] * (within[back:] >= back)
        return _mixed(hashes).view(np.int64)


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for shift in (31, 29):
        values = (values + _MULTIPLIER ^ values >> np.uint64(shift)) * _MULTIPLIER
    return values ^ values >> np.uint64(32)


class SequenceWeights:
    """The weights of all positions of the training rows.

    Args:
        read: Gives all training rows, in batches. It is called twice.
        max_length: At which histories are cut.
    """

    def __init__(self, read: Callable[[], Iterable[Positions]], max_length: int) -> None:
        self._max_length = max_length
        own, continued = [], []
        for positions in read():
            events, lasts = positions.events(), positions.lasts[_has_target(positions)]
            own.append(events[lasts])
            continued.append(events[lasts[positions.within_rows()[lasts] > 0] - 1])
        self._events, self._rows = np.unique(np.concatenate(own), return_counts=True)
        self._is_continued = np.isin(self._events, np.concatenate(continued))
        self._passes = np.zeros(len(self._events), np.int64)
        for positions in read():
            indices = positions_of(positions.events(), self._events)
            passed = indices[np.repeat(self._is_kept(positions, indices), positions.lengths)]
            np.add.at(self._passes, passed[passed >= 0], 1)

    def weigh(self, positions: Positions) -> NDArray[np.float64]:
        """Each position's weight. It depends on its own row alone."""
        indices = positions_of(positions.events(), self._events)
        counted = np.repeat(self._is_kept(positions, indices), positions.lengths) & (indices >= 0)
        weights = counted * self._rows[indices] / self._passes[indices].clip(min=1)
        # An event that no kept row passes through is learnt from its own rows.
        lasts = positions.lasts[_has_target(positions)]
        weights[lasts[self._passes[indices[lasts]] == 0]] = 1
        return np.asarray(weights)

    def _is_kept(self, positions: Positions, indices: Ids) -> NDArray[np.bool_]:
        own = indices[positions.lasts]
        is_window = (2 * positions.lengths > self._max_length) & (
            self._events[own] % _WINDOW_STEP == 0
        )
        return np.asarray(_has_target(positions) & (~self._is_continued[own] | is_window))


def _has_target(positions: Positions) -> NDArray[np.bool_]:
    return np.asarray(positions.items[positions.lasts] != _core.MISSING_ID)
