"""The arguments of ``headrace recommend`` and ``headrace items``."""

from __future__ import annotations

from argparse import ArgumentParser
from typing import Any

from headrace._cli.flags import add_command, add_list, add_output, whole_number


def add_retrieval_commands(commands: Any) -> ArgumentParser:
    """Gives the parser of ``recommend``, which also takes the flags that ``predict`` reads by."""
    recommend = add_command(
        commands, "recommend", "recommend:recommend", "find each row's best items, in input order"
    )
    items = add_command(commands, "items", "recommend:write_items", "write the items' vectors")
    for parser in (recommend, items):
        parser.add_argument("model", metavar="MODEL", help="a retrieval run or its export")
        add_output(parser, "FILE.parquet")
    recommend.add_argument(
        "--k", type=whole_number(1), default=10, metavar="N", help="up to 1000; default: 10"
    )
    add_list(recommend, "--keep", "COLUMN", "columns to copy beside the items")
    recommend.add_argument(
        "--allow-seen", action="store_true", help="also give the items of the row's history"
    )
    recommend.add_argument(
        "--exact", action="store_true", help="score every item, however many there are"
    )
    return recommend
