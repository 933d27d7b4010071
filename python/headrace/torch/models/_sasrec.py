from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from headrace._errors import ConfigError
from headrace.torch._layers import MLP
from headrace.torch._transfer import to_device
from headrace.torch.models._base import Inputs, Shape
from headrace.torch.models._slots import Axes, Axis, BuiltInModel, element_slots
from headrace.torch.models._towers import Dropout, no_dropout

_START_SCALE = 0.01
# Sequences are padded only to the longest of their group.
_GROUP_LENGTHS = (0, 8, 24, 72, np.inf)

Attention = Callable[[Tensor], Tensor]


class _Block(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.queries_keys_values = nn.Linear(dim, 3 * dim)
        self.mix = nn.Linear(dim, dim)
        self.feed_forward = MLP([dim, 2 * dim], dim)
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(2))

    def forward(
        self, tokens: Tensor, attend: Attention, drop: Callable[[Tensor], Tensor]
    ) -> Tensor:
        attended = self.mix(attend(self.queries_keys_values(tokens)))
        tokens = self.norms[0](tokens + drop(attended))
        outputs: Tensor = self.norms[1](tokens + drop(self.feed_forward(tokens)))
        return outputs


class SASRec(BuiltInModel):
    """SASRec, for retrieval: a causal transformer over the user's history.

    The sequence begins with a learned start token. The output at its last position is the user's
    vector.

    Args:
        shape: The sizes of the inputs.
        layers: The number of transformer blocks.
        heads: The number of attention heads, which must divide ``dim``.
        dropout: The dropout rate on the inputs and within each block.
    """

    wants_sequences = True

    def __init__(
        self, shape: Shape, *, layers: int = 2, heads: int = 2, dropout: float = 0.5
    ) -> None:
        super().__init__(shape)
        if len(shape.histories) != 1 or shape.dim % heads:
            raise ConfigError("sasrec needs one history, and a dim that its heads divide.")
        self._heads, self._dropout = heads, dropout
        self.positions = nn.Parameter(torch.empty(shape.histories[0].length + 1, shape.dim))
        nn.init.normal_(self.positions, std=_START_SCALE)
        self.norm = nn.LayerNorm(shape.dim)
        self.blocks = nn.ModuleList(_Block(shape.dim) for _ in range(layers))

    def forward(self, inputs: Inputs) -> Tensor:
        [history], [lengths] = inputs.histories, inputs.lengths
        if not torch.compiler.is_compiling():
            return self.all_positions(inputs)[(lengths + 1).cumsum(0) - 1]
        # An exported model cannot have shapes that depend on the lengths.
        tokens = nn.functional.pad(history, (0, 0, 1, 0)) + self.positions
        outputs = self._transform(tokens, self._attend, None)
        return outputs.gather(1, lengths[:, None, None].expand(-1, 1, outputs.shape[2]))[:, 0]

    def all_positions(self, inputs: Inputs, dropout: Dropout | None = None) -> Tensor:
        """``[positions, dim]``: row by row, the vector after 0, 1 and so on of its items."""
        [history], counts = inputs.histories, inputs.lengths[0].numpy(force=True) + 1
        starts = np.cumsum(counts) - counts
        rows = np.repeat(np.arange(len(counts)), counts)
        within = np.arange(len(rows)) - starts[rows]

        def indices(values: NDArray[np.int64]) -> Tensor:
            return to_device(values, history.device)

        items = history.flatten(0, 1).index_select(
            0, indices(rows * history.shape[1] + (within - 1).clip(min=0))
        )
        tokens = items * indices(within > 0)[:, None] + self.positions.index_select(
            0, indices(within)
        )
        groups, order, size = [], np.empty(len(rows), np.int64), 0
        for shortest, longest in pairwise(_GROUP_LENGTHS):
            members = (counts > shortest) & (counts <= longest)
            if not members.any():
                continue
            # Padding repeats the last token, which no earlier one attends to.
            steps = np.arange(counts[members].max())
            own = counts[members, None]
            padded = starts[members, None] + np.minimum(steps, own - 1)
            order[padded[steps < own]] = size + np.flatnonzero(steps < own)
            groups.append(indices(padded))
            size += padded.size

        def attend(projected: Tensor) -> Tensor:
            parts = [
                self._attend(nn.functional.embedding(each, projected)).flatten(0, 1)
                for each in groups
            ]
            empty = projected[:, : history.shape[2]]
            return torch.cat(parts).index_select(0, indices(order)) if parts else empty

        return self._transform(tokens, attend, dropout)

    def _attend(self, projected: Tensor) -> Tensor:
        """From ``[rows, length, 3 * dim]`` to ``[rows, length, dim]``."""
        queries, keys, values = projected.unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)

    def _transform(self, tokens: Tensor, attend: Attention, dropout: Dropout | None) -> Tensor:
        def drop(values: Tensor) -> Tensor:
            return (dropout or no_dropout)(values, self._dropout)

        tokens = drop(self.norm(tokens))
        for block in self.blocks:
            tokens = block(tokens, attend, drop)
        return tokens

    def _axes(self) -> Axes:
        return {"positions": (Axis(element_slots("position", len(self.positions))), None)}
