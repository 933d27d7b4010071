from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from headrace import _core
from headrace._errors import ConfigError
from headrace.torch._layers import side_by_side


class History(NamedTuple):
    """The shape of one history among a model's ``Inputs``.

    Attributes:
        length: The length to which the history is padded.
        target: The index, among the pooled vectors, of the id feature whose earlier values it
            lists.
    """

    length: int
    target: int | None = None


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes and names of a model's ``Inputs`` and outputs.

    The names are in the order of the inputs and outputs. ``headrace train`` always gives them.

    Args:
        numbers: The number of numeric inputs.
        vectors: The number of pooled embedding vectors.
        dim: The length of each vector.
        outputs: The number of labels.
        wide: The number of wide weights.
        histories: The shape of each history that the model receives as a sequence.
        number_names: The name of each numeric input.
        vector_names: The name of each vector.
        wide_names: The name of each wide weight.
        history_names: The name of each sequence.
        label_names: The name of each label.
    """

    numbers: int
    vectors: int
    dim: int
    outputs: int = 1
    wide: int = 0
    histories: tuple[History, ...] = ()
    number_names: tuple[str, ...] = ()
    vector_names: tuple[str, ...] = ()
    wide_names: tuple[str, ...] = ()
    history_names: tuple[str, ...] = ()
    label_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if min(self.numbers, self.vectors, self.wide) < 0 or min(self.dim, self.outputs) < 1:
            raise ConfigError(
                "a Shape needs counts of 0 or more, and a dim and outputs of 1 or more."
            )
        for field, count in (
            ("number_names", self.numbers),
            ("vector_names", self.vectors),
            ("wide_names", self.wide),
            ("history_names", len(self.histories)),
            ("label_names", self.outputs),
        ):
            names = getattr(self, field)
            if names and not len(names) == len(set(names)) == count:
                raise ConfigError(f"{field} must be {count} different names, not {names!r}.")

    @property
    def width(self) -> int:
        """The number of columns in ``Inputs.flat()``."""
        return self.numbers + self.vectors * self.dim

    def number(self, inputs: Inputs, name: str) -> Tensor:
        """Returns the standardised number ``name`` of ``inputs``, as ``[rows, 1]``."""
        index = _index("number", name, self.number_names)
        return inputs.numbers[:, index : index + 1]

    def vector(self, inputs: Inputs, name: str) -> Tensor:
        """Returns the pooled vector ``name`` of ``inputs``, as ``[rows, dim]``."""
        index = _index("vector", name, self.vector_names)
        return inputs.vectors[:, index * self.dim : (index + 1) * self.dim]

    def history(self, inputs: Inputs, name: str) -> tuple[Tensor, Tensor]:
        """Returns the vectors and the lengths of the history ``name`` of ``inputs``.

        The model must set ``wants_sequences``.
        """
        names = [each.removesuffix(":sequence") for each in self.history_names]
        index = _index("history", name, names)
        return inputs.histories[index], inputs.lengths[index]


def _index(kind: str, name: str, names: Sequence[str]) -> int:
    if name not in names:
        raise ConfigError(f'the model has no {kind} "{name}". {_core.suggest(name, list(names))}')
    return names.index(name)


class Inputs(NamedTuple):
    """The tensors that a model receives for one batch, after the embedding lookup."""

    numbers: Tensor
    """``[rows, numbers]``: the standardised numeric features."""
    vectors: Tensor
    """``[rows, vectors * dim]``: the pooled embedding vectors, side by side."""
    wide: Tensor | None = None
    """``[rows, wide]``: the learned weight of each feature's ids, if the model ``wants_wide``."""
    histories: Sequence[Tensor] = ()
    """For each history, ``[rows, length, dim]``: its vectors, oldest first, padded with zeros."""
    lengths: Sequence[Tensor] = ()
    """For each history, ``[rows]``: its number of ids."""

    def flat(self) -> Tensor:
        """Returns ``numbers`` and ``vectors`` concatenated."""
        return side_by_side([self.numbers, self.vectors])


class Model(nn.Module):
    """An optional base class for your own model, which the YAML names as ``MODULE:CLASS``.

    Any ``nn.Module`` will do that is built as ``CLASS(shape, **options)``, takes ``Inputs`` and
    returns ``[rows, outputs]``.

    Attributes:
        wants_wide: Set it to true on your class to receive ``Inputs.wide``.
        wants_sequences: Set it to true to receive ``Inputs.histories`` and ``Inputs.lengths``.
    """

    wants_wide: ClassVar[bool] = False
    wants_sequences: ClassVar[bool] = False
