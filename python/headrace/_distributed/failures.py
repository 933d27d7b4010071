"""How long a worker waits for the others, and what it says when they fail."""

from __future__ import annotations

import contextlib
import math
import os
from datetime import timedelta

from headrace._distributed.place import place
from headrace._errors import ConfigError, WorkerError


def timeout() -> timedelta:
    text = os.environ.get("HEADRACE_TIMEOUT", "300")
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return timedelta(seconds=float(text))
    raise ConfigError(f"HEADRACE_TIMEOUT must be a number of seconds, not {text!r}.")


def waited_in_vain(phase: str) -> WorkerError:
    return WorkerError(
        f"worker {place()[0]} waited {timeout().total_seconds():g} seconds for the others "
        f"in {phase}. One is frozen or unreachable, or has skipped a call that all must make. "
        "If it is only slow, raise HEADRACE_TIMEOUT."
    )


def lost_a_worker(phase: str) -> WorkerError:
    return WorkerError(
        f"worker {place()[0]} lost another worker in {phase}. That one has ended or failed."
    )
