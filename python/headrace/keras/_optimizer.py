from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from headrace import _arguments
from headrace._distributed.group import ALONE, Group
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.stepping import Clipping, step_tables
from headrace._errors import ConfigError
from headrace.keras import _host
from headrace.keras._embedding import LAYERS, UNIT, Embedding
from headrace.keras._internals import schedule_of

if TYPE_CHECKING:
    from headrace._distributed.dense import GradientSum

_SETTINGS = (
    "clipvalue",
    "clipnorm",
    "global_clipnorm",
    "gradient_accumulation_steps",
    "loss_scale_factor",
)


class _Tables:
    """The host's side of a step."""

    def __init__(self, embeddings: Sequence[Embeddings]) -> None:
        self.declared, self.layers = list(embeddings), list[Embedding]()
        self.scales: dict[Embeddings, float] = {}
        self._sum: GradientSum | None = None

    @property
    def group(self) -> Group:
        used = (*self.declared, *(layer.embeddings for layer in self.layers))
        return next((each._group for each in used if each._group.size > 1), ALONE)

    def collect(
        self, units: NDArray[np.float32], dense: NDArray[np.float32], scale: float
    ) -> NDArray[np.float32]:
        """Ends a batch: notes the tables' scales, and sums all gradients over the workers."""
        fraction = 1.0
        if self.group.size > 1:
            # The dense module imports PyTorch, which one worker does not need.
            from headrace._distributed.dense import GradientSum, row_fraction

            # Keras's loss is the mean over this worker's rows.
            used = [*self.declared, *(layer.embeddings for layer in self.layers)]
            fraction = row_fraction(self.group, [each._last_rows for each in used], len(dense))
            self._sum = self._sum or GradientSum(self.group)
            dense = self._sum.sum_array(dense, fraction)
        for layer, unit in zip(self.layers, units.tolist(), strict=True):
            passes, layer._link.backward_passes = layer._link.backward_passes, 0
            self.scales[layer.embeddings] = scale * (unit / UNIT / passes if passes else 1)
        for embeddings in self.scales:
            if embeddings._shards is not None:
                embeddings._shards.exchange_gradients(self.scales[embeddings] * fraction)
                embeddings._last_rows = 0
        return dense

    def step(self, clipping: Clipping, dense_squares: float, rate_factor: float) -> float:
        scheduled = () if rate_factor == 1 else self.scales
        rates = [(each, name, each.lr(name)) for each in scheduled for name in each.tables]
        try:
            for embeddings, name, rate in rates:
                embeddings.set_lr(name, rate * rate_factor)
            scaled = list(self.scales.items())
            factor = step_tables(self.group, scaled, clipping, lambda: dense_squares)
        finally:
            for embeddings, name, rate in rates:
                embeddings.set_lr(name, rate)
        return math.nan if factor is None else factor


@keras.saving.register_keras_serializable("headrace")
class Optimizer(keras.optimizers.Optimizer):
    """Updates a Keras model's dense weights and its embedding tables in one step.

    Pass it to ``compile`` in place of the optimizer that it wraps. That optimizer updates the
    dense weights, and each table's own optimizer updates the rows that the batch used.

    It takes over the inner optimizer's ``clipvalue``, ``clipnorm``, ``global_clipnorm``,
    ``gradient_accumulation_steps`` and ``loss_scale_factor``, and applies them to the dense
    weights and to the tables. ``clipnorm`` treats each table as one variable. A step with a
    gradient that is not finite changes nothing.

    Args:
        inner_optimizer: The optimizer of the dense weights, such as ``keras.optimizers.Adam()``.
        embeddings: The ``hr.Embeddings`` that must be trained, or a list of them. The optimizer
            also finds the tables of every ``Embedding`` layer among the trainable weights.
        base_learning_rate: The tables follow the inner optimizer's schedule: each table's
            learning rate is multiplied by the inner rate divided by this value. The default is
            the inner rate at construction, or the peak of its schedule.
        **settings: ``name``, or any of the five settings above in place of the inner optimizer's.
    """

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer,
        embeddings: Embeddings | Sequence[Embeddings] = (),
        *,
        base_learning_rate: float | None = None,
        **settings: Any,
    ) -> None:
        listed = list(embeddings) if isinstance(embeddings, Sequence) else [embeddings]
        if not isinstance(inner_optimizer, keras.optimizers.Optimizer) or not all(
            isinstance(each, Embeddings) for each in listed
        ):
            raise ConfigError(
                "expected a Keras optimizer, and then hr.Embeddings or a list of them."
            )
        for name in _SETTINGS:
            settings[name] = settings.get(name) or getattr(inner_optimizer, name)
        super().__init__(learning_rate=0.0, **settings)
        for name in _SETTINGS:
            setattr(inner_optimizer, name, None)
        self.inner_optimizer = inner_optimizer
        self._tables = _Tables(listed)
        self.base_learning_rate = (
            _peak_rate(inner_optimizer)
            if base_learning_rate is None
            else _arguments.number("base_learning_rate", base_learning_rate)
        )

    @property
    def learning_rate(self) -> Any:
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.inner_optimizer.learning_rate = value

    @property
    def variables(self) -> list[Any]:
        return [*self._variables, *self.inner_optimizer.variables]

    def scale_loss(self, loss: Any) -> Any:
        # For a worker whose slice has no rows, Keras's loss is an empty vector.
        return super().scale_loss(ops.sum(loss))

    def build(self, variables: Sequence[Any]) -> None:
        placeholders = {self._var_key(layer.placeholder): layer for layer in LAYERS}
        self._tables.layers = [
            placeholders[key] for key in map(self._var_key, variables) if key in placeholders
        ]
        for embeddings in self._tables.declared:
            is_trained = any(layer.embeddings is embeddings for layer in self._tables.layers)
            trainable = [layer.trainable for layer in LAYERS if layer.embeddings is embeddings]
            if not is_trained and trainable and all(trainable):
                raise ConfigError(
                    "the tables would get no gradient. Include the layer's trainable_weights, or "
                    "set its trainable=False."
                )
        super().build(list(variables))
        self._dense = [
            variable for variable in variables if self._var_key(variable) not in placeholders
        ]
        self.inner_optimizer.build(list(self._dense))
        if self._tables.group.size > 1:
            self._copy_from_first_worker()

    def _copy_from_first_worker(self) -> None:
        from headrace._distributed.dense import copy_arrays_from_first

        with _host.eagerly():
            arrays = [np.array(ops.convert_to_numpy(each), order="C") for each in self._dense]
            copy_arrays_from_first(self._tables.group, arrays)
            for variable, array in zip(self._dense, arrays, strict=True):
                variable.assign(array)

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        variables = list(
            self._trainable_variables if trainable_variables is None else trainable_variables
        )
        if not self.built:
            with keras.name_scope(self.name, caller=self):
                self.build(variables)
        self._check_variables_are_known(variables)
        given = {
            self._var_key(variable): grad for grad, variable in zip(grads, variables, strict=True)
        }
        batches, loss_scale = self.gradient_accumulation_steps or 1, self.loss_scale_factor or 1
        dense = self._collect(given, 1 / (batches * loss_scale))
        used = [variable for variable in self._dense if self._var_key(variable) in dense]
        gradients = [dense[self._var_key(variable)] for variable in used]
        if batches == 1:
            self._step(gradients, used, ops.convert_to_tensor(True))
        else:
            sums = [
                self._accumulated_gradients[self._get_variable_index(variable)] for variable in used
            ]
            totals = [total + gradient for total, gradient in zip(sums, gradients, strict=True)]
            is_due = (self._iterations + 1) % batches == 0
            self._step(totals, used, is_due)
            for variable, total in zip(sums, totals, strict=True):
                variable.assign(ops.where(is_due, ops.zeros_like(total), total))
        self._iterations.assign_add(1)

    def _collect(self, given: dict[Any, Any], scale: float) -> dict[Any, Any]:
        """The dense gradients over all workers, times ``scale``."""
        tables, distributed, dense = self._tables, self._tables.group.size > 1, {}
        for variable in self._dense:
            grad = given.get(self._var_key(variable))
            if grad is not None or distributed:
                # Slices of repeated rows have the wrong norm until they are summed.
                whole = ops.zeros_like(variable) if grad is None else _host.densify(grad)
                dense[self._var_key(variable)] = whole if scale == 1 else whole * scale
        units = [given.get(self._var_key(layer.placeholder)) for layer in tables.layers]
        sent = [
            ops.reshape(ops.cast(grad, "float32"), [-1]) for grad in dense.values() if distributed
        ]
        inputs = [
            _joined([ops.reshape(UNIT if unit is None else unit, [1]) for unit in units]),
            _joined(sent),
        ]
        [flat] = _host.call(
            lambda *arrays: [tables.collect(arrays[0], arrays[1], scale)], inputs, ["float32"]
        )
        if not distributed:
            return dense
        start = 0
        for variable in self._dense:
            size = math.prod(variable.shape)
            dense[self._var_key(variable)] = ops.cast(
                ops.reshape(flat[start : start + size], variable.shape), variable.dtype
            )
            start += size
        return dense

    def _step(self, grads: list[Any], variables: list[Any], is_due: Any) -> None:
        """The host is called outside of any branch: only there does a graph keep calls in order."""
        squares = sum(
            (ops.sum(ops.square(ops.cast(grad, "float32"))) for grad in grads),
            ops.zeros((), "float32"),
        )
        if self.clipvalue or self.clipnorm:
            grads = self._clip_gradients(grads)
        clipping = Clipping(
            self.clipvalue or None, None, self.global_clipnorm or None, self.clipnorm or None
        )

        def on_host(value: NDArray[Any], rate: NDArray[Any], due: NDArray[Any]) -> _host.Arrays:
            if not due:
                return [np.array(math.nan, np.float32)]
            factor = self._tables.step(clipping, float(value), self._rate_factor(float(rate)))
            return [np.array(factor, np.float32)]

        rate = ops.cast(ops.convert_to_tensor(self.learning_rate), "float32")
        [factor] = _host.call(on_host, [squares, rate, is_due], ["float32"])
        factor = ops.reshape(factor, ())

        def update() -> None:
            self.inner_optimizer.apply(
                [grad * ops.cast(factor, grad.dtype) for grad in grads]
                if self.global_clipnorm
                else grads,
                variables,
            )

        if grads:
            ops.cond(ops.isnan(factor), lambda: None, update)

    def _rate_factor(self, rate: float) -> float:
        base = float(np.float32(self.base_learning_rate))
        if rate == base:
            return 1.0
        if base <= 0:
            raise ConfigError(
                "the tables' rates cannot follow a learning rate that began at 0. Give "
                "headrace.keras.Optimizer the base_learning_rate at which they have their own."
            )
        return rate / base

    def finalize_variable_values(self, variables: Sequence[Any]) -> None:
        if self.built:
            self.inner_optimizer.finalize_variable_values(self._dense)

    def get_config(self) -> dict[str, Any]:
        inner = keras.saving.serialize_keras_object(self.inner_optimizer)
        return {
            "name": self.name,
            "inner_optimizer": inner,
            "base_learning_rate": self.base_learning_rate,
            **{name: getattr(self, name) for name in _SETTINGS},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Optimizer:
        inner = keras.saving.deserialize_keras_object(config["inner_optimizer"], custom_objects)
        return cls(**config | {"inner_optimizer": inner})


def _peak_rate(optimizer: keras.optimizers.Optimizer) -> float:
    """A schedule is sampled, because one with a warm-up starts far below its working rate."""
    schedule = schedule_of(optimizer)
    if schedule is None:
        return float(ops.convert_to_numpy(optimizer.learning_rate))
    steps = {0, getattr(schedule, "warmup_steps", 0), *np.geomspace(1, 2**24, 200).astype(int)}
    rates = [ops.convert_to_numpy(schedule(ops.convert_to_tensor(int(step)))) for step in steps]
    return float(np.nanmax(rates))


def _joined(vectors: list[Any]) -> Any:
    return ops.concatenate(vectors) if vectors else ops.zeros((0,), "float32")
