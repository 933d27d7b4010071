"""The schema of an export whose model was written in Python: how it read the training data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace._data.batch import Batch, ColumnType
from headrace._data.csv import Csv
from headrace._data.dataset import Dataset
from headrace._data.field import Cross, Field
from headrace._embedding.lookup import Lookup

InputKind = Literal["packed", "sequence", "lengths", "column", "valid"]


class ModelInput(NamedTuple):
    """An input of the ONNX model. ``source`` is a feature, or for the last two kinds a field."""

    kind: InputKind
    source: str = ""

    def array(self, batch: Batch, found: Lookup) -> NDArray[Any]:
        if self.kind == "packed":
            return found.packed
        if self.kind == "lengths":
            return found.lengths(self.source)
        if self.kind == "valid":
            return batch.valid(self.source)
        array: NDArray[Any] = (found if self.kind == "sequence" else batch)[self.source]
        return array.view(np.int64) if array.dtype.kind == "M" else array


class ModuleSchema(NamedTuple):
    labels: list[str]
    fields: list[Field | Cross]
    columns: dict[str, ColumnType]
    """By field: its column's type in training, to which a request's values are converted."""
    csv: Csv
    inputs: dict[str, ModelInput]
    """By their names in the ONNX model."""

    def stored(self) -> dict[str, Any]:
        return {
            "labels": self.labels,
            "fields": [{k: _plain(v) for k, v in asdict(each).items()} for each in self.fields],
            "columns": {name: each._asdict() for name, each in self.columns.items()},
            "csv": asdict(self.csv),
            "inputs": {name: each._asdict() for name, each in self.inputs.items()},
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> ModuleSchema:
        return cls(
            stored["labels"],
            [
                (Cross if "columns" in each else Field)(**{k: _value(v) for k, v in each.items()})
                for each in stored["fields"]
            ],
            {name: ColumnType(**each) for name, each in stored["columns"].items()},
            Csv(**stored["csv"]),
            {name: ModelInput(**each) for name, each in stored["inputs"].items()},
        )


def pinned_fields(
    dataset: Dataset, names: Iterable[str]
) -> tuple[list[Field | Cross], dict[str, ColumnType]]:
    """The fields behind these columns of a batch, with the types that this dataset gave them."""
    given = dataset._settings["fields"] or dataset.schema
    listed = [Field(each) if isinstance(each, str) else each for each in given]
    declared = {each.name: each for each in listed}
    fields: dict[str, Field | Cross] = {}
    types = {}

    def add(name: str) -> None:
        field = declared.get(name, Field(name))
        if isinstance(field, Cross):
            for column in field.columns:
                add(column)
        elif name not in fields:
            types[name] = _type_as_read(dataset, field)
            is_text = field.hash or field.split is not None
            field = replace(field, dtype=field._dtype_name if is_text else types[name].dtype)
        fields.setdefault(name, field)

    for name in names:
        add(name)
    return list(fields.values()), types


def _type_as_read(dataset: Dataset, field: Field) -> ColumnType:
    """Before the field's steps."""
    if field.split is not None:
        return ColumnType("str", 0, None)
    plain = Field(
        field.name, field.dtype, column=field.column, default=field.default, hash=field.hash
    )
    found = dataset._variant(fields=[plain], bucket_by=None, shuffle=False).schema[field.name]
    depth = max(found.depth, field.length is not None or field.max_length is not None)
    return ColumnType("bytes" if field.hash else found.dtype, int(depth), None)


def _plain(value: Any) -> Any:
    """JSON has neither bytes nor floats that are not finite."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    return {"float": str(value)} if isinstance(value, float) and not np.isfinite(value) else value


def _value(plain: Any) -> Any:
    if isinstance(plain, list):
        return list(map(_value, plain))
    if not isinstance(plain, dict):
        return plain
    return bytes.fromhex(plain["bytes"]) if "bytes" in plain else float(plain["float"])
