"""The index of a run's items, which is built whenever they are exported or searched."""

from __future__ import annotations

import sys

from headrace import _core
from headrace._distributed.place import rank
from headrace._recipe import item_index
from headrace._recipe.item_index import FAISS_ADVICE, ItemIndex
from headrace._train.items import Items


def index_if_large(items: Items) -> ItemIndex | None:
    """Says which search a large catalogue gets."""
    count = len(items.ids)
    if count < item_index.MIN_ITEMS:
        return None
    if not item_index.has_faiss():
        _note(f"Without Faiss, all {count:,} items are scored for each row. {FAISS_ADVICE}")
        return None
    index = ItemIndex.build(items.vectors, _core.default_threads())
    if not (efforts := index.clustering.efforts):
        _note(f"All {count:,} items are scored for each row: they cluster too little to index.")
        return None
    recall = min(effort.recall for effort in efforts)
    _note(f"Indexed {count:,} items. In a trial, the index found {recall:.1%} of the best.")
    return index


def _note(text: str) -> None:
    if rank() == 0:
        print(text, file=sys.stderr)
