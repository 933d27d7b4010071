from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from headrace import _arguments
from headrace.torch._fused import Branch, Crossed, Interaction, fused_sum
from headrace.torch._layers import MLP
from headrace.torch.models._base import Inputs, Shape
from headrace.torch.models._slots import (
    Axes,
    BuiltInModel,
    chain_axes,
    element_slots,
    flat_slots,
    label_slots,
)


class DCNv2(BuiltInModel):
    """DCN V2, the deep and cross network: cross layers ``x0 * (W x + b) + x``, and an MLP.

    Args:
        shape: The sizes of the inputs and outputs.
        cross_layers: The number of cross layers.
        structure: Whether the MLP follows the cross layers ("stacked") or runs beside them
            ("parallel").
        low_rank: Makes each ``W`` the product of two matrices of this rank.
        hidden: The widths of the MLP's hidden layers.
        dropout: The dropout rate after each hidden layer.
        layer_norm: Whether the MLP applies layer normalisation before each ReLU.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        cross_layers: int = 2,
        structure: Literal["stacked", "parallel"] = "stacked",
        low_rank: int | None = None,
        hidden: Sequence[int] = (64, 32),
        dropout: float = 0.0,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(shape)
        width, self._stacked = (
            shape.width,
            _arguments.choice("structure", structure, ("stacked", "parallel")) == "stacked",
        )
        self.cross = nn.ModuleList(
            nn.Linear(width, width)
            if low_rank is None
            else nn.Sequential(nn.Linear(width, low_rank, bias=False), nn.Linear(low_rank, width))
            for _ in range(cross_layers)
        )
        self.deep = MLP([width, *hidden], dropout=dropout, layer_norm=layer_norm)
        self.head = nn.Linear([width, *hidden][-1] + (0 if self._stacked else width), shape.outputs)

    def forward(self, inputs: Inputs) -> Tensor:
        parts = [inputs.numbers, inputs.vectors]
        layers = [Crossed(layer) for layer in self.cross]
        if self._stacked:
            whole = Branch(parts, [*layers, self.deep, self.head], Interaction.CONCATENATION)
            if (fused := fused_sum(whole)) is not None:
                return fused
        crossed = fused_sum(Branch(parts, layers, Interaction.CONCATENATION))
        if crossed is None:
            first = crossed = inputs.flat()
            for layer in self.cross:
                crossed = torch.addcmul(crossed, first, layer(crossed))
        logits: Tensor = self.head(
            self.deep(crossed) if self._stacked else torch.cat([crossed, self.deep(*parts)], 1)
        )
        return logits

    def _axes(self) -> Axes:
        flat = flat_slots(self._shape)
        axes = chain_axes("deep", self.deep, flat)
        for index, layer in enumerate(self.cross):
            axes |= chain_axes(f"cross.{index}", layer, flat, flat)
        crossed = [] if self._stacked else [x._replace(role=f"crossed {x.role}") for x in flat]
        units = self.head.in_features - len(crossed)
        # Without hidden layers, the MLP passes its input on.
        deep = element_slots(f"unit of {units}", units) if len(self.deep) else flat
        return axes | chain_axes("head", self.head, crossed + deep, label_slots(self._shape))
