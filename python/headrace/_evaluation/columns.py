"""Which of a model's inputs come from which column of the data."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from headrace._recipe.config import Config
from headrace._recipe.encoder import cross_inputs
from headrace._recipe.tables import bucket_names


@dataclass
class ColumnInputs:
    """The kinds of a column's features, its arrays of ids, and its indices among the numbers."""

    kinds: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)


def crosses_of(config: Config) -> dict[str, list[str]]:
    """The arrays of ids that each cross combines."""
    return {
        name: cross_inputs(name, config)
        for name, feature in config.features.items()
        if feature.type == "cross"
    }


def inputs_by_column(config: Config) -> dict[str, ColumnInputs]:
    columns: dict[str, ColumnInputs] = defaultdict(ColumnInputs)
    for name, feature in config.features.items():
        if feature.type != "cross":
            inputs = columns[feature.column or name]
            inputs.kinds.append(feature.type or "")
            inputs.ids += bucket_names(name, feature) or [name]
    for name, arrays in crosses_of(config).items():
        cross = config.features[name]
        for part, array in zip(cross.columns, arrays, strict=True):
            inputs = columns[(cross.inputs.get(part) or config.features[part]).column or part]
            inputs.kinds.append("cross")
            if array not in inputs.ids:
                inputs.ids.append(array)
    # The matrix of numbers holds all single numbers first, and then the vectors' elements.
    start = 0
    for kind in ("number", "vector"):
        for name, feature in config.features.items():
            if feature.type == kind:
                width = (feature.length or 0) if kind == "vector" else 1
                columns[feature.column or name].numbers += range(start, start + width)
                start += width
    return dict(columns)
