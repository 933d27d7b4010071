"""The metrics of a retrieval model, over all items and all workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._data.ragged import Ragged
from headrace._distributed.group import Group
from headrace._errors import DataError
from headrace._train.item_ranks import Multiply, PopularityRanks, VectorRanks
from headrace._train.items import Items, positions_of
from headrace.metrics import _gains

CUTOFFS = (10, 50)


def retrieval_metrics(cutoffs: Sequence[int]) -> tuple[str, ...]:
    return (*(f"{name}@{k}" for k in cutoffs for name in ("recall", "ndcg")), "mrr")


METRICS = retrieval_metrics(CUTOFFS)


def gains_of(metric: str, ranks: NDArray[np.int64]) -> NDArray[np.float64]:
    name, _, k = metric.partition("@")
    return _gains(name, ranks, int(k) if k else None)


class RankedRows(NamedTuple):
    """For each row. A rank is from 1, or 0 for a miss. A row without a target has the weight 0."""

    has_target: NDArray[np.bool_]
    weights: NDArray[np.float64]
    ranks: NDArray[np.int64]
    popularity_ranks: NDArray[np.int64]
    is_repeat: NDArray[np.bool_]
    is_unknown: NDArray[np.bool_]

    def take(self, rows: NDArray[np.intp]) -> RankedRows:
        return RankedRows._make(each[rows] for each in self)


class _Histogram:
    """The weight of each rank. Whole weights add up exactly, however the rows are split."""

    def __init__(self) -> None:
        self._ranks, self._weights = np.zeros(0, np.int64), np.zeros(0)

    def add(self, ranks: NDArray[np.int64], weights: NDArray[np.float64]) -> None:
        self._ranks, places = np.unique(np.append(self._ranks, ranks), return_inverse=True)
        self._weights = np.bincount(places, np.append(self._weights, weights)).astype(np.float64)

    def means(self, metrics: Sequence[str], group: Group) -> dict[str, float | None]:
        parts = (group.gather_arrays("ranking targets", x) for x in (self._ranks, self._weights))
        total = _Histogram()
        total.add(*map(np.concatenate, parts))
        if not total._weights.any():
            return dict.fromkeys(metrics)
        return {
            metric: float(np.average(gains_of(metric, total._ranks), weights=total._weights))
            for metric in metrics
        }


class RankTotals:
    """The metrics of rows that have been ranked."""

    def __init__(self, target: str, cutoffs: Sequence[int]) -> None:
        self.rows = 0
        self._target, self._metrics = target, retrieval_metrics(cutoffs)
        self._by_model, self._by_popularity = _Histogram(), _Histogram()
        self._weight = self._repeats = self._unknown = 0.0

    def add(self, rows: RankedRows) -> None:
        self.rows += int(rows.has_target.sum())
        self._by_model.add(rows.ranks, rows.weights)
        self._by_popularity.add(rows.popularity_ranks, rows.weights)
        self._weight += float(rows.weights.sum())
        self._repeats += float(rows.weights[rows.is_repeat].sum())
        self._unknown += float(rows.weights[rows.is_unknown].sum())

    def result(self, group: Group) -> dict[str, Any]:
        """All workers call it. What is undefined is ``None``.

        "repeats" is the share of the targets that are in their own history, and "unknown_targets"
        that of the targets outside the catalogue.
        """
        own = [self.rows, self._weight, self._repeats, self._unknown]
        rows, weight, repeats, unknown = group.sum("counting rows", own).tolist()
        return {
            "rows": int(rows),
            "loss": None,
            "metrics": {self._target: self._by_model.means(self._metrics, group)},
            "popularity": self._by_popularity.means(self._metrics, group),
            "repeats": repeats / weight if weight else None,
            "unknown_targets": unknown / weight if weight else None,
        }


class RetrievalScorecard(RankTotals):
    """Ranks each row's target among all items less those of its history, as ``recommend`` would.

    A target outside the catalogue is a miss. So is one in its own history, unless
    ``seen_allowed``, which leaves no item out. A row without a target does not count.
    """

    def __init__(
        self,
        target: str,
        items: Items,
        seen_allowed: bool = False,
        *,
        multiply: Multiply | None = None,
        cutoffs: Sequence[int] = CUTOFFS,
    ) -> None:
        super().__init__(target, cutoffs)
        self._ids, self._dim, self._seen_allowed = items.ids, items.vectors.shape[1], seen_allowed
        self._model = VectorRanks(items.vectors, multiply)
        self._popularity = PopularityRanks(items.counts)

    def update(
        self,
        user_vectors: NDArray[np.float32],
        targets: NDArray[np.int64],
        seen: Ragged | None,
        weights: NDArray[Any] | None = None,
    ) -> RankedRows:
        """``targets`` and ``seen`` hold ids."""
        users = np.ascontiguousarray(user_vectors, np.float32)
        targets, rows = np.asarray(targets), len(targets)
        weights = np.ones(rows) if weights is None else np.asarray(weights, np.float64)
        if users.shape != (rows, self._dim) or weights.shape != (rows,):
            raise DataError(
                f"{rows} targets need {rows} weights and vectors of {self._dim} values, but the "
                f"shapes are {weights.shape} and {users.shape}."
            )
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise DataError("weights must be finite and not negative.")
        has_target, positions = targets != _core.MISSING_ID, positions_of(targets, self._ids)
        misses, repeats, left_out = positions < 0, np.zeros(rows, bool), None
        if seen is not None:
            ids, offsets = np.asarray(seen.values), np.asarray(seen.offsets[0])
            if len(seen) != rows or len(seen.offsets) > 1:
                raise DataError(f"each of the {rows} targets needs one list of the items seen.")
            owners = np.repeat(np.arange(rows), np.diff(offsets))
            repeats[owners[ids == targets[owners]]] = True
            if not self._seen_allowed:
                left_out, misses = Ragged(positions_of(ids, self._ids), offsets), misses | repeats
        known = positions.clip(min=0)
        ranked = RankedRows(
            has_target,
            weights * has_target,
            np.where(misses, 0, self._model.of(users, known, left_out)),
            np.where(misses, 0, self._popularity.of(known, left_out)),
            repeats,
            positions < 0,
        )
        self.add(ranked)
        return ranked
