"""Exports a user's own module: it is cut at its lookups and columns, and the rest is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace import _arguments
from headrace._arguments import StrPath
from headrace._data.batch import Batch
from headrace._data.dataset import Dataset
from headrace._embedding.archive import Snapshot
from headrace._embedding.embeddings import Embeddings
from headrace._errors import ConfigError, DataError
from headrace._recipe.config import Config
from headrace._recipe.export_folder import Export, write_export
from headrace._recipe.module_schema import ModelInput, ModuleSchema, pinned_fields
from headrace._recipe.tables import Wants
from headrace._storage.outputs import empty_folder
from headrace.torch._batches import TensorBatch
from headrace.torch._embedding import Embedding
from headrace.torch._learner import Learner
from headrace.torch._tracing import Scores, require_exporter, require_same_scores, to_onnx

_TRACED_ROWS = 3
_CHECKED_ROWS = (1, 64)
_PACKED = ModelInput("packed")
_TABLE_TYPES = ("float32", "float16", "bfloat16", "int8")

Provider = Callable[[ModelInput], Tensor]


def _untraceable(what: str) -> ConfigError:
    return ConfigError(f"cannot export the model, because {what}")


class _TracedBatch(Mapping[str, Any]):
    """Stands for a ``TensorBatch``, and asks ``provide`` for each tensor that the model reads."""

    def __init__(self, example: Batch, provide: Provider) -> None:
        self._example, self._provide = example, provide

    def __getitem__(self, name: str) -> Tensor:
        column = self._example[name]
        if not isinstance(column, np.ndarray) or column.dtype.kind not in "biufM":
            raise _untraceable(
                f'it reads the text or the lists of the column "{name}" itself. Read it with '
                "hr.Field(hash=True), or with max_length and pad."
            )
        return self._provide(ModelInput("column", name))

    def __contains__(self, name: object) -> bool:
        return name in self._example

    def __iter__(self) -> Iterator[str]:
        return iter(self._example)

    def __len__(self) -> int:
        return len(self._example)

    @property
    def num_rows(self) -> int:
        return self._provide(_PACKED).shape[0]

    def valid(self, name: str) -> Tensor:
        return self._provide(ModelInput("valid", name))

    def __getattr__(self, name: str) -> Any:
        if name in ("ids", "epoch", "step", "is_last"):
            raise _untraceable(f"it uses batch.{name}. Give the layer the batch itself.")
        raise AttributeError(name)


class _TracedLookup(Mapping[str, Any]):
    """Stands for a ``TensorLookup``."""

    def __init__(self, embeddings: Embeddings, names: Sequence[str], provide: Provider) -> None:
        self._embeddings, self._names, self._provide = embeddings, names, provide

    @property
    def packed(self) -> Tensor:
        features = self._embeddings.features
        if len(self._names) == len(features):
            return self._provide(_PACKED)
        pooled = [self[name] for name in self._names if features[name].pooling is not None]
        return torch.cat(pooled, 1) if pooled else self._provide(_PACKED)[:, :0]

    @property
    def num_rows(self) -> int:
        return self._provide(_PACKED).shape[0]

    def __getitem__(self, name: str) -> Tensor:
        features, tables = self._embeddings.features, self._embeddings.tables
        if features[name]._padded:
            return self._provide(ModelInput("sequence", name))
        if features[name].pooling is None:
            raise _untraceable(f'the feature "{name}" is ragged. Pad it with a max_length.')
        before = list(features.values())[: list(features).index(name)]
        start = sum(tables[each.table].dim for each in before if each.pooling is not None)
        return self._provide(_PACKED)[:, start : start + tables[features[name].table].dim]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def lengths(self, name: str) -> Tensor:
        return self._provide(ModelInput("lengths", name))

    def mask(self, name: str) -> Tensor:
        lengths = self.lengths(name)
        return torch.arange(self[name].shape[1], device=lengths.device) < lengths[:, None]


@contextlib.contextmanager
def _cut_at_lookups(model: torch.nn.Module) -> Iterator[None]:
    layers = [layer for layer in model.modules() if isinstance(layer, Embedding)]

    def look_up(batch: Any, features: Sequence[str] | None = None) -> _TracedLookup:
        if not isinstance(batch, _TracedBatch):
            raise _untraceable(
                "it looks up ids that it has made itself. Give the layer the batch, and make the "
                "ids with the dataset's fields."
            )
        embeddings = layers[0].embeddings
        names = list(embeddings._select(features).numbered)
        return _TracedLookup(embeddings, names, batch._provide)

    try:
        for layer in layers:
            vars(layer)["forward"] = look_up
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def export_module(
    learner: Learner, folder: StrPath, dataset: Dataset, tables: str | None, parent: StrPath | None
) -> None:
    """All workers call it, and the first writes."""
    require_exporter()
    dtype = None if tables is None else _arguments.choice("tables", tables, _TABLE_TYPES)
    if len(learner.embeddings) != 1:
        raise _untraceable(
            f"it has {len(learner.embeddings)} hr.Embeddings. Declare all its tables in one."
        )
    if dataset._map is not None:
        raise _untraceable(
            "the dataset's map is Python code. Use fields, or move it into forward()."
        )
    group, [embeddings] = learner.group, learner.embeddings
    group.on_first("exporting", lambda: empty_folder(folder).name)
    modes = {module: module.training for module in learner.model.modules()}
    try:
        learner.model.eval()
        with torch.no_grad():
            export = group.jointly("exporting", lambda: _trace(learner, dataset))
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    snapshot = Snapshot(embeddings)
    group.on_first(
        "exporting",
        lambda: write_export(empty_folder(folder), export, snapshot.folder, dtype, parent),
    )


def _trace(learner: Learner, dataset: Dataset) -> Export:
    [embeddings], name = learner.embeddings, type(learner.model).__name__
    traced, *checked = (_first_rows(dataset, rows) for rows in (_TRACED_ROWS, *_CHECKED_ROWS))
    if traced.num_rows < 2:
        raise DataError("exporting needs a dataset of two or more rows.")
    for feature, *own in embeddings._columns:
        if lacking := [column for column in own if column is not None and column not in traced]:
            raise _untraceable(
                f'an export looks up all features, and the dataset lacks the column "{lacking[0]}" '
                f'of the feature "{feature}".'
            )
    read = {_PACKED: "packed"}

    def tensors_of(batch: Batch) -> Provider:
        found = embeddings.lookup(batch, training=False)

        def provide(wanted: ModelInput) -> Tensor:
            read.setdefault(wanted, f"{wanted.kind}_{len(read)}")
            return torch.tensor(wanted.array(batch, found), device=learner.device)

        return provide

    def inputs_of(provide: Provider) -> dict[str, Tensor]:
        return {input_name: provide(each) for each, input_name in read.items()}

    def compute(tensors: list[Tensor]) -> Tensor:
        given = dict(zip(read, tensors, strict=True))
        return learner.outputs(_TracedBatch(traced, given.__getitem__))

    # The model's own scores come by the usual way, through its layer and a real batch.
    whole = Scores(learner.model, lambda batches: learner.outputs(batches[0]), learner.labels)
    expected = [whole([TensorBatch(batch, learner.device)]) for batch in checked]
    provide, *others = map(tensors_of, (traced, *checked))
    with _cut_at_lookups(learner.model):
        learner.outputs(_TracedBatch(traced, provide))
        onnx = to_onnx(Scores(learner.model, compute, learner.labels), inputs_of(provide), name)
    require_same_scores(onnx, zip(map(inputs_of, others), expected, strict=True), name)

    columns = [x for _, *own in embeddings._columns for x in own if x is not None]
    columns += [each.source for each in read if each.kind in ("column", "valid")]
    labels = [label.column for label in learner.labels]
    fields, types = pinned_fields(dataset, columns)
    inputs = {input_name: each for each, input_name in read.items()}
    schema = ModuleSchema(labels, fields, types, dataset._settings["csv"], inputs)
    return Export(Config(), Wants(wide=False, sequences=False), onnx, module=schema)


def _first_rows(dataset: Dataset, rows: int) -> Batch:
    """The same on every worker."""
    plain: dict[str, Any] = {
        "shuffle": False,
        "bucket_by": None,
        "drop_remainder": False,
        "filters": (),
    }
    batches = dataset._variant(
        batch_size=rows, rank=0, world_size=1, holdout=None, held_out=False, **plain
    )
    if not len(batches):
        raise DataError("exporting needs a dataset of two or more rows.")
    batch: Batch = next(iter(batches))
    return batch
