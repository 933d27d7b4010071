"""Narrows a large catalogue to a few candidates for each user, with a Faiss IVF index.

Long vectors win most searches by inner product. So the inverted lists separate items by norm as
well as by direction, and a search scans those whose best item is likely to score highest.
"""

from __future__ import annotations

import math
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from headrace._recipe.exact_search import Integers, Vectors, top_items

# Below this many items, scoring them all takes a millisecond or two.
MIN_ITEMS = 100_000
FAISS_ADVICE = "Install it with: pip install 'headrace[search]'"

# The effort is tuned apart for searches that reach this far down a user's ranking.
_DEPTHS = (16, 64, 256, 1024)
_TARGET_RECALL = 0.98
_MIN_RECALL = 0.97
# A direction that is unrelated to the items needs about twice the lists that trained users do.
_WORST_CASE_RECALL = 0.9
_TUNING_USERS = 512
# Beyond this share of the items, scoring all of them for a batch of users is faster.
_MAX_SCANNED = 0.3
# The lists hold float16, so a few more candidates are taken than are needed.
_SPARE_CANDIDATES = 16
# The weight of an item's norm in clustering, beside its coordinates.
_NORM_WEIGHT = 3
# A list's best item is taken to score this many standard deviations above its centroid.
_DEVIATIONS = 4
_LISTS_PER_ROOT = 2
_TRAINING_ITEMS_PER_LIST = 64
_ITERATIONS = 10
_ADDED_AT_A_TIME = 1 << 16


class Effort(NamedTuple):
    """How many lists hold a user's best ``depth`` items, and the recall measured with them."""

    depth: int
    lists: int
    recall: float

    @property
    def candidates(self) -> int:
        return self.depth + _SPARE_CANDIDATES


class Clustering(NamedTuple):
    """What is stored of an index.

    Attributes:
        bounds: Each list's centroid, and then the margin by which its best item may exceed that.
        lists: The list of each item.
        efforts: By ascending depth. There is none for a depth at which the index does not pay.
    """

    bounds: Vectors
    lists: Integers
    efforts: tuple[Effort, ...]


def has_faiss() -> bool:
    return find_spec("faiss") is not None


class ItemIndex:
    """Any number of threads may search it."""

    def __init__(self, clustering: Clustering, vectors: Vectors, threads: int) -> None:
        self.clustering, self._threads = clustering, threads
        faiss, (count, dim) = _faiss(threads), vectors.shape
        # Faiss is always told which lists to use, so its own quantizer stays empty.
        self._native = faiss.IndexIVFScalarQuantizer(
            faiss.IndexFlatIP(dim),
            dim,
            len(clustering.bounds),
            faiss.ScalarQuantizer.QT_fp16,
            faiss.METRIC_INNER_PRODUCT,
            False,
        )
        self._native.is_trained = True
        for start in range(0, count, _ADDED_AT_A_TIME):
            rows, lists = (x[start : start + _ADDED_AT_A_TIME] for x in (vectors, clustering.lists))
            self._native.add_core(len(rows), faiss.swig_ptr(rows), None, faiss.swig_ptr(lists))

    @classmethod
    def build(cls, vectors: Vectors, threads: int) -> ItemIndex:
        """Clusters the items, and tunes the efforts against the exact search."""
        random = np.random.default_rng(0)
        index = cls(_cluster(vectors, random, threads), vectors, threads)
        users = _tuning_users(vectors, random)
        exact = top_items(users, vectors, _DEPTHS[-1], threads).positions
        efforts = [index._tune(users, exact[:, :depth]) for depth in _DEPTHS]
        index.clustering = index.clustering._replace(efforts=tuple(filter(None, efforts)))
        return index

    def candidates(self, users: Vectors, effort: Effort) -> Integers:
        """``[users, effort.candidates]`` positions, among which -1 is none."""
        faiss, lists = _faiss(self._threads), self._best_lists(users, effort.lists)
        positions = np.empty((len(users), effort.candidates), np.int64)
        list_scores, scores = np.zeros(lists.shape, np.float32), np.empty(positions.shape, "f4")
        self._native.search_preassigned_c(
            len(users),
            faiss.swig_ptr(users),
            effort.candidates,
            *map(faiss.swig_ptr, (lists, list_scores, scores, positions)),
            False,
            faiss.SearchParametersIVF(nprobe=effort.lists),
        )
        return positions

    def _best_lists(self, users: Vectors, count: int) -> Integers:
        with_norms = np.column_stack([users, _norms(users)])
        return top_items(with_norms, self.clustering.bounds, count, self._threads).positions

    def _tune(self, users: Vectors, exact: Integers) -> Effort | None:
        """The fewest lists that hold enough of the exact hits, for both kinds of tuning user."""
        bounds, lists, _ = self.clustering
        depth, order = exact.shape[1], self._best_lists(users, len(bounds))
        # A user who has seen the best items gets the last ones, which are the hardest to find.
        wanted = exact[:, depth // 2 :]
        ranks = np.take_along_axis(order.argsort(axis=1), lists[wanted], axis=1)
        typical, worst = np.split(ranks, 2)
        needed = 1 + int(
            max(np.quantile(typical, _TARGET_RECALL), np.quantile(worst, _WORST_CASE_RECALL))
        )
        scanned = np.bincount(lists, minlength=len(bounds))[order[:, :needed]].sum(axis=1)
        if scanned.mean() > _MAX_SCANNED * len(lists):
            return None
        # A deep search has more hits to measure by, so fewer users do.
        effort, tried = Effort(depth, needed, 0), slice(0, len(typical), max(depth // 128, 1))
        pairs = zip(wanted[tried], self.candidates(users[tried].copy(), effort), strict=True)
        recall = float(np.mean([np.isin(*pair) for pair in pairs]))
        return effort._replace(recall=recall) if recall >= _MIN_RECALL else None


def _faiss(threads: int) -> Any:
    """The module, with that many threads for the calls of this thread."""
    import faiss

    faiss.omp_set_num_threads(threads)
    return faiss


def _norms(vectors: Vectors) -> Vectors:
    norms: Vectors = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return norms


def _cluster(vectors: Vectors, random: np.random.Generator, threads: int) -> Clustering:
    (count, dim), norms = vectors.shape, _norms(vectors)
    size = _LISTS_PER_ROOT * math.isqrt(count)

    def with_norms(rows: Any) -> Vectors:
        return np.column_stack([vectors[rows], _NORM_WEIGHT * norms[rows]])

    # Long vectors are sampled more often, so that their lists are smaller.
    keys = random.exponential(size=count) / (norms.astype(np.float64) ** 4 + 1e-100)
    means = _faiss(threads).Kmeans(dim + 1, size, niter=_ITERATIONS, min_points_per_centroid=1)
    means.train(with_norms(keys.argsort()[: size * _TRAINING_ITEMS_PER_LIST]))
    pieces = (slice(start, start + _ADDED_AT_A_TIME) for start in range(0, count, _ADDED_AT_A_TIME))
    found = [means.assign(with_norms(piece)) for piece in pieces]
    distances, lists = map(np.concatenate, zip(*found, strict=True))
    sizes = np.bincount(lists, minlength=size).clip(min=1)
    deviations = np.sqrt(np.bincount(lists, distances.clip(min=0), size) / sizes / dim)
    bounds = np.column_stack([means.centroids[:, :dim], _DEVIATIONS * deviations])
    return Clustering(bounds.astype(np.float32), lists, ())


def _tuning_users(vectors: Vectors, random: np.random.Generator) -> Vectors:
    """The first half are sums of a few items, as trained users roughly are; the rest are random."""
    sums = vectors[random.integers(len(vectors), size=(_TUNING_USERS // 2, 3))].sum(axis=1)
    return np.concatenate([sums, random.standard_normal(sums.shape, np.float32)])
