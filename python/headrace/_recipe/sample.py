"""What the data's columns hold, from which features and labels are inferred."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._data import source as sources
from headrace._distributed.group import Group, current_group
from headrace._errors import DataError
from headrace._recipe.config import Config
from headrace._recipe.fields import loose_name
from headrace._recipe.joint_index import index_jointly
from headrace._storage.stores import without_secrets


class ValueClass(enum.IntEnum):
    """What a value is, whatever type its file gives it. The order is that of C++."""

    MISSING = 0
    BOOL = 1
    INTEGER = 2
    FRACTION = 3
    DATE = 4
    DATE_AND_TIME = 5
    SPREADSHEET_ERROR = 6
    WORD = 7


class LabelStretches(TypedDict):
    """The keys are the members of ``LabelStretches`` in C++."""

    length: int
    counts: NDArray[np.int64]
    means: NDArray[np.float64]
    squares: NDArray[np.float64]
    classes: dict[str, NDArray[np.int32]] | None


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """The attributes are those of ``ColumnProfile`` in C++."""

    name: str
    problem: str | None
    doubt: str | None
    is_text: bool
    is_float: bool
    is_guessed: bool
    rows: int
    lists: int
    shortest: int
    longest: int
    counts: Sequence[int]
    examples: Sequence[str]
    minimum: float
    maximum: float
    distinct: dict[str, int] | None
    stretches: LabelStretches | None
    sample_rows: NDArray[np.int64]
    offsets: NDArray[np.int64]
    numbers: NDArray[np.float64]
    ids: NDArray[np.int64]

    def count(self, *classes: ValueClass) -> int:
        return sum(self.counts[each] for each in classes)

    def example(self, *classes: ValueClass) -> str:
        """Where the first value of the first class that has one is, and what it is."""
        return next(self.examples[each] for each in classes if self.counts[each])

    @property
    def num_values(self) -> int:
        return sum(self.counts) - self.counts[ValueClass.MISSING]

    @cached_property
    def holds_lists(self) -> bool:
        """A few texts in brackets among words are words."""
        filled_rows = self.rows * (np.diff(self.offsets) > 0).sum() / max(len(self.sample_rows), 1)
        return bool(self.lists > (filled_rows / 2 if self.is_text else 0))

    @cached_property
    def finite_numbers(self) -> NDArray[np.float64]:
        return self.numbers[np.isfinite(self.numbers)]

    @cached_property
    def frequencies(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The sample's distinct values as ids, and how often each occurs."""
        return np.unique(self.ids[self.ids != _core.MISSING_ID], return_counts=True)


class Sample:
    """All workers must draw it together. Each reads a share, and all get the same result.

    Attributes:
        columns: All of the data's, by name. One that was not read has no values.
    """

    def __init__(self, config: Config, wanted: list[str] | None) -> None:
        """With ``wanted``, only those columns are read."""
        self.source = " ".join(map(_shown, config.data))
        group = current_group()
        index_jointly(config, config.data, group)
        options = _core.DatasetOptions()
        options.rank, options.world_size = group.rank, group.size
        options.batch_size, options.csv = 1, config.text_options()._to_native()
        options.known_columns = list(config.labels)
        if wanted is not None:
            options.fields = [_named(name) for name in wanted]
        roles = (*config.labels, config.weight, config.group)
        self.rows, profiles = _core.profile(
            sources.to_native(sources.as_mix(config.data)),
            options,
            wanted,
            [name for name in config.ignore if name not in roles],
            list(config.labels),
            partial(_on_all, group) if group.size > 1 else None,
        )
        if self.rows == 0:
            raise DataError(f"{self.source} has no rows to train on.")
        self.columns = {facts["name"]: ColumnProfile(**facts) for facts in profiles}
        self._loosely: dict[str, list[str]] = {}
        for name in self.columns:
            self._loosely.setdefault(loose_name(name), []).append(name)

    def find(self, name: str) -> str | None:
        """The data's own spelling of a column's name."""
        matches = [name] if name in self.columns else self._loosely.get(loose_name(name), [])
        return matches[0] if len(matches) == 1 else None

    def profile(self, name: str, role: str) -> ColumnProfile:
        found = self.find(name)
        if found is None:
            raise DataError(
                f'{self.source} has no column "{name}" to be {role}. '
                f"{_core.suggest(name, list(self.columns))}"
            )
        if problem := self.columns[found].problem:
            raise DataError(f'{self.source}: column "{name}" cannot be {role}: {problem}.')
        return self.columns[found]


def _on_all(group: Group, work: Callable[[], bytes], data: str) -> list[bytes]:
    own = group.jointly("sampling the data", work)
    return group.send("sampling the data", dict.fromkeys(range(group.size), own), data)


def _named(name: str) -> _core.Field:
    field = _core.Field()
    field.name = name
    return field


def _shown(source: str) -> str:
    return without_secrets(source) if "://" in source else source
