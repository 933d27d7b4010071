"""Makes the imports of a command quicker."""

from __future__ import annotations

import atexit
import contextlib
import gc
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
