"""An exported retrieval model: its ONNX model gives a user's vector, and items are searched."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from headrace import _core
from headrace._data.batch import Batch
from headrace._data.ragged import Ragged
from headrace._errors import ConfigError
from headrace._recipe import requests
from headrace._recipe.exact_search import Vectors
from headrace._recipe.export_folder import OpenExport
from headrace._recipe.export_items import StoredItems
from headrace._recipe.fields import SEEN, seen_field
from headrace._recipe.item_index import FAISS_ADVICE, ItemIndex, has_faiss
from headrace._recipe.item_search import ItemSearch, checked_k
from headrace._serve.loaded_model import IdCounts, Recommendations, Scores
from headrace._serve.recipe_model import BATCH_ROWS, RecipeModel
from headrace._train.items import Items


class RetrievalModel(RecipeModel):
    """A ``LoadedModel`` without labels. It also has the members of a run's ``Retriever``."""

    def __init__(self, opened: OpenExport, stored: StoredItems, threads: int | None) -> None:
        super().__init__(opened, threads)
        self.config, self.wants = opened.export.config, opened.export.wants
        self.embeddings, self._stored = opened.embeddings, stored
        self._width = stored.items.vectors.shape[1]
        seen = seen_field(self.config)
        self._seen = seen and (seen.source_column, _core.RequestBuilder([seen._to_native()]))

    def items(self) -> Items:
        return self._stored.items

    def score_users(self, batch: Mapping[str, Any]) -> Vectors:
        return self.score(batch)

    @functools.cached_property
    def search(self) -> ItemSearch:
        """Made at the first use, since evaluation does not need the index."""
        (items, clustering), index = self._stored, None
        if clustering is not None and has_faiss():
            index = ItemIndex(clustering, items.vectors, self._threads or _core.default_threads())
        elif clustering is not None:
            warnings.warn(
                f"Without Faiss, all {len(items.ids):,} items are scored for each row, which is "
                f"slower than the export's index. {FAISS_ADVICE}",
                stacklevel=1,
            )
        return ItemSearch(items, index, self._threads)

    def predict(
        self, rows: Any, context: Mapping[str, Any] | None, counts: dict[str, IdCounts] | None
    ) -> Scores:
        raise ConfigError(
            "this is a retrieval model, which has no labels to predict. Use Predictor.recommend, "
            "or POST /recommend."
        )

    def recommend(
        self, rows: Any, k: int, counts: dict[str, IdCounts] | None, *, allow_seen: bool
    ) -> Recommendations:
        """Fills ``counts``, if given and the rows are Python values."""
        k, found = checked_k(k), Recommendations(items=[], scores=[])
        for users, seen in self._users(rows, counts):
            hits = self.search.search(users, None if allow_seen else seen, k)
            items, scores = self.search.lists(hits)
            found["items"] += items.to_pylist()
            found["scores"] += scores.to_pylist()
        return found

    def _users(
        self, rows: Any, counts: dict[str, IdCounts] | None
    ) -> Iterator[tuple[Vectors, Ragged | None]]:
        """Each batch's vectors and seen ids."""
        if not requests.is_request(rows):
            for batch in self.encoder.batches(rows, BATCH_ROWS, self._threads):
                yield self.score(batch), batch.get(SEEN)
            return
        columns = requests.match_rows(rows, self.encoder.fields, ())
        if not isinstance(columns, dict):
            return
        users, seen = self._outputs(columns, None, counts), None
        if self._seen and self._seen[0] in columns and len(users):
            column, builder = self._seen
            native = builder.build([columns[column]], len(users), 0, requests.to_plain)
            seen = Batch._of(native)[SEEN]
        yield users, seen
