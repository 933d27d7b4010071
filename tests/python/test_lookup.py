import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr
from helpers import contents, one_table, ragged, run_python, train_on

EDGE_IDS = [-(2**63), -2, -1, 0, 2**63 - 1]
POOLINGS = ["sum", "mean", "sqrtn"]


def reference_pool(weight, ids, weights, pooling):
    """TensorFlow's combiners, in dense PyTorch."""
    factors = torch.tensor(weights, dtype=torch.float64)
    total = (weight[ids] * factors[:, None]).sum(0)
    divisor = {"sum": 1, "mean": factors.sum(), "sqrtn": factors.square().sum().sqrt()}[pooling]
    return total / divisor if ids else total


@given(
    lists=st.lists(st.lists(st.integers(0, 11), max_size=6), min_size=1, max_size=9),
    pooling=st.sampled_from(POOLINGS),
    dim=st.sampled_from([1, 3, 8, 16, 29]),
    max_length=st.none() | st.integers(1, 4),
    weighted=st.booleans(),
)
def test_pooling_and_its_gradient_equal_dense_pytorch(lists, pooling, dim, max_length, weighted):
    rng = np.random.default_rng(0)
    weights = [[1 + weighted * (i + row) % 3 / 2 for i in ids] for row, ids in enumerate(lists)]
    feature = hr.Feature(
        "t", pooling=pooling, max_length=max_length, weights="w" if weighted else None
    )
    embeddings = hr.Embeddings({"t": hr.Table(dim, hr.SGD(1))}, {"x": feature})
    rows = rng.standard_normal((12, dim), np.float32)
    embeddings.write("t", np.arange(12), rows)
    upstream = rng.standard_normal((len(lists), dim), np.float32)

    found = embeddings.lookup({"x": ragged(lists), "w": ragged(weights, np.float32)})
    embeddings.backward(found, {"x": upstream})
    embeddings.step()

    weight = torch.tensor(rows, dtype=torch.float64, requires_grad=True)
    last = slice(-max_length if max_length else 0, None)
    expected = torch.stack(
        [
            reference_pool(weight, i[last], w[last], pooling)
            for i, w in zip(lists, weights, strict=True)
        ]
    )
    expected.backward(torch.from_numpy(upstream).double())
    np.testing.assert_allclose(found["x"], expected.detach(), atol=1e-5)
    np.testing.assert_allclose(
        embeddings.read("t", range(12)), rows - weight.grad.numpy(), atol=1e-5
    )


def numbered(features, dim=2):
    """Id n has the row [n, n, ...]."""
    embeddings = hr.Embeddings({"t": hr.Table(dim, hr.SGD(1))}, features)
    embeddings.write("t", np.arange(10), np.repeat(np.arange(10.0)[:, None], dim, 1))
    return embeddings


def test_a_padded_sequence_keeps_the_last_ids_and_its_padding_takes_no_gradient():
    embeddings = numbered({"x": hr.Feature("t", pooling=None, max_length=3)})
    found = embeddings.lookup({"x": ragged([[1, 2, 3, 4], [], [5]])})
    assert found["x"][:, :, 0].tolist() == [[2, 3, 4], [0, 0, 0], [5, 0, 0]]
    assert found.mask("x").tolist() == [[True] * 3, [False] * 3, [True, False, False]]
    assert found.lengths("x").tolist() == [3, 0, 1]
    assert found.packed.shape == (3, 0)

    embeddings.backward(found, {"x": np.ones((3, 3, 2))})
    embeddings.step()
    assert embeddings.read("t", range(6))[:, 0].tolist() == [0, 1, 1, 2, 3, 4]


def test_lists_of_lists_as_ragged_sequences_and_pooled_at_either_level():
    embeddings = numbered(
        {
            "all": hr.Feature("t", column="x"),
            "each": hr.Feature("t", column="x", pooling=None),
            "last": hr.Feature("t", column="x", pooling=None, max_length=2, ragged=True),
            "inner": hr.Feature("t", column="x", pooling=None, inner_pooling="mean"),
        },
        dim=1,
    )
    found = embeddings.lookup({"x": ragged([[[1], [2, 4]], [], [[5], []]])})
    assert found["all"].tolist() == [[7], [0], [5]]
    assert found["each"].to_list() == [[[[1]], [[2], [4]]], [], [[[5]], []]]
    assert found["last"].to_list() == [[[2], [4]], [], [[5]]]
    assert found["inner"].to_list() == [[[1], [3]], [], [[5], [0]]]

    embeddings.backward(found, {"inner": np.ones((4, 1))})
    embeddings.step()
    assert embeddings.read("t", [1, 2, 4, 5])[:, 0].tolist() == [0, 1.5, 3.5, 4]


def test_an_id_shared_by_features_has_one_row_and_one_update():
    embeddings = hr.Embeddings(
        {
            "item": hr.Table(
                1, hr.Adagrad(1, initial_accumulator=0, eps=0), initializer=hr.Constant()
            )
        },
        {"item": hr.Feature("item"), "history": hr.Feature("item")},
    )
    for expected in (-1, -1 - 3 / math.sqrt(18)):
        found = embeddings.lookup({"item": np.array([7]), "history": ragged([[7, 7]])})
        embeddings.backward(found, np.ones((1, 2)))
        embeddings.step()
        assert contents(embeddings) == {"item": {7: [pytest.approx(expected)]}}


def test_packed_holds_the_pooled_features_in_the_order_declared():
    tables = {"a": hr.Table(2), "b": hr.Table(3)}
    features = {"z": hr.Feature("b"), "s": hr.Feature("a", pooling=None), "y": hr.Feature("a")}
    found = hr.Embeddings(tables, features).lookup({name: np.arange(4) for name in features})
    assert np.array_equal(found.packed, np.hstack([found["z"], found["y"]]))
    assert found.packed.any(axis=0).all()


def test_every_int64_is_an_id_and_its_first_row_depends_on_seed_table_and_id_alone():
    def rows(ids, table="t", seed=0):
        embeddings = hr.Embeddings({table: hr.Table(4)}, {"x": hr.Feature(table)}, seed=seed)
        embeddings.lookup({"x": np.array(ids)})
        assert embeddings.ids(table).tolist() == sorted(ids)
        return embeddings.read(table, EDGE_IDS)

    first = rows(EDGE_IDS)
    assert len(np.unique(first)) == first.size
    assert np.array_equal(rows([5, *reversed(EDGE_IDS)]), first)
    assert (rows(EDGE_IDS, table="u") != first).all()
    assert (rows(EDGE_IDS, seed=1) != first).all()


@pytest.mark.parametrize(
    ("initializer", "mean", "deviation"),
    [
        (hr.Normal(), 0, 0.01),
        (hr.Normal(2, mean=1), 1, 2),
        (hr.Uniform(1, 3), 2, 3**-0.5),
        (hr.Constant(4), 4, 0),
    ],
)
def test_initializers(initializer, mean, deviation):
    rows = one_table(15, initializer=initializer).lookup({"x": np.arange(20_000)}).packed
    assert rows.mean() == pytest.approx(mean, abs=deviation / 100)
    assert rows.std() == pytest.approx(deviation, rel=0.01)


def test_inference_changes_nothing_and_a_mean_counts_unknown_ids():
    embeddings = numbered({"x": hr.Feature("t", pooling="mean")})
    before = contents(embeddings)
    found = embeddings.lookup({"x": ragged([[4, 99], [98]])}, training=False)
    assert found["x"][:, 0].tolist() == [2, 0]
    assert contents(embeddings) == before
    assert embeddings.stats()["t"]["unknown_rate"] == pytest.approx(2 / 3)
    with pytest.raises(hr.ConfigError, match="training=False"):
        embeddings.backward(found, np.ones((2, 2)))


@pytest.mark.parametrize("lists", [[], [[], []]])
def test_a_step_without_rows_or_without_ids(lists):
    embeddings = one_table()
    found = embeddings.lookup({"x": ragged(lists)})
    assert found.packed.tolist() == [[0, 0]] * len(lists)
    embeddings.backward(found, np.ones((len(lists), 2)))
    assert embeddings.step()
    assert embeddings.steps == 1


def test_arrays_need_not_be_contiguous():
    embeddings = one_table(2, hr.SGD(1))
    ids, rows = np.arange(6)[::-2], np.arange(6, dtype=np.float32).reshape(2, 3).T
    embeddings.write("t", ids, rows)
    found = embeddings.lookup({"x": ids})
    assert np.array_equal(found["x"], rows)
    embeddings.backward(found, rows[::-1])
    embeddings.step()
    assert np.array_equal(embeddings.read("t", ids), rows - rows[::-1])


def test_fixed_tables():
    ids = np.random.default_rng(0).integers(-(2**63), 2**63, 1000)
    hashed = one_table(fixed_rows=8)
    train_on(hashed, ids)
    assert hashed.ids("t").tolist() == list(range(8))

    modulo = one_table(fixed_rows=8, id_mapping="modulo")
    train_on(modulo, ids)
    assert np.array_equal(modulo.read("t", ids), modulo.read("t", ids % 8))

    with pytest.raises(hr.DataError, match=r'table "t" takes ids from 0 to 7, but got 8'):
        train_on(one_table(fixed_rows=8, id_mapping="bounded"), [1, 8])


def test_a_frozen_table_neither_learns_nor_grows():
    embeddings = one_table(frozen=True, ttl_steps=1)
    embeddings.write("t", [1], [[1, 2]])
    for ids in ([1, 2], [3], [3]):
        train_on(embeddings, ids)
    assert contents(embeddings) == {"t": {1: [1, 2]}}


def test_results_depend_neither_on_threads_nor_on_the_instruction_set():
    code = """
        import hashlib, sys, numpy as np, headrace as hr
        rng, digest = np.random.default_rng(0), hashlib.sha1()
        optimizers = [hr.SGD(.1), hr.Adagrad(.1), hr.RowWiseAdagrad(.1), hr.Adam(.1), hr.Ftrl(.1)]
        tables = {str(i): hr.Table(21, o, dtype="float16" if i == 1 else "float32")
                  for i, o in enumerate(optimizers)}
        features = {name + pooling: hr.Feature(name, column="x", pooling=pooling)
                    for name in tables for pooling in ("sum", "sqrtn")}
        emb = hr.Embeddings(tables, features, threads=int(sys.argv[1]))
        for _ in range(3):
            found = emb.lookup({"x": rng.zipf(1.2, (4000, 20))})
            emb.backward(found, rng.standard_normal(found.packed.shape))
            emb.step(global_clipnorm=100)
            digest.update(found.packed)
        print(digest.hexdigest())
    """
    baseline = run_python(code, 1, env={**os.environ, "HEADRACE_ISA": "baseline"})
    assert run_python(code, 5) == baseline


@pytest.mark.parametrize("dims", [(16, 8, 16, 8, 32), (64, 16), (64, 17), (16,) * 5 + (1,) * 5])
def test_large_outputs_whether_or_not_vectors_fill_cache_lines(dims):
    rng = np.random.default_rng(0)
    rows = {str(i): rng.standard_normal((99, dim), np.float32) for i, dim in enumerate(dims)}
    embeddings = hr.Embeddings(
        {name: hr.Table(values.shape[1]) for name, values in rows.items()},
        {name: hr.Feature(name, column="x") for name in rows},
    )
    for name, values in rows.items():
        embeddings.write(name, range(99), values)
    ids = rng.integers(0, 99, 30_001)
    np.testing.assert_array_equal(
        embeddings.lookup({"x": ids}).packed, np.hstack(list(rows.values()))[ids]
    )


def test_threads_that_look_up_at_once_get_the_serial_answer():
    embeddings = one_table(8)
    train_on(embeddings, range(20_000))
    batches = [np.arange(size * 1500)[::-1] for size in range(16)]

    def look_up(ids):
        return embeddings.lookup({"x": ids}, training=False).packed

    with ThreadPoolExecutor(16) as pool:
        for ids, rows in zip(batches, pool.map(look_up, batches), strict=True):
            assert np.array_equal(rows, embeddings.read("t", ids))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"xx": [1], "y": [1]}, 'column "x", which the batch lacks. Did you mean'),
        ({"x": [1.5], "y": [1]}, "ids must be 64-bit integers, not float64"),
        ({"x": ["a"], "y": [1]}, "hash=True"),
        ({"x": [1, 2], "y": [1]}, '"y" has 1 rows, but "x" has 2'),
        ({"x": [[1], [2, 3]], "y": [1, 2]}, "hr.Ragged"),
    ],
)
def test_a_bad_batch_is_refused_and_adds_no_row(batch, message):
    embeddings = hr.Embeddings({"t": hr.Table(2)}, {"x": hr.Feature("t"), "y": hr.Feature("t")})
    with pytest.raises(hr.DataError, match=message):
        embeddings.lookup(batch)
    assert contents(embeddings) == {"t": {}}


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: one_table(0), 'table "t": dim'),
        (lambda: one_table(2, hr.SGD(-1)), "lr must be"),
        (lambda: one_table(2, hr.Adam(1, beta1=1)), "beta1"),
        (lambda: one_table(2, max_rows=0), "max_rows"),
        (lambda: one_table(2, dtype="float61"), 'Did you mean .*"float16"'),
        (lambda: hr.Feature("t", pooling="max"), "pooling"),
        (lambda: hr.Embeddings({"item": hr.Table(2)}, {"x": hr.Feature("itme")}), '"item"'),
        (lambda: one_table().read("u", [1]), "table"),
    ],
)
def test_bad_declarations(declare, message):
    with pytest.raises(hr.ConfigError, match=message):
        declare()


def test_a_forked_child_gets_an_error_and_can_make_its_own():
    code = """
        import os, headrace as hr
        make = lambda: hr.Embeddings({"t": hr.Table(2)}, {"x": hr.Feature("t")}, threads=2)
        emb = make()
        emb.lookup({"x": range(100_000)})
        if os.fork() == 0:
            try:
                emb.lookup({"x": [1]})
            except hr.Error as error:
                print(error, make().lookup({"x": range(100_000)}).num_rows)
        else:
            assert os.wait()[1] == 0
    """
    output = run_python(code)
    assert "fork()" in output
    assert "100000" in output
