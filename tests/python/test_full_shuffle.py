"""Data that is sorted by a label is found, and shuffled whole."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from headrace import _core
from headrace._data.full_shuffle import FullyShuffled
from headrace._distributed.group import ALONE, Group
from headrace._recipe.config import Config
from headrace._recipe.infer import complete
from headrace._recipe.inherit import inherited
from helpers import read_all, to_list

ROWS = 100_000
RNG = np.random.default_rng(0)
TIME, CHANCE, NOISE = np.arange(ROWS) / ROWS, RNG.random(ROWS), RNG.normal(size=ROWS)
DAYS = (1 + 0.5 * np.sin(2 * np.pi * 7 * TIME)) * (1 + TIME)
EVEN, SORTED = CHANCE < 0.03, TIME < 0.03


@pytest.fixture
def choose(parquet):
    """Completes a configuration for the labels, of which a block holds about a tenth."""

    def choose(labels, settings=None, **training):
        config = {
            "data": str(parquet(labels | {"x": NOISE}, row_group_size=30_000)),
            "labels": settings or list(labels),
            "training": {"memory_limit": "2MiB"} | training,
        }
        return complete(Config.model_validate(config))[0]

    return choose


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"y": SORTED}, True),
        ({"y": ~SORTED}, True),
        ({"y": (TIME < 0.5).astype(int)}, True),
        ({"y": TIME * 5 % 1 < 0.2}, True),
        ({"y": abs(TIME - 0.4) < 1e-4}, True),
        ({"y": EVEN | (TIME > 0.99)}, True),
        ({"y": EVEN & (TIME > 0.5)}, True),
        ({"y": EVEN, "z": SORTED}, True),
        ({"y": np.where(SORTED, "Yes", "no")}, True),
        ({"y": pa.array(SORTED, mask=CHANCE < 0.5)}, True),
        ({"y": np.sort(NOISE)}, True),
        ({"y": 1e9 + np.sort(NOISE)}, True),
        ({"y": np.sort(CHANCE)}, True),
        ({"y": np.where((CHANCE < 0.1) & (TIME < 0.2), np.exp(NOISE), 0)}, True),
        ({"y": EVEN}, False),
        ({"y": CHANCE < 1e-4}, False),
        ({"y": CHANCE < 0.03 * DAYS}, False),
        ({"y": np.where(CHANCE < 0.3 * DAYS, "yes", "no")}, False),
        ({"y": np.arange(ROWS) % 200 < 20}, False),
        ({"y": pa.array(EVEN, mask=TIME < 0.5)}, False),
        ({"y": np.exp(NOISE) * DAYS}, False),
        ({"y": NOISE + TIME}, False),
    ],
)
def test_only_gross_differences_between_stretches_count(choose, labels, expected):
    assert bool(choose(labels).training.full_shuffle) == expected


def test_only_the_positive_class_counts(choose):
    labels = {"y": np.where(EVEN, "buy", np.where(TIME < 0.5, "view", "skip"))}
    assert not choose(labels, {"y": {"positive": "buy"}}).training.full_shuffle
    assert choose(labels, {"y": {"positive": "view"}}).training.full_shuffle


def test_settings_decide_first(choose):
    for training in ({"memory_limit": "2GiB"}, {"shuffle": False}, {"full_shuffle": False}):
        assert not choose({"y": SORTED}, **training).training.full_shuffle
    earlier = choose({"y": EVEN}, full_shuffle=True)
    assert earlier.training.full_shuffle
    assert inherited(Config(), earlier).training.full_shuffle is None
    with pytest.raises(hr.ConfigError, match=r"needs training\.shuffle"):
        choose({"y": EVEN}, full_shuffle=True, shuffle=False)


def columns_of(batches):
    batches = list(batches)
    return {name: [x for batch in batches for x in to_list(batch[name])] for name in batches[0]}


@pytest.mark.parametrize(("rows", "limit"), [(1, "1GiB"), (5000, "1GiB"), (30_000, "1MiB")])
def test_the_copy_has_every_row_whole(parquet, rows, limit):
    path = parquet(
        {
            "row": range(rows),
            "late_null": [None if i == rows - 1 else i / 2 for i in range(rows)],
            "text": [None if i % 7 == 0 else "x" * (i % 5) for i in range(1, rows + 1)],
            "nested": [[[str(i)] * (i % 3)] * (i % 4) for i in range(1, rows + 1)],
            "pair": [[i, -i] for i in range(rows)],
            # Buckets then outgrow the memory too.
            "long": [bytes([i % 256]) * 600 for i in range(rows)],
        }
    )
    fields = ["row", "late_null", "text", "nested", hr.Field("pair", length=2), "long"]
    dataset = hr.Dataset(path, 100, fields=fields, shuffle=True, memory_limit=limit)
    batches = list(FullyShuffled(dataset, ALONE))
    found, expected = columns_of(batches), read_all(path, 1000, fields=fields)
    assert sorted(found["row"]) == expected["row"]
    for name, values in expected.items():
        assert found[name] == [values[row] for row in found["row"]], name
    for batch in batches:
        assert (batch.valid("late_null") == (batch["row"] != rows - 1)).all()
        assert (batch.valid("text") == (batch["row"] % 7 != 6)).all()
        assert abs(batch["row"].mean() / rows - 0.5) < 0.15 or rows == 1


class Threads(Group):
    """Workers that are threads of this process."""

    def __init__(self, rank, barrier, values):
        super().__init__(rank, barrier.parties)
        self.barrier, self.values = barrier, values

    def gather(self, phase, value):
        self.values[self.rank] = value
        self.barrier.wait()
        values = list(self.values)
        self.barrier.wait()
        return values


@pytest.mark.parametrize("machines", [1, 3])
def test_workers_resume_the_same_batches_from_one_copy_per_machine(
    parquet, tmp_path, monkeypatch, machines
):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    path = parquet({"row": range(50_000)})
    options = {"shuffle": True, "seed": 3, "memory_limit": "1MiB"}
    alone = FullyShuffled(hr.Dataset(path, 500, **options), ALONE)
    first = columns_of(alone)["row"]
    epoch = iter(alone)
    head = next(epoch)["row"].tolist()
    state = alone.state_dict()
    expected = [batch["row"].tolist() for batch in epoch]
    assert head != first[:500]

    own, writes, write = threading.local(), [], _core.write_shuffled_copy
    monkeypatch.setattr("socket.gethostname", lambda: f"machine-{own.rank % machines}")
    monkeypatch.setattr(_core, "write_shuffled_copy", lambda *x: writes.append(write(*x)))
    barrier, values = threading.Barrier(3, timeout=60), [None] * 3

    def work(rank):
        own.rank = rank
        plain = hr.Dataset(path, 500, rank=rank, world_size=3, **options)
        dataset = FullyShuffled(plain, Threads(rank, barrier, values))
        dataset.load_state_dict(state)
        return [batch["row"].tolist() for batch in dataset]

    with ThreadPoolExecutor(3) as pool:
        slices = list(pool.map(work, range(3)))
    assert [a + b + c for a, b, c in zip(*slices, strict=True)] == expected
    assert len(writes) == machines
    assert os.listdir(tmp_path / "scratch") == []
    with pytest.raises(hr.CheckpointError, match="full_shuffle"):
        alone.load_state_dict(hr.Dataset(path, 500, **options).state_dict())


def test_a_missing_scratch_folder_is_named(parquet, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.raises(hr.DataError, match=r"absent.*Set TMPDIR"):
        FullyShuffled(hr.Dataset(parquet({"row": [1]}), 1, shuffle=True), ALONE)


@pytest.mark.slow
def test_sorted_data_trains_a_calibrated_model(parquet, tmp_path, cli):
    pytest.importorskip("torch")
    train, test = (parquet({"click": y, "x": NOISE + y}) for y in (SORTED, EVEN))
    run, limit = tmp_path / "run", "training.memory_limit=2MiB"
    said = cli("train", "--data", train, "--label", "click", "--output", run, "--set", limit)
    assert "training.full_shuffle" in said
    assert "full_shuffle: true" in (run / "config.yaml").read_text()
    cli("train", "--output", run, "--resume", "--epochs", 2)
    metrics = json.loads(cli("evaluate", run, "--data", test, "--json"))
    assert 0.8 < metrics["metrics"]["click"]["calibration"] < 1.25
