"""A step is split by ids, so it spreads over many threads and gives the same bits on any number."""

import numpy as np
import pytest

import headrace as hr
from headrace import _core

ROWS = 20000


def trained(threads, **limits):
    """All that four steps gave, on features of every kind that share few tables."""
    rng = np.random.default_rng(0)
    features = {
        "user": hr.Feature("user"),
        "user:wide": hr.Feature("wide", column="user"),
        "item": hr.Feature("item"),
        "history": hr.Feature("item", pooling="sqrtn", weights="weights"),
        "recent": hr.Feature("item", pooling=None, column="history", max_length=2),
    }
    dims = {"user": 19, "wide": 1, "item": 8}
    tables = {name: hr.Table(dim, hr.Proximal(0.1, l2=0.1), **limits) for name, dim in dims.items()}
    embeddings = hr.Embeddings(tables, features, threads=threads)
    results = []
    for _ in range(4):
        offsets = [np.append(0, np.cumsum(rng.integers(0, 6, ROWS)))]
        found = embeddings.lookup(
            {
                "user": rng.integers(-30000, 30000, ROWS),
                "item": rng.zipf(1.1, ROWS) % 50000,
                "history": hr.Ragged(rng.zipf(1.1, offsets[0][-1]) % 50000, offsets),
                "weights": hr.Ragged(rng.random(offsets[0][-1], np.float32), offsets),
            }
        )
        embeddings.backward(
            found, {name: rng.standard_normal(found[name].shape, np.float32) for name in found}
        )
        results += [found.packed, found["recent"], embeddings._native.merge(1, None, None)]
        embeddings.step(row_clipnorm=3, global_clipnorm=50)
    for name, stats in embeddings.stats().items():
        results += [ids := embeddings.ids(name), embeddings.read(name, ids)]
        results += [stats[key] for key in ("candidates", "admissions", "evictions", "ids_unknown")]
    return results


@pytest.mark.parametrize(
    "limits",
    [{}, {"admit_after": 2, "max_rows": 5000, "eviction": "lfu", "max_candidates": 20000}],
    ids=str,
)
def test_results_do_not_depend_on_how_a_step_is_split(limits):
    expected = trained(1, **limits)
    for threads in (3, 64):
        for found, wanted in zip(trained(threads, **limits), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("admit_after", [1, 2])
def test_one_feature_in_one_table_spreads_over_64_threads(admit_after):
    rng = np.random.default_rng(0)
    table = hr.Table(2, admit_after=admit_after)
    embeddings = hr.Embeddings({"t": table}, {"x": hr.Feature("t")}, threads=64)
    prepared = embeddings.prepare({"x": rng.integers(0, 200000, 2**17)})

    def step():
        embeddings.backward(embeddings.lookup(prepared), np.ones((2**17, 2)))
        embeddings.step()

    total, longest = _core.measure_work(step)
    assert total > 8 * 2**17
    assert longest / total < 1.5 / 64
