"""``headrace export``."""

from __future__ import annotations

from argparse import Namespace

from rich.filesize import decimal

from headrace._cli.trained_run import TrainedRun
from headrace._recipe.export_folder import Export, write_export
from headrace._storage.outputs import empty_folder
from headrace.torch._onnx import checked_onnx, require_exporter
from headrace.torch._recommender import Recommender


def export(arguments: Namespace) -> None:
    require_exporter()
    storage = empty_folder(arguments.output)
    run = TrainedRun(arguments.run)
    model = Recommender.open(run)
    exported = Export(model.config, model.wants, checked_onnx(model))
    size = write_export(storage, exported, run.model().tables(), arguments.tables)
    print(f"Wrote {decimal(size)} to {storage.name}. Serve it with headrace.Predictor.")
