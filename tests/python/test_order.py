"""The same batches for any number of workers, and exact resumption."""

import itertools
import json
import multiprocessing
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def joined(per_worker):
    return [list(itertools.chain(*step)) for step in zip(*per_worker, strict=True)]


def write_files(folder, sizes, group_rows=1000):
    paths, start = [], 0
    for index, size in enumerate(sizes):
        numbers = range(start, start := start + size)
        columns = {
            "id": pa.array(numbers, pa.int64()),
            "list": [[n] * (n % 3) for n in numbers],
            "text": [str(n) for n in numbers],
        }
        paths.append(folder / f"{index}.parquet")
        pq.write_table(
            pa.table(columns),
            paths[-1],
            row_group_size=group_rows,
            data_page_size=256,
            write_batch_size=16,
        )
    return paths


@given(
    sizes=st.lists(st.sampled_from([0, 5, 90, 110, 600]), min_size=1, max_size=4).filter(any),
    group_rows=st.sampled_from([7, 100, 1000]),
    batch_size=st.sampled_from([3, 8, 50]),
    shuffle=st.booleans(),
    drop_remainder=st.booleans(),
    memory_limit=st.sampled_from([30_000, 2**30]),
    workers=st.tuples(st.integers(2, 9), st.integers(1, 5)),
    stop=st.integers(0, 10),
)
def test_any_workers_and_any_resumption(
    tmp_path, sizes, group_rows, batch_size, workers, stop, **options
):
    paths = write_files(tmp_path, sizes, group_rows)

    def group(size):
        return [
            hr.Dataset(
                paths, batch_size, rank=rank, world_size=size, threads=1 + rank % 3, **options
            )
            for rank in range(size)
        ]

    [one] = group(1)
    batches = list(one)
    first, second = ids(batches), ids(one)
    for batch in batches:
        assert batch["text"].tolist() == [str(n) for n in batch["id"]]
        assert batch["list"].to_list() == [[n] * (n % 3) for n in batch["id"]]
    flat = list(itertools.chain(*first))
    assert len(first) == len(one)
    assert (
        len(set(flat))
        == len(flat)
        == (len(one) * batch_size if options["drop_remainder"] else sum(sizes))
    )
    assert all(len(batch) == batch_size for batch in first[:-1])
    assert options["shuffle"] or flat == list(range(len(flat)))

    slices = [ids(dataset) for dataset in group(workers[0])]
    assert joined(slices) == first
    assert all(np.ptp([len(part) for part in step]) <= 1 for step in zip(*slices, strict=True))

    saver, done = group(workers[0])[-1], stop * len(first) // 10
    list(itertools.islice(saver, done))
    state = json.loads(json.dumps(saver.state_dict()))
    resumed = group(workers[1])
    for dataset in resumed:
        dataset.load_state_dict(state)
    assert joined([ids(dataset.repeat(2)) for dataset in resumed]) == first[done:] + second


def test_sorted_labels_are_mixed(parquet):
    path = parquet({"label": np.arange(400_000) // 200_000}, row_group_size=10_000)
    means = [
        batch["label"].mean() for batch in hr.Dataset(path, 1000, shuffle=True, memory_limit="4MiB")
    ]
    assert np.mean([0.05 < mean < 0.95 for mean in means]) > 0.9


def test_large_shuffled_columns_of_every_width_stay_in_step(parquet):
    ids = np.arange(300_007)
    columns = {name: ids.astype(name) for name in ("int8", "int16", "int32", "int64")}
    batches = list(hr.Dataset(parquet(columns), 9001, shuffle=True))
    found = {name: np.concatenate([batch[name] for batch in batches]) for name in columns}
    np.testing.assert_array_equal(np.sort(found["int64"]), ids)
    for name, values in columns.items():
        np.testing.assert_array_equal(found[name], values[found["int64"]])


@pytest.mark.parametrize("options", [{}, {"rank": 1, "world_size": 3}, {"holdout": 7}])
@pytest.mark.parametrize("mixed", [False, True])
def test_nulls_of_some_lanes_stay_with_their_rows(parquet, options, mixed):
    rows = np.arange(50_000)
    is_null = (rows % 3 == 0) & (rows // 4000 % 4 == 1)
    # Lists are shuffled whole, and single values a lane at a time.
    lists = pa.ListArray.from_arrays(np.arange(len(rows) + 1), rows)
    path = parquet({"x": pa.array(rows + 1, mask=is_null), "row": lists}, row_group_size=7000)
    source = hr.Mix([path, path], [1, 2]) if mixed else path
    for batch in hr.Dataset(source, 1001, shuffle=True, **options):
        found = batch["row"].values
        assert np.array_equal(batch.valid("x"), ~is_null[found])
        assert np.array_equal(batch["x"], np.where(is_null[found], 0, found + 1))


def test_seeds_and_epochs(tmp_path):
    paths = write_files(tmp_path, [300])
    dataset = hr.Dataset(paths, 50, shuffle=True)
    first, second = ids(dataset), ids(dataset)
    assert first != second
    assert first != ids(hr.Dataset(paths, 50, shuffle=True, seed=1))
    dataset.set_epoch(1)
    assert ids(dataset) == second


def test_prefetched_rows_are_not_consumed(parquet):
    path = parquet({"id": np.arange(20_000)})
    dataset, other = (hr.Dataset(path, 256, shuffle=True) for _ in range(2))
    batches = iter(dataset)
    next(batches), next(batches)
    other.load_state_dict(dataset.state_dict())
    assert sum(batch.num_rows for batch in other) == 19_488


def test_a_shuffled_worker_decodes_only_its_share(parquet):
    """Each row group is a lane, and one of them has a value that cannot be read."""
    path = parquet({"id": [*range(79), 300]}, row_group_size=10)
    failed = 0
    for rank in range(4):
        try:
            ids(
                hr.Dataset(
                    path, 16, fields=[hr.Field("id", "int8")], shuffle=True, rank=rank, world_size=4
                )
            )
        except hr.DataError:
            failed += 1
    assert failed == 1


def test_a_state_that_does_not_belong(tmp_path):
    paths = write_files(tmp_path, [10, 20])
    state = hr.Dataset(paths, 4).state_dict()
    for source, batch_size, change, message in [
        (paths[:1], 4, {}, "files have changed"),
        (paths[::-1], 4, {}, "files have changed"),
        (paths, 5, {}, "batch_size"),
        (paths, 4, {"version": 99}, "Upgrade"),
        (paths, 4, {"step": 99}, "damaged"),
    ]:
        with pytest.raises(hr.CheckpointError, match=message):
            hr.Dataset(source, batch_size).load_state_dict(state | change)


def test_another_partition_is_other_data(parquet):
    paths = [parquet({"id": [1]}, f"day={day}/part") for day in range(3)]
    with pytest.raises(hr.CheckpointError, match="files have changed"):
        hr.Dataset(paths[1:], 1).load_state_dict(hr.Dataset(paths[:2], 1).state_dict())


def test_pickling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, [5000])
    dataset = hr.Dataset("*.parquet", 1000, fields=iter(["id"]), shuffle=True, map=dict)
    next(iter(dataset))
    dataset.load_state_dict(dataset.state_dict())
    monkeypatch.chdir("/")
    assert len(pickle.dumps(dataset)) < 2000
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(ids, [dataset]) == ids(dataset)
    table = pa.table({"id": [1, 2]})
    assert ids(pickle.loads(pickle.dumps(hr.Dataset(table, 2)))) == [[1, 2]]
    with pytest.raises(hr.ConfigError, match="map function"):
        pickle.dumps(hr.Dataset(table, 1, map=lambda batch: batch))
    with pytest.raises(hr.ConfigError, match="stream"):
        pickle.dumps(hr.Dataset(table.to_reader(), 1))


def test_repeat_shows_the_boundary():
    dataset = hr.Dataset(pa.table({"id": range(3)}), 2)
    places = [
        (batch.epoch, batch.step, batch.is_last) for batch in itertools.islice(dataset.repeat(), 5)
    ]
    assert places == [(0, 0, False), (0, 1, True), (1, 0, False), (1, 1, True), (2, 0, False)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix(parquet, shuffle):
    large, small = parquet({"id": range(3000)}, row_group_size=200), pa.table({"id": range(-70, 0)})

    def open_mix(**options):
        return hr.Dataset(
            hr.Mix([large, small], [3, 1], rows=2000),
            100,
            shuffle=shuffle,
            memory_limit=100_000,
            **options,
        )

    dataset = open_mix()
    batches = list(dataset.repeat(2))
    values, source = (
        np.concatenate([batch[name] for batch in batches]) for name in ("id", "source")
    )
    assert ((values < 0) == source).all()
    assert sorted(values[source == 0]) == list(range(3000))
    assert np.ptp(np.bincount(values[source == 1] + 70)) <= 2
    assert all(
        8 <= batch["source"].sum() <= 42 if shuffle else batch["source"].sum() == 25
        for batch in batches
    )

    dataset.set_epoch(1)
    list(itertools.islice(dataset, 7))
    workers = [open_mix(rank=rank, world_size=3) for rank in range(3)]
    for worker in workers:
        worker.load_state_dict(dataset.state_dict())
    assert joined(map(ids, workers)) == ids(batches[27:])


def test_batches_bucketed_by_length(parquet):
    lengths = np.random.default_rng(0).integers(0, 100, 4001)
    path = parquet({"id": range(4001), "list": [[0] * n for n in lengths]})
    options = {"shuffle": True, "bucket_by": "list"}
    batches = ids(hr.Dataset(path, 200, **options))
    assert sorted(itertools.chain(*batches)) == list(range(4001))
    assert np.mean([np.ptp(lengths[batch]) for batch in batches]) < 20
    longest = [lengths[batch].max() for batch in batches[:-1]]
    assert longest != sorted(longest)
    assert (
        joined(ids(hr.Dataset(path, 200, rank=r, world_size=3, **options)) for r in range(3))
        == batches
    )
