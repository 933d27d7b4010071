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

    The tables stay in their files, memory-mapped. Any number of threads may call any method.
    ``copy.copy`` gives a predictor that shares the loaded model, and is updated by itself.

    Args:
        folder: The ``--output`` of ``headrace export``: a folder or a URI.
        threads: For each call; by default, all cores.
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
        """The keys of what ``predict`` returns."""
        return list(self._model.labels)

    @property
    def target(self) -> str | None:
        """The item column of a retrieval model, which can ``recommend`` and has no labels."""
        return self._model.opened.export.config.target

    @property
    def columns(self) -> Mapping[str, Column]:
        """The columns that the model reads, each with its ``kind`` and whether it has ``lists``."""
        return self._model.columns

    def predict(self, rows: Any, context: Mapping[str, Any] | None = None) -> Scores:
        """Each label's scores, as float32 in the order of the rows.

        A row's score depends on its values alone. A key that a mapping lacks is a null, and keys
        that the model does not read may hold anything.

        Args:
            rows: A mapping from column names to lists or arrays, a list of such mappings with one
                row each, or anything that ``hr.Dataset`` reads, such as a data frame or a file.
            context: One row's values for columns that ``rows`` lacks. All rows share them, and
                they are encoded and looked up once.
        """
        return self._model.predict(rows, context, None)

    def recommend(self, rows: Any, k: int = 10, *, allow_seen: bool = False) -> Recommendations:
        """A retrieval model's best ``items`` for each row, best first, and their ``scores``.

        Args:
            rows: As for ``predict``. They need no target column.
            k: From 1 to 1,000. A row gets fewer only if fewer items are left.
            allow_seen: Whether a row may get the items of its own history.
        """
        return self._retriever().recommend(rows, k, None, allow_seen=allow_seen)

    def update(self, folder: StrPath) -> None:
        """Takes another export, whole or not at all. Calls in flight finish on the old one."""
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
