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
    serve = add_command(commands, "serve", "serve:serve", "answer HTTP requests with an export")
    serve.add_argument(
        "folder", metavar="FOLDER", help="an export, or exports in numbered folders; or its URI"
    )
    count = whole_number(1, 4096)
    for flag, kind, default, metavar, text in (
        ("--host", str, "127.0.0.1", "ADDRESS", "0.0.0.0 opens it to other machines"),
        ("--port", _port, 8000, "N", "0 takes a free one"),
        ("--name", _model_name, "model", "NAME", "the model's name under /v2"),
        ("--workers", count, 1, "N", "processes, which share the tables"),
        ("--threads", count, 1, "N", "for scoring one request"),
        ("--max-body-mib", count, 4, "N", "of a request, also once decompressed"),
        ("--max-rows", whole_number(1), 10_000, "N", "of a request"),
        ("--timeout", _seconds, 5, "SECONDS", "for a client to send a request or read an answer"),
        ("--drain", _seconds, 1, "SECONDS", "from SIGTERM until the port closes"),
    ):
        serve.add_argument(
            flag, type=kind, default=default, metavar=metavar, help=f"{text}; default: {default}"
        )
    serve.add_argument(
        "--poll",
        type=_seconds,
        metavar="SECONDS",
        help="between looks for a new version; default: 1, or 5 in an object store",
    )
    serve.add_argument(
        "--token-file",
        metavar="FILE",
        help="holds the bearer token to require; default: the variable HEADRACE_TOKEN, if set",
    )
