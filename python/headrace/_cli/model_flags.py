"""The arguments of the commands that train, evaluate, score and export a model."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from headrace._cli.flags import (
    JSON_HELP,
    PRESET_HELP,
    SOURCE_HELP,
    add_command,
    add_list,
    add_output,
    whole_number,
)
from headrace._cli.recommend_flags import add_retrieval_commands
from headrace._cli.text_options import add_text_options
from headrace._data.presets import PRESETS


def _add_workers(
    parser: argparse.ArgumentParser, default: int | None = 1, *, restarts: bool = False
) -> None:
    parser.add_argument(
        "--workers",
        type=whole_number(1, 4096),
        default=default,
        metavar="N",
        help="the number of worker processes on this machine; default: 1",
    )
    if restarts:
        parser.add_argument(
            "--max-restarts",
            type=whole_number(0),
            default=0,
            metavar="N",
            help="restart the workers up to this many times after a failure; training continues "
            "from its last checkpoint; default: 0",
        )


def _add_training(commands: Any) -> None:
    train = add_command(
        commands,
        "train",
        "train:train",
        "train a ranking or retrieval model",
        "It needs --data, --output, and --label or --target, as flags or in CONFIG.yaml. "
        "Unless the configuration names the features, they are inferred from the data.",
    )
    train.add_argument(
        "config",
        nargs="?",
        type=Path,
        metavar="CONFIG.yaml",
        help="a configuration file, which the flags override",
    )
    add_list(train, "--data", "SOURCE", f"the training data: {SOURCE_HELP}")
    add_list(train, "--label", "COLUMN", "the columns to predict")
    train.add_argument(
        "--output",
        metavar="RUN",
        help="a new folder or URI for the model, its checkpoints and its report",
    )
    add_list(
        train,
        "--validation",
        "SOURCE",
        "the validation data, which chooses the best weights and when to stop",
    )
    train.add_argument(
        "--target",
        metavar="COLUMN",
        help="train a retrieval model of the items in this column, in place of --label",
    )
    train.add_argument(
        "--model",
        metavar="NAME",
        help="the model: deepfm (the default), wide_deep, dlrm, dcn_v2, din, mmoe, or "
        "MODULE:CLASS for your own; with --target, two_tower (the default) or sasrec",
    )
    add_list(train, "--ignore", "COLUMN", "columns to leave out of the features")
    train.add_argument("--preset", choices=list(PRESETS), help=PRESET_HELP)
    train.add_argument(
        "--epochs",
        type=whole_number(1),
        metavar="N",
        help="the number of passes over the data; default: until validation or held-out rows "
        "stop improving, but 1 for 5 million rows or more, a warm start or a decaying rate, "
        "and 10 for under 1,000 rows without --validation",
    )
    train.add_argument(
        "--batch-size",
        type=whole_number(1),
        metavar="N",
        help="the rows of one batch, over all workers; default: 32 to 65536, by the size of the "
        "data",
    )
    train.add_argument(
        "--seed",
        type=whole_number(0),
        metavar="N",
        help="the seed of the initial weights and of the order of the rows; default: 0",
    )
    train.add_argument(
        "--device", metavar="NAME", help="where the dense model trains: cpu or cuda; default: cpu"
    )
    _add_workers(train, None, restarts=True)
    train.add_argument(
        "--checkpoint-every",
        type=whole_number(1),
        metavar="STEPS",
        help="also save a checkpoint every this many steps; default: after each epoch, at each "
        "best validation and every 10 minutes",
    )
    train.add_argument(
        "--resume", action="store_true", help="continue RUN from its newest checkpoint"
    )
    train.add_argument(
        "--warm-start",
        metavar="OLD_RUN",
        help="start from the weights and the settings of an earlier run",
    )
    add_list(
        train, "--set", "KEY=VALUE", "set any key of the configuration, such as training.lr=0.01"
    )

    run = add_command(
        commands,
        "run",
        "workers:run",
        "run a Python script on several workers",
        "Each worker runs the whole script, reads its slice of every batch and holds a "
        "shard of every embedding table.",
    )
    _add_workers(run, restarts=True)
    run.add_argument(
        "-m",
        "--module",
        action="store_true",
        help="take SCRIPT as the name of a module, as python -m does",
    )
    run.add_argument("script", type=Path, metavar="SCRIPT", help="the Python file to run")
    run.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="ARGUMENT", help="the script's own arguments"
    )


def add_model_commands(commands: Any) -> None:
    _add_training(commands)
    evaluate = add_command(
        commands,
        "evaluate",
        "evaluate:run",
        "measure models on labelled data",
        "It gives AUC, log loss and more for a ranking model, and recall, NDCG and MRR for "
        "a retrieval model.",
    )
    predict = add_command(
        commands,
        "predict",
        "score:predict",
        "score every row with a ranking model",
        "The output has a column LABEL_score for each label, and a row for each input row, "
        "in input order.",
    )
    export = add_command(
        commands,
        "export",
        "export:export",
        "export a model for serving without PyTorch",
        "An export holds the dense model as ONNX, the embedding tables and the features' settings.",
    )
    evaluate.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a run or an export; give up to ten to compare them",
    )
    predict.add_argument("run", metavar="RUN", help="a run: the --output of `headrace train`")
    export.add_argument(
        "model",
        metavar="MODEL",
        help="a run; or an export, to merge its chain of deltas or to convert its tables",
    )
    for parser in (evaluate, predict, add_retrieval_commands(commands)):
        add_list(parser, "--data", "SOURCE", f"the input rows: {SOURCE_HELP}", required=True)
        parser.add_argument(
            "--device",
            default="cpu",
            metavar="NAME",
            help="where a run's dense model computes: cpu or cuda; default: cpu",
        )
        _add_workers(parser)
        add_text_options(parser, over_model=True)
    evaluate.add_argument(
        "--group",
        metavar="COLUMN",
        help="group the rows by this column, such as the user, for GAUC, NDCG and confidence "
        "intervals; default: the model's own group",
    )
    evaluate.add_argument(
        "--by",
        metavar="COLUMN",
        help="also give the metrics for each value of this column, up to 1,000 values",
    )
    evaluate.add_argument(
        "--importance",
        action="store_true",
        help="also give each column's permutation importance: the loss that shuffling it adds",
    )
    evaluate.add_argument(
        "--k",
        nargs="+",
        action="extend",
        default=[],
        type=whole_number(1),
        metavar="N",
        help="for a retrieval model: the cutoffs of recall and NDCG; default: 10 50",
    )
    evaluate.add_argument(
        "--allow-seen",
        action="store_true",
        help="for a retrieval model: also rank the items that are in a row's history",
    )
    evaluate.add_argument("--json", action="store_true", help=JSON_HELP)
    evaluate.add_argument(
        "--report", metavar="FILE.html", help="also write an HTML report with plots"
    )
    evaluate.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the report if it exists, unless it is an input",
    )
    add_output(predict, "FILE.parquet")
    add_list(predict, "--keep", "COLUMN", "input columns to copy to the output")
    export.add_argument(
        "--output", required=True, metavar="FOLDER", help="a new folder or URI for the export"
    )
    export.add_argument(
        "--tables",
        choices=["float32", "float16", "bfloat16", "int8"],
        help="the type in which embedding rows are stored; default: that of --parent, or else as "
        "trained",
    )
    export.add_argument(
        "--parent",
        metavar="EXPORT",
        help="write a delta, with only the embedding rows that differ from this older export",
    )
