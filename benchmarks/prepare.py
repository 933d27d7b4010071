"""The time and peak memory of `headrace prepare` on synthetic events: `prepare.py [CASE...]`."""

from __future__ import annotations

import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace._cli.main import main as headrace
from usage import MIB, in_new_process, peak

ITEMS, EVENTS_PER_USER, FILE_ROWS, MEMORY_LIMIT = 200_000, 20, 500_000, "512MiB"


class Case(NamedTuple):
    events: int
    negatives: int = 0
    beside_polars: bool = False


CASES = {
    "2M": Case(2_000_000, beside_polars=True),
    "2M-negatives": Case(2_000_000, negatives=4),
    "20M": Case(20_000_000),
}


def write_events(folder: Path, events: int) -> None:
    """One user has a tenth of all events."""
    rng = np.random.default_rng(0)
    (folder / "events").mkdir(parents=True)
    for number in range(events // FILE_ROWS):
        users = rng.integers(1, events // EVENTS_PER_USER, FILE_ROWS)
        columns = {
            "user": np.where(rng.random(FILE_ROWS) < 0.1, 0, users),
            "item": (ITEMS * rng.random(FILE_ROWS) ** 3).astype(np.int64),
            "time": rng.integers(1_700_000_000, 1_730_000_000, FILE_ROWS).astype("datetime64[s]"),
            "rating": rng.integers(1, 6, FILE_ROWS),
        }
        pq.write_table(pa.table(columns), folder / "events" / f"{number}.parquet")
    brands = [f"brand {number}" for number in rng.integers(0, 1000, ITEMS)]
    items = {"item": np.arange(ITEMS), "brand": brands, "price": rng.random(ITEMS).round(2)}
    pq.write_table(pa.table(items), folder / "items.parquet")


def with_headrace(folder: Path, output: Path, case: Case) -> None:
    command = ["prepare", "--user", "user", "--item", "item", "--time", "time"]
    command += ["--events", f"{folder}/events", "--join", f"{folder}/items.parquet:item"]
    command += ["--negatives", str(case.negatives), "--memory-limit", MEMORY_LIMIT]
    with contextlib.redirect_stdout(io.StringIO()):
        if headrace([*command, "--threads", "2", "--output", str(output)]):
            raise RuntimeError("headrace prepare failed")


def with_polars(folder: Path, output: Path, case: Case) -> None:
    """In memory, and with no care for ties in time."""
    import polars as pl

    events = pl.read_parquet(folder / "events").sort("user", "time").with_row_index()
    windows = events.rolling("index", period="50i", closed="left", group_by="user")
    rows = (
        events.join(windows.agg(history="item").drop("user"), on="index")
        .join(pl.read_parquet(folder / "items.parquet"), on="item", how="left")
        .with_columns(part=(pl.col("index").max().over("user") - pl.col("index")).clip(0, 2))
        .sample(fraction=1, shuffle=True, seed=0)
    )
    output.mkdir()
    for part in range(3):
        rows.filter(part=part).drop("index", "part").write_parquet(output / f"{part}.parquet")


def measure(prepare: Callable[..., None], *arguments: Any) -> tuple[float, str]:
    start, cpu_start = time.perf_counter(), time.process_time()
    prepare(*arguments)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    return seconds, f"{seconds:.1f} s, {cpu:.1f} s of CPU, peak {peak() / MIB:,.0f} MiB"


def main() -> None:
    for name in sys.argv[1:] or CASES:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_events(folder, case.events)
            ours, result = in_new_process(measure, with_headrace, folder, folder / "ours", case)
            print(f"{name}: {result}", flush=True)
            if case.beside_polars:
                theirs, result = in_new_process(measure, with_polars, folder, folder / "peer", case)
                print(f"  Polars: {result}; our speed is {theirs / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main()
