"""The arguments of ``headrace inspect`` and ``headrace convert``."""

from __future__ import annotations

from typing import Any

from headrace._cli.flags import (
    JSON_HELP,
    SOURCE_HELP,
    add_command,
    add_list,
    add_output,
    whole_number,
)
from headrace._cli.text_options import add_text_options


def add_data_commands(commands: Any) -> None:
    inspect = add_command(
        commands,
        "inspect",
        "inspect:inspect",
        "describe the columns of data files",
        "It shows types, null rates, distinct counts, list lengths and the drift between files.",
    )
    convert = add_command(
        commands,
        "convert",
        "convert:convert",
        "convert CSV, ORC or Parquet files to one Parquet file",
    )
    for parser in (inspect, convert):
        which = parser.add_mutually_exclusive_group(required=True)
        which.add_argument(
            "sources", nargs="*", default=[], metavar="SOURCE", help=f"the data: {SOURCE_HELP}"
        )
        add_list(which, "--data", "SOURCE", "another way to give SOURCE")
        add_text_options(parser)
    inspect.add_argument(
        "--rows",
        type=whole_number(0),
        default=10**6,
        metavar="N",
        help="the number of rows to sample; default: 1000000",
    )
    inspect.add_argument("--all", action="store_true", help="read every row, not a sample")
    inspect.add_argument("--json", action="store_true", help=JSON_HELP)
    add_output(convert, "FILE.parquet")
    add_list(
        convert,
        "--text",
        "COLUMN",
        "columns of a text file to keep as text, even if they look like numbers or times",
    )
