"""The flags that describe text files: one for each option of ``hr.Csv``, and ``--preset``."""

from __future__ import annotations

import argparse
from typing import Any

from headrace._cli.flags import PRESET_HELP
from headrace._data.csv import OPTIONS, Csv, FlagCsv, Kind
from headrace._data.presets import PRESETS


def _character(text: str) -> str | None:
    return text.replace(r"\t", "\t") or None


_PARSING: dict[Kind, dict[str, Any]] = {
    Kind.CHARACTER: {"type": _character, "metavar": "CHARACTER"},
    Kind.FLAG: {"action": argparse.BooleanOptionalAction},
    Kind.COUNT: {"type": int, "metavar": "N"},
    Kind.TEXT: {"metavar": "NAME"},
    Kind.TEXTS: {"nargs": "+", "metavar": "TEXT"},
}


def _default_note(default: object) -> str:
    if default is False:
        return "; default: no"
    return f"; default: {default}" if default else ""


def add_text_options(parser: argparse.ArgumentParser, *, over_model: bool = False) -> None:
    """With ``over_model``, the arguments hold only the options that were given."""
    otherwise = "is as in training" if over_model else "is detected in each file"
    group = parser.add_argument_group(
        "text files",
        f"How CSV and TSV files are written. By default, the layout {otherwise}. "
        r"Write a tab as \t, and turn quoting off with --quote ''.",
    )
    if not over_model:
        group.add_argument("--preset", choices=list(PRESETS), help=PRESET_HELP)
    for option in OPTIONS:
        group.add_argument(
            f"--{option.name.replace('_', '-')}",
            default=argparse.SUPPRESS if over_model else option.default,
            help=option.description + ("" if over_model else _default_note(option.default)),
            **_PARSING[option.kind],
        )


def text_options(arguments: argparse.Namespace) -> Csv:
    given = {option.name: getattr(arguments, option.name) for option in OPTIONS}
    if arguments.preset and not given["names"]:
        given["names"] = PRESETS[arguments.preset].names
    return FlagCsv(**given)
