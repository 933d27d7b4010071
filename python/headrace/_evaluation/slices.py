"""A model's metrics for each value of a column."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace._data.batch import Batch
from headrace._distributed.group import Group
from headrace._errors import DataError

MAX_SLICES = 1000
MISSING = ""

Card = TypeVar("Card")


def rows_by_value(batch: Batch, column: str) -> dict[str, NDArray[np.intp]]:
    """The indices of the rows of each value, as text. Null, NaN and blank text are ``MISSING``."""
    values = batch[column]
    if not isinstance(values, np.ndarray) or values.ndim != 1:
        raise DataError(f'cannot slice by "{column}", which holds lists. Give --by another column.')
    present = batch.valid(column)
    distinct, inverse = np.unique(values[present], return_inverse=True)
    names = {MISSING: 0}
    codes = np.zeros(len(values), np.intp)
    known = [names.setdefault(_as_text(value), len(names)) for value in distinct]
    codes[present] = np.array(known, np.intp)[inverse]
    ends = np.bincount(codes, minlength=len(names)).cumsum()[:-1]
    parts = np.split(np.argsort(codes, kind="stable"), ends)
    return {name: rows for name, rows in zip(names, parts, strict=True) if len(rows)}


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, np.bool_):
        return str(value).lower()
    if isinstance(value, np.floating):
        # A column of integers that has nulls is often stored as floats.
        return MISSING if np.isnan(value) else str(value + 0).removesuffix(".0")
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, "auto"))
    return str(value) if str(value).strip() else MISSING


class Slices(Generic[Card]):
    """A scorecard for each value."""

    def __init__(self, column: str, new_card: Callable[[], Card]) -> None:
        self._column, self._new_card = column, new_card
        self._cards: dict[str, Card] = {}

    def card(self, value: str) -> Card:
        if value not in self._cards:
            if len(self._cards) == MAX_SLICES:
                raise DataError(
                    f'"{self._column}" has more than {MAX_SLICES:,} values, which is too many to '
                    "slice by. Give --by a coarser column, or use this one as --group."
                )
            self._cards[value] = self._new_card()
        return self._cards[value]

    def result(self, read: Callable[[Card], dict[str, Any]], group: Group) -> dict[str, Any]:
        """The largest slice comes first."""
        values = {value for own in group.gather("slicing", list(self._cards)) for value in own}
        results = {value: without_loss(read(self.card(value))) for value in sorted(values)}
        return dict(sorted(results.items(), key=lambda item: -item[1]["rows"]))


def without_loss(figures: Mapping[str, Any]) -> dict[str, Any]:
    """The loss is training's own measure, which an evaluation does not give."""
    return {key: value for key, value in figures.items() if key != "loss"}
