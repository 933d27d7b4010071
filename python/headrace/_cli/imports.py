"""Prepares a command's process for importing PyTorch."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """For importing modules, whose objects last as long as the process.

    The garbage collector would search PyTorch's several times during its import, and again and
    again while training.
    """
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
            # Extension modules report leaks if the exit cannot collect everything.
            atexit.register(gc.unfreeze)
        if was_enabled:
            gc.enable()


def spin_briefly() -> None:
    """PyTorch's idle threads spin for milliseconds, on cores that the loader or other jobs need."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
