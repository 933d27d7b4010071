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
    """How delimited text is written. An option that defaults to ``None`` is detected in each file.

    docs/text-files.md describes the options, and how each is detected.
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
