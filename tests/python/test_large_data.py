"""The defaults that follow the data's size, and what they leave each worker to decode."""

import json
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace._recipe.batching import default_batch_size, with_batching_chosen
from headrace._recipe.config import Config
from headrace._recipe.migrate import stored_config

ROWS = 64_000_000


def copies(folder, table, count, **options):
    pq.write_table(table, folder / "0.parquet", **options)
    for copy in range(1, count):
        os.link(folder / "0.parquet", folder / f"{copy}.parquet")
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    values = np.arange(ROWS // 128) % 251
    table = pa.table({"x": values.astype(np.uint8), "y": values % 2 == 0})
    return copies(tmp_path_factory.mktemp("large"), table, 128)


def lanes_of(dataset):
    return dataset.state_dict()["settings"]["lanes"]


def decoded_and_own_rows(dataset):
    batches = iter(dataset)
    native = batches._native
    own = sum(batch.num_rows for batch in batches)
    return native.decoded_rows, own


@pytest.mark.parametrize("rank", [0, 37])
def test_each_of_64_workers_decodes_its_share(large, rank):
    options = {"shuffle": True, "rank": rank, "world_size": 64}
    assert decoded_and_own_rows(hr.Dataset(large, 16384, **options)) == (ROWS // 64, ROWS // 64)
    assert decoded_and_own_rows(hr.Dataset(large, 16384, lanes=8, **options))[0] == ROWS // 8


def test_default_lanes_follow_the_data_and_not_the_workers(large):
    assert lanes_of(hr.Dataset(large, 16384, shuffle=True, threads=1)) == 64
    assert lanes_of(hr.Dataset(large, 16384, shuffle=True, world_size=3, rank=1, threads=9)) == 64
    assert lanes_of(hr.Dataset(large, 1024, shuffle=True)) == 16
    assert lanes_of(hr.Dataset(large / "1?.parquet", 16384, shuffle=True)) == 8


def test_no_more_default_lanes_than_can_keep_their_readers(tmp_path):
    # The dictionary and a page of each lane take over a mebibyte.
    copies(tmp_path, pa.table({"x": np.arange(125_000) * 7919}), 512, compression="none")
    assert lanes_of(hr.Dataset(tmp_path, 16384, shuffle=True)) == 64
    assert lanes_of(hr.Dataset(tmp_path, 16384, shuffle=True, memory_limit="96MiB")) == 16


def test_a_state_keeps_its_lanes(large):
    saved = hr.Dataset(large, 16384, shuffle=True, lanes=8)
    batches = iter(saved)
    next(batches)
    resumed = hr.Dataset(large, 16384, shuffle=True)
    resumed.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    expected = next(batches)["x"]
    for dataset in (pickle.loads(pickle.dumps(resumed)), resumed):
        assert lanes_of(dataset) == 8
        assert np.array_equal(next(iter(dataset))["x"], expected)
    with pytest.raises(hr.CheckpointError, match="lanes=8, but this dataset has lanes=16"):
        hr.Dataset(large, 16384, shuffle=True, lanes=16).load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("rows", "size"),
    [(10, 32), (10**5, 512), (10**6, 4096), (19_999_999, 4096), (2 * 10**7, 8192), (10**12, 65536)],
)
def test_the_default_batch(rows, size):
    assert default_batch_size(rows) == size


def test_a_run_chooses_its_batch_and_lanes(large):
    def chosen(**training):
        features, labels = {"x": {"type": "id", "hash": False}}, {"y": "binary"}
        config = Config(data=str(large), labels=labels, features=features, training=training)
        found = with_batching_chosen(config, ROWS).training
        return found.batch_size, found.lanes

    assert chosen() == (8192, 64)
    assert chosen(batch_size=2048) == (2048, 32)
    assert chosen(lanes=5) == (8192, 5)
    assert chosen(memory_limit="2MiB") == (4096, 8)


def test_a_run_stores_its_lanes(cli, clicks, tmp_path):
    run, data = tmp_path / "run", ["--data", clicks / "test.parquet", "--label", "click"]
    train = ["train", *data, "--batch-size", 500, "--output", run]
    cli(*train, "--epochs", 1, "--set", "training.lanes=3")
    assert "lanes: 3" in (run / "config.yaml").read_text()
    cli(*train, "--epochs", 2, "--resume", "--set", "training.lanes=null")
    assert '"lanes": 3' in (run / "model/checkpoint.json").read_text()
    assert "training.lanes=3, not 4" in cli(
        *train, "--resume", "--set", "training.lanes=4", status=2
    )


def test_a_run_that_stores_no_lanes_had_eight():
    assert stored_config({"training": {"seed": 1}}, 2).training.lanes == 8
