"""Opens the events and the side tables of ``headrace prepare`` through the loader."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from headrace._cli.column_copy import ColumnCopy, _Column
from headrace._data.csv import Csv
from headrace._data.dataset import Dataset
from headrace._data.field import Field
from headrace._data.survey import Summary, Survey, survey
from headrace._data.to_arrow import arrow_type, to_arrow
from headrace._errors import DataError
from headrace._prepare.request import Source
from headrace._recipe.fields import loose_name
from headrace._storage.stores import without_secrets

_BATCH_ROWS = 8192


class _CopyOrText(ColumnCopy):
    """A column whose files share no type, such as 12 in one and "12" in another, becomes text."""

    def _type_of(self, column: _Column) -> pa.DataType:
        try:
            return super()._type_of(column)
        except DataError:
            return pa.string()


class SourceFiles:
    def __init__(self, addresses: Sequence[str], csv: Csv) -> None:
        self._addresses, self._csv = addresses, csv
        self._name = " ".join(map(without_secrets, addresses))
        self._found: Survey = survey(addresses, csv, rows=0)
        if not self._found.columns:
            raise DataError(f"{self._name} has no columns.")

    @property
    def column_names(self) -> list[str]:
        """With the structs that hold the loader's columns."""
        names = [column.name for column in self._found.columns]
        return list(dict.fromkeys([*names, *(name.split(".")[0] for name in names)]))

    def open(
        self, *, keys: Collection[str], named: Collection[str], ignored: Collection[str]
    ) -> Source:
        """All three hold loose names. ``named`` has every column that an option names."""
        rows = sum(file.rows for file in self._found.files)
        if all(file.format == "text" for file in self._found.files if file.bytes):
            columns = [each for each in self._found.columns if loose_name(each.name) not in ignored]
            if not columns:
                raise DataError(f"--ignore leaves no column of {self._name}.")
            dataset = self._load([self._text_field(each, keys) for each in columns])
            schema = pa.schema([(name, arrow_type(each)) for name, each in dataset.schema.items()])

            def tables() -> Iterator[pa.Table]:
                for batch in dataset:
                    yield pa.table([to_arrow(batch, name) for name in batch], schema=schema)

            return Source(self._name, schema, rows, tables, self._check)
        copy = _CopyOrText(self._addresses, self._csv, self._found)
        kept = [
            name
            for column in copy.schema.names
            if loose_name(column) not in ignored
            for name in self._flattened(column, named)
            if loose_name(name) not in ignored
        ]
        if kept != copy.schema.names:
            copy = _CopyOrText(self._addresses, self._csv, self._found, kept)
        return Source(self._name, copy.schema, rows, copy.tables, self._check)

    def _flattened(self, column: str, named: Collection[str]) -> list[str]:
        """A struct is taken apart if an option names one of its members, such as ``user.id``."""
        members = [each.name for each in self._found.columns if each.name.startswith(f"{column}.")]
        return members if any(loose_name(name) in named for name in members) else [column]

    def _text_field(self, column: Summary, keys: Collection[str]) -> Field:
        # With a default, a column that some files lack becomes null there.
        typed, text = Field(column.name, default=0), Field(column.name, "str", default="")
        if loose_name(column.name) in keys and (column.problem or self._has_fractions(column)):
            return text
        return text if column.type == "str" and not column.problem else typed

    def _has_fractions(self, column: Summary) -> bool:
        """As numbers, the ids 1.1 and 1.10 would be one."""
        if column.type != "float64":
            return False
        batches = self._load([Field(column.name, default=0)])
        arrays = (to_arrow(batch, column.name) for batch in batches)
        return any(pc.any(pc.less(pc.floor(array), array)).as_py() for array in arrays)

    def _check(self, field: Field) -> None:
        for _ in self._load([field]):
            pass

    def _load(self, fields: Sequence[Field]) -> Dataset:
        return Dataset(
            self._addresses,
            _BATCH_ROWS,
            fields=fields,
            csv=self._csv,
            memory_limit="256MiB",
            world_size=1,
        )
