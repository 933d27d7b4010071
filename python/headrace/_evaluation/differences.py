"""Paired 95% intervals for the differences between models that scored the same rows.

A metric's error is, to first order, the sum of the rows' influences on it. The variance of a
difference is then the sum of squares of the differences in influence, after the rows of each group
are added up. For the AUC of rows without weights or groups, this is DeLong's method.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace._distributed.group import Group
from headrace._storage.interface import reporting
from headrace._train.labels import Label
from headrace._train.retrieval_scores import gains_of
from headrace._train.scores import Scorecard, defined, row_losses

# Groups that share a bucket count as one, which leaves the variance unbiased.
_BUCKET_BITS = 14
_BANDS = 1 << 15
_CHUNK_ROWS = 1 << 16
_SPOOL_BYTES = 16 << 20
_LEVEL = 0.975

_Doubles = NDArray[np.float64]
# From a model's index, the rows' targets and that model's scores.
_Influence = Callable[[int, _Doubles, NDArray[np.float32]], _Doubles]


class PairedRows:
    """For one label. The scores wait in a scratch file, since influences need the final metrics."""

    def __init__(self, column: str, models: int) -> None:
        self._column, self._pairs = column, list(combinations(range(models), 2))
        self._row = np.dtype(
            [("target", "f8"), ("weight", "f8"), ("bucket", "i2"), ("scores", "f4", (models,))]
        )
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def update(
        self,
        targets: _Doubles,
        weights: _Doubles,
        scores: Sequence[NDArray[np.float32]],
        groups: tuple[NDArray[Any], NDArray[Any]] | None,
    ) -> None:
        """``groups`` has each row's group, and whether it has one. A row without one is its own."""
        rows = np.empty(len(targets), self._row)
        rows["target"], rows["weight"], rows["scores"] = targets, weights, np.stack(scores, 1)
        rows["bucket"] = -1
        if groups is not None:
            mixed = groups[0].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            rows["bucket"][groups[1]] = (mixed >> np.uint64(64 - _BUCKET_BITS))[groups[1]]
        with reporting("cannot write a scratch file in TMPDIR"):
            self._file.write(rows[weights > 0].tobytes())

    def _compare(
        self, metric: str, values: Sequence[float], influence: _Influence, group: Group
    ) -> Iterator[dict[str, Any]]:
        """Each later model less each earlier one, by index."""
        margins = self._margins(influence, group)
        for (first, second), margin in zip(self._pairs, margins, strict=True):
            change = values[second] - values[first]
            yield {
                "model": second,
                "baseline": first,
                "label": self._column,
                "metric": metric,
                "difference": change,
                "interval": None if margin is None else [change - margin, change + margin],
            }

    def _margins(self, influence: _Influence, group: Group) -> list[float | None]:
        """Half the width of each pair's interval."""
        buckets, pairs = 1 << _BUCKET_BITS, len(self._pairs)
        # For each pair, and last for the count of rows.
        by_bucket, squares = np.zeros((pairs + 1, buckets)), np.zeros(pairs + 1)
        weight = 0.0
        self._file.seek(0)
        while chunk := self._file.read(_CHUNK_ROWS * self._row.itemsize):
            rows = np.frombuffer(chunk, self._row)
            weight += rows["weight"].sum()
            influences = [
                rows["weight"] * influence(index, rows["target"], scores)
                for index, scores in enumerate(rows["scores"].T)
            ]
            grouped = rows["bucket"] >= 0
            changes = [influences[second] - influences[first] for first, second in self._pairs]
            for index, change in enumerate([*changes, np.ones(len(rows))]):
                by_bucket[index] += np.bincount(rows["bucket"][grouped], change[grouped], buckets)
                squares[index] += np.square(change[~grouped]).sum()
        sums = group.sum("comparing models", np.concatenate([[weight], squares, by_bucket.ravel()]))
        weight, squares = sums[0], sums[1 : pairs + 2]
        by_bucket = sums[pairs + 2 :].reshape(by_bucket.shape)
        units = int(squares[-1]) + int(np.count_nonzero(by_bucket[-1]))
        if units < 2:
            return [None] * pairs
        variances = (squares + np.square(by_bucket).sum(axis=1))[:-1] * units / (units - 1)
        return [defined(float(t_quantile(units - 1) * x / weight)) for x in np.sqrt(variances)]


class Differences(PairedRows):
    """Between ranking models."""

    def __init__(self, label: Label, models: int) -> None:
        super().__init__(label.column, models)
        self._label = label

    def result(
        self, cards: Sequence[Scorecard], metrics: Sequence[Mapping[str, Any]], group: Group
    ) -> Iterator[dict[str, Any]]:
        """``metrics`` are this label's."""
        for name in ("auc", "logloss", "rmse") if self._label.task == "binary" else ("rmse",):
            values = [each[name] for each in metrics]
            if None in values:
                continue
            bands = [card.bands(self._column, _BANDS, group) for card in cards if name == "auc"]
            influence = partial(self._influence, name, values, bands)
            yield from self._compare(name, values, influence, group)

    def _influence(
        self,
        metric: str,
        values: Sequence[float],
        bands: Sequence[_Doubles],
        model: int,
        targets: _Doubles,
        scores: NDArray[np.float32],
    ) -> _Doubles:
        value = values[model]
        if metric == "auc":
            return _auc_influence(targets, scores, value, bands[model])
        if metric == "logloss":
            return row_losses(self._label, targets, scores) - value
        return np.asarray(((scores - targets) ** 2 - value**2) / (2 * value or 1))


class RankDifferences(PairedRows):
    """Between retrieval models, whose scores here are the ranks of the targets."""

    def result(
        self, metrics: Sequence[Mapping[str, Any]], group: Group
    ) -> Iterator[dict[str, Any]]:
        for name in metrics[0]:
            values = [each[name] for each in metrics]
            if None not in values:
                yield from self._compare(
                    name, values, partial(_rank_influence, name, values), group
                )


def _rank_influence(
    metric: str, values: Sequence[float], model: int, _: _Doubles, ranks: NDArray[np.float32]
) -> _Doubles:
    return gains_of(metric, ranks.astype(np.int64)) - values[model]


def _auc_influence(
    targets: _Doubles, scores: NDArray[np.float32], auc: float, bands: _Doubles
) -> _Doubles:
    """How much better than average a row is ranked against the other class."""
    positive, negative, score_sums = bands.T
    centres = score_sums / (positive + negative)
    positives_below, negatives_below = (
        np.interp(scores, centres, (each.cumsum() - each / 2) / each.sum())
        for each in (positive, negative)
    )
    rate = positive.sum() / (positive.sum() + negative.sum())
    as_positive, as_negative = negatives_below - auc, 1 - positives_below - auc
    return np.asarray(targets * as_positive / rate + (1 - targets) * as_negative / (1 - rate))


def t_quantile(degrees: int) -> float:
    """The 97.5th percentile of Student's t: exact below 3 degrees, and else within 1%."""
    if degrees == 1:
        return math.tan(math.pi * (_LEVEL - 0.5))
    if degrees == 2:
        return (2 * _LEVEL - 1) / math.sqrt(2 * _LEVEL * (1 - _LEVEL))
    z = NormalDist().inv_cdf(_LEVEL)
    # The Cornish-Fisher expansion in 1 / degrees.
    return (
        z
        + (z**3 + z) / (4 * degrees)
        + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
        + (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * degrees**3)
    )
