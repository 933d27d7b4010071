"""``headrace demo``."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
from argparse import Namespace
from collections.abc import Iterator

from headrace._cli.demo_tour import Tour
from headrace._cli.extras import missing_packages
from headrace._cli.interrupts import interrupted_by
from headrace._errors import ConfigError
from headrace._storage.outputs import empty_folder
from headrace._train.samples import sample_files

_ROWS = 100_000


def demo(arguments: Namespace) -> None:
    if arguments.data_only:
        _write_samples(arguments.output, arguments.seed)
    else:
        _show_tour(arguments.output, arguments.seed)


def _write_samples(output: str | None, seed: int) -> None:
    if not output:
        raise ConfigError("--data-only needs a folder for the files. Add --output FOLDER.")
    storage = empty_folder(output)
    files = sample_files(_ROWS, seed)
    with storage.claim():
        for name, content in files.items():
            storage.write(name, content)
    print(f"Wrote synthetic sample data to {storage.name}: {', '.join(files)}")


def _show_tour(output: str | None, seed: int) -> None:
    if missing := missing_packages("torch"):
        raise ModuleNotFoundError(name=missing[0])
    # The default folder is not removed, because the user will want to open the reports in it.
    storage = empty_folder(output or tempfile.mkdtemp(prefix="headrace-demo-"))
    with contextlib.ExitStack() as stack:
        # Like Ctrl-C, SIGTERM then waits for the server to stop.
        stack.enter_context(interrupted_by(signal.SIGTERM))
        stack.enter_context(storage.claim())
        # PyTorch would otherwise write outside the demo's folder.
        cache = stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=storage.local))
        stack.enter_context(_variable("TORCHINDUCTOR_CACHE_DIR", cache))
        Tour(storage, _ROWS, seed).run()


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Sets an environment variable for the duration of the block."""
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous is None:
            del os.environ[name]
        else:
            os.environ[name] = previous
