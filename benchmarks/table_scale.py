"""Tables at scale: memory per row, many features, and files. `table_scale.py [IDS]`."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import headrace as hr
from race import race
from usage import MIB, in_new_process, peak, resident
from workloads import zipf_ids

DIM, STEP, FILE_ROUNDS = 8, 100_000, 3


def filled(ids: int, options: dict[str, Any]) -> hr.Embeddings:
    embeddings = hr.Embeddings({"t": hr.Table(DIM, **options)}, {"x": hr.Feature("t")})
    for start in range(0, ids, STEP):
        found = embeddings.lookup({"x": np.arange(start, start + STEP) * 2654435761})
        embeddings.backward(found, found.packed)
        embeddings.step()
    return embeddings


def growth(ids: int, options: dict[str, Any]) -> str:
    before = resident()
    rows = filled(ids, options).stats()["t"]["rows"]
    payload = 2 * DIM * 4
    per_row = (peak() - before) / rows
    return f"{per_row - payload:.1f} bytes per row beyond {payload} at the peak, over {rows:,} rows"


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def files(ids: int) -> str:
    def drop_from_cache(paths: list[Path]) -> None:
        for path in paths:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def write_plainly() -> None:
        with plain.open("wb") as file:
            for _ in range(size // len(block)):
                file.write(block)
            os.fsync(file.fileno())

    def read_plainly() -> None:
        with plain.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass

    embeddings, block = filled(ids, {}), bytearray(os.urandom(4 * MIB))
    before, rounds = resident(), list[tuple[float, ...]]()
    # The first round warms up, and measures memory.
    for _ in range(1 + FILE_ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            saved, plain = Path(folder, "tables"), Path(folder, "plain")
            save = timed(partial(embeddings.save, saved))
            if not rounds:
                added = peak() - before
            size = sum(path.stat().st_size for path in saved.iterdir())
            drop_from_cache(list(saved.iterdir()))
            write = timed(write_plainly)
            drop_from_cache([plain])
            read = timed(read_plainly)
            drop_from_cache([plain])
            embeddings = filled(0, {})
            load = timed(partial(embeddings.load, saved))
        rounds.append((size / save, write / save, size / load, read / load))
    saving, of_write, loading, of_read = np.median(rounds[1:], axis=0)
    return (
        f"{size / MIB:,.0f} MiB: save {saving / MIB:,.0f} MiB/s ({of_write:.2f}x a plain write) "
        f"in {added / MIB:,.0f} MiB more, load {loading / MIB:,.0f} MiB/s "
        f"({of_read:.2f}x a plain read)"
    )


def small_tables(count: int = 2000) -> str:
    names = [f"f{i}" for i in range(count)]
    embeddings = hr.Embeddings(
        {name: hr.Table(16) for name in names}, {name: hr.Feature(name) for name in names}
    )
    embeddings.lookup(dict.fromkeys(names, np.arange(50)))
    with tempfile.TemporaryDirectory() as folder:
        save = timed(lambda: embeddings.save(folder))
        load = timed(lambda: embeddings.load(folder))
    return f"{count:,} tables of 50 rows: save {save:.2f} s, load {load:.2f} s"


def steps_over(features: int, batch_size: int = 2048, rows: int = 1000) -> Callable[[], int]:
    names, rng = [f"f{i}" for i in range(features)], np.random.default_rng(0)
    embeddings = hr.Embeddings(
        {name: hr.Table(16) for name in names}, {name: hr.Feature(name) for name in names}
    )
    batch = {name: zipf_ids(rng, rows, batch_size) for name in names}
    gradient = rng.standard_normal((batch_size, features * 16), np.float32)
    steps = 10_000 // features

    def run() -> int:
        for _ in range(steps):
            embeddings.backward(embeddings.lookup(batch), gradient)
            embeddings.step()
        return steps * batch_size * features

    return run


def main(ids: int) -> None:
    rates = race({"26": steps_over(26), "1000": steps_over(1000)}, rounds=5)
    print(f"an id costs {rates['26'] / rates['1000']:.2f}x as much in 1,000 features as in 26")
    bounded = {"max_rows": ids * 99 // 100, "ttl_steps": 10**6, "eviction": "lfu"}
    for title, options in (("growing", {}), ("with ages, counts and eviction", bounded)):
        print(f"{title}: {in_new_process(growth, ids, options)}", flush=True)
    print(in_new_process(files, ids // 4))
    print(small_tables())


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000_000)
