"""The user's and the item's side of a retrieval model. Each gives ``[rows, dim]``."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from headrace import _core
from headrace.torch._layers import MLP
from headrace.torch._transfer import to_device
from headrace.torch.models._base import Inputs, Shape
from headrace.torch.models._slots import (
    Axes,
    Axis,
    BuiltInModel,
    chain_axes,
    element_slots,
    flat_slots,
)


class Dropout:
    """For one step. What it clears depends on each row's key, and so not on the workers."""

    def __init__(self, row_keys: NDArray[np.int64], seed: int) -> None:
        self._row_keys, self._seed = row_keys, seed

    def __call__(self, values: Tensor, rate: float) -> Tensor:
        if not rate:
            return values
        self._seed += 1
        factors = _core.dropout_factors(self._row_keys, values.shape[1], self._seed, rate)
        return values * to_device(factors, values.device).to(values.dtype)


def no_dropout(values: Tensor, rate: float) -> Tensor:
    return values


class TwoTower(BuiltInModel):
    """The user's tower of a two-tower retrieval model: a linear map plus an MLP, layer-normalised.

    It reads all the user's features. The linear map starts as the sum of the vectors, so a history
    first points at its own items.

    Args:
        shape: The sizes of the inputs.
        hidden: The widths of the MLP's hidden layers.
        dropout: The dropout rate on the input vectors.
    """

    def __init__(
        self, shape: Shape, *, hidden: Sequence[int] = (256,), dropout: float = 0.5
    ) -> None:
        super().__init__(shape)
        self._dropout = dropout
        self.linear = nn.Linear(shape.width, shape.dim, bias=False)
        self.deep = MLP([shape.width, *hidden], shape.dim)
        self.norm = nn.LayerNorm(shape.dim)
        start = np.c_[
            np.zeros((shape.dim, shape.numbers)), np.tile(np.eye(shape.dim), shape.vectors)
        ]
        self.linear.weight = nn.Parameter(torch.tensor(start, dtype=torch.float32))
        for layer in self.deep:
            if isinstance(layer, nn.Linear):
                # Vectors start small, and a bias would drown them out.
                nn.init.zeros_(layer.bias)

    def forward(self, inputs: Inputs, dropout: Dropout | None = None) -> Tensor:
        flat = inputs._replace(
            vectors=(dropout or no_dropout)(inputs.vectors, self._dropout)
        ).flat()
        users: Tensor = self.norm(self.linear(flat) + self.deep(flat))
        return users

    def _axes(self) -> Axes:
        flat, outputs = flat_slots(self._shape), element_slots("output", self._shape.dim)
        return (
            chain_axes("linear", self.linear, flat, outputs)
            | chain_axes("deep", self.deep, flat, outputs)
            | {f"norm.{name}": (Axis(outputs),) for name in ("weight", "bias")}
        )


class ItemTower(BuiltInModel):
    """The item's own vector, plus an MLP of its other features, which starts at zero."""

    def __init__(self, shape: Shape, target: str) -> None:
        super().__init__(shape)
        self._start = shape.vector_names.index(target) * shape.dim
        others = shape.width - shape.dim
        self.deep = MLP([others, 2 * shape.dim], shape.dim) if others else None
        if self.deep is not None:
            # A bias that all items share changes no softmax, so only rounding errors would move it.
            self.deep[-1].bias = None
            for parameter in (self.deep[0].bias, *self.deep[-1].parameters()):
                nn.init.zeros_(parameter)

    def forward(self, inputs: Inputs) -> Tensor:
        if self.deep is None:
            return inputs.vectors
        start, dim = self._start, self._shape.dim
        rest = inputs.vectors.shape[1] - start - dim
        before, own, after = inputs.vectors.split([start, dim, rest], 1)
        items: Tensor = own + self.deep(inputs.numbers, before, after)
        return items

    def _axes(self) -> Axes:
        if self.deep is None:
            return {}
        slots, start = flat_slots(self._shape), self._shape.numbers + self._start
        del slots[start : start + self._shape.dim]
        return chain_axes("deep", self.deep, slots, element_slots("output", self._shape.dim))
