"""Copies the sources into the database, with their keys as the ids that a model would see."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from headrace import _core
from headrace._data.dataset import Dataset
from headrace._errors import DataError
from headrace._prepare.database import Database
from headrace._prepare.layout import Column, Layout
from headrace._prepare.request import Source
from headrace._recipe.fields import ModelField

_CHUNK_BYTES = 16 << 20


def stage(database: Database, layout: Layout, report: Callable[[int], None]) -> None:
    """Creates the tables ``s{i}``. ``report`` gets the rows copied so far."""
    done = 0
    for index, source in enumerate(layout.sources):
        keys = layout.keys_of(index)
        for column in [*keys, layout.time]:
            if pa.types.is_nested(column.type):
                raise DataError(
                    f'{layout.sources[column.table].name}, column "{column.name}": a key or a time '
                    f"must be a single value, not {column.type}."
                )
        wanted = [column for column in layout.columns if column.table == index] + keys
        for chunk in _chunks(source):
            arrays = {each.value: _storable(chunk[each.position]) for each in wanted}
            for key in keys:
                ids = _converted(source, chunk, key, "id")
                arrays[key.key] = pc.if_else(pc.equal(ids, _core.MISSING_ID), None, ids)
            if index == 0 and not pa.types.is_temporal(plain_type(layout.time.type)):
                arrays["seconds"] = _converted(source, chunk, layout.time, "time")
            database.append(f"s{index}", pa.table(arrays))
            report(done := done + len(chunk))


def convert(values: pa.Array | pa.ChunkedArray, field: ModelField) -> pa.Array:
    """The values as the loader gives them for this field."""
    dataset = Dataset(pa.table({field.name: values}), len(values), fields=[field], world_size=1)
    return pa.array(next(iter(dataset))[field.name])


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type of a column in the output."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if pa.types.is_string_view(kind):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(kind) else kind


def restored(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """A column that has been through the database, in its ``plain_type`` again."""
    return pa.nulls(len(array)) if pa.types.is_null(kind) else array.cast(plain_type(kind))


def _storable(array: pa.ChunkedArray) -> pa.ChunkedArray:
    stored = _stored_type(array.type)
    return array if stored == array.type else array.cast(plain_type(array.type)).cast(stored)


def _stored_type(kind: pa.DataType) -> pa.DataType:
    """DuckDB would round some of Arrow's types, and lacks others."""
    kind = plain_type(kind)
    if isinstance(kind, pa.BaseExtensionType):
        return _stored_type(kind.storage_type)
    if pa.types.is_temporal(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    if pa.types.is_float16(kind):
        return pa.float32()
    if pa.types.is_null(kind) or pa.types.is_decimal256(kind):
        return pa.string()
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return pa.list_(_stored_type(kind.value_type))
    if pa.types.is_map(kind):
        return pa.map_(_stored_type(kind.key_type), _stored_type(kind.item_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_stored_type(field.type)) for field in kind])
    return kind


def _converted(source: Source, chunk: pa.Table, column: Column, kind: str) -> pa.Array:
    if len(chunk) == 0:
        return pa.array([], pa.int64() if kind == "id" else pa.float64())
    name = source.schema.names[column.position]
    field = ModelField(name, kind=kind, hash=kind == "id", lists=False if kind == "id" else None)
    try:
        return convert(chunk[column.position], field)
    except DataError as error:
        source.check(field)
        raise DataError(f"{source.name}: {error}") from None


def _chunks(source: Source) -> Iterator[pa.Table]:
    """At least one, which may be empty."""
    held, size = [source.schema.empty_table()], 0
    for table in source.tables():
        if size >= _CHUNK_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
        held.append(table)
        size += table.get_total_buffer_size()
    yield pa.concat_tables(held)
