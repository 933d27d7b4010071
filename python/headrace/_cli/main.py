"""The ``headrace`` command: its arguments and its exit status."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import headrace
from headrace import _core
from headrace._cli.demo_flags import add_demo_command
from headrace._cli.extras import EXTRAS, install_command
from headrace._cli.flags import SOURCE_HELP, add_command, add_list, add_output, whole_number
from headrace._cli.imports import lasting_objects, spin_briefly
from headrace._cli.prepare_flags import add_prepare_command
from headrace._cli.recommend_flags import add_retrieval_commands
from headrace._cli.serve_flags import add_serve_command
from headrace._cli.table_flags import add_table_commands
from headrace._cli.text_options import add_text_options
from headrace._cli.workers import WorkersFailed
from headrace._data.index_cache import caching_text_indexes
from headrace._data.presets import PRESETS
from headrace._distributed import worker
from headrace._errors import Error, Interrupted, StoreError, WorkerError
from headrace._train.terminal import guarded_streams, printable


class _Parser(argparse.ArgumentParser):
    """Adds near names to the errors about unknown ones."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        options = list(self._option_string_actions)
        passes_on = any(action.nargs == argparse.REMAINDER for action in self._actions)
        for word in args if self._subparsers is None and not passes_on else ():
            name = word.split("=")[0]
            if name.startswith("--") and name != "--" and name not in options:
                self.error(f"there is no option {name}. {_core.suggest(name, options)}")
        return super().parse_known_args(args, namespace)

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            near = _core.suggest(value, list(action.choices))
            self.error(f'there is no {action.dest} "{value}". {near}')

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def _add_workers(
    parser: argparse.ArgumentParser, default: int | None = 1, *, restarts: bool = False
) -> None:
    parser.add_argument(
        "--workers",
        type=whole_number(1, 4096),
        default=default,
        metavar="N",
        help="processes on this machine; default: 1",
    )
    if restarts:
        parser.add_argument(
            "--max-restarts",
            type=whole_number(0),
            default=0,
            metavar="N",
            help="after a failure, continue from the last checkpoint",
        )


def _add_training(commands: Any) -> None:
    train = add_command(commands, "train", "train:train", "train a model")
    train.add_argument(
        "config",
        nargs="?",
        type=Path,
        metavar="CONFIG.yaml",
        help="flags override it; without one, features are inferred",
    )
    add_list(train, "--data", "SOURCE", SOURCE_HELP)
    add_list(train, "--label", "COLUMN", "what to predict")
    train.add_argument("--output", metavar="RUN", help="a new folder or s3:// URI")
    add_list(train, "--validation", "SOURCE", "data that chooses the best weights")
    train.add_argument(
        "--target", metavar="COLUMN", help="the items of a retrieval model, in place of --label"
    )
    train.add_argument(
        "--model",
        metavar="NAME",
        help="deepfm (the default), wide_deep, dlrm, dcn_v2, din, mmoe or MODULE:CLASS; with "
        "--target, two_tower (the default) or sasrec",
    )
    add_list(train, "--ignore", "COLUMN", "columns that are not features")
    train.add_argument(
        "--preset", choices=list(PRESETS), help="names the columns of a known layout"
    )
    train.add_argument(
        "--epochs",
        type=whole_number(1),
        metavar="N",
        help="default: until held-out rows stop improving",
    )
    train.add_argument(
        "--batch-size",
        type=whole_number(1),
        metavar="N",
        help="rows over all workers; default: 32 to 65536, by the data's size",
    )
    train.add_argument("--seed", type=whole_number(0), metavar="N", help="default: 0")
    train.add_argument("--device", metavar="NAME", help="cpu (the default) or cuda")
    _add_workers(train, None, restarts=True)
    train.add_argument(
        "--checkpoint-every",
        type=whole_number(1),
        metavar="STEPS",
        help="default: each epoch, and every 10 minutes",
    )
    train.add_argument(
        "--resume", action="store_true", help="continue RUN from its newest checkpoint"
    )
    train.add_argument(
        "--warm-start", metavar="OLD_RUN", help="start from the weights of another run"
    )
    add_list(train, "--set", "KEY=VALUE", "any key of the YAML, such as training.lr=0.01")

    run = add_command(commands, "run", "workers:run", "run a Python script on several workers")
    _add_workers(run, restarts=True)
    run.add_argument("-m", "--module", action="store_true", help="SCRIPT names a module")
    run.add_argument("script", type=Path, metavar="SCRIPT")
    run.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGUMENT")


def _add_model_commands(commands: Any) -> None:
    _add_training(commands)
    evaluate = add_command(commands, "evaluate", "evaluate:run", "measure AUC, log loss and more")
    predict = add_command(commands, "predict", "score:predict", "score every row, in input order")
    export = add_command(
        commands, "export", "export:export", "write a model that serves without PyTorch"
    )
    evaluate.add_argument(
        "models", nargs="+", metavar="MODEL", help="a run or an export; several are compared"
    )
    predict.add_argument("run", metavar="RUN", help="the --output of a training")
    export.add_argument("model", metavar="MODEL", help="a run, or an export to fold or convert")
    for parser in (evaluate, predict, add_retrieval_commands(commands)):
        add_list(parser, "--data", "SOURCE", SOURCE_HELP, required=True)
        parser.add_argument(
            "--device", default="cpu", metavar="NAME", help="cpu (the default) or cuda"
        )
        _add_workers(parser)
        add_text_options(parser, over_model=True)
    evaluate.add_argument(
        "--group", metavar="COLUMN", help="for GAUC, NDCG and intervals; default: the model's own"
    )
    evaluate.add_argument("--by", metavar="COLUMN", help="also measure each value's rows")
    evaluate.add_argument(
        "--importance", action="store_true", help="the loss added by permuting each column"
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
        help="for a retrieval model: also rank the items of a row's history",
    )
    evaluate.add_argument("--json", action="store_true", help="print only JSON")
    evaluate.add_argument("--report", metavar="FILE.html", help="also write a page with plots")
    evaluate.add_argument(
        "--overwrite", action="store_true", help="replace that file, unless it is an input"
    )
    add_output(predict, "FILE.parquet")
    add_list(predict, "--keep", "COLUMN", "columns to copy beside the scores")
    export.add_argument("--output", required=True, metavar="FOLDER", help="a new folder or URI")
    export.add_argument(
        "--tables",
        choices=["float32", "float16", "bfloat16", "int8"],
        help="default: as the parent's, or as trained",
    )
    export.add_argument(
        "--parent", metavar="EXPORT", help="write only the rows that differ from this older one"
    )


def _add_data_commands(commands: Any) -> None:
    inspect = add_command(commands, "inspect", "inspect:inspect", "show columns, nulls and drift")
    convert = add_command(commands, "convert", "convert:convert", "write CSV or ORC as Parquet")
    for parser in (inspect, convert):
        which = parser.add_mutually_exclusive_group(required=True)
        which.add_argument("sources", nargs="*", default=[], metavar="SOURCE", help=SOURCE_HELP)
        add_list(which, "--data", "SOURCE", "the same")
        add_text_options(parser)
    inspect.add_argument(
        "--rows",
        type=whole_number(0),
        default=10**6,
        metavar="N",
        help="rows to sample; default: a million",
    )
    inspect.add_argument("--all", action="store_true", help="read every row")
    inspect.add_argument("--json", action="store_true", help="print only JSON")
    add_output(convert, "FILE.parquet")
    add_list(convert, "--text", "COLUMN", "columns to keep as text, whatever they look like")


def _parser() -> _Parser:
    parser = _Parser(prog="headrace", description="Train recommenders from click logs.")
    parser.add_argument("--version", action="version", version=f"headrace {headrace.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    _add_model_commands(commands)
    add_serve_command(commands)
    _add_data_commands(commands)
    add_prepare_command(commands)
    add_table_commands(commands)
    add_demo_command(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    with guarded_streams():
        return _run(sys.argv[1:] if argv is None else list(argv))


def _run(words: list[str]) -> int:
    arguments = _parser().parse_args(words, argparse.Namespace(words=words))
    spin_briefly()
    # Imported late, so that --help is quick and a command needs only what it uses.
    module, function = arguments.runner.split(":")
    try:
        with lasting_objects():
            command = getattr(importlib.import_module(f"headrace._cli.{module}"), function)
        with caching_text_indexes():
            command(arguments)
    except WorkersFailed as error:
        return _fail(error, str(error), error.status)
    except MemoryError as error:
        return _fail(error, f"out of memory: {error}", 1)
    except (WorkerError, Interrupted, StoreError) as error:
        return _fail(error, str(error), 1)
    except Error as error:
        return _fail(error, str(error), 2)
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            return _crash(error)
        install = install_command(EXTRAS[error.name])
        return _fail(error, f"this command needs {error.name}. Install it with: {install}", 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt as error:
        return _fail(error, "interrupted.", 1)
    except Exception as error:
        return _crash(error)
    return 0


def _crash(error: Exception) -> int:
    """The interpreter would print the traceback with any secrets and escape codes in it."""
    who = f"worker {os.environ['RANK']}" if worker.is_launched() else "the command"
    return _fail(error, f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}", 1)


def _fail(error: BaseException, message: str, status: int) -> int:
    if worker.is_launched():
        worker.fail(error, printable(message), status)
    print(f"headrace: {message}", file=sys.stderr)
    return status
