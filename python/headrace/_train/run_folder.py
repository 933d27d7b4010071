"""The folder of a run, as docs/formats.md specifies it."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from headrace._arguments import StrPath
from headrace._distributed.group import Group
from headrace._errors import CheckpointError, ConfigError
from headrace._storage.outputs import require_outside_saved
from headrace._storage.sealed import seal, unseal
from headrace._storage.storage import LocalStorage, open_storage
from headrace._train.checkpoint import MARKER, Checkpoint

RUN_FILE = "run.json"
SUMMARY_FILE = "summary.json"
CATALOGUE_FILE = "catalogue.parquet"
CHECKPOINTS = "checkpoints"
MODEL = "model"
FORMAT = "headrace.run"
VERSION = 2
_EARLY_FILES = (RUN_FILE, CATALOGUE_FILE, "config.yaml", "history.json", "tensorboard", CHECKPOINTS)


class RunFolder:
    def __init__(self, place: StrPath) -> None:
        self.storage = open_storage(place)
        self.name, self._place = self.storage.name, place

    @contextlib.contextmanager
    def claim(self, group: Group, *, resume: bool) -> Iterator[None]:
        """Holds the run for one job. If that fails before a checkpoint, it leaves nothing."""

        def take() -> bool:
            require_outside_saved(self._place)
            stack.enter_context(self.storage.claim())
            names = [
                name
                for name in self.storage.names()
                if not (name.startswith(".") and name.endswith((".tmp", ".old")))
            ]
            if names and (not resume or RUN_FILE not in names):
                advice = "Continue it with --resume, or choose" if RUN_FILE in names else "Choose"
                raise ConfigError(f"{self.name} is not empty. {advice} another --output.")
            return not names

        with contextlib.ExitStack() as stack:
            was_empty = group.on_first("opening the run", take)
            try:
                yield
            except BaseException:
                with contextlib.suppress(CheckpointError):
                    if was_empty and group.rank == 0 and not self.checkpoints():
                        for name in reversed(_EARLY_FILES):
                            self.storage.remove(name)
                raise

    def checkpoints(self) -> list[str]:
        """The committed ones, oldest first. A local folder gets its name only when it is whole."""
        names = [
            f"{CHECKPOINTS}/{name}"
            for name in self.storage.names(CHECKPOINTS)
            if name.startswith("step-")
        ]
        return [
            name
            for name in names
            if isinstance(self.storage, LocalStorage) or MARKER in self.storage.names(name)
        ]

    def model(self) -> Checkpoint:
        """The weights that training ended with; until it has, those of its newest checkpoint."""
        names = self.storage.names()
        if MARKER in names:
            return Checkpoint(self.storage, "")
        if SUMMARY_FILE in names and MODEL in names:
            return Checkpoint(self.storage, MODEL)
        if not (checkpoints := self.checkpoints()):
            raise CheckpointError(
                f"{self.name} holds no trained model. Name the --output of a training."
            )
        return Checkpoint(self.storage, checkpoints[-1])

    def config(self) -> tuple[dict[str, Any] | None, int]:
        """That of ``headrace train``, or ``None`` for a run from Python; and the run's version."""
        content = self.storage.read(RUN_FILE)
        if content is None:
            raise CheckpointError(
                f"{self.name}/{RUN_FILE} is missing. Name the --output of a training."
            )
        stored = unseal(f"{self.name}/{RUN_FILE}", content, FORMAT, VERSION)
        return stored["config"], stored["version"]

    def begin(self, config: dict[str, Any] | None) -> None:
        self.storage.write(RUN_FILE, seal(FORMAT, VERSION, {"config": config}))

    def summary(self) -> dict[str, Any] | None:
        """Only a finished run has one."""
        try:
            summary: dict[str, Any] | None = json.loads(self.storage.read(SUMMARY_FILE) or "null")
        except ValueError:
            raise CheckpointError(
                f"{self.name}/{SUMMARY_FILE} is damaged. Remove it, and resume."
            ) from None
        return summary

    def write_json(self, name: str, content: Any) -> None:
        self.storage.write(name, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")
