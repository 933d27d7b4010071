"""The output's columns: their names, where each comes from, and what it describes.

In SQL, source ``i`` is the table ``s{i}``, with the events as ``s0``. Its column ``j`` is
``value_{i}_{j}``, and ``key_{i}_{j}`` is that column as an id. So no name of the user's ever
reaches a query.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import pyarrow as pa

from headrace import _core
from headrace._errors import ConfigError, DataError
from headrace._prepare.request import Request, Source
from headrace._recipe.fields import loose_name
from headrace._recipe.prepared import VERSION, Prepared

HISTORY = "history"
LABEL = "label"
Owner = Literal["user", "item", "event"]


class Column(NamedTuple):
    name: str
    type: pa.DataType
    table: int
    position: int
    owner: Owner

    @property
    def value(self) -> str:
        return f"value_{self.table}_{self.position}"

    @property
    def key(self) -> str:
        return f"key_{self.table}_{self.position}"


class Join(NamedTuple):
    """``key`` is the side table's own column, and ``on`` the one that it must equal."""

    key: Column
    on: Column


class Layout:
    """Raises ``ConfigError`` or ``DataError`` for a name that is missing or cannot be kept."""

    def __init__(self, request: Request) -> None:
        self.sources = [request.events, *(side.source for side in request.side_tables)]
        self.label = LABEL if request.negatives else None
        events = _columns_of(request.events, 0)
        self.user, self.item, self.time = (
            _require(name, events, request.events, flag)
            for name, flag in (
                (request.user, "--user"),
                (request.item, "--item"),
                (request.time, "--time"),
            )
        )
        if len({self.user, self.item, self.time}) < 3:
            raise ConfigError("--user, --item and --time must name three different columns.")
        context = [_require(name, events, request.events, "--context") for name in request.context]
        self._reserved = [HISTORY, *filter(None, [self.label])]
        for column in events:
            if loose_name(column.name) in self._reserved:
                raise DataError(
                    f'{request.events.name} has a column "{column.name}", and this command adds '
                    f"one of that name. Rename it, or leave it out with --ignore {column.name}."
                )
        self.user = events[self.user.position] = self.user._replace(owner="user")
        self.item = events[self.item.position] = self.item._replace(owner="item")
        # An event's own column may describe its item, which a sampled row does not have.
        kept = {self.user, self.item, self.time, *context}
        self.left_out = [column for column in events if request.negatives and column not in kept]
        self.columns = [column for column in events if column not in self.left_out]
        # Each one comes after the join that gives its `on`.
        self.joins: list[Join] = []
        # The joined columns whose names were taken.
        self.renamed: list[Column] = []
        self._join_all(request)

    def keys_of(self, table: int) -> list[Column]:
        """The columns of a source that are compared as ids."""
        keys = [self.user, self.item, *(column for join in self.joins for column in join)]
        return list({key.position: key for key in keys if key.table == table}.values())

    def describe(self) -> Prepared:
        roles = (self.user, self.item, self.time)
        others = [column for column in self.columns if column not in roles]
        return Prepared(
            version=VERSION,
            user=self.user.name,
            item=self.item.name,
            time=self.time.name,
            history=HISTORY,
            item_columns=[column.name for column in others if column.owner == "item"],
            user_columns=[column.name for column in others if column.owner == "user"],
            event_columns=[column.name for column in others if column.owner == "event"],
            label=self.label,
        )

    def _join_all(self, request: Request) -> None:
        waiting: dict[Column, list[Column]] = {}
        for table, side in enumerate(request.side_tables, 1):
            columns = _columns_of(side.source, table)
            key = _require(side.key, columns, side.source, "--join")
            waiting[key] = [column for column in columns if column != key]
        everything = [*self.columns, *(column for each in waiting.values() for column in each)]
        uses = Counter([*self._reserved, *(loose_name(column.name) for column in everything)])
        while waiting:
            join = next(self._possible_joins(list(waiting)), None)
            if join is None:
                raise self._no_partner(next(iter(waiting)))
            self.joins.append(join)
            prefix = join.on.owner if join.on in (self.user, self.item) else join.on.name
            for column in waiting.pop(join.key):
                is_shared = uses[loose_name(column.name)] > 1
                name = f"{prefix}_{column.name}" if is_shared else column.name
                self._add(column._replace(name=name, owner=join.on.owner))
                if is_shared:
                    self.renamed.append(self.columns[-1])

    def _possible_joins(self, keys: Sequence[Column]) -> Iterator[Join]:
        for key in keys:
            if (on := _find(key.name, self.columns)) is not None:
                yield Join(key, on)

    def _no_partner(self, key: Column) -> Exception:
        side = self.sources[key.table].name
        if _find(key.name, self.left_out) is not None:
            return ConfigError(
                f'{side} is joined on "{key.name}", which --negatives leaves out. If that column '
                f"does not depend on the item, add --context {key.name}."
            )
        near = _core.suggest(key.name, [column.name for column in self.columns])
        return DataError(
            f'neither the events nor a joined table has a column "{key.name}" to join {side} on. '
            f"{near}"
        )

    def _add(self, column: Column) -> None:
        if (other := _find(column.name, self.columns)) is not None:
            source = self.sources[column.table]
            raise DataError(
                f"{self.sources[other.table].name} and {source.name} would both give a column "
                f'"{column.name}". Rename one, or add --ignore '
                f"{source.schema.names[column.position]}."
            )
        self.columns.append(column)


def _columns_of(source: Source, table: int) -> list[Column]:
    return [
        Column(field.name, field.type, table, position, "event")
        for position, field in enumerate(source.schema)
    ]


def _find(name: str, columns: Sequence[Column]) -> Column | None:
    """As for a model, case and outer spaces count only among names that are otherwise alike."""
    near = [column for column in columns if loose_name(column.name) == loose_name(name)]
    return next((column for column in near if column.name == name), next(iter(near), None))


def _require(name: str, columns: Sequence[Column], source: Source, flag: str) -> Column:
    if (column := _find(name, columns)) is None:
        near = _core.suggest(name, source.schema.names)
        raise DataError(f'{source.name} has no column "{name}" for {flag}. {near}')
    return column
