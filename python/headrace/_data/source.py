"""What a dataset reads: paths, Arrow data, or a weighted mix of them."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Protocol

from headrace import _arguments, _core
from headrace._arguments import StrPath
from headrace._errors import ConfigError, DataError


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Source = StrPath | ArrowStream | Iterable[StrPath | ArrowStream]


class _PinnedTable(str):
    """The path or URI of a table, with the version of it that is read."""

    version: str


def _pinned(path: str, version: str | None) -> str:
    if version is None:
        return path
    table = _PinnedTable(path)
    table.version = version
    return table


def _version_of(item: object) -> str | None:
    return item.version if isinstance(item, _PinnedTable) else None


@dataclass(frozen=True)
class Mix:
    """A weighted mixture of sources for a ``Dataset``, in which each fills its share of every
    batch.

    A source that runs out starts again. One that does not continues in the next epoch.

    Args:
        sources: The sources, each in any form that ``Dataset`` takes.
        weights: The relative share of each source; equal by default.
        column: The name of an added column with the index of each row's source; ``None`` adds none.
        rows: The rows of an epoch; by default, as many as all sources have together.
    """

    sources: Sequence[Source]
    weights: Sequence[float] | None = None
    _: KW_ONLY
    column: str | None = "source"
    rows: int | None = None

    def __post_init__(self) -> None:
        sources = tuple(map(_items_of, _arguments.listed("sources", self.sources)))
        given = (
            [1.0] * len(sources)
            if self.weights is None
            else _arguments.listed("weights", self.weights)
        )
        if len(given) != len(sources):
            raise ConfigError(f"a mix of {len(sources)} sources cannot have {len(given)} weights.")
        object.__setattr__(self, "sources", sources)
        object.__setattr__(self, "weights", tuple(_arguments.number("a weight", x) for x in given))


def as_mix(source: Source | Mix) -> Mix:
    return source if isinstance(source, Mix) else Mix([source], column=None)


def to_native(mix: Mix) -> _core.Mix:
    return resolve(mix)[0]


def resolve(mix: Mix) -> tuple[_core.Mix, Mix]:
    """What C++ reads, and ``mix`` with each table pinned to the version that this is of."""
    tables = _tables_of([item for item in _all_items(mix) if isinstance(item, str)])
    native = _core.Mix()
    native.column = _arguments.optional(_arguments.text, "column", mix.column)
    native.rows = _arguments.optional_integer("rows", mix.rows)
    versions: dict[str, str] = {}

    def add(item: Any) -> Any:
        if not isinstance(item, str):
            native.add_stream(_export(item), _is_in_memory(item))
            return item
        table = tables[item]
        if table is None:
            native.add_path(os.fsencode(item))
            return item
        # Plain files do without pyarrow's Python modules, which are slow to import.
        from headrace._data.snapshot import TableFolder
        from headrace._data.table_formats import read_table

        folder = TableFolder(str(item), *table[1:])
        # Two folders of one table are of one version. A metadata file is a version of its own.
        key = item if item.endswith(".metadata.json") else folder.name
        files, versions[key] = read_table(table[0], folder, _version_of(item) or versions.get(key))
        native.add_snapshot(files)
        return _pinned(item, versions[key])

    sources = []
    for source, weight in zip(mix.sources, mix.weights or (), strict=True):
        native.add_part(weight)
        sources.append([add(item) for item in _items_of(source)])
    return native, replace(mix, sources=sources)


def load_stores(paths: Sequence[str]) -> None:
    """Arrow learns of the object stores when their libraries are loaded."""
    if any("://" in path for path in paths):
        importlib.import_module("pyarrow.fs")


def _tables_of(paths: Sequence[str]) -> dict[str, tuple[str, str, str] | None]:
    load_stores(paths)
    return dict(zip(paths, _core.find_tables(list(map(os.fsencode, paths))), strict=True))


def paths_at_snapshots(paths: Sequence[str], versions: Sequence[str]) -> list[str]:
    """Pins the tables among ``paths`` without opening them, if there is one for each version."""
    tables = _tables_of(list(map(os.path.expanduser, paths)))
    are_tables = [tables[os.path.expanduser(path)] is not None for path in paths]
    if sum(are_tables) != len(versions):
        return list(paths)
    remaining = iter(versions)
    return [
        _pinned(path, next(remaining) if is_table else None)
        for path, is_table in zip(paths, are_tables, strict=True)
    ]


def snapshots(mix: Mix) -> list[str]:
    """The version of each table in a mix that was resolved."""
    return [item.version for item in _all_items(mix) if isinstance(item, _PinnedTable)]


def at_snapshots(mix: Mix, versions: Sequence[str]) -> Mix:
    """The same mix with other ``snapshots``."""
    remaining = iter(versions)
    return _map_items(mix, lambda x: _pinned(x, next(remaining)) if _version_of(x) else x)


def portable(mix: Mix, folder: str) -> Mix:
    """The same data for another process, which need not be in ``folder``."""

    def absolute(item: Any) -> Any:
        if isinstance(item, str):
            return _pinned(item if "://" in item else os.path.join(folder, item), _version_of(item))
        if not _is_in_memory(item):
            raise ConfigError(
                f"a dataset that reads a stream ({type(item).__name__}) cannot be pickled, because "
                "the stream is used up. Give it a table or files, or create it in each worker."
            )
        return item

    return _map_items(mix, absolute)


def _all_items(mix: Mix) -> list[Any]:
    return [item for source in mix.sources for item in _items_of(source)]


def _map_items(mix: Mix, change: Callable[[Any], Any]) -> Mix:
    return replace(mix, sources=[list(map(change, _items_of(source))) for source in mix.sources])


def _items_of(source: object) -> tuple[Any, ...]:
    single = isinstance(source, str | bytes | os.PathLike) or hasattr(source, "__arrow_c_stream__")
    items = list(source) if isinstance(source, Iterable) and not single else [source]
    for index, item in enumerate(items):
        if isinstance(item, str | bytes | os.PathLike):
            items[index] = _pinned(os.path.expanduser(os.fsdecode(item)), _version_of(item))
        elif not hasattr(item, "__arrow_c_stream__"):
            raise ConfigError(
                "a source must be a file, folder, glob or URI, or have __arrow_c_stream__, as "
                f"Arrow tables and data frames do; not {type(item)}."
            )
    return tuple(items)


def _is_in_memory(data: object) -> bool:
    """Tables and frames have a shape, and streams do not. A DuckDB query has one too."""
    return hasattr(type(data), "shape") and not hasattr(type(data), "sql_query")


def _export(data: ArrowStream) -> object:
    try:
        return data.__arrow_c_stream__()
    except (TypeError, ValueError, OSError) as error:
        raise DataError(
            f"the {type(data).__name__} cannot be read as Arrow data: {error}"
        ) from error
