import numpy as np
import pyarrow as pa
import pytest

from headrace._data.ragged import Ragged
from headrace._recipe.item_index import ItemIndex
from headrace._recipe.item_search import ItemSearch
from headrace._train.items import Items


def items_of(vectors):
    ids = np.arange(len(vectors)) * 3 - 7
    return Items(pa.array([f"i{x}" for x in ids]), ids, np.ones_like(ids), vectors)


def ragged(lists):
    offsets = np.cumsum([0, *map(len, lists)])
    return Ragged(np.array([x for each in lists for x in each], np.int64), offsets)


def best_unseen(items, user, seen, k):
    order = np.argsort(-(items.vectors.astype(float) @ user), kind="stable")
    return order[~np.isin(items.ids[order], seen)][:k]


@pytest.mark.parametrize(
    ("count", "dim", "rows", "k"), [(1, 1, 1, 3), (13, 3, 9, 5), (9000, 7, 300, 40), (5, 4, 0, 2)]
)
def test_the_exact_search_equals_a_stable_sort(count, dim, rows, k):
    # Small integers give exact scores, and many ties.
    random = np.random.default_rng(count)
    items = items_of(random.integers(-2, 3, (count, dim)).astype(np.float32))
    users = random.integers(-2, 3, (rows, dim)).astype(np.float32)
    seen = [[*random.choice(items.ids, random.integers(2 * count)), 1] for _ in users]
    search = ItemSearch(items, None, threads=2)

    names, scores = search.lists(search.search(users, ragged(seen), k))

    expected = [best_unseen(items, *row, k) for row in zip(users, seen, strict=True)]
    assert names.to_pylist() == [items.names.take(x).to_pylist() for x in expected]
    assert scores.to_pylist() == [
        (items.vectors[x] @ user).tolist() for x, user in zip(expected, users, strict=True)
    ]


@pytest.fixture(scope="module")
def indexed():
    """Clustered items of unequal norms, users of two tastes, and both searches."""
    random = np.random.default_rng(3)
    centers = random.standard_normal((50, 15))
    vectors = centers[random.integers(50, size=20_000)] + random.standard_normal((20_000, 15))
    items = items_of((vectors * random.lognormal(0, 0.3, (20_000, 1))).astype(np.float32))
    users = centers[random.integers(50, size=(100, 2))].sum(axis=1).astype(np.float32)
    index = ItemIndex.build(items.vectors, 1)
    assert [x.depth for x in index.clustering.efforts][:2] == [16, 64]
    assert index.clustering.efforts[0].lists < len(index.clustering.bounds) / 3
    return users, ItemSearch(items, index, 2), ItemSearch(items, None)


@pytest.mark.parametrize("history", [0, 6, 50, 3000])
def test_the_index_finds_the_top_10_below_the_best_items_that_were_seen(indexed, history):
    users, search, exact = indexed
    seen = [best_unseen(exact.items, user, [], history) * 3 - 7 for user in users]

    found, expected = (x.search(users, ragged(seen), 10) for x in (search, exact))

    assert found.positions.min() >= 0
    assert not any(np.isin(x * 3 - 7, y).any() for x, y in zip(found.positions, seen, strict=True))
    same = found.positions[:, :, None] == expected.positions[:, None, :]
    assert same.any(axis=1).mean() >= 0.95
    assert (found.scores[:, :, None] == expected.scores[:, None, :])[same].all()


def test_a_rows_hits_do_not_depend_on_the_other_rows(indexed):
    users, search, exact = indexed
    users = np.concatenate([users[:40], np.zeros((1, 15), np.float32)])
    seen = [exact.items.ids[: row**2] for row in range(len(users))]
    seen[-1] = exact.items.ids[:1]

    together = search.search(users, ragged(seen), 10)

    for row, user in enumerate(users):
        alone = search.search(user[None], ragged([seen[row]]), 10)
        np.testing.assert_array_equal(alone.positions[0], together.positions[row])
        np.testing.assert_array_equal(alone.scores[0], together.scores[row])
    assert together.positions[-1].tolist() == list(range(1, 11))
