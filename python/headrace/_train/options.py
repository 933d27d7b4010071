"""How a training run changes its rates, judges itself and saves."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from headrace import _arguments, _core
from headrace._errors import ConfigError
from headrace._train.labels import Label
from headrace._train.scores import is_higher_better, metric_names


def at_least(lowest: int, name: str, value: int | None) -> None:
    if value is not None and _arguments.integer(name, value) < lowest:
        raise ConfigError(f"{name} must be at least {lowest}, not {value}.")


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule for a ``Trainer``: a linear warm-up, and then a decay.

    It gives a factor on all learning rates, those of the dense model and of the tables.

    Args:
        warmup_steps: The number of steps over which the factor rises from 0 to 1.
        decay: How the factor falls between the warm-up and the last step.
        final: The factor at which a linear or cosine decay ends, from 0 to 1.
    """

    warmup_steps: int = 0
    decay: Literal["constant", "linear", "cosine"] = "constant"
    final: float = 0.0

    def __post_init__(self) -> None:
        at_least(0, "warmup_steps", self.warmup_steps)
        _arguments.choice("decay", self.decay, ("constant", "linear", "cosine"))
        if not 0 <= _arguments.number("final", self.final) <= 1:
            raise ConfigError(f"final must be from 0 to 1, not {self.final}.")

    def __call__(self, step: int, total_steps: int) -> float:
        """The factor for a step, counted from 0."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        done = (step - self.warmup_steps) / max(total_steps - self.warmup_steps, 1)
        left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
            self.decay
        ]
        return self.final + (1 - self.final) * left


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """When a ``Trainer`` saves checkpoints, and which it keeps.

    It also saves at the end of each epoch, and at each best validation.

    Args:
        every: Saves every this many steps.
        every_seconds: Saves when this many seconds have passed without a checkpoint.
        keep_last: How many of the newest checkpoints are kept.
        keep_best: How many of the best checkpoints, by validation, are kept.
        deltas: After each full checkpoint, this many hold only the embedding rows that changed.
    """

    every: int | None = None
    every_seconds: int | None = 600
    keep_last: int = 2
    keep_best: int = 1
    deltas: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            at_least(0 if name == "deltas" else 1, name, value)


class Monitor:
    """The figure that says which weights are best: "loss", "METRIC" or "LABEL/METRIC"."""

    def __init__(self, name: str, metrics: Mapping[str, Sequence[str]], *, has_loss: bool) -> None:
        """``metrics`` has the names of each label's."""
        known = ["loss"] * has_loss + [f"{x}/{metric}" for x in metrics for metric in metrics[x]]
        self.name = (
            name
            if name == "loss" or "/" in _arguments.text("monitor", name)
            else f"{next(iter(metrics))}/{name}"
        )
        if self.name not in known:
            raise ConfigError(
                f'there is no metric "{name}" to monitor. {_core.suggest(self.name, known)}'
            )

    @classmethod
    def of_labels(cls, name: str, labels: Sequence[Label], *, grouped: bool) -> Monitor:
        metrics = {label.column: metric_names(label, grouped=grouped) for label in labels}
        return cls(name, metrics, has_loss=True)

    def cost(self, validation: dict[str, Any]) -> float | None:
        """Lower is better."""
        label, _, metric = self.name.rpartition("/")
        value: float | None = validation["metrics"][label][metric] if label else validation["loss"]
        if value is None:
            return None
        if is_higher_better(metric):
            return -value
        return abs(value - 1) if metric == "calibration" else value
