"""`headrace serve` on loopback, beside itself answering a constant: `[speed|pause|memory]...`.

The models are trained once on synthetic data, and kept beside the workloads.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import re
import selectors
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from headrace._cli.main import _parser
from headrace._cli.serve import settings_of
from headrace._serve.server.messages import Request, Response
from headrace._serve.server.routes import all_routes
from headrace._serve.server.service import Route, Service
from headrace._serve.server.worker import run_worker
from headrace._train.synthetic import click_log
from workloads import make

CONNECTIONS = 8
ROUNDS = 5
ROUND_SECONDS = 0.5
CANDIDATES = 200
SWAPS, REQUESTS_PER_SWAP = 50, 2000
_LENGTH = re.compile(rb"content-length: (\d+)\r\n")


def exported(name: str, data: Path, *flags: str) -> Path:
    folder = data.parent.parent / f"served-{name}"
    if not folder.exists():
        with tempfile.TemporaryDirectory() as temporary:
            run = Path(temporary, "run")
            for words in (
                ["train", "--data", data, "--epochs", 1, "--output", run, *flags],
                ["export", run, "--output", folder],
            ):
                command = [sys.executable, "-m", "headrace", *map(str, words)]
                subprocess.run(command, check=True, capture_output=True)
    return folder


def models() -> dict[str, tuple[Path, list[dict[str, Any]], list[str]]]:
    """Each one's export, some rows, and the columns that differ between candidates."""
    criteo = make("criteo", 0.1)[0]
    clicks = criteo.parent.parent / "click-log" / "clicks.parquet"
    if not clicks.exists():
        clicks.parent.mkdir(exist_ok=True)
        pq.write_table(click_log(100_000, seed=0)[0], clicks)
    wide = pq.read_table(criteo).drop_columns("label")[:2000]
    return {
        "DeepFM, 5 columns": (
            exported("deepfm", clicks, "--label", "click"),
            pq.read_table(clicks).drop_columns("click")[:2000].to_pylist(),
            ["item_id", "price"],
        ),
        "DLRM, 39 columns": (
            exported("dlrm", criteo, "--label", "label", "--model", "dlrm"),
            wide.to_pylist(),
            wide.column_names[-10:],
        ),
    }


async def _constant(service: Service, request: Request) -> Response:
    return Response(b'{"scores":{"click":[0.5]},"version":"1"}')


def _serve(folder: Path, listener: socket.socket, ready: Connection) -> None:
    os.environ.pop("HEADRACE_TOKEN", None)
    settings = settings_of(_parser().parse_args(["serve", str(folder), "--poll", "0.1"]))
    routes = {**all_routes(settings.name), "/constant": Route("constant", "POST", _constant)}
    run_worker(settings, routes, listener, None, ready.send)


@contextlib.contextmanager
def server(folder: Path) -> Iterator[tuple[int, int]]:
    """The port and the process id of one worker, which also has the route /constant."""
    spawning = multiprocessing.get_context("spawn")
    ready, sender = spawning.Pipe(duplex=False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = spawning.Process(target=_serve, args=(folder, listener, sender))
        process.start()
        sender.close()
        try:
            ready.recv()
            yield listener.getsockname()[1], process.pid or 0
        finally:
            process.terminate()
            process.join()


def request_to(path: str, content: object) -> bytes:
    body = json.dumps(content).encode()
    return f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def answers(port: int, requests: list[bytes], connections: int) -> Iterator[tuple[float, bytes]]:
    """Latencies and responses, without end. Each connection has one request in flight."""
    waiting = itertools.cycle(requests)
    sent_at, received = {}, {}

    def send(client: socket.socket) -> None:
        sent_at[client], received[client] = time.perf_counter(), b""
        client.sendall(next(waiting))

    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(connections):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(client, selectors.EVENT_READ, client)
            send(client)
        while True:
            for key, _ in selector.select():
                received[key.data] += (piece := key.data.recv(1 << 16))
                head, _, body = received[key.data].partition(b"\r\n\r\n")
                length = _LENGTH.search(head + b"\r\n")
                if not piece or not head.startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(f"a request failed: {received[key.data]!r}")
                if length and len(body) == int(length[1]):
                    latency = time.perf_counter() - sent_at[key.data]
                    send(key.data)
                    yield latency, body


def timed(port: int, requests: list[bytes], connections: int) -> list[float]:
    end, latencies = time.perf_counter() + ROUND_SECONDS, []
    for latency, _ in answers(port, requests, connections):
        latencies.append(latency)
        if time.perf_counter() > end:
            break
    return latencies


def cases(rows: list[dict[str, Any]], own: list[str]) -> dict[str, list[bytes]]:
    rankings = [
        {
            "rows": [{name: row[name] for name in own} for row in rows[start : start + CANDIDATES]],
            "context": {name: value for name, value in rows[start].items() if name not in own},
        }
        for start in range(0, len(rows), CANDIDATES)
    ]
    return {
        "constant": [request_to("/constant", {"rows": [row]}) for row in rows],
        "1 row": [request_to("/predict", {"rows": [row]}) for row in rows],
        f"{CANDIDATES} candidates": list(map(functools.partial(request_to, "/predict"), rankings)),
    }


def speed() -> None:
    for model, (export, rows, own) in models().items():
        requests = cases(rows, own)
        rates: dict[str, list[float]] = {name: [] for name in requests}
        alone: dict[str, list[float]] = {name: [] for name in requests}
        with server(export) as (port, _):
            for _, name in itertools.product(range(ROUNDS + 1), requests):
                rates[name].append(len(timed(port, requests[name], CONNECTIONS)) / ROUND_SECONDS)
                alone[name] += timed(port, requests[name], 1)
        medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
        for name, rate in medians.items():
            median, tail = np.percentile(alone[name], [50, 99]) * 1e3
            print(
                f"{model}, {name}: {rate:,.0f} requests/s, {rate / medians['constant']:.2f}x the "
                f"constant; alone, median {median:.2f} ms and 99th percentile {tail:.2f} ms",
                flush=True,
            )


def pause() -> None:
    """How long a health check waits while the largest requests are answered."""
    export, rows, _ = models()["DLRM, 39 columns"]
    health = [b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"]
    largest = {
        "6,000 rows": {"rows": rows * 3},
        "a million empty lists": {"rows": [rows[0] | {"unread": [[]] * 10**6}]},
    }
    with server(export) as (port, _), ThreadPoolExecutor(1) as pool:
        for name, content in largest.items():
            request = request_to("/predict", content)
            large = pool.submit(list, itertools.islice(answers(port, [request], 1), 5))
            longest = 0.0
            while not large.done():
                longest = max(longest, *timed(port, health, 1))
            taken = statistics.median(latency for latency, _ in large.result())
            print(
                f"{name}, {len(request) / 2**20:.1f} MiB: {taken * 1e3:.0f} ms, and the slowest "
                f"health check {longest * 1e3:.0f} ms"
            )


def resident_mib(pid: int) -> float:
    return (
        int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    )


def memory() -> None:
    """Every request must succeed. One in a hundred has many candidates."""
    export, rows, own = models()["DLRM, 39 columns"]
    _, single, many = cases(rows, own).values()
    with tempfile.TemporaryDirectory() as temporary:
        folder, total = Path(temporary), 0
        shutil.copytree(export, folder / "0")
        with server(folder) as (port, pid):
            stream = answers(port, single[:990] + many, CONNECTIONS)
            for swap in range(1, SWAPS + 1):
                shutil.copytree(export, folder / "draft").rename(folder / str(swap))
                for _, body in stream:
                    total += 1
                    if total >= swap * REQUESTS_PER_SWAP and body.endswith(b'"%d"}' % swap):
                        break
                shutil.rmtree(folder / str(swap - 1))
                if swap == 1 or swap % 10 == 0:
                    time.sleep(0.5)  # The old model is released a moment after a swap.
                    print(f"{swap} swaps, {total:,} requests: {resident_mib(pid):.0f} MiB")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "pause", "memory"]:
        {"speed": speed, "pause": pause, "memory": memory}[part]()
