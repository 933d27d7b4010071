"""An exported run of ``headrace train``, which scores raw values."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace._errors import DataError
from headrace._recipe import requests
from headrace._recipe.encoder import NUMBERS, Encoder
from headrace._recipe.export_folder import OpenExport
from headrace._serve.loaded_model import Column, IdCounts, Scores, open_session

_BATCH_ROWS = 2048


class RecipeModel:
    """A ``LoadedModel`` whose export has a schema."""

    def __init__(self, opened: OpenExport, threads: int | None) -> None:
        export = opened.export
        self.opened, self.labels = opened, tuple(export.config.labels)
        self.encoder, self._threads = Encoder(export.config, export.wants), threads
        self.columns = MappingProxyType(_columns_of(self.encoder))
        self._session = open_session(export.model, threads)
        self._inputs = {each.name for each in self._session.get_inputs()}

    def predict(
        self, rows: Any, context: Mapping[str, Any] | None, counts: dict[str, IdCounts] | None
    ) -> Scores:
        if context and isinstance(rows, Mapping):
            _require_apart(rows, context)
            size = max(map(len, rows.values()), default=0)
            rows = {**rows, **{name: [value] * size for name, value in context.items()}}
        elif context and requests.is_request(rows):
            for row in rows:
                _require_apart(row, context)
            rows = [{**row, **context} for row in rows]
        parts = [np.empty((0, len(self.labels)), np.float32)]
        for batch in self.encoder.batches(rows, _BATCH_ROWS, self._threads):
            parts.append(self.score(batch))
            if counts is not None:
                self._count(batch, counts)
        scores = np.concatenate(parts)
        return {name: np.ascontiguousarray(scores[:, i]) for i, name in enumerate(self.labels)}

    def score(self, batch: Mapping[str, Any]) -> NDArray[np.float32]:
        """``[rows, labels]`` for encoded columns."""
        if len(batch[NUMBERS]) == 0:
            return np.empty((0, len(self.labels)), np.float32)
        found = self.opened.embeddings.lookup(batch, training=False)
        inputs: dict[str, Any] = {"numbers": batch[NUMBERS], "packed": found.packed}
        for index, name in enumerate(self.encoder.sequences):
            inputs |= {f"history_{index}": found[name], f"length_{index}": found.lengths(name)}
        return np.asarray(self._session.run(None, {name: inputs[name] for name in self._inputs})[0])

    def _count(self, batch: Mapping[str, Any], counts: dict[str, IdCounts]) -> None:
        for field in self.encoder.fields:
            if feature := self.encoder.vectors.get(field.name):
                ids = getattr(batch[field.name], "values", batch[field.name])
                known = np.isin(ids, self.opened.embeddings.ids(feature.table))
                counts[field.source_column] = IdCounts(known.size, int((~known).sum()))


def _require_apart(keys: Mapping[str, Any], context: Mapping[str, Any]) -> None:
    for name in keys.keys() & context.keys():
        raise DataError(f'column "{name}" is in both the rows and the context. Give it once.')


def _columns_of(encoder: Encoder) -> dict[str, Column]:
    """A column that several features read is described by the first."""
    columns: dict[str, Column] = {}
    for field in encoder.fields:
        lists = field.kind == "vector" or (field.kind == "id" and field.lists is not False)
        columns.setdefault(field.source_column, Column(field.kind or "id", lists))
    return columns
