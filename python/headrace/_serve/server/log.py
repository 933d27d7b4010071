"""The server's log, on standard error."""

from __future__ import annotations

import contextlib
import os
import sys
import time

from headrace._train.terminal import printable


def log(message: str) -> None:
    """Writes one line, whatever the message holds. A full or closed log does not stop serving."""
    line = printable(message).replace("\n", "\\n")
    with contextlib.suppress(OSError):
        sys.stderr.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} [{os.getpid()}] {line}\n")
        sys.stderr.flush()
