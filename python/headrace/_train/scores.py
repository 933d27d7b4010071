"""The metrics of every label of a model, over all workers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._distributed.group import Group
from headrace._train.labels import Label, Targets
from headrace.metrics import _group_keys, _over_workers, _rows

_BANDS = 100
_TITLES = {
    "auc": "AUC",
    "gauc": "GAUC",
    "logloss": "log loss",
    "normalized_entropy": "NE",
    "rmse": "RMSE",
    "ndcg": "NDCG",
    "mrr": "MRR",
}
_NDCGS = {"ndcg": None, "ndcg@10": 10}
_TOTALS = {
    "binary": {
        "logloss": "log_loss",
        "normalized_entropy": "normalized_entropy",
        "calibration": "calibration",
        "accuracy": "accuracy",
        "rmse": "rmse",
    },
    "regression": {"rmse": "rmse", "calibration": "calibration"},
}


def metric_names(label: Label, *, grouped: bool) -> list[str]:
    aucs = ["auc", "gauc"][: 1 + grouped] if label.task == "binary" else []
    return [*aucs, *(_NDCGS if grouped else ()), *_TOTALS[label.task]]


def is_higher_better(metric: str) -> bool:
    return metric.partition("@")[0] in ("auc", "gauc", "accuracy", "recall", "ndcg", "mrr")


class Scorecard:
    def __init__(self, labels: Sequence[Label], *, grouped: bool) -> None:
        self.rows = 0
        self._labels = labels
        self._totals = [_core.Totals() for _ in labels]
        self._aucs = {label.column: _core.Auc() for label in labels if label.task == "binary"}
        self._gaucs = {name: _core.GroupedAuc() for name in self._aucs if grouped}
        self._ndcgs = {label.column: _core.GroupedNdcg() for label in labels if grouped}

    def update(
        self,
        targets: Targets,
        scores: NDArray[Any],
        groups: tuple[NDArray[Any], NDArray[Any]] | None,
    ) -> None:
        """``groups`` has each row's group, and whether it has one."""
        self.rows += len(scores)
        keys = None if groups is None else _group_keys(groups[0])
        for index, (label, totals) in enumerate(zip(self._labels, self._totals, strict=True)):
            rows = _rows(targets.values[:, index], scores[:, index], targets.weights[:, index])
            if label.task == "regression":
                totals.update_regression(rows)
            else:
                totals.update(rows)
                self._aucs[label.column].update(rows)
            if groups is None or keys is None:
                continue
            weights = targets.weights[:, index] * groups[1]
            self._ndcgs[label.column].update(_rows(rows[0].clip(min=0), rows[1], weights), keys)
            if label.task == "binary":
                self._gaucs[label.column].update(_rows(rows[0], rows[1], weights), keys)

    def result(self, group: Group) -> tuple[dict[str, Any], dict[str, Any]]:
        """The rows, loss and metrics, with ``None`` for what is undefined; and bands for plots."""
        metrics, bands, losses = {}, {}, []
        for label, totals in zip(self._labels, self._totals, strict=True):
            name, values = label.column, {}
            if name in self._aucs:
                values["auc"], bands[name] = _over_workers(
                    group, self._aucs[name], lambda auc: (auc.result(), auc.bands(_BANDS))
                )
            if gauc := self._gaucs.get(name):
                values["gauc"] = _over_workers(group, gauc, lambda auc: auc.result(True))
            if ndcg := self._ndcgs.get(name):
                values |= _over_workers(group, ndcg, _read_ndcgs)
            values |= _over_workers(group, totals, partial(_read_totals, label.task))
            loss = (
                values["logloss"] if label.task == "binary" else (values["rmse"] / label.scale) ** 2
            )
            losses += [] if math.isnan(loss) else [label.weight * loss]
            metrics[name] = {key: defined(value) for key, value in values.items()}
        rows = int(group.sum("counting rows", [self.rows])[0])
        return {
            "rows": rows,
            "loss": defined(sum(losses)) if losses else None,
            "metrics": metrics,
        }, bands

    def bands(self, label: str, count: int, group: Group) -> NDArray[np.float64]:
        """By rising score: the weight of positives, that of negatives, and the sum of scores."""
        bands = _over_workers(group, self._aucs[label], lambda auc: auc.bands(count))
        return np.array(bands, np.float64).reshape(-1, 3)


def row_losses(label: Label, targets: NDArray[Any], scores: NDArray[Any]) -> NDArray[np.float64]:
    """Each row's log loss, clipped as the metric is; for regression, its squared error."""
    if label.task == "regression":
        return np.asarray((scores.astype(np.float64) - targets) ** 2)
    epsilon = float(np.finfo(np.float32).eps)
    chances = scores.astype(np.float64).clip(epsilon, 1 - epsilon)
    return np.asarray(-targets * np.log(chances) - (1 - targets) * np.log1p(-chances))


def metric_title(name: str) -> str:
    kind, at, k = name.partition("@")
    return _TITLES.get(kind, kind) + at + k


def _read_totals(task: str, totals: _core.Totals) -> dict[str, float]:
    return {name: getattr(totals, method)() for name, method in _TOTALS[task].items()}


def _read_ndcgs(ndcg: _core.GroupedNdcg) -> dict[str, float]:
    return {name: ndcg.result(k) for name, k in _NDCGS.items()}


def defined(value: float) -> float | None:
    return value if math.isfinite(value) else None


def with_baseline(figures: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The metrics of each label, and for a retrieval model those of its baseline."""
    metrics = {prefix + label: values for label, values in figures["metrics"].items()}
    if "popularity" in figures:
        metrics["by popularity alone"] = figures["popularity"]
    return metrics


def describe_validation(validation: Mapping[str, Any]) -> str:
    return describe_metrics(with_baseline(validation, "validation of "))


def describe_misses(figures: Mapping[str, Any]) -> list[str]:
    """The targets that a retrieval model cannot recommend."""
    lines = []
    if figures.get("unknown_targets"):
        lines.append(
            f"{figures['unknown_targets']:.2%} of the targets are not among the model's items, "
            "and count as misses."
        )
    if figures.get("repeats"):
        lines.append(f"{figures['repeats']:.2%} of the targets are in their own history.")
    return lines


def describe_metrics(metrics: Mapping[str, Mapping[str, float | None]]) -> str:
    return "\n".join(
        f"{label}: "
        + ", ".join(
            f"{metric_title(name)} {'undefined' if value is None else f'{value:.4f}'}"
            for name, value in values.items()
        )
        for label, values in metrics.items()
    )
