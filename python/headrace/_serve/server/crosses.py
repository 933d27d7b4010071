"""Bounds the work of crosses between lists, which grows faster than a request does."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace._recipe import requests
from headrace._recipe.encoder import cross_inputs
from headrace._recipe.fields import ModelField
from headrace._serve.predictor import Predictor
from headrace._serve.recipe_model import RecipeModel


class ListCrosses:
    """A model's crosses of two or more lists. It is false if there are none."""

    def __init__(self, predictor: Predictor) -> None:
        self._fields: list[ModelField] = []
        self._crosses: list[list[ModelField]] = []
        if not isinstance(model := predictor._model, RecipeModel):
            return
        config, self._fields = model.opened.export.config, list(model.encoder.fields)
        lists = {x.name: x for x in self._fields if x.kind == "id" and x.lists is not False}
        for name, feature in config.features.items():
            if feature.type == "cross":
                crossed = [lists[each] for each in cross_inputs(name, config) if each in lists]
                if len(crossed) > 1:
                    self._crosses.append(crossed)

    def __bool__(self) -> bool:
        return bool(self._crosses)

    def most_combinations(self, rows: Any, size: int, context: Mapping[str, Any] | None) -> int:
        """Of any one cross, over all ``size`` rows. Raises ``DataError``."""
        shared = requests.match_context(context, self._fields)
        matched = requests.match_rows(rows, self._fields, shared)
        columns = matched if isinstance(matched, dict) else {}

        def lengths(field: ModelField) -> list[int]:
            if (cells := columns.get(field.source_column)) is None:
                return [_length(shared.get(field.source_column), field)] * size
            return [_length(cell, field) for cell in cells]

        return max(
            sum(map(math.prod, zip(*map(lengths, cross), strict=False))) for cross in self._crosses
        )


def _length(value: Any, field: ModelField) -> int:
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
    return max(min(length, field.max_length or length), 1)
