"""An exported run of ``headrace train``, which scores raw values."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._data.ragged import Ragged
from headrace._recipe import requests
from headrace._recipe.encoder import NUMBERS, Encoder, open_with_or_without_labels
from headrace._recipe.export_folder import OpenExport
from headrace._recipe.export_schema import export_schema
from headrace._recipe.fields import ModelField
from headrace._serve.loaded_model import Column, IdCounts, Scores, open_session

BATCH_ROWS = 2048

_OnCounts = Callable[[list[int], list[int]], None]


class RecipeModel:
    """A ``LoadedModel`` whose export has a schema."""

    def __init__(self, opened: OpenExport, threads: int | None) -> None:
        export = opened.export
        self.opened, self.labels = opened, tuple(export.config.labels)
        self._width = len(self.labels)
        self.encoder, self._threads = Encoder(export.config, export.wants), threads
        self.columns = MappingProxyType(_columns_of(self.encoder))
        self._session = open_session(export.model, threads)
        self._inputs = [each.name for each in self._session.get_inputs()]
        # The garbage collector cannot see what C++ holds, so none of this may refer to `self`.
        self._native = _core.RequestScorer(
            json.dumps(export_schema(export.config, export.wants)),
            opened.embeddings._native,
            self._inputs,
            BATCH_ROWS,
            functools.partial(self._session.run, [self._session.get_outputs()[0].name]),
            requests.to_plain,
            requests.as_list,
        )
        self._counted = self._native.counted_columns()

    def predict(
        self, rows: Any, context: Mapping[str, Any] | None, counts: dict[str, IdCounts] | None
    ) -> Scores:
        scores = self._outputs(rows, context, counts)
        return {name: scores[:, index].copy() for index, name in enumerate(self.labels)}

    def _outputs(
        self, rows: Any, context: Mapping[str, Any] | None, counts: dict[str, IdCounts] | None
    ) -> NDArray[np.float32]:
        on_counts = None if counts is None else functools.partial(self._add_counts, counts)
        outputs = self._native.score(rows, context, False, on_counts)
        if outputs is None:
            outputs = self._match_and_score(rows, context, on_counts)
        if len(outputs) == 1:
            return np.asarray(outputs[0][0])
        none = np.empty((0, self._width), np.float32)
        return np.concatenate([none, *(part for [part] in outputs)])

    def score(self, batch: Mapping[str, Any]) -> NDArray[np.float32]:
        """``[rows, labels]`` for encoded columns, which evaluation may have permuted."""
        if len(batch[NUMBERS]) == 0:
            return np.empty((0, self._width), np.float32)
        found = self.opened.embeddings.lookup(batch, training=False)
        inputs: dict[str, Any] = {"numbers": batch[NUMBERS], "packed": found.packed}
        for index, name in enumerate(self.encoder.sequences):
            inputs |= {f"history_{index}": found[name], f"length_{index}": found.lengths(name)}
        return np.asarray(self._session.run(None, {name: inputs[name] for name in self._inputs})[0])

    def _match_and_score(
        self, rows: Any, context: Mapping[str, Any] | None, on_counts: _OnCounts | None
    ) -> list[Any]:
        """For all but plain dicts with exact names, and for requests that are to be refused."""
        shared = requests.match_context(context, self.encoder.fields)
        if not requests.is_request(rows):
            return [
                self._native.score_batch(batch, shared, on_counts)
                for batch in self._read(rows, shared)
            ]
        matched = requests.match_rows(rows, self.encoder.fields, shared)
        outputs = self._native.score(matched, shared, True, on_counts)
        if outputs is None:
            raise RuntimeError("the request was changed during the call.")
        return outputs

    def _read(self, source: Any, shared: Mapping[str, Any]) -> Iterator[_core.Batch]:
        """The fields that the context lacks. The others are read to see that they are empty."""
        config, fields = self.opened.export.config, self.encoder.fields
        probes = {x.source_column: _probe(x) for x in fields if x.source_column in shared}
        for batch in open_with_or_without_labels(
            config,
            source,
            BATCH_ROWS,
            labelled=False,
            fields=[*(x for x in fields if x.source_column not in shared), *probes.values()],
            memory_limit=config.training.memory_limit,
            lanes=config.training.lanes,
            world_size=1,
            threads=self._threads,
        ):
            for column, probe in probes.items():
                ids = batch[probe.name]
                if np.any((ids.values if isinstance(ids, Ragged) else ids) != _core.MISSING_ID):
                    raise requests.given_twice(column)
            if batch.num_rows > 0:
                yield batch._native

    def _add_counts(self, counts: dict[str, IdCounts], ids: list[int], unknown: list[int]) -> None:
        found: Iterator[IdCounts] = map(IdCounts, ids, unknown)
        if counts:
            pairs = zip(counts.values(), found, strict=True)
            found = iter([IdCounts(a.ids + b.ids, a.unknown + b.unknown) for a, b in pairs])
        counts.update(zip(self._counted, found, strict=True))


def _probe(field: ModelField) -> ModelField:
    """Reads any value of the field's column as an id, and a source without it as missing ids."""
    return ModelField(
        field.name,
        column=field.source_column,
        kind="id",
        hash=True,
        required=False,
        matches_loosely=field.matches_loosely,
    )


def _columns_of(encoder: Encoder) -> dict[str, Column]:
    """A column that several features read is described by the first."""
    columns: dict[str, Column] = {}
    for field in encoder.fields:
        lists = field.kind == "vector" or (field.kind == "id" and field.lists is not False)
        columns.setdefault(field.source_column, Column(field.kind or "id", lists))
    return columns
