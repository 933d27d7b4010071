"""Measures one or several models in one pass over the same rows."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace._data.batch import Batch
from headrace._distributed.group import Group
from headrace._errors import ConfigError
from headrace._evaluation.columns import inputs_by_column
from headrace._evaluation.differences import Differences
from headrace._evaluation.importance import MAX_ROWS, importance
from headrace._evaluation.reading import Groups, Question, read_together
from headrace._evaluation.sample import Sampler, batch_targets
from headrace._evaluation.scorer import Scorer
from headrace._evaluation.slices import Slices, without_loss
from headrace._evaluation.unknown import UnknownIds
from headrace._recipe.encoder import Encoder
from headrace._train.labels import Label, Targets
from headrace._train.scores import Scorecard

MAX_MODELS = 10


class Evaluation(NamedTuple):
    """For each model, its result as ``--json`` gives it, and its bands for plots."""

    results: list[dict[str, Any]]
    bands: list[dict[str, Any]]
    differences: list[dict[str, Any]]


class _Measurement:
    """All that is collected about one model."""

    def __init__(self, model: Scorer, question: Question, batch_size: int, group: Group) -> None:
        config = question.applied_to(model.config)
        self._model, self._config, self._group = model, config, group
        self.dataset = Encoder(config, model.wants).open(list(question.data), batch_size)
        labels, grouped = config.settled_labels(), question.group is not None
        new_card = partial(Scorecard, labels, grouped=grouped)
        self.card = new_card()
        self._unknown = UnknownIds(config, model.embeddings, group)
        self._slices = None if question.by is None else Slices(question.by, new_card)
        self._sampler = Sampler(config, MAX_ROWS, group) if question.importance else None

    def update(
        self, batch: Batch, groups: Groups, slices: dict[str, NDArray[np.intp]]
    ) -> dict[str, list[NDArray[Any]]]:
        """Returns each label's targets, weights and scores."""
        targets: Targets = batch_targets(self._config, batch)
        scores = self._model.score(batch)
        self.card.update(targets, scores, groups)
        self._unknown.update(batch)
        if self._slices:
            for value, own in slices.items():
                self._slices.card(value).update(
                    Targets(targets.values[own], targets.weights[own]),
                    scores[own],
                    groups and (groups[0][own], groups[1][own]),
                )
        if self._sampler:
            self._sampler.update(batch)
        return {
            label: [each[:, index] for each in (*targets, scores)]
            for index, label in enumerate(self._config.labels)
        }

    def result(self) -> tuple[dict[str, Any], dict[str, Any]]:
        figures, bands = self.card.result(self._group)
        result = without_loss(figures)
        result["unknown"] = self._unknown.shares()
        if self._slices:
            result["slices"] = self._slices.result(
                lambda card: card.result(self._group)[0], self._group
            )
        if self._sampler:
            sample, columns = self._sampler.result(), inputs_by_column(self._config)
            result["importance"] = (
                {label: dict.fromkeys(columns) for label in self._config.labels}
                if sample is None
                else importance(self._model, sample, columns, self._group)
            )
        return result, bands


def evaluate(models: Sequence[Scorer], question: Question, group: Group) -> Evaluation:
    """All workers call it, and all get the result."""
    compared = _shared_labels(models) if len(models) > 1 else []
    size = min(model.worker_batch for model in models) * group.size
    measurements = [_Measurement(model, question, size, group) for model in models]
    datasets = [each.dataset for each in measurements]
    with contextlib.ExitStack() as stack:
        differences = {
            label.column: stack.enter_context(contextlib.closing(Differences(label, len(models))))
            for label in compared
        }
        with read_together(datasets, size, models[0].config, question, group) as steps:
            for batches, groups, slices in steps:
                found = list(
                    map(_Measurement.update, measurements, batches, repeat(groups), repeat(slices))
                )
                for label, each in differences.items():
                    targets, weights, scores = zip(*(own[label] for own in found), strict=True)
                    _require_same_targets(label, targets)
                    each.update(targets[0], weights[0], scores, groups)
        results, bands = zip(*(each.result() for each in measurements), strict=True)
        cards = [each.card for each in measurements]
        rows = [
            row
            for label, each in differences.items()
            for row in each.result(cards, [result["metrics"][label] for result in results], group)
        ]
    return Evaluation(list(results), list(bands), rows)


def _shared_labels(models: Sequence[Scorer]) -> list[Label]:
    first, *others = (model.config.settled_labels() for model in models)
    shared = [
        label
        for label in first
        if all((label.column, label.task) in {(x.column, x.task) for x in own} for own in others)
    ]
    if not shared:
        found = "; ".join(
            ", ".join(f"{x.column} ({x.task})" for x in own) for own in (first, *others)
        )
        raise ConfigError(
            f"the models have no label in common: they predict {found}. Evaluate each on its own."
        )
    return shared


def _require_same_targets(label: str, targets: Sequence[NDArray[Any]]) -> None:
    if not all(np.array_equal(targets[0], other) for other in targets[1:]):
        raise ConfigError(
            f'the models differ in which values of "{label}" are positive, so their metrics '
            "cannot be compared. Evaluate each on its own."
        )
