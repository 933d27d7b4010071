from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from headrace.torch._layers import MLP
from headrace.torch.models._base import Inputs, Shape
from headrace.torch.models._slots import (
    Axes,
    BuiltInModel,
    chain_axes,
    element_slots,
    flat_slots,
    with_list_named,
)


class MMoE(BuiltInModel):
    """MMoE, a multi-gate mixture of experts: each label has its own gate and its own tower.

    Args:
        shape: The sizes of the inputs and outputs.
        experts: The number of expert MLPs, which all labels share.
        hidden: The widths of each expert's layers.
        tower: The widths of the hidden layers in each label's tower.
        dropout: The dropout rate after each hidden layer.
        layer_norm: Whether experts and towers apply layer normalisation before each ReLU.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        experts: int = 4,
        hidden: Sequence[int] = (64,),
        tower: Sequence[int] = (32,),
        dropout: float = 0.0,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(shape)
        self._sizes = (shape.outputs, experts)
        self.experts = nn.ModuleList(
            MLP([shape.width, *hidden], dropout=dropout, layer_norm=layer_norm)
            for _ in range(experts)
        )
        self.gates = nn.Linear(shape.width, shape.outputs * experts)
        self.towers = nn.ModuleList(
            MLP([[shape.width, *hidden][-1], *tower], 1, dropout=dropout, layer_norm=layer_norm)
            for _ in range(shape.outputs)
        )

    def forward(self, inputs: Inputs) -> Tensor:
        flat = inputs.flat()
        gates = self.gates(flat).unflatten(1, self._sizes).softmax(2)
        mixed = torch.bmm(gates, torch.stack([expert(flat) for expert in self.experts], 1))
        return torch.cat([tower(mixed[:, index]) for index, tower in enumerate(self.towers)], 1)

    def _axes(self) -> Axes:
        flat, experts = flat_slots(self._shape), len(self.experts)
        gates = [
            slot
            for name in self._shape.label_names
            for slot in element_slots("gate", experts, name)
        ]
        axes = chain_axes("gates", self.gates, flat, gates)
        for index, expert in enumerate(self.experts):
            axes |= chain_axes(f"experts.{index}", expert, flat)
        # Experts without layers pass their input on to the towers.
        mixed = None if list(self.experts.parameters()) else flat
        for index, tower in enumerate(self.towers):
            axes |= chain_axes(f"towers.{index}", tower, mixed)
        return axes

    def _stable_name(self, name: str) -> str:
        return with_list_named(name, "towers", self._shape.label_names)
