"""What a ``Predictor`` needs of a model, whatever kind of export holds it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray

from headrace import _core

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

    from headrace._recipe.export_folder import OpenExport

Scores = dict[str, NDArray[np.float32]]


class Recommendations(TypedDict):
    """For each row, its items as the data spelt them, best first, and their scores."""

    items: list[list[Any]]
    scores: list[list[float]]


class Column(NamedTuple):
    """A column that a model reads.

    Attributes:
        kind: "id", "number", "time" or "vector".
        lists: Whether a row may hold a list: a history, several ids or a vector.
    """

    kind: str
    lists: bool


class IdCounts(NamedTuple):
    """How many of a column's ids were looked up, and how many of those have no row."""

    ids: int
    unknown: int


class LoadedModel(Protocol):
    """An open export. It never changes, and any number of threads may use it."""

    @property
    def opened(self) -> OpenExport: ...

    @property
    def labels(self) -> Sequence[str]: ...

    @property
    def columns(self) -> Mapping[str, Column]: ...

    def predict(
        self, rows: Any, context: Mapping[str, Any] | None, counts: dict[str, IdCounts] | None
    ) -> Scores:
        """Fills ``counts``, if given, for each column of ids."""


def open_session(model: bytes, threads: int | None) -> InferenceSession:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or _core.default_threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
