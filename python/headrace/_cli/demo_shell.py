"""Shows the demo's commands as a user would type them, and runs them."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from headrace._cli.demo_server import post, running_server
from headrace._cli.main import main
from headrace._storage.interface import Storage
from headrace._storage.storage import LocalStorage
from headrace._storage.stores import child_of

_WIDTH = 80


def narrate(text: str) -> None:
    lines = textwrap.wrap(text, _WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    print("", *(f"# {line}" for line in lines), sep="\n", flush=True)


def _show(words: list[str], ending: str = "") -> None:
    """Breaks a long command before a flag."""
    parts: list[str] = []
    for word in words:
        if not parts or word.startswith("-"):
            parts.append(shlex.quote(word))
        else:
            parts[-1] += f" {shlex.quote(word)}"
    lines = [f"$ {parts[0]}"]
    for part in parts[1:]:
        if len(f"{lines[-1]} {part} \\") > _WIDTH:
            lines.append(f"    {part}")
        else:
            lines[-1] += f" {part}"
    print(" \\\n".join(lines) + ending, flush=True)


class Shell:
    """In a command, a word such as ``@rows/train`` names that file of the demo's folder."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    @contextlib.contextmanager
    def inside_folder(self) -> Iterator[None]:
        """Makes a local folder the working directory, which keeps the commands short."""
        with contextlib.ExitStack() as stack:
            if isinstance(self._storage, LocalStorage):
                _show(["cd", str(self._storage.local)])
                stack.callback(os.chdir, os.getcwd())
                os.chdir(self._storage.local)
            yield

    def run(self, command: str) -> None:
        """Runs ``headrace COMMAND``. If that fails, it has said why, and the demo exits too."""
        words = self._words(command)
        _show(["headrace", *words])
        if status := main(words):
            sys.exit(status)

    def ask(self, export: str, route: str, request: dict[str, Any]) -> Any:
        """Serves the export for one request, and gives the answer."""
        words, body = self._words(f"serve @{export} --port 0"), json.dumps(request)
        _show(["headrace", *words], " &")
        with running_server(words) as url:
            _show(["curl", url + route, "-d", body])
            answer = post(url + route, body)
        print(textwrap.fill(json.dumps(answer), _WIDTH))
        return answer

    def _words(self, command: str) -> list[str]:
        return [self._path(word[1:]) if word[0] == "@" else word for word in command.split()]

    def _path(self, name: str) -> str:
        if isinstance(self._storage, LocalStorage):
            return name
        # What follows a colon is the key of --join, which belongs after a URI's options.
        file, colon, key = name.partition(":")
        return child_of(self._storage.address, file) + colon + key
