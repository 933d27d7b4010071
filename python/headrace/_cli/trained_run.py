"""The run that a command takes its model from."""

from __future__ import annotations

import sys

from headrace._cli.saved_tables import SavedTables
from headrace._distributed.group import current_group
from headrace._train.checkpoint import Checkpoint
from headrace._train.run_folder import CHECKPOINTS, RunFolder


class TrainedRun(RunFolder):
    """Keeps to one checkpoint on all workers, though training may still be adding others."""

    def __init__(self, place: str) -> None:
        super().__init__(place)
        group, newest = current_group(), super().model
        name = group.on_first("opening the run", lambda: newest().name)
        self._model = Checkpoint(self.storage, name)
        if name.startswith(CHECKPOINTS) and group.rank == 0:
            print(
                f"{self.name} has not finished. Using its newest checkpoint, {name}.",
                file=sys.stderr,
            )

    def model(self) -> Checkpoint:
        return self._model


def retrieval_target(place: str) -> str | None:
    """The item column, if a run or an export of a retrieval model is there."""
    config = SavedTables(place).config()
    return None if config is None else config.target
