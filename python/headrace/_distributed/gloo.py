"""Connects the workers through ``torch.distributed``."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace._distributed.failures import lost_a_worker, timeout, waited_in_vain
from headrace._distributed.place import place, running_group
from headrace._distributed.shutdown import close_at_exit
from headrace._errors import ConfigError, WorkerError

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "several workers need PyTorch. Install it with: pip install 'headrace[torch]'", name="torch"
    )

import torch
import torch.distributed as dist


@contextlib.contextmanager
def _peers_may_fail(phase: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Gloo has the second wording for a collective beside the one whose time ran out.
        if any(words in str(error).lower() for words in ("timed out", "timeout caused")):
            raise waited_in_vain(phase) from error
        raise lost_a_worker(phase) from error


class Transport:
    """One ordered stream of collectives."""

    def __init__(self, backend: Any) -> None:
        self._open_backend = backend

    def close(self) -> None:
        """Drops the only reference to the backend.

        Gloo's destructor releases the GIL, finishes what was started, and joins its threads.
        """
        self._open_backend = None

    @property
    def _backend(self) -> Any:
        if self._open_backend is None:
            raise WorkerError(
                "the workers have disconnected, because the program is ending. Register an exit "
                "handler that needs them after importing headrace."
            )
        return self._open_backend

    def all_to_all(
        self, phase: str, data: NDArray[np.uint8], sizes: Sequence[int], expected: Sequence[int]
    ) -> NDArray[np.uint8]:
        return self.all_to_all_tensors(phase, torch.from_numpy(data), sizes, expected).numpy()

    def all_to_all_tensors(
        self, phase: str, data: torch.Tensor, sizes: Sequence[int], expected: Sequence[int]
    ) -> torch.Tensor:
        received = data.new_empty(sum(expected))
        with _peers_may_fail(phase):
            self._backend.alltoall_base(
                received, data, list(expected), list(sizes), dist.AllToAllOptions()
            ).wait()
        return received

    def broadcast(self, phase: str, data: NDArray[np.uint8]) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        with _peers_may_fail(phase):
            self._backend.broadcast([torch.from_numpy(data)], options).wait()

    def start_sum(self, tensor: torch.Tensor) -> Any:
        with _peers_may_fail("the dense gradients"):
            return self._backend.allreduce([tensor])

    def finish_sum(self, work: Any) -> None:
        with _peers_may_fail("the dense gradients"):
            work.wait()


class Connector:
    """Makes transports of Headrace's own, so that the program's collectives never meet ours."""

    def __init__(self) -> None:
        self._rank, self._size = place()
        self._has_program_group = running_group() is not None
        self._store = self._program_store() if self._has_program_group else self._find_store()

    def connect(self, name: str, backend: str = "gloo") -> Transport:
        try:
            store = dist.PrefixStore(name, self._store)
            if backend == "nccl":
                return Transport(self._connect_nccl(store))
            # A group from `new_group` would stay in PyTorch's registry, and so could not be closed.
            transport = Transport(dist.ProcessGroupGloo(store, self._rank, self._size, timeout()))
        except RuntimeError as error:
            raise WorkerError(
                f"worker {self._rank} cannot connect to all {self._size} workers: "
                f"{str(error).splitlines()[0]} "
                "Check that all have started with the same WORLD_SIZE, and set "
                "GLOO_SOCKET_IFNAME to the "
                "network interface on which they reach each other."
            ) from error
        close_at_exit(transport)
        return transport

    def _connect_nccl(self, store: Any) -> Any:
        if self._has_program_group:
            # The program's destroy_process_group() then shuts this down with its own groups.
            return dist.new_group(backend="nccl", timeout=timeout())
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout()
        return dist.ProcessGroupNCCL(store, self._rank, self._size, options)

    def _program_store(self) -> Any:
        """A part of the store through which the program's own process group met."""
        world = dist.group.WORLD
        assert world is not None
        try:
            return self._for_this_attempt(world.get_group_store())
        except (TimeoutError, RuntimeError) as error:
            raise WorkerError(
                f"worker {self._rank} cannot meet the others through the program's process group: "
                f"{str(error).splitlines()[0]}. All workers must make the same calls to Headrace."
            ) from error

    def _for_this_attempt(self, store: Any) -> Any:
        attempt = _agree_on_attempt(dist.PrefixStore("headrace", store), self._rank, self._size)
        return dist.PrefixStore(f"headrace/{attempt}", store)

    def _find_store(self) -> Any:
        host, port = os.environ["MASTER_ADDR"], os.environ.get("MASTER_PORT", "")
        if not port.isdecimal():
            raise ConfigError(f"MASTER_PORT must be a port number, not {port!r}.")
        try:
            if self._rank > 0:
                _wait_until_open(host, int(port))
            store, _, _ = next(dist.rendezvous("env://", self._rank, self._size, timeout=timeout()))
            return self._for_this_attempt(store)
        except (OSError, RuntimeError) as error:
            raise WorkerError(
                f"worker {self._rank} cannot meet the others at {host}:{port}: "
                f"{str(error).splitlines()[0]}. "
                "Check MASTER_ADDR, MASTER_PORT and WORLD_SIZE, and that no firewall is in between."
            ) from error


def _agree_on_attempt(store: Any, rank: int, size: int) -> int:
    """A number that the live workers share, and that no earlier attempt has used in ``store``.

    The store may outlive a restart, and each machine counts restarts for itself. So every worker
    draws a new ticket, and the first answers the others' tickets with its own until all confirm.
    """
    ticket = int(store.add("tickets", 1))
    if rank > 0:
        store.set(f"ticket/{rank}", str(ticket))
        store.wait([f"answer/{ticket}"], timeout())
        attempt = int(store.get(f"answer/{ticket}"))
        store.set(f"confirmed/{attempt}/{rank}", "1")
        return attempt
    deadline, missing = time.monotonic() + timeout().total_seconds(), list(range(1, size))
    while missing := [each for each in missing if not store.check([f"confirmed/{ticket}/{each}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"worker {missing[0]} has not come")
        for each in missing:
            if store.check([f"ticket/{each}"]):
                store.set(f"answer/{int(store.get(f'ticket/{each}'))}", str(ticket))
        time.sleep(0.01)
    return ticket


def _wait_until_open(host: str, port: int) -> None:
    """PyTorch's own attempts outlast the timeout, and bury the cause in stack traces."""
    deadline = time.monotonic() + timeout().total_seconds()
    while True:
        try:
            socket.create_connection((host, port), timeout().total_seconds()).close()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        else:
            return
