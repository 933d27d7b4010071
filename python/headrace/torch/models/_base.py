from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from headrace import _core
from headrace._errors import ConfigError
from headrace.torch._layers import side_by_side


class History(NamedTuple):
    """A sequence's padded length, and the place among the vectors of the item that it is about."""

    length: int
    target: int | None = None


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of a model's ``Inputs``, and its number of labels.

    The names are in the order of the inputs and outputs. ``headrace train`` always gives them.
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
        """Of ``Inputs.flat()``."""
        return self.numbers + self.vectors * self.dim

    def number(self, inputs: Inputs, name: str) -> Tensor:
        """One standardised number, as ``[rows, 1]``."""
        index = _index("number", name, self.number_names)
        return inputs.numbers[:, index : index + 1]

    def vector(self, inputs: Inputs, name: str) -> Tensor:
        """One feature's pooled vector, as ``[rows, dim]``."""
        index = _index("vector", name, self.vector_names)
        return inputs.vectors[:, index * self.dim : (index + 1) * self.dim]

    def history(self, inputs: Inputs, name: str) -> tuple[Tensor, Tensor]:
        """One history's vectors and lengths. The model must set ``wants_sequences``."""
        names = [each.removesuffix(":sequence") for each in self.history_names]
        index = _index("history", name, names)
        return inputs.histories[index], inputs.lengths[index]


def _index(kind: str, name: str, names: Sequence[str]) -> int:
    if name not in names:
        raise ConfigError(f'the model has no {kind} "{name}". {_core.suggest(name, list(names))}')
    return names.index(name)


class Inputs(NamedTuple):
    numbers: Tensor
    """``[rows, numbers]``, standardised."""
    vectors: Tensor
    """``[rows, vectors * dim]``: the pooled features side by side."""
    wide: Tensor | None = None
    """``[rows, wide]``: a learned weight for each feature's ids."""
    histories: Sequence[Tensor] = ()
    """Each ``[rows, length, dim]``, oldest first, with zeros after the newest."""
    lengths: Sequence[Tensor] = ()
    """Each ``[rows]``: the ids in a history."""

    def flat(self) -> Tensor:
        return side_by_side([self.numbers, self.vectors])


class Model(nn.Module):
    """A base for a class that a YAML can name. Any ``nn.Module`` of the same form will do."""

    wants_wide: ClassVar[bool] = False
    wants_sequences: ClassVar[bool] = False
