import json
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import headrace as hr
from headrace._cli.main import main
from headrace._train.synthetic import click_log
from helpers import contents, finish, model_in, one_table, start, wait_for


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with train.parquet, test.parquet and a run."""
    folder = tmp_path_factory.mktemp("trained")
    log, _ = click_log(23_000, seed=1)
    pq.write_table(log.slice(0, 20_000), folder / "train.parquet")
    pq.write_table(log.slice(20_000), folder / "test.parquet")
    arguments = f"--data {folder}/train.parquet --label click --epochs 2 --output {folder}/run"
    assert main(["train", *arguments.split()]) == 0
    return folder


def test_predict_agrees_with_evaluate_and_needs_no_label(cli, trained, parquet, tmp_path):
    test = pq.read_table(trained / "test.parquet")
    unlabelled, output = parquet(test.drop_columns("click")), tmp_path / "scores.parquet"
    kept = ["user_id", "site", "history"]
    cli("predict", trained / "run", "--data", unlabelled, "--output", output, "--keep", *kept)
    result = json.loads(
        cli("evaluate", trained / "run", "--data", trained / "test.parquet", "--json")
    )

    scored = pq.read_table(output)
    assert scored.drop_columns("click_score").to_pydict() == test.select(kept).to_pydict()
    labels, scores = test["click"].to_numpy(), scored["click_score"].to_numpy()
    assert result["rows"] == 3000
    assert result["metrics"]["click"]["auc"] == pytest.approx(
        roc_auc_score(labels, scores), abs=1e-5
    )
    assert result["metrics"]["click"]["logloss"] == pytest.approx(
        log_loss(labels, scores), abs=1e-5
    )
    assert result["metrics"]["click"]["auc"] > 0.7


def test_a_text_label_with_nulls(cli, parquet, tmp_path):
    colour = np.random.default_rng(0).choice(["red", "blue"], 6000)
    data = parquet(
        {
            "bought": pa.array(
                np.where(colour == "red", "yes", "no"), mask=np.arange(6000) % 9 == 0
            ),
            "colour": colour,
        }
    )
    printed = cli(
        "train", "--data", data, "--label", "bought", "--epochs", 3, "--output", tmp_path / "run"
    )
    assert "'yes' is positive" in printed
    result = json.loads(cli("evaluate", tmp_path / "run", "--data", data, "--json"))
    assert result["metrics"]["bought"]["auc"] == 1


def test_mistakes_get_a_message_that_names_them(cli, trained, tmp_path):
    data, output = trained / "train.parquet", tmp_path / "run"
    content = data.read_bytes()
    (tmp_path / "short.parquet").write_bytes(content[:-100])
    (tmp_path / "holed.parquet").write_bytes(content[:2000] + bytes(90_000) + content[92_000:])

    def message(*arguments):
        return cli("train", "--output", output, *arguments, status=2)

    for name in ("absent.parquet", "short.parquet", "holed.parquet"):
        assert name in message("--data", tmp_path / name, "--label", "click")
    assert re.search('"clik".*"click"', message("--data", data, "--label", "clik"))
    assert re.search(
        '"sight".*"site"', message("--data", data, "--label", "click", "--ignore", "sight")
    )
    assert "two values" in message("--data", data, "--label", "site")
    assert '"dlrm"' in message("--data", data, "--label", "click", "--model", "dlmr")
    assert '"--epochs"' in message("--data", data, "--label", "click", "--epoch", "1")
    assert not output.exists()
    assert str(output) in cli("evaluate", output, "--data", data, status=2)


def test_nothing_is_overwritten_by_accident(cli, trained):
    data, run = trained / "test.parquet", trained / "run"
    assert "not empty" in cli(
        "train", "--data", data, "--label", "click", "--output", run, status=2
    )
    assert "input" in cli("predict", run, "--data", data, "--output", data, status=2)
    assert json.loads(cli("evaluate", run, "--data", data, "--json"))["rows"] == 3000


def test_a_damaged_run_is_named(cli, trained, tmp_path):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    dense = run / "model/dense.safetensors"
    dense.write_bytes(dense.read_bytes()[:-1] + b"?")
    assert "dense.safetensors" in cli("evaluate", run, "--data", trained / "test.parquet", status=2)


def test_tables_are_imported_listed_erased_and_dumped(cli, parquet, tmp_path):
    folder, dump = tmp_path / "tables", tmp_path / "dump.parquet"
    original = one_table()
    original.write("t", [-1, 5], [[1, 2], [3, 4]])
    original.save(folder)
    words = parquet({"id": ["cat", "dog"], "row": [[1.0, 0, 0], [0, 1.0, 0]]})
    cli("tables", "import", folder, "--table", "words", "--data", words)
    cli(
        "tables",
        "import",
        folder,
        "--table",
        "t",
        "--data",
        parquet({"id": [5, 6], "row": [[5, 5], [6, 6]]}),
    )
    cli("tables", "erase", folder, "--table", "words", "--text", "cat")
    cli("tables", "erase", folder, "--table", "t", "--ids", "-1")
    listed = json.loads(cli("tables", "list", folder, "--json"))["tables"]
    assert {name: (table["dim"], table["rows"]) for name, table in listed.items()} == {
        "t": (2, 2),
        "words": (3, 1),
    }
    assert "words" in cli("tables", "list", folder)
    cli("tables", "dump", folder, "--table", "t", "--output", dump)
    assert pq.read_table(dump).to_pydict() == {"id": [5, 6], "row": [[5, 5], [6, 6]]}

    before = contents(hr.Embeddings.open(folder))
    assert list(before["words"].values()) == [[0, 1, 0]]
    bad = parquet({"id": [7, 8], "row": [[1.0, 1.0], [1.0]]})
    assert "row 1" in cli("tables", "import", folder, "--table", "t", "--data", bad, status=2)
    assert contents(hr.Embeddings.open(folder)) == before


def test_an_id_erased_from_a_run_no_longer_affects_scores(cli, trained, parquet, tmp_path):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    row = pq.read_table(trained / "test.parquet").slice(0, 1).to_pylist()[0]
    data = parquet(
        pa.Table.from_pylist([{**row, "site": site} for site in ("site-0.example", "never seen")])
    )

    def scores():
        cli("predict", run, "--data", data, "--output", tmp_path / "scores.parquet", "--overwrite")
        return set(pq.read_table(tmp_path / "scores.parquet")["click_score"].to_pylist())

    assert len(scores()) == 2
    cli("tables", "erase", run, "--table", "site", "--text", "site-0.example")
    assert len(scores()) == 1


@pytest.mark.slow
def test_after_any_kill_resuming_reaches_the_same_model(cli, clicks, tmp_path):
    run = tmp_path / "run"
    command = [
        "train",
        "--data",
        clicks / "train.parquet",
        "--label",
        "click",
        "--epochs",
        2,
        "--checkpoint-every",
        7,
        "--set",
        "model.dropout=0.2",
        "checkpoints.deltas=2",
    ]
    finish(start(*command, "--output", tmp_path / "whole"))
    # In mid-save, in mid-step, and when asked.
    for pattern, number in [
        (".step-*35.tmp", signal.SIGKILL),
        ("step-*1[2-9]?", signal.SIGKILL),
        ("step-*2??", signal.SIGINT),
    ]:
        process = start(*command, "--output", run, "--resume")
        wait_for(lambda: list(run.glob(f"checkpoints/{pattern}")), process)  # noqa: B023
        process.send_signal(number)
        message = finish(process, -9 if number == signal.SIGKILL else 1)
    finish(start("train", "--output", run, "--resume"))
    assert model_in(run) == model_in(tmp_path / "whole")
    step = json.loads((run / "summary.json").read_text())["resumed_from_step"]
    assert f"interrupted after step {step}, which is saved" in message

    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert "already finished" in cli(*command, "--output", run, "--resume")
    assert "training.seed=0, not 1" in cli(
        *command, "--output", run, "--resume", "--seed", 1, status=2
    )
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before


def test_warm_start_with_a_new_feature_and_label(cli, trained, parquet, tmp_path):
    today = pq.read_table(trained / "test.parquet").drop_columns("site")
    today = today.append_column("shop", pa.array(["a", "b"] * 1500)).append_column(
        "buy", today["click"]
    )
    printed = cli(
        "train",
        "--data",
        parquet(today),
        "--label",
        "click",
        "buy",
        "--warm-start",
        trained / "run",
        "--output",
        tmp_path / "run",
        "--set",
        "table.lr=0",
    )
    assert re.search(
        "loaded: .*table user_id.*created: .*table shop.*dropped: .*table site", printed, re.DOTALL
    )
    old, new = (model_in(run)[1]["user_id"] for run in (trained / "run", tmp_path / "run"))
    np.testing.assert_allclose([new[each] for each in old], list(old.values()), atol=1e-7)


def test_training_imports_nothing_slow_that_it_does_not_need(clicks, tmp_path):
    words = ["train", "--data", clicks / "train.parquet", "--label", "click", "--epochs", 1]
    words += ["--output", tmp_path / "run"]
    command = [sys.executable, "-X", "importtime", "-m", "headrace", *map(str, words)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert imported & {"torch", "torch._dynamo", "sympy", "pandas"} == {"torch"}
