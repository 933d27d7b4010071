"""Lookups of only some features, and dropout masks by row key."""

import numpy as np
import pytest
import scipy.stats
import torch

import headrace as hr
import headrace.torch as ht
from headrace import _core
from helpers import contents, ragged

TABLES = {"users": hr.Table(3, hr.SGD(1)), "items": hr.Table(2, hr.SGD(1))}
FEATURES = {
    "user": hr.Feature("users"),
    "history": hr.Feature("items", pooling=None, max_length=2),
    "liked": hr.Feature("items", column="history", pooling="mean"),
    "item": hr.Feature("items"),
}
BATCH = {"user": np.array([1, 2]), "history": ragged([[5], [6, 7, 5]]), "item": np.array([8, 5])}


@pytest.mark.parametrize("names", [["item"], ["history"], ["item", "history", "user"], [*FEATURES]])
@pytest.mark.parametrize("ahead", [False, True])
def test_it_equals_those_features_of_a_whole_lookup(names, ahead):
    whole, embeddings = (
        hr.Embeddings(TABLES, FEATURES).lookup(BATCH),
        hr.Embeddings(TABLES, FEATURES),
    )
    batch = {name: BATCH[name] for name in BATCH if name in names}
    if ahead:
        found = embeddings.lookup(embeddings.prepare(batch, features=names))
    else:
        found = embeddings.lookup(batch, features=names)
    assert list(found) == [name for name in FEATURES if name in names]
    for name in names:
        np.testing.assert_array_equal(found[name], whole[name])
    pooled = [whole[name] for name in found if name != "history"]
    np.testing.assert_array_equal(found.packed, np.hstack([np.empty((2, 0)), *pooled]))
    assert embeddings.stats()["users"]["ids_looked_up"] == 2 * ("user" in names)


def test_two_towers_of_different_sizes_equal_dense_pytorch():
    embeddings, rng = hr.Embeddings(TABLES, FEATURES), np.random.default_rng(0)
    weights = {name: rng.standard_normal((10, x.dim), np.float32) for name, x in TABLES.items()}
    for name, rows in weights.items():
        embeddings.write(name, range(10), rows)
    layer, candidates = ht.Embedding(embeddings), np.array([5, 0, 9, 0, 7])

    def loss(users, items):
        return ((users[:, :2] + users[:, 3:]) @ items.T).logsumexp(1).sum()

    found = layer(ht.TensorBatch(BATCH), features=["liked", "user"])
    loss(found.packed, layer({"item": candidates}, features=["item"])["item"]).backward()
    ht.Optimizer(None, embeddings).step()

    users, items = (torch.tensor(rows, requires_grad=True) for rows in weights.values())
    liked = torch.stack([items[5], items[[6, 7, 5]].mean(0)])
    loss(torch.cat([users[[1, 2]], liked], 1), items[candidates]).backward()
    for name, dense in {"users": users, "items": items}.items():
        expected = (dense - dense.grad).detach()
        np.testing.assert_allclose(embeddings.read(name, range(10)), expected, atol=1e-5)


@pytest.mark.parametrize("between", ["deep", "wide", "other"])
def test_tables_that_share_an_index_part_when_only_one_is_read(between):
    names = ["deep", "wide", "other"]
    table = hr.Table(2, hr.SGD(1), admit_after=2, max_rows=5)
    features = {name: hr.Feature(name, column="y" if name == "other" else "x") for name in names}
    joint = hr.Embeddings(dict.fromkeys(names, table), features)
    apart = {name: hr.Embeddings({name: table}, {name: features[name]}) for name in names}
    for step, read in enumerate([names, names, [between], names[:2], [between], names]):
        batch = {"x": np.arange(4) + step, "y": np.arange(4) * step}
        found = joint.lookup(batch, features=read)
        joint.backward(found, np.ones_like(found.packed))
        for name in read:
            apart[name].backward(apart[name].lookup(batch), np.ones((4, 2)))
        for each in (joint, *apart.values()):
            each.step()
    assert contents(joint) == {name: contents(each)[name] for name, each in apart.items()}


def test_mistakes_are_named():
    embeddings = hr.Embeddings(TABLES, FEATURES)
    for names, message in [(["iten"], '"iten".*"item"'), ([], "is empty"), ("item", "a list")]:
        with pytest.raises(hr.ConfigError, match=message):
            embeddings.lookup(BATCH, features=names)
    with pytest.raises(hr.ConfigError, match="other features"):
        embeddings.lookup(embeddings.prepare(BATCH, features=["user"]), features=["item"])
    found = embeddings.lookup(BATCH, features=["item"])
    with pytest.raises(hr.DataError, match="no feature of this lookup"):
        embeddings.backward(found, {"user": np.ones((2, 3))})
    with pytest.raises(hr.ConfigError, match="other Embeddings"):
        hr.Embeddings(TABLES, FEATURES).backward(found, np.ones((2, 2)))


def test_a_dropout_factor_depends_on_its_keys_and_column_alone():
    keys = np.array([3, -1, 2**62, 3, 0])
    factors = _core.dropout_factors(keys, 203, 2**64 - 1, 0.2)
    assert factors.dtype == np.float32
    assert set(factors.ravel().tolist()) == {0, 1.25}
    some = _core.dropout_factors(keys[[4, 3]], 37, 2**64 - 1, 0.2)
    np.testing.assert_array_equal(some, factors[[4, 0], :37])
    assert _core.dropout_factors(keys[:0], 4, 0, 0.5).shape == (0, 4)
    assert (_core.dropout_factors(keys, 999, 0, 0) == 1).all()
    for rate in (-0.1, 1, np.nan):
        with pytest.raises(hr.ConfigError, match="dropout rate"):
            _core.dropout_factors(keys, 4, 0, rate)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_independent_between_columns_rows_and_keys(rate):
    first, second = (_core.dropout_factors(np.arange(4000), 128, key, rate) == 0 for key in (0, 1))
    assert scipy.stats.binomtest(int(first.sum()), first.size, rate).pvalue > 1e-3
    for samples in (np.hstack([first, second]).T, first.reshape(-1, 100, 128).swapaxes(0, 1)):
        series = samples.reshape(len(samples), -1)
        correlations = np.corrcoef(series)[np.triu_indices(len(series), 1)]
        assert np.abs(correlations).max() * np.sqrt(series.shape[1]) < 5.5
