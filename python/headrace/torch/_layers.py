"""Dense layers that run as fused operators on the CPU, and as PyTorch's operators elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headrace._errors import ConfigError
from headrace.torch._fused import Branch, Chain, Interaction, fused_sum


class MLP(Chain):
    """A multi-layer perceptron with ReLU activations, which runs as one fused operator on the CPU.

    Call it with one or more ``[rows, columns]`` tensors, which it reads as if concatenated.

    Args:
        widths: The number of columns in all inputs together, and then the width of each hidden
            layer.
        outputs: The width of a final linear layer without an activation; by default, there is none.
        dropout: The dropout rate after each hidden layer.
        layer_norm: Whether to apply layer normalisation before each ReLU.
    """

    def __init__(
        self,
        widths: Sequence[int],
        outputs: int | None = None,
        *,
        dropout: float = 0.0,
        layer_norm: bool = False,
    ) -> None:
        if min(widths, default=0) < 1:
            raise ConfigError(f"the widths of layers must be 1 or more, not {list(widths)}.")
        layers: list[nn.Module] = []
        for before, after in pairwise(widths):
            layers += [
                nn.Linear(before, after),
                nn.Sequential(nn.LayerNorm(after), nn.ReLU(inplace=True))
                if layer_norm and after > 1
                else nn.ReLU(inplace=True),
                nn.Dropout(dropout) if dropout else nn.Identity(),
            ]
        super().__init__(*layers, *([] if outputs is None else [nn.Linear(widths[-1], outputs)]))

    def forward(self, *inputs: Tensor) -> Tensor:
        if len(self) and (fused := fused_sum(Branch(inputs, list(self)))) is not None:
            return fused
        outputs: Tensor = super().forward(side_by_side(inputs))  # type: ignore[no-untyped-call]
        return outputs

    def __getitem__(self, index: int | slice) -> Any:
        layers = list(self)
        return nn.Sequential(*layers[index]) if isinstance(index, slice) else layers[index]


class FactorizationMachine(nn.Module):
    """A factorisation machine's second-order term: the sum of all pairwise dot products.

    It takes any number of vectors side by side, as ``[rows, count * dim]``, and returns
    ``[rows, outputs]``. Its ``weight`` scales each of the ``dim`` elements for each output, and
    starts at 1.

    Args:
        dim: The length of each vector.
        outputs: The number of outputs.
    """

    def __init__(self, dim: int, outputs: int = 1) -> None:
        super().__init__()
        if min(dim, outputs) < 1:
            raise ConfigError(f"dim and outputs must be 1 or more, not {dim} and {outputs}.")
        self.weight = nn.Parameter(torch.ones(dim, outputs))

    def forward(self, vectors: Tensor) -> Tensor:
        dim = self.weight.shape[0]
        fused = fused_sum(Branch([vectors], self.weight, Interaction.FACTORIZATION, dim))
        return pair_products(vectors, dim) @ self.weight if fused is None else fused


class DotInteraction(nn.Module):
    """DLRM's interaction: the first vector, followed by the dot products of all pairs of vectors.

    Call it with one or more tensors that hold whole vectors side by side.

    Args:
        count: The number of vectors in all inputs together.
        dim: The length of each vector.
        top: A module to apply to the ``dim + count * (count - 1) // 2`` resulting columns.
    """

    _pairs: Tensor

    def __init__(self, count: int, dim: int, top: nn.Module | None = None) -> None:
        super().__init__()
        if min(count, dim) < 1:
            raise ConfigError(f"count and dim must be 1 or more, not {count} and {dim}.")
        self.count, self.dim = count, dim
        self.top = nn.Identity() if top is None else top
        self.register_buffer("_pairs", pair_indices(count), persistent=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        if (columns := sum(each.shape[-1] for each in inputs)) != self.count * self.dim:
            raise ConfigError(
                f"expected {self.count} vectors of {self.dim}, but the inputs have {columns} "
                "columns."
            )
        return dot_products(inputs, self.dim, self._pairs, self.top)


def side_by_side(inputs: Sequence[Tensor]) -> Tensor:
    filled = [each for each in inputs if each.shape[-1] or each.requires_grad] or [inputs[0]]
    return torch.cat(filled, -1) if len(filled) > 1 else filled[0]


def pair_products(vectors: Tensor, dim: int, gates: Tensor | None = None) -> Tensor:
    """The sum of the elementwise products of all pairs, as ``[rows, dim]``."""
    vectors = vectors.unflatten(1, (vectors.shape[1] // dim, dim))
    if gates is not None:
        vectors = vectors * gates[:, None]
    return 0.5 * (vectors.sum(1).square() - vectors.square().sum(1))


def pair_indices(count: int) -> Tensor:
    """Where the products of different vectors lie in the flattened matrix of all products."""
    later, earlier = np.tril_indices(count, -1)
    return torch.tensor(later * count + earlier)


def dot_products(inputs: Sequence[Tensor], dim: int, pairs: Tensor, top: nn.Module) -> Tensor:
    """``pairs`` are the ``pair_indices`` of the inputs' vectors."""
    if (fused := fused_sum(Branch(inputs, [top], Interaction.DOT_PRODUCTS, dim))) is not None:
        return fused
    columns = fused_sum(Branch(inputs, [], Interaction.DOT_PRODUCTS, dim))
    if columns is None:
        flat = side_by_side(inputs)
        rows, count = flat.shape[0], flat.shape[1] // dim
        vectors = flat.reshape(rows, count, dim)
        dots = torch.bmm(vectors, vectors.mT).flatten(1).gather(1, pairs.expand(rows, -1))
        columns = torch.cat([flat[:, :dim], dots], 1)
    outputs: Tensor = top(columns)
    return outputs
