"""The YAML, and what is inferred without one."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import yaml

import headrace as hr
from conftest import ROOT
from headrace._recipe.config import Config
from headrace._recipe.resume import continued
from helpers import model_in


def chosen(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "labels: click\ntraining:\n  epoch: 2\n",
            'line 3: there is no key "training.epoch". Did you mean "epochs"',
        ),
        ("\nepochs: 2\n", 'line 2: there is no key "epochs". Did you mean "training.epochs"'),
        ("features:\n  site:\n    max_lenght: 2\n", '"max_length"'),
        (
            "table:\n  optimizer: adma\n",
            'line 2: table.optimizer cannot be "adma". Did you mean "adam"',
        ),
        ("training: {epochs: -1}\n", "line 1: training.epochs cannot be -1"),
        ("weight: a\nweight: b\n", 'line 2: the key "weight" is given twice'),
        ("training:\n\tepochs: 2\n", "line 2: this is not YAML"),
        ("a: !!python/object/apply:os.getcwd []\n", 'no key "a"'),
        ("- data\n", "must hold keys"),
        ("features: [sight]\n", 'no column "sight"'),
        ("features: [site, click]\n", "cannot also be a feature"),
        ("tables: {usr_id: {lr: 1}}\n", '"user_id"'),
        ("model: {name: dlrm, experts: 2}\n", "experts"),
        ("model: din\nignore: history\n", "needs a history"),
        ("device: cuda:99\n", "no GPU 99"),
    ],
)
def test_mistakes(cli, clicks, tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    assert message in cli(
        "train",
        tmp_path / "c.yaml",
        "--data",
        clicks / "test.parquet",
        "--label",
        "click",
        "--output",
        tmp_path / "run",
        status=2,
    )
    assert not (tmp_path / "run").exists()


def test_the_saved_yaml_trains_the_same_model_and_flags_override_it(cli, clicks, tmp_path):
    cli(
        "train",
        "--data",
        clicks / "test.parquet",
        "--label",
        "click",
        "--output",
        tmp_path / "a",
        "--set",
        "tables.site.admit_after=1",
        "training.lr=1e-2",
    )
    cli("train", tmp_path / "a/config.yaml", "--output", tmp_path / "b")
    assert model_in(tmp_path / "a") == model_in(tmp_path / "b")
    cli(
        "train",
        tmp_path / "a/config.yaml",
        "--output",
        tmp_path / "c",
        "--batch-size",
        500,
        "--ignore",
        "site",
        "--set",
        "tables={}",
        "--model",
        "mmoe",
    )
    config = chosen(tmp_path / "c")
    assert (
        config["training"]["batch_size"],
        config["training"]["lr"],
        "site" in config["features"],
    ) == (500, 0.01, False)


def test_a_bottom_alone_chooses_dlrm(cli, clicks, tmp_path):
    words = ("--data", clicks / "test.parquet", "--label", "click", "--epochs", 1)
    cli("train", *words, "--set", "model.bottom=[4]", "--output", tmp_path)
    assert chosen(tmp_path)["model"]["name"] == "dlrm"


def test_inference(cli, parquet, tmp_path):
    rng = np.random.default_rng(0)
    item, kind = rng.integers(0, 40, (500, 4)), rng.integers(0, 4, (500, 4))
    columns = {
        "no": rng.choice(["No", "Yes"], 500),
        "rating": rng.integers(1, 6, 500),
        "age": rng.integers(0, 90, 500),
        "userId": rng.integers(0, 40, 500),
        "007": rng.random(500),
        "product": [f"p{x}" for x in item[:, 0]],
        "seen": [[f"p{x}" for x in row] for row in item],
        "kind": kind[:, 0],
        "past_kinds": kind.tolist(),
        "tags": rng.integers(100, 200, (500, 2)).tolist(),
        "day": pa.array(range(500), pa.int32()).cast(pa.date32()),
    }
    printed = cli(
        "train",
        "--data",
        parquet(columns),
        "--label",
        "no",
        "rating",
        "--model",
        "mmoe",
        "--output",
        tmp_path / "run",
    )
    config = chosen(tmp_path / "run")
    assert {
        name: (feature["type"], feature.get("target"))
        for name, feature in config["features"].items()
    } == {
        "age": ("number", None),
        "age:id": ("id", None),
        "userId": ("id", None),
        "007": ("number", None),
        "product": ("id", None),
        "seen": ("history", "product"),
        "kind": ("id", None),
        "past_kinds": ("history", "kind"),
        "tags": ("id", None),
        "day": ("time", None),
    }
    assert all(
        text in printed for text in ("'Yes' is positive", "rating (regression)", "times:     day")
    )
    cli("train", tmp_path / "run/config.yaml", "--output", tmp_path / "again")
    assert model_in(tmp_path / "run") == model_in(tmp_path / "again")


def test_a_model_of_the_users_own(cli, clicks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_linear.py").write_text(
        "import torch\n"
        "class Linear(torch.nn.Linear):\n"
        "    def __init__(self, shape, bias): super().__init__(shape.width, shape.outputs, bias)\n"
        "    def forward(self, inputs): return super().forward(inputs.flat())\n"
    )
    (tmp_path / "c.yaml").write_text(
        "labels: click\nmodel: {name: 'own_linear:Linear', options: {bias: true}}\n"
    )
    cli("train", "c.yaml", "--data", clicks / "train.parquet", "--output", "run")
    assert (
        json.loads(cli("evaluate", "run", "--data", clicks / "test.parquet", "--json"))["metrics"][
            "click"
        ]["auc"]
        > 0.6
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem
)
def test_examples(cli, clicks, tmp_path, path):
    data, label = clicks / "train.parquet", "click"
    if "criteo" in path.name:
        rng, data, label = np.random.default_rng(0), tmp_path / "synthetic.tsv", "label"
        numbers = rng.integers(0, 9, (39, 2000))
        table = pa.table([numbers[20] // 5, *numbers], names=[f"c{i}" for i in range(40)])
        pyarrow.csv.write_csv(
            table, data, pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
        )
    cli(
        "train",
        path,
        "--data",
        data,
        "--validation",
        shutil.copy(data, data.with_stem("copy")),
        "--output",
        tmp_path / "run",
        "--batch-size",
        100,
        "--epochs",
        2,
        "--set",
        "training.warmup_steps=5",
    )
    assert (
        json.loads(cli("evaluate", tmp_path / "run", "--data", data, "--json"))["metrics"][label][
            "auc"
        ]
        > 0.7
    )
    if "criteo" in path.name:
        pyarrow.csv.write_csv(
            table.drop_columns("c0"),
            data,
            pyarrow.csv.WriteOptions(include_header=False, delimiter="\t"),
        )
        cli(
            "predict",
            tmp_path / "run",
            "--data",
            data,
            "--output",
            tmp_path / "scores",
            "--keep",
            "I1",
        )
        assert pq.read_table(tmp_path / "scores")["I1"].to_pylist() == numbers[0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["wide_deep", "dlrm", "dcn_v2"])
def test_other_models_on_criteo(cli, real_data, tmp_path, model):
    cli(
        "train",
        "--data",
        real_data / "criteo/train.tsv.gz",
        "--preset",
        "criteo",
        "--label",
        "label",
        "--model",
        model,
        "--epochs",
        2,
        "--output",
        tmp_path,
    )
    result = json.loads(
        cli("evaluate", tmp_path, "--data", real_data / "criteo/test.tsv.gz", "--json")
    )
    assert result["metrics"]["label"]["auc"] >= 0.755


@pytest.mark.slow
def test_defaults_on_eshop(cli, real_data, tmp_path):
    cli(
        "train",
        "--data",
        real_data / "eshop/train.parquet",
        "--label",
        "label",
        "--ignore",
        "user",
        "--model",
        "din",
        "--epochs",
        5,
        "--output",
        tmp_path,
    )
    result = json.loads(
        cli("evaluate", tmp_path, "--data", real_data / "eshop/test.parquet", "--json")
    )
    assert result["metrics"]["label"]["auc"] >= 0.865


@pytest.mark.slow
def test_defaults_on_a_small_csv(cli, real_data, tmp_path):
    lines = (real_data / "adult/adult.data").read_text().splitlines(keepends=True)
    (tmp_path / "small.csv").write_text("".join(lines[:10_000]))
    classes = "labels.column_15={positive: ['>50K', '>50K.'], negative: ['<=50K', '<=50K.']}"
    cli("train", "--data", tmp_path / "small.csv", "--set", classes, "--output", tmp_path / "run")
    result = json.loads(
        cli("evaluate", tmp_path / "run", "--data", real_data / "adult/adult.test", "--json")
    )
    assert result["metrics"]["column_15"]["auc"] >= 0.9


def test_a_resume_may_move_single_tables_and_keeps_their_other_settings():
    stored = Config.model_validate({"tables": {"a": {"device": "cuda", "lr": 0.5}}})
    moves = {"a": {"device": "cpu"}, "b": {"device": "cuda", "device_memory": "1GiB"}}
    resumed = continued(stored, Config.model_validate({"tables": moves}), {})
    assert resumed.stored()["tables"] == moves | {"a": {"device": "cpu", "lr": 0.5}}
    with pytest.raises(hr.ConfigError, match=r"tables\.a\.lr=0\.5"):
        continued(stored, Config.model_validate({"tables": {"a": {"lr": 0.1}}}), {})
