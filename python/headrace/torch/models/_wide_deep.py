from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from headrace.torch._fused import Branch, Interaction, fused_sum
from headrace.torch._layers import MLP, pair_products
from headrace.torch.models._base import Inputs, Shape
from headrace.torch.models._slots import (
    Axes,
    Axis,
    BuiltInModel,
    chain_axes,
    element_slots,
    flat_slots,
    label_slots,
    whole_slots,
)


class WideDeep(BuiltInModel):
    """Wide & Deep: a learned weight for each id, plus an MLP over the numbers and vectors.

    Args:
        shape: The sizes of the inputs and outputs.
        hidden: The widths of the MLP's hidden layers.
        dropout: The dropout rate after each hidden layer.
        layer_norm: Whether the MLP applies layer normalisation before each ReLU.
    """

    wants_wide = True

    def __init__(
        self,
        shape: Shape,
        *,
        hidden: Sequence[int] = (64, 32),
        dropout: float = 0.0,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(shape)
        self.deep = MLP(
            [shape.width, *hidden], shape.outputs, dropout=dropout, layer_norm=layer_norm
        )
        # Labels share the weights of ids, and each scales them in its own way.
        self.wide = nn.Parameter(torch.ones(shape.wide, shape.outputs))

    def forward(self, inputs: Inputs) -> Tensor:
        fused = fused_sum(*self._branches(inputs))
        return self._unfused(inputs) if fused is None else fused

    def _branches(self, inputs: Inputs) -> list[Branch]:
        """What ``_unfused`` sums."""
        deep = Branch([inputs.numbers, inputs.vectors], [self.deep])
        return [deep] if inputs.wide is None else [deep, Branch([inputs.wide], self.wide)]

    def _unfused(self, inputs: Inputs) -> Tensor:
        logits: Tensor = self.deep(inputs.numbers, inputs.vectors)
        return logits if inputs.wide is None else torch.addmm(logits, inputs.wide, self.wide)

    def _axes(self) -> Axes:
        shape, labels = self._shape, label_slots(self._shape)
        # The weights of ids start at zero, so a new one has no effect whatever its scale.
        wide = Axis(whole_slots("wide", shape.wide_names))
        return chain_axes("deep", self.deep, flat_slots(shape), labels) | {
            "wide": (wide, Axis(labels))
        }


class DeepFM(WideDeep):
    """DeepFM: Wide & Deep, plus a factorisation machine over all pairs of vectors.

    Args:
        shape: The sizes of the inputs and outputs.
        hidden: The widths of the MLP's hidden layers.
        dropout: The dropout rate after each hidden layer.
        layer_norm: Whether the MLP applies layer normalisation before each ReLU.
        product_gain: The initial factor on the pairwise products, which keeps the tables' L2
            penalty from erasing them. It is reduced beyond ten vectors. ``headrace train`` chooses
            it from the number of rows.
        gated: Whether the factorisation machine scales each vector by a learned gate. A warm start
            sets this, so that a new feature starts without effect.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        hidden: Sequence[int] = (64, 32),
        dropout: float = 0.0,
        layer_norm: bool = False,
        product_gain: float = 1.0,
        gated: bool = False,
    ) -> None:
        super().__init__(shape, hidden=hidden, dropout=dropout, layer_norm=layer_norm)
        count = max(shape.vectors, 1)
        # The many pairs of many features would drown out the rest, so they also get less gain.
        gain = 1 + (product_gain - 1) * min(1.0, 10 / count) ** 4
        scale = gain * min(1.0, 2 / count**0.5, 64 / count**1.5)
        self.pairs = nn.Parameter(torch.full((shape.dim, shape.outputs), scale))
        self.vector_gates = nn.Parameter(torch.ones(shape.vectors)) if gated else None

    def _branches(self, inputs: Inputs) -> list[Branch]:
        dim, gates = self._shape.dim, self.vector_gates
        machine = Branch([inputs.vectors], self.pairs, Interaction.FACTORIZATION, dim, gates)
        return [*super()._branches(inputs), machine]

    def _unfused(self, inputs: Inputs) -> Tensor:
        products = pair_products(inputs.vectors, self._shape.dim, self.vector_gates)
        return torch.addmm(super()._unfused(inputs), products, self.pairs)

    def _axes(self) -> Axes:
        shape = self._shape
        return super()._axes() | {
            "pairs": (Axis(element_slots("product", shape.dim)), Axis(label_slots(shape))),
            "vector_gates": (Axis(whole_slots("gate", shape.vector_names), is_input=True),),
        }

    def _convert(self, parent: BuiltInModel, state: dict[str, Tensor]) -> dict[str, Tensor]:
        if not isinstance(parent, DeepFM) or self.vector_gates is None:
            return state
        return {"vector_gates": torch.ones(parent._shape.vectors)} | state
