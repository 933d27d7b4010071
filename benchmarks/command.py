"""`headrace train`, timed from outside, against what this machine can multiply: `[MODEL...]`.

The limit is the model's matrix products alone (six operations per weight and row), at NumPy's best
float32 rate on a large square product. All other work counts against us.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

from workloads import WORKLOADS, make

FIXED = ["model.dim=16", "model.hidden=[64,32]", "training.batch_size=4096"]
# The share of the Criteo workload to train on, and settings that pin the model's size.
MODELS: dict[str, tuple[float, list[str]]] = {
    "wide_deep": (1, []),
    "deepfm": (1, []),
    "dlrm": (1, ["model.bottom=[64]"]),
    "dcn_v2": (0.1, ["model.cross_layers=2", "model.low_rank=null"]),
}


class Timing(NamedTuple):
    """The rate is that of two more epochs. The overhead is what one takes beyond that rate."""

    rows_per_second: float
    overhead_seconds: float
    one_epoch_seconds: float
    weights: int


def process_seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def peak_flops(size: int = 2048, rounds: int = 12) -> float:
    matrix, best = np.ones((size, size), np.float32), float("inf")
    for _ in range(rounds):
        start = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def time_training(model: str, rounds: int = 2) -> Timing:
    scale, settings = MODELS[model]
    data, rows = make("criteo", scale)[0].parent, WORKLOADS["criteo"].rows * scale
    train = [sys.executable, "-m", "headrace", "train", "--data", data, "--label", "label"]
    train += ["--model", model, "--set", *FIXED, *settings]
    with tempfile.TemporaryDirectory() as folder:
        times = [
            [
                process_seconds(*train, "--epochs", epochs, "--output", f"{folder}/{turn}-{epochs}")
                for epochs in (1, 3)
            ]
            for turn in range(rounds)
        ]
        dense = load_file(Path(folder, "0-1/model/dense.safetensors"))
    one, three = np.min(times, 0)
    rate = 2 * rows / (three - one)
    return Timing(rate, one - rows / rate, one, sum(x.size for x in dense.values() if x.ndim == 2))


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        timing, peak = time_training(name), peak_flops()
        importing = min(process_seconds(sys.executable, "-c", "import torch") for _ in range(2))
        print(
            f"{name}: {timing.rows_per_second / 1e3:,.0f}k rows/s, "
            f"{timing.rows_per_second * 6 * timing.weights / peak:.0%} of {peak / 1e9:.0f} GFLOPS, "
            f"{timing.overhead_seconds:.1f} s of overhead "
            f"({timing.overhead_seconds / importing:.1f}x importing PyTorch)",
            flush=True,
        )
