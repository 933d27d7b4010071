"""What the parsers of all commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

SOURCE_HELP = "files, folders, globs or URIs"
JSON_HELP = "print the result as JSON, and nothing else"
PRESET_HELP = "name the columns of headerless files that have this well-known layout"


def whole_number(lowest: int, highest: int = 2**63 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.removeprefix("-").isdecimal() or not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} up.")
        return int(text)

    return parse


def add_command(
    commands: Any, name: str, runner: str, summary: str, details: str = ""
) -> argparse.ArgumentParser:
    """The list of commands shows ``summary``. The command's own help adds ``details``."""
    description = f"{summary[0].upper()}{summary[1:]}. {details}".rstrip()
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=description
    )
    parser.set_defaults(runner=runner)
    return parser


def add_list(parser: Any, option: str, metavar: str, text: str, *, required: bool = False) -> None:
    parser.add_argument(
        option,
        nargs="+",
        action="extend",
        default=[],
        required=required,
        metavar=metavar,
        help=text,
    )


def add_output(parser: argparse.ArgumentParser, metavar: str) -> None:
    """For a command that writes one file."""
    parser.add_argument(
        "--output", required=True, metavar=metavar, help="the file to write: a path or a URI"
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the output if it exists, unless it is an input",
    )
