"""Test recall@10, NDCG@10 and training time of the retrieval models' defaults: `[MODEL...]`.

The data is `beauty` of docs/contributing.md, in the folder that HEADRACE_DATA names. Each user's
last event is the test, and the one before it the validation.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SEEDS = (0, 1, 2)
METRICS = ("recall@10", "ndcg@10")


def command(*words: object) -> bytes:
    return subprocess.check_output([sys.executable, "-m", "headrace", *map(str, words)])


def measure(rows: Path, model: str, seed: int) -> list[float]:
    """The model's metrics, the seconds that training took, and the metrics of popularity."""
    with tempfile.TemporaryDirectory() as run:
        start = time.perf_counter()
        data = ["--data", rows / "train", "--validation", rows / "validation", "--target", "item"]
        command("train", *data, "--model", model, "--seed", seed, "--output", run)
        seconds = time.perf_counter() - start
        result = json.loads(command("evaluate", run, "--data", rows / "test", "--json"))
    own, popular = (
        [each[name] for name in METRICS]
        for each in (result["metrics"]["item"], result["popularity"])
    )
    return [*own, seconds, *popular]


def main() -> None:
    events = Path(os.environ.get("HEADRACE_DATA", ""), "beauty/events.parquet")
    if not events.exists():
        raise SystemExit("set HEADRACE_DATA to a folder with beauty: see docs/contributing.md.")
    print("| Model | recall@10 | Over three seeds | NDCG@10 | Seconds |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        rows, columns = (
            Path(folder, "rows"),
            ["--user", "user", "--item", "item", "--time", "position"],
        )
        command("prepare", "--events", events, *columns, "--split", "last", "--output", rows)
        for model in sys.argv[1:] or ("two_tower", "sasrec"):
            recalls, ndcgs, seconds, *popular = np.array([measure(rows, model, x) for x in SEEDS]).T
            print(
                f"| {model} | {recalls.mean():.4f} | {recalls.min():.4f} to {recalls.max():.4f} | "
                f"{ndcgs.mean():.4f} | {seconds.mean():.0f} |",
                flush=True,
            )
    print(f"| popularity | {popular[0][0]:.4f} | | {popular[1][0]:.4f} | |")


if __name__ == "__main__":
    main()
