"""`headrace serve` follows versions, runs several workers, and stops without losing a request."""

import os
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.fs
import pytest
import torch

import headrace as hr
import headrace.torch
from headrace._serve.server.versions import Versions
from serving import EXPORT, OLD_EXPORT, answer_on, eventually, is_running, serving

ROWS = [{"item_id": 3, "price": 0.5}, {"item_id": 10**9, "price": 0.1}]


def mapped_tables(pid):
    """The device and the inode of each."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {tuple(line.split()[3:5]) for line in lines if ".safetensors" in line}


def test_the_highest_version_that_opens_is_served(tmp_path, capsys):
    for name in ("9", "10", "11.tmp", "latest", "12"):
        shutil.copytree(EXPORT, tmp_path / name)
    table = next((tmp_path / "12/tables").glob("*.safetensors"))
    whole = table.read_bytes()
    table.write_bytes(whole[:-9])
    versions = Versions(str(tmp_path), 1)
    for _ in range(3):
        versions.poll()
    assert (versions.current.name, versions.newest) == ("10", 12)
    assert capsys.readouterr().err.count("Skipping version 12") == 1

    shutil.copytree(EXPORT, tmp_path / "11")
    versions.poll()
    assert versions.current.name == "11"
    table.write_bytes(whole)
    for _ in range(2):
        versions.poll()
    assert versions.current.name == "12"

    shutil.rmtree(tmp_path / "12")
    versions.poll()
    assert versions.current.name == "12"
    assert len(versions.current.predictor.predict(ROWS)["click"]) == 2


def test_a_version_may_be_a_module_trained_from_python(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            tables = hr.Embeddings({"pairs": hr.Table(2)}, {"pair": hr.Feature("pairs")})
            self.lookup, self.out = headrace.torch.Embedding(tables), torch.nn.Linear(2, 1)

        def forward(self, batch):
            return self.out(self.lookup(batch).packed)

    table = pyarrow.table({"click": [0, 1], "seen": [[1, 2], [3]], "words": ["a b", "c"]})
    tags = hr.Field("tags", column="words", split=" ", hash=True)
    fields = [tags, hr.Cross("pair", ["seen", "tags"])]
    dataset = hr.Dataset(table, 2, fields=["click", *fields])
    trainer = headrace.torch.Trainer(Model(), "click")
    trainer.fit(dataset)
    shutil.copytree(EXPORT, tmp_path / "1")
    versions = Versions(str(tmp_path), 1)
    trainer.export(tmp_path / "2", dataset)
    versions.poll()
    assert versions.current.name == "2"
    rows = [{"seen": [1, 2, 3]}, {"seen": [4, 5]}]
    assert versions.current.list_crosses.most_combinations(rows, 2, {"words": "a b c"}) == 15


@pytest.mark.slow
def test_workers_swap_under_load_count_together_and_are_replaced(tmp_path):
    exports = (OLD_EXPORT, EXPORT)
    scores = [hr.Predictor(each, threads=1).predict(ROWS)["click"].tolist() for each in exports]
    assert scores[0] != scores[1]
    shutil.copytree(EXPORT, tmp_path / "1")
    (tmp_path / "token").write_text("\ufeffsecret\r\n")
    flags = ["--workers", 2, "--poll", 0.02, "--token-file", tmp_path / "token"]
    done = threading.Event()

    def ask():
        count = 0
        while not done.is_set():
            answer = server.predict(ROWS * (1 + count % 2 * 10))
            expected = scores[int(answer["version"]) % 2]
            assert answer["scores"]["click"][-2:] == pytest.approx(expected, rel=1e-5)
            count += 1
        return count

    with serving(tmp_path, *flags) as server, ThreadPoolExecutor(3) as pool:
        assert server.request("/metrics")[0] == 401
        server.headers = {"Authorization": "Bearer secret"}
        clients = [pool.submit(ask) for _ in range(3)]
        try:
            for number in range(2, 6):
                shutil.copytree(exports[number % 2], tmp_path / str(number))
                eventually(lambda n=number: server.metric("headrace_model_version") == n)
                shutil.rmtree(tmp_path / str(number - 1))
        finally:
            done.set()
        asked = sum(client.result() for client in clients)
        answered = {"name": "headrace_requests_total", "route": "predict", "status": "200"}
        eventually(lambda: server.metric(**answered) == asked)
        unknown = server.metric("headrace_unknown_ids_total", column="item_id")
        assert unknown >= server.metric("headrace_rows_total") / 2 >= asked

        first, second = server.workers()
        assert mapped_tables(first) == mapped_tables(second) != set()
        os.kill(first, signal.SIGKILL)
        eventually(lambda: "A new worker serves version 5" in server.log())
        assert server.metric(**answered) == asked
        assert "secret" not in server.log()
        workers = server.workers()
        assert len(workers) == 2
        server.process.kill()
        eventually(lambda: not any(map(is_running, workers)))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_drains(workers, tmp_path):
    def is_closed():
        try:
            server.connect().close()
        except ConnectionError:
            return True
        return False

    flags = ["--workers", workers, "--drain", 1, "--timeout", 60]
    with serving(EXPORT, *flags, TMPDIR=str(tmp_path)) as server, server.connect() as connection:
        body = b'{"rows": [{"price": 1}]}'
        connection.sendall(b"POST /predict HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body))
        server.process.terminate()
        eventually(lambda: server.request("/ready")[0] == 503)
        eventually(is_closed)
        connection.sendall(body)
        assert answer_on(connection)[0] == 200
        assert server.process.wait(60) == 0
        assert server.log() == ""
    assert not list(tmp_path.glob("headrace-*"))


@pytest.mark.slow
def test_workers_share_one_copy_of_a_chain_in_s3(bucket, cli, tmp_path):
    store, variables = bucket
    run = shutil.copytree(EXPORT.parent / "run", tmp_path / "run")
    cli("export", run, "--output", tmp_path / "1")
    cli("tables", "erase", run, "--table", "item_id", "--ids", 3)
    cli("export", run, "--output", tmp_path / "2", "--parent", tmp_path / "1")
    shutil.copytree(OLD_EXPORT, tmp_path / "3")
    scores = {n: hr.Predictor(tmp_path / n, threads=1).predict(ROWS)["click"] for n in "123"}
    assert list(scores["1"]) != list(scores["2"])

    def upload(name, damaged=False):
        for path in sorted((tmp_path / name).rglob("*.*"), reverse=True):
            is_damaged = damaged and path.suffix == ".safetensors"
            with store.open_output_stream(f"models/{path.relative_to(tmp_path)}") as stream:
                stream.write(path.read_bytes()[:-9] if is_damaged else path.read_bytes())

    def await_version(name):
        eventually(lambda: server.metric("headrace_model_version") == int(name))
        assert server.predict(ROWS) == {"scores": {"click": list(scores[name])}, "version": name}
        first, second = server.workers()
        eventually(lambda: mapped_tables(first) == mapped_tables(second) != set())

    upload("1")
    flags = ["--workers", 2, "--poll", 0.1]
    with serving("s3://models", *flags, TMPDIR=str(tmp_path), **variables) as server:
        await_version("1")
        upload("2")
        await_version("2")
        upload("3", damaged=True)
        eventually(
            lambda: re.search(r"Skipping.*s3://models/3/tables/\S+safetensors", server.log())
        )
        await_version("2")
        upload("3")
        await_version("3")
        eventually(lambda: len(list(tmp_path.glob("headrace-serve-*/exports/*"))) == 1)
    assert not list(tmp_path.glob("headrace-*"))
