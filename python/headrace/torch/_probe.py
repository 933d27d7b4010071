"""Lets PyTorch's tools act on table gradients, which they cannot see.

A small tensor stands in for those gradients. Whatever ``zero_grad``, ``GradScaler`` or
``clip_grad_norm_`` does to it is then done to them.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from headrace._embedding.embeddings import Embeddings
from headrace._errors import ConfigError
from headrace.torch._compiler import never_compiled
from headrace.torch._internals import was_changed_in_place

# Too small to add to any norm. As a float64, it is unscaled exactly by any float32.
_UNIT = 2.0**-64


class Anchor(nn.Parameter):
    """A parameter whose ``grad`` is the stand-in, made only when read: that waits for a GPU."""

    @property
    def grad(self) -> Tensor | None:
        probe = _ANCHORED.get(id(self))
        return probe.stand_in() if probe is not None and probe.shows_on(self) else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        probe = _ANCHORED.get(id(self))
        if probe is not None and probe.shows_on(self):
            probe.replace(value)


class Probe:
    """The gradients of one ``Embeddings``, from the first backward pass to the step.

    The stand-in's first element shows what they have been multiplied by, and its second is their
    norm. It is the gradient of the layer's anchor, and of ``parameter`` unless the dense optimizer
    has that anchor too, so that no tool meets it twice.

    Attributes:
        weight: What the optimizer owes the waiting gradients: see ``Optimizer._weigh``.
    """

    def __init__(self, embeddings: Embeddings) -> None:
        self.parameter = Anchor(torch.zeros(2, dtype=torch.float32, device="cpu"))
        _ANCHORED[id(self.parameter)] = self
        self.weight = 1.0
        self._reference = weakref.ref(embeddings)
        self._owners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._anchor: Tensor | None = None
        self._made: Tensor | None = None
        self._norm = 0.0
        # Equal to the tables' own count for as long as the gradients wait there.
        self._clears: int | None = None
        self._was_passed_over = self._is_hidden = False

    @property
    def _embeddings(self) -> Embeddings:
        embeddings = self._reference()
        assert embeddings is not None
        return embeddings

    @property
    def has_gradients(self) -> bool:
        embeddings = self._reference()
        return embeddings is not None and self._clears == embeddings._clears

    def stepped_by(self, optimizer: torch.optim.Optimizer) -> None:
        self._owners.add(optimizer)
        self._was_passed_over = False

    def shows_on(self, anchor: Tensor) -> bool:
        if not self.has_gradients or self._is_hidden:
            return False
        if anchor is not self.parameter:
            return anchor is self._anchor
        return not any(
            each is self._anchor for owner in self._owners for each in owner._parameters()
        )

    def stand_in(self) -> Tensor:
        if self._made is None:
            native = self._embeddings._native
            if self._embeddings._shards is None:
                self._norm = math.sqrt(native.merge(1, None, None))
            else:
                # The norm is known only once the step has summed the workers' gradients.
                self._norm = 0 if native.gradients_are_finite() else math.inf
            self._made = torch.tensor([_UNIT, self._norm], dtype=torch.float64, device="cpu")
        return self._made

    def replace(self, value: Tensor | None) -> None:
        if value is not None:
            self.stand_in()
            self._made = value
        elif not self._was_passed_over:
            self._embeddings.zero_grad()

    def settle(self) -> float:
        """What the gradients must be multiplied by. It discards those that were zeroed."""
        if not self.has_gradients or self._made is None:
            return 1.0
        unit, norm = self._made.tolist()
        scale = float(unit / _UNIT)
        if scale == 0 and not math.isnan(norm):
            self._embeddings.zero_grad()
            return 1.0
        if self._was_clipped() and self._embeddings._shards is not None:
            raise ConfigError(
                "the gradients were changed before the workers had summed them, which gives "
                "another model than on one worker. To clip, give headrace.torch.Optimizer a "
                "global_clipnorm or a clipvalue."
            )
        if math.isfinite(norm + self._norm) and not math.isclose(
            norm, self._norm * scale, rel_tol=1e-4
        ):
            raise ConfigError(
                "the tables' gradients cannot be changed element by element from outside. In "
                "place of clip_grad_value_, give headrace.torch.Optimizer a clipvalue."
            )
        return scale

    def _was_clipped(self) -> bool:
        """A scaler's unscaling is the one change in place that leaves the version alone."""
        return self._made is not None and was_changed_in_place(self._made)

    def before_forward(self) -> None:
        if self._was_passed_over and self.has_gradients:
            raise ConfigError(
                "an optimizer took a step without the tables, which would never learn. Step "
                "headrace.torch.Optimizer(optimizer, embeddings) in its place, or freeze the "
                "tables with layer.requires_grad_(False)."
            )

    def after_forward(self, row_fraction: float) -> None:
        for owner in self._owners:
            owner._weigh(row_fraction)

    def before_backward(self) -> None:
        scale = self.settle()
        if scale != 1 and self._was_clipped() and 0 < scale < math.inf:
            self._embeddings._native.merge(scale, None, None)
        elif scale != 1:
            # A scaler that skips a step calls nothing of ours, but has unscaled its gradients.
            self._embeddings.zero_grad()
        if not self.has_gradients:
            self.weight = 1.0

    def after_backward(self, anchor: Tensor) -> None:
        if not self.has_gradients:
            self._clears, self._anchor = self._embeddings._clears, anchor
            self._was_passed_over = False
            _ANCHORED[id(anchor)] = self
        self._made = None

    def before_step_of(self, optimizer: torch.optim.Optimizer) -> None:
        """Another optimizer must not take the stand-in for a gradient to apply."""
        self._is_hidden = optimizer not in self._owners

    def after_step_of(self, optimizer: torch.optim.Optimizer) -> None:
        self._is_hidden = False
        if not self.has_gradients or all(each.frozen for each in self._embeddings.tables.values()):
            return
        if not self._owners or any(owner.dense is optimizer for owner in self._owners):
            self._was_passed_over = True


_PROBES: weakref.WeakKeyDictionary[Embeddings, Probe] = weakref.WeakKeyDictionary()
# By an anchor's id, and not on the anchor, so that its copies and pickles stay plain.
_ANCHORED: weakref.WeakValueDictionary[int, Probe] = weakref.WeakValueDictionary()


def probe_of(embeddings: Embeddings) -> Probe:
    if embeddings not in _PROBES:
        _PROBES[embeddings] = Probe(embeddings)
    return _PROBES[embeddings]


@never_compiled
def _after_any_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for probe in list(_PROBES.values()):
        probe.after_step_of(optimizer)


@never_compiled
def _before_any_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for probe in list(_PROBES.values()):
        probe.before_step_of(optimizer)


register_optimizer_step_pre_hook(_before_any_step)
register_optimizer_step_post_hook(_after_any_step)
