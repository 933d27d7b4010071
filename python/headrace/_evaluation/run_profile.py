"""What ``headrace train`` finds out about its final model, for the summary and the report."""

from __future__ import annotations

from itertools import islice
from typing import Any

from headrace._data.dataset import Dataset
from headrace._distributed.group import Group
from headrace._evaluation.columns import inputs_by_column
from headrace._evaluation.importance import MAX_ROWS, importance
from headrace._evaluation.leaks import LEAK_STRENGTH, strengths
from headrace._evaluation.sample import Sample, Sampler
from headrace._evaluation.scorer import Scorer
from headrace._evaluation.unknown import UnknownIds
from headrace._recipe.config import Config
from headrace._recipe.encoder import Encoder
from headrace._storage.stores import without_secrets

_BATCH_ROWS = 2048
_MAX_BATCHES = 10
_CHECKED_PER_ROW_TRAINED = 0.25
# Scoring a row in a small batch costs almost as much as training on it.
_SCORED_PER_ROW_TRAINED = 0.04
# Rows times columns that even the shortest training may score: a fraction of a second.
_FREE_CELLS = 1 << 20
_MIN_IMPORTANCE_ROWS = 256


def origin_of(config: Config) -> dict[str, Any]:
    """The keys of ``summary.json`` that say what was trained, and on what."""
    return {
        "model": config.model.name,
        "data": list(map(without_secrets, config.data)),
        "validation_data": list(map(without_secrets, config.validation)),
        "parent": config.warm_start and without_secrets(config.warm_start),
    }


def profile_run(
    model: Scorer, validation: Dataset | None, group: Group, rows_trained: int
) -> dict[str, Any]:
    """Further keys of ``summary.json``. All workers call it."""
    config, columns = model.config, inputs_by_column(model.config)
    checked, budget = (
        int(max(share * rows_trained, _FREE_CELLS / max(len(columns), 1)))
        for share in (_CHECKED_PER_ROW_TRAINED, _SCORED_PER_ROW_TRAINED)
    )
    sample, unknown = _sample_training(model, min(checked // _BATCH_ROWS + 1, _MAX_BATCHES), group)
    alone = strengths(config, sample) if sample else {}
    rows = min(max(budget // (len(columns) + 1), _MIN_IMPORTANCE_ROWS), MAX_ROWS)
    if validation is not None:
        sample = _sample_validation(model, validation, rows, group)
    profile = origin_of(config) | {
        "columns": {name: list(dict.fromkeys(each.kinds)) for name, each in columns.items()},
        "unknown": unknown,
        "leaks": {
            label: leaks
            for label, own in alone.items()
            if (leaks := [name for name, strength in own.items() if strength >= LEAK_STRENGTH])
        },
    }
    if sample is None:
        return profile
    sample = sample.part(0, rows)
    # If the budget does not reach every column, it goes to those that say most on their own.
    ranked = sorted(columns, key=lambda name: -max([0, *(own[name] for own in alone.values())]))
    return profile | {
        "importance": importance(model, sample, ranked[: max(budget // sample.rows, 1)], group),
        "importance_rows": sample.rows,
        "importance_on": "training" if validation is None else "validation",
    }


def _sample_training(
    model: Scorer, batches: int, group: Group
) -> tuple[Sample | None, dict[str, float]]:
    """The first batches of a shuffled order, and their shares of unknown ids."""
    config = model.config
    dataset = Encoder(config, model.wants).open(config.data, _BATCH_ROWS, shuffle=True)
    sampler = Sampler(config, MAX_ROWS, group)
    unknown = UnknownIds(config, model.embeddings, group)
    for batch in islice(dataset, batches):
        sampler.update(batch)
        unknown.update(batch)
    return sampler.result(), unknown.shares()


def _sample_validation(model: Scorer, dataset: Dataset, rows: int, group: Group) -> Sample | None:
    sampler = Sampler(model.config, rows, group)
    dataset.set_epoch(0)
    for batch in dataset:
        sampler.update(batch)
    return sampler.result()
