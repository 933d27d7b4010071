"""A ``headrace serve`` process that cannot outlive the demo.

The process runs this module. Its standard input is a pipe from the demo, and it stops when that
pipe closes, which also happens if the demo is killed.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from headrace._cli.main import main
from headrace._errors import WorkerError

_REQUEST_SECONDS = 60
_STOP_SECONDS = 10
# These would configure the user's own servers.
_IGNORED_VARIABLES = ("HEADRACE_TOKEN", "PROMETHEUS_MULTIPROC_DIR")


@contextlib.contextmanager
def running_server(words: Sequence[str]) -> Iterator[str]:
    """Runs ``headrace WORDS``, and gives the server's URL once it answers."""
    variables = {name: text for name, text in os.environ.items() if name not in _IGNORED_VARIABLES}
    # In a session of its own, Ctrl-C does not reach the server while it is still importing.
    with subprocess.Popen(
        [sys.executable, "-m", __name__, *words],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=variables,
        text=True,
        start_new_session=True,
    ) as process:
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            announcement = process.stdout.readline()
            if not announcement:
                raise WorkerError("the demo's server ended before it was ready.")
            print(announcement, end="")
            yield announcement.split()[-1]
        finally:
            try:
                process.stdin.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)
            finally:
                process.kill()
                process.wait()


def post(url: str, body: str) -> Any:
    """The server's answer, parsed. Unlike urllib, http.client uses no proxy."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=_REQUEST_SECONDS)
    try:
        with contextlib.closing(connection):
            connection.request("POST", parts.path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            content = response.read().decode()
    except (OSError, http.client.HTTPException) as error:
        raise WorkerError(f"{url} did not answer: {error}.") from None
    if response.status != http.client.OK:
        raise WorkerError(f"{url} answered with status {response.status}: {content}")
    return json.loads(content)


def _stop_when_input_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    sys.exit(main())
