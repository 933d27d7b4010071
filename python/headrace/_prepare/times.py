"""Puts the events' times, and those of ``--split``, on one exact scale.

A *moment* is a 128-bit integer: nanoseconds since 1970 for a time by the clock, and billionths for
any other number, such as a position.
"""

from __future__ import annotations

import math
import re
from fractions import Fraction
from typing import NamedTuple

import pyarrow as pa

from headrace._errors import ConfigError, DataError
from headrace._prepare.database import Database
from headrace._prepare.layout import Layout
from headrace._prepare.staging import convert, plain_type
from headrace._recipe.fields import ModelField

_BILLION = 10**9
_NANOSECONDS = {"s": _BILLION, "ms": 10**6, "us": 1000, "ns": 1}
# From 1990 to 2106. In any one unit, this range is far from that of the next.
_UNIX_SECONDS = (631_152_000, 2**32)
_NUMBER = r"\s*[-+]?\d+(\.\d*)?\s*"
# The loader's times are whole seconds, so what follows those is read from the text.
_FRACTION = r":\d\d[.,](\d{1,9})"


class Scale(NamedTuple):
    moment: str
    """An expression over ``s0``. It is null for an event without a time."""
    is_clock: bool


def scale_of(database: Database, layout: Layout) -> Scale:
    kind, value = plain_type(layout.time.type), layout.time.value
    if pa.types.is_date(kind):
        unit = 86_400 * _BILLION if kind == pa.date32() else _NANOSECONDS["ms"]
        return Scale(f"{value}::HUGEINT * {unit}", is_clock=True)
    if pa.types.is_temporal(kind):
        moment = f"{value}::HUGEINT * {_NANOSECONDS[kind.unit]}"
        return Scale(moment, is_clock=pa.types.is_timestamp(kind))
    if pa.types.is_integer(kind):
        return _scale_of_numbers(database, f"{value}::HUGEINT * {_BILLION}")
    text = f"{value}::VARCHAR"
    whole = f"trunc(TRY_CAST({value} AS DECIMAL(38, 9)))"
    rest = f"TRY_CAST({value} AS DECIMAL(38, 9)) % 1"
    number = f"({whole}::HUGEINT * {_BILLION} + (({rest})::DECIMAL(10, 9) * {_BILLION})::HUGEINT)"
    if not database.count(f"s0 WHERE isfinite(seconds) AND {number} IS NULL"):
        return _scale_of_numbers(database, number)
    fraction = f"rpad(regexp_extract({text}, '{_FRACTION}', 1), 9, '0')::BIGINT"
    return Scale(f"TRY_CAST(seconds AS HUGEINT) * {_BILLION} + {fraction}", is_clock=True)


def _scale_of_numbers(database: Database, billionths: str) -> Scale:
    """Unix times may differ in unit from file to file, and 20261231 is a date."""
    low, high = (_BILLION * seconds for seconds in _UNIX_SECONDS)
    units = " ".join(
        f"WHEN {billionths} BETWEEN {low * size} AND {high * size} THEN {billionths} // {size}"
        for size in _NANOSECONDS.values()
    )
    unix = f"CASE {units} END"
    is_date = f"{billionths} BETWEEN {10**7 * _BILLION} AND {10**8 * _BILLION}"
    as_date = f"TRY_CAST(seconds AS HUGEINT) * {_BILLION}"
    moment = f"CASE WHEN {is_date} AND {as_date} != {billionths} THEN {as_date} ELSE {unix} END"
    # Zero and below stand for "long ago" in many logs.
    others = f"s0 WHERE {billionths} > 0 AND {moment} IS NULL"
    if database.row(f"SELECT 1 FROM {others} LIMIT 1"):
        return Scale(billionths, is_clock=False)
    return Scale(f"coalesce({moment}, {billionths})", is_clock=True)


def split_moments(split: tuple[str, str], scale: Scale) -> tuple[int, int]:
    """Raises ``ConfigError``."""
    first, second = (_moment_of(text, scale) for text in split)
    if first > second:
        raise ConfigError(f"--split {split[0]} {split[1]}: give the earlier time first.")
    return first, second


def require_time(text: str) -> None:
    """Raises ``ConfigError`` if no column of times could be split at ``text``."""
    _moment_of(text, Scale("", is_clock=True))


def _moment_of(text: str, scale: Scale) -> int:
    if re.fullmatch(_NUMBER, text, re.ASCII):
        billionths = math.ceil(Fraction(text.strip().removesuffix(".")) * _BILLION)
        if abs(billionths) >= 10**37:
            raise ConfigError(f"--split: {text} is too large for a time.")
        if not scale.is_clock:
            return billionths
        for size in _NANOSECONDS.values():
            if _UNIX_SECONDS[0] <= billionths // size // _BILLION <= _UNIX_SECONDS[1]:
                return billionths // size
    elif not scale.is_clock:
        raise ConfigError(
            f"--split has {text}, but the events' times are plain numbers. Split at two numbers."
        )
    try:
        seconds = convert(pa.array([text]), ModelField("time", kind="time"))[0].as_py()
    except DataError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise ConfigError(
            f'--split: "{text}" is not a time, or could be two. Write it as 2026-12-31, as '
            "2026-12-31T18:00:00Z or as a number."
        )
    fraction = re.search(_FRACTION, text)
    return int(seconds) * _BILLION + (int(fraction[1].ljust(9, "0")) if fraction else 0)
