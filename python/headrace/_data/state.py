"""A dataset's saved position, as docs/formats.md specifies it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from headrace._errors import CheckpointError

FORMAT = "headrace.dataset_state"
VERSION = 2
_MAX_LANES = 4096


class Position(NamedTuple):
    epoch: int
    step: int
    block_steps: int


def to_state(
    position: Position, data: str, settings: Mapping[str, Any], contents: str, snapshots: list[str]
) -> dict[str, Any]:
    header = {"format": FORMAT, "version": VERSION}
    return {
        **header,
        **position._asdict(),
        "data": data,
        "settings": dict(settings),
        "contents": contents,
        "snapshots": snapshots,
    }


def snapshots_in(state: Any) -> list[str]:
    """The versions of the tables that ``state`` was saved on."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise CheckpointError("this is not a dataset's state. Pass what state_dict() returned.")
    if state.get("version") not in (1, VERSION):
        raise CheckpointError(
            f"the dataset state has version {state.get('version')!r}, but this release reads "
            f"versions up to {VERSION}. Upgrade Headrace."
        )
    snapshots = state.get("snapshots", [])
    if not isinstance(snapshots, list) or not all(isinstance(x, str) and x for x in snapshots):
        raise CheckpointError("the dataset state is damaged: its snapshots are no list of text.")
    return snapshots


def lanes_in(state: Mapping[str, Any]) -> int | None:
    """The lanes of a state that has passed ``snapshots_in``, if it has a usable number of them."""
    saved = state.get("settings")
    lanes = saved.get("lanes") if isinstance(saved, Mapping) else None
    return lanes if type(lanes) is int and 1 <= lanes <= _MAX_LANES else None


def has_contents(state: Mapping[str, Any], contents: str) -> bool:
    """Version 1 knows files by their names and sizes alone."""
    return bool(state["version"] == 1 or state.get("contents") == contents)


def from_state(
    state: Any, data: str, settings: Mapping[str, Any], contents: str, num_steps: int
) -> Position:
    """The position in ``state``, which has passed ``snapshots_in``, if it is of this data."""
    saved = state.get("settings")
    values = [state.get(name) for name in Position._fields]
    if not isinstance(saved, Mapping) or any(
        type(value) is not int or not 0 <= value < 2**63 for value in values
    ):
        raise CheckpointError("the dataset state is damaged: it has no whole position.")
    for name, value in settings.items():
        if saved.get(name) != value:
            raise CheckpointError(
                f"the state was saved with {name}={saved.get(name)!r}, but this dataset has "
                f"{name}={value!r}. Resume with the same settings, or start a new epoch."
            )
    if state.get("data") != data or not has_contents(state, contents):
        raise CheckpointError(
            "the files have changed since the state was saved: some were added, removed, "
            "renamed, reordered or rewritten. Resume on the same files, or start a new epoch."
        )
    position = Position._make(values)
    if position.step >= max(num_steps, 1) or position.block_steps < 1:
        raise CheckpointError(f"the dataset state is damaged: an epoch has {num_steps} steps.")
    return position
