"""The loop and its checkpoints, through `headrace.torch.Trainer`."""

import errno
import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import sklearn.metrics
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import headrace as hr
from headrace.torch import Callback, Embedding, Optimizer, Trainer
from helpers import contents


class Model(nn.Module):
    def __init__(self, outputs=1, dropout=0.0, dim=4, columns=("user_id", "history"), **table):
        super().__init__()
        torch.manual_seed(0)
        random.seed(0)
        tables = {name: hr.Table(dim, **{"optimizer": hr.Adam(0.02)} | table) for name in columns}
        self.tables = hr.Embeddings(tables, {name: hr.Feature(name) for name in columns})
        self.lookup, self.dropout = Embedding(self.tables), dropout
        self.body, self.head = nn.Linear(dim * len(columns), 3), nn.Linear(3, outputs)

    def forward(self, batch):
        rate = self.dropout * random.random() if self.training else 0
        return self.head(nn.functional.dropout(self.body(self.lookup(batch).packed), rate))

    def weights(self):
        return [parameter.tolist() for parameter in self.parameters()], contents(self.tables)


class At(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, trainer, step, loss):
        if step == self.step:
            self.action(trainer)


def crash(_):
    raise ZeroDivisionError


@pytest.fixture
def data(clicks):
    return lambda size=250, name="train", **options: hr.Dataset(
        clicks / f"{name}.parquet", size, **{"shuffle": name == "train"} | options
    )


def saved_steps(run):
    return [int(name[5:15]) for name in sorted(os.listdir(run / "checkpoints"))]


def test_losses_and_metrics_with_weights_and_nulls():
    rng = np.random.default_rng(0)
    click, spend, weight, user = (
        rng.integers(0, 2, 300),
        rng.normal(5, 2, 300),
        rng.random(300),
        rng.integers(0, 9, 300),
    )
    known = np.arange(300) % 4 > 0
    table = pa.table(
        {
            "user_id": user,
            "history": rng.integers(0, 50, 300),
            "click": pa.array(click, mask=~known),
            "spend": spend,
            "w": weight,
        }
    )
    labels = ["click", hr.Label("spend", "regression", weight=0.5, mean=5, scale=2)]
    model = Model(2, optimizer=hr.SGD(0))
    trainer = Trainer(
        model,
        labels,
        torch.optim.SGD(model.parameters(), 0),
        weight="w",
        group="user_id",
        accumulation=5,
    )
    copy = hr.Dataset(table.slice(0), 41)
    [record] = trainer.fit(hr.Dataset(table, 70), validation=copy, verbose=False)

    # In the same batches: equal rows may round differently in others, which breaks the AUC's ties.
    batches = list(trainer.predict(copy))
    scores = {name: np.concatenate([each[name] for each in batches]) for name in ("click", "spend")}
    rows = click[known], scores["click"][known]
    logloss = sklearn.metrics.log_loss(*rows, sample_weight=weight[known])
    rmse = sklearn.metrics.root_mean_squared_error(spend, scores["spend"], sample_weight=weight)
    metrics = record["validation"]["metrics"]
    assert record["loss"] == pytest.approx(logloss + 0.5 * (rmse / 2) ** 2, 1e-5)
    assert record["validation"]["loss"] == pytest.approx(record["loss"], 1e-5)
    assert metrics["click"]["auc"] == pytest.approx(
        sklearn.metrics.roc_auc_score(*rows, sample_weight=weight[known])
    )
    assert metrics["spend"]["rmse"] == pytest.approx(rmse)
    assert 0 < metrics["click"]["gauc"] < 1


def test_accumulation_equals_one_large_batch(data):
    def train(size, accumulation):
        model = Model(optimizer=hr.SGD(1))
        Trainer(
            model, "click", torch.optim.SGD(model.parameters(), 0.1), accumulation=accumulation
        ).fit(data(size, shuffle=False), verbose=False)
        return model.tables.read("user_id", model.tables.ids("user_id"))

    np.testing.assert_allclose(train(300, 3), train(900, 1), atol=1e-6)


def test_a_schedule_covers_dense_weights_and_tables(data):
    model, seen = Model(), []
    optimizer = Optimizer(torch.optim.SGD(model.parameters(), 1.0), model.tables)
    optimizer.dense.register_step_pre_hook(
        lambda dense, *_: seen.append(
            (dense.param_groups[0]["lr"], model.tables.lr("history") / 0.02)
        )
    )
    Trainer(model, "click", optimizer, schedule=hr.Schedule(2, "linear")).fit(
        data(1000), verbose=False
    )
    assert seen == [pytest.approx((factor, factor)) for factor in (0.5, 1, 1, 2 / 3, 1 / 3)]


def test_a_step_that_is_not_finite_is_counted(data, capsys):
    model = Model()
    hook = model.register_forward_hook(
        lambda _, batch, out: out * (np.nan if batch[0].step == 3 else 1)
    )
    [record] = Trainer(model, "click").fit(data())
    hook.remove()
    assert (record["skipped_steps"], model.tables.steps) == (1, 19)
    assert np.isfinite(record["loss"])
    assert "1 steps skipped" in capsys.readouterr().out


@pytest.mark.parametrize("keeps_output", [False, True])
def test_early_stopping_restores_the_best(data, tmp_path, keeps_output):
    model, snapshots = Model(), {}

    class Note(Callback):
        def on_record(self, trainer, record):
            snapshots[record["step"]] = model.weights()

    trainer = Trainer(model, "click", torch.optim.Adam(model.parameters(), 0.01))
    options = (
        {"output": tmp_path, "checkpoints": hr.Checkpoints(keep_last=1)} if keeps_output else {}
    )
    history = trainer.fit(
        data(),
        30,
        validation=data(name="test"),
        validate_every=15,
        monitor="auc",
        patience=2,
        callbacks=[Note()],
        verbose=False,
        **options,
    )
    best = max(history, key=lambda record: record["validation"]["metrics"]["click"]["auc"])
    assert [record["step"] for record in history][:3] == [15, 20, 30]
    assert history[-3] is best
    assert model.weights() == snapshots[best["step"]]
    if keeps_output:
        assert saved_steps(tmp_path) == [best["step"], history[-1]["step"]]
        assert json.loads((tmp_path / "history.json").read_text()) == history
        Trainer(other := Model(), "click").load(tmp_path)
        assert other.weights() == model.weights()


@pytest.mark.slow
@pytest.mark.parametrize("deltas", [0, 2])
@pytest.mark.parametrize(
    "action", [crash, lambda _: os.kill(os.getpid(), signal.SIGTERM)], ids=["crash", "signal"]
)
@pytest.mark.parametrize("step", [13, 20])
def test_resuming_is_bitwise(data, tmp_path, deltas, action, step):
    def train(name, *callbacks, **options):
        model = Model(dropout=0.5, admit_after=2, max_rows=300)
        trainer = Trainer(model, "click", schedule=hr.Schedule(3, "cosine"))
        checkpoints = hr.Checkpoints(every=3, deltas=deltas)
        history = trainer.fit(
            data(),
            2,
            validation=data(name="test"),
            output=tmp_path / name,
            checkpoints=checkpoints,
            callbacks=callbacks,
            verbose=False,
            **options,
        )
        return model.weights(), history

    whole = train("whole")
    with pytest.raises(ZeroDivisionError if action is crash else hr.Interrupted):
        train("broken", At(step, action))
    with pytest.raises(hr.ConfigError, match="--resume"):
        train("broken")
    assert train("broken", resume=True) == whole
    summary = json.loads((tmp_path / "broken/summary.json").read_text())
    assert summary["resumed_from_step"] == ((step - 1) // 3 * 3 if action is crash else step)
    assert train("broken", resume=True) == whole


def test_a_checkpoint_holds_exactly_its_step(data, tmp_path):
    model, then = Model(), []
    Trainer(model, "click").fit(
        data(),
        output=tmp_path,
        callbacks=[
            At(7, lambda trainer: (then.append(model.weights()), trainer.request_checkpoint()))
        ],
        verbose=False,
    )
    Trainer(other := Model(), "click").load(tmp_path / "checkpoints/step-0000000007")
    assert [other.weights()] == then


def test_retention_keeps_what_deltas_need(data, tmp_path):
    Trainer(Model(), "click").fit(
        data(),
        output=tmp_path,
        checkpoints=hr.Checkpoints(every=2, keep_last=1, deltas=3),
        verbose=False,
    )
    assert saved_steps(tmp_path) == [18, 20]
    assert hr.Embeddings.open(tmp_path / "model/tables").steps == 20


def test_a_full_disk_loses_nothing(data, tmp_path, monkeypatch):
    def fill_the_disk(_):
        def refuse(path, content):
            raise OSError(errno.ENOSPC, "No space left on device")

        real = Path.write_bytes
        monkeypatch.setattr(
            Path,
            "write_bytes",
            lambda path, content: (
                refuse if "0009" in str(path) and path.name == "checkpoint.json" else real
            )(path, content),
        )

    options = {
        "output": tmp_path,
        "checkpoints": hr.Checkpoints(every=3, keep_last=1),
        "verbose": False,
    }
    with pytest.raises(hr.CheckpointError, match="No space"):
        Trainer(Model(), "click").fit(data(), callbacks=[At(1, fill_the_disk)], **options)
    assert os.listdir(tmp_path / "checkpoints") == ["step-0000000006"]
    monkeypatch.undo()
    assert Trainer(Model(), "click").fit(data(), resume=True, **options)[0]["step"] == 20


def test_any_altered_file_is_named_and_nothing_is_loaded(data, tmp_path):
    with pytest.raises(ZeroDivisionError):
        Trainer(Model(), "click").fit(
            data(),
            output=tmp_path,
            checkpoints=hr.Checkpoints(every=2),
            callbacks=[At(3, crash)],
            verbose=False,
        )
    files = [path for path in (tmp_path / "checkpoints").rglob("*") if path.is_file()]
    assert len(files) == 6
    for path in files:
        content, model = path.read_bytes(), Model()
        for damage in (lambda: path.write_bytes(content[:-3] + b"???"), path.unlink):  # noqa: B023
            damage()
            with pytest.raises(hr.CheckpointError, match=path.name):
                Trainer(model, "click").fit(data(), output=tmp_path, resume=True)
            assert model.weights() == Model().weights()
        path.write_bytes(content)


def test_two_jobs_cannot_write_one_run(data, tmp_path):
    def second_job(_):
        Trainer(Model(), "click").fit(data(), output=tmp_path, resume=True)

    with pytest.raises(hr.ConfigError, match="another job"):
        Trainer(Model(), "click").fit(data(), output=tmp_path, callbacks=[At(1, second_job)])


def test_an_undefined_metric_does_not_use_up_patience(data):
    unclicked = pa.table({"user_id": [1, 2], "history": [3, 4], "click": [0, 0]})
    history = Trainer(Model(), "click").fit(
        data(2500), 4, validation=hr.Dataset(unclicked, 2), monitor="auc", patience=1, verbose=False
    )
    assert [record["validation"]["metrics"]["click"]["auc"] for record in history] == [None] * 4


def test_logs_and_report(parquet, tmp_path):
    name = "<script>alert(1)</script>"
    path = parquet({name: [0, 1] * 50, "<b>": range(100)})
    [record] = Trainer(Model(columns=["<b>"]), name).fit(
        hr.Dataset(path, 10),
        validation=hr.Dataset(parquet({name: [0, 1] * 9, "<b>": range(18)}), 10),
        output=tmp_path / "run",
        verbose=False,
    )
    report = (tmp_path / "run/report.html").read_text()
    assert not any(markup in report for markup in ("<script", "<b>", "http"))
    assert all(
        text in report
        for text in ("ROC of &lt;script", "Calibration of", "&lt;b&gt;", "waiting for peers")
    )
    logs = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert np.mean([event.value for event in logs.Scalars("train/loss")]) == pytest.approx(
        record["loss"]
    )
    assert logs.Scalars("validation/loss")[0].value == pytest.approx(record["validation"]["loss"])


def test_mistakes(data):
    with pytest.raises(hr.ConfigError, match=r"\[rows, 1\].*\(250, 2\)"):
        Trainer(Model(2), "click").fit(data())
    with pytest.raises(hr.DataError, match=r'"clik".*"click"'):
        Trainer(Model(), "clik").fit(data())
    with pytest.raises(hr.DataError, match="from 0 to 1"):
        Trainer(Model(), "price").fit(data())
    with pytest.raises(hr.ConfigError, match='"click/auc"'):
        Trainer(Model(), "click").fit(data(), monitor="acu")
