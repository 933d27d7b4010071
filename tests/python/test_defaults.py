"""What `headrace train` does when it is given only data and a label."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
import headrace.torch
from headrace._recipe.config import Config
from headrace._recipe.stopping import with_size_chosen
from helpers import model_in, read_all


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def metrics(cli, run, data):
    [found] = json.loads(cli("evaluate", run, "--data", data, "--json"))["metrics"].values()
    return found


@pytest.mark.parametrize("period", [2, 7])
def test_a_holdout_splits_the_rows_whatever_the_files_and_workers(parquet, tmp_path, period):
    rows = np.arange(9000)
    table = pa.table(
        {
            "row": rows,
            "text": pa.array(rows.astype(str), mask=rows % 3 == 0),
            "list": [list(range(row % 4)) for row in rows],
        }
    )
    files = [parquet(table[a:b], row_group_size=1001) for a, b in [(0, 3), (3, 3), (3, 9000)]]
    pyarrow.csv.write_csv(table.select(["row"]), tmp_path / "rows.csv")
    kept, held = (read_all(files, 500, holdout=period, held_out=side) for side in (False, True))
    assert sorted(kept["row"] + held["row"]) == rows.tolist()
    assert np.bincount(np.array(held["row"]) // period).max() == 1
    assert len(held["row"]) >= 9000 // period
    assert len({row % period for row in held["row"]}) == period
    for side in (kept, held):
        assert side["text"] == [str(row) if row % 3 else "" for row in side["row"]]
        assert side["list"] == [list(range(row % 4)) for row in side["row"]]
    options = {"holdout": period, "shuffle": True, "world_size": 3}
    slices = [read_all(tmp_path / "rows.csv", 500, rank=r, **options)["row"] for r in range(3)]
    assert sorted(row for each in slices for row in each) == kept["row"]


def test_an_error_beside_a_holdout_names_the_files_own_row(cli, parquet, tmp_path):
    ids = [str(row % 9) for row in range(1500)]
    ids[1400] = "#REF!"
    data = parquet({"a_id": ids, "click": np.arange(1500) % 2})
    (tmp_path / "c.yaml").write_text("labels: click\nfeatures: {a_id: {type: id, round: true}}")
    words = ("train", tmp_path / "c.yaml", "--data", data, "--output", tmp_path / "run")
    assert "row 1400:" in cli(*words, status=2)


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        (10_000, {}, (100, 3, 10)),
        (4_000_000, {}, (100, 3, 80)),
        (10**9, {}, (1, None, None)),
        (10_000, {"validation": "v"}, (100, 3, None)),
        (10_000, {"warm_start": "old"}, (1, None, None)),
        (10_000, {"training": {"decay": "linear"}}, (1, None, None)),
        (640, {}, (10, None, None)),
    ],
)
def test_how_long_to_train(rows, settings, expected):
    chosen = with_size_chosen(Config.model_validate(settings), rows).training.stopping
    assert (chosen.max_epochs, chosen.patience, chosen.holdout) == expected


def test_it_learns_pure_interactions_and_stops_by_itself(cli, parquet, tmp_path):
    rng = np.random.default_rng(0)
    tastes, traits = rng.normal(size=(2, 100, 2))
    user, item = rng.integers(0, 100, (2, 14_000))
    click = rng.random(14_000) < 1 / (1 + np.exp(-2 * (tastes[user] * traits[item]).sum(1)))
    table = pa.table({"user_id": user, "item_id": item, "click": click})
    data, test, run = parquet(table[:12_000]), parquet(table[12_000:]), tmp_path / "run"
    words = ("train", "--data", data, "--label", "click", "--batch-size", 200, "--output")
    assert "1 row in 10 is held out" in cli(*words, run)
    summary = summary_of(run)
    assert (summary["rows"], summary["held_out_rows"]) == (12_000, 1200)
    assert summary["stopped_early"]
    assert json.loads((run / "run.json").read_text())["config"]["model"]["product_gain"] == 1.2
    assert summary["rows_trained"] == 10_800 * summary["epochs"]
    assert metrics(cli, run, test)["auc"] > 0.8
    assert "already finished" in cli(*words, run, "--resume")

    cli("train", run / "config.yaml", "--epochs", 2, "--output", tmp_path / "fixed")
    assert summary_of(tmp_path / "fixed")["rows_trained"] == 24_000


def test_further_epochs_admit_no_rare_id_and_resume_exactly(cli, parquet, tmp_path):
    rows = np.arange(400)
    data = parquet({"user_id": np.where(rows < 100, rows % 4, rows * 7), "click": rows % 2})
    words = ("train", "--data", data, "--label", "click", "--batch-size", 100, "--output")
    cli(*words, tmp_path / "whole", "--epochs", 6)
    assert list(model_in(tmp_path / "whole")[1]["user_id"]) == [0, 1, 2, 3]
    cli(*words, tmp_path / "halves", "--epochs", 3)
    cli(*words, tmp_path / "halves", "--epochs", 6, "--resume")
    assert model_in(tmp_path / "halves") == model_in(tmp_path / "whole")


def test_negative_rate_gives_the_scores_of_unsampled_data(cli, parquet, tmp_path):
    rng = np.random.default_rng(0)
    shop = rng.integers(0, 2, 100_000)
    click = rng.random(len(shop)) < np.where(shop, 0.06, 0.02)
    kept = click | (rng.random(len(shop)) < 0.05)
    data = parquet({"shop_id": shop[kept], "click": click[kept]})
    words = ("--label", "click", "--epochs", 2, "--set", "training.negative_rate=0.05")
    cli("train", "--data", data, "--output", tmp_path / "run", *words)
    live = parquet({"shop_id": [0, 1]})
    cli("predict", tmp_path / "run", "--data", live, "--output", tmp_path / "scores")
    scores = pq.read_table(tmp_path / "scores")["click_score"].to_pylist()
    assert scores == pytest.approx([0.02, 0.06], rel=0.15)


def test_the_trainer_ends_with_the_average_of_its_weights(parquet):
    class Model(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"].float()[:, None])

    class Record(headrace.torch.Callback):
        def on_step(self, trainer, step, loss):
            seen.append(model.weight.item())

    model, seen = Model(1, 1), []
    data = hr.Dataset(parquet({"x": np.arange(100) % 2, "click": np.arange(100) % 2}), 10)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    trainer = headrace.torch.Trainer(model, "click", optimizer, average=True)
    trainer.fit(data, 2, callbacks=[Record()], verbose=False)
    shares = np.diff(np.arange(21) ** 5)
    assert model.weight.item() == pytest.approx(np.average(seen, weights=shares), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "flags", "least"),
    [
        (("criteo/train.tsv.gz", "criteo/test.tsv.gz"), "--preset criteo --label label", 0.762),
        (("adult/adult.data", "adult/adult.test"), "--label column_15 --epochs 10", 0.925),
    ],
    ids=["criteo", "adult"],
)
def test_real_data(cli, real_data, tmp_path, files, flags, least):
    cli("train", "--data", real_data / files[0], *flags.split(), "--output", tmp_path)
    assert metrics(cli, tmp_path, real_data / files[1])["auc"] >= least
