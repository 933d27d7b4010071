"""The arguments of ``headrace recommend`` and ``headrace items``."""

from __future__ import annotations

from argparse import ArgumentParser
from typing import Any

from headrace._cli.flags import add_command, add_list, add_output, whole_number


def add_retrieval_commands(commands: Any) -> ArgumentParser:
    """Returns the parser of ``recommend``, to which the caller adds the flags for its input."""
    recommend = add_command(
        commands,
        "recommend",
        "recommend:recommend",
        "find the top items for each row with a retrieval model",
        "The output has a list of items and a list of scores for each input row, in input order.",
    )
    items = add_command(
        commands,
        "items",
        "recommend:write_items",
        "write a retrieval model's item vectors to Parquet",
        "The output has each item, its count in training and its vector, for a search by "
        "inner product.",
    )
    for parser in (recommend, items):
        parser.add_argument(
            "model", metavar="MODEL", help="a run that was trained with --target, or its export"
        )
        add_output(parser, "FILE.parquet")
    recommend.add_argument(
        "--k",
        type=whole_number(1),
        default=10,
        metavar="N",
        help="the number of items for each row, up to 1000; default: 10",
    )
    add_list(recommend, "--keep", "COLUMN", "input columns to copy to the output")
    recommend.add_argument(
        "--allow-seen",
        action="store_true",
        help="also recommend items that are in the row's history",
    )
    recommend.add_argument(
        "--exact",
        action="store_true",
        help="score every item; by default, 100,000 items or more are searched through an "
        "approximate index",
    )
    return recommend
