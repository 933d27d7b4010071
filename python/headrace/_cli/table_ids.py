"""Which tables hold a feature's ids, and how the values of the data become those ids."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace import _arguments
from headrace._data.dataset import Dataset
from headrace._data.field import Field
from headrace._data.source import Source
from headrace._errors import DataError
from headrace._recipe.config import Config
from headrace._recipe.fields import ModelField, feature_field
from headrace._recipe.sides import both_sides
from headrace._recipe.tables import Lookups, Wants, table_of

Ids = NDArray[np.int64]

ROWS_AT_A_TIME = 8192


class IdSpace:
    """The ids of the table or the feature that is called ``name``.

    Attributes:
        table: The table of that name, or else the feature's table of vectors.
        tables: All that are keyed by these ids: the vectors, and each feature's wide weights.
        crosses: The crosses that such ids take part in.
    """

    def __init__(self, name: str, saved: Collection[str], config: Config | None) -> None:
        config = config and both_sides(config)
        features = config.features if config else {}
        owners = {table: table for table in saved}
        by_feature: dict[str, str] = {}
        if config:
            lookups = Lookups(config, Wants(wide=True, sequences=False))
            for wide in lookups.wide.keys() & owners.keys():
                owners[wide] = lookups.vectors[wide.removesuffix(":wide")].table
            by_feature = {key: table_of(key, config) for key in features if key in lookups.vectors}
        self.table = name if name in saved else by_feature.get(name, name)
        _arguments.choice("table", self.table, saved)
        owner = owners[self.table]
        self.tables = [table for table in saved if owners[table] == owner]
        readers = [
            key
            for key, table in by_feature.items()
            if table == owner and not features[key].is_cross
        ]
        readers.sort(key=lambda key: (key != name, features[key].type != "id"))
        self._readers = [feature_field(key, features[key]) for key in readers]
        columns = {*readers, *(field.source_column for field in self._readers)}
        self.crosses = [key for key, each in features.items() if columns & {*each.columns}]

    def fields(self, column: str) -> list[ModelField]:
        """Each way in which the model converts one value. None, if no schema says."""
        single = (
            replace(
                field,
                name="id",
                column=column,
                default=None,
                split=None,
                max_length=None,
                lists=False,
                required=True,
            )
            for field in self._readers
        )
        return list(dict.fromkeys(single))


def plain_field(column: str, *, hashed: bool) -> Field:
    """Integers as they are, or text as ``hr.Field(hash=True)`` hashes it."""
    return Field("id", column=column, hash=hashed)


def ids_to_erase(arguments: Namespace, space: IdSpace, shares_rows: bool) -> Iterator[Ids]:
    """The ids that the values stand for.

    An integer may be a value that was hashed, or an id as it is stored. Both are erased, since
    the wrong one matches no row; but not where ids share rows, and so every id matches one.
    """
    column, fields = arguments.id_column, space.fields(arguments.id_column)
    if arguments.data:
        source: Source = arguments.data
        is_text = holds_text(source, column)
        integers = [] if is_text else list(read_ids(source, plain_field(column, hashed=False)))
    else:
        numbers = [int(word) % 2**64 for word in arguments.ids if _is_id(word)]
        integers = [np.array(numbers, np.uint64).view(np.int64)]
        words = [*arguments.text, *(word for word in arguments.ids if not _is_id(word))]
        is_text = bool(words)
        if fields or not shares_rows:
            words = [*arguments.text, *arguments.ids]
        source = pa.table({column: pa.array(map(os.fsencode, words), pa.binary())})
    if arguments.stored:
        require_integers(is_text)
        yield from integers
    elif fields:
        for field in fields:
            yield from read_ids(source, field)
        if not shares_rows and any(field.hash for field in fields):
            # A model of version 1 keeps its nulls under id 0.
            yield from (each[each != 0] for each in integers)
    else:
        yield from integers
        if is_text or not shares_rows:
            yield from read_ids(source, _text_field(column))


def _is_id(word: str) -> bool:
    return bool(re.fullmatch("-?[0-9]{1,20}", word)) and -(2**63) <= int(word) < 2**64


def _text_field(column: str) -> Field:
    """Hashes text as it is written, and an integer by its digits."""
    return ModelField("id", column=column, kind="id", lists=False, hash=True, verbatim=True)


def read_ids(source: Source, field: Field) -> Iterator[Ids]:
    for batch in Dataset(source, ROWS_AT_A_TIME, fields=[field], world_size=1):
        yield batch["id"][batch.valid("id")].astype(np.int64)


def holds_text(source: Source, name: str) -> bool:
    column = Dataset(source, 1, fields=[name], world_size=1).schema[name]
    if column.depth > 0:
        raise DataError(f'column "{name}" must hold one id per row, not a list.')
    return column.dtype in ("str", "bytes") or column.dtype.startswith("float")


def require_integers(is_text: bool) -> None:
    if is_text:
        raise DataError("stored ids are integers. Leave out --stored for the data's own values.")
