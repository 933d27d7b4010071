"""The arguments of ``headrace demo``."""

from __future__ import annotations

from typing import Any

from headrace._cli.flags import add_command, whole_number


def add_demo_command(commands: Any) -> None:
    demo = add_command(commands, "demo", "demo:demo", "train and serve models on synthetic data")
    demo.add_argument(
        "--output",
        metavar="FOLDER",
        help="a new folder or URI for the data and the models; default: a new folder in TMPDIR",
    )
    demo.add_argument(
        "--data-only",
        action="store_true",
        help="only write the sample files that the manual's examples read; needs --output",
    )
    demo.add_argument(
        "--seed",
        type=whole_number(0),
        default=0,
        metavar="N",
        help="for the data and the training; default: 0",
    )
