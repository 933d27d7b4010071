"""The fields through which a model reads its columns, from a file or from a request."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from headrace import _core
from headrace._data.field import Field
from headrace._recipe.config import Config, FeatureConfig

TARGET = ":target"
SEEN = ":seen"
_ASCII_LOWER = {letter: letter + 32 for letter in range(ord("A"), ord("Z") + 1)}


def loose_name(column: str) -> str:
    """What is left of a column's name without outer spaces and the case of ASCII letters."""
    return column.strip(" ").translate(_ASCII_LOWER)


@dataclass(frozen=True, kw_only=True)
class ModelField(Field):
    """A field that converts whatever a source holds to its ``kind``, if it has one.

    The attributes from ``lists`` to ``stored_units`` are those of ``Coercion`` in C++.
    """

    kind: str | None = None
    lists: bool | None = None
    verbatim: bool = False
    rounds: bool = False
    minimum: float = -math.inf
    maximum: float = math.inf
    stored_units: bool = False
    required: bool = True
    matches_loosely: bool = True

    @property
    def source_column(self) -> str:
        return self.name if self.column is None else self.column

    @property
    def _fills_nulls(self) -> bool:
        return self.kind is not None

    def _to_native(self) -> _core.Field:
        field = super()._to_native()
        _core.match_column(field, self.matches_loosely, self.required)
        if self.kind is not None:
            _core.coerce(
                field,
                _core.CoercionKind[self.kind],
                self.lists,
                self.verbatim,
                self.rounds,
                self.minimum,
                self.maximum,
                self.stored_units,
            )
        return field


def range_of(feature: FeatureConfig) -> tuple[float, float]:
    return (
        -math.inf if feature.minimum is None else feature.minimum,
        math.inf if feature.maximum is None else feature.maximum,
    )


def feature_field(name: str, feature: FeatureConfig) -> ModelField:
    """For any complete feature but a cross."""
    minimum, maximum = range_of(feature)
    is_history = feature.type == "history"
    return ModelField(
        name,
        column=feature.column,
        default=None if feature.type == "number" and feature.verbatim else feature.default,
        hash=bool(feature.hash),
        split=feature.split,
        length=feature.length,
        max_length=feature.max_length,
        kind="id" if is_history else feature.type,
        lists=True if is_history or feature.split or feature.max_length else feature.lists,
        verbatim=feature.verbatim,
        rounds=feature.round,
        minimum=minimum,
        maximum=maximum,
        stored_units=feature.stored_units,
        required=not feature.is_optional,
    )


def target_field(config: Config) -> ModelField:
    """Gives ``TARGET``: a retrieval model's item as an id, or ``_core.MISSING_ID``."""
    name = config.target or ""
    feature = config.item_features[name]
    return replace(feature_field(TARGET, feature), column=feature.column or name)


def seen_field(config: Config) -> ModelField | None:
    """Gives ``SEEN``: the ids of a row's whole history, even beyond what the model reads."""
    if config.history is None:
        return None
    feature = config.features[config.history]
    column = feature.column or config.history
    return replace(feature_field(SEEN, feature), column=column, max_length=None)


def is_event_field(config: Config) -> ModelField | None:
    """Gives 0 for a row that a retrieval model must pass over. Data may lack the column."""
    if config.positive_column is None:
        return None
    return ModelField(
        ":event", column=config.positive_column, kind="number", default=1, required=False
    )


def unambiguous(fields: Iterable[ModelField], others: Iterable[str]) -> list[ModelField]:
    """Names that differ only loosely, from each other or from ``others``, must match exactly."""
    listed = list(fields)
    spellings = Counter(map(loose_name, {*(each.source_column for each in listed), *others}))
    return [
        each
        if spellings[loose_name(each.source_column)] == 1
        else replace(each, matches_loosely=False)
        for each in listed
    ]
