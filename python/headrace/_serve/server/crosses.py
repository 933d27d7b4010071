"""Bounds the work of crosses between lists, which grows faster than a request does."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headrace._data.field import Cross, Field
from headrace._recipe import requests
from headrace._recipe.encoder import cross_inputs
from headrace._recipe.fields import ModelField
from headrace._recipe.module_schema import ModuleSchema
from headrace._serve.module_model import ModuleModel
from headrace._serve.predictor import Predictor
from headrace._serve.recipe_model import RecipeModel


class ListCrosses:
    """A model's crosses of two or more lists. It is false if there are none."""

    def __init__(self, predictor: Predictor) -> None:
        self._fields: Sequence[ModelField] = []
        crosses: list[list[Field]] = []
        if isinstance(model := predictor._model, RecipeModel):
            self._fields, crosses = model.encoder.fields, _recipe_crosses(model)
        elif isinstance(model, ModuleModel):
            self._fields, crosses = model._sources, _module_crosses(model._schema)
        self._crosses = [lists for lists in crosses if len(lists) > 1]

    def __bool__(self) -> bool:
        return bool(self._crosses)

    def most_combinations(self, rows: Any, size: int, context: Mapping[str, Any] | None) -> int:
        """Of any one cross, over all ``size`` rows. Raises ``DataError``."""
        shared = requests.match_context(context, self._fields)
        matched = requests.match_rows(rows, self._fields, shared)
        columns = matched if isinstance(matched, dict) else {}

        def lengths(field: Field) -> list[int]:
            name = field.column or field.name
            if (cells := columns.get(name)) is None:
                return [_length(shared.get(name), field)] * size
            return [_length(cell, field) for cell in cells]

        return max(
            sum(map(math.prod, zip(*map(lengths, cross), strict=False))) for cross in self._crosses
        )


def _recipe_crosses(model: RecipeModel) -> list[list[Field]]:
    """For each cross, its inputs that are lists."""
    config = model.opened.export.config
    lists = {x.name: x for x in model.encoder.fields if x.kind == "id" and x.lists is not False}
    return [
        [lists[each] for each in cross_inputs(name, config) if each in lists]
        for name, feature in config.features.items()
        if feature.type == "cross"
    ]


def _module_crosses(schema: ModuleSchema) -> list[list[Field]]:
    """For each cross, its inputs that are lists."""
    fields = [each for each in schema.fields if isinstance(each, Field)]
    lists = {x.name: x for x in fields if x.split or schema.columns[x.name].depth > 0}
    return [
        [lists[each] for each in cross.columns if each in lists]
        for cross in schema.fields
        if isinstance(cross, Cross)
    ]


def _length(value: Any, field: Field) -> int:
    """At least that of the list that the value is read as."""
    if isinstance(value, list):
        length = sum(_length(entry, field) for entry in value)
    elif isinstance(value, np.ndarray):
        length = value.size
    elif isinstance(value, str) and field.split:
        length = value.count(field.split) + 1
    elif isinstance(value, bytes) and field.split:
        length = value.count(field.split.encode()) + 1
    else:
        length = 1
    if field.pad is not None and field.max_length:
        return field.max_length
    return max(min(length, field.max_length or length), 1)
