from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import DTypeLike

from headrace import _arguments, _core
from headrace._arguments import optional
from headrace._errors import ConfigError

Scalar = bool | int | float | str | bytes | np.generic


@dataclass(frozen=True)
class Field:
    """How a ``Dataset`` reads and transforms one column.

    The transforms run in the order of the arguments, from ``split`` on.

    Args:
        name: The column's name in a batch.
        dtype: A NumPy type to cast to. A value that the cast would change is a ``DataError``,
            except that floats may be rounded to narrower floats.
        column: The column in the files, if it is not ``name``. Several fields may read one column.
        default: The value that replaces nulls, and the whole column in a file that lacks it.
        split: A separator at which text is cut into a list. The pieces are hashed, or cast to
            ``dtype``.
        hash: Whether to turn text or bytes into int64 ids, by XXH3-64.
        length: The length that every list must have. The column becomes a ``[rows, length]`` array.
        max_length: Keeps only this many entries from the end of each row's list.
        log1p: Whether to take ``log(1 + |x|)``, with the sign of ``x``.
        scale: A factor to multiply each value by.
        offset: A number to add to each value, after ``scale``.
        boundaries: Ascending bucket borders. A value becomes the number of borders at or below it.
        num_buckets: Hashes ids to the integers from 0 to ``num_buckets - 1``.
        pad: A value that fills each list up to ``max_length``. The column becomes a
            ``[rows, max_length]`` array.
    """

    name: str
    dtype: DTypeLike | None = None
    _: KW_ONLY
    column: str | None = None
    default: Scalar | None = None
    split: str | None = None
    hash: bool = False
    length: int | None = None
    max_length: int | None = None
    log1p: bool = False
    scale: float | None = None
    offset: float | None = None
    boundaries: Sequence[float] | None = None
    num_buckets: int | None = None
    pad: Scalar | None = None

    def __post_init__(self) -> None:
        if self.boundaries is not None:
            object.__setattr__(
                self, "boundaries", tuple(_arguments.listed("boundaries", self.boundaries))
            )
        self._to_native()

    @property
    def _fills_nulls(self) -> bool:
        return self.default is not None

    @property
    def _dtype_name(self) -> str | None:
        return None if self.dtype is None else _name_of(self.dtype)

    def _to_native(self) -> _core.Field:
        field = _core.Field()
        field.name = _arguments.text("a field's name", self.name)
        checks = (
            (_arguments.text, ("column", "split")),
            (_arguments.integer, ("length", "max_length", "num_buckets")),
            (_arguments.number, ("scale", "offset")),
        )
        try:
            for check, names in checks:
                for name in names:
                    if getattr(self, name) is not None:
                        setattr(field, name, check(name, getattr(self, name)))
            field.hash = _arguments.flag("hash", self.hash)
            field.log1p = _arguments.flag("log1p", self.log1p)
            if self.boundaries is not None:
                field.boundaries = [_arguments.number("a boundary", x) for x in self.boundaries]
            if self.dtype is not None:
                field.set_dtype(_name_of(self.dtype))
            if self.default is not None:
                field.set_default(_arguments.scalar("default", self.default))
            if self.pad is not None:
                field.set_pad(_arguments.scalar("pad", self.pad))
        except ConfigError as error:
            raise ConfigError(f'field "{self.name}": {error}') from None
        return field


@dataclass(frozen=True)
class Cross:
    """A feature cross: a column with an int64 id for each combination of other columns' values.

    Args:
        name: The column's name in a batch.
        columns: The fields, or else stored columns, to combine. They hold integers or text. If any
            holds lists, so does the cross.
        num_buckets: Hashes the ids to the integers from 0 to ``num_buckets - 1``.
    """

    name: str
    columns: Sequence[str]
    _: KW_ONLY
    num_buckets: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", tuple(_arguments.texts("columns", self.columns)))
        self._to_native()

    def _to_native(self) -> _core.Cross:
        buckets = optional(_arguments.integer, "num_buckets", self.num_buckets)
        return _core.Cross(_arguments.text("a cross's name", self.name), self.columns, buckets)


def _name_of(dtype: DTypeLike) -> str:
    try:
        return np.dtype(dtype).name
    except TypeError:
        return str(dtype)
