"""What is to be prepared, and how."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from headrace._data.field import Field


class Source(NamedTuple):
    """The events or a side table. ``name`` is for messages, and holds no secrets."""

    name: str
    schema: pa.Schema
    rows: int
    tables: Callable[[], Iterator[pa.Table]]
    check: Callable[[Field], None]
    """Reads a field from the files, so that a bad value raises an error with its file and row."""


class SideTable(NamedTuple):
    source: Source
    key: str


@dataclass(frozen=True, kw_only=True)
class Request:
    """The attributes are the flags of ``headrace prepare``."""

    events: Source
    side_tables: Sequence[SideTable]
    user: str
    item: str
    time: str
    # The times at which validation and test start. None holds out each user's last events.
    split: tuple[str, str] | None
    negatives: int
    context: Sequence[str]
    max_history: int
    seed: int
    memory_limit: int
    threads: int | None
