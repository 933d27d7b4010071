"""Starts `headrace serve` on loopback, and talks to it."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from conftest import ROOT

OLD_EXPORT = ROOT / "tests/python/stored/1/export"
EXPORT = ROOT / "tests/python/stored/2/model/export"
_WITHOUT_PYTORCH = (
    "import sys; sys.modules['torch'] = None; from headrace._cli.main import main; sys.exit(main())"
)


class Server:
    def __init__(self, process, log, token):
        self.process, self._log = process, log
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.announcement = process.stdout.readline()
        assert " at http://127.0.0.1:" in self.announcement, self.log()
        self.port = int(self.announcement.rsplit(":", 1)[1])

    def log(self):
        return self._log.read_text()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def request(self, path, body=None, headers=None):
        """The status, and the JSON or else the text."""
        if isinstance(body, dict | list):
            body = json.dumps(body)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 60)) as client:
            method = "GET" if body is None else "POST"
            client.request(method, path, body, self.headers | (headers or {}))
            return _content(client.getresponse())

    def predict(self, rows, **more):
        status, answer = self.request("/predict", {"rows": rows, **more})
        assert status == 200, answer
        return answer

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return sum(x.value for x in samples if x.name == name and x.labels == labels)

    def workers(self):
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text()
        return [int(x) for x in children.split() if "spawn_main" in _command_of(x)]


def _command_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text()
    return ""


def is_running(pid):
    return bool(_command_of(pid))


@contextlib.contextmanager
def serving(folder, *flags, token=None, **environment):
    command = [
        sys.executable,
        "-c",
        _WITHOUT_PYTORCH,
        "serve",
        folder,
        "--port",
        0,
        "--drain",
        0.01,
    ]
    environment = {k: v for k, v in os.environ.items() if k != "HEADRACE_TOKEN"} | environment
    if token:
        environment["HEADRACE_TOKEN"] = token
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [str(word) for word in (*command, *flags)],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=environment,
        ) as process,
    ):
        try:
            yield Server(process, Path(log.name), token)
            process.terminate()
            process.wait(60)
        finally:
            print(Path(log.name).read_text())  # Shown if the test fails.
            process.kill()


def _content(response):
    body = response.read()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(body) if is_json else body.decode()


def answer_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return _content(response)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
