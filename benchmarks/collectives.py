"""Counts what one training step sends among 8 workers. Counts do not depend on the cores."""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor, nn

import headrace as hr
import headrace.torch
from headrace._distributed.group import current_group
from usage import MIB
from workloads import zipf_ids

WORKERS, ROWS_PER_WORKER, DIM = 8, 512, 16
COLUMNS = [f"c{i}" for i in range(26)]
SHORT, LONG = 10, 30
LIMITS: dict[str, dict[str, Any]] = {
    "no limits": {},
    "admission and eviction": {"admit_after": 2, "max_rows": 1000},
}


class Tower(nn.Module):
    def __init__(self, limits: dict[str, Any]) -> None:
        super().__init__()
        tables = {name: hr.Table(DIM, **limits) for name in COLUMNS}
        features = {name: hr.Feature(name) for name in COLUMNS}
        self.lookup = headrace.torch.Embedding(hr.Embeddings(tables, features))
        self.layers = nn.Sequential(nn.Linear(len(COLUMNS) * DIM, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: Any) -> Tensor:
        outputs: Tensor = self.layers(self.lookup(batch).packed)
        return outputs


def totals() -> np.ndarray:
    group = current_group()
    streams = (group, group.ahead, group.files)
    return np.asarray(np.sum([(each.collectives, each.bytes_sent) for each in streams], axis=0))


def cost_of_fit(steps: int, limits: dict[str, Any]) -> np.ndarray:
    batch_size, rng = ROWS_PER_WORKER * hr.world_size(), np.random.default_rng(0)
    columns = {name: zipf_ids(rng, 1_000_000, steps * batch_size) for name in COLUMNS}
    rows = pa.table(columns | {"label": rng.integers(0, 2, steps * batch_size)})
    before = totals()
    headrace.torch.Trainer(Tower(limits), "label").fit(hr.Dataset(rows, batch_size), verbose=False)
    return np.asarray(totals() - before)


def work(transport: str) -> None:
    """A long run less a short one leaves out the start and the end, and a first one warms up."""
    for title, limits in LIMITS.items():
        _, short, long = (cost_of_fit(steps, limits) for steps in (SHORT, SHORT, LONG))
        collectives, sent = current_group().sum("the counts", long - short) / WORKERS
        if hr.rank() == 0:
            print(
                f"{transport}, {title}: {collectives / (LONG - SHORT):.2f} collectives and "
                f"{sent / (LONG - SHORT) / MIB:.2f} MiB per worker and step"
            )


def main() -> None:
    command = [sys.executable, "-m", "headrace", "run", "--workers", str(WORKERS), __file__]
    for transport, setting in (("shared memory", "1"), ("Gloo", "0")):
        settings = {"HEADRACE_SHARED_MEMORY": setting, "OMP_NUM_THREADS": "1"}
        subprocess.run([*command, transport], env=os.environ | settings, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        work(sys.argv[1])
    else:
        main()
