"""A model's features as C++ reads them from an export. docs/predictor.md specifies the JSON."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from headrace._recipe.config import Config
from headrace._recipe.encoder import Encoder, Wants, cross_inputs
from headrace._recipe.fields import ModelField, range_of

VERSION = 1


def export_schema(config: Config, wants: Wants) -> dict[str, Any]:
    encoder = Encoder(config, wants)
    numbers, vectors, times, crosses = (
        {name: each for name, each in config.features.items() if each.type == kind}
        for kind in ("number", "vector", "time", "cross")
    )
    lookups = encoder.vectors | encoder.wide | encoder.sequences
    return {
        "version": VERSION,
        "labels": list(config.labels),
        "fields": list(map(_field, encoder.fields)),
        "numbers": [
            {
                "field": name,
                "mean": _number(each.mean or 0),
                "deviation": _number(each.deviation or 1),
                "boundaries": _numbers(sorted(each.boundaries or ())),
                **_range(*range_of(each)),
            }
            for name, each in numbers.items()
        ],
        "vectors": [
            {
                "field": name,
                "means": _numbers(each.means or ()),
                "deviations": _numbers(each.deviations or ()),
            }
            for name, each in vectors.items()
        ],
        "times": list(times),
        "crosses": [{"name": name, "columns": cross_inputs(name, config)} for name in crosses],
        "lookups": {name: feature.column or name for name, feature in lookups.items()},
        "histories": list(encoder.sequences),
    }


def _field(field: ModelField) -> dict[str, Any]:
    default: Any = field.default
    if isinstance(default, str):
        default = {"text": default}
    elif isinstance(default, float):
        default = _number(default)
    return {
        "name": field.name,
        "column": field.source_column,
        "loose_name": field.matches_loosely,
        "kind": field.kind,
        "default": default,
        "hash": field.hash,
        "lists": field.lists,
        "split": field.split,
        "length": field.length,
        "max_length": field.max_length,
        "verbatim": field.verbatim,
        "round": field.rounds,
        "stored_units": field.stored_units,
        **_range(field.minimum, field.maximum),
    }


def _range(minimum: float, maximum: float) -> dict[str, float | str]:
    return {"minimum": _number(minimum), "maximum": _number(maximum)}


def _number(value: float) -> float | str:
    """JSON has no number for "inf", "-inf" and "nan", so these are text."""
    return value if math.isfinite(value) else str(value)


def _numbers(values: Iterable[float]) -> list[float | str]:
    return list(map(_number, values))
