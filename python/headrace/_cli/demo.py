from __future__ import annotations

import contextlib
import io
import tempfile
from argparse import Namespace

import pyarrow.parquet as pq

from headrace._errors import ConfigError
from headrace._recipe.config import Config
from headrace._storage.outputs import empty_folder
from headrace._storage.stores import child_of
from headrace._train.samples import sample_files
from headrace._train.synthetic import click_log
from headrace.metrics import AUC

_SAMPLE_ROWS = 100_000
_TRAINING_ROWS = 200_000
_VALIDATION_ROWS = 30_000


def demo(arguments: Namespace) -> None:
    if arguments.data_only:
        _write_samples(arguments)
    else:
        _train(arguments)


def _write_samples(arguments: Namespace) -> None:
    if not arguments.output:
        raise ConfigError("--data-only needs a folder for the files. Add --output FOLDER.")
    storage = empty_folder(arguments.output)
    files = sample_files(_SAMPLE_ROWS, arguments.seed)
    with storage.claim():
        for name, content in files.items():
            storage.write(name, content)
    print(f"Wrote synthetic sample data to {storage.name}: {', '.join(files)}")


def _train(arguments: Namespace) -> None:
    from headrace.torch._run import run_training

    with contextlib.ExitStack() as stack:
        place = arguments.output or stack.enter_context(
            tempfile.TemporaryDirectory(prefix="headrace-demo-")
        )
        storage = empty_folder(place)
        stack.enter_context(storage.claim())
        log, chances = click_log(_TRAINING_ROWS + _VALIDATION_ROWS, arguments.seed)
        training, validation = log.slice(0, _TRAINING_ROWS), log.slice(_TRAINING_ROWS)
        for name, rows in (("train.parquet", training), ("validation.parquet", validation)):
            pq.write_table(rows, content := io.BytesIO(), row_group_size=25_000)
            storage.write(name, content.getvalue())
        print(f"Wrote a synthetic click log of {len(log):,} rows to {storage.name}")

        settings = {
            "data": child_of(place, "train.parquet"),
            "validation": child_of(place, "validation.parquet"),
            "labels": "click",
            "output": child_of(place, "run"),
            "training": {"epochs": 2, "seed": arguments.seed},
        }
        summary = run_training(Config.model_validate(settings))
    [reached] = (
        record["validation"]["metrics"]["click"]["auc"]
        for record in summary["history"]
        if record["step"] == summary["model_step"]
    )
    best = AUC()
    best.update(validation["click"].to_numpy(), chances[_TRAINING_ROWS:])
    print(f"\nValidation AUC:    {reached:.4f}")
    print(f"Best possible AUC: {best.result():.4f} (the planted chances themselves)")
    if arguments.output is None:
        print("The files were temporary; keep them with --output FOLDER.")
