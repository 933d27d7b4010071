from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from headrace.torch._layers import MLP, dot_products, pair_indices
from headrace.torch.models._base import Inputs, Shape
from headrace.torch.models._slots import (
    Axes,
    BuiltInModel,
    Slot,
    chain_axes,
    element_slots,
    label_slots,
    whole_slots,
)


class DLRM(BuiltInModel):
    """DLRM, the deep learning recommendation model: an MLP over all pairwise dot products.

    The numbers pass through the bottom MLP and become one more vector. Without numbers that vector
    is learned, so that every id can still have an effect of its own.

    Args:
        shape: The sizes of the inputs and outputs.
        bottom: The widths of the bottom MLP's hidden layers.
        hidden: The widths of the top MLP's hidden layers.
        dropout: The dropout rate after each hidden layer of the top MLP.
        layer_norm: Whether the top MLP applies layer normalisation before each ReLU.
    """

    _pairs: Tensor

    def __init__(
        self,
        shape: Shape,
        *,
        bottom: Sequence[int] = (64,),
        hidden: Sequence[int] = (64, 32),
        dropout: float = 0.0,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(shape)
        self.register_buffer("_pairs", pair_indices(shape.vectors + 1), persistent=False)
        self.bottom = MLP([max(shape.numbers, 1), *bottom, shape.dim])
        self.top = MLP(
            [shape.dim + len(self._pairs), *hidden],
            shape.outputs,
            dropout=dropout,
            layer_norm=layer_norm,
        )

    def forward(self, inputs: Inputs) -> Tensor:
        numbers, rows = inputs.numbers, inputs.vectors.shape[0]
        bottom = self.bottom(numbers if numbers.shape[1] else inputs.vectors.new_ones(rows, 1))
        return dot_products([bottom, inputs.vectors], self._shape.dim, self._pairs, self.top)

    def _axes(self) -> Axes:
        shape = self._shape
        numbers = whole_slots("number", shape.number_names) or [Slot("constant")]
        bottom = element_slots("bottom", shape.dim)
        # The bottom vector has no name. A dot product is the same in either order.
        vectors: list[tuple[str, ...]] = [(), *((name,) for name in shape.vector_names)]
        dots = [
            Slot("dot", tuple(sorted(later + earlier)))
            for index, later in enumerate(vectors)
            for earlier in vectors[:index]
        ]
        return chain_axes("bottom", self.bottom, numbers, bottom) | chain_axes(
            "top", self.top, bottom + dots, label_slots(shape)
        )

    def _convert(self, parent: BuiltInModel, state: dict[str, Tensor]) -> dict[str, Tensor]:
        if not isinstance(parent, DLRM) or parent._shape.numbers or not self._shape.numbers:
            return state
        # The parent read a constant 1 in place of numbers, so its weights were a second bias.
        return state | {"bottom.0.bias": state["bottom.0.bias"] + state["bottom.0.weight"][:, 0]}
