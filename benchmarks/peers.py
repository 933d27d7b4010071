"""Beside TorchRec's fused tables and Merlin's loader: `peers.py PEERS_PYTHON [CASE...]`."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import headrace as hr
from embed import our_rounds
from load import our_epoch
from race import OURS, lead, race, report
from table_cases import CASES
from workloads import SPARSE, WORKLOADS, make


@contextlib.contextmanager
def peer(*arguments: object) -> Iterator[dict[str, Callable[[], int]]]:
    command = [sys.argv[1], *map(str, (Path(__file__).with_name("peer_process.py"), *arguments))]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
        env=environment,
    ) as process:

        def ask(name: str | None) -> str:
            assert process.stdin is not None
            assert process.stdout is not None
            process.stdin.write("" if name is None else f"{name}\n")
            if not (answer := process.stdout.readline()):
                raise SystemExit("the peer has failed")
            return str(answer)

        yield {name: partial(lambda name: int(ask(name)), name) for name in json.loads(ask(None))}


def tables(name: str) -> None:
    """One peer at a time, because each holds its own tables."""
    ours = our_rounds(CASES[name], CASES[name].ids())
    for which in ("torchrec", "fbgemm"):
        with peer("tables", which, name) as theirs:
            rates = race({OURS: ours, **theirs}, rounds=5)
        report(f"{name} ({lead(rates):.2f}x)", rates)


def for_merlin(name: str, folder: str) -> list[Path]:
    """It reads neither text, nulls nor lists of lists, so both sides get files without them."""
    paths = [Path(folder, path.name) for path in make(name)]
    for source, path in zip(make(name), paths, strict=True):
        names = [column for column in pq.read_schema(source).names if column != "sessions"]
        [batch] = hr.Dataset(
            source,
            pq.read_metadata(source).num_rows,
            fields=[hr.Field(n, hash=n in SPARSE) for n in names],
        )
        columns = {
            n.lower(): pa.ListArray.from_arrays(c.offsets[0].astype("int32"), c.values)
            if isinstance(c, hr.Ragged)
            else c
            for n, c in batch.items()
        }
        pq.write_table(pa.table(columns), path, row_group_size=WORKLOADS[name].row_group)
    return paths


def loader(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = for_merlin(name, folder)
        for shuffle in (False, True):
            ours = partial(
                our_epoch, paths, pq.read_schema(paths[0]).names, WORKLOADS[name].batch, shuffle, 2
            )
            with peer("loader", name, shuffle, *paths) as theirs:
                rates = race({OURS: ours, **theirs}, rounds=2)
            report(f"{name}{', shuffled' * shuffle} ({lead(rates):.1f}x)", rates)


if __name__ == "__main__":
    # Merlin takes minutes over `ragged`, so that runs only if it is named.
    for case in sys.argv[2:] or [*CASES, "wide", "criteo"]:
        tables(case) if case in CASES else loader(case)
