"""What ``launch`` starts, with the arguments FOLDER, the launcher's pid, and the command.

It runs a script or a module, and leaves the reason for a failure in FOLDER. The launcher shows
only the first cause, and not every worker's complaint about it.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import runpy
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from headrace._errors import WorkerError, exit_status

_PR_SET_PDEATHSIG = 1
FOLDER_VARIABLE = "HEADRACE_FAILURES"


def is_launched() -> bool:
    return os.environ.get(FOLDER_VARIABLE, "").startswith(f"{os.getpid()}:")


def fail(error: BaseException, message: str, status: int) -> NoReturn:
    """Ends at once: other threads may be waiting for workers that will never answer."""
    folder, rank = os.environ[FOLDER_VARIABLE].split(":", 1)[1], os.environ["RANK"]
    echo = isinstance(error, WorkerError) and "lost another worker" in str(error)
    failure = {"echo": echo, "time": time.monotonic(), "status": status, "message": message}
    with contextlib.suppress(OSError, ValueError):
        Path(folder, f".{rank}").write_text(json.dumps(failure))
        Path(folder, f".{rank}").rename(Path(folder, rank))
        sys.stdout.flush()
    os._exit(status)


def _main(folder: str, launcher: str, *arguments: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(launcher):
        sys.exit(1)
    os.environ[FOLDER_VARIABLE] = f"{os.getpid()}:{folder}"
    try:
        if arguments[0] == "-m":
            sys.argv = list(arguments[1:])
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = list(arguments), str(Path(arguments[0]).resolve().parent)
            runpy.run_path(arguments[0], run_name="__main__")
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while (
            frames
            and frames.tb_next
            and frames.tb_frame.f_globals["__name__"] in ("__main__", "runpy")
            and frames.tb_frame.f_code.co_name != "<module>"
        ):
            frames = frames.tb_next
        lines = traceback.format_exception(type(error), error, frames)
        message = f"worker {os.environ['RANK']} failed:\n{''.join(lines).rstrip()}"
        fail(error, message, exit_status(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
