"""Object stores, against servers on loopback that the tests start."""

import contextlib
import gzip
import http.client
import io
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.fs
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer

import headrace as hr
from headrace._recipe.prepared import read_prepared
from headrace._storage.lease_files import S3LeaseFile
from headrace._storage.storage import open_storage
from headrace._storage.stores import child_of
from helpers import read_all, run_python
from table_writers import Delta, Iceberg


class Proxy(BaseHTTPRequestHandler):
    """Passes requests on to moto, notes the answers, and fails when told to."""

    def do_GET(self):
        store = self.server
        fault = store.faults.pop() if store.faults and "Range" in self.headers else None
        connection = http.client.HTTPConnection("127.0.0.1", store.moto_port)
        connection.request(self.command, self.path, headers=self.headers)
        answer = connection.getresponse()
        body = answer.read()
        store.served.append((self.path, len(body)))
        if fault == "busy":
            self.send_error(503)
            return
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    proxy = ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
    proxy.moto_port = moto.get_host_and_port()[1]
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    yield proxy
    proxy.shutdown()
    proxy.server_close()
    moto.stop()


@pytest.fixture
def s3(server, monkeypatch):
    server.served, server.faults = [], []
    server.endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT_URL": server.endpoint,
        "REGION": "us-east-1",
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    store = pyarrow.fs.S3FileSystem(
        access_key="dummy",
        secret_key="dummy",
        region="us-east-1",
        endpoint_override=f"http://127.0.0.1:{server.moto_port}",
        allow_bucket_creation=True,
    )
    store.create_dir("logs")
    store.delete_dir_contents("logs")

    def put(path, content, write=pq.write_table):
        if isinstance(content, dict):
            write(pa.table(content), buffer := io.BytesIO())
            content = buffer.getvalue()
        with store.open_output_stream(f"logs/{path}", compression=None) as stream:
            stream.write(content)

    server.put = put
    return server


def test_formats_folders_and_globs(s3):
    s3.put("t/day=1/a.parquet", {"x": [1]})
    s3.put("t/day=2/b c", {"x": [2]}, pyarrow.orc.write_table)
    s3.put("t/day=3/c.csv", b"x\n3\n")
    s3.put("t/day=3/d.csv.gz", gzip.compress(b"x\n4\n"))
    s3.put("t/_temporary/e.parquet", {"x": [99]})
    assert (
        read_all("s3://logs/t/")
        == read_all("s3://logs")
        == {"x": [1, 2, 3, 4], "day": [1, 2, 3, 3]}
    )
    assert read_all("s3://logs/t/day=?/*.csv*")["x"] == [3, 4]
    s3.served.clear()
    assert read_all("s3://logs/t", filters=[("day", "==", 2)])["x"] == [2]
    assert not [path for path, _ in s3.served if "day%3D1" in path or "day=1" in path]


def test_only_the_wanted_columns_are_fetched(s3):
    columns = {f"c{i}": np.random.default_rng(i).random(100_000) for i in range(20)}
    s3.put("wide.parquet", columns)
    assert read_all("s3://logs/wide.parquet", 10_000, fields=["c7"]) == {
        "c7": columns["c7"].tolist()
    }
    assert sum(size for _, size in s3.served) < 2 * columns["c7"].nbytes


@pytest.mark.parametrize("fault", ["busy", "cut"])
def test_retries(s3, fault):
    s3.put("a.parquet", {"x": range(1000)})
    s3.faults += [fault] * 2
    assert read_all("s3://logs/a.parquet", 1000)["x"] == list(range(1000))
    assert not s3.faults


def test_options_in_the_uri_and_no_secret_in_errors(s3, monkeypatch):
    s3.put("a.parquet", {"x": [1]})
    query = f"?endpoint_override={s3.endpoint}&region=us-east-1"
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert read_all(f"s3://key:hush@logs/a.parquet{query}") == {"x": [1]}
    with pytest.raises(hr.DataError, match="s3://logs/absent") as error:
        hr.Dataset(f"s3://key:hush@logs/absent{query}", 1)
    assert "hush" not in str(error.value)


def test_a_process_ends_cleanly_in_mid_epoch(s3):
    s3.put("a.parquet", {"x": range(500_000)})
    code = """
        import headrace as hr
        batches = iter(hr.Dataset("s3://logs/a.parquet", 9))
        print(next(batches).num_rows)
    """
    assert run_python(code) == "9\n"


def test_convert_from_a_store(s3, cli, tmp_path):
    s3.put("a.orc", {"x": [[1, None]]}, pyarrow.orc.write_table)
    cli(
        "convert",
        f"s3://logs/a.orc?endpoint_override={s3.endpoint}&region=us-east-1",
        "--output",
        tmp_path / "out",
    )
    assert pq.read_table(tmp_path / "out").to_pydict() == {"x": [[1, None]]}


@pytest.mark.slow
def test_a_run_in_a_store(s3, cli, clicks, tmp_path):
    command = [
        "train",
        "--epochs",
        1,
        "--data",
        clicks / "train.parquet",
        "--label",
        "click",
        "--batch-size",
        500,
        "--checkpoint-every",
        4,
        "--set",
        "checkpoints.deltas=1",
    ]
    run = f"s3://logs/run?endpoint_override=http://127.0.0.1:{s3.moto_port}&region=us-east-1"
    cli(*command, "--epochs", 2, "--output", tmp_path / "local")
    cli(*command, "--output", run)
    assert "not empty" in cli(*command, "--output", run, status=2)
    s3.put(
        "run/.lease",
        json.dumps({"job": "x", "host": "other", "pid": 1, "until": time.time() + 60}).encode(),
    )
    assert "another job" in cli(*command, "--output", run, "--resume", status=2)
    s3.put("run/.lease", b"null")
    assert "Resuming from step 10" in cli(*command, "--epochs", 2, "--output", run, "--resume")
    results = [
        cli("evaluate", each, "--data", clicks / "test.parquet", "--json")
        for each in (run, tmp_path / "local")
    ]
    assert results[0] == results[1]


def address(s3, path):
    """Past the proxy, which passes no writes on."""
    endpoint = f"http://127.0.0.1:{s3.moto_port}"
    return f"s3://key:hush@logs/{path}?endpoint_override={endpoint}&region=us-east-1"


@pytest.mark.slow
def test_outputs_in_a_store(s3, cli, clicks, tmp_path):
    run, model, data = address(s3, "run"), address(s3, "model"), address(s3, "in")
    printed = cli("convert", clicks / "test.parquet", "--output", address(s3, "in/a.parquet"))
    printed += cli("train", "--data", data, "--label", "click", "--epochs", 1, "--output", run)
    printed += cli("export", run, "--output", model)
    predict = ["predict", run, "--data", data, "--keep", "user_id", "--output"]
    printed += cli(*predict, address(s3, "scores"))
    assert "hush" not in printed
    np.testing.assert_allclose(
        hr.Predictor(model).predict(data)["click"],
        read_all(address(s3, "scores"))["click_score"],
        rtol=1e-4,
    )
    for path, problem in (
        ("scores", "--overwrite"),
        ("in/new", "part of the input"),
        ("run/new", "inside the run s3://logs/run"),
        ("model/model.onnx", "inside the export"),
    ):
        assert problem in cli(*predict, address(s3, path), status=2)
    assert "not empty" in cli("export", run, "--output", model, status=2)


@pytest.mark.slow
def test_a_chain_of_exports_in_a_store(s3, cli, tmp_path):
    stored = Path(__file__).with_name("stored") / "2/model"
    rows, versions = stored / "clicks.parquet", [address(s3, f"versions/{n}") for n in range(4)]
    newer = shutil.copytree(stored / "export", tmp_path / "newer")
    tables = hr.Embeddings.open(newer / "tables")
    table = max(tables.tables, key=lambda name: len(tables.ids(name)))
    ids = tables.ids(table)
    cli("export", newer, "--output", versions[0])
    predictor = hr.Predictor(versions[0])
    for day in (1, 2):
        cli("tables", "erase", newer, "--table", table, "--stored", f"--ids={ids[day]}")
        cli("export", newer, "--output", versions[day], "--parent", versions[day - 1])
    expected = hr.Predictor(newer).predict(rows)["click"].tolist()
    assert predictor.predict(rows)["click"].tolist() != expected
    predictor.update(versions[2])
    cli("export", versions[2], "--output", tmp_path / "folded")
    for each in (predictor, hr.Predictor(versions[2]), hr.Predictor(tmp_path / "folded")):
        assert each.predict(rows)["click"].tolist() == expected

    cli("tables", "erase", versions[1], "--table", table, "--stored", f"--ids={ids[0]}")
    for day in range(3):
        dump = tmp_path / f"dump-{day}"
        cli("tables", "dump", versions[day], "--table", table, "--output", dump)
        assert pq.read_table(dump)["id"].to_pylist() == ids[day + 1 :].tolist()

    for output, parent in ((versions[3], newer), (tmp_path / "local", versions[2])):
        assert "in one bucket" in cli(
            "export", newer, "--output", output, "--parent", parent, status=2
        )
    part = open_storage(versions[0]).names("tables")[0]
    s3.put(f"versions/0/tables/{part}", b"damaged")
    with pytest.raises(hr.CheckpointError, match=f"s3://logs/versions/0/tables/{part}"):
        hr.Predictor(versions[2])
    open_storage(versions[1]).remove("export.json")
    with pytest.raises(hr.CheckpointError, match=r"s3://logs/versions/1/export\.json") as error:
        hr.Predictor(versions[2])
    assert "hush" not in str(error.value)


def test_a_folder_in_a_store_keeps_its_options(s3):
    assert child_of(address(s3, "demo/"), "run") == address(s3, "demo/run")


def test_of_two_jobs_that_find_no_lease_one_gets_it(s3, monkeypatch):
    first, second = (open_storage(address(s3, "run")) for _ in range(2))
    replace = S3LeaseFile.replace

    def overtaken(file, content, version):
        monkeypatch.setattr(S3LeaseFile, "replace", replace)
        stack.enter_context(first.claim())
        replace(file, content, version)

    monkeypatch.setattr(S3LeaseFile, "replace", overtaken)
    with contextlib.ExitStack() as stack:
        with pytest.raises(hr.ConfigError, match="another job"), second.claim():
            pass
        first.write("a", b"first")
    assert first.read("a") == b"first"


def test_a_job_that_lost_its_lease_changes_nothing(s3):
    stalled, successor = (open_storage(address(s3, "run")) for _ in range(2))
    (stalled.local / "a").write_text("stalled")
    with stalled.claim():
        s3.put("run/.lease", json.dumps(json.loads(stalled.read(".lease")) | {"until": 0}).encode())
        with successor.claim():
            successor.write("a", b"successor")
        for change in (
            lambda: stalled.write("a", b""),
            lambda: stalled.send(["a"]),
            lambda: stalled.remove("a"),
        ):
            with pytest.raises(hr.CheckpointError, match="taken over"):
                change()
    assert successor.read("a") == b"successor"


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "status"), [(503, 1), (403, 2), (404, 2)])
def test_only_an_outage_has_status_1(s3, cli, monkeypatch, answer, status):
    def refuse(request):
        request.send_error(answer)

    monkeypatch.setattr(Proxy, "do_GET", refuse)
    assert "s3://logs/a" in cli("inspect", "s3://logs/a", status=status)
    assert "s3://logs/a" in cli("evaluate", "s3://logs/a", "--data", "b", status=status)


def test_an_unknown_scheme():
    with pytest.raises(hr.DataError, match="nosuch://"):
        hr.Dataset("nosuch://bucket/path", 1)


@pytest.mark.parametrize("kind", ["parquet", "orc", "csv"])
def test_an_object_replaced_by_one_of_equal_size(s3, kind):
    write = {
        "parquet": pq.write_table,
        "orc": pyarrow.orc.write_table,
        "csv": pyarrow.csv.write_csv,
    }
    s3.put("a", {"a": [1], "b": [2]}, write[kind])
    dataset = hr.Dataset("s3://logs/a", 1)
    s3.put("a", {"b": [1], "a": [2]}, write[kind])
    with pytest.raises(hr.DataError, match="has changed"):
        list(dataset)


def test_noticing_a_replaced_object_takes_few_requests(s3):
    s3.put("a", {f"c{i}": [i] for i in range(40)})
    dataset = hr.Dataset("s3://logs/a", 1)
    s3.served.clear()
    assert len(list(dataset)) == 1
    assert [size for _, size in s3.served].count(0) == 1


def test_an_empty_object_hides_no_folder(s3):
    s3.put("t", b"")
    s3.put("t/p.parquet", b"")
    s3.put("t/p.parquet/a", {"x": [1]})
    for source in ["s3://logs/t", "s3://logs/t/", "s3://logs/t/*", "s3://logs/t/p.parquet"]:
        assert read_all(source) == read_all(source, filters=[("x", "==", 1)]) == {"x": [1]}


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_a_table_that_was_copied_to_a_store(s3, tmp_path, monkeypatch, kind):
    table = kind(tmp_path)
    table.append({"x": [1, 2, 3], "p": ["a b", "a b", "c"]}, ["p"])
    table.delete("x = 2")
    for file in filter(Path.is_file, table.path.rglob("*")):
        s3.put(f"lake/t/{file.relative_to(table.path)}", file.read_bytes())
    assert read_all("s3://logs/lake/t") == {"x": [1, 3], "p": ["a b", "c"]}
    for source in ["s3://logs/lake", "s3://logs/lake/*/**/*.parquet"]:
        with pytest.raises(hr.DataError, match="may hold deleted rows"):
            hr.Dataset(source, 1)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    folder = (table.data / "p=c").relative_to(table.path)
    query = f"?endpoint_override={s3.endpoint}&region=us-east-1"
    assert read_all(f"s3://key:hush@logs/lake/t/{folder}{query}") == {"x": [3], "p": ["c"]}


def test_prepare_reads_and_writes_a_store(s3, cli):
    s3.put("events/a.parquet", {"user": [1, 1, 1], "item": [5, 6, 7], "time": [1, 2, 3]})
    s3.put("items.csv", b"item,price\n7,2\n")
    command = ["prepare", "--user", "user", "--item", "item", "--time", "time"]
    command += ["--events", address(s3, "events"), "--join", address(s3, "items.csv") + ":item"]
    assert "hush" not in cli(*command, "--output", address(s3, "out"))
    assert "not empty" in cli(*command, "--output", address(s3, "out"), status=2)
    assert read_all(address(s3, "out/test"))["history"] == [[5, 6]]
    assert read_all(read_prepared([address(s3, "out/train")]).items)["item"] == [5, 6, 7]
