"""How a table step would spread over 64 threads, by a count that needs no such machine.

Each phase counts the ids that it visits. A parallel loop cannot end before its longest task has, so
the figure is the sum of those tasks over all work. Below 1/64, they do not hold up 64 threads.
The growth of an index and eviction, which take one thread for each table, are not counted.
"""

from __future__ import annotations

import numpy as np

import headrace as hr
from headrace import _core
from table_cases import ROWS
from workloads import zipf_ids

THREADS, WARM_STEPS = 64, 4
# The batch size, and each feature's table, number of possible ids and ids per row.
CASES = {
    "26 features": (65536, [(f"C{i}", rows, 1) for i, rows in enumerate(ROWS)]),
    "26 features in one table": (65536, [("all", rows, 1) for rows in ROWS]),
    "user and item": (131072, [("user", 10**8, 1), ("item", 10**7, 1)]),
    "a history of 100": (8192, [("user", 10**8, 1), ("item", 10**7, 1), ("item", 10**7, 100)]),
}


def longest_share(rows: int, features: list[tuple[str, int, int]]) -> float:
    """Of a lookup, backward and step. The ids are deduplicated ahead, as in training."""
    rng = np.random.default_rng(0)
    embeddings = hr.Embeddings(
        {table: hr.Table(16, hr.Proximal(0.002), admit_after=2) for table, _, _ in features},
        {str(i): hr.Feature(table) for i, (table, _, _) in enumerate(features)},
        threads=THREADS,
    )
    upstream = np.ones((rows, 16 * len(features)), np.float32)

    def step() -> None:
        embeddings.backward(embeddings.lookup(prepared), upstream)
        embeddings.step()

    for _ in range(WARM_STEPS + 1):
        prepared = embeddings.prepare(
            {
                str(i): zipf_ids(rng, ids, rows * length).reshape(rows, length)
                for i, (_, ids, length) in enumerate(features)
            }
        )
        total, longest = _core.measure_work(step)
    return longest / total


if __name__ == "__main__":
    print(f"The longest tasks' share of a step at {THREADS} threads (aim: {1 / THREADS:.1%})")
    for name, case in CASES.items():
        print(f"  {name}: {longest_share(*case):.1%}", flush=True)
