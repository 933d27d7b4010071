"""Starts workers on this machine, ends all when one fails, and starts them again."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from headrace import _core
from headrace._distributed.failures import timeout
from headrace._distributed.place import world_size
from headrace._distributed.signals import deferred_signals
from headrace._errors import ConfigError

# For the worker at fault to give its reason, after another has complained of losing it.
_GRACE_SECONDS = 2


class Outcome(NamedTuple):
    status: int
    message: str = ""


def launch(arguments: Sequence[str], workers: int, max_restarts: int = 0) -> Outcome:
    """Runs ``python ARGUMENT...`` on each worker. Bad usage, status 2, is never tried again."""
    if world_size() > 1:
        raise ConfigError("this process is already one of several workers. Leave out --workers.")
    restarts = 0
    while True:
        with (
            deferred_signals(counts=True) as signals,
            tempfile.TemporaryDirectory(prefix="headrace-") as folder,
        ):
            outcome = _run(arguments, workers, restarts, Path(folder), signals)
        if outcome.status in (0, 2) or signals or restarts == max_restarts:
            return outcome
        restarts += 1
        print(
            f"headrace: {outcome.message}\nStarting again ({restarts} of {max_restarts}).",
            file=sys.stderr,
            flush=True,
        )


def _run(
    arguments: Sequence[str], workers: int, restarts: int, folder: Path, signals: list[int]
) -> Outcome:
    processes: list[subprocess.Popen[bytes]] = []
    command = [
        sys.executable,
        "-m",
        "headrace._distributed.worker",
        str(folder),
        str(os.getpid()),
        *arguments,
    ]
    try:
        with socket.create_server(("127.0.0.1", 0), backlog=4 * workers) as listener:
            port = listener.getsockname()[1]
            for rank in range(workers):
                environment = _environment(rank, workers, port, restarts)
                # In its own session, each gets Ctrl-C only once, and ends with its children.
                processes.append(
                    subprocess.Popen(
                        command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
                    )
                )
            store = _host_store(listener, port)
        outcome = _watch(processes, folder, signals)
        del store
        return outcome
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in processes:
            process.wait()


def _host_store(listener: socket.socket, port: int) -> object:
    """On a socket of our own, because PyTorch's would listen on every interface."""
    # Importing this first gives the message that says how to install PyTorch.
    import headrace._distributed.gloo  # noqa: F401

    # isort: split
    from torch.distributed import TCPStore

    return TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        timeout=timeout(),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _environment(rank: int, workers: int, port: int, restarts: int) -> dict[str, str]:
    settings = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": workers,
        "LOCAL_WORLD_SIZE": workers,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": restarts,
    }
    defaults = {
        "OMP_NUM_THREADS": str(max(_core.default_threads() // workers, 1)),
        # glibc would give each step's tensors back to the system, and fault them in again.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    }
    return defaults | dict(os.environ) | {name: str(value) for name, value in settings.items()}


def _status(process: subprocess.Popen[bytes]) -> int | None:
    """Like ``poll()``, but leaves the process unreaped, so that its id stays ours to signal."""
    ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _watch(
    processes: Sequence[subprocess.Popen[bytes]], folder: Path, signals: list[int]
) -> Outcome:
    forwarded, deadline = False, None
    while True:
        if len(signals) > 1:
            return Outcome(1, "interrupted again, so nothing more was saved.")
        if signals and not forwarded:
            for process in processes:
                os.kill(process.pid, signals[0])
            forwarded = True
        statuses = list(map(_status, processes))
        if all(status == 0 for status in statuses):
            return Outcome(0)
        if any(statuses):
            deadline = deadline or time.monotonic() + _GRACE_SECONDS
            outcome, is_echo = _first_cause(statuses, folder)
            if not is_echo or None not in statuses or time.monotonic() > deadline:
                return outcome
        time.sleep(0.02)


def _first_cause(statuses: Sequence[int | None], folder: Path) -> tuple[Outcome, bool]:
    """And whether that is no more than a complaint about another worker."""
    causes = []
    for rank, status in enumerate(statuses):
        if (folder / str(rank)).exists():
            failure = json.loads((folder / str(rank)).read_text())
            causes.append(
                (failure["echo"], failure["time"], Outcome(failure["status"], failure["message"]))
            )
        elif status and status < 0:
            hint = " Was the machine out of memory?" if status == -signal.SIGKILL else ""
            causes.append(
                (
                    False,
                    0,
                    Outcome(
                        1,
                        f"worker {rank} was ended by a signal: {signal.strsignal(-status)}.{hint}",
                    ),
                )
            )
        elif status:
            causes.append(
                (False, 0, Outcome(status, f"worker {rank} exited with status {status}."))
            )
    is_echo, _, outcome = min(causes)
    if is_echo and 0 in statuses:
        outcome = Outcome(
            1,
            f"worker {statuses.index(0)} finished while others still needed it. {outcome.message}",
        )
    return outcome, is_echo
