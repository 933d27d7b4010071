"""Tables that read one column share their deduplication and their index, which must not show."""

import numpy as np
import pytest

import headrace as hr

LIMITS = [
    {},
    {"admit_after": 3, "max_candidates": 60},
    {"admit_after": 2, "ttl_steps": 3, "dtype": "bfloat16"},
    {"max_rows": 50},
    {"admit_after": 2, "max_rows": 40, "eviction": "lfu"},
    {"fixed_rows": 97, "admit_after": 2},
]
DIMS = {"vector": 4, "wide": 1, "other": 2}


def new_tables(limits):
    return hr.Embeddings(
        {name: hr.Table(dim, hr.Proximal(0.1, l2=0.1), **limits) for name, dim in DIMS.items()},
        {name: hr.Feature(name, pooling="mean") for name in DIMS},
    )


def state_of(embeddings):
    state = {}
    for name, stats in embeddings.stats().items():
        ids = embeddings.ids(name)
        del stats["bytes"]
        state[name] = (stats, ids.tolist(), embeddings.read(name, ids).tolist())
    return state


class Pair:
    """`shared` gets one array for all features, and `apart` a copy for each."""

    def __init__(self, limits):
        self.rng = np.random.default_rng(0)
        self.both = self.shared, self.apart = new_tables(limits), new_tables(limits)

    def train(self, steps, **others):
        for _ in range(steps):
            ids = self.rng.zipf(1.2, 120) % 1000
            gradient = self.rng.standard_normal((120, sum(DIMS.values())), np.float32)
            batches = dict.fromkeys(DIMS, ids), {name: ids.copy() for name in DIMS}
            packed = []
            for embeddings, batch in zip(self.both, batches, strict=True):
                found = embeddings.lookup(batch | others)
                embeddings.backward(found, gradient)
                embeddings.step()
                packed.append([found.packed, embeddings.lookup(batch, training=False).packed])
            np.testing.assert_array_equal(*packed)
        assert state_of(self.shared) == state_of(self.apart)

    def shares(self, table):
        """A table that shares an index does not count its bytes."""
        return self.shared.stats()[table]["bytes"] < self.apart.stats()[table]["bytes"] - 2000


@pytest.mark.parametrize("limits", LIMITS, ids=str)
def test_sharing_changes_no_result_and_resumes_from_deltas(limits, tmp_path):
    pair = Pair(limits)
    for save in range(3):
        pair.train(6)
        assert pair.shares("wide")
        assert pair.shares("other")
        for number, embeddings in enumerate(pair.both):
            parent = tmp_path / f"{number}-{save - 1}" if save else None
            embeddings.save(tmp_path / f"{number}-{save}", parent=parent)
            if save:
                embeddings.load(tmp_path / f"{number}-{save}")
    pair.train(6)
    assert pair.shares("wide")


@pytest.mark.parametrize("limits", LIMITS[1:5], ids=str)
@pytest.mark.parametrize("table", ["vector", "wide"])
@pytest.mark.parametrize("change", ["write", "erase", "other ids"])
def test_a_change_to_one_table_leaves_the_others_alone(limits, table, change):
    pair = Pair(limits)
    pair.train(6)
    for embeddings in pair.both:
        if change == "write":
            embeddings.write(table, [1, -7], np.ones((2, DIMS[table])))
        elif change == "erase":
            embeddings.erase(table, np.arange(0, 1000, 2))
    if change == "other ids":
        pair.train(1, **{table: np.arange(120) // 4 + 5000})
    pair.train(6)


def test_tables_with_rows_in_another_order_share_only_if_their_ids_are_equal():
    pair = Pair({})
    for embeddings in pair.both:
        for name, ids in {"vector": [1, 2, 3], "wide": [3, 1, 2], "other": [1, 2, 4]}.items():
            embeddings.write(name, ids, np.outer(ids, np.ones(DIMS[name])))
    pair.train(3)
    assert pair.shares("wide")
    assert not pair.shares("other")


def test_features_of_one_column_and_one_table_each_count_towards_admission():
    tables = dict.fromkeys(("twice", "once"), hr.Table(1, admit_after=2))
    features = {"a": "twice", "b": "twice", "c": "once"}
    embeddings = hr.Embeddings(
        tables, {name: hr.Feature(table, column="x") for name, table in features.items()}
    )
    embeddings.lookup({"x": np.array([5, 6, 6])})
    assert embeddings.ids("twice").tolist() == [5, 6]
    assert embeddings.ids("once").tolist() == [6]


def colliding_ids(rng):
    """Their products with the multiplier of the deduplication's hash share the high bits."""
    return (rng.integers(0, 900, 3000).astype(np.uint64) * pow(0x9E3779B97F4A7C15, -1, 2**64)).view(
        np.int64
    )


@pytest.mark.parametrize(
    "make_ids",
    [
        lambda rng: rng.integers(0, 128, 3000) * 2 + 1,
        lambda rng: np.append(rng.integers(0, 9, 3000), 256),
        lambda rng: np.append(rng.integers(0, 9, 3000), -1),
        colliding_ids,
    ],
    ids=["small", "one large", "one negative", "colliding"],
)
def test_every_way_of_deduplicating_counts_like_numpy(make_ids):
    ids = make_ids(np.random.default_rng(0))
    table = hr.Table(1, hr.SGD(1), initializer=hr.Constant(0))
    embeddings = hr.Embeddings({"t": table}, {"x": hr.Feature("t")})
    embeddings.backward(embeddings.lookup({"x": ids}), -np.ones((len(ids), 1)))
    embeddings.step()
    distinct, inverse, counts = np.unique(ids, return_inverse=True, return_counts=True)
    np.testing.assert_array_equal(embeddings.ids("t"), distinct)
    np.testing.assert_array_equal(embeddings.lookup({"x": ids}).packed[:, 0], counts[inverse])
