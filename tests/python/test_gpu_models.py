"""`headrace train` on a GPU, with each model and kind of feature. The data is synthetic."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from headrace._train.run_folder import RunFolder
from helpers import EMULATED
from watched_device import watched_device

pytestmark = pytest.mark.skipif(
    "HEADRACE_TEST_GPU" not in os.environ, reason="make test-cuda runs it"
)
DEVICE = "cpu" if EMULATED else "cuda"
HISTORY = """
features:
  item: id
  history: {type: history, target: item, max_length: 6}
"""
FEATURES = f"""{HISTORY}
  price: number
  shown_at: time
  taste: vector
  site: id
  site_by_hour: {{type: cross, columns: [site, shown_at]}}
"""
RANKING = ["wide_deep", "deepfm", "dlrm", "dcn_v2", "din", "mmoe"]
RETRIEVAL = ["two_tower", "sasrec"]


@pytest.fixture
def train(cli, tmp_path, monkeypatch):
    for package in ("pydantic", "ruamel.yaml", "tensorboardX"):
        pytest.importorskip(package, reason=f"the command needs {package}")
    monkeypatch.chdir(tmp_path)
    # All batches have the same ids, so that no table grows in the last steps.
    rng, rows = np.random.default_rng(0), np.arange(1280) % 32
    columns = {
        "click": rng.random(len(rows)) < 0.2 + 0.6 * (rows % 2),
        "item": rows,
        "price": rows + 0.5,
        "history": [[(row + 2 * k) % 32 for k in range(1, row % 6)] for row in rows],
        "shown_at": (rows * 3600).astype("datetime64[s]"),
        "taste": [[row / 7, row % 2 - 0.5] for row in rows],
        "site": rows % 3,
    }
    for name, part in (("train", slice(1024)), ("valid", slice(1024, None))):
        pq.write_table(pa.table(columns)[part], f"{name}.parquet")

    def run(output, model, device, tables, *settings, flags=()):
        (tmp_path / "features.yaml").write_text(HISTORY if model == "sasrec" else FEATURES)
        goal = ["--target", "item"] if model in RETRIEVAL else ["--label", "click"]
        data = ["--data", "train.parquet", "--validation", "valid.parquet", "--batch-size", 128]
        words = ["features.yaml", *data, *goal, "--model", model, "--device", device]
        settings = ["model.dim=8", "table.optimizer=proximal", f"table.device={tables}", *settings]
        cli("train", *words, "--output", output, "--epochs", 1, *flags, "--set", *settings)
        return RunFolder(output)

    return run


def weights_of(run):
    from headrace.torch._recommender import Recommender, read_config
    from headrace.torch._retriever import Retriever

    model = (Retriever if read_config(run).target else Recommender).open(run)
    tables = model.embeddings
    rows = [tables.read(name, tables.ids(name)).ravel() for name in tables.tables]
    return np.concatenate([*rows, *(each.detach().ravel() for each in model.dense.parameters())])


@pytest.mark.parametrize("model", ["wide_deep", *RETRIEVAL])
def test_a_model_learns_what_it_does_on_the_cpu(train, model):
    # Adam would magnify the rounding of gradients near 0, and a GPU draws other dropout.
    settings = ["training.optimizer=adagrad", "model.dropout=0"]
    found = weights_of(train("gpu", model, DEVICE, "cuda", *settings))
    expected = weights_of(train("cpu", model, "cpu", "cpu", *settings))
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("model", ["dcn_v2", *RETRIEVAL])
def test_bfloat16(train, model, monkeypatch):
    if EMULATED:
        monkeypatch.setattr("headrace.torch._recommender.has_bfloat16", lambda _: True)
    elif not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    settings = ["training.optimizer=adagrad"]
    found = weights_of(
        train("half", model, DEVICE, "cuda", "training.precision=bfloat16", *settings)
    )
    expected = weights_of(train("full", model, DEVICE, "cuda", *settings))
    assert 0 < np.linalg.norm(found - expected) < 0.3 * np.linalg.norm(expected)


@pytest.mark.parametrize("model", [*RANKING, *RETRIEVAL])
def test_a_model_stays_on_the_device_and_waits_once_a_step(train, monkeypatch, model):
    # The meta device has no fused Adam.
    settings = ["training.optimizer=adagrad"] if EMULATED else []
    with watched_device(monkeypatch) as watch:
        train("run", model, watch.device, "cuda", *settings)
    assert watch.steps[-2:] == [["the tables"]] * 2


def test_the_command_resumes_with_its_tables_elsewhere(cli, train):
    train("run", "dlrm", DEVICE, "cuda")
    for epochs, tables, memory in ((2, "cuda", "8KiB"), (3, "cpu", "null")):
        flags = ["--resume", "--epochs", epochs]
        train("run", "dlrm", DEVICE, tables, f"table.device_memory={memory}", flags=flags)
    assert "auc" in cli("evaluate", "run", "--data", "valid.parquet", "--device", DEVICE).lower()
