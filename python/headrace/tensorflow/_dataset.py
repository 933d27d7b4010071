from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from headrace import _arguments, _core
from headrace._data.batch import Batch
from headrace._data.dataset import Dataset, _Epoch
from headrace._data.padding import PADDING, declared_id_columns, pad_single_ids
from headrace._data.state import Position
from headrace._errors import ConfigError, DataError
from headrace._train.labels import Label, targets_of
from headrace.tensorflow._columns import Column
from headrace.tensorflow._exit import stop_pipelines_at_exit, until_exit

OneLabel = str | Label
Labels = OneLabel | Sequence[OneLabel] | Mapping[str, OneLabel]


def dataset(
    ds: Dataset,
    labels: Labels | None = None,
    *,
    weight: str | None = None,
    mask_null_labels: bool = False,
    lists: Literal["padded", "ragged", "sparse"] = "padded",
    pad: int = PADDING,
    ids: Sequence[str] | None = None,
    files: Any = None,
    context: tf.distribute.InputContext | None = None,
) -> tf.data.Dataset:
    """Returns the batches of an ``hr.Dataset`` as a ``tf.data.Dataset``, ready for ``model.fit``.

    An element is a dict of features. With ``labels`` it is ``(features, labels)``, and with
    ``weight`` or ``mask_null_labels`` it is ``(features, labels, sample weights)``. Each pass reads
    the next epoch of ``ds``, or the rest of an epoch after ``ds.load_state_dict``.

    Args:
        ds: The data to read, with its batch size and order.
        labels: The label columns. One name gives one tensor, a tuple of names gives a tuple, and
            a list gives a dict by column name. A dict maps the model's outputs to columns. An
            ``hr.Label`` in place of a name turns the column's classes into 0 and 1.
        weight: The name of a column of sample weights.
        mask_null_labels: Whether a row whose label is missing gets the sample weight 0, as it
            does when ``weight`` is given. Otherwise a missing label is an error.
        lists: Whether a list column becomes a padded tensor, a ``tf.RaggedTensor`` or a
            ``tf.SparseTensor``.
        pad: The value that pads lists of integers. The default, ``PADDING``, is the value that
            ``headrace.keras.Embedding`` skips.
        ids: The columns of single ids, in which a missing value becomes ``PADDING`` instead of 0.
            By default, they are those that a ``headrace.keras.Embedding`` of this process reads.
        files: Paths to read in place of the source of ``ds``, with its settings and column types:
            a string tensor, or a ``tf.data.Dataset`` of string tensors.
        context: The argument that ``distribute_datasets_from_function`` passes to its function.
            The result then has only that input pipeline's share, in batches for one replica.
    """
    if not isinstance(ds, Dataset):
        raise ConfigError(f"expected an hr.Dataset, not {type(ds)}.")
    _arguments.choice("lists", lists, ("padded", "ragged", "sparse"))
    if context is not None:
        pipelines = context.num_input_pipelines
        size = context.get_per_replica_batch_size(ds._settings["batch_size"]) * pipelines
        whole = ds
        ds = ds._variant(batch_size=size, rank=context.input_pipeline_id, world_size=pipelines)
        ds.set_epoch(whole._start.epoch)
        if whole._start.step > 0:
            ds.load_state_dict(whole.state_dict())
    fill = _arguments.integer("pad", pad, bits=65)
    id_columns = None if ids is None else set(_arguments.texts("ids", ids))
    source = _Source(ds, labels, weight, mask_null_labels, lists, fill, id_columns)
    stop_pipelines_at_exit()
    if files is None:
        # This declares a cardinality, but unlike assert_cardinality lets a resumed pass end early.
        # Without one, Keras would cut every epoch to the length of the first.
        return source.read().repeat().take(len(ds))
    return files.flat_map(source.read) if isinstance(files, tf.data.Dataset) else source.read(files)


class _Source:
    """A generator would copy every column, so ours yields a number that stands for the arrays."""

    def __init__(
        self,
        ds: Dataset,
        labels: Labels | None,
        weight: str | None,
        masks: bool,
        lists: str,
        fill: int,
        id_columns: set[str] | None,
    ) -> None:
        self._id_columns = id_columns
        self._ds, self._weight, self._weighs = ds, weight, masks or weight is not None
        self._structure = (
            {_column_of(label): label for label in labels} if isinstance(labels, list) else labels
        )
        self._labels: list[OneLabel] = [] if labels is None else tf.nest.flatten(self._structure)
        if self._weighs and not self._labels:
            raise ConfigError("weights need labels.")
        if ds._map is None:
            self._columns = {
                name: Column.of_type(name, kind, lists, fill) for name, kind in ds.schema.items()
            }
        else:
            self._columns = {
                name: Column.like(name, column, lists, fill)
                for name, column in _first_batch(ds).items()
            }
        special = [*map(_column_of, self._labels), *filter(None, [weight])]
        for name in [*special, *sorted(id_columns or ())]:
            if name not in self._columns:
                raise DataError(
                    f'the dataset has no column "{name}". '
                    f"{_core.suggest(name, list(self._columns))}"
                )
        self._features = [column for name, column in self._columns.items() if name not in special]
        self._targets = [
            self._columns[label]
            if isinstance(label, str)
            else Column(label.column, np.dtype(np.float32), (), lists, fill)
            for label in self._labels
        ]
        self._waiting: dict[int, list[NDArray[Any]]] = {}
        self._ended_early = self._has_begun = False
        self._peeked_at: tuple[Position, object] | None = None
        self._numbers, self._lock = itertools.count(), threading.Lock()

    def read(self, files: Any = None) -> tf.data.Dataset:
        arguments = () if files is None else (files,)
        numbers = tf.data.Dataset.from_generator(
            lambda *files: until_exit(self._generate(*files)),
            output_signature=tf.TensorSpec((), tf.int64),
            args=arguments,
        )
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        return (
            numbers.map(self._to_element).with_options(options)
            if files is None
            else numbers.map(self._to_element)
        )

    def _generate(self, files: Any = None) -> Generator[int]:
        with self._lock:
            if self._ended_early:
                # A repetition that is empty ends the pass.
                self._ended_early = False
                return
            if self._peeked_at is not None and self._peeked_at[1] is self._ds._iteration:
                self._ds._move_to(self._peeked_at[0])
            start = self._ds._start
            is_resumed = files is None and start.step > 0
            batches = iter(
                self._ds
                if files is None
                else self._ds._variant(np.ravel(np.array(files, object)).tolist())
            )
            may_be_peek = is_resumed and not self._has_begun and _keras_peeks()
            self._peeked_at = (start, self._ds._iteration) if may_be_peek else None
            self._has_begun = True
        for batch in batches:
            number = next(self._numbers)
            self._waiting[number] = self._to_arrays(batch)
            try:
                yield number
            finally:
                self._waiting.pop(number, None)
        if is_resumed:
            self._ended_early, self._peeked_at = True, None

    def _to_arrays(self, batch: Mapping[str, Any]) -> list[NDArray[Any]]:
        # A model may make its layer after its dataset, so each batch asks again.
        id_columns = declared_id_columns() if self._id_columns is None else self._id_columns
        arrays = []
        for column in self._features:
            values = batch[column.name]
            if column.name in id_columns and column.is_single_integer and isinstance(batch, Batch):
                values = pad_single_ids(column.name, batch.ids(column.name))
            arrays += column.to_arrays(values)
        weights = []
        present: NDArray[Any]
        for label, column in zip(self._labels, self._targets, strict=True):
            if isinstance(label, Label):
                values, present = (each[:, 0] for each in targets_of(batch, [label], None))
                arrays.append(values.astype(np.float32))
            else:
                arrays += column.to_arrays(batch[label])
                present = (
                    batch.valid(label) if isinstance(batch, Batch) else np.ones(len(batch[label]))
                )
            if not self._weighs and not present.all():
                raise DataError(
                    f'the label "{column.name}" has nulls. Set mask_null_labels=True to leave them '
                    "out of the loss."
                )
            weights.append(
                (present if self._weight is None else present * batch[self._weight]).astype(
                    np.float32
                )
            )
        return arrays + (weights if self._weighs else [])

    def _take(self, number: np.int64) -> list[NDArray[Any]]:
        return self._waiting.pop(int(number))

    @tf.autograph.experimental.do_not_convert
    def _to_element(self, number: tf.Tensor) -> Any:
        types = [kind for column in (*self._features, *self._targets) for kind in column.types()]
        types += [tf.float32] * (len(self._labels) if self._weighs else 0)
        tensors = iter(tf.nest.flatten(tf.numpy_function(self._take, [number], types)))
        features = {column.name: column.to_tensor(tensors) for column in self._features}
        if not self._labels:
            return features
        parts = [[column.to_tensor(tensors) for column in self._targets]]
        parts += [[tf.ensure_shape(weights, [None]) for weights in tensors]] if self._weighs else []
        return features, *(tf.nest.pack_sequence_as(self._structure, part) for part in parts)


def _keras_peeks() -> bool:
    """On PyTorch, Keras builds a model from a first pass that it leaves after one batch."""
    keras = sys.modules.get("keras")
    return keras is not None and keras.backend.backend() == "torch"


def _column_of(label: OneLabel) -> str:
    return label.column if isinstance(label, Label) else _arguments.text("a label", label)


def _first_batch(ds: Dataset) -> Mapping[str, Any]:
    """The first batch, after ``map``. The dataset's position does not change."""
    batch = next(
        _Epoch(ds, ds._native.read(*ds._start_of(0)), ds._start_of(0)).unreported(), [None]
    )[0]
    if not isinstance(batch, Mapping):
        raise ConfigError(
            "a dataset with a map must have a batch, and map must return a mapping of columns."
        )
    return batch
