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
        commands, "prepare", "prepare:prepare", "turn an event log into rows to train on"
    )
    add_list(prepare, "--events", "SOURCE", SOURCE_HELP, required=True)
    for flag, text in (
        ("--user", "who acted"),
        ("--item", "on what"),
        ("--time", "when: a time, or any number that orders a user's events"),
    ):
        prepare.add_argument(flag, required=True, metavar="COLUMN", help=text)
    prepare.add_argument("--output", required=True, metavar="FOLDER", help="a new folder or URI")
    prepare.add_argument(
        "--split",
        nargs="+",
        default=["last"],
        metavar="TIME",
        help="`last` (the default) holds out each user's last two events; or the two times at "
        "which validation and test start",
    )
    add_list(prepare, "--join", "SOURCE:KEY", "side tables, each with one row for a key")
    add_list(prepare, "--ignore", "COLUMN", "columns to leave out of every source")
    prepare.add_argument(
        "--negatives",
        type=_up_to(0, _MAX_NEGATIVES),
        default=0,
        metavar="N",
        help="sampled rows for each event, and a column `label`",
    )
    add_list(
        prepare,
        "--context",
        "COLUMN",
        "with --negatives: the events' columns to keep, which must not depend on the item",
    )
    prepare.add_argument(
        "--max-history",
        type=_up_to(1, _MAX_HISTORY),
        default=50,
        metavar="N",
        help="the latest items that a history keeps; default: 50",
    )
    prepare.add_argument("--seed", type=whole_number(0), default=0, metavar="N", help="default: 0")
    prepare.add_argument(
        "--memory-limit",
        default="2GiB",
        metavar="SIZE",
        help="for sorting and joining, which spill to disk beyond it; default: 2GiB",
    )
    prepare.add_argument(
        "--threads", type=_up_to(1, 4096), metavar="N", help="default: one for each core"
    )
    add_text_options(prepare)
