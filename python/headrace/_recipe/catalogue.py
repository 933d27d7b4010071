"""The items that a retrieval model chooses among, with their columns, as a run stores them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from headrace import _core
from headrace._data.batch import Batch
from headrace._data.dataset import Dataset
from headrace._data.ragged import Ragged
from headrace._data.to_arrow import to_arrow
from headrace._errors import CheckpointError, DataError
from headrace._recipe.config import Config
from headrace._recipe.encoder import NUMBERS, Encoder, Wants
from headrace._recipe.fields import ModelField, is_event_field
from headrace._recipe.prepared import read_prepared
from headrace._recipe.sides import item_side
from headrace._train.run_folder import CATALOGUE_FILE, RunFolder

_VERSION = {b"headrace.catalogue": b"1"}
# The rows that had the item as their target, and a number above 0 if any row held it at all.
_COUNT, _USES = ":count", ":uses"
_BATCH_ROWS = 65536
_NO_LIMIT = 1 << 50


class Catalogue:
    """By ascending id.

    Attributes:
        shares: Of the training rows, those that have each item as their target.
        trained: The indices of the items that training data has held. Only these are negatives.
    """

    def __init__(self, config: Config, rows: pa.Table) -> None:
        """``rows`` has one for each item, in the order of their ids."""
        self.rows, self.names = rows, rows[config.target].combine_chunks()
        self.counts: NDArray[np.int64] = rows[_COUNT].to_numpy()
        # None is 0, because a correction for sampling divides by them.
        self.shares: NDArray[np.float64] = self.counts.clip(min=0.5) / self.counts.sum()
        self.trained: NDArray[np.int64] = np.flatnonzero(rows[_USES].to_numpy())
        encoder, batch = _encoded(config, rows)
        self.ids: NDArray[np.int64] = batch[config.target or ""]
        names = {each.column or name for name, each in encoder.vectors.items()}
        self._columns = {name: batch[name] for name in (*names, NUMBERS)}

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, indices: NDArray[np.int64]) -> dict[str, Any]:
        """Those items, as the encoder would give them."""
        return {name: take_rows(column, indices) for name, column in self._columns.items()}

    def save(self, run: RunFolder) -> None:
        stream = pa.BufferOutputStream()
        pq.write_table(
            self.rows.replace_schema_metadata(_VERSION), stream, write_page_checksum=True
        )
        run.storage.write(CATALOGUE_FILE, stream.getvalue().to_pybytes())

    @classmethod
    def open(cls, config: Config, run: RunFolder) -> Catalogue:
        return cls(config, _stored_rows(run))

    @classmethod
    def gather(cls, config: Config, parent: RunFolder | None) -> Catalogue:
        """From a warm start's parent, the training rows and the items that ``prepare`` listed.

        For each of an item's columns, the last value that is not null counts.
        """
        target, prepared = config.target or "", read_prepared(config.data)
        parts: list[pa.Table] = []
        for part in _items_in_rows(config):
            parts.append(_merged(part, _codes(part[target])))
            # Merging whenever the parts have doubled keeps the memory linear in the items.
            if sum(map(len, parts[1:])) > len(parts[0]):
                joined = _joined(parts)
                parts = [_merged(joined, _codes(joined[target]))]
        if parent is not None:
            old = _stored_rows(parent)
            parts.insert(0, _counted(old.drop_columns([_COUNT, _USES]), 0, old[_USES].to_numpy()))
        if prepared and prepared.items and prepared.item == target:
            names = [x for x in _source_columns(config) if x in (target, *prepared.item_columns)]
            listed = Dataset(prepared.items, _BATCH_ROWS, fields=names, world_size=1)
            parts += [_counted(_table_of(batch, names), 0, 0) for batch in listed]
        rows = _joined(parts).select([*_source_columns(config), _COUNT, _USES])
        # Two spellings may be one id.
        ids = _encoded(config, rows)[1][target] if len(rows) else np.empty(0, np.int64)
        known = ids != _core.MISSING_ID
        if not rows[_COUNT].to_numpy()[known].any():
            raise DataError(f'no training row has a value in the target column "{target}".')
        return cls(config, _merged(rows.filter(known), ids[known]))


def take_rows(column: Any, indices: NDArray[np.int64]) -> Any:
    """Of an array, or of a ``Ragged`` of one level."""
    if not isinstance(column, Ragged):
        return column[indices]
    starts = column.offsets[0][indices]
    lengths = column.offsets[0][indices + 1] - starts
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    values = column.values[np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])]
    return Ragged._unchecked(values, (offsets,))


def _encoded(config: Config, rows: pa.Table) -> tuple[Encoder, Batch]:
    encoder = Encoder(item_side(config), Wants(wide=False, sequences=False))
    [batch] = encoder.open(rows, len(rows), labelled=False, world_size=1, memory_limit=_NO_LIMIT)
    return encoder, batch


def _stored_rows(run: RunFolder) -> pa.Table:
    where, content = f"{run.name}/{CATALOGUE_FILE}", run.storage.read(CATALOGUE_FILE)
    if content is None:
        raise CheckpointError(f"{where} is missing. Restore it from a copy.")
    try:
        rows = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read()
    except (pa.ArrowException, OSError) as error:
        raise CheckpointError(f"{where} is damaged: {error}") from None
    if rows.schema.metadata != _VERSION:
        raise CheckpointError(f"{where} is of a version that this release cannot read.")
    return rows


def _source_columns(config: Config) -> list[str]:
    fields = Encoder(item_side(config), Wants(wide=False, sequences=False)).fields
    return list(dict.fromkeys(field.source_column for field in fields))


def _items_in_rows(config: Config) -> Iterator[pa.Table]:
    """The targets of the training rows with their columns, and the items of their histories."""
    names, is_event = _source_columns(config), is_event_field(config)
    history = config.history and (config.features[config.history].column or config.history)
    fields = [
        ModelField(name, required=name == config.target) for name in (*names, history) if name
    ]
    fields += [is_event] if is_event else []
    options: dict[str, Any] = {"csv": config.text_options(), "world_size": 1}
    for batch in Dataset(config.data, _BATCH_ROWS, fields=fields, **options):
        counts = batch[is_event.name] != 0 if is_event else 1
        yield _counted(_table_of(batch, names), counts, 1)
        if history and isinstance(batch[history], Ragged):
            items = to_arrow(batch, history).flatten(recursive=True)
            yield _counted(pa.table({config.target: items}), 0, 1)


def _table_of(batch: Batch, names: Sequence[str]) -> pa.Table:
    return pa.table({name: to_arrow(batch, name) for name in names})


def _counted(rows: pa.Table, counts: Any, uses: Any) -> pa.Table:
    for name, values in ((_COUNT, counts), (_USES, uses)):
        rows = rows.append_column(name, [np.zeros(len(rows), np.int64) + values])
    return rows


def _codes(column: pa.ChunkedArray) -> NDArray[np.int64]:
    codes = column.combine_chunks().dictionary_encode(null_encoding="encode").indices
    return np.asarray(codes.to_numpy(), np.int64)


def _joined(parts: Sequence[pa.Table]) -> pa.Table:
    """A column that holds text in one part and numbers in another becomes text."""
    fields = [field for part in parts for field in part.schema]
    texts = {field.name for field in fields if pa.types.is_string(field.type)}
    try:
        parts = [
            part.cast(
                pa.schema((x.name, pa.string() if x.name in texts else x.type) for x in part.schema)
            )
            for part in parts
        ]
        return pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"the items' columns differ in type between sources: {error}") from None


def _merged(rows: pa.Table, keys: NDArray[np.int64]) -> pa.Table:
    """One row for each key, in ascending order."""
    distinct, groups = np.unique(keys, return_inverse=True)
    columns = {}
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if name in (_COUNT, _USES):
            sums = np.bincount(groups, column.to_numpy(), len(distinct))
            columns[name] = pa.array(sums.astype(np.int64))
            continue
        filled, last = np.flatnonzero(column.is_valid().to_numpy()), np.full(len(distinct), -1)
        np.maximum.at(last, groups[filled], filled)
        columns[name] = column.take(pa.array(last, mask=last < 0))
    return pa.table(columns)
