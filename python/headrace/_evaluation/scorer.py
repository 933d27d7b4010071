"""A trained model as evaluation sees it, whether a run or an export holds it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace._embedding.embeddings import Embeddings
from headrace._recipe.config import Config
from headrace._recipe.encoder import Wants
from headrace._train.items import Items


class Scorer(NamedTuple):
    """``score`` gives ``[rows, labels]`` for encoded columns. All workers call it together."""

    config: Config
    wants: Wants
    embeddings: Embeddings
    score: Callable[[Mapping[str, Any]], NDArray[np.float32]]

    @property
    def worker_batch(self) -> int:
        return worker_batch(self.config)


class RetrievalScorer(NamedTuple):
    """``score_users`` gives ``[rows, dim]`` for encoded columns. All workers call together."""

    config: Config
    wants: Wants
    score_users: Callable[[Mapping[str, Any]], NDArray[np.float32]]
    items: Callable[[], Items]


def worker_batch(config: Config) -> int:
    """No worker takes many more rows at once than one that trained, so it needs less memory."""
    return min(max(config.training.batch_size or 0, 256), 1024)
