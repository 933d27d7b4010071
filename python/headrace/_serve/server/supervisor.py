"""Binds the port, and runs one worker in this process or keeps several in others."""

from __future__ import annotations

import contextlib
import ipaddress
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn

from prometheus_client.multiprocess import mark_process_dead

from headrace._errors import ConfigError, Error, WorkerError
from headrace._serve.server.log import log
from headrace._serve.server.service import Routes
from headrace._serve.server.settings import Settings
from headrace._serve.server.worker import FINISH_SECONDS, run_worker

_RESTART_SECONDS = 1


def serve(settings: Settings, routes: Routes) -> None:
    """Prints the address once all workers answer, and returns after SIGTERM or SIGINT."""
    # The usual soft limit of 1,024 descriptors would let a few idle clients lock out the rest.
    with contextlib.suppress(OSError, ValueError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with _bind(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        if settings.token is None and not ipaddress.ip_address(host).is_loopback:
            log("Anybody who can reach this port can use the model. Set HEADRACE_TOKEN.")
        address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

        def announce(version: str) -> None:
            print(f"Serving version {version} at {address}", flush=True)

        previous = signal.signal(signal.SIGTERM, _exit)
        try:
            if settings.workers == 1:
                run_worker(settings, routes, listener, None, announce)
            else:
                with tempfile.TemporaryDirectory(prefix="headrace-serve-") as folder:
                    _supervise(settings, routes, listener, Path(folder), announce)
        finally:
            signal.signal(signal.SIGTERM, previous)


def _exit(*_: object) -> NoReturn:
    """Unlike the default action of a signal, this removes temporary files."""
    sys.exit(0)


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, kind))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}. Choose "
            "another --host or --port."
        ) from None
    return listener


class _Child:
    """A worker process. It reports once: its version when it is ready, or else its error."""

    def __init__(
        self, settings: Settings, routes: Routes, listener: socket.socket, folder: Path
    ) -> None:
        spawning = multiprocessing.get_context("spawn")
        self._reports, sender = spawning.Pipe(duplex=False)
        self.process = spawning.Process(
            target=_run_child, args=(settings, routes, listener, folder, sender)
        )
        self.process.start()
        sender.close()

    def await_version(self) -> str:
        try:
            with self._reports:
                report = self._reports.recv()
        except EOFError:
            raise WorkerError("a worker ended before it was ready.") from None
        if isinstance(report, Exception):
            raise report
        return str(report)


def _supervise(
    settings: Settings,
    routes: Routes,
    listener: socket.socket,
    folder: Path,
    announce: Callable[[str], None],
) -> None:
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
    interrupt = signal.signal(signal.SIGINT, _exit)
    children: list[_Child] = []
    try:
        children.extend(_Child(settings, routes, listener, folder) for _ in range(settings.workers))
        announce(min((child.await_version() for child in children), key=int))
        while True:
            wait([child.process.sentinel for child in children])
            ended = [child for child in children if not child.process.is_alive()]
            for child in ended:
                log(f"Worker {child.process.pid} ended with status {child.process.exitcode}.")
                mark_process_dead(child.process.pid, str(folder))
                children.remove(child)
            for _ in ended:
                time.sleep(_RESTART_SECONDS)
                children.append(_Child(settings, routes, listener, folder))
                try:
                    log(f"A new worker serves version {children[-1].await_version()}.")
                except Error as error:
                    log(f"A new worker could not start: {error}")
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        listener.close()
        _stop(children, settings.drain_seconds + FINISH_SECONDS + 1)
        signal.signal(signal.SIGINT, interrupt)
        del os.environ["PROMETHEUS_MULTIPROC_DIR"]


def _stop(children: list[_Child], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for child in children:
        child.process.terminate()
    for child in children:
        child.process.join(max(deadline - time.monotonic(), 0))
        child.process.kill()
        child.process.join()


def _run_child(
    settings: Settings, routes: Routes, listener: socket.socket, folder: Path, reports: Connection
) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None

    def end_with_parent() -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(settings.drain_seconds + FINISH_SECONDS + 1)
        os._exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _exit)
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        run_worker(settings, routes, listener, folder, reports.send)
    except (Error, ModuleNotFoundError) as error:
        reports.send(error)
    finally:
        if not parent.is_alive():
            shutil.rmtree(folder, ignore_errors=True)
