"""The arguments of ``headrace prepare``."""

from __future__ import annotations

import argparse
from typing import Any

from headrace._cli.flags import SOURCE_HELP, add_command, add_list, whole_number
from headrace._cli.text_options import add_text_options

_MAX_NEGATIVES = 10_000
_MAX_HISTORY = 100_000


def _up_to(lowest: int, highest: int) -> Any:
    def parse(text: str) -> int:
        if (number := whole_number(lowest)(text)) > highest:
            raise argparse.ArgumentTypeError(f"{text} is above the limit of {highest:,}.")
        return number

    return parse


def add_prepare_command(commands: Any) -> None:
    prepare = add_command(
        commands,
        "prepare",
        "prepare:prepare",
        "turn an event log into rows to train on",
        "Each row gets the user's history of earlier items. The output holds the folders "
        "train, validation, test and items.",
    )
    add_list(prepare, "--events", "SOURCE", f"the event log: {SOURCE_HELP}", required=True)
    for flag, text in (
        ("--user", "the events' column of user ids"),
        ("--item", "the events' column of item ids"),
        ("--time", "the events' column of times, or of any numbers that order them"),
    ):
        prepare.add_argument(flag, required=True, metavar="COLUMN", help=text)
    prepare.add_argument(
        "--output", required=True, metavar="FOLDER", help="a new folder or URI for the rows"
    )
    prepare.add_argument(
        "--split",
        nargs="+",
        default=["last"],
        metavar="TIME",
        help="the two times at which the validation and the test rows start, or `last`, which "
        "holds out each user's last two events; default: last",
    )
    add_list(
        prepare,
        "--join",
        "SOURCE:KEY",
        "tables of attributes to join to the events on the column KEY, such as "
        "items.csv:item_id; each has one row per key",
    )
    add_list(prepare, "--ignore", "COLUMN", "columns to leave out of every source")
    prepare.add_argument(
        "--negatives",
        type=_up_to(0, _MAX_NEGATIVES),
        default=0,
        metavar="N",
        help="add this many rows with a sampled item for each event, and a column `label` that "
        "is 1 for events and 0 for these; up to 10,000; default: 0",
    )
    add_list(
        prepare,
        "--context",
        "COLUMN",
        "with --negatives, the events' other columns to keep, which must not depend on the "
        "item; default: none",
    )
    prepare.add_argument(
        "--max-history",
        type=_up_to(1, _MAX_HISTORY),
        default=50,
        metavar="N",
        help="keep this many of the latest items in a history, up to 100,000; default: 50",
    )
    prepare.add_argument(
        "--seed",
        type=whole_number(0),
        default=0,
        metavar="N",
        help="the seed of the negatives and of the order of the rows; default: 0",
    )
    prepare.add_argument(
        "--memory-limit",
        default="2GiB",
        metavar="SIZE",
        help="the memory for sorting and joining, which spill to disk beyond it; at least "
        "128MiB; default: 2GiB",
    )
    prepare.add_argument(
        "--threads",
        type=_up_to(1, 4096),
        metavar="N",
        help="the threads for sorting and joining, at most one per 128MiB of --memory-limit; "
        "default: one per core",
    )
    add_text_options(prepare)
