"""What released versions stored still opens, and means what `expected.json` says."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import headrace as hr
import headrace.torch
from helpers import contents

STORED = Path(__file__).with_name("stored") / "1"


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def as_json(value):
    return json.loads(json.dumps(value))


def step(embeddings, ids):
    found = embeddings.lookup(dict.fromkeys(embeddings.features, np.array(ids)))
    embeddings.backward(found, np.ones_like(found.packed))
    embeddings.step()


def scores_of(cli, run):
    cli("predict", run, "--data", "clicks.parquet", "--output", "scores.parquet", "--overwrite")
    return pq.read_table("scores.parquet")["click_score"].to_pylist()


def test_a_dataset_state(expected):
    dataset = hr.Dataset("clicks.parquet", 8, fields=["row"], shuffle=True, seed=3)
    dataset.load_state_dict(json.loads(Path("dataset_state.json").read_text()))
    assert [batch["row"].tolist() for batch in dataset] == expected["batches"]


@pytest.mark.parametrize("way", ["delta", "state_dict", "pickle"])
def test_tables_go_on_learning(expected, way):
    embeddings = hr.Embeddings.open("delta" if way == "delta" else "tables", writable=True)
    if way == "state_dict":
        headrace.torch.Embedding(embeddings).load_state_dict(
            safetensors.torch.load_file("layer.safetensors")
        )
    elif way == "pickle":
        embeddings = pickle.loads(Path("embeddings.pickle").read_bytes())
    assert as_json(contents(embeddings)) == expected["tables"]
    step(embeddings, [1, 7, 8, -5])
    assert as_json(contents(embeddings)) == expected["tables after a step"]


def test_an_optimizers_state():
    embeddings, dense = hr.Embeddings.open("tables", writable=True), torch.nn.Linear(1, 1)
    optimizer = headrace.torch.Optimizer(torch.optim.SGD(dense.parameters(), 1), embeddings)
    optimizer.load_state_dict(json.loads(Path("optimizer_state.json").read_text()))
    assert ({group["lr"] for group in optimizer.param_groups}, optimizer.skipped_steps) == (
        {0.25},
        2,
    )


def test_a_run_scores_and_resumes(cli, expected):
    assert scores_of(cli, "run") == pytest.approx(expected["scores"], abs=1e-5)
    cli("train", "--output", "run", "--resume", "--epochs", 2)
    assert scores_of(cli, "run") == pytest.approx(expected["scores after resuming"], abs=1e-4)


def test_nulls_text_and_crosses_keep_their_scores(cli):
    cli("predict", "features/run", "--data", "features/live.parquet", "--output", "scores.parquet")
    expected = json.loads(Path("features/scores.json").read_text())
    assert pq.read_table("scores.parquet")["click_score"].to_pylist() == pytest.approx(
        expected, abs=1e-6
    )
    cli("export", "features/run", "--output", "exported")
    records = pq.read_table("features/live.parquet").to_pylist()
    assert hr.Predictor("exported").predict(records)["click"] == pytest.approx(expected, abs=1e-6)


def test_a_configuration(cli):
    cli("train", "run/config.yaml", "--output", "again")
    before, after = (hr.Embeddings.open(f"{run}/model/tables") for run in ("run", "again"))
    assert (dict(after.tables), dict(after.features)) == (
        dict(before.tables),
        dict(before.features),
    )


def test_an_export(expected):
    assert hr.Predictor("export").predict("clicks.parquet")["click"] == pytest.approx(
        expected["scores"], abs=1e-3
    )


def test_a_keras_model(expected):
    import keras

    import headrace.keras  # noqa: F401

    model = keras.saving.load_model("model.keras")
    np.testing.assert_allclose(model({"x": np.array([1, 2, 9])}), expected["keras"], atol=1e-6)


def test_a_run_an_export_and_a_configuration_of_version_2(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED.with_name("2") / "model", tmp_path / "2"))
    expected = json.loads(Path("expected.json").read_text())
    assert scores_of(cli, "run") == pytest.approx(expected["scores"], abs=1e-5)
    served = hr.Predictor("export").predict("clicks.parquet")["click"]
    assert served == pytest.approx(expected["scores"], abs=1e-5)
    cli("train", "run/config.yaml", "--output", "again")
    assert scores_of(cli, "again") == pytest.approx(expected["scores"], abs=1e-3)
    cli("train", "--output", "run", "--resume", "--epochs", 4)
    assert scores_of(cli, "run") == pytest.approx(expected["scores after resuming"], abs=1e-3)


def test_a_chain_of_exports_with_wider_and_removed_rows():
    chain = STORED.with_name("2") / "chain"
    served = hr.Predictor(chain / "2").predict(chain.with_name("model") / "clicks.parquet")["click"]
    expected = json.loads((chain / "expected.json").read_text())
    assert served == pytest.approx(expected["scores"], abs=1e-5)


@pytest.mark.parametrize("model", ["two_tower", "export", "sasrec"])
def test_retrieval_runs_and_an_export_with_an_index(cli, tmp_path, model):
    folder, output = STORED.with_name("2") / "retrieval", tmp_path / "top.parquet"
    cli(
        "recommend",
        folder / model,
        "--data",
        folder / "users.parquet",
        "--k",
        3,
        "--output",
        output,
    )
    found = pq.read_table(output).to_pydict()
    expected = json.loads((folder / "expected.json").read_text())[model]
    assert found["items"] == expected["items"]
    np.testing.assert_allclose(found["scores"], expected["scores"], atol=1e-4)
