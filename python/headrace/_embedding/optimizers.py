"""The optimizers of embedding tables. All but ``Proximal`` change only rows with a gradient."""

from __future__ import annotations

from dataclasses import KW_ONLY, asdict, dataclass
from typing import ClassVar

from headrace import _arguments, _core


@dataclass(frozen=True)
class TableOptimizer:
    _kind: ClassVar[str]
    lr: float
    _: KW_ONLY
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            object.__setattr__(self, name, _arguments.number(name, value))

    def _state_size(self, dim: int) -> int:
        return {"sgd": 0, "row_wise_adagrad": 1, "adagrad": dim, "proximal": dim + 2}.get(
            self._kind, 2 * dim
        )

    def _to_native(self) -> _core.Optimizer:
        native = _core.Optimizer()
        native.kind = _core.OptimizerKind[self._kind]
        for name, value in asdict(self).items():
            setattr(native, name, value)
        return native


@dataclass(frozen=True)
class SGD(TableOptimizer):
    """Stochastic gradient descent for a table, as ``torch.optim.SGD``. It keeps no state.

    Args:
        lr: The learning rate.
        weight_decay: Adds this multiple of a row to its gradient, when it has one.
    """

    _kind = "sgd"


@dataclass(frozen=True)
class Adagrad(TableOptimizer):
    """Adagrad for a table, as ``torch.optim.Adagrad``.

    Args:
        lr: The learning rate.
        initial_accumulator: The starting value of the sums of squared gradients.
        eps: Added to the denominator, for numerical stability.
        weight_decay: Adds this multiple of a row to its gradient, when it has one.
    """

    _kind = "adagrad"
    initial_accumulator: float = 0.1
    eps: float = 1e-10


@dataclass(frozen=True)
class RowWiseAdagrad(TableOptimizer):
    """Adagrad with one accumulator per row, which sums the mean of the squared gradient.

    Args:
        lr: The learning rate.
        initial_accumulator: The starting value of the accumulator.
        eps: Added to the denominator, for numerical stability.
        weight_decay: Adds this multiple of a row to its gradient, when it has one.
    """

    _kind = "row_wise_adagrad"
    initial_accumulator: float = 0.1
    eps: float = 1e-10


@dataclass(frozen=True)
class Adam(TableOptimizer):
    """Adam for a table, as ``torch.optim.SparseAdam``. Bias correction counts the tables' steps.

    Args:
        lr: The learning rate.
        beta1: The decay rate of the gradient's running mean.
        beta2: The decay rate of the squared gradient's running mean.
        eps: Added to the denominator, for numerical stability.
        weight_decay: Adds this multiple of a row to its gradient, when it has one.
    """

    _kind = "adam"
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8


@dataclass(frozen=True)
class Ftrl(TableOptimizer):
    """FTRL (follow the regularised leader) for a table, as ``keras.optimizers.Ftrl``.

    Args:
        lr: The learning rate. At 0, a step changes nothing.
        l1: The strength of the L1 penalty.
        l2: The strength of the L2 penalty.
        lr_power: The power of the accumulator by which the learning rate is scaled.
        initial_accumulator: The starting value of the sums of squared gradients.
        weight_decay: Adds this multiple of a row to its gradient, when it has one.
    """

    _kind = "ftrl"
    l1: float = 0.0
    l2: float = 0.0
    lr_power: float = -0.5
    initial_accumulator: float = 0.1


@dataclass(frozen=True)
class Proximal(TableOptimizer):
    """A row-wise adaptive optimizer with an L2 penalty on all rows, and weight averaging.

    The penalty shrinks rare ids fast and common ones hardly at all, so further epochs do not
    overfit. Training lookups give the weights; all other reads give their running average. A step
    still costs time only for the rows that have a gradient.

    Args:
        lr: The learning rate.
        l2: The loss gains ``l2 / 2`` times the squared norm of each row.
        beta2: The decay rate of a row's sum of squared gradients.
        eps: Added to the denominator, for numerical stability.
        weight_decay: Adds this multiple of a row to its gradient, when it has one.
    """

    _kind = "proximal"
    l2: float = 0.0
    beta2: float = 0.999
    eps: float = 1e-8


OPTIMIZERS = {kind._kind: kind for kind in (SGD, Adagrad, RowWiseAdagrad, Adam, Ftrl, Proximal)}
