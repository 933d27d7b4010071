"""Closes the workers' connections before Python shuts down.

A thread of Gloo takes the GIL to release the tensors of a finished collective. If the interpreter
has begun to shut down by then, the process aborts. Closing a connection joins its threads.
"""

from __future__ import annotations

import atexit
import os
import weakref
from typing import Protocol


class Closable(Protocol):
    def close(self) -> None: ...


# Each connection with the process that made it, in the order of connecting.
_open: weakref.WeakKeyDictionary[Closable, int] = weakref.WeakKeyDictionary()


def close_at_exit(connection: Closable) -> None:
    _open[connection] = os.getpid()


@atexit.register
def _close_all() -> None:
    # All workers close in one order, so that none waits in a collective for one that waits for it.
    for connection, process in list(_open.items()):
        # A forked child has none of the threads.
        if process == os.getpid():
            connection.close()
