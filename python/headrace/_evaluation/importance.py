"""Permutation importance: the loss that a model gains when one column is shuffled among rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace._data.dataset import Dataset
from headrace._data.field import Cross
from headrace._distributed.group import Group
from headrace._evaluation.columns import ColumnInputs, crosses_of, inputs_by_column
from headrace._evaluation.sample import Sample, to_arrow
from headrace._evaluation.scorer import Scorer
from headrace._train.scores import defined, row_losses

MAX_ROWS = 20_000

Importance = dict[str, dict[str, float | None]]


def importance(model: Scorer, sample: Sample, columns: Iterable[str], group: Group) -> Importance:
    """For each label, the columns from the most important down. All workers call it."""
    inputs, crosses = inputs_by_column(model.config), crosses_of(model.config)
    order = np.random.default_rng(0).permutation(sample.rows)
    baseline = _mean_losses(model, sample, group)
    added = {
        name: _mean_losses(model, permuted(sample, inputs[name], order, crosses), group) - baseline
        for name in columns
    }
    result = {}
    for index, label in enumerate(model.config.labels):
        values = {name: defined(float(losses[index])) for name, losses in added.items()}
        result[label] = dict(sorted(values.items(), key=lambda item: -(item[1] or 0)))
    return result


def permuted(
    sample: Sample, column: ColumnInputs, order: NDArray[np.int64], crosses: Mapping[str, list[str]]
) -> Sample:
    """What the encoder would have given if that column of the data had been in this order."""
    ids = sample.ids | {name: sample.ids[name].take(to_arrow(order)) for name in column.ids}
    for name, parts in crosses.items():
        if not set(parts).isdisjoint(column.ids):
            table = pa.table({part: ids[part] for part in parts})
            [batch] = Dataset(table, sample.rows, fields=[Cross(name, parts)], world_size=1)
            ids[name] = to_arrow(batch[name])
    numbers = sample.numbers.copy()
    numbers[:, column.numbers] = numbers[:, column.numbers][order]
    return Sample(ids, numbers, sample.targets)


def _mean_losses(model: Scorer, sample: Sample, group: Group) -> NDArray[np.float64]:
    labels, size = model.config.settled_labels(), model.worker_batch
    sums = np.zeros(len(labels))
    for step in range(0, sample.rows, size * group.size):
        start = min(step + size * group.rank, sample.rows)
        part = sample.part(start, start + size)
        scores, (values, weights) = model.score(part.inputs()), part.targets
        for index, label in enumerate(labels):
            sums[index] += weights[:, index] @ row_losses(label, values[:, index], scores[:, index])
    with np.errstate(invalid="ignore"):
        return np.asarray(group.sum("importance", sums) / sample.targets.weights.sum(axis=0))
