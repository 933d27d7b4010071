"""Writes the Parquet files of the parts and of the items."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from headrace._prepare.database import Database
from headrace._prepare.joins import add_side_columns
from headrace._prepare.layout import HISTORY, Column, Layout
from headrace._prepare.staging import plain_type, restored
from headrace._recipe.prepared import FILE_NAME

# A batch becomes a row group.
_MAX_BATCH_ROWS = 1 << 15
_MAX_BATCH_ENTRIES = 1 << 21


class Writer:
    """Histories are cut from ``sequence`` as rows leave the database, which sorts none of them."""

    def __init__(
        self,
        database: Database,
        layout: Layout,
        item_type: pa.DataType,
        sequence: NDArray[np.int32],
        max_history: int,
    ) -> None:
        self._database, self._layout, self._item_type = database, layout, item_type
        self._sequence, self._max_history = sequence, max_history
        names = database.batches("SELECT name FROM items ORDER BY item", _MAX_BATCH_ROWS)
        self._names = pa.concat_arrays([restored(batch[0], item_type) for batch in names])
        [longest] = database.row("SELECT max(stop - start) FROM events")
        entries = max(min(longest, max_history), 1)
        self._batch_rows = max(min(_MAX_BATCH_ROWS, _MAX_BATCH_ENTRIES // entries), 1)

    def write_items(self, folder: Path) -> None:
        layout = self._layout
        columns = [column for column in layout.columns if column.owner == "item"]
        self._database.run(
            f"CREATE TABLE listed AS SELECT item, id AS {layout.item.key} FROM items"
        )
        joins = [join for join in layout.joins if join.on.owner == "item"]
        add_side_columns(self._database, "listed", joins)
        query = f"SELECT {self._selected(columns)} FROM listed ORDER BY item"
        batches = self._database.batches(query, _MAX_BATCH_ROWS)
        arrays = (self._restored(batch, columns) for batch in batches)
        self._write(folder, self._fields(columns), arrays)

    def write_part(self, folder: Path, part: int, seed: int, report: Callable[[int], None]) -> None:
        """``report`` gets the number of rows in each batch."""
        fields = [*self._fields(self._layout.columns), (HISTORY, pa.list_(self._item_type))]
        if self._layout.label:
            fields.append((self._layout.label, pa.int64()))
        self._write(folder, fields, self._rows(part, seed, report))

    def _rows(
        self, part: int, seed: int, report: Callable[[int], None]
    ) -> Iterator[list[pa.Array]]:
        layout = self._layout
        self._gather(part)
        query = f"""SELECT {self._selected(layout.columns)},
                start, stop, (draw = 0)::BIGINT AS label
            FROM part_rows ORDER BY hash(hash(position, draw, {seed})), position, draw"""
        for batch in self._database.batches(query, self._batch_rows):
            arrays = self._restored(batch, layout.columns)
            arrays.append(self._histories(batch["start"].to_numpy(), batch["stop"].to_numpy()))
            yield [*arrays, batch["label"]] if layout.label else arrays
            report(len(batch))

    def _gather(self, part: int) -> None:
        """Creates ``part_rows``: the events and their negatives, with all of their columns."""
        run, item = self._database.run, self._layout.item
        run(
            f"""CREATE OR REPLACE TABLE part_rows AS
            SELECT *, 0::BIGINT AS draw FROM events WHERE part = {part}"""
        )
        if self._layout.label:
            run(
                f"""INSERT INTO part_rows
                SELECT events.* REPLACE (negatives.item AS item, negatives.id AS {item.key}), draw
                FROM events JOIN negatives USING (position) WHERE part = {part}"""
            )
        add_side_columns(self._database, "part_rows", self._layout.joins)

    def _histories(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> pa.Array:
        lengths = np.minimum(stops - starts, self._max_history)
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        positions = np.repeat(stops - offsets[1:], lengths) + np.arange(offsets[-1])
        names = self._names.take(pa.array(self._sequence[positions]))
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), names)

    def _selected(self, columns: Sequence[Column]) -> str:
        return ", ".join(
            f"{'item' if column == self._layout.item else column.value} AS output{index}"
            for index, column in enumerate(columns)
        )

    def _type_of(self, column: Column) -> pa.DataType:
        return self._item_type if column == self._layout.item else plain_type(column.type)

    def _fields(self, columns: Sequence[Column]) -> list[tuple[str, pa.DataType]]:
        return [(column.name, self._type_of(column)) for column in columns]

    def _restored(self, batch: pa.RecordBatch, columns: Sequence[Column]) -> list[pa.Array]:
        return [
            self._names.take(array) if column == self._layout.item else restored(array, column.type)
            for column, array in zip(columns, batch.columns, strict=False)
        ]

    def _write(
        self,
        folder: Path,
        fields: Sequence[tuple[str, pa.DataType]],
        batches: Iterable[Sequence[pa.Array]],
    ) -> None:
        schema = pa.schema(fields, self._layout.describe().metadata())
        folder.mkdir()
        with (
            pa.OSFile(bytes(folder / FILE_NAME), "wb") as file,
            pq.ParquetWriter(file, schema, write_page_checksum=True) as writer,
        ):
            for arrays in batches:
                writer.write_batch(pa.record_batch(list(arrays), schema=schema))
