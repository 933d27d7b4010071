"""The ``headrace`` command: its arguments and its exit status."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import headrace
from headrace import _core
from headrace._cli.data_flags import add_data_commands
from headrace._cli.demo_flags import add_demo_command
from headrace._cli.extras import EXTRAS, install_command
from headrace._cli.imports import lasting_objects, spin_briefly
from headrace._cli.model_flags import add_model_commands
from headrace._cli.prepare_flags import add_prepare_command
from headrace._cli.serve_flags import add_serve_command
from headrace._cli.table_flags import add_table_commands
from headrace._cli.workers import WorkersFailed
from headrace._data.index_cache import caching_text_indexes
from headrace._distributed import worker
from headrace._errors import Error, exit_status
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


def _parser() -> _Parser:
    parser = _Parser(prog="headrace", description="Train recommenders from click logs.")
    parser.add_argument("--version", action="version", version=f"headrace {headrace.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    add_model_commands(commands)
    add_serve_command(commands)
    add_data_commands(commands)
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
    except Error as error:
        return _fail(error, str(error), exit_status(error))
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
