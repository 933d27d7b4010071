"""The features that one lookup reads."""

from __future__ import annotations

from collections.abc import Mapping

from headrace import _core
from headrace._embedding.config import Feature


class Selection:
    """``features`` are in the order declared. ``native`` is ``None`` if they are all there are."""

    def __init__(self, features: Mapping[str, Feature], native: _core.Selection | None) -> None:
        self.native = native
        self.numbered = {name: (i, each) for i, (name, each) in enumerate(features.items())}
        self.columns = [
            (name, name if each.column is None else each.column, each.weights)
            for name, each in features.items()
        ]
