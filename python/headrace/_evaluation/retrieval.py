"""Measures one or several retrieval models in one pass over the same rows."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace._data.batch import Batch
from headrace._distributed.group import Group
from headrace._errors import ConfigError
from headrace._evaluation.differences import RankDifferences
from headrace._evaluation.evaluate import Evaluation
from headrace._evaluation.reading import Question, read_together
from headrace._evaluation.scorer import RetrievalScorer, worker_batch
from headrace._evaluation.slices import Slices, without_loss
from headrace._recipe.encoder import Encoder
from headrace._recipe.fields import SEEN, TARGET
from headrace._recipe.prepared import read_prepared
from headrace._train.retrieval_scores import RankedRows, RankTotals, RetrievalScorecard


class _Measurement:
    """All that is collected about one model."""

    def __init__(self, model: RetrievalScorer, question: Question, batch_size: int) -> None:
        config = question.applied_to(model.config)
        if (prepared := read_prepared(question.data)) and prepared.label:
            # Sampled negatives are no targets, even if the training rows had none.
            config = config.model_copy(update={"positive_column": prepared.label})
        self._model, self._config, target = model, config, config.target or ""
        self.dataset = Encoder(config, model.wants).open(list(question.data), batch_size)
        self._card = RetrievalScorecard(
            target, model.items(), question.seen_allowed, cutoffs=question.cutoffs
        )
        new_card = partial(RankTotals, target, question.cutoffs)
        self._slices = None if question.by is None else Slices(question.by, new_card)

    def update(self, batch: Batch, slices: dict[str, NDArray[np.intp]]) -> RankedRows:
        seen = None if self._config.history is None else batch[SEEN]
        users = self._model.score_users(batch)
        ranked = self._card.update(users, batch[TARGET], seen)
        if self._slices:
            for value, own in slices.items():
                self._slices.card(value).add(ranked.take(own))
        return ranked

    def result(self, group: Group) -> dict[str, Any]:
        result = without_loss(self._card.result(group))
        if self._slices:
            result["slices"] = self._slices.result(lambda card: card.result(group), group)
        return result


def evaluate_retrieval(
    models: Sequence[RetrievalScorer], question: Question, group: Group
) -> Evaluation:
    """All workers call it, and all get the result."""
    target, *others = dict.fromkeys(model.config.target or "" for model in models)
    if others:
        raise ConfigError(
            f'one model retrieves "{target}", and another "{others[0]}". Evaluate each on its own.'
        )
    size = min(worker_batch(model.config) for model in models) * group.size
    measurements = [_Measurement(model, question, size) for model in models]
    datasets, compares = [each.dataset for each in measurements], len(models) > 1
    with contextlib.closing(RankDifferences(target, len(models))) as differences:
        with read_together(datasets, size, models[0].config, question, group) as steps:
            for batches, groups, slices in steps:
                found = [
                    x.update(batch, slices) for x, batch in zip(measurements, batches, strict=True)
                ]
                if compares:
                    weights = _shared_weights(target, found)
                    ranks = [each.ranks.astype(np.float32) for each in found]
                    differences.update(np.zeros(len(weights)), weights, ranks, groups)
        results = [each.result(group) for each in measurements]
        metrics = [result["metrics"][target] for result in results]
        rows = list(differences.result(metrics, group)) if compares else []
    return Evaluation(results, [{} for _ in models], rows)


def _shared_weights(target: str, found: Sequence[RankedRows]) -> NDArray[np.float64]:
    if not all(np.array_equal(found[0].has_target, each.has_target) for each in found):
        raise ConfigError(
            f'the models differ in which rows have a target "{target}", so their metrics cannot '
            "be compared. Evaluate each on its own."
        )
    return found[0].weights
