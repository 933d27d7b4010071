"""The running average of a dense model's weights, which is what gets evaluated and saved."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from headrace.torch._internals import foreach_lerp_

# Step t counts in proportion to t to the power of one less. hr.Proximal averages rows alike.
_POWER = 5


class WeightAverage:
    """It holds nothing until the first ``update``, and the weights then stand for themselves."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters: list[Tensor] = [x for x in model.parameters() if x.is_floating_point()]
        self._averages: list[Tensor] = []
        self._steps = 0

    @torch.no_grad()
    def update(self) -> None:
        """After each step."""
        self._steps += 1
        if not self._averages:
            self._averages = [each.detach().clone() for each in self._parameters]
        elif self._parameters:
            rate = 1 - (1 - 1 / self._steps) ** _POWER
            foreach_lerp_(self._averages, self._parameters, rate)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def finish(self) -> None:
        """Leaves the averaged weights in the model, for good."""
        self._swap()
        self.reset()

    def reset(self) -> None:
        self._averages, self._steps = [], 0

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs beside the averaged weights."""
        weights = [each.detach() for each in self._parameters] if self._averages else []
        return {"steps": self._steps, "weights": weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The model must hold the averaged weights that were saved with ``state``."""
        self._steps = state["steps"]
        self._averages = [
            weight.to(like.device)
            for weight, like in zip(state["weights"], self._parameters, strict=False)
        ]
        self._swap()

    def _swap(self) -> None:
        for parameter, other in zip(self._parameters, self._averages, strict=False):
            parameter.data, other.data = other.data, parameter.data
