import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import headrace as hr
from headrace._cli import demo_tour
from headrace._cli.demo_server import post, running_server
from headrace._cli.main import main
from headrace._train.samples import sample_files, validation_chances

pytestmark = pytest.mark.slow

ROWS = 6000


@pytest.fixture(autouse=True)
def small_demo_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.setattr("headrace._cli.demo._ROWS", ROWS)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def uninstall(monkeypatch):
    def hide(*packages):
        for name in packages:
            monkeypatch.setitem(sys.modules, name, None)

    return hide


@pytest.fixture(scope="module")
def toured(tmp_path_factory):
    """The folder and the output of a whole demo, in an environment set up for other servers."""
    folder = tmp_path_factory.mktemp("toured") / "my demo [1]"
    with pytest.MonkeyPatch.context() as patch, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            patch.setenv(name, f"http://127.0.0.1:{refusing.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            patch.delenv(name, raising=False)
        patch.setenv("HEADRACE_TOKEN", "secret")
        patch.setenv("HOME", str(folder.parent))
        patch.setattr("headrace._cli.demo._ROWS", ROWS)
        patch.setattr(sys, "stdout", output := io.StringIO())
        patch.chdir(folder.parent)
        assert main(["demo", "--output", folder.name]) == 0
        assert os.listdir() == [folder.name]
    return folder, output.getvalue()


def figures(output, title):
    [line] = re.findall(rf"^{title}  (.*)", output, re.MULTILINE)
    return [float(figure) for figure in re.findall(r"\d\.\d+", line)]


def commands(output):
    return re.findall(r"^\$ headrace (\w+)", output, re.MULTILINE)


def named_extras(output):
    return set(re.findall(r"pip install 'headrace\[(\w+)\]'", output))


def is_listening(url):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


def test_data_only_writes_the_sample_files_without_pytorch(cli, uninstall):
    uninstall("torch")
    assert "--output" in cli("demo", "--data-only", status=2)
    cli("demo", "--data-only", "--output", "samples", "--seed", 3)
    assert "not empty" in cli("demo", "--data-only", "--output", "samples", status=2)
    written = {path.name: path.read_bytes() for path in Path("samples").iterdir()}
    assert written == sample_files(ROWS, 3)
    assert all(written[name] != content for name, content in sample_files(ROWS, 0).items())


def test_the_csv_file_holds_the_rows_of_the_parquet_file():
    files = sample_files(3000, 0)
    clicks = pq.read_table(io.BytesIO(files["clicks.parquet"])).drop_columns("history")
    options = pyarrow.csv.ConvertOptions(column_types=clicks.schema, strings_can_be_null=True)
    assert pyarrow.csv.read_csv(io.BytesIO(files["clicks.csv"]), convert_options=options) == clicks
    assert len(clicks) == 3000
    assert clicks["site"].null_count > 0 < clicks["price"].null_count
    for line in files["clicks.csv"].decode().splitlines()[1:]:
        assert re.fullmatch(r"[01],\d{1,4},\d{1,4},[\w.-]*,(\d+\.\d\d)?", line)


def test_the_events_are_of_listed_items_in_january():
    files = sample_files(3000, 0)
    events, items = (
        pyarrow.csv.read_csv(io.BytesIO(files[name])) for name in ("events.csv", "items.csv")
    )
    assert events.column_names == ["user_id", "item_id", "time"]
    assert items.column_names == ["item_id", "category", "price"]
    assert set(events["item_id"].to_pylist()) <= set(items["item_id"].to_pylist())
    assert pc.unique(pc.strftime(events["time"], "%Y-%m")) == pa.array(["2026-01"])


def test_the_ranking_figures_are_those_of_the_export(toured):
    folder, output = toured
    assert commands(output) == ["train", "export", "serve", "prepare", "train", "export", "serve"]
    assert not named_extras(output)
    predictor, rows = hr.Predictor(folder / "ranker"), pq.read_table(folder / "validation.parquet")
    reached, guessing, best = figures(output, "Ranking AUC")
    scores = predictor.predict(rows.to_pylist())["click"]
    assert reached == pytest.approx(roc_auc_score(rows["click"], scores), abs=1e-3)
    chances = validation_chances(ROWS, 0)
    assert best == pytest.approx(roc_auc_score(rows["click"], chances), abs=1e-3)
    assert guessing + 0.1 < reached < best

    request = json.loads(re.findall(r"-d '(.*)'", output)[0])
    expected = predictor.predict(request["rows"])["click"]
    assert figures(output, "Served score") == pytest.approx(expected, abs=1e-3)


def test_the_retrieval_model_finds_the_planted_tastes(toured):
    folder, output = toured
    reached, popularity = figures(output, "Retrieval recall@10")
    assert reached > 2 * popularity > 0
    items, categories = zip(*re.findall(r" \d+\. (i\d+) +(\w+)", output), strict=True)
    request = json.loads(re.findall(r"-d '(.*)'", output)[1])
    assert hr.Predictor(folder / "retriever").recommend(request["rows"])["items"] == [list(items)]
    assert categories.count("cycling") >= 5


def test_the_reports_remain_and_the_servers_do_not(toured):
    folder, output = toured
    reports = re.findall(r" report  +(.*)", output)
    assert [(folder.parent / report).is_file() for report in reports] == [True, True]
    assert [is_listening(url) for url in re.findall(r" at (http.*)", output)] == [False, False]
    # The comments in examples/ name this file.
    assert pq.read_metadata(folder / "train.parquet").num_rows == ROWS


def test_with_pytorch_alone_it_trains_and_names_each_extra(cli, uninstall, monkeypatch, tmp_path):
    uninstall("duckdb", "onnx", "onnxscript", "onnxruntime", "uvicorn")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    output = cli("demo", "--seed", 1)
    assert commands(output) == ["train"]
    assert named_extras(output) == {"prepare", "export", "serve"}
    assert figures(output, "Ranking AUC")[0] > 0.6
    [folder] = tmp_path.iterdir()
    assert f" {folder}/run/report.html\n" in output
    assert (folder / "run/report.html").is_file()


def test_it_trains_and_exports_to_s3_without_the_server(cli, uninstall, bucket, monkeypatch):
    store, variables = bucket
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    uninstall("duckdb", "uvicorn")
    output = cli("demo", "--output", "s3://models/demo")
    assert commands(output) == ["train", "export"]
    assert named_extras(output) == {"prepare", "serve"}
    reports = re.findall(r" report  +s3://(.*)", output)
    assert [info.is_file for info in store.get_file_info(reports)] == [True]
    assert not os.listdir()


def test_without_pytorch_it_writes_nothing(cli, uninstall):
    uninstall("torch")
    assert named_extras(cli("demo", "--output", "demo", status=2)) == {"torch"}
    assert not os.listdir()


def test_a_failed_command_ends_the_demo(cli, monkeypatch):
    def without_clicks(rows, seed):
        return sample_files(rows, seed) | {"clicks.parquet": b"broken"}

    monkeypatch.setattr(demo_tour, "sample_files", without_clicks)
    message = cli("demo", "--output", "demo", status=2)
    assert "train.parquet" in message
    assert message.count("headrace:") == 1


def test_sigterm_stops_the_server_before_the_demo_ends(cli, toured, monkeypatch):
    asked = []

    def terminated(url, body):
        asked.append(url)
        with pytest.raises(hr.WorkerError, match="status 400"):
            post(url, "{}")
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("headrace._cli.demo_shell.post", terminated)
    export = os.path.relpath(toured[0] / "ranker", "demo")
    monkeypatch.setattr(demo_tour.Tour, "_train_ranker", lambda tour: os.symlink(export, "ranker"))
    monkeypatch.setattr(demo_tour.Tour, "_export", lambda tour, run, export: True)
    assert "interrupted" in cli("demo", "--output", "demo", status=1)
    assert [is_listening(url) for url in asked] == [False]


def test_the_server_stops_if_the_demo_is_killed(toured):
    code = """if True:
        import os, signal, sys
        from headrace._cli.demo_server import running_server
        with running_server(["serve", sys.argv[1], "--port", "0", "--drain", "0.01"]):
            sys.stdout.flush()
            os.kill(os.getpid(), signal.SIGKILL)
    """
    # The server shares this standard error, so the call returns only once the server has ended.
    command = [sys.executable, "-c", code, toured[0] / "ranker"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == -signal.SIGKILL
    assert not is_listening(ended.stdout.split()[-1])


def test_a_server_that_cannot_start_is_an_error():
    with pytest.raises(hr.WorkerError, match="before it was ready"), running_server(["serve"]):
        pass
