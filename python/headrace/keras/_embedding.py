from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from headrace._data.padding import PADDING, declare_id_columns
from headrace._embedding import archive
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.inputs import as_matrix
from headrace._embedding.lookup import Lookup
from headrace._errors import ConfigError
from headrace.keras import _host, _inputs
from headrace.keras._internals import outermost_layer
from headrace.keras._metrics import GlobalMetrics
from headrace.keras._weights import Declaration, TablesWeight, refuse_legacy_format

# The placeholder's gradient in each backward pass. It is too small to add to any norm, and what is
# done to it on its way to the optimizer is then done to the tables' gradients.
UNIT = 2.0**-64
LAYERS: weakref.WeakSet[Embedding] = weakref.WeakSet()


class _Refusal(keras.constraints.Constraint):
    """Every optimizer but ours applies the placeholder's constraint."""

    def __call__(self, _: object) -> None:
        raise ConfigError(
            "this optimizer would never train the tables. Wrap it: "
            "headrace.keras.Optimizer(optimizer, embeddings)."
        )


def _cuts_ids() -> bool:
    """Whether Keras turns int64 inputs into int32, as it does by default on PyTorch."""
    return hasattr(keras.config, "x64_mode") and keras.config.x64_mode() == "off"


class Link:
    """A layer's state, out of the reach of Keras's tracking."""

    def __init__(self, embeddings: Embeddings) -> None:
        self.declaration = Declaration.of(embeddings)
        self.backward_passes = 0
        # Set during an export, to look ids up in TensorFlow itself.
        self.substitute: Callable[[Any], dict[str, Any]] | None = None


@keras.saving.register_keras_serializable("headrace")
class Embedding(keras.layers.Layer):
    """A layer that turns id columns into vectors from embedding tables.

    It takes a dict of columns, and returns a dict with each feature's vectors: ``[rows, dim]`` for
    a pooled feature, and ``[rows, max_length, dim]`` for a sequence. A list column is a plain
    tensor filled up with ``PADDING`` or, under TensorFlow, a ragged or sparse tensor. In a column
    of single ids, ``PADDING`` is a missing value.

    The tables learn only through ``headrace.keras.Optimizer``. They are part of the model's
    ``.keras`` and ``.weights.h5`` files, and of ``get_weights()``.

    Args:
        embeddings: The tables, and the features that read them.
        **kwargs: The arguments of ``keras.layers.Layer``, such as ``name`` and ``trainable``.
    """

    def __init__(self, embeddings: Embeddings, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(embeddings, Embeddings):
            raise ConfigError(f"expected hr.Embeddings, not {type(embeddings)}.")
        for name, feature in embeddings.features.items():
            if feature.pooling is None and not feature._padded:
                raise ConfigError(
                    f'feature "{name}": under Keras a sequence is padded, so it needs a max_length.'
                )
        if _cuts_ids():
            keras.config.set_x64_mode("explicit_x64")
        self.supports_jit = False
        # Columns that the tables do not read may be of any kind.
        self._convert_input_args, self._allow_non_tensor_positional_args = False, True
        self._link = Link(embeddings)
        # Ids carry no gradient, so without this the tables would silently never train.
        self.placeholder = self.add_weight(
            shape=(), initializer="zeros", dtype="float32", autocast=False, name="placeholder"
        )
        self.placeholder.constraint = _Refusal()
        self.tables = TablesWeight(embeddings)
        self._global_metrics = (
            GlobalMetrics(embeddings._group) if embeddings._group.size > 1 else None
        )
        self.built = True
        LAYERS.add(self)
        declare_id_columns(self, [column for _, column, _ in embeddings._columns])

    @property
    def embeddings(self) -> Embeddings:
        """The layer's tables. A model that was loaded from a file has new ones."""
        return self._link.declaration.embeddings

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        tables = self.embeddings.tables
        return {
            name: (tables[each.table].dim,)
            if each.pooling
            else (each.max_length or 1, tables[each.table].dim)
            for name, each in self.embeddings.features.items()
        }

    def compute_output_spec(self, features: Any, training: bool | None = None) -> dict[str, Any]:
        rows = next(iter(_inputs.columns_of(self.embeddings, features).values())).shape[0]
        return {
            name: keras.KerasTensor((rows, *shape), self.compute_dtype)
            for name, shape in self._shapes().items()
        }

    def call(self, features: Any, training: bool | None = None) -> dict[str, Any]:
        shapes, model = self._shapes(), outermost_layer(self)
        if isinstance(getattr(model, "optimizer", None), keras.optimizers.LossScaleOptimizer):
            raise ConfigError(
                "a LossScaleOptimizer cannot skip the tables' steps. Compile with "
                "auto_scale_loss=False, and give the optimizer a loss_scale_factor."
            )
        if _cuts_ids():
            raise ConfigError(
                "Keras would cut the ids to 32 bits. Call "
                'keras.config.set_x64_mode("explicit_x64").'
            )
        if self._global_metrics is not None and model is not self:
            self._global_metrics.watch(model)
        if self._link.substitute is not None:
            vectors = list(self._link.substitute(features).values())
        else:
            vectors = self._look_up(features, training if self.trainable else False, len(shapes))
        return {
            name: keras.ops.cast(keras.ops.reshape(each, (-1, *shape)), self.compute_dtype)
            for (name, shape), each in zip(shapes.items(), vectors, strict=True)
        }

    def _look_up(self, features: Any, training: bool | None, count: int) -> list[Any]:
        embeddings, link, metrics = self.embeddings, self._link, self._global_metrics
        tensors, to_batch = _inputs.flatten(embeddings, features)

        def forward(*arrays: NDArray[Any]) -> tuple[object, list[NDArray[Any]]]:
            batch = to_batch(*arrays)
            found = embeddings.lookup(batch, training=bool(training))
            if metrics is not None:
                metrics.totals.is_stale, metrics.totals.had_rows = True, found.num_rows > 0
            return (batch, found), [found._native.vectors(index) for index in range(count)]

        def backward(ticket: Any, grads: list[NDArray[np.float32] | None]) -> float:
            if training is False:
                raise ConfigError(
                    "the layer was called with training=False, so its tables take no gradient. "
                    "Pass training=True, or set trainable=False."
                )
            # A model whose call() has no `training` says nothing until its gradients come.
            found: Lookup = ticket[1] if training else embeddings.lookup(ticket[0])
            with embeddings._timed():
                embeddings._native.backward(
                    found._native,
                    [
                        None if grad is None else as_matrix("a gradient", grad, grad.shape)
                        for grad in grads
                    ],
                )
            link.backward_passes += 1
            return UNIT

        vectors = _host.join(self.placeholder, tensors, forward, backward, count)
        return vectors if self.trainable else list(map(keras.ops.stop_gradient, vectors))

    def get_config(self) -> dict[str, Any]:
        refuse_legacy_format()
        declaration = keras.saving.serialize_keras_object(self._link.declaration)
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            "embeddings": declaration,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Embedding:
        refuse_legacy_format()
        declaration = keras.saving.deserialize_keras_object(config["embeddings"])
        return cls(**config | {"embeddings": declaration.embeddings})

    def save_own_variables(self, store: Any) -> None:
        store["tables"] = archive.Snapshot(self.embeddings).to_array()

    def load_own_variables(self, store: Any) -> None:
        archive.from_array(self.embeddings, np.asarray(store["tables"]))

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> None:
        raise ConfigError(
            "TensorFlow's own formats would leave the tables out. Use model.save(), or "
            "headrace.keras.export()."
        )


def mask(ids: Any, max_length: int) -> Any:
    """Returns a ``[rows, max_length]`` mask that is true at a sequence's vectors, for attention.

    Args:
        ids: The sequence's column, as a plain tensor filled up with ``PADDING``.
        max_length: The ``max_length`` of the sequence's feature.
    """
    lengths = keras.ops.sum(
        keras.ops.cast(keras.ops.not_equal(ids, np.int64(PADDING)), "int32"), axis=1, keepdims=True
    )
    return keras.ops.less(np.arange(max_length, dtype=np.int32)[None], lengths)
