import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
import headrace.torch as ht
from conftest import ROOT

RNG = np.random.default_rng(0)
ROWS = pa.table(
    {
        "y": RNG.integers(0, 2, 200),
        "spend": RNG.normal(50, 10, 200),
        "item": pa.array(RNG.integers(0, 20, 200), mask=RNG.random(200) < 0.1),
        "shop": RNG.choice(["007", "12", "north"], 200),
        "seen": [RNG.integers(0, 20, n).tolist() for n in RNG.integers(0, 6, 200)],
        "price": pa.array(RNG.exponential(9, 200), mask=RNG.random(200) < 0.2),
    }
)
FIELDS = [
    "y",
    "spend",
    "item",
    "seen",
    hr.Field("shop", hash=True),
    hr.Field("price", "float32", log1p=True, default=2.5),
    hr.Field("band", column="price", boundaries=[1, 5, 20]),
    hr.Field("last", column="seen", max_length=2, pad=-1),
    hr.Cross("both", ["shop", "band"]),
]


def tables(**more):
    features = {name: hr.Feature("t") for name in ("item", "shop", "both")}
    features["recent"] = hr.Feature("t", column="seen", pooling=None, max_length=3)
    return hr.Embeddings({"t": hr.Table(4, hr.Adagrad(0.5))}, features | more)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lookup, self.tower = ht.Embedding(tables()), ht.MLP([24, 8], 2, dropout=0.3)

    def forward(self, batch):
        found = self.lookup(batch)
        recent = (found["recent"] + 1) * found.mask("recent")[..., None]
        mean = recent.sum(1) / found.lengths("recent")[:, None].clamp(min=1)
        known = torch.as_tensor(batch.valid("price"))
        numbers = [batch["price"][:, None], known[:, None].float(), batch["last"] / 20]
        outputs = self.tower(found.packed, mean, found["shop"] * found["both"], *numbers)
        return {"y": outputs[:, 0], "spend": outputs[:, 1]}


def scores_of(trainer):
    batches = list(trainer.predict(hr.Dataset(ROWS, 64, fields=FIELDS)))
    return {label: np.concatenate([each[label] for each in batches]) for label in batches[0]}


def assert_same(found, expected, rows=slice(None)):
    assert list(found) == list(expected)
    for label, scores in found.items():
        np.testing.assert_allclose(scores, expected[label][rows], rtol=1e-5)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    folder, dataset = tmp_path_factory.mktemp("own"), hr.Dataset(ROWS, 20, fields=FIELDS)
    trainer = ht.Trainer(Model(), ["y", hr.Label("spend", "regression", mean=50, scale=10)])
    trainer.fit(dataset, 3, verbose=False)
    trainer.export(folder / "1", dataset)
    assert trainer.model.tower.training
    return trainer, folder / "1", scores_of(trainer)


@pytest.mark.parametrize("form", ["to_pylist", "to_pydict", "to_pandas", "combine_chunks"])
def test_an_export_scores_raw_rows_as_the_trainer_does(exported, form):
    _, folder, expected = exported
    rows = getattr(ROWS.drop_columns(["y", "spend"]), form)()
    assert_same(hr.Predictor(folder).predict(rows), expected)


def test_lookups_of_some_features_are_exported(tmp_path):
    class Towers(torch.nn.Module):
        def __init__(self, **more):
            super().__init__()
            self.lookup = ht.Embedding(tables(**more))

        def forward(self, batch):
            user = self.lookup(batch, features=["both", "recent", "item"])
            shop = self.lookup(batch, features=["shop"]).packed
            return ((user.packed[:, 4:] + user["item"] + user["recent"].sum(1)) * shop).sum(1)

    trainer, dataset = ht.Trainer(Towers(), "y"), hr.Dataset(ROWS, 50, fields=FIELDS)
    trainer.fit(dataset, verbose=False)
    trainer.export(tmp_path / "1", dataset)
    assert_same(hr.Predictor(tmp_path / "1").predict(ROWS), scores_of(trainer))
    with pytest.raises(hr.ConfigError, match=r'all features.*"candidate"'):
        ht.Trainer(Towers(candidate=hr.Feature("t")), "y").export(tmp_path / "2", dataset)


def test_a_value_counts_whatever_its_spelling_and_neighbours(exported):
    predictor = hr.Predictor(exported[1])
    row = {"item": 3, "shop": "12", "seen": [4, 5], "price": 7.0}
    other = {"item": "3", "shop": 12, "seen": np.array([4.0, 5.0]), "price": 7, "more": object()}
    expected = predictor.predict([row, row])
    assert_same(predictor.predict([row, other]), expected)
    assert_same(
        predictor.predict({"item": [3, 3.0]}, {"shop": 12, "seen": [4, 5], "price": 7}), expected
    )
    nulls = predictor.predict([{"item": None, "shop": "12", "seen": None, "price": float("nan")}])
    assert_same(predictor.predict([{"shop": "12"}]), nulls)
    assert predictor.predict([])["y"].shape == (0,)
    assert predictor._predict_counting([row | {"item": 99}])[1]["item"] == (1, 1)
    for bad in ({"item": 1.5}, {"item": "x"}, {"seen": 4}, {"price": [1]}, {"item": 2**70}):
        with pytest.raises(hr.DataError, match=f'column "{next(iter(bad))}"'):
            predictor.predict([row | bad])
    with pytest.raises(hr.DataError, match="both the rows and the context"):
        predictor.predict([row], {"shop": "12"})


def test_a_delta_of_it_gives_the_newer_scores(exported, tmp_path):
    trainer, folder, old = exported
    predictor, embeddings = hr.Predictor(folder), trainer.model.lookup.embeddings
    row = embeddings.read("t", [3])
    embeddings.write("t", [3], row + 1)
    trainer.export(tmp_path / "2", hr.Dataset(ROWS, 20, fields=FIELDS), parent=folder)
    new = scores_of(trainer)
    embeddings.write("t", [3], row)
    predictor.update(tmp_path / "2")
    assert_same(predictor.predict(ROWS), new)
    assert not np.allclose(new["y"], old["y"])


def test_evaluate_refuses_it(cli, exported, parquet):
    assert "Predictor" in cli("evaluate", exported[1], "--data", parquet(ROWS), status=2)


def test_text_files_keep_the_types_of_training(tmp_path):
    class Small(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lookup = ht.Embedding(hr.Embeddings({"t": hr.Table(4)}, {"shop": hr.Feature("t")}))

        def forward(self, batch):
            return 9 * self.lookup(batch).packed.sum(1) + batch["price"] * batch["price"]

    (tmp_path / "a.csv").write_text("y;shop;price\n1;007;0,5\n0;7;1\n1;12;0\n")
    (tmp_path / "b.csv").write_text("shop;price\n7;1\n12;0\n")
    fields = ["y", "price", hr.Field("shop", hash=True)]
    dataset, trainer = hr.Dataset(tmp_path / "a.csv", 3, fields=fields), ht.Trainer(Small(), "y")
    trainer.fit(dataset, verbose=False)
    trainer.export(tmp_path / "export", dataset)
    [expected], predictor = trainer.predict(dataset), hr.Predictor(tmp_path / "export")
    assert_same(predictor.predict(tmp_path / "b.csv"), expected, slice(1, 3))
    assert_same(predictor.predict([{"shop": "007", "price": 0.5}]), expected, slice(1))


UNTRACEABLE = {
    "made itself": lambda model, batch: model.lookup({"item": batch["item"] % 5}).packed,
    'column "seen"': lambda model, batch: batch["seen"].offsets[0].diff()[:, None].float(),
    "ONNX": lambda model, batch: model.lookup(batch).packed * int(batch["price"].sum() > 9),
}


@pytest.mark.parametrize("message", UNTRACEABLE)
def test_what_cannot_be_traced_is_named_and_nothing_is_written(message, tmp_path):
    class Odd(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lookup = ht.Embedding(hr.Embeddings({"t": hr.Table(1)}, {"item": hr.Feature("t")}))

        def forward(self, batch):
            return UNTRACEABLE[message](self, batch)

    trainer, dataset = ht.Trainer(Odd(), "y"), hr.Dataset(ROWS, 20, fields=FIELDS)
    with pytest.raises(hr.ConfigError, match=message):
        trainer.export(tmp_path / "export", dataset)
    assert not (tmp_path / "export").exists()
    assert len(list(trainer.predict(dataset))) == 10


def test_a_map_and_a_full_folder_are_refused(exported):
    trainer, folder, _ = exported
    with pytest.raises(hr.ConfigError, match="map"):
        trainer.export(folder.parent / "2", hr.Dataset(ROWS, 20, fields=FIELDS, map=dict))
    with pytest.raises(hr.ConfigError, match=r"export|empty"):
        trainer.export(folder, hr.Dataset(ROWS, 20, fields=FIELDS))


def test_the_manuals_dense_model_trains_and_is_served(cli, clicks, tmp_path, monkeypatch):
    page = (ROOT / "docs/own-models.md").read_text()
    for language, name in (("python", "matching.py"), ("yaml", "matching.yaml")):
        (tmp_path / name).write_text(
            re.search(f'{language} title="{name}"\n(.*?)```', page, re.DOTALL)[1]
        )
    (tmp_path / "clicks.parquet").symlink_to(clicks / "train.parquet")
    monkeypatch.chdir(tmp_path)
    cli("train", "matching.yaml", "--output", "run", "--epochs", 1)
    cli("export", "run", "--output", "export")
    cli("predict", "run", "--data", clicks / "test.parquet", "--output", "scores.parquet")
    expected = {"click": pq.read_table("scores.parquet")["click_score"].to_numpy()}
    assert_same(hr.Predictor("export").predict(clicks / "test.parquet"), expected)


def test_inputs_by_name():
    names = {
        "number_names": ("a", "b"),
        "vector_names": ("c", "d"),
        "history_names": ("h:sequence",),
    }
    shape = ht.models.Shape(numbers=2, vectors=2, dim=3, histories=(ht.models.History(1),), **names)
    inputs = ht.models.Inputs(torch.tensor([[1, 2]]), torch.arange(6)[None], None, ["x"], ["n"])
    assert shape.number(inputs, "b").tolist() == [[2]]
    assert shape.vector(inputs, "d").tolist() == [[3, 4, 5]]
    assert shape.history(inputs, "h") == ("x", "n")
    with pytest.raises(hr.ConfigError, match='no vector "a"'):
        shape.vector(inputs, "a")
