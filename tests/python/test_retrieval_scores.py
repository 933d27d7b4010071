"""A retrieval model's metrics, against a ranking of all items in plain Python."""

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from headrace import _core
from headrace._distributed.group import ALONE
from headrace._train import item_ranks
from headrace._train.items import Items
from headrace._train.report import _curves, _metrics
from headrace._train.retrieval_scores import METRICS, RetrievalScorecard
from headrace._train.scores import describe_validation
from helpers import ragged


def catalogue(vectors, counts=None):
    ids = np.arange(len(vectors)) * 3
    counts = np.ones(len(ids), np.int64) if counts is None else counts
    return Items(pa.array(ids), ids, counts, np.asarray(vectors, np.float32))


def measured(items, users, targets, seen=None, **options):
    card = RetrievalScorecard("item", items, **options)
    card.update(np.asarray(users, np.float32), np.array(targets, np.int64), seen and ragged(seen))
    return card.result(ALONE)


def reference(scores, ids, targets, seen, weights):
    ranks = []
    for own, target, left_out in zip(scores, targets, seen, strict=True):
        order = sorted(zip(-own, ids == target, ids, strict=True))
        offered = [item for *_, item in order if item not in left_out]
        ranks.append(offered.index(target) + 1 if target in offered else np.inf)
    ranks = np.array(ranks)
    values = {"mrr": 1 / ranks}
    for k in (10, 50):
        values |= {f"recall@{k}": ranks <= k, f"ndcg@{k}": (ranks <= k) / np.log2(ranks + 1)}
    return {name: np.average(each, weights=weights) for name, each in values.items()}


@pytest.mark.parametrize("seen_allowed", [False, True])
@pytest.mark.parametrize("has_ties", [False, True])
def test_it_equals_a_full_sort_however_the_work_is_cut(monkeypatch, seen_allowed, has_ties):
    rng = np.random.default_rng(0)
    vectors = rng.integers(-2, 3, (360, 11)) if has_ties else rng.standard_normal((360, 11))
    items = catalogue(vectors[:300], rng.integers(0, 40, 300) + 2**40)
    users, weights = vectors[300:].astype(np.float32), rng.integers(0, 4, 60)
    scores = users.astype(np.float64) @ items.vectors.T
    targets = items.ids[np.argsort(-scores)[np.arange(60), rng.integers(0, 70, 60)]]
    targets[:3] = [1, _core.MISSING_ID, 10**6]
    seen = [rng.integers(0, 900, row * 5).tolist() for row in range(60)]
    counted = weights * (targets != _core.MISSING_ID)

    results = []
    for block_users, block_items, pieces in [(256, 2048, [0, 60]), (7, 64, [0, 0, 1, 25, 60])]:
        monkeypatch.setattr(item_ranks, "_BLOCK_USERS", block_users)
        monkeypatch.setattr(item_ranks, "_BLOCK_ITEMS", block_items)
        card = RetrievalScorecard("item", items, seen_allowed)
        for part in map(slice, pieces, pieces[1:]):
            card.update(users[part], targets[part], ragged(seen[part]), weights[part])
        results.append(card.result(ALONE))
    result = results[0]
    assert result == results[1]
    assert (result["rows"], card.rows, tuple(result["popularity"])) == (59, 59, METRICS)
    rest = items.ids, targets, [[]] * 60 if seen_allowed else seen, counted
    assert result["metrics"]["item"] == pytest.approx(reference(scores, *rest))
    assert result["popularity"] == pytest.approx(reference([items.counts] * 60, *rest))
    repeats = [target in own for target, own in zip(targets, seen, strict=True)]
    assert 0 < result["repeats"] == pytest.approx(np.average(repeats, weights=counted))
    assert result["unknown_targets"] == pytest.approx(counted[[0, 2]].sum() / counted.sum())


def test_equal_items_tie_however_the_product_rounds():
    rng = np.random.default_rng(0)
    items = catalogue(np.tile(rng.standard_normal(64), (100, 1)))

    def multiply(users, vectors):
        scores = users @ vectors.T
        return np.nextafter(scores, rng.choice([-np.inf, np.inf], scores.shape), dtype=np.float32)

    result = measured(items, rng.standard_normal((100, 64)), items.ids, multiply=multiply)
    assert result["metrics"]["item"]["mrr"] == pytest.approx(1 / 100)


@pytest.mark.parametrize(
    ("vectors", "user", "mrr"),
    [
        ([3, 2, 1], 1, 1),
        ([3, 2, 1], 0, 1 / 3),
        ([3, 2, 1], np.nan, 0),
        ([3, -2, -1], np.inf, 0),
        ([np.nan, 2, 1], 1, 0),
        ([np.inf, 2, 1], 1, 0),
        ([3, np.nan, 1], 1, 1 / 2),
    ],
)
def test_broken_vectors_do_not_flatter(vectors, user, mrr):
    result = measured(catalogue(np.array(vectors)[:, None]), [[user]], [0])
    assert result["metrics"]["item"]["mrr"] == pytest.approx(mrr)


def test_without_rows_all_is_undefined():
    result = measured(catalogue([[1]]), np.empty((0, 1)), [])
    assert result["metrics"]["item"] == result["popularity"] == dict.fromkeys(METRICS)
    with pytest.raises(hr.DataError, match="vectors of 1 values"):
        measured(catalogue([[1]]), [[1, 2]], [0])


def test_popularity_is_shown_beside_the_model():
    result = measured(catalogue([[2], [1]], np.array([1, 5])), [[1], [1]], [0, 7])
    own, baseline = describe_validation(result).splitlines()
    assert own.startswith("validation of item: recall@10 0.5000, NDCG@10 0.5000")
    assert baseline.startswith("by popularity alone: ")
    assert baseline.endswith("MRR 0.2500")
    page = _metrics(result)
    assert "popularity" in page
    assert "50.00% of the targets are not among" in page
    assert _curves([], {5: result}).count("<polyline") == 2
