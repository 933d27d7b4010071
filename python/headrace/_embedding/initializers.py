"""The values of a new row: always a function of the seed, the table's name and the id."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, asdict, dataclass
from typing import ClassVar

from headrace import _arguments, _core


@dataclass(frozen=True)
class Initializer(ABC):
    _kind: ClassVar[str]

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            object.__setattr__(self, name, _arguments.number(name, value))

    @abstractmethod
    def _to_native(self) -> _core.Initializer: ...


@dataclass(frozen=True)
class Normal(Initializer):
    """Initialises rows from a normal distribution, truncated at 3.7 standard deviations.

    Args:
        std: The standard deviation.
        mean: The mean.
    """

    _kind = "normal"
    std: float = 0.01
    _: KW_ONLY
    mean: float = 0.0

    def _to_native(self) -> _core.Initializer:
        return _core.Initializer(_core.Distribution.normal, self.mean, self.std)


@dataclass(frozen=True)
class Uniform(Initializer):
    """Initialises rows from the uniform distribution between ``low`` and ``high``."""

    _kind = "uniform"
    low: float
    high: float

    def _to_native(self) -> _core.Initializer:
        center, spread = (self.low + self.high) / 2, (self.high - self.low) / 2
        return _core.Initializer(_core.Distribution.uniform, center, spread)


@dataclass(frozen=True)
class Constant(Initializer):
    """Initialises every element of a row to ``value``."""

    _kind = "constant"
    value: float = 0.0

    def _to_native(self) -> _core.Initializer:
        return _core.Initializer(_core.Distribution.uniform, self.value, 0.0)


INITIALIZERS: dict[str, type[Initializer]] = {
    kind._kind: kind for kind in (Normal, Uniform, Constant)
}
