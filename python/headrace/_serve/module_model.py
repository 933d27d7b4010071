"""An export of ``Trainer.export``, whose rows are read through the training dataset's fields."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa

from headrace._data.batch import Batch, ColumnType
from headrace._data.dataset import Dataset
from headrace._data.field import Field
from headrace._data.ragged import Ragged
from headrace._data.to_arrow import arrow_type
from headrace._errors import DataError
from headrace._recipe import requests
from headrace._recipe.export_folder import OpenExport
from headrace._recipe.fields import ModelField
from headrace._recipe.module_schema import ModuleSchema
from headrace._serve.loaded_model import Column, IdCounts, Scores, open_session

_BATCH_ROWS = 2048
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


class ModuleModel:
    """A ``LoadedModel``."""

    def __init__(self, opened: OpenExport, schema: ModuleSchema, threads: int | None) -> None:
        self.opened, self.labels = opened, tuple(schema.labels)
        self._schema, self._threads = schema, threads
        stored = [field for field in schema.fields if isinstance(field, Field)]
        self._sources = [
            ModelField(x.name, column=x.column, required=x.default is None, matches_loosely=False)
            for x in stored
        ]
        # A request becomes a table with a column for each field.
        self._request_fields = [
            replace(each, column=None) if isinstance(each, Field) else each
            for each in schema.fields
        ]
        self.columns = MappingProxyType(
            {each.source_column: _describe(schema.columns[each.name]) for each in self._sources}
        )
        self._session = open_session(opened.export.model, threads)
        self._inputs = {x.name: schema.inputs[x.name] for x in self._session.get_inputs()}

    def predict(
        self, rows: Any, context: Mapping[str, Any] | None, counts: dict[str, IdCounts] | None
    ) -> Scores:
        parts = [np.empty((0, len(self.labels)), np.float32)]
        for batch in self._dataset(rows, context):
            found = self.opened.embeddings.lookup(batch, training=False)
            feed = {name: each.array(batch, found) for name, each in self._inputs.items()}
            parts.append(self._session.run(None, feed)[0])
            if counts is not None:
                self._count(batch, counts)
        scores = np.concatenate(parts, dtype=np.float32)
        return {name: np.ascontiguousarray(scores[:, i]) for i, name in enumerate(self.labels)}

    def _dataset(self, rows: Any, context: Mapping[str, Any] | None) -> Dataset:
        options: dict[str, Any] = {"world_size": 1, "threads": self._threads}
        if requests.is_request(rows):
            table = self._table(rows, context)
            return Dataset(table, _BATCH_ROWS, fields=self._request_fields, **options)
        if context:
            raise DataError("with a context, give the rows as a mapping, a list or a pandas frame.")
        return Dataset(
            rows, _BATCH_ROWS, fields=self._schema.fields, csv=self._schema.csv, **options
        )

    def _table(self, rows: Any, context: Mapping[str, Any] | None) -> pa.Table:
        shared = requests.match_context(context, self._sources)
        own = requests.match_rows(rows, self._sources, shared)
        size = len(own if isinstance(own, list) else next(iter(own.values())))
        columns = {}
        for field in self._sources:
            name = field.source_column
            cells = (
                own[name] if isinstance(own, dict) and name in own else [shared.get(name)] * size
            )
            columns[field.name] = _to_array(name, cells, self._schema.columns[field.name])
        return pa.table(columns)

    def _count(self, batch: Batch, counts: dict[str, IdCounts]) -> None:
        embeddings = self.opened.embeddings
        tables = {x: embeddings.features[name].table for name, x, _ in embeddings._columns}
        for field in self._sources:
            if field.name in tables:
                column = batch.ids(field.name)
                ids = np.ravel(column.values if isinstance(column, Ragged) else column)
                unknown = int((~embeddings.read(tables[field.name], ids).any(axis=1)).sum())
                before = counts.get(field.source_column, IdCounts(0, 0))
                counts[field.source_column] = IdCounts(
                    before.ids + len(ids), before.unknown + unknown
                )


def _describe(column: ColumnType) -> Column:
    if column.dtype.startswith("float"):
        return Column("vector" if column.depth else "number", column.depth > 0)
    return Column("time" if column.dtype.startswith("datetime") else "id", column.depth > 0)


def _to_array(name: str, cells: list[Any], column: ColumnType) -> pa.Array:
    wanted = arrow_type(column)
    try:
        return pa.array([_convert(cell, column.dtype, column.depth) for cell in cells], wanted)
    except _CONVERSION_ERRORS as error:
        raise DataError(f'column "{name}" held {wanted} in training: {str(error)[:200]}') from None


def _convert(cell: Any, dtype: str, depth: int) -> Any:
    """One value at a time, so that a row's score cannot depend on the types of its neighbours."""
    value = cell if dtype.startswith("datetime") and not depth else requests.to_plain(cell)
    if requests.to_plain(value) is None or (isinstance(value, float) and np.isnan(value)):
        return None
    if isinstance(value, list | tuple) != (depth > 0):
        raise TypeError(f"found {value!r}.")
    if depth:
        return [_convert(each, dtype, depth - 1) for each in value]
    if isinstance(value, float) and value.is_integer() and not dtype.startswith("float"):
        value = int(value)
    if dtype in ("str", "bytes"):
        return str(value) if isinstance(value, int | float) else value
    if dtype.startswith("float"):
        return float(value)
    if isinstance(value, int) and dtype.startswith(("int", "uint")):
        return int(value)
    return pa.scalar(value).cast(arrow_type(ColumnType(dtype, 0, None)))
