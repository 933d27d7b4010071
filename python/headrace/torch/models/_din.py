from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from headrace._errors import ConfigError
from headrace.torch._layers import MLP
from headrace.torch.models._base import Inputs, Shape
from headrace.torch.models._slots import (
    Axes,
    Axis,
    BuiltInModel,
    chain_axes,
    element_slots,
    flat_slots,
    label_slots,
    with_list_named,
)


class _Attention(nn.Module):
    """Weighs each item of a history by how it relates to the target, and by how recent it is."""

    _places: Tensor

    def __init__(self, length: int, dim: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("_places", torch.arange(length), persistent=False)
        self.recency = nn.Parameter(0.1 * torch.randn(length, dim))
        self.score = MLP([4 * dim, *widths], outputs=1)

    def forward(self, history: Tensor, lengths: Tensor, target: Tensor) -> Tensor:
        ages = (lengths[:, None] - 1 - self._places).clamp(min=0)
        # The first layer reads [item, target, item * target, recency]. Taken apart, only one
        # quarter of it is applied per item, and that input is never built.
        first, *others = self.score
        assert isinstance(first, nn.Linear)
        of_item, of_target, of_product, of_recency = first.weight.T.chunk(4)
        scores = torch.baddbmm(
            nn.functional.embedding(ages, self.recency @ of_recency)
            + (target @ of_target + first.bias)[:, None],
            history,
            of_item + target[:, :, None] * of_product,
        )
        for layer in others:
            scores = layer(scores)
        # Padding is zeros, so its weight does not matter. As in the paper, there is no softmax.
        pooled = (scores[:, :, 0] + 0.5 ** ages.float())[:, None].bmm(history)[:, 0]
        return torch.cat([pooled, pooled * target], 1)


class DIN(BuiltInModel):
    """DIN, the deep interest network: attention from the candidate to its history, then an MLP.

    It needs at least one history, and each history needs a target.

    Args:
        shape: The sizes of the inputs and outputs.
        attention: The widths of the attention network's hidden layers.
        hidden: The widths of the MLP's hidden layers.
        dropout: The dropout rate after each hidden layer of the MLP.
        layer_norm: Whether the MLP applies layer normalisation before each ReLU.
    """

    wants_sequences = True

    def __init__(
        self,
        shape: Shape,
        *,
        attention: Sequence[int] = (32,),
        hidden: Sequence[int] = (64, 32),
        dropout: float = 0.0,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(shape)
        if not shape.histories or any(history.target is None for history in shape.histories):
            raise ConfigError(
                "din needs a history, and each must have a target: the id feature whose table "
                "it shares."
            )
        self._targets = [
            slice(shape.dim * (each.target or 0), shape.dim * ((each.target or 0) + 1))
            for each in shape.histories
        ]
        self.attention = nn.ModuleList(
            _Attention(each.length, shape.dim, attention) for each in shape.histories
        )
        self.deep = MLP(
            [shape.width + 2 * shape.dim * len(shape.histories), *hidden],
            shape.outputs,
            dropout=dropout,
            layer_norm=layer_norm,
        )

    def forward(self, inputs: Inputs) -> Tensor:
        parts = zip(self.attention, inputs.histories, inputs.lengths, self._targets, strict=True)
        interests = [
            attend(history, lengths, inputs.vectors[:, target])
            for attend, history, lengths, target in parts
        ]
        logits: Tensor = self.deep(inputs.numbers, inputs.vectors, *interests)
        return logits

    def _axes(self) -> Axes:
        shape, dim = self._shape, self._shape.dim
        axes: Axes = {}
        inputs, recency = flat_slots(shape), element_slots("recency", dim)
        for index, name in enumerate(shape.history_names):
            history = shape.histories[index]
            target = shape.vector_names[history.target or 0]
            scored = [
                *element_slots("item", dim, name),
                *element_slots("target", dim, target),
                *element_slots("product", dim, name, target),
                *recency,
            ]
            prefix, ages = f"attention.{index}", element_slots("age", history.length)
            axes |= chain_axes(prefix, self.attention[index], scored)
            axes[f"{prefix}.recency"] = (Axis(ages), Axis(recency))
            inputs += element_slots("interest", dim, name)
            inputs += element_slots("product", dim, name, target)
        return axes | chain_axes("deep", self.deep, inputs, label_slots(shape))

    def _stable_name(self, name: str) -> str:
        return with_list_named(name, "attention", self._shape.history_names)
