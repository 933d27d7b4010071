"""Applies the schema of a complete configuration to files, frames and requests."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from headrace import _core
from headrace._data.batch import Batch
from headrace._data.dataset import Dataset
from headrace._data.full_shuffle import FullyShuffled
from headrace._data.source import Source
from headrace._distributed.group import Group
from headrace._errors import ColumnCountError, ConfigError
from headrace._recipe import requests
from headrace._recipe.config import Config
from headrace._recipe.fields import (
    TARGET,
    ModelField,
    feature_field,
    is_event_field,
    range_of,
    seen_field,
    target_field,
    unambiguous,
)
from headrace._recipe.tables import Lookups, Wants, bucket_names

__all__ = [
    "NUMBERS",
    "Encoder",
    "Wants",
    "cross_inputs",
    "open_with_or_without_labels",
    "role_name",
]

NUMBERS = ":numbers"


class Encoder(Lookups):
    """Gives batches that hold the ids of every lookup, and the matrix ``NUMBERS``.

    Attributes:
        numbers: The names of that matrix's columns.
        fields: How the features read their columns.
    """

    def __init__(self, config: Config, wants: Wants) -> None:
        super().__init__(config, wants)
        if NUMBERS in (*config.features, *config.labels):
            raise ConfigError(f'"{NUMBERS}" cannot be the name of a feature or a label.')
        numbers, vectors, times, crosses = (
            {name: each for name, each in config.features.items() if each.type == kind}
            for kind in ("number", "vector", "time", "cross")
        )
        self.numbers = list(numbers) + [
            f"{name}:{index}" for name, each in vectors.items() for index in range(each.length or 0)
        ]
        self.fields, self._label_fields = _fields_of(config)
        self._seen, self._is_event = seen_field(config), is_event_field(config)
        natives = [field._to_native() for field in self.fields]
        self._native = _core.Encoder(
            natives,
            [
                _core.NumberFeature(
                    name, x.mean or 0, x.deviation or 1, sorted(x.boundaries or ()), *range_of(x)
                )
                for name, x in numbers.items()
            ],
            [
                _core.VectorFeature(name, x.means or [], x.deviations or [])
                for name, x in vectors.items()
            ],
            list(times),
            [_core.Cross(name, cross_inputs(name, config), None) for name in crosses],
        )
        self._requests = _core.RequestBuilder(natives)

    def open(
        self, source: Source, batch_size: int, *, labelled: bool = True, **options: Any
    ) -> Dataset:
        fields = self.fields + self._label_fields if labelled else self.fields
        options |= {
            "fields": fields if self._seen is None else [*fields, self._seen],
            "map": self._encode,
            "memory_limit": options.get("memory_limit", self._config.training.memory_limit),
            "lanes": options.get("lanes", self._config.training.lanes),
        }
        return open_with_or_without_labels(
            self._config, source, batch_size, labelled=labelled, **options
        )

    def shuffled_as_chosen(self, dataset: Dataset, group: Group) -> Dataset:
        """The training data from ``open``, after the full shuffle if the run has one."""
        return FullyShuffled(dataset, group) if self._config.training.full_shuffle else dataset

    def batches(self, rows: Any, batch_size: int, threads: int | None) -> Iterator[Batch]:
        """The unlabelled batches of a request, a data frame or any source of a ``Dataset``."""
        if not requests.is_request(rows):
            yield from self.open(rows, batch_size, labelled=False, world_size=1, threads=threads)
            return
        columns = requests.columns_of(rows, self.fields)
        for start in range(0, len(columns[0]), batch_size):
            size = min(batch_size, len(columns[0]) - start)
            native = self._requests.build(columns, size, start, requests.to_plain)
            yield self._encode(Batch._of(native))

    def _encode(self, batch: Batch) -> Batch:
        batch = batch | Batch._of(self._native.encode(batch._native))
        if self._is_event is None or TARGET not in batch:
            return batch
        is_event = batch[self._is_event.name] != 0
        return batch | {TARGET: np.where(is_event, batch[TARGET], _core.MISSING_ID)}


def role_name(column: str) -> str:
    """The weight and the group may also be features, which are read in another way."""
    return f"{column} (as stored)"


def open_with_or_without_labels(
    config: Config, source: Source, batch_size: int, *, labelled: bool, **options: Any
) -> Dataset:
    """A headerless file to predict on may lack the labels' columns."""
    try:
        return Dataset(source, batch_size, csv=config.text_options(scored=not labelled), **options)
    except ColumnCountError:
        if labelled:
            raise
    return Dataset(
        source, batch_size, csv=config.text_options(labelled=False, scored=True), **options
    )


def _fields_of(config: Config) -> tuple[list[ModelField], list[ModelField]]:
    """Those of the features; and those of the labels or the target, the weight and the group."""
    features = []
    for name, feature in config.features.items():
        if feature.type != "cross":
            features.append(feature_field(name, feature))
        for column, each in feature.inputs.items():
            read = each.model_copy(update={"column": each.column or column})
            features.append(feature_field(f"{name} ({column})", read))
    labels = [
        ModelField(name, "str")
        if _is_text(label.positive)
        else ModelField(name, kind="number", stored_units=label.stored_units)
        for name, label in config.labels.items()
    ]
    for source, kind in ((config.weight, "number"), (config.group, "id")):
        if source is not None:
            # A group's value only has to equal itself, so any value is hashed.
            labels.append(
                ModelField(
                    role_name(source), column=source, kind=kind, lists=False, hash=kind == "id"
                )
            )
    if config.target is not None:
        labels += filter(None, (target_field(config), is_event_field(config)))
    fields = unambiguous(features + labels, config.unused)
    return fields[: len(features)], fields[len(features) :]


def cross_inputs(name: str, config: Config) -> list[str]:
    cross = config.features[name]
    return [
        f"{name} ({column})"
        if column in cross.inputs
        else next(iter(bucket_names(column, config.features[column])), column)
        for column in cross.columns
    ]


def _is_text(values: Any) -> bool:
    return any(
        isinstance(value, str) for value in (values if isinstance(values, Sequence) else [values])
    )
