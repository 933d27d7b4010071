"""Checks the side tables, and lists the items."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa

from headrace._errors import DataError
from headrace._prepare.database import Database
from headrace._prepare.layout import Join, Layout
from headrace._prepare.staging import plain_type

# The spellings that the loader takes for one integer. 007 is not among them.
_WHOLE_NUMBER = r"^\s*(0|-?[1-9]\d*)(\.0*)?\s*$"


def require_unique_keys(database: Database, layout: Layout) -> None:
    for key, _ in layout.joins:
        repeated = database.row(
            f"""SELECT min({key.value})::VARCHAR AS spelling, count(*) FROM s{key.table}
            WHERE {key.key} IS NOT NULL GROUP BY {key.key} HAVING count(*) > 1
            ORDER BY spelling LIMIT 1"""
        )
        if repeated:
            raise DataError(
                f"{layout.sources[key.table].name} has {repeated[1]:,} rows whose "
                f'"{key.name}" is {repeated[0]}. A side table needs one row for each key: remove '
                "the duplicates."
            )


def count_unmatched(database: Database, layout: Layout, join: Join) -> int:
    """The values of ``join.on`` that the side table lacks. It is an error if it has none."""
    key, on = join
    values, matched = database.row(
        f"""SELECT count(*), count({key.key})
        FROM (SELECT DISTINCT {on.key} AS id FROM s{on.table} WHERE {on.key} IS NOT NULL)
        LEFT JOIN s{key.table} ON {key.key} = id"""
    )
    if values and not matched:
        ours, theirs = (
            database.row(f"SELECT min({each.value})::VARCHAR FROM s{each.table}")[0]
            for each in (on, key)
        )
        found = "has no values" if theirs is None else f"has values such as {theirs}"
        raise DataError(
            f'no row of {layout.sources[key.table].name} matches: its "{key.name}" {found}, and '
            f"that of {layout.sources[on.table].name} such as {ours}. Check the key of --join."
        )
    return int(values - matched)


def add_side_columns(database: Database, table: str, joins: Iterable[Join]) -> None:
    """Gives ``table`` the side tables' columns, one join at a time to keep memory low."""
    for key, on in joins:
        database.run(
            f"""CREATE OR REPLACE TABLE {table} AS SELECT {table}.*, s{key.table}.*
            FROM {table} LEFT JOIN s{key.table} ON {key.key} = {on.key}"""
        )


def list_items(database: Database, layout: Layout) -> pa.DataType:
    """Creates ``items(item, id, name)``, with ``item`` counting from 0 in the order of the names.

    Returns the type of the names. Of several spellings of an id, the events' shortest is taken.
    """
    columns = [layout.item, *(key for key, on in layout.joins if on == layout.item)]
    kind = plain_type(layout.item.type)
    keeps_type = not pa.types.is_floating(kind) and all(
        plain_type(column.type) == kind for column in columns
    )
    spellings = " UNION ALL ".join(
        f"""SELECT id, {each.table} AS source, name{"" if keeps_type else "::VARCHAR"} AS name
        FROM (SELECT DISTINCT {each.key} AS id, {each.value} AS name FROM s{each.table})
        WHERE id IS NOT NULL"""
        for each in columns
    )
    database.run(
        f"""CREATE TABLE names AS
        SELECT id, name FROM ({spellings}) QUALIFY row_number()
            OVER (PARTITION BY id ORDER BY source, length(name::VARCHAR), name) = 1"""
    )
    name = "name"
    if not keeps_type:
        is_numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        digits = f"regexp_replace(name, '{_WHOLE_NUMBER}', '\\1')"
        is_whole = f"regexp_matches(name, '{_WHOLE_NUMBER}')"
        words = f"names WHERE NOT {is_whole} OR TRY_CAST({digits} AS BIGINT) IS NULL"
        if is_numeric and not database.count(words):
            name, kind = f"{digits}::BIGINT", pa.int64()
        else:
            name, kind = digits if is_numeric else "name", pa.string()
    database.run(
        f"""CREATE TABLE items AS
        SELECT (row_number() OVER (ORDER BY {name}, id) - 1)::INTEGER AS item, id, {name} AS name
        FROM names"""
    )
    return kind
