"""One prediction from raw Python values, against ONNX Runtime alone on prepared inputs: `[EXPORT]`.

Without an export, it trains DLRM on the synthetic Criteo workload first.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import headrace as hr  # First, because it turns ONNX Runtime's telemetry off.

# isort: split
import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq

from workloads import make

SIZES = (1, 100)
ROUNDS = 1000


def median_seconds(calls: list[Callable[[], object]]) -> list[float]:
    """The calls take turns, so that all meet the same state of the machine."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def dense_alone(export: Path, rows: int) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(export / "model.onnx", options, ["CPUExecutionProvider"])
    inputs = {x.name: np.full([rows, *x.shape[1:]], 0.1, np.float32) for x in session.get_inputs()}
    return lambda: session.run(None, inputs)


def requests_of(predictor: hr.Predictor, table: pa.Table) -> dict[str, Callable[[], object]]:
    arrays = {name: table[name].to_numpy() for name in table.column_names}
    own, shared = table.column_names[-10:], table.column_names[:-10]
    context = table.select(shared).to_pylist()[0]
    return {
        "dict of lists": partial(predictor.predict, table.to_pydict()),
        "dict of arrays": partial(predictor.predict, arrays),
        "list of dicts": partial(predictor.predict, table.to_pylist()),
        f"{len(shared)} columns as context": partial(
            predictor.predict, table.select(own).to_pydict(), context
        ),
    }


def measure(export: Path, data: Path) -> None:
    predictor, table = hr.Predictor(export, threads=1), pq.read_table(data).drop_columns("label")
    for rows in SIZES:
        for name, call in requests_of(predictor, table.slice(0, rows)).items():
            ours, alone = median_seconds([call, dense_alone(export, rows)])
            print(
                f"{rows:3} rows, {name:21}: {ours * 1e3:.3f} ms, {ours / alone:.2f}x the dense "
                f"model's {alone * 1e3:.3f} ms",
                flush=True,
            )


def main() -> None:
    data = make("criteo", 0.1)[0]
    if len(sys.argv) > 1:
        measure(Path(sys.argv[1]), data)
        return
    with tempfile.TemporaryDirectory() as folder:
        run, export = Path(folder, "run"), Path(folder, "export")
        for words in (
            [
                "train",
                "--data",
                data.parent,
                "--label",
                "label",
                "--model",
                "dlrm",
                "--output",
                run,
            ],
            ["export", run, "--output", export],
        ):
            command = [sys.executable, "-m", "headrace", *map(str, words)]
            subprocess.run(command, check=True, capture_output=True)
        measure(export, data)


if __name__ == "__main__":
    main()
