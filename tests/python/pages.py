"""Follows a page of the manual from top to bottom, as its reader would.

A block with a title is a file to write. Python blocks share their names, shell blocks are run line
by line, and other YAML blocks are fragments of a configuration.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from headrace._recipe.config_file import Request

_BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
_DOCUMENTED_ADDRESS = "127.0.0.1:8000"


class Reader(contextlib.ExitStack):
    """Works in the current folder. Leaving it ends the servers that the page started."""

    def __init__(self, cli):
        super().__init__()
        self.names = {"__name__": "example"}
        self.printed = []
        self._cli = cli
        self._address = None

    def follow(self, page):
        for language, title, code in _BLOCK.findall(page.read_text()):
            self.run(language, title, code)

    def run(self, language, title, code):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(code)
        elif language == "python":
            exec(compile(self._addressed(code), "example", "exec"), self.names)
        elif language == "sh":
            for command in _commands(code):
                self._shell(self._addressed(command))
        elif language == "yaml":
            Path("fragment.yaml").write_text(code)
            Request(Path("fragment.yaml")).validated()

    def _addressed(self, code):
        """The page's own port may be taken, so its server listens on another."""
        if _DOCUMENTED_ADDRESS not in code:
            return code
        assert self._address, "the page asks a server that it has not started"
        return code.replace(_DOCUMENTED_ADDRESS, self._address)

    def _shell(self, command):
        program, *arguments = shlex.split(command, comments=True)
        if program != "headrace":
            if program == "curl" and not shutil.which("curl"):
                pytest.skip("the rest of this page needs curl")
            done = subprocess.run(
                ["bash", "-ec", command], capture_output=True, text=True, timeout=300
            )
            assert done.returncode == 0, f"{command}\n{done.stderr}"
            self.printed.append(done.stdout)
        elif arguments[-1] == "&":
            self._serve(arguments[:-1])
        else:
            self.printed.append(self._cli(*arguments))

    def _serve(self, arguments):
        command = [sys.executable, "-m", "headrace", *arguments, "--port", "0", "--drain", "0.01"]
        server = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.callback(server.terminate)
        self._address = re.search(r"http://([\d.:]+)", server.stdout.readline())[1]


def _commands(code):
    """A command goes on after a backslash, and while a quote is open."""
    command = ""
    for line in code.replace("\\\n", " ").splitlines(keepends=True):
        command += line
        with contextlib.suppress(ValueError):
            if shlex.split(command, comments=True):
                yield command
            command = ""
    assert not command, f"a quote is left open in {command}"
