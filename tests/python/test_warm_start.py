"""A warm start begins as the old model, through the command and through `Trainer`."""

import json
import os
import shutil
import signal
import sys
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import headrace as hr
from conftest import ROOT
from headrace._train.run_folder import RunFolder
from headrace.torch import Trainer, models
from helpers import contents
from test_trainer import At, Model, crash

STILL = ("--set", "training.lr=0", "table.lr=0")
NUMBER, ID = {"type": "number"}, {"type": "id"}
HISTORY = {"type": "history", "target": "item_id"}
OLD = {"user_id": ID, "price": NUMBER, "item_id": ID, "seen": HISTORY}
GROWN = {
    "bought": HISTORY,
    "shop_id": ID,
    "age": NUMBER,
    "pair": {"type": "cross", "columns": ["user_id", "shop_id"]},
    **dict(reversed(OLD.items())),
}
MODELS = {
    "wide_deep": {"name": "wide_deep"},
    "deepfm": {"name": "deepfm"},
    "dlrm": {"name": "dlrm"},
    "dlrm without layers": {"name": "dlrm", "bottom": [], "hidden": []},
    "dcn stacked": {"name": "dcn_v2"},
    "dcn parallel, low rank": {"name": "dcn_v2", "structure": "parallel", "low_rank": 3},
    "dcn parallel without layers": {"name": "dcn_v2", "structure": "parallel", "hidden": []},
    "din": {"name": "din"},
    "mmoe": {"name": "mmoe"},
    "mmoe without layers": {"name": "mmoe", "hidden": []},
}


def log(seed, ids, rows=600):
    """Synthetic rows, with user and item ids below `ids`."""
    rng = np.random.default_rng(seed)
    user, item = rng.integers(1, ids, (2, rows))
    shop, bought, (price, age) = *rng.integers(1, 5, (2, rows)), rng.random((2, rows))
    return {
        "user_id": user,
        "item_id": item,
        "price": price,
        "seen": [rng.integers(1, ids, n).tolist() for n in rng.integers(0, 5, rows)],
        "shop_id": shop,
        "age": age,
        "bought": [[each] for each in bought.tolist()],
        "w": rng.random(rows),
        "click": (rng.random(rows) < 0.1 + 0.5 * (item % 2) + 0.3 * price).astype(int),
        "spend": user % 3 + price,
        "buy": user % 2,
    }


@pytest.fixture(autouse=True)
def days(tmp_path, monkeypatch):
    """Tuesday has ids that Monday lacks."""
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table(log(0, 20)), "monday.parquet")
    pq.write_table(pa.table(log(1, 30)), "tuesday.parquet")


@pytest.fixture
def train(cli, tmp_path):
    def run(output, *flags, parent=None, status=0, **config):
        if parent is None:
            config = {"labels": ["click"], "training": {"batch_size": 100, "lr": 0.02}} | config
            config = {"data": "monday.parquet", "table": {"lr": 0.05}} | config
        else:
            config = {"data": "tuesday.parquet", "warm_start": parent} | config
        (tmp_path / "asked.yaml").write_text(json.dumps(config))
        return cli("train", "asked.yaml", "--output", output, *flags, status=status)

    return run


@pytest.fixture
def scores(cli):
    def predict(run, label="click", data="tuesday.parquet"):
        cli("predict", run, "--data", data, "--output", "scores.parquet", "--overwrite")
        return pq.read_table("scores.parquet")[f"{label}_score"].to_numpy()

    return predict


def same(old, new):
    assert old.std() > 1e-3
    np.testing.assert_allclose(new, old, atol=1e-5)


def tables_of(run):
    return contents(hr.Embeddings.open(f"{run}/model/tables"))


@pytest.mark.slow
@pytest.mark.parametrize("dim", [4, 6])
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_it_begins_as_the_old_model(train, scores, model, dim):
    train("old", features=OLD, labels=["click", "spend"], model=model | {"dim": 4})
    labels = ["buy", "spend", "click"]
    train("new", *STILL, parent="old", features=GROWN, labels=labels, model={"dim": dim})
    assert tables_of("new")["item_id"].keys() > tables_of("old")["item_id"].keys()
    for label in ("click", "spend"):
        same(scores("old", label), scores("new", label))


@pytest.mark.parametrize("name", ["dlrm", "deepfm"])
def test_a_first_number_and_a_second_generation(train, scores, name):
    train("old", features={"item_id": ID, "user_id": ID}, model=name)
    train("new", parent="old", features=OLD)
    train("still", *STILL, parent="old", features=OLD)
    same(scores("old"), scores("still"))
    train("newer", *STILL, parent="new", features=GROWN)
    same(scores("new"), scores("newer"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wide_deep", "deepfm", "dlrm", "dcn_v2", "din", "mmoe"])
def test_all_that_is_new_can_learn(train, scores, name):
    train("old", features=OLD, model={"name": name, "dim": 4})
    train("new", parent="old", features=GROWN, model={"dim": 6})
    items = tables_of("new")["item_id"]
    assert np.all(np.abs(items[25]) > 0), "a new id"
    assert np.all(np.abs(items[3][4:]) > 0), "the new elements of an old row"

    columns, before = log(1, 30), scores("new")
    for column in ("bought", "shop_id", "age"):
        pq.write_table(pa.table(columns | {column: columns[column][::-1]}), "changed.parquet")
        assert np.abs(scores("new", data="changed.parquet") - before).max() > 1e-3, column


@pytest.mark.parametrize("name", ["deepfm", "dlrm", "dcn_v2"])
def test_a_removed_feature_is_as_if_its_id_were_unknown(train, scores, name):
    train("old", features=OLD, model=name, tables={"user_id": {"admit_after": 1}})
    printed = train("new", *STILL, "--ignore", "user_id", parent="old", features=OLD)
    dropped = " ".join(printed.partition("dropped:")[2].split())
    assert "table user_id" in dropped
    assert "weights of user_id" in dropped
    pq.write_table(pa.table(log(1, 30) | {"user_id": [999] * 600}), "strangers.parquet")
    same(scores("old", data="strangers.parquet"), scores("new"))


def test_a_column_that_has_gone_from_the_data_can_be_ignored(train):
    train("old", features=OLD)
    pq.write_table(pq.read_table("tuesday.parquet").drop_columns("user_id"), "tuesday.parquet")
    assert "table user_id" in train("new", "--ignore", "user_id", parent="old").split("dropped:")[1]
    assert "no column" in train("other", "--ignore", "usr_id", parent="old", status=2)


def test_a_stored_run_is_a_good_parent(cli, scores):
    stored = ROOT / "tests/python/stored/1"
    shutil.copytree(stored / "run", "old")
    rows = pq.read_table(stored / "clicks.parquet")
    pq.write_table(rows.add_column(0, "shop", pa.array(["a"] * len(rows))), "today.parquet")
    flags = ("--data", "today.parquet", "--warm-start", "old", "--output", "new", *STILL)
    cli("train", *flags, "infer_features=true", "features.shop.type=id")
    assert "shop" in RunFolder("new").config()[0]["features"]
    same(scores("old", data="today.parquet"), scores("new", data="today.parquet"))


def test_settings_are_inherited_key_by_key(train):
    training = {"batch_size": 150, "lr": 0.03, "epochs": 2, "patience": 5, "monitor": "buy/auc"}
    train(
        "old",
        features=OLD,
        labels=["click", "buy"],
        validation="tuesday.parquet",
        weight="w",
        group="user_id",
        model={"name": "dcn_v2", "dim": 4, "hidden": [5]},
        table={"lr": 0.05, "admit_after": 2},
        tables={"item_id": {"max_rows": 99}},
        training=training | {"seed": 7},
        checkpoints={"keep_last": 3},
    )
    changes = ("table.lr=0.1", "tables.item_id.ttl_steps=50", "model.dropout=0.1", "group=null")
    train("new", "--label", "click", "--set", *changes, "training.lr=0.5", parent="old")
    old, new = RunFolder("old").config()[0], RunFolder("new").config()[0]
    assert (new["weight"], new["group"], new["validation"]) == ("w", None, [])
    assert new["model"] == old["model"] | {"dropout": 0.1}
    assert new["table"] == old["table"] | {"lr": 0.1}
    assert new["tables"] == {"item_id": {"max_rows": 99, "ttl_steps": 50}}
    assert new["checkpoints"] == old["checkpoints"]
    one_pass = {"max_epochs": 1, "patience": None, "holdout": None}
    reset = {"epochs": None, "stopping": one_pass, "patience": None, "monitor": "loss"}
    assert new["training"] == old["training"] | reset | {"lr": 0.5}

    train("other", "--model", "deepfm", "--validation", "monday.parquet", parent="old")
    other = RunFolder("other").config()[0]
    assert (other["model"]["dim"], other["model"]["hidden"]) == (4, [64, 32])
    assert (other["training"]["patience"], other["training"]["monitor"]) == (5, "buy/auc")
    assert '"itm_id"' in train("typo", "--set", "tables.itm_id.lr=1", parent="old", status=2)


def test_a_resumed_warm_start_still_admits_ids_at_zero(cli, train, scores):
    train("old", features=OLD, model="deepfm")
    # Tuesday's new ids occur too seldom to be admitted in the first epoch.
    features, flags = (
        OLD | {"shop_id": ID},
        (*STILL, "tables.user_id.admit_after=35", "training.recount=false"),
    )
    train("new", *flags, parent="old", features=features)
    assert 25 not in tables_of("new")["user_id"]
    train("new", *flags, "--resume", "--epochs", 3, parent="old", features=features)
    assert 25 in tables_of("new")["user_id"]
    same(scores("old"), scores("new"))


def test_the_starting_weights_compete_for_best(cli, train, scores):
    train("old", "--epochs", 3, features=OLD)
    columns = log(1, 30)
    pq.write_table(pa.table(columns | {"click": 1 - columns["click"]}), "wrong.parquet")
    printed = train("new", parent="old", data="wrong.parquet", validation="monday.parquet")
    assert "Before training" in printed
    same(scores("old"), scores("new"))
    cli("train", "--output", "new", "--resume", "--epochs", 2)
    summary = RunFolder("new").summary()
    assert [record["step"] for record in summary["history"]] == [0, 6, 12]
    assert (summary["best_step"], summary["model_step"]) == (0, 0)
    same(scores("old"), scores("new"))


class Own(nn.Module):
    """Has a weight for each vector by name, and a layer for each by position."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        self.scales = nn.ParameterDict({name: torch.ones(1) for name in shape.vector_names})
        self.layers = nn.ModuleList(nn.Linear(shape.dim, 1) for _ in shape.vector_names)

    def forward(self, inputs):
        vectors = inputs.vectors.split(self.shape.dim, 1)
        parts = zip(self.shape.vector_names, self.layers, vectors, strict=True)
        return sum(self.scales[name] * layer(vector) for name, layer, vector in parts)


def test_a_model_of_ones_own_is_never_put_on_the_wrong_feature(train, scores, monkeypatch):
    monkeypatch.setitem(sys.modules, "own", types.SimpleNamespace(Own=Own))
    train("old", features={"user_id": ID, "item_id": ID}, model="own:Own")
    train("same", *STILL, parent="old", features={"user_id": ID, "item_id": ID})
    same(scores("old"), scores("same"))

    # The buckets of a number come first among the vectors, so every id moves on by one.
    printed = train("shifted", parent="old", features={"user_id": ID, "item_id": ID, "age": NUMBER})
    loaded = printed.partition("loaded:")[2].partition("created:")[0]
    assert "scales.item_id" in loaded
    assert "layers" not in loaded


def test_a_shape_checks_its_names():
    with pytest.raises(hr.ConfigError, match="vector_names must be 2 different"):
        models.Shape(numbers=0, vectors=2, dim=4, vector_names=("a",))


def trained(name="old", **options):
    model = Model(columns=("user_id", "item_id"), **options)
    Trainer(model, "click").fit(hr.Dataset("monday.parquet", 50), 3, output=name, verbose=False)
    return model


def test_from_python_it_takes_what_fits_by_name():
    old = trained(max_rows=500)
    new = Model(2, dim=6, columns=("user_id", "shop_id"), max_rows=900)
    report = Trainer(new, ["click", "other"]).warm_start("old")
    assert report.loaded == ["table user_id (widened from 4)", "body.bias"]
    assert report.created == ["table shop_id", "body.weight", "head.weight", "head.bias"]
    assert report.dropped == ["table item_id", "body.weight", "head.weight", "head.bias"]
    assert contents(new.tables)["user_id"] == {
        key: [*row, 0, 0] for key, row in contents(old.tables)["user_id"].items()
    }


@pytest.mark.parametrize(
    "columns", [("item_id", "user_id"), ("user_id", "shop_id"), ("item_id", "user_id", "shop_id")]
)
def test_from_python_other_features_in_the_old_positions_are_refused(columns):
    trained()
    new = Model(columns=columns)
    with pytest.raises(hr.ConfigError, match="old positions"):
        Trainer(new, "click").warm_start("old")
    assert new.weights() == Model(columns=columns).weights()
    assert dict(new.tables.tables) == dict(Model(columns=columns).tables.tables)


@pytest.mark.parametrize("action", [crash, lambda _: os.kill(os.getpid(), signal.SIGTERM)])
def test_from_python_it_survives_a_resume(action):
    def predict(trainer):
        [batch] = trainer.predict(hr.Dataset("tuesday.parquet", 600))
        return batch["click"]

    def fit(trainer, **options):
        validation = hr.Dataset("monday.parquet", 600)
        options |= {"validation": validation, "output": "new", "restore_best": False}
        return trainer.fit(hr.Dataset("tuesday.parquet", 10), verbose=False, **options)

    def still():
        model = Model(columns=("user_id", "item_id"), optimizer=hr.Adam(0))
        return Trainer(model, "click", torch.optim.SGD(model.parameters(), 0))

    before = predict(Trainer(trained(), "click"))
    first = still()
    first.warm_start("old")
    with pytest.raises(ZeroDivisionError if action is crash else hr.Interrupted):
        fit(first, callbacks=[At(1, action)])
    history = fit(second := still(), resume=True)
    assert [record["step"] for record in history] == [0, 60]
    assert RunFolder("new").summary()["best_step"] == 0
    assert len(second.model.tables.ids("item_id")) == 29
    same(before, predict(second))
