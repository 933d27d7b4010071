"""Checks that every worker runs, under any launcher: `on_workers.py FOLDER`.

The reference is always the same work on tables that are one process's alone.
"""

import os
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import sklearn.metrics
import torch

import headrace as hr
import headrace.torch
import helpers
from headrace._data.index_cache import caching_text_indexes
from headrace._distributed.dense import copy_from_first
from headrace._distributed.group import Group, current_group
from headrace._train.items import Items
from headrace._train.retrieval_scores import RetrievalScorecard
from helpers import contents, ragged, train_on

RANK, SIZE, FOLDER = hr.rank(), hr.world_size(), Path(sys.argv[1])


def tables(sharded=True, wire="float32", **options):
    table = hr.Table(**{"dim": 2, "optimizer": hr.SGD(1)} | options)
    return hr.Embeddings(
        {"t": table}, {"x": hr.Feature("t", pooling="mean")}, sharded=sharded, wire=wire
    )


def mine(values):
    return values[len(values) * RANK // SIZE : len(values) * (RANK + 1) // SIZE]


def assert_close(found, expected, tolerance=1e-5):
    for name, rows in contents(expected).items():
        ours = contents(found)[name]
        assert list(ours) == list(rows), name
        np.testing.assert_allclose(list(ours.values()), list(rows.values()), atol=tolerance)


def check_gradients_add_up():
    embeddings = tables(initializer=hr.Constant())
    train_on(embeddings, [0] if RANK < 2 else [], 1.0 + 2 * RANK)
    assert embeddings.read("t", [0]).tolist() == [[-4, -4]]


def check_a_null_is_no_id():
    """Some workers' slices have nulls, and others have none."""
    embeddings = tables(initializer=hr.Constant())
    [batch] = hr.Dataset(pa.table({"x": [None, 0, 0, 3, 3, 3, 3, None]}), 8)
    embeddings.backward(embeddings.lookup(batch), np.ones((batch.num_rows, 2)))
    embeddings.step()
    assert embeddings.read("t", [0, 3]).tolist() == [[-2, -2], [-4, -4]]
    assert embeddings.stats()["t"]["ids_looked_up"] == 6


def check_dense_tensors_come_from_the_first_worker():
    def tensors(rank):
        return [
            torch.tensor([rank == 0]),
            torch.arange(600.0, dtype=torch.float64).view(20, 30).T + rank,
            torch.empty(0),
            torch.tensor(rank + 0.5, dtype=torch.bfloat16),
        ]

    ours = tensors(RANK)
    copy_from_first(current_group(), ours)
    torch.testing.assert_close(ours, tensors(0), atol=0, rtol=0)
    with pytest.raises(hr.WorkerError, match="dense tensors"):
        copy_from_first(current_group(), [torch.zeros((2, 3) if RANK else (3, 2))])


def check_direct_access():
    embeddings = tables()
    embeddings.write("t", mine(range(20)), np.full((len(mine(range(20))), 2), 2.0))
    found = embeddings.lookup(
        {"x": ragged([list(range(20)), []] if RANK else [[]])}, training=False
    )
    assert found["x"].tolist() == ([[2, 2], [0, 0]] if RANK else [[0, 0]])
    assert embeddings.erase("t", [RANK, 99]) == SIZE
    assert embeddings.ids("t").tolist() == list(range(SIZE, 20))
    assert embeddings.read("t", [RANK, 19 - RANK]).tolist() == [[0, 0], [2, 2]]
    assert current_group().sum("a test", [len(embeddings._native.ids("t"))]) == 20 - SIZE


def check_admission_and_eviction():
    bounds = [
        {"admit_after": 3, "ttl_steps": 4},
        {"max_rows": 150, "optimizer": hr.Adam(0.1)},
        {"max_rows": 150, "optimizer": hr.Proximal(0.01, l2=0.05)},
        {"max_rows": 3, "admit_after": 2, "max_candidates": 40},
        {"max_rows": 90, "eviction": "lfu", "optimizer": hr.Adagrad(0.1)},
        {"max_rows": 260, "ttl_steps": 2},
        {"max_rows": 260, "ttl_steps": 2, "eviction": "lfu"},
        {"max_rows": 50, "admit_after": 2, "replicated": True},
        {"fixed_rows": 7},
    ]
    for options in bounds:
        ours, alone, rng = (
            tables(**options),
            tables(sharded=False, **options),
            np.random.default_rng(0),
        )
        for step in range(12):
            ids = rng.zipf(1.1, 700 if step % 5 else 1) % 3000 - 5
            train_on(ours, mine(ids), 1 / 64)
            train_on(alone, ids, 1 / 64)
            assert_close(ours, alone)
        keys = ("rows", "candidates", "admissions", "evictions", "ids_unknown")
        assert [ours.stats()["t"][key] for key in keys] == [alone.stats()["t"][key] for key in keys]


def check_tables_evict_in_the_same_rounds():
    """In one round, each table may be in another phase of its eviction."""
    declared = {
        "rows": hr.Table(2, max_rows=20),
        "free": hr.Table(2),
        "counts": hr.Table(2, admit_after=3, max_candidates=30),
        "both": hr.Table(2, admit_after=2, max_candidates=30, max_rows=5),
    }
    features = {name: hr.Feature(name, column="x") for name in declared}
    ours, alone = (hr.Embeddings(declared, features, sharded=each) for each in (True, False))
    for step in range(4):
        ids = np.random.default_rng(step).integers(0, 300, 200)
        for embeddings, part in ((ours, mine), (alone, np.asarray)):
            embeddings.lookup({"x": part(ids)})
            embeddings.step()
        assert_close(ours, alone, 0)
        for name, stats in ours.stats().items():
            assert stats["candidates"] == alone.stats()[name]["candidates"] <= 30


def check_eviction_from_one_workers_shard():
    """The oldest rows are more than their owner names at first."""
    ours, alone, ids = tables(max_rows=900), tables(sharded=False, max_rows=900), np.arange(9000)
    train_on(ours, mine(ids[:800]))
    crowd = np.array(current_group().gather("a test", ours._native.ids("t").tolist())[0])
    ours.erase("t", np.setdiff1d(ids, crowd))
    train_on(alone, crowd)
    for embeddings, part in ((ours, mine), (alone, np.asarray)):
        train_on(embeddings, part(ids[1000:1890]))
    assert_close(ours, alone)


class Model(torch.nn.Module):
    def __init__(self, seed=0, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.tables = tables(**options)
        self.lookup, self.head, self.unused = (
            headrace.torch.Embedding(self.tables),
            torch.nn.Linear(2, 1),
            torch.nn.Linear(1, 1),
        )

    def forward(self, batch):
        return self.head(self.lookup(batch).packed).squeeze(1)


def check_steps_equal_one_workers():
    for options, tolerance in [
        ({}, 1e-5),
        ({"replicated": True}, 1e-5),
        ({"wire": "float16"}, 2e-3),
        ({"wire": "bfloat16"}, 2e-2),
    ]:
        ours, alone = Model(seed=RANK, **options), Model(sharded=False, **options)
        for model, part in ((ours, mine), (alone, np.asarray)):
            dense = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
            optimizer = headrace.torch.Optimizer(
                dense, model.tables, global_clipnorm=0.5, clipvalue=0.4
            )
            for ids in ([1, 2, 2, 7, 1], [7], [3, 1, 2]):
                loss = ((model({"x": part(np.array(ids))}) - 1) ** 2).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        assert_close(ours.tables, alone.tables, tolerance)
        torch.testing.assert_close(
            list(ours.parameters()), list(alone.parameters()), atol=tolerance, rtol=0
        )


def check_accumulation_over_unequal_slices():
    for reduction in ("mean", "sum"):
        ours, alone = Model(), Model(sharded=False)
        for model, part in ((ours, mine), (alone, np.asarray)):
            dense = torch.optim.SGD(model.parameters(), 0.01)
            optimizer = headrace.torch.Optimizer(dense, model.tables, reduction=reduction)
            for sizes in ([1, 12, 5, 2], [7, 1]):
                for size in sizes:
                    errors = (model({"x": part(np.arange(size))}) - 1) ** 2
                    getattr(errors, reduction)().backward()
                optimizer.step()
                model.zero_grad()
        assert_close(ours.tables, alone.tables)
        torch.testing.assert_close(list(ours.parameters()), list(alone.parameters()))


def check_slices_are_weighed_beside_fixed_tables():
    ours, alone = Model(), Model(sharded=False)
    for model, part in ((ours, mine), (alone, np.asarray)):
        train_on(model.tables, part(np.arange(5)))
        optimizer = headrace.torch.Optimizer(torch.optim.SGD(model.parameters(), 0.1), model.tables)
        model.lookup.eval()
        ((model({"x": part(np.array([1, 9, 9, 2, 9]))}) - 1) ** 2).mean().backward()
        optimizer.step()
    torch.testing.assert_close(list(ours.parameters()), list(alone.parameters()))


def check_clipping_before_the_sum_is_refused():
    model = Model()
    optimizer = headrace.torch.Optimizer(torch.optim.SGD(model.parameters(), 1), model.tables)
    model({"x": np.arange(9)}).mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    with pytest.raises(hr.ConfigError, match="global_clipnorm"):
        optimizer.step()


def check_all_skip_a_step_that_one_spoils():
    model = Model()
    optimizer = headrace.torch.Optimizer(torch.optim.SGD(model.parameters(), 1), model.tables)
    scaler, loss = torch.amp.GradScaler("cpu"), model({"x": np.arange(9)}).sum()
    before = contents(model.tables), model.head.weight.tolist()
    scaler.scale(loss * (np.nan if RANK == 1 else 1)).backward()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scaler.step(optimizer)
    assert (contents(model.tables), model.head.weight.tolist(), optimizer.skipped_steps) == (
        *before,
        1,
    )


def check_collectives_do_not_grow_with_tables():
    counts, group = [], current_group()
    for number in (2, 60):
        names = [f"t{i}" for i in range(number)]
        embeddings = hr.Embeddings(
            {name: hr.Table(4, admit_after=2) for name in names},
            {name: hr.Feature(name) for name in names},
        )
        # Without shared memory, a message takes two collectives until its size has become usual.
        for _ in range(4):
            before = group.collectives
            found = embeddings.lookup(dict.fromkeys(names, np.arange(500)))
            embeddings.backward(found, found.packed)
            embeddings.step()
        counts.append(group.collectives - before)
    assert counts[0] == counts[1]


def check_a_training_step_takes_six_collectives():
    """Every thread's count, with rows admitted and evicted, and counts pruned, in every step."""
    group, counts, rng = current_group(), [], np.random.default_rng(0)
    for steps in (8, 8, 24):
        rows = pa.table({"x": rng.integers(0, 20_000, steps * 4096), "y": [0, 1] * steps * 2048})
        model = Model(max_rows=100, admit_after=2, max_candidates=2000)
        groups = (group, group.ahead, group.files)
        before = sum(each.collectives for each in groups)
        headrace.torch.Trainer(model, "y").fit(hr.Dataset(rows, 4096), verbose=False)
        counts.append(sum(each.collectives for each in groups) - before)
        assert model.tables.stats()["t"]["evictions"] > 100 * steps
    # Tables that use a GPU, if only for pooling, also exchange their sizes.
    if not helpers.PLACEMENT:
        assert 0 < counts[2] - counts[1] <= 6 * 16, counts


def check_written_rows_go_only_to_their_owners():
    embeddings, ids = tables(dim=64), np.arange(4000 if RANK == 0 else 0)
    before = current_group().bytes_sent
    embeddings.write("t", ids, np.repeat(ids, 64).reshape(-1, 64))
    assert current_group().bytes_sent - before < 4000 * 64 * 4
    assert embeddings.read("t", [[7, 3999], [7, -1]])[..., 0].tolist() == [[7, 3999], [7, 0]]
    with pytest.raises(hr.DataError, match="from 0 to 4"):
        tables(fixed_rows=5, id_mapping="bounded").write("t", [9 * RANK], [[1, 1]])


def check_workers_on_one_machine_share_memory():
    current_group().sum("a test", [1])
    is_shared = "memfd:headrace" in Path("/proc/self/maps").read_text()
    assert is_shared == (os.environ.get("HEADRACE_SHARED_MEMORY") != "0")


def check_messages_of_any_length():
    def message(sender, receiver, length):
        return np.random.default_rng([sender, receiver]).bytes(length * (sender + receiver) // SIZE)

    for length in (0, 5, 3000, 3000, 3000, 100_000, 1, 0, 20 << 20, 7, 7, 70_000):
        messages = {other: message(RANK, other, length) for other in range(SIZE)}
        received = current_group().send("a test", messages)
        assert received == [message(other, RANK, length) for other in range(SIZE)]


def check_a_dense_model_in_float64():
    """Its gradients do not travel with the tables'."""
    ours, alone = Model(), Model(sharded=False)
    for model, part in ((ours, mine), (alone, np.asarray)):
        dense = torch.optim.SGD(model.head.double().parameters(), 0.1)
        optimizer = headrace.torch.Optimizer(dense, model.tables, global_clipnorm=0.5)
        vectors = model.lookup({"x": part(np.arange(7))}).packed
        ((model.head(vectors.double()) - 1) ** 2).mean().backward()
        optimizer.step()
    assert_close(ours.tables, alone.tables)
    torch.testing.assert_close(ours.head.weight, alone.head.weight)


def check_a_dense_model_beside_its_tables():
    """With a GPU each, its gradients go by NCCL. One worker has a gradient that the others lack."""
    device = "cuda" if helpers.OWN_GPU and not helpers.EMULATED else "cpu"
    ours, alone = Model().to(device), Model(sharded=False).to(device)
    for model, part in ((ours, mine), (alone, np.asarray)):
        model.head.double()
        dense = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
        optimizer = headrace.torch.Optimizer(
            dense, model.tables, global_clipnorm=0.5, clipvalue=0.4, reduction="sum"
        )
        loss = (
            (model.head(model.lookup({"x": part(np.arange(7))}).packed.double()) - 1) ** 2
        ).sum()
        if RANK == 1 or model is alone:
            loss = loss + model.unused.bias.sum()
        loss.backward()
        optimizer.step()
        assert model.unused.weight.grad is None
    assert_close(ours.tables, alone.tables)
    torch.testing.assert_close(list(ours.parameters()), list(alone.parameters()), atol=1e-5, rtol=0)


def check_lookups_of_some_features():
    """The loss is a mean over users, of whom some workers have none. All score all candidates."""
    declared = {"users": hr.Table(2, hr.SGD(0.1)), "items": hr.Table(2, hr.SGD(0.1))}
    features = {"user": hr.Feature("users"), "item": hr.Feature("items")}
    ours, alone = (hr.Embeddings(declared, features, sharded=flag) for flag in (True, False))
    for embeddings, part in ((ours, mine), (alone, np.asarray)):
        layer = headrace.torch.Embedding(embeddings)
        optimizer = headrace.torch.Optimizer(None, embeddings)
        for step in ([7], [1], [5, 2]):
            for rows in step:
                users = layer({"user": part(np.arange(rows))}, features=["user"]).packed
                items = layer({"item": np.arange(9) % 6}, features=["item"]).packed
                (users @ items.T + items.sum()).logsumexp(1).mean().backward()
            optimizer.step()
    assert_close(ours, alone)


def check_retrieval_metrics_are_global():
    rng = np.random.default_rng(0)
    vectors, ids = rng.standard_normal((90, 5), np.float32), np.arange(90)
    items = Items(pa.array(ids), ids, rng.integers(0, 9, 90), vectors)
    for rows in (1, 41):
        ours, alone = RetrievalScorecard("item", items), RetrievalScorecard("item", items)
        targets, seen = rng.integers(0, 99, rows), rng.integers(0, 99, (rows, 9)).tolist()
        ours.update(mine(vectors[:rows]), mine(targets), ragged(mine(seen)))
        alone.update(vectors[:rows], targets, ragged(seen))
        assert ours.result(current_group()) == alone.result(Group())


def check_metrics_are_global():
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(0, 2, 1001), rng.random(1001)
    auc, gauc = hr.metrics.AUC(), hr.metrics.GAUC()
    auc.update(mine(labels), mine(scores))
    gauc.update(
        *map(mine, ([1, 0, 1, 0, 0, 0], [0.9, 0.1, 0.2, 0.5, 0.1, 0.3], [0, 0, 1, 1, 1, 1]))
    )
    assert (auc.result(), gauc.result()) == pytest.approx(
        (sklearn.metrics.roc_auc_score(labels, scores), 5 / 9)
    )
    for metric, columns in {
        hr.metrics.GroupedNDCG(3): (labels, scores, np.arange(1001) % 50),
        hr.metrics.MRR(): (labels[:3], scores[:21].reshape(3, 7)),
    }.items():
        metric.update(*columns)
        expected = metric.result(local=True)
        metric.reset()
        metric.update(*map(mine, columns))
        assert metric.result() == pytest.approx(expected)


def check_files():
    """Loads what other worker counts saved, and leaves its own for them."""
    for rows in (6, 5000):
        options = {"optimizer": hr.Adam(0.1), "admit_after": 2, "max_rows": 4000, "eviction": "lfu"}
        ours, alone, ids = (
            tables(**options),
            tables(sharded=False, **options),
            np.repeat(np.arange(rows + 9), 2)[:-9],
        )
        for embeddings, part in ((ours, mine), (alone, np.asarray)):
            train_on(embeddings, part(ids))
        ours.save(FOLDER / f"base-{rows}-{SIZE}")
        for embeddings, part in ((ours, mine), (alone, np.asarray)):
            embeddings.erase("t", [1, 2])
            train_on(embeddings, part(ids[4:90]))
        ours.save(FOLDER / f"delta-{rows}-{SIZE}", parent=FOLDER / f"base-{rows}-{SIZE}")
        train_on(alone, ids[::2])
        for folder in sorted(FOLDER.glob(f"delta-{rows}-*")):
            for sharded, part in ((True, mine), (False, np.asarray)):
                loaded = tables(sharded=sharded, **options)
                loaded.load(folder)
                train_on(loaded, part(ids[::2]))
                assert_close(loaded, alone, 0)


def check_a_damaged_part_loads_nowhere():
    embeddings = tables()
    train_on(embeddings, range(50))
    embeddings.save(FOLDER / f"damaged-{SIZE}")
    train_on(embeddings, range(50))
    before, part = contents(embeddings), max(FOLDER.glob(f"damaged-{SIZE}/*.safetensors"))
    current_group().on_first("a test", lambda: part.write_bytes(b"?"))
    with pytest.raises(hr.CheckpointError, match=part.name):
        embeddings.load(part.parent)
    assert contents(embeddings) == before


def check_a_callback_on_one_worker_stops_all():
    class Stop(headrace.torch.Callback):
        def on_record(self, trainer, record):
            if RANK == 1 and record["epoch"] == 4:
                trainer.stop()

    train, test = (pa.table({"x": range(11), "y": [value] * 11}) for value in (1, 0))
    model, first_epoch = Model(), Model(sharded=False)
    options = {
        "output": FOLDER / f"run-{SIZE}",
        "checkpoints": hr.Checkpoints(keep_last=1),
        "callbacks": [Stop()],
    }
    history = headrace.torch.Trainer(model, "y", accumulation=2).fit(
        hr.Dataset(train, 2), 9, validation=hr.Dataset(test, 5), verbose=False, **options
    )
    headrace.torch.Trainer(first_epoch, "y", accumulation=2).fit(
        hr.Dataset(train, 2, world_size=1), verbose=False
    )
    assert [record["validation"]["rows"] for record in history] == [11] * 4
    assert_close(model.tables, first_epoch.tables)


def check_a_step_callback_on_one_worker_stops_all_at_once():
    class Stop(headrace.torch.Callback):
        def on_step(self, trainer, step, loss):
            if step == 3:
                trainer.stop()

    rows = hr.Dataset(pa.table({"x": range(40), "y": [0, 1] * 20}), 4)
    callbacks = [Stop()] if RANK == 1 else []
    [record] = headrace.torch.Trainer(Model(), "y").fit(rows, callbacks=callbacks, verbose=False)
    assert record["step"] == 3


def check_disagreements_are_errors():
    with pytest.raises(
        hr.ConfigError, match='dim of table "t" is 2 on worker 0, but 3 on worker 1'
    ):
        tables(dim=2 + RANK)
    model, dataset = (
        Model(),
        hr.Dataset(pa.table({"x": range(20 + RANK), "y": [0] * (20 + RANK)}), 50),
    )
    with pytest.raises(hr.ConfigError, match="file list"):
        headrace.torch.Trainer(model, "y").fit(dataset)
    with pytest.raises(hr.WorkerError, match="files"):
        model.tables.lookup(next(iter(dataset)))
    with pytest.raises(hr.WorkerError, match="same calls in the same order"):
        model.tables.step() if RANK else model.tables.stats()
    with pytest.raises(hr.CheckpointError, match=r"embeddings\.save"):
        model.state_dict()


def check_text_is_indexed_and_sampled_in_shares():
    from headrace._recipe.config import Config
    from headrace._recipe.sample import Sample

    path, rows = FOLDER / f"shared-{SIZE}.csv", 80_000
    lines = (f"{row % 3 // 2},{row * 7 % 1000},{'ab'[row % 2] * 400}\n" for row in range(rows))
    current_group().on_first("writing", lambda: path.write_text("y,x,word\n" + "".join(lines)))
    config = Config(data=str(path), labels="y")
    with caching_text_indexes(), helpers.bytes_read() as count:
        ours = Sample(config, None)
    # The index, the sample, and the range of the numbers.
    assert count() < 3 * path.stat().st_size / SIZE + (6 << 20)
    with mock.patch("headrace._recipe.sample.current_group", Group):
        alone = Sample(config, None)
    assert ours.columns["y"].distinct == {"0": 53_334, "1": 26_666}
    for name, column in alone.columns.items():
        np.testing.assert_equal(vars(ours.columns[name]), vars(column))


# A GPU's machine may lack these.
NEEDS = {
    check_a_callback_on_one_worker_stops_all: "tensorboardX",
    check_text_is_indexed_and_sampled_in_shares: "pydantic",
}

if __name__ == "__main__":
    if "--own-group" in sys.argv:
        torch.distributed.init_process_group("gloo")
    checks = [check for name, check in list(globals().items()) if name.startswith("check_")]
    for check, package in NEEDS.items():
        if helpers.PLACEMENT and find_spec(package) is None:
            checks.remove(check)
            print(f"skipped {check.__name__}: {package} is absent\n", end="")
    # Starting the workers takes longer than the checks, so one start serves every placement.
    for placement in helpers.PLACEMENTS:
        helpers.PLACEMENT, FOLDER = placement, Path(sys.argv[1], placement)
        FOLDER.mkdir(exist_ok=True)
        for check in checks:
            check()
    print(f"worker {RANK} of {SIZE} passed {len(checks)}\n", end="")
    # A script may end straight after a collective.
    current_group().sum("the end", [1])
