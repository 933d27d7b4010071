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
    """How to read one column. Its steps run in the order of the arguments from ``split`` on.

    Args:
        dtype: A NumPy name. A value that the cast would change is a ``DataError``, except that
            floats may be rounded to narrower floats.
        column: The stored column, if it is not ``name``. Several fields may read one column.
        default: Stands in for nulls, and for the whole column in a file that lacks it.
        split: Cuts text into a list at each of these. The pieces are hashed, or read as ``dtype``.
        hash: Turns text or bytes into int64 ids, by XXH3-64.
        length: Every list has this length, and the column is a ``[rows, length]`` array.
        max_length: Keeps the last entries of each row's list.
        log1p: Takes ``log(1 + |x|)``, with the sign of ``x``.
        scale, offset: Takes ``x * scale + offset``.
        boundaries: Ascending numbers. A value becomes the count of those that it reaches.
        num_buckets: Hashes ids to the integers below this.
        pad: Fills each list up to ``max_length`` with this, giving a ``[rows, max_length]`` array.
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
    """A column of int64 ids, one for each combination of the values of other columns in a row.

    Args:
        columns: Fields, or else stored columns, of integers or text. If any holds lists, so does
            the cross.
        num_buckets: Brings the ids below this.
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
