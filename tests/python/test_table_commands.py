"""``headrace tables erase`` and ``import``, checked in the files with the safetensors library."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from moto.server import ThreadedMotoServer

import headrace as hr
from headrace import _core
from headrace._cli.main import main
from headrace._embedding.manifest import MANIFEST
from headrace._storage.storage import LocalStorage
from headrace._train.run_folder import RunFolder
from helpers import contents, one_table

STORED = Path(__file__).parent / "stored/1"
CONFIG = """
labels: click
model: {name: wide_deep, dim: 2, hidden: [2]}
features:
  item: {type: id, hash: true}
  seen: {type: history, target: item, hash: true}
  user: id
  pair: {type: cross, columns: [user, item]}
training: {epochs: 2, batch_size: 100}
checkpoints: {every: 2, keep_last: 4, deltas: 2}
"""
ERASED = {"item": 2, "item:wide": 2, "seen:wide": 2, "seen:last:wide": 1}


def hashed(text):
    return int(np.uint64(_core.hash_text(text.encode())).view(np.int64))


def holding(folder, *ids):
    """The files under `folder` in which any of `ids` occurs as bytes."""
    patterns = [np.int64(each).tobytes() for each in ids]
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if any(each in path.read_bytes() for each in patterns)]


def rows_in(folder):
    """For each save and table, every tensor's entry for each id."""
    found = {}
    for path in Path(folder).rglob(MANIFEST):
        for name, table in json.loads(path.read_text())["tables"].items():
            rows = found[path.parent.relative_to(folder), name] = {}
            for part in table["parts"]:
                tensors = safetensors.numpy.load_file(path.with_name(part["file"]))
                keys = [key for key in tensors if not key.startswith(("candidate", "removed"))]
                for index, id in enumerate(tensors["ids"].tolist()):
                    rows[id] = {key: tensors[key][index].tolist() for key in keys}
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tables"), np.random.default_rng(0)
    items = ["rare", *rng.integers(0, 9, 399).astype(str)]
    columns = {"item": items, "seen": [[x, "3"] for x in items], "user": rng.integers(0, 5, 400)}
    columns["seen"][0] = []
    pq.write_table(
        pyarrow.table(columns | {"click": rng.integers(0, 2, 400)}), folder / "a.parquet"
    )
    (folder / "c.yaml").write_text(CONFIG)
    words = ["train", folder / "c.yaml", "--data", folder / "a.parquet", "--output", folder / "run"]
    assert main(list(map(str, words))) == 0
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.parametrize(
    "words",
    [
        "run --table item --ids 2 3 rare",
        "run --table item --text 2 3 rare",
        "run/model/tables --table seen --data forget.csv",
        "run --table item:wide --data numbers.csv",
        f"run --table item --ids {hashed('2')} {hashed('3')}",
    ],
)
def test_no_trace_of_an_erased_id_stays_and_nothing_else_changes(cli, run, words):
    Path("forget.csv").write_text("id\n2\n3\nrare\n")
    Path("numbers.csv").write_text("id\n2\n3\n")
    ids = [hashed(x) for x in ("2", "3", "rare")][
        : 3 if "rare" in words or "forget" in words else 2
    ]
    before = rows_in(run)
    shutil.copytree(run / "model", run / "checkpoints/.step-0000000009.tmp")
    assert all(holding(run, each) for each in ids)
    printed = cli("tables", "erase", *words.split())
    assert all(f'Erased {n} rows from table "{table}"' in printed for table, n in ERASED.items())
    assert 'cross "pair"' in printed
    assert holding(run, *ids) == []
    assert rows_in(run) == {
        save: {id: row for id, row in rows.items() if id not in ids}
        for save, rows in before.items()
    }
    for checkpoint in (run / "checkpoints").iterdir():
        assert len(hr.Embeddings.open(checkpoint / "tables", writable=True).ids("item")) == 7


def test_a_resume_keeps_imports_and_meets_erased_ids_afresh(cli, run, parquet):
    rows = parquet({"id": [777, 888], "row": [[1.0, 2.0], [3.0, 4.0]]})
    cli("tables", "import", run, "--table", "item", "--data", rows)
    cli("tables", "erase", run, "--table", "item", "--ids", 888, 2)
    cli("train", "--output", run, "--resume", "--epochs", 3)
    found = contents(hr.Embeddings.open(run / "model/tables"))["item"]
    assert found[hashed("777")] == [1, 2]
    assert hashed("888") not in found
    assert hashed("2") in found


def test_a_dump_imports_as_it_was(cli, run):
    before = contents(hr.Embeddings.open(run / "model/tables"))
    cli("tables", "dump", run, "--table", "item", "--output", "dump.parquet")
    cli("tables", "erase", run, "--table", "item", "--ids", 2)
    cli("tables", "import", run, "--table", "item", "--data", "dump.parquet")
    assert contents(hr.Embeddings.open(run / "model/tables"))["item"] == before["item"]


def test_a_crash_leaves_a_run_that_loads_and_a_second_try_finishes(cli, run, monkeypatch):
    words = ("tables", "erase", run, "--table", "item", "--ids", 2)
    for method in ("write", "remove"):
        with monkeypatch.context() as patch:
            patch.setattr(LocalStorage, method, lambda *_: 1 / 0)
            assert "ZeroDivisionError" in cli(*words, status=1)
        for manifest in run.rglob(MANIFEST):
            hr.Embeddings.open(manifest.parent, writable=True)
    cli(*words)
    assert holding(run, hashed("2")) == []


def test_a_run_that_a_job_holds_is_not_changed(cli, run):
    with RunFolder(run).storage.claim():
        assert "another job" in cli("tables", "erase", run, "--table", "user", "--ids", 2, status=2)


@pytest.mark.parametrize("named", ["monday", "tuesday"])
def test_a_chain_of_deltas_loses_an_id_and_still_loads(cli, parquet, tmp_path, named):
    tables, gone = one_table(), hashed("7")
    tables.write("t", [gone, 2, 5], np.ones((3, 2)))
    tables.save(tmp_path / "monday")
    tables.write("t", [gone, 3], np.ones((2, 2)))
    tables.erase("t", [5])
    tables.save(tmp_path / "tuesday", parent=tmp_path / "monday")
    cli("tables", "erase", tmp_path / named, "--table", "t", "--ids", 7)
    assert holding(tmp_path, gone) == []
    rows = parquet({"id": [9, 2], "row": [[9, 9], [2, 2]]})
    cli("tables", "import", tmp_path / named, "--table", "t", "--data", rows)
    found = contents(hr.Embeddings.open(tmp_path / "tuesday", writable=True))["t"]
    assert found == {2: [2, 2], 3: [1, 1], 9: [9, 9]}
    words = ("tables", "import", tmp_path / "monday", "--table", "new", "--data", rows)
    assert "would break" in cli(*words, status=2)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_rows": 99, "eviction": "lfu"},
        {"dtype": "int8", "frozen": True},
        {"fixed_rows": 64},
        {"optimizer": hr.Proximal(0.1, l2=0.1)},
    ],
)
def test_edits_of_files_equal_those_in_memory(cli, parquet, tmp_path, settings):
    tables = hr.Embeddings({"t": hr.Table(2, **{"optimizer": hr.Adam(0.1)} | settings)}, {})
    tables.save(tmp_path / "edited")
    for ids in (np.arange(-20, 20), np.arange(10, 90, 3)):
        rows = np.stack([ids, -ids], 1) / 7
        data = parquet({"id": ids, "row": rows.astype(np.float32).tolist()})
        cli("tables", "import", tmp_path / "edited", "--table", "t", "--data", data)
        tables.write("t", ids, rows)
    cli("tables", "erase", tmp_path / "edited", "--table", "t", "--ids", -3, 13, 1000)
    tables.erase("t", [-3, 13, 1000])
    tables.save(tmp_path / "expected")
    assert rows_in(tmp_path / "edited") == rows_in(tmp_path / "expected")


@pytest.mark.parametrize(
    ("model", "table", "value"),
    [("run", "item_id", 3), ("export", "item_id", 3), ("features/run", "shop", "1.0")],
)
def test_models_of_version_1(cli, tmp_path, model, table, value):
    folder = shutil.copytree(STORED / model, tmp_path / model)
    id = value if table == "item_id" else hashed(value)
    before = rows_in(folder)
    cli("tables", "erase", folder, "--table", table, "--ids", value)
    lost = {
        (save[1], each)
        for save, rows in rows_in(folder).items()
        for each in before[save].keys() - rows.keys()
    }
    assert (table, id) in lost
    assert {each for _, each in lost} == {id}


@pytest.mark.slow
def test_a_run_in_s3(cli, run, parquet, tmp_path, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        _, port = server.get_host_and_port()
        options = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}"
        uri = f"s3://dummy:hush@edits/run?{options}"
        store, root = pyarrow.fs.FileSystem.from_uri(f"{uri}&allow_bucket_creation=true")
        store.create_dir("edits")
        for path in (path for path in run.rglob("*") if path.is_file()):
            with store.open_output_stream(f"{root}/{path.relative_to(run)}") as stream:
                stream.write(path.read_bytes())
        rows = parquet({"id": ["new"], "row": [[1.0, 2.0]]})
        printed = ""
        for place, inner in ((uri, uri.replace("/run?", "/run/model?")), (run, run)):
            printed += cli("tables", "erase", inner, "--table", "item", "--ids", 2)
            printed += cli("tables", "import", place, "--table", "item", "--data", rows)
        printed += cli("tables", "list", uri.replace("/run?", "/none?"), status=2)
        printed += cli("tables", "dump", uri, "--table", "item", "--output", "dump.parquet")
        for info in store.get_file_info(pyarrow.fs.FileSelector(root, recursive=True)):
            if info.is_file:
                (tmp_path / info.path).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / info.path).write_bytes(store.open_input_stream(info.path).read())
    finally:
        server.stop()
    assert "hush" not in printed
    assert hashed("new") in pq.read_table("dump.parquet")["id"].to_pylist()
    assert holding(tmp_path / root, hashed("2")) == []
    assert rows_in(tmp_path / root) == rows_in(run)
