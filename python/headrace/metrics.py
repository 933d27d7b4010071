"""Streaming metrics: give each batch to ``update()``, and then read ``result()``.

Among several workers, ``result()`` covers the rows of all, and every worker must call it. An
``update()`` that raises ``DataError`` adds no row.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace import _arguments, _core
from headrace._distributed.group import ALONE, Group, current_group
from headrace._embedding.inputs import as_ids
from headrace._errors import ConfigError, DataError

__all__ = [
    "AUC",
    "GAUC",
    "MRR",
    "NDCG",
    "RMSE",
    "Accuracy",
    "Calibration",
    "GroupedNDCG",
    "LogLoss",
    "NormalizedEntropy",
    "Recall",
]

_Doubles = NDArray[np.float64]


def _doubles(name: str, values: Any) -> _Doubles:
    try:
        plain = values.detach().cpu().double() if hasattr(values, "detach") else values
        return np.ascontiguousarray(np.asarray(plain), dtype=np.float64).reshape(-1)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be numbers: {error}") from None


def _rows(
    labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None
) -> tuple[_Doubles, _Doubles, _Doubles | None]:
    return (
        _doubles("labels", labels),
        _doubles("scores", scores),
        _arguments.optional(_doubles, "weights", weights),
    )


def _group_keys(groups: ArrayLike) -> NDArray[np.int64]:
    keys = np.asarray(groups).reshape(-1)
    if keys.dtype.kind in "OUST" and keys.size:
        names, places = np.unique(
            keys.astype(object) if keys.dtype.kind == "S" else keys.astype(str),
            return_inverse=True,
        )
        hashes = [
            _core.hash_text(name if isinstance(name, bytes) else name.encode())
            for name in names.tolist()
        ]
        keys = np.array(hashes, np.uint64)[places]
    return as_ids("groups", keys)


def _cutoff(k: int | None) -> int | None:
    if k is not None and _arguments.integer("k", k) < 1:
        raise ConfigError(f"k must be at least 1, not {k}.")
    return None if k is None else int(k)


def _gains(name: str, ranks: NDArray[np.int64], k: int | None) -> _Doubles:
    """What each rank adds to "recall", "ndcg" or "mrr". Rank 0, and any beyond ``k``, is a miss."""
    hits = (ranks > 0) if k is None else (ranks > 0) & (ranks <= k)
    places = ranks.clip(min=1)
    if name == "recall":
        return hits.astype(np.float64)
    return np.asarray(hits / (np.log2(places + 1) if name == "ndcg" else places))


def _over_workers(group: Group, native: Any, read: Callable[[Any], Any]) -> Any:
    """Merges up a tree, so that no worker holds more than two states, and shares what is read."""
    if group.size == 1:
        return read(native)
    total, stride = type(native)(), 1
    total.merge_bytes(native.to_bytes())
    while stride < group.size:
        sends = group.rank % (2 * stride) == stride
        for state in filter(
            None,
            group.send(
                "a metric's result()",
                {group.rank - stride: total.to_bytes()} if sends else {},
                type(native).__name__,
            ),
        ):
            total.merge_bytes(state)
        stride *= 2
    return group.on_first("a metric's result()", lambda: read(total))


class _Metric:
    _kind: ClassVar[type]

    def __init__(self) -> None:
        self._native = self._kind()

    def reset(self) -> None:
        """Forgets all rows."""
        self._native = self._kind()

    def merge(self, other: _Metric) -> None:
        """Adds the rows that ``other``, a metric of the same class, has seen."""
        if type(other) is not type(self):
            raise ConfigError(f"cannot merge {type(other).__name__} into {type(self).__name__}.")
        self._native.merge_bytes(other._native.to_bytes())

    def result(self, *, local: bool = False) -> float:
        """Returns the metric over all workers' rows, or with ``local`` this one's. NaN if
        undefined.
        """
        return float(_over_workers(ALONE if local else current_group(), self._native, self._read))

    def _read(self, native: Any) -> Any:
        return native.result()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_native": self._native.to_bytes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _native=self._kind())
        self._native.merge_bytes(state["_native"])


class _BinaryMetric(_Metric):
    _kind: ClassVar[type] = _core.Totals

    def update(
        self, labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        """Adds rows: their ``labels`` from 0 to 1, ``scores`` and optional sample ``weights``."""
        self._native.update(_rows(labels, scores, weights))


class AUC(_BinaryMetric):
    """The area under the ROC curve. Ties count half.

    It is exact up to a million distinct scores. Beyond that it is within 1e-5, in bounded memory.
    """

    _kind = _core.Auc


class _GroupedMetric(_Metric):
    def update(
        self,
        labels: ArrayLike,
        scores: ArrayLike,
        groups: ArrayLike,
        weights: ArrayLike | None = None,
    ) -> None:
        """Adds rows: ``labels``, ``scores``, integer or text ``groups``, and ``weights``."""
        self._native.update(_rows(labels, scores, weights), _group_keys(groups))


class GAUC(_GroupedMetric):
    """Group AUC: the mean of the AUCs within groups, such as users.

    It keeps every row in memory, and leaves out groups that have only one class.

    Args:
        weighting: "rows" weights each group by the total weight of its rows; "equal" does not.
    """

    _kind = _core.GroupedAuc

    def __init__(self, weighting: Literal["rows", "equal"] = "rows") -> None:
        super().__init__()
        self.weighting = _arguments.choice("weighting", weighting, ("rows", "equal"))

    def _read(self, native: Any) -> Any:
        return native.result(self.weighting == "rows")


class GroupedNDCG(_GroupedMetric):
    """The mean NDCG of the rankings within groups, such as users.

    A label, 0 or more, is its row's gain. Rows with equal scores share their ranks. A group's
    weight is the mean of its rows' weights. Rows of weight 0, and groups whose labels are all
    equal, are left out. It keeps every row in memory.

    Args:
        k: Counts only the top ``k`` rows of each group; by default, all.
    """

    _kind = _core.GroupedNdcg

    def __init__(self, k: int | None = None) -> None:
        super().__init__()
        self.k = _cutoff(k)

    def _read(self, native: Any) -> Any:
        return native.result(self.k)


class _RankMetric(_Metric):
    """The mean of a gain that falls with the rank of each row's one target among all items."""

    _kind = _core.Totals
    _name: ClassVar[str]

    def __init__(self, k: int | None = None) -> None:
        super().__init__()
        self.k = _cutoff(k)

    def update(
        self, targets: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        """Adds rows. An item that ties with the target ranks ahead of it.

        Args:
            targets: For each row, the column of ``scores`` that is its true item, or -1 for a miss.
            scores: ``[rows, items]``. Give ``-inf`` to the items to leave out.
            weights: A sample weight for each row.
        """
        ranks = _ranks(as_ids("targets", targets).reshape(-1), scores)
        gains = _gains(self._name, ranks, self.k)
        self._native.update_regression(_rows(np.ones(len(gains)), gains, weights))

    def merge(self, other: _Metric) -> None:
        """Adds the rows that ``other``, a metric of the same class and ``k``, has seen."""
        if isinstance(other, _RankMetric) and other.k != self.k:
            raise ConfigError(f"cannot merge a metric with k={other.k} into one with k={self.k}.")
        super().merge(other)

    def _read(self, native: Any) -> Any:
        # Every label is 1, so this is the mean gain.
        return native.calibration()


def _ranks(targets: NDArray[np.int64], scores: Any) -> NDArray[np.int64]:
    """From 1, or 0 for a miss."""
    if hasattr(scores, "detach"):
        scores = (scores.float() if scores.itemsize < 4 else scores).numpy(force=True)
    try:
        matrix = np.asarray(scores)
    except ValueError as error:
        raise DataError(f"scores must be a matrix of numbers: {error}") from None
    if not len(targets) and not matrix.size:
        return targets
    is_matrix = matrix.ndim == 2 and matrix.size > 0 and matrix.dtype.kind in "biuf"
    if not is_matrix or len(matrix) != len(targets):
        raise DataError(
            f"{len(targets)} targets need scores of the shape [{len(targets)}, items], but these "
            f"are {matrix.dtype} of the shape {list(matrix.shape)}."
        )
    for row in np.flatnonzero((targets < -1) | (targets >= matrix.shape[1])):
        raise DataError(
            f"row {row}: the target is {targets[row]}, but must be a column of the scores, from 0 "
            f"to {matrix.shape[1] - 1}, or -1."
        )
    for row in np.flatnonzero(np.isnan(matrix.max(axis=1))):
        raise DataError(f"row {row}: a score is NaN.")
    own = matrix[np.arange(len(targets)), targets]
    ranks = np.count_nonzero(matrix >= own[:, None], axis=1)
    return np.where((targets >= 0) & (own > -np.inf), ranks, 0)


class Recall(_RankMetric):
    """Recall at ``k``: the share of rows whose target is among the ``k`` highest-scoring items."""

    _name = "recall"

    def __init__(self, k: int) -> None:
        super().__init__(_arguments.integer("k", k))


class NDCG(_RankMetric):
    """NDCG for one target per row: the mean of ``1 / log2(rank + 1)``, with 0 beyond rank ``k``."""

    _name = "ndcg"


class MRR(_RankMetric):
    """Mean reciprocal rank: the mean of the targets' ``1 / rank``, with 0 beyond rank ``k``."""

    _name = "mrr"


class LogLoss(_BinaryMetric):
    """The mean binary cross-entropy, in nats. The scores are probabilities."""

    def _read(self, native: Any) -> Any:
        return native.log_loss()


class NormalizedEntropy(_BinaryMetric):
    """The log loss, divided by the log loss of always predicting the mean label."""

    def _read(self, native: Any) -> Any:
        return native.normalized_entropy()


class Calibration(_BinaryMetric):
    """The mean score divided by the mean label. It is 1 for a calibrated model."""

    def _read(self, native: Any) -> Any:
        return native.calibration()


class Accuracy(_BinaryMetric):
    """The share of rows that are classified correctly, where a score above 0.5 predicts 1."""

    def _read(self, native: Any) -> Any:
        return native.accuracy()


class RMSE(_Metric):
    """The root mean squared error."""

    _kind = _core.Totals

    def update(
        self, labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        """Adds rows: their ``labels``, predicted ``scores`` and optional sample ``weights``."""
        self._native.update_regression(_rows(labels, scores, weights))

    def _read(self, native: Any) -> Any:
        return native.rmse()
