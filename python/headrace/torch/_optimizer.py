from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from headrace import _arguments, _core
from headrace._distributed.dense import CarriedSum, GradientSum, copy_from_first, row_fraction
from headrace._distributed.group import ALONE, current_group
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.stepping import Clipping, step_tables
from headrace._errors import CheckpointError, ConfigError
from headrace.torch._compiler import never_compiled
from headrace.torch._internals import foreach_mul_, foreach_norm
from headrace.torch._probe import Anchor, probe_of
from headrace.torch._transfer import Readback

_STATE_VERSION = 1


class Optimizer(torch.optim.Optimizer):
    """Updates the dense model and the embedding tables in one step.

    Use it in place of the PyTorch optimizer that it wraps. That optimizer updates the dense
    parameters, and each table's own optimizer updates the rows that the batch used.

    ``param_groups`` holds the dense optimizer's groups and then one per table, so PyTorch's
    schedulers and ``GradScaler`` cover both. A step with a gradient that is not finite changes
    nothing.

    With several workers, the constructor copies the first worker's dense parameters to all, and
    each step combines the workers' gradients into those of one worker with the whole batch.

    Args:
        dense: The optimizer of the dense model, or ``None`` if there is none.
        embeddings: The ``hr.Embeddings`` whose tables it updates, or a list of them.
        global_clipnorm: The largest norm of all gradients together, dense and table. It is
            applied after ``clipvalue`` and ``row_clipnorm``.
        clipvalue: The largest absolute value of any gradient's element. It is applied first.
        row_clipnorm: The largest norm of each table row's gradient.
        reduction: How the loss combines a worker's rows; it matters only with several workers.
            With ``"mean"``, each worker's gradients are weighted by its fraction of the batch's
            rows. With ``"sum"``, they are added as they are.

    Attributes:
        dense: The wrapped optimizer.
        skipped_steps: The number of steps that were skipped for a gradient that was not finite.
    """

    def __init__(
        self,
        dense: torch.optim.Optimizer | None,
        embeddings: Embeddings | Sequence[Embeddings],
        global_clipnorm: float | None = None,
        *,
        clipvalue: float | None = None,
        row_clipnorm: float | None = None,
        reduction: Literal["sum", "mean"] = "mean",
    ) -> None:
        self._by_rows = _arguments.choice("reduction", reduction, ("sum", "mean")) == "mean"
        listed = list(embeddings) if isinstance(embeddings, Sequence) else [embeddings]
        if not isinstance(dense, torch.optim.Optimizer | None):
            raise ConfigError(f"the first argument must be a PyTorch optimizer, not {type(dense)}.")
        if not all(isinstance(item, Embeddings) for item in listed):
            raise ConfigError("the second argument must be hr.Embeddings, or a list of them.")
        self.dense = dense
        self.skipped_steps = 0
        self._embeddings = list(dict.fromkeys(listed))
        self._clipping = Clipping(clipvalue, row_clipnorm, global_clipnorm)
        self._tables = [(item, name) for item in self._embeddings for name in item.tables]
        # The rates last sent to the tables. One that no group changed may be set on its table.
        self._rates = [item.lr(name) for item, name in self._tables]

        self._probes = [probe_of(item) for item in self._embeddings]
        probes = [probe.parameter for probe in self._probes]
        super().__init__([{"params": probes}], {} if dense is None else dict(dense.defaults))
        self._table_groups: list[dict[str, Any]] = [
            {**self.defaults, "params": [] if index else probes, "lr": lr, "table": name}
            for index, ((_, name), lr) in enumerate(zip(self._tables, self._rates, strict=True))
        ]
        self._join_groups()

        alone = bool(listed) and all(item._alone for item in self._embeddings)
        self._group = ALONE if alone else current_group()
        self._sum: GradientSum | None = None
        self._row_fraction: float | None = None
        copy_from_first(self._group, self._parameters())
        # A scaler would otherwise skip the step on only the worker that overflowed.
        self._step_supports_amp_scaling = self._group.size > 1
        for probe in self._probes:
            probe.stepped_by(self)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients. Returns the loss that ``closure`` computes, if one is given."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._send_rates()
        norm = _DenseNorm(self._clipping.clipvalue)
        sums: list[Tensor] = []
        counts: Readback | None = None

        def start_norm() -> None:
            nonlocal sums, counts
            if carried is not None:
                return
            if self._sum is None:
                norm.start(self._dense_gradients())
            else:
                sums, present = self._sum.finish()
                counts = Readback(present)
                norm.start(sums)
            # The tables' wait for their own norm then brings these copies too.
            for item in self._embeddings:
                if item._gpu is not None:
                    _core.follow_stream(item._native, item._gpu.stream)

        with torch.no_grad():
            scales = [probe.settle() for probe in self._probes]
            weight, carried = self._start_sum()
            scaled = [
                (item, weight * scale * probe.weight)
                for item, probe, scale in zip(self._embeddings, self._probes, scales, strict=True)
            ]
            factor = step_tables(
                self._group, scaled, self._clipping, norm.squares, carried, start_norm
            )
            if carried is not None:
                sums, present = carried.finish()
                self._take_sums(sums, present.tolist())
            elif counts is not None:
                self._take_sums(sums, counts.tolist())
            if factor is not None and factor != 1 and (grads := self._dense_gradients()):
                foreach_mul_(grads, factor)
        if factor is None:
            self.skipped_steps += 1
        elif self.dense is not None:
            self.dense.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients of the dense parameters and of the tables."""
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)
        for item in self._embeddings:
            item.zero_grad()

    @contextlib.contextmanager
    def _summing(self) -> Iterator[None]:
        """For losses that already hold their share of the whole batch."""
        by_rows, self._by_rows = self._by_rows, False
        try:
            yield
        finally:
            self._by_rows = by_rows

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group of parameters to the dense optimizer."""
        if not hasattr(self, "_table_groups"):
            # The base class is being set up. Its own method would import PyTorch's compiler.
            self.param_groups.append(param_group)
        elif self.dense is None:
            raise ConfigError("there is no dense optimizer to add parameters to.")
        else:
            self.dense.add_param_group(param_group)
            self._join_groups()

    def state_dict(self) -> dict[str, Any]:
        """Returns the dense optimizer's state and the tables' learning rates.

        The optimizer state of each table row is saved with its table, and not here.
        """
        return {
            "version": _STATE_VERSION,
            "dense": None if self.dense is None else self.dense.state_dict(),
            "tables": [{k: v for k, v in g.items() if k != "params"} for g in self._table_groups],
            "skipped_steps": self.skipped_steps,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what ``state_dict`` returned. Raises ``CheckpointError`` for other tables."""
        if state_dict.get("version") != _STATE_VERSION:
            raise CheckpointError(
                "this release cannot read that as a headrace.torch.Optimizer's state."
            )
        names = [group["table"] for group in state_dict["tables"]]
        if names != [name for _, name in self._tables]:
            raise CheckpointError(f"the optimizer's state is of other tables: {names}.")
        if self.dense is not None:
            self.dense.load_state_dict(state_dict["dense"])
        for group, saved in zip(self._table_groups, state_dict["tables"], strict=True):
            group.update(saved)
        self.skipped_steps = state_dict["skipped_steps"]
        self._join_groups()

    def _join_groups(self) -> None:
        self.param_groups = [*(self.dense.param_groups if self.dense else ()), *self._table_groups]
        if self.dense is not None:
            self.state = self.dense.state

    def _send_rates(self) -> None:
        for index, group in enumerate(self._table_groups):
            if group["lr"] != self._rates[index]:
                item, name = self._tables[index]
                item.set_lr(name, float(group["lr"]))
                self._rates[index] = float(group["lr"])

    def _parameters(self) -> list[Tensor]:
        if self.dense is None:
            return []
        return [parameter for group in self.dense.param_groups for parameter in group["params"]]

    def _gradients(self) -> list[Tensor | None]:
        return [None if isinstance(each, Anchor) else each.grad for each in self._parameters()]

    def _weigh(self, fraction: float) -> None:
        """Notes this worker's fraction of a batch, by which the step multiplies its gradients.

        Those that have accumulated from batches with another fraction are rescaled to make up for
        that. A slice without rows adds no gradient, and so needs no weight.
        """
        before = self._row_fraction
        if not self._by_rows or (before and not fraction):
            return
        self._row_fraction = fraction
        if before and before != fraction:
            for grad in self._gradients():
                if grad is not None:
                    grad.detach().mul_(before / fraction)
            for probe in self._probes:
                probe.weight *= before / fraction

    def _start_sum(self) -> tuple[float, CarriedSum | None]:
        """Returns what this worker's gradients must be multiplied by.

        Dense gradients that can travel with the tables' come with it. Others start on their way.
        """
        if self._group.size == 1:
            return 1.0, None
        parameters, scale = self._parameters(), 1.0
        is_carried = all(each.is_cpu and each.dtype == torch.float32 for each in parameters)
        # Only a carried sum checks for itself that the workers have the same parameters.
        if self._by_rows or not is_carried:
            fraction = row_fraction(
                self._group,
                [item._last_rows for item in self._embeddings],
                sum(parameter.numel() for parameter in parameters),
            )
            if self._by_rows:
                scale = fraction if self._row_fraction is None else self._row_fraction
        self._row_fraction = None
        if (loss_scale := getattr(self, "grad_scale", None)) is not None:
            scale /= float(loss_scale)
        gradients, shapes = self._gradients(), [each.shape for each in parameters]
        if is_carried:
            return scale, CarriedSum(
                self._group, gradients, shapes, scale, self._clipping.clipvalue
            )
        self._sum = self._sum or GradientSum(self._group, parameters[0].device)
        self._sum.start(gradients, shapes, scale)
        return scale, None

    def _take_sums(self, sums: Sequence[Tensor], counts: Sequence[float]) -> None:
        for parameter, total, count in zip(self._parameters(), sums, counts, strict=True):
            if not isinstance(parameter, Anchor):
                parameter.grad = total.to(parameter) if count else None

    def _dense_gradients(self) -> list[Tensor]:
        grads = []
        for parameter, grad in zip(self._parameters(), self._gradients(), strict=True):
            if grad is not None and grad.is_sparse:
                parameter.grad = grad.coalesce()
                grads.append(parameter.grad.values())
            elif grad is not None:
                grads.append(grad)
        return grads


class _DenseNorm:
    """Measures the dense gradients and bounds their elements, without waiting for their device."""

    def __init__(self, clipvalue: float | None) -> None:
        self._clipvalue = clipvalue
        self._norms: list[Readback] = []

    def start(self, grads: list[Tensor]) -> None:
        if not grads:
            return
        self._norms.append(_norms_of(grads))
        if self._clipvalue is not None:
            for grad in grads:
                grad.clamp_(-self._clipvalue, self._clipvalue)
            self._norms.append(_norms_of(grads))

    def squares(self) -> float:
        """The squared norm after clipping, which is not finite if it was not before."""
        if not self._norms:
            return 0.0
        # The later copy is read first, since a wait for it serves both.
        squares = [sum(norm * norm for norm in each.tolist()) for each in reversed(self._norms)]
        return float(squares[0] if math.isfinite(squares[-1]) else squares[-1])


def _norms_of(grads: list[Tensor]) -> Readback:
    norms = foreach_norm([grad.float() if grad.itemsize < 4 else grad for grad in grads])
    return Readback(torch.stack([norm.to(norms[0].device) for norm in norms]))
