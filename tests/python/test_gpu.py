"""Tables and pooling on a GPU, against the CPU. `make test-cuda` and `test-gpu` run these."""

import dataclasses
import os
import types

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist

import headrace as hr
import headrace.torch as ht
from conftest import ROOT
from headrace import _core
from headrace._distributed.dense import GradientSum
from headrace._distributed.gloo import Connector
from headrace._distributed.group import ALONE, Group
from headrace.torch.models._sasrec import SASRec
from headrace.torch.models._towers import TwoTower
from helpers import EMULATED, contents, finish, one_table, run_python, start, train_on
from watched_device import watched_device

pytestmark = pytest.mark.skipif(
    "HEADRACE_TEST_GPU" not in os.environ, reason="make test-cuda runs it"
)
DEVICE = "cpu" if EMULATED else "cuda"
PLACEMENTS = {
    "host": {},
    "cuda": {"device": "cuda"},
    "hot": {"device": "cuda", "device_memory": "40KiB"},
}
TABLES = {
    "sgd": hr.Table(1, hr.SGD(0.1, weight_decay=0.01), ttl_steps=3),
    "adagrad": hr.Table(40, hr.Adagrad(0.1), admit_after=3, max_candidates=200),
    "row_wise": hr.Table(19, hr.RowWiseAdagrad(0.1), max_rows=300, dtype="float16"),
    "adam": hr.Table(8, hr.Adam(0.01), max_rows=200, eviction="lfu", dtype="bfloat16"),
    "proximal": hr.Table(9, hr.Proximal(0.01, l2=0.05), max_rows=250),
    "ftrl": hr.Table(3, hr.Ftrl(0.1, l1=0.01), fixed_rows=500, initializer=hr.Uniform(-1, 1)),
}
FEATURES = {name: hr.Feature(name, column="one") for name in TABLES} | {
    f"{name} list": hr.Feature(
        name, column="list", pooling="sum" if i % 2 else None, max_length=4 + i
    )
    for i, name in enumerate(TABLES)
}


def placed(placement, tables=TABLES, features=FEATURES):
    """With "mixed", the tables take the placements in turn."""
    kinds = [*PLACEMENTS.values()] if placement == "mixed" else [PLACEMENTS[placement]]
    embeddings = hr.Embeddings(
        {
            name: dataclasses.replace(table, **kinds[i % len(kinds)])
            for i, (name, table) in enumerate(tables.items())
        },
        features,
    )
    embeddings._use_gpu(0)
    return embeddings


def batch_of(rng, rows):
    offsets = np.cumsum([0, *rng.integers(0, 9, rows)])
    return {
        "one": rng.zipf(1.3, rows) * 2**40,
        "list": hr.Ragged(rng.zipf(1.2, offsets[-1]) * 2**40, [offsets]),
    }


def train(embeddings, device, seed, steps):
    """The gradients are small whole numbers, so that the order of their sums does not matter."""
    rng, layer, seen = np.random.default_rng(seed), ht.Embedding(embeddings).to(device), []
    for step in range(steps):
        for _ in range(1 + step % 2):
            some = list(embeddings.features)[step % 3 :: 3] if step % 7 in (2, 3) else None
            found = layer(batch_of(rng, [5000, 0, 70, 300][step % 4]), features=some)
            outputs = [found.packed] if step % 3 else [found[name] for name in found][1:]
            seen += [output.detach().cpu() for output in outputs]
            gradients = [
                torch.tensor(rng.integers(-2, 3, output.shape)).to(output) for output in outputs
            ]
            torch.autograd.backward(outputs, gradients)
        assert embeddings.step(clipvalue=None if step % 5 else 3)
    return seen


def counters(embeddings):
    return {
        name: {k: v for k, v in each.items() if "bytes" not in k}
        for name, each in embeddings.stats().items()
    }


@pytest.mark.parametrize("placement", [*PLACEMENTS, "mixed"])
def test_rows_and_files_equal_the_cpus_bit_for_bit(tmp_path, placement):
    ours, reference = placed(placement), hr.Embeddings(TABLES, FEATURES)
    for seed, parent in enumerate([None, "0"]):
        found, expected = train(ours, DEVICE, seed, 10), train(reference, "cpu", seed, 10)
        assert all(map(torch.equal, found, expected))
        assert counters(ours) == counters(reference)
        ours.save(tmp_path / str(seed), parent=parent and tmp_path / parent)
    assert (ours.stats()["adagrad"]["device_bytes"] > 0) == (placement != "host")
    others = [placed(placement), hr.Embeddings(TABLES, FEATURES)]
    train(reference, "cpu", 2, 4)
    for other, device in zip(others, [DEVICE, "cpu"], strict=True):
        other.load(tmp_path / "1")
        train(other, device, 2, 4)
        assert contents(other) == contents(reference)


def test_a_table_of_several_slabs_evicts_exactly():
    ours, reference = (one_table(200, max_rows=45_000, device=device) for device in ("cuda", "cpu"))
    rng = np.random.default_rng(0)
    for _ in range(5):
        ids = rng.integers(0, 200_000, 20_000)
        assert train_on(ours, ids) == train_on(reference, ids)
    ids = reference.ids("t")
    assert np.array_equal(ours.ids("t"), ids)
    assert np.array_equal(ours.read("t", ids), reference.read("t", ids))


def traffic_of_a_step(embeddings, ids):
    layer, optimizer = ht.Embedding(embeddings).to(DEVICE), ht.Optimizer(None, embeddings)
    for _ in range(4):
        before = _core.gpu_traffic(embeddings._native)
        layer({"x": ids}).packed.sum().backward()
        optimizer.step()
    return {
        key: value - before[key] for key, value in _core.gpu_traffic(embeddings._native).items()
    }


def test_what_crosses_the_bus():
    ids, table, features = np.arange(10_000) % 100, {"t": hr.Table(64)}, {"x": hr.Feature("t")}
    host, cuda = (
        traffic_of_a_step(placed(where, table, features), ids) for where in ("host", "cuda")
    )
    hot = traffic_of_a_step(one_table(64, device="cuda", device_memory="1MiB"), ids)
    rows = 100 * 64 * 4
    assert rows <= host["bytes_down"] < rows + 1000
    assert rows <= host["bytes_up"] - 4 * len(ids) < rows + 1000
    assert max(cuda["bytes_down"], hot["bytes_down"]) < 1000
    assert host["waits"] == cuda["waits"] == hot["waits"] == 1


def test_hot_rows_keep_their_budget_and_follow_the_data():
    embeddings = one_table(64, device="cuda", device_memory="64KiB")
    train_on(embeddings, np.arange(1000))
    for _ in range(40):
        train_on(embeddings, np.arange(900, 1000))
    assert 0 < embeddings.stats()["t"]["device_bytes"] <= 64 << 10
    assert traffic_of_a_step(embeddings, np.arange(900, 1000))["bytes_down"] < 1000


def test_restoring_needs_no_more_than_training(tmp_path):
    trained, fresh = (one_table(8, admit_after=2, device="cuda") for _ in range(2))
    for step in range(9):
        train_on(trained, np.arange(1000) + 500 * step)
    trained.save(tmp_path)
    fresh.load(tmp_path)
    fresh.lookup({"x": np.arange(50_000)}, training=False)
    assert fresh.stats()["t"]["device_bytes"] <= trained.stats()["t"]["device_bytes"]


@pytest.mark.skipif(not EMULATED, reason="it fills the device")
def test_a_full_gpu_names_the_table_and_loses_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("HEADRACE_EMULATED_BYTES", str(8 << 20))
    embeddings, large = one_table(64, device="cuda"), one_table(64)
    train_on(embeddings, range(100))
    before = contents(embeddings)
    train_on(large, range(20_000))
    large.save(tmp_path)
    with pytest.raises(hr.CapacityError, match=r'table "t" ran out of memory on GPU 0'):
        train_on(embeddings, range(20_000))
    with pytest.raises(hr.CapacityError, match='table "t"'):
        embeddings.load(tmp_path)
    assert contents(embeddings) == before
    assert train_on(embeddings, range(200))
    with pytest.raises(hr.CapacityError, match="no room for its device_memory"):
        one_table(device="cuda", device_memory="1GiB")


def test_an_allocator_of_the_callers(monkeypatch):
    held = {}

    class Allocator:
        def allocate(self, size):
            block = torch.empty(size, dtype=torch.uint8, device=DEVICE)
            held[block.data_ptr()] = block
            return block.data_ptr()

        def release(self, address):
            del held[address]

    monkeypatch.setattr(hr._embedding.gpu.TorchAllocator, "if_present", lambda _: Allocator())
    embeddings = one_table(device="cuda")
    train_on(embeddings, range(1000))
    assert sum(map(len, held.values())) > embeddings.stats()["t"]["device_bytes"] > 0
    del embeddings
    assert not held


def test_an_absent_gpu():
    with pytest.raises(hr.ConfigError, match="cannot use GPU 99"):
        one_table(device="cuda:99")


def test_the_library_is_loaded_only_when_asked_for():
    code = """
        import headrace as hr
        for device in ("cpu", "cuda"):
            tables = {"t": hr.Table(2, device=device)}
            hr.Embeddings(tables, {"x": hr.Feature("t")}).lookup({"x": [1]})
            print("libheadrace_cuda" in open("/proc/self/maps").read())
    """
    assert run_python(code).split() == ["False", "True"]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_trainer(clicks, placement):
    def fitted(embeddings, device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(ht.Embedding(embeddings), Packed(), torch.nn.Linear(16, 1))
        trainer = ht.Trainer(model, "click", accumulation=2, device=device)
        data = hr.Dataset(clicks / "train.parquet", 200, fields=["click", "item_id", "history"])
        trainer.fit(data, 2, verbose=False)
        return trainer.evaluate(data)["metrics"]["click"]["logloss"]

    class Packed(torch.nn.Module):
        def forward(self, found):
            return found.packed

    tables = {"t": hr.Table(8, hr.SGD(3))}
    features = {"item_id": hr.Feature("t"), "history": hr.Feature("t", pooling="mean")}
    expected = fitted(hr.Embeddings(tables, features), "cpu")
    assert fitted(placed(placement, tables, features), DEVICE) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_waits_of_a_trainers_step(monkeypatch, placement):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            features = {"x": hr.Feature("t"), "h": hr.Feature("t", pooling=None, max_length=3)}
            self.lookup = ht.Embedding(placed(placement, {"t": hr.Table(4)}, features))
            self.head, self.peeks = torch.nn.Linear(4, 1), False

        def forward(self, batch):
            found = self.lookup(batch)
            history = (found["h"] * found.mask("h")[..., None]).sum(1) / found.lengths("h")[:, None]
            outputs = self.head(found["x"] + history)[:, 0] + batch["n"]
            return outputs + outputs.sum().item() * 0 if self.peeks else outputs

    rows = {"x": [1, 2] * 16, "h": [[1], [2, 3]] * 16, "n": [0.5] * 32, "y": [0, 1] * 16}
    with watched_device(monkeypatch) as watch:
        model = Model().to(watch.device)
        dense = torch.optim.Adam(model.head.parameters())
        optimizer = ht.Optimizer(dense, model.lookup.embeddings, 1.0, clipvalue=1.0)
        trainer = ht.Trainer(model, "y", optimizer, average=True)
        trainer.fit(hr.Dataset(pa.table(rows), 2), verbose=False)
        assert watch.steps[-3:] == [["the tables"]] * 3
        model.peeks = True
        trainer.fit(hr.Dataset(pa.table(rows), 2), 2, verbose=False)
        assert "item()" in watch.steps[-1]


@pytest.mark.parametrize("in_bfloat16", [False, True])
@pytest.mark.parametrize("kind", [TwoTower, SASRec])
def test_a_tower_learns_the_next_item(kind, in_bfloat16):
    """Without the command, whose packages a GPU's machine may lack."""
    torch.manual_seed(0)
    features = {"item": hr.Feature("t"), "history": hr.Feature("t", pooling=None, max_length=1)}
    embeddings = placed("cuda", {"t": hr.Table(16, hr.Proximal(0.05))}, features)
    layer, ids = ht.Embedding(embeddings).to(DEVICE), np.arange(8)
    shape = ht.models.Shape(numbers=0, vectors=1, dim=16, histories=(ht.models.History(1),))
    tower = kind(shape).to(DEVICE)
    optimizer = ht.Optimizer(torch.optim.Adam(tower.parameters(), 0.01), embeddings)
    for _ in range(40):
        found = layer({"item": ids + 8, "history": hr.Ragged(ids, [np.arange(9)])})
        history, lengths = found["history"], found.lengths("history")
        inputs = ht.models.Inputs(history[:, 0, :0], history[:, 0], None, [history], [lengths])
        with torch.autocast(DEVICE, torch.bfloat16, enabled=in_bfloat16):
            scores = tower(inputs) @ found["item"].T
        loss = -scores.float().log_softmax(1).diagonal().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.2 * np.log(len(ids))


def test_the_example():
    output = run_python((ROOT / "examples/gpu_tables.py").read_text(), DEVICE)
    assert float(output.split()[-1]) > 0.65


@pytest.fixture
def nccl_group(monkeypatch):
    """One worker, whose tensors go through NCCL. Without a GPU, Gloo stands in for that."""
    timeouts, real = [], getattr(dist, "ProcessGroupNCCL", None)

    def connect(store, rank, size, options):
        timeouts.append(options._timeout.total_seconds())
        if EMULATED:
            return dist.ProcessGroupGloo(store, rank, size, options._timeout)
        return real(store, rank, size, options)

    connect.Options = real.Options if real else types.SimpleNamespace
    monkeypatch.setattr(dist, "ProcessGroupNCCL", connect, raising=False)
    monkeypatch.setattr(Connector, "_find_store", lambda _: dist.HashStore())
    monkeypatch.setenv("HEADRACE_TIMEOUT", "77")
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    if EMULATED:
        monkeypatch.setattr(Group, "devices", lambda *_: [["host", "gpu"]])
    connector = Connector()
    group = Group(0, 1, connector.connect("main"))
    group.connector = connector
    yield group
    assert timeouts == [77]


class Echo(Group):
    """The first of two workers, which gets all of its own messages back and so holds every row."""

    def __init__(self, carrier):
        super().__init__(0, 2)
        self._carrier, self.carrying = carrier, ALONE.carrying

    def exchange_tensors(self, phase, data, sizes):
        return self._carrier.exchange_tensors(phase, data, [sum(sizes)])[0], sizes


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_rows_and_gradients_through_nccl(monkeypatch, nccl_group, placement):
    tables = {"t": hr.Table(8, hr.Adam(0.01))}
    features = {"one": hr.Feature("t"), "list": hr.Feature("t")}
    reference = hr.Embeddings(tables, features)
    monkeypatch.setattr("headrace._embedding.embeddings.current_group", lambda: Echo(nccl_group))
    ours, rng = placed(placement, tables, features), np.random.default_rng(0)
    for rows in (300, 0, 70, 300, 300):
        batch = batch_of(rng, rows)
        found = ht.Embedding(ours).to(DEVICE)(batch).packed.cpu()
        expected = ht.Embedding(reference)(batch).packed
        torch.testing.assert_close(found, expected)
        (found.sum() + expected.sum()).backward()
        assert ours.step()
        assert reference.step()


def test_dense_gradients_through_nccl(nccl_group):
    total, gradient = GradientSum(nccl_group, DEVICE), torch.rand(3, 1 << 19, device=DEVICE)
    total.start([gradient, None], [gradient.shape, torch.Size([2])], 0.5)
    sums, counts = total.finish()
    assert torch.equal(sums[0], gradient / 2)
    assert counts.tolist() == [1, 0]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_two_workers_with_a_gpu_each(tmp_path):
    settings = os.environ | {"HEADRACE_TEST_TABLES": ",".join(PLACEMENTS)}
    script = ROOT / "tests/python/on_workers.py"
    output = finish(start("run", "--workers", 2, script, tmp_path, env=settings))
    assert output.count("of 2 passed") == 2
