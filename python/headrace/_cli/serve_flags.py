"""The arguments of ``headrace serve``."""

from __future__ import annotations

import argparse
import contextlib
import re
from typing import Any

from headrace._cli.flags import add_command, whole_number

_MAX_SECONDS = 86_400


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _MAX_SECONDS:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, up to {_MAX_SECONDS}.")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535.")
    return int(text)


def _model_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not made of letters, digits, _, . and -.")
    return text


def add_serve_command(commands: Any) -> None:
    serve = add_command(
        commands,
        "serve",
        "serve:serve",
        "serve an exported model over HTTP",
        "It answers JSON requests and the Open Inference Protocol, and loads new versions "
        "as they appear.",
    )
    serve.add_argument(
        "folder",
        metavar="FOLDER",
        help="an export, or a folder of exports named 1, 2 and so on, of which the highest is "
        "served; a path or a URI",
    )
    count = whole_number(1, 4096)
    for flag, kind, default, metavar, text in (
        (
            "--host",
            str,
            "127.0.0.1",
            "ADDRESS",
            "the address to listen on; 0.0.0.0 opens the server to other machines",
        ),
        ("--port", _port, 8000, "N", "the port to listen on; 0 takes a free one"),
        ("--name", _model_name, "model", "NAME", "the model's name in the routes under /v2/models"),
        (
            "--workers",
            count,
            1,
            "N",
            "the number of server processes, which share the tables' memory",
        ),
        ("--threads", count, 1, "N", "the number of threads that score one request"),
        (
            "--max-body-mib",
            count,
            4,
            "N",
            "the largest request body in MiB, also after decompression",
        ),
        ("--max-rows", whole_number(1), 10_000, "N", "the most rows that a request may have"),
        (
            "--timeout",
            _seconds,
            5,
            "SECONDS",
            "how long a client may take to send a request or to read an answer",
        ),
        ("--drain", _seconds, 1, "SECONDS", "how long the port stays open after SIGTERM"),
    ):
        serve.add_argument(
            flag, type=kind, default=default, metavar=metavar, help=f"{text}; default: {default}"
        )
    serve.add_argument(
        "--poll",
        type=_seconds,
        metavar="SECONDS",
        help="the time between checks for a new version; default: 1, or 5 in an object store",
    )
    serve.add_argument(
        "--token-file",
        metavar="FILE",
        help="a file with the bearer token that requests must carry; default: the environment "
        "variable HEADRACE_TOKEN, or no token if that is not set",
    )
