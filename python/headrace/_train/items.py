"""What a retrieval model chooses among."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


class Items(NamedTuple):
    """A model's catalogue, by ascending id. An item's score is its vector times the user's."""

    names: pa.Array
    """As the data spelt them."""
    ids: NDArray[np.int64]
    """As the encoder gives them, for a target and in a history."""
    counts: NDArray[np.int64]
    """The training rows that had each as their target."""
    vectors: NDArray[np.float32]


def positions_of(ids: NDArray[np.int64], ascending: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each id is among the ``ascending`` ones, of which there is at least one; else -1."""
    found = np.searchsorted(ascending, ids).clip(max=len(ascending) - 1)
    return np.where(ascending[found] == ids, found, -1)
