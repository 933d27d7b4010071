"""``headrace tables``."""

from __future__ import annotations

import contextlib
import json
from argparse import Namespace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace import _core
from headrace._cli.erase_items import erase_items
from headrace._cli.parquet_output import parquet_output
from headrace._cli.saved_tables import SavedTables
from headrace._cli.table_ids import (
    ROWS_AT_A_TIME,
    Ids,
    IdSpace,
    holds_text,
    ids_to_erase,
    plain_field,
    read_ids,
    require_integers,
)
from headrace._data.dataset import Dataset
from headrace._data.field import Field
from headrace._embedding.config import Table
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.manifest import read_manifest
from headrace._errors import ConfigError, DataError
from headrace._recipe.tables import table_of
from headrace._storage.storage import LocalStorage
from headrace._storage.stores import without_secrets


def list_tables(arguments: Namespace) -> None:
    saved = SavedTables(arguments.folder)
    manifest = saved.manifest(saved.require_current()[0])
    tables = {
        name: {
            "dim": table["settings"]["dim"],
            "dtype": table["settings"]["dtype"],
            "optimizer": table["settings"]["optimizer"]["kind"] if table["has_state"] else None,
            **{
                key: sum(part[key] for part in table["parts"])
                for key in ("rows", "removed", "candidates", "bytes")
            },
        }
        for name, table in manifest.tables.items()
    }
    parent = manifest.parent and manifest.parent["path"]
    if arguments.json:
        print(json.dumps({"steps": manifest.steps, "parent": parent, "tables": tables}))
        return
    print(
        f"Saved after {manifest.steps:,} steps"
        + (f", as the changes since {parent}" if parent else "")
    )
    lines = [["table", "dim", "dtype", "optimizer", "rows", "removed", "candidates", "bytes"]]
    for name, table in tables.items():
        lines.append(
            [name, *(f"{v:,}" if isinstance(v, int) else v or "none" for v in table.values())]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def dump(arguments: Namespace) -> None:
    saved = SavedTables(arguments.folder)
    table = IdSpace(arguments.table, _declared(saved), saved.config()).table
    embeddings = _open(saved, table)
    ids, dim = embeddings.ids(table), embeddings.tables[table].dim
    schema = pa.schema([("id", pa.int64()), ("row", pa.list_(pa.float32(), dim))])
    with parquet_output(
        arguments.output, schema, inputs=[arguments.folder], overwrite=arguments.overwrite
    ) as write:
        for start in range(0, len(ids), ROWS_AT_A_TIME):
            piece = ids[start : start + ROWS_AT_A_TIME]
            rows = embeddings.read(table, piece)
            write([pa.array(piece), pa.FixedSizeListArray.from_arrays(rows.reshape(-1), dim)])
    print(f"Wrote {len(ids):,} rows to {without_secrets(arguments.output)}")


def import_rows(arguments: Namespace) -> None:
    saved = SavedTables.around(arguments.folder)
    if not saved.is_model and not (saved.current() and arguments.table in _declared(saved)):
        _import_new_table(saved, arguments)
        return
    with saved.claim():
        declared = _declared(saved)
        space = IdSpace(arguments.table, declared, saved.config())
        field = _import_field(saved, space, arguments)
        ids, rows = _read_rows(arguments, field, declared[space.table].dim)
        for save in saved.all_versions():
            saved.edit(
                save,
                [space.table],
                lambda manifest, table: _core.write_saved_rows(manifest, table, ids, rows),
            )
    print(f'Imported {len(ids):,} rows into table "{space.table}"')


def erase(arguments: Namespace) -> None:
    saved = SavedTables.around(arguments.folder)
    saved.require_current()
    with contextlib.ExitStack() as stack:
        stack.enter_context(saved.claim())
        declared, config = _declared(saved), saved.config()
        # An export has its items even if it has left out their table.
        item_tables = [table_of(config.target, config)] if config and config.target else []
        space = IdSpace(arguments.table, dict.fromkeys([*declared, *item_tables]), config)
        tables = [table for table in space.tables if table in declared]
        shares_rows = any(declared[table].fixed_rows for table in tables)
        ids = np.concatenate([np.empty(0, np.int64), *ids_to_erase(arguments, space, shares_rows)])
        parents, deltas = ([SavedTables(x) for x in each] for each in saved.relatives())
        for other in (*parents, *deltas):
            stack.enter_context(other.claim())
        erased: dict[str, set[int]] = {table: set() for table in tables}
        items: set[int] = set()

        def change(manifest: _core.TableManifest, table: str) -> None:
            erased.setdefault(table, set()).update(_core.erase_saved_rows(manifest, table, ids))

        for place in (*parents, saved, *deltas):
            if space.table in item_tables:
                items.update(erase_items(place, ids).tolist())
            for save in place.all_versions():
                place.edit(save, space.tables, change)
    for table, found in erased.items():
        print(f'Erased {len(found):,} rows from table "{table}"')
    if space.table in item_tables:
        print(f"Removed {len(items):,} items from those that are recommended")
    for other in (*parents, *deltas):
        print(f"That includes {other.name}, a save of the same chain")
    for cross in space.crosses:
        print(f'The cross "{cross}" keeps its rows: they belong to hashes of several values')


def _declared(saved: SavedTables) -> dict[str, Table]:
    return {
        name: table
        for save in saved.require_current()
        for name, table in saved.manifest(save).declared_tables().items()
    }


def _open(saved: SavedTables, table: str) -> Embeddings:
    return saved.open(next(x for x in saved.current() if table in saved.manifest(x).tables))


def _import_field(saved: SavedTables, space: IdSpace, arguments: Namespace) -> Field:
    column, fields = arguments.id_column, space.fields(arguments.id_column)
    is_text = holds_text(arguments.data, column)
    if arguments.stored:
        require_integers(is_text)
    plain = plain_field(column, hashed=is_text)
    if arguments.stored or not fields:
        return plain
    if is_text or not fields[0].hash:
        return fields[0]
    # Integers for a feature that hashes are its values, unless they come from a dump.
    ids = np.concatenate([np.empty(0, np.int64), *read_ids(arguments.data, plain)])
    if fixed_rows := _declared(saved)[space.table].fixed_rows:
        if ((ids >= 0) & (ids < fixed_rows)).all():
            raise DataError(
                f'the integers in column "{column}" may be values of the data, or numbers of the '
                "table's rows. Save values as text in Parquet, or give --stored."
            )
        return fields[0]
    # No value equals a hash by chance. A model of version 1 keeps its nulls under id 0.
    is_dump = np.isin(ids[ids != 0], _open(saved, space.table).ids(space.table)).any()
    return plain if is_dump else fields[0]


def _read_rows(arguments: Namespace, field: Field, dim: int) -> tuple[Ids, NDArray[np.float32]]:
    """All of them, so that a bad one is found before anything changes."""
    vectors = Field("row", "float32", column=arguments.row_column, length=dim, default=np.nan)
    dataset = Dataset(arguments.data, ROWS_AT_A_TIME, fields=[field, vectors], world_size=1)
    ids, rows = np.empty(dataset.num_rows, np.int64), np.empty((dataset.num_rows, dim), np.float32)
    for step, batch in enumerate(dataset):
        place = slice(step * ROWS_AT_A_TIME, (step + 1) * ROWS_AT_A_TIME)
        usable = batch.valid("id") & np.isfinite(batch["row"]).all(axis=1)
        if not usable.all():
            row = place.start + int(np.argmin(usable))
            raise DataError(f"{_shown(arguments.data)}, row {row}: a value is null or not finite.")
        ids[place], rows[place] = batch["id"], batch["row"]
    return ids, rows


def _import_new_table(saved: SavedTables, arguments: Namespace) -> None:
    name, column = arguments.table, arguments.id_column
    if not isinstance(saved.storage, LocalStorage):
        raise ConfigError(f'{saved.name} has no table "{name}", and only a local folder takes one.')
    if deltas := saved.relatives()[1]:
        raise ConfigError(
            f'{saved.name} has no table "{name}", and adding one would break the delta in '
            f"{deltas[0]}. Import into a copy."
        )
    dim = _length_of_first(arguments.data, arguments.row_column)
    field = plain_field(column, hashed=holds_text(arguments.data, column))
    ids, rows = _read_rows(arguments, field, dim)
    saves = saved.current()
    folder = saved.storage.local / (saves[0] if saves else "")
    if saves:
        manifest = read_manifest(folder)
        tables = manifest.declared_tables() | {name: Table(dim)}
        embeddings = Embeddings(tables, manifest.declared_features(), manifest.seed)
        embeddings.load(folder, partial=True)
    else:
        embeddings = Embeddings({name: Table(dim)}, {})
    embeddings.write(name, ids, rows)
    embeddings.save(folder)
    print(f'Imported {len(ids):,} rows into table "{name}"')


def _length_of_first(source: list[str], column: str) -> int:
    for batch in Dataset(source, 1, fields=[Field(column, max_length=65537)], world_size=1):
        return len(batch[column].values)
    raise DataError(f"{_shown(source)} has no rows to take the table's dimension from.")


def _shown(source: list[str]) -> str:
    return " ".join(map(without_secrets, source))
