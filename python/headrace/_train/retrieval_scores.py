"""The metrics of a retrieval model, over all items and all workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._data.ragged import Ragged
from headrace._distributed.group import Group
from headrace._errors import DataError
from headrace._train.item_ranks import Multiply, PopularityRanks, VectorRanks, gains
from headrace._train.items import Items, positions_of

CUTOFFS = (10, 50)


def retrieval_metrics(cutoffs: Sequence[int]) -> tuple[str, ...]:
    return (*(f"{name}@{k}" for k in cutoffs for name in ("recall", "ndcg")), "mrr")


METRICS = retrieval_metrics(CUTOFFS)


class RetrievalScorecard:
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
        self.rows = 0
        self._target, self._ids, self._seen_allowed = target, items.ids, seen_allowed
        self._dim, self._cutoffs = items.vectors.shape[1], cutoffs
        self._model = VectorRanks(items.vectors, multiply)
        self._popularity = PopularityRanks(items.counts)
        # The weight of the rows at each rank, by the model and by popularity; 0 holds the misses.
        # Sums of whole weights are exact, and so do not depend on how the rows are split.
        self._histograms = np.zeros((2, len(items.ids) + 1))
        self._repeats = self._unknown = 0.0

    def update(
        self,
        user_vectors: NDArray[np.float32],
        targets: NDArray[np.int64],
        seen: Ragged | None,
        weights: NDArray[Any] | None = None,
    ) -> None:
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
        counted = targets != _core.MISSING_ID
        weights = weights * counted
        positions = positions_of(targets, self._ids)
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
        ranks = self._model.of(users, known, left_out), self._popularity.of(known, left_out)
        for histogram, own in zip(self._histograms, ranks, strict=True):
            np.add.at(histogram, np.where(misses, 0, own), weights)
        self.rows += int(counted.sum())
        self._repeats += float(weights[repeats].sum())
        self._unknown += float(weights[positions < 0].sum())

    def result(self, group: Group) -> dict[str, Any]:
        """All workers call it. What is undefined is ``None``.

        "repeats" is the share of the targets that are in their own history, and "unknown_targets"
        that of the targets outside the catalogue.
        """
        own = np.concatenate([[self.rows, self._repeats, self._unknown], self._histograms.ravel()])
        totals = group.sum("ranking the targets", own)
        rows, repeats, unknown = totals[:3].tolist()
        model, popularity = totals[3:].reshape(2, -1)
        weight = float(model.sum())
        return {
            "rows": int(rows),
            "loss": None,
            "metrics": {self._target: self._metrics(model)},
            "popularity": self._metrics(popularity),
            "repeats": repeats / weight if weight else None,
            "unknown_targets": unknown / weight if weight else None,
        }

    def _metrics(self, histogram: NDArray[np.float64]) -> dict[str, float | None]:
        ranks = np.flatnonzero(histogram)
        weights = histogram[ranks]

        def mean(metric: str) -> float | None:
            name, _, k = metric.partition("@")
            values = gains(name, ranks, int(k) if k else None)
            return float(np.average(values, weights=weights)) if len(ranks) else None

        return {metric: mean(metric) for metric in retrieval_metrics(self._cutoffs)}
