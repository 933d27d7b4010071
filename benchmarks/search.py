"""The indexed item search beside the exact one, on synthetic vectors. `search.py [ITEMS]`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial

import faiss
import numpy as np
import pyarrow as pa

from headrace import _core
from headrace._data.ragged import Ragged
from headrace._recipe.exact_search import Vectors
from headrace._recipe.item_index import ItemIndex
from headrace._recipe.item_search import ItemSearch
from headrace._train.items import Items
from race import race

DIM, CLUSTERS, USERS, SINGLE_USERS, K, SEEN = 64, 2000, 512, 16, 10, 50


def synthetic(count: int) -> tuple[Vectors, Vectors]:
    """Items in overlapping clusters of unequal size, with log-normal norms; users of 3 tastes."""
    random = np.random.default_rng(1)
    centers = random.standard_normal((CLUSTERS, DIM), np.float32)
    shares = 1 / np.arange(10, CLUSTERS + 10)
    items = random.standard_normal((count, DIM), np.float32)
    items += centers[random.choice(CLUSTERS, count, p=shares / shares.sum())]
    items *= random.lognormal(0, 0.3, (count, 1)).astype(np.float32)
    tastes = centers[random.choice(CLUSTERS, (USERS, 3), p=shares / shares.sum())].sum(axis=1)
    return items, tastes + random.standard_normal((USERS, DIM), np.float32)


def in_calls(search: Callable[[Vectors], object], users: Vectors, size: int) -> int:
    for start in range(0, len(users), size):
        search(users[start : start + size])
    return len(users)


def main(count: int) -> None:
    vectors, users = synthetic(count)
    ids, threads = np.arange(count), _core.default_threads()
    items = Items(pa.array(ids), ids, np.ones_like(ids), vectors)
    started = time.perf_counter()
    index = ItemIndex.build(vectors, threads)
    trained = time.perf_counter()
    ItemIndex(index.clustering, vectors, threads)
    opened = time.perf_counter()
    print(
        f"{count:,} items: built in {trained - started:.1f} s, opened in {opened - trained:.1f} s"
    )
    print(*index.clustering.efforts, sep="\n", flush=True)

    exact, indexed = ItemSearch(items, None), ItemSearch(items, index)
    best = exact.search(users, None, SEEN).positions
    for seen in (None, Ragged(best.reshape(-1), np.arange(USERS + 1) * SEEN)):
        pairs = zip(*(x.search(users, seen, K).positions for x in (exact, indexed)), strict=True)
        recall = np.mean([np.isin(*pair) for pair in pairs])
        print(
            f"Recall of the top {K}, with the best {0 if seen is None else SEEN} seen: {recall:.3f}"
        )

    searches: dict[str, Callable[[Vectors], object]] = {
        "index": partial(indexed.search, seen=None, k=K),
        "exact": partial(exact.search, seen=None, k=K),
        "exact in Faiss": lambda rows: faiss.knn(rows, vectors, K, faiss.METRIC_INNER_PRODUCT),
    }
    for size, rows in ((USERS, users), (1, users[:SINGLE_USERS])):
        rates = race({name: partial(in_calls, x, rows, size) for name, x in searches.items()}, 2)
        print(
            f"{size} rows a call:",
            ", ".join(f"{name} {rate:,.0f} rows/s" for name, rate in rates.items()),
            f"({rates['index'] / rates['exact']:.1f}x exact)",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
