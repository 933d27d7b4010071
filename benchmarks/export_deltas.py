"""The size of delta exports on synthetic days, and what a long chain costs its reader.

python benchmarks/export_deltas.py sizes [--ids 300000]
python benchmarks/export_deltas.py chain [--ids 1000000]
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import re
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import headrace as hr
from headrace._cli.main import main
from headrace._recipe.export_chain import Link
from headrace._recipe.export_folder import OpenExport, open_export, read_export, write_export
from headrace._storage.storage import open_storage

SAMPLE = Path(__file__).parents[1] / "tests/python/stored/2/model/export"
TOUCHED = 0.01
ROWS_PER_ID = 8
DELTAS = 50


def headrace(*words: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if main([str(word) for word in words]) != 0:
            raise SystemExit(f"headrace {words[0]} failed.")


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def sizes(root: Path, ids: int) -> None:
    """Trains with default settings. Each later day touches other ids."""
    rng = np.random.default_rng(0)
    for day in range(3):
        seen = rng.choice(ids, int(ids * TOUCHED) if day else ids, replace=False)
        users = rng.permutation(np.repeat(seen, ROWS_PER_ID))
        sites = rng.integers(50, size=len(users))
        clicks = rng.random(len(users)) < 0.1 + 0.4 * (users % 2) + sites / 200
        columns = {"click": clicks, "user_id": users, "site_id": sites}
        pq.write_table(pa.table(columns), data := root / f"day-{day}.parquet")
        start = ["--warm-start", root / f"run-{day - 1}"] if day else ["--label", "click"]
        headrace("train", "--data", data, "--output", root / f"run-{day}", *start)
        headrace("export", root / f"run-{day}", "--output", full := root / f"full-{day}")
        for dtype in ("float32", "int8"):
            parent = ["--parent", root / f"{dtype}-{day - 1}"] if day else []
            folder = root / f"{dtype}-{day}"
            headrace("export", full, "--output", folder, "--tables", dtype, *parent)
            share = size_of(folder) / size_of(root / f"{dtype}-0")
            dense = (folder / "model.onnx").stat().st_size
            print(f"day {day}, {dtype}: {size_of(folder):,} bytes, {dense:,} dense, {share:.1%}")


def bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def opened(name: str, folder: Path, previous: OpenExport | None = None) -> OpenExport:
    before, start = bytes_read(), time.perf_counter()
    export = open_export(folder, threads=1, previous=previous)
    if name:
        elapsed = time.perf_counter() - start
        print(f"{name}: {elapsed * 1e3:.1f} ms, {bytes_read() - before:,} bytes read")
    return export


def look_up(tables: hr.Embeddings, batches: list[dict[str, Any]]) -> None:
    for batch in batches:
        tables.lookup(batch, training=False)


def chain(root: Path, ids: int) -> None:
    rng, export = np.random.default_rng(0), read_export(Link(SAMPLE))
    tables = hr.Embeddings({"a": hr.Table(16, frozen=True)}, {"a": hr.Feature("a")})
    for day in range(DELTAS + 1):
        seen = rng.choice(ids, int(ids * TOUCHED) if day else ids, replace=False)
        tables.write("a", seen, rng.random((len(seen), 16), np.float32))
        tables.save(root / "saved")
        parent = root / str(day - 1) if day else None
        write_export(open_storage(root / str(day)), export, root / "saved", None, parent)
    opened("", root / "0")
    served = full = opened("opening the full export", root / "0")
    for day in range(1, DELTAS + 1):
        served = opened(
            f"taking delta {day}" if day in (1, DELTAS) else "", root / str(day), served
        )
    opened("opening the whole chain", root / str(DELTAS))
    batches = [{"a": rng.integers(ids, size=1000)} for _ in range(200)]
    for name, each in (("full", full.embeddings), ("chain", served.embeddings)):
        seconds = min(timeit.repeat(functools.partial(look_up, each, batches), number=1))
        own = each.stats()["a"]["bytes"] - ids * 16 * 4
        print(f"{name}: {seconds / 200_000 * 1e9:.0f} ns per id, {own:,} bytes of its own")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["sizes", "chain"])
    parser.add_argument("--ids", type=int)
    arguments = parser.parse_args()
    task, default_ids = (sizes, 300_000) if arguments.task == "sizes" else (chain, 1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        task(Path(scratch), arguments.ids or default_ids)
