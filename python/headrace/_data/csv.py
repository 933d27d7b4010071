"""The options of text files. The flags and the YAML's ``csv`` section are derived from them."""

from __future__ import annotations

import codecs
import dataclasses
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace import _arguments, _core
from headrace._data.index_cache import current_cache
from headrace._errors import ConfigError


class Kind(enum.Enum):
    """The type of an option's value."""

    CHARACTER = enum.auto()
    FLAG = enum.auto()
    COUNT = enum.auto()
    TEXT = enum.auto()
    TEXTS = enum.auto()


def _about(kind: Kind, description: str) -> dict[str, Any]:
    return {"kind": kind, "description": description}


@dataclass(frozen=True, kw_only=True)
class Csv:
    """How CSV and TSV files are written. Each file's layout is detected, unless you set it here.

    Args:
        separator: The character between fields. Detected among comma, semicolon, tab, bar and
            Hive's Ctrl-A, or from a first line such as ``sep=;``.
        header: Whether the first row names the columns. Detected from the types in the rows below
            it.
        names: The columns' names, in place of any header's. Without either, the names are
            ``column_1``, ``column_2`` and so on.
        skip_lines: The number of lines before the header or the first row. By default, titles,
            ``#`` comments and blank lines there are skipped.
        trim: Whether spaces around text are dropped. By default they are if most separators have a
            space beside them.
        decimal: The decimal mark: a point or a comma. The other one may group thousands. Detected
            from the file's numbers.
        quote: The character that quotes a field, and is doubled inside it. ``None``, or null in the
            YAML, turns quoting off.
        null_values: Texts that mean a missing value in any column, beside the empty field.
        encoding: Any text encoding that Python knows, such as ``cp1252``. By default UTF-8, or
            UTF-16 or UTF-32 if there is a byte-order mark.
        keep_empty_rows: Whether a line of only separators is a row of nulls, not a blank line.
        date_order: ``dmy``, ``mdy`` or ``ymd``, for dates such as 03/04/2026. By default, the only
            order that fits the whole column.
        units: Whether the line below the header holds units, and is skipped. Detected from known
            units such as ``kg`` or ``EUR``.
        totals: Whether the last line holds totals, and is skipped. Detected from a word such as
            ``Total`` beside a column's sum.
        multiline: Whether a quoted field may span lines. By default it may, but between tabs or
            bars it is an error if those lines all look like rows.
    """

    separator: str | None = field(
        default=None, metadata=_about(Kind.CHARACTER, "the character between fields")
    )
    header: bool | None = field(
        default=None, metadata=_about(Kind.FLAG, "whether the first row names the columns")
    )
    names: Sequence[str] = field(
        default=(), metadata=_about(Kind.TEXTS, "the columns' names, in place of any header's")
    )
    skip_lines: int | None = field(
        default=None, metadata=_about(Kind.COUNT, "lines before the header or the first row")
    )
    trim: bool | None = field(
        default=None, metadata=_about(Kind.FLAG, "whether spaces around text are dropped")
    )
    decimal: str | None = field(
        default=None, metadata=_about(Kind.CHARACTER, "the decimal mark: a point or a comma")
    )
    quote: str | None = field(
        default='"', metadata=_about(Kind.CHARACTER, "the character that quotes a field, if any")
    )
    null_values: Sequence[str] = field(
        default=(), metadata=_about(Kind.TEXTS, "what stands for a null, beside an empty field")
    )
    encoding: str | None = field(
        default=None, metadata=_about(Kind.TEXT, "a name that Python knows, such as cp1252")
    )
    keep_empty_rows: bool = field(
        default=False, metadata=_about(Kind.FLAG, "a line of only separators is a row of nulls")
    )
    date_order: str | None = field(
        default=None, metadata=_about(Kind.TEXT, "the order in 03/04/2026: dmy, mdy or ymd")
    )
    units: bool | None = field(
        default=None, metadata=_about(Kind.FLAG, "whether the line below the header holds units")
    )
    totals: bool | None = field(
        default=None, metadata=_about(Kind.FLAG, "whether the last line holds totals")
    )
    multiline: bool | None = field(
        default=None, metadata=_about(Kind.FLAG, "whether a quoted field may span lines")
    )

    def __post_init__(self) -> None:
        for option in OPTIONS:
            value = getattr(self, option.name)
            if value is not None or not option.nullable:
                object.__setattr__(self, option.name, _CHECKS[option.kind](option.name, value))
        if self.date_order not in (None, "dmy", "mdy", "ymd"):
            raise ConfigError(f"date_order must be dmy, mdy or ymd, not {self.date_order!r}.")

    def _to_native(self) -> _core.CsvOptions:
        native = _core.CsvOptions()
        for option in OPTIONS:
            setattr(native, option.name, getattr(self, option.name))
        if cache := current_cache():
            native.use_cache(cache)
        return native


class FlagCsv(Csv):
    """Options that a command's flags gave. Messages name the flags."""

    def _to_native(self) -> _core.CsvOptions:
        native = super()._to_native()
        native.style = _core.OptionStyle.FLAGS
        return native


class ModelCsv(Csv):
    """Options that a model's YAML gave. Messages name its keys."""

    def _to_native(self) -> _core.CsvOptions:
        native = super()._to_native()
        native.style = _core.OptionStyle.YAML
        return native


class ScoredCsv(ModelCsv):
    """For rows to predict on. A row of nulls is kept, so that each score has its row's number."""

    def _to_native(self) -> _core.CsvOptions:
        native = super()._to_native()
        native.keep_row_numbers = True
        return native


@dataclass(frozen=True)
class Option:
    """One field of ``Csv``."""

    name: str
    default: Any
    kind: Kind
    description: str

    @property
    def nullable(self) -> bool:
        return self.default is None or self.kind is Kind.CHARACTER


OPTIONS = tuple(
    Option(each.name, each.default, **each.metadata) for each in dataclasses.fields(Csv)
)


def _character(name: str, value: object) -> str:
    if not isinstance(value, str) or len(value) != 1 or not value.isascii():
        raise ConfigError(f"{name} must be one ASCII character, not {value!r}.")
    return value


_CHECKS: dict[Kind, Callable[[str, object], object]] = {
    Kind.CHARACTER: _character,
    Kind.FLAG: _arguments.flag,
    Kind.COUNT: _arguments.integer,
    Kind.TEXT: _arguments.text,
    Kind.TEXTS: lambda name, values: tuple(_arguments.texts(name, values)),
}


def decoder_for(encoding: str) -> Callable[[bytes, bool], str] | None:
    """The decoder that the engine uses for one file; ``None`` for UTF-8, which it reads itself."""
    try:
        # Unlike codecs.lookup, this also refuses codecs that are not for text, such as "hex".
        "".encode(encoding)
    except (LookupError, ValueError):
        raise ConfigError(
            f"there is no encoding {encoding!r}. Use a name that Python's codecs module knows, "
            'such as "cp1252" or "shift_jis".'
        ) from None
    codec = codecs.lookup(encoding)
    return None if codec.name in ("utf-8", "utf-8-sig") else codec.incrementaldecoder().decode
