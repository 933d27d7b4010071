from __future__ import annotations

import threading
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from headrace._arguments import StrPath
from headrace._errors import ConfigError
from headrace._serve.loaded_model import Column, IdCounts, LoadedModel, Recommendations, Scores

if TYPE_CHECKING:
    from headrace._evaluation.scorer import Scorer
    from headrace._serve.retrieval_model import RetrievalModel


def load_model(folder: StrPath, threads: int | None, previous: LoadedModel | None) -> LoadedModel:
    """Opens an export of any kind. A delta shares the tables of ``previous``, if it follows it."""
    from headrace._recipe.export_folder import open_export
    from headrace._serve.module_model import ModuleModel
    from headrace._serve.recipe_model import RecipeModel
    from headrace._serve.retrieval_model import RetrievalModel

    opened = open_export(folder, threads=threads, previous=previous.opened if previous else None)
    if opened.export.module is not None:
        return ModuleModel(opened, opened.export.module, threads)
    if opened.export.items is not None:
        return RetrievalModel(opened, opened.export.items, threads)
    return RecipeModel(opened, threads)


class Predictor:
    """Scores raw rows with an exported model, or recommends items for them, without PyTorch.

    The embedding tables stay in their files, memory-mapped. All methods are thread-safe.
    ``copy.copy`` gives a predictor that shares the loaded model, but is updated separately.

    Args:
        folder: The ``--output`` of ``headrace export``: a folder or a URI.
        threads: The number of threads for each call; by default, all cores.
    """

    __module__ = "headrace"

    def __init__(self, folder: StrPath, *, threads: int | None = None) -> None:
        if find_spec("onnxruntime") is None:
            raise ModuleNotFoundError(
                "this needs ONNX Runtime. Install it with: pip install 'headrace[serve]'",
                name="onnxruntime",
            )
        self._threads, self._updating = threads, threading.Lock()
        self._model = load_model(folder, threads, None)

    def __copy__(self) -> Predictor:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _updating=threading.Lock())
        return copy

    @property
    def labels(self) -> list[str]:
        """The names of the labels, which are the keys of what ``predict`` returns."""
        return list(self._model.labels)

    @property
    def target(self) -> str | None:
        """The item column of a retrieval model, or ``None`` for a ranking model."""
        return self._model.opened.export.config.target

    @property
    def columns(self) -> Mapping[str, Column]:
        """The columns that the model reads, by name.

        Each has a ``kind`` ("id", "number", "time" or "vector"), and ``lists``, which says whether
        a row may hold a list.
        """
        return self._model.columns

    def predict(self, rows: Any, context: Mapping[str, Any] | None = None) -> Scores:
        """Returns a mapping from each label to its float32 scores, in the order of the rows.

        A row's score depends on its values alone. A key that a row lacks is a missing value, and
        keys that the model does not read may hold anything.

        Args:
            rows: A mapping from column names to lists or arrays, a list of mappings with one row
                each, or anything that ``hr.Dataset`` reads, such as a data frame or a file.
            context: Values that all rows share, such as the user's, for columns that ``rows``
                lacks. They are encoded and looked up once.
        """
        return self._model.predict(rows, context, None)

    def recommend(self, rows: Any, k: int = 10, *, allow_seen: bool = False) -> Recommendations:
        """Returns a retrieval model's top ``items`` for each row, best first, and their ``scores``.

        Args:
            rows: As for ``predict``. They need no target column.
            k: The number of items, from 1 to 1,000. A row gets fewer only if fewer are left.
            allow_seen: Whether a row may get the items of its own history.
        """
        return self._retriever().recommend(rows, k, None, allow_seen=allow_seen)

    def update(self, folder: StrPath) -> None:
        """Switches atomically to the export in ``folder``. Running calls finish on the old one."""
        with self._updating:
            self._model = load_model(folder, self._threads, self._model)

    def _predict_counting(
        self, rows: Any, context: Mapping[str, Any] | None = None
    ) -> tuple[Scores, dict[str, IdCounts]]:
        """``predict``, and this call's lookups for each column of ids."""
        counts: dict[str, IdCounts] = {}
        return self._model.predict(rows, context, counts), counts

    def _retriever(self) -> RetrievalModel:
        from headrace._serve.retrieval_model import RetrievalModel

        if not isinstance(model := self._model, RetrievalModel):
            raise ConfigError(
                "this is not a retrieval model, so it has no items to choose among. Score rows "
                "with Predictor.predict or POST /predict, or train a model with --target."
            )
        return model

    def _scorer(self) -> Scorer:
        from headrace._evaluation.scorer import Scorer
        from headrace._serve.recipe_model import RecipeModel

        model = self._model
        if not isinstance(model, RecipeModel) or not model.labels:
            raise ConfigError("this export has no labels to evaluate on. Score it with Predictor.")
        export = model.opened.export
        return Scorer(export.config, export.wants, model.opened.embeddings, model.score)
