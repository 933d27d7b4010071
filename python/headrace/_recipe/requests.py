"""Finds a model's columns in a list of records, a mapping of columns or a pandas frame."""

from __future__ import annotations

import datetime
import decimal
import enum
import sys
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from headrace import _core
from headrace._data.ragged import Ragged
from headrace._errors import DataError
from headrace._recipe.fields import ModelField, loose_name

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def is_request(rows: Any) -> bool:
    """Whether it holds Python values, and is not for a ``Dataset`` to read."""
    if isinstance(rows, list | tuple):
        return not rows or any(isinstance(row, Mapping) for row in rows)
    return isinstance(rows, Mapping) or _is_frame(rows)


def columns_of(rows: Any, fields: Sequence[ModelField]) -> list[list[Any]]:
    """For each field, its value in every row. Keys that no field reads are not looked at."""
    found = _find_columns(rows, fields, ())
    nulls = [None] * len(next(iter(found.values())))
    return [found.get(field.source_column, nulls) for field in fields]


def match_context(context: Any, fields: Sequence[ModelField]) -> dict[str, Any]:
    """The context's value of each of the fields' columns that it holds."""
    if context is None:
        return {}
    if not isinstance(context, Mapping):
        raise DataError(
            f"the context must be a mapping of one row's values, not a {type(context).__name__}."
        )
    found = zip(fields, _from_records([context], fields)[1], strict=True)
    return {field.source_column: cells[0] for field, cells in found if cells is not None}


def match_rows(
    rows: Any, fields: Sequence[ModelField], shared: Collection[str]
) -> dict[str, list[Any]] | list[dict[str, Any]]:
    """A request as plain lists under the columns' exact names. The context holds ``shared``."""
    if not isinstance(rows, list | tuple):
        return _find_columns(rows, fields, shared)
    if rows and (found := _find_columns(rows, fields, shared)):
        return found
    # Records say how many rows there are, even if all their values are in the context.
    return [{}] * len(rows)


def given_twice(column: str) -> DataError:
    return DataError(
        f'column "{column}" is in both the rows and the context. Give it in one of them.'
    )


def _find_columns(
    rows: Any, fields: Sequence[ModelField], shared: Collection[str]
) -> dict[str, list[Any]]:
    are_records = isinstance(rows, list | tuple)
    if are_records:
        keys, found = _from_records(rows, fields)
    else:
        columns = _frame_columns(rows) if _is_frame(rows) else rows
        keys = list(columns)
        found = [_from_columns(columns, field) for field in fields]
    names = [str(key) for key in keys]
    present = {}
    for field, cells in zip(fields, found, strict=True):
        name = field.source_column
        if cells is not None and name in shared:
            raise given_twice(name)
        if cells is not None:
            present[name] = cells
        elif field.required and name not in shared and _is_frame(rows):
            raise DataError(f'the frame has no column "{name}". {_core.suggest(name, names)}')
    if not present and are_records and shared:
        return {}
    if not present:
        wanted = list(dict.fromkeys(field.source_column for field in fields))
        raise DataError(
            f"the request has none of the model's columns, which are {_some(wanted)}. It has "
            f"{_some(names) or 'no keys'}."
        )
    lengths = {name: len(cells) for name, cells in present.items()}
    shortest, longest = (end(lengths, key=lengths.__getitem__) for end in (min, max))
    if lengths[shortest] != lengths[longest]:
        raise DataError(
            f'column "{shortest}" has {lengths[shortest]:,} rows, but "{longest}" has '
            f"{lengths[longest]:,}."
        )
    return present


def to_plain(value: Any, stored_units: bool = False) -> Any:
    """A value of any common library as None, a number, text or a list; anything else as it is."""
    if span := _span(value):
        count, unit = span
        return count if stored_units or count is None else count / _PER_SECOND[unit]
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    elif isinstance(value, np.ndarray) and value.dtype.kind in "Mm":
        return list(value)
    elif isinstance(value, np.floating):
        return _float(value)
    pandas = sys.modules.get("pandas")
    if (
        value is None
        or value is np.ma.masked
        or (pandas and (value is pandas.NA or value is pandas.NaT))
    ):
        return None
    if isinstance(value, datetime.datetime):
        utc = value if value.utcoffset() is None else value.astimezone(datetime.timezone.utc)
        return utc.isoformat(" ", "seconds")[:19].removesuffix(" 00:00:00")
    if isinstance(value, decimal.Decimal):
        return int(value) if value.is_finite() and value == value.to_integral() else float(value)
    if isinstance(value, datetime.date | uuid.UUID):
        return str(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, pa.Scalar):
        return value.as_py()
    return value.tolist() if hasattr(value, "tolist") else value


def _span(value: Any) -> tuple[int | None, str] | None:
    """The count and the unit of a duration or a time of day, as Arrow would store it."""
    if isinstance(value, pa.DurationScalar | pa.Time32Scalar | pa.Time64Scalar):
        return value.value, value.type.unit
    if isinstance(value, datetime.timedelta) and hasattr(value, "to_timedelta64"):
        value = value.to_timedelta64()
    if isinstance(value, np.timedelta64):
        unit = np.datetime_data(value.dtype)[0]
        if unit in ("Y", "M", "generic") and not np.isnat(value):
            raise DataError(f"{value!r} has no length in seconds.")
        unit = unit if unit in _PER_SECOND else "s" if unit in ("W", "D", "h", "m") else "ns"
        return None if np.isnat(value) else int(value.astype(f"m8[{unit}]").astype(np.int64)), unit
    if isinstance(value, datetime.time):
        midnight = datetime.datetime.min
        value = datetime.datetime.combine(midnight, value, None) - midnight
    if isinstance(value, datetime.timedelta):
        return value // datetime.timedelta.resolution, "us"
    return None


def _float(value: np.floating[Any]) -> float | str:
    """A narrow float goes by its shortest text, such as 0.1, as it does in a file."""
    if value.itemsize >= 8 or not np.isfinite(value):
        return float(value)
    # In this form, an id that the float is too narrow for is refused.
    return f"{value:e}" if abs(float(value)) >= 2**24 else float(str(np.float32(value)))


def _is_frame(rows: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(rows, pandas.DataFrame)


def _frame_columns(frame: Any) -> dict[Any, Any]:
    """The named levels of its index are columns too, as they are in its Parquet file."""
    levels = {name: frame.index.get_level_values(name) for name in frame.index.names if name}
    return levels | {str(name): frame[name] for name in frame.columns}


def _some(names: Sequence[str], count: int = 8) -> str:
    return ", ".join(f'"{name[:40]}"' for name in names[:count]) + ", ..." * (len(names) > count)


def _find(keys: Collection[Any], name: str, loosely: bool) -> tuple[Any, str] | None:
    """The key that holds a column, and the path inside its values: "b" if key "a" holds "a.b"."""
    if name in keys:
        return name, ""
    parts = name.split(".")
    for end in range(len(parts), 0, -1):
        head, rest = ".".join(parts[:end]), ".".join(parts[end:])
        if head in keys:
            return head, rest
        if not loosely:
            continue
        wanted = loose_name(head)
        matches = [key for key in keys if loose_name(str(key)) == wanted]
        if len(matches) > 1:
            raise DataError(f'both "{matches[0]}" and "{matches[1]}" may be the column "{name}".')
        if matches:
            return matches[0], rest
    return None


def _inside(value: Any, path: str) -> Any:
    """A member of a struct, of each struct in a list, or the keys or values of a map."""
    if not path:
        return value
    if isinstance(value, tuple) and len(value) == 2 and path.split(".")[0] in ("key", "value"):
        value = {"key": value[0], "value": value[1]}
    if isinstance(value, list | tuple | np.ndarray):
        return [_inside(entry, path) for entry in value]
    if not isinstance(value, Mapping):
        return None
    if found := _find(value, path, loosely=True):
        return _inside(value[found[0]], found[1])
    return _inside(list(value.items()), path) if path.split(".")[0] in ("key", "value") else None


def _from_records(
    rows: Sequence[Any], fields: Sequence[ModelField]
) -> tuple[list[Any], list[list[Any] | None]]:
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise DataError(f"row {number} must be a mapping, not a {type(row).__name__}.")
    # Rows usually share their keys, so each set of keys is matched once.
    layouts = [tuple(row) for row in rows]
    distinct = {layout: dict.fromkeys(layout) for layout in dict.fromkeys(layouts)}
    columns: list[list[Any] | None] = []
    for field in fields:
        name = field.source_column
        found = {x: _find(keys, name, field.matches_loosely) for x, keys in distinct.items()}
        if all(each == (name, "") for each in found.values()):
            columns.append([row[name] for row in rows])
        elif any(found.values()):
            paths = zip(rows, map(found.get, layouts), strict=True)
            columns.append([path and _inside(row[path[0]], path[1]) for row, path in paths])
        else:
            columns.append(None)
    return list({key: None for keys in distinct for key in keys}), columns


def _from_columns(columns: Mapping[Any, Any], field: ModelField) -> list[Any] | None:
    found = _find(columns, field.source_column, field.matches_loosely)
    if found is None:
        return None
    key, path = found
    cells = as_list(key, columns[key])
    return [_inside(cell, path) for cell in cells] if path else cells


def as_list(name: Any, column: Any) -> list[Any]:
    if isinstance(column, list):
        return column
    if isinstance(column, pa.Array | pa.ChunkedArray):
        if pa.types.is_duration(column.type) or pa.types.is_time(column.type):
            return list(column)
        if column.type not in (pa.float16(), pa.float32()):
            return list(column.to_pylist())
        column = column.to_numpy(zero_copy_only=False)
    if isinstance(column, Ragged):
        return column.to_list()
    if hasattr(column, "columns"):
        raise DataError(f'there are two columns named "{name}". Rename one.')
    dtype = getattr(column, "dtype", None)
    is_narrow = dtype in (np.float16, np.float32) and np.ndim(column) == 1
    if np.ndim(column) > 0 if isinstance(column, np.ndarray) else hasattr(column, "__len__"):
        # Iterating keeps NumPy's times and narrow floats, which tolist() would make plain numbers.
        if is_narrow or (isinstance(column, np.ndarray) and column.dtype.kind in "Mm"):
            return list(np.asanyarray(column))
        if hasattr(column, "tolist"):
            return list(column.tolist())
        if not isinstance(column, str | bytes | Mapping | set):
            return list(column)
    raise DataError(
        f'column "{name}" must be a list or an array with a value for each row, not a '
        f"{type(column).__name__}. Give one row as a list of one mapping."
    )
