"""One process that serves: it loads the model, answers, follows new versions and drains."""

from __future__ import annotations

import asyncio
import atexit
import ctypes
import gc
import math
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import uvicorn

from headrace._serve.server.app import App
from headrace._serve.server.connection import Connection
from headrace._serve.server.metrics import Metrics
from headrace._serve.server.service import Routes, Service
from headrace._serve.server.settings import Settings
from headrace._serve.server.versions import Versions

# Longer than the 60 seconds of common load balancers, so that they close idle connections first.
_IDLE_SECONDS = 75
_SWEEP_SECONDS = 0.25
_M_ARENA_MAX = -8
# After a swap, for the requests that are still using the old model.
_RELEASE_SECONDS = 0.1
# At Python's default, parsing a body of many small lists is mostly spent collecting garbage.
_YOUNG_OBJECTS = 100_000
# For the requests in flight once the port is closed.
FINISH_SECONDS = 30


class _Server(uvicorn.Server):
    def __init__(self, service: Service, routes: Routes, on_ready: Callable[[str], None]) -> None:
        config = uvicorn.Config(
            App(service, routes),
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=FINISH_SECONDS,
        )
        super().__init__(config)
        self._service, self._on_ready = service, on_ready
        self._close_at = math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._sweep()
        self._on_ready(self._service.versions.current.name)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or time.monotonic() >= self._close_at

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Goes on answering for a moment, but not as ready, so that clients can move away."""
        self._service.is_draining = True
        self._close_at = min(
            self._close_at, time.monotonic() + self._service.settings.drain_seconds
        )

    def _sweep(self) -> None:
        """Ends the connections of slow clients, also while draining."""
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        for connection in list(self.server_state.connections):
            if isinstance(connection, Connection):
                connection.enforce_timeout(self._service.settings.limits.seconds)


def _use_one_malloc_arena() -> None:
    """glibc would keep the buffers of old models in an arena for each thread that used them."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def _release_memory() -> None:
    gc.collect()  # The traceback of a failure may hold an old model in a cycle.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def run_worker(
    settings: Settings,
    routes: Routes,
    listener: socket.socket,
    shared_folder: Path | None,
    on_ready: Callable[[str], None],
) -> None:
    """Serves until SIGTERM or SIGINT.

    Args:
        listener: Bound. It starts to listen once the model is loaded.
        shared_folder: With several workers, where they keep what they share.
        on_ready: Called with the version, once requests are being answered.
    """
    gc.freeze()  # Collections then pass over the imported modules.
    atexit.register(gc.unfreeze)
    versions = Versions(settings.folder, settings.threads, shared_folder)
    _use_one_malloc_arena()
    gc.set_threshold(_YOUNG_OBJECTS)
    service = Service(settings, versions, Metrics(shared_folder))
    service.metrics.record_versions(versions)
    stopped = threading.Event()

    def follow() -> None:
        while versions.follows and not stopped.wait(settings.poll_seconds):
            served = versions.current.name
            versions.poll()
            service.metrics.record_versions(versions)
            if versions.current.name != served and not stopped.wait(_RELEASE_SECONDS):
                _release_memory()

    follower = threading.Thread(target=follow, name="headrace-versions")
    follower.start()
    try:
        _Server(service, routes, on_ready).run([listener])
    finally:
        stopped.set()
        follower.join()
