"""Memory, threads and descriptors, each measured in a process of its own."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

import headrace as hr
from helpers import run_python

MIB = 1 << 20
PROBE = """
    import json, os, sys, time
    import headrace as hr

    def status(name):
        with open("/proc/self/status") as lines:
            return next(int(line.split()[1]) for line in lines if line.startswith(name))

    # The code's own pages are not the dataset's.
    for batch in hr.Dataset(sys.argv[2], 1, shuffle=True):
        pass
    start = status("VmRSS")
"""


def peaks(source, small, limit, epochs=3, batch_size=1000, threads=None):
    """The peak of added memory after each epoch, as a share of the limit."""
    code = f"""{PROBE}
    options = dict(shuffle=True, memory_limit={limit}, threads={threads})
    dataset, peaks = hr.Dataset(sys.argv[1], {batch_size}, **options), []
    for epoch in range({epochs}):
        rows = 0
        for batch in dataset:
            rows += batch.num_rows
            time.sleep(0.1 * (batch.step == 1))
        assert rows == dataset.num_rows
        peaks.append((status("VmHWM") - start) * 1024 / {limit})
    print(json.dumps(peaks))
    """
    return json.loads(run_python(code, source, small))


def rows(count):
    rng = np.random.default_rng(0)
    columns = {f"c{i}": rng.integers(0, 10**12, count) for i in range(20)}
    return pa.table(columns | {"text": pa.array(columns["c0"]).cast(pa.string())})


@pytest.mark.slow
@pytest.mark.parametrize("write", [pq.write_table, pyarrow.orc.write_table, pyarrow.csv.write_csv])
def test_large_files(tmp_path, write):
    (tmp_path / "data").mkdir()
    write(rows(2), tmp_path / "small")
    write(rows(300_000), tmp_path / "data/0")
    for copy in range(1, 6):
        os.link(tmp_path / "data/0", tmp_path / f"data/{copy}")
    first, *_, last = peaks(tmp_path / "data", tmp_path / "small", 64 * MIB)
    assert last < 1.25
    assert last < first + 0.25


def test_many_threads_with_their_own_pools(parquet):
    files = [parquet(rows(300_000), "data/0")]
    for copy in range(1, 8):
        os.link(files[0], files[0].with_name(str(copy)))
    assert peaks(files[0].parent, parquet(rows(2)), 256 * MIB, epochs=2, threads=16)[-1] < 1.25


@pytest.mark.slow
def test_many_small_files(parquet, tmp_path):
    small = parquet(rows(40))
    (tmp_path / "data").mkdir()
    for copy in range(15_000):
        os.link(small, tmp_path / f"data/{copy}.parquet")
    first, last = peaks(tmp_path / "data", small, 64 * MIB, epochs=2)
    assert last < 1.25
    assert last < first + 0.25


def test_dropped_datasets_return_everything(parquet):
    code = f"""{PROBE}
    def usage():
        return status("Threads"), len(os.listdir("/proc/self/fd")), status("VmRSS") >> 10

    for index in range(101):
        next(iter(hr.Dataset(sys.argv[1], 100, shuffle=True)))
        if index == 0:
            before = usage()
    print(json.dumps([now - then for now, then in zip(usage(), before)]))
    """
    threads, descriptors, megabytes = json.loads(
        run_python(code, parquet(rows(50_000)), parquet(rows(2)))
    )
    assert (threads, descriptors) == (0, 0)
    assert megabytes < 16


def test_a_limit_below_one_batch(parquet):
    with pytest.raises(hr.ConfigError, match="batches of 10000 rows need a memory_limit of about"):
        hr.Dataset(parquet(rows(10_000)), 10_000, memory_limit="1MiB")


@pytest.mark.skipif(
    not os.environ.get("HEADRACE_SLOW"), reason="takes minutes; set HEADRACE_SLOW=1"
)
@pytest.mark.parametrize("kind", ["lists", "text"])
def test_a_row_group_beyond_32_bits(parquet, kind):
    length, chunk_rows, chunks = 1024, 2**14, 130
    offsets = np.arange(chunk_rows + 1, dtype=np.int32) * length
    chunk = (
        pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int8))
        if kind == "lists"
        else pa.array([f"{i:01024}" for i in range(chunk_rows)])
    )
    path = parquet({"x": pa.chunked_array([chunk] * chunks)}, row_group_size=2**26)
    assert pq.read_metadata(path).num_row_groups == 1
    assert peaks(path, parquet({"x": chunk[:1]}), 256 * MIB, epochs=1)[0] < 1.25


def test_a_script_ends_while_a_daemon_thread_reads(parquet):
    code = """
import sys, threading, headrace as hr
dataset, reading = hr.Dataset(sys.argv[1], 100_000), threading.Event()
def read():
    while True:
        for _ in dataset:
            reading.set()
threading.Thread(target=read, daemon=True).start()
print(reading.wait())
"""
    assert run_python(code, parquet({"x": range(200_000)})).strip() == "True"


def uneven_rows(kind, short, long, length):
    """Rows of one value, and then rows of `length`, which footers show only as an average."""
    lengths = np.r_[np.ones(short, int), np.full(long, length)]
    if kind == "text":
        indices = (lengths > 1).astype(np.int32)
        values = pa.DictionaryArray.from_arrays(indices, ["a", "b" * 8 * length])
    else:
        values = pa.ListArray.from_arrays(
            np.r_[0, lengths.cumsum()].astype(np.int32), np.repeat(np.arange(len(lengths)), lengths)
        )
    return {"row": np.arange(len(lengths)), "x": values}


@pytest.mark.parametrize("kind", ["lists", "text"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_long_rows_that_sit_together(parquet, kind, shuffle):
    path = parquet(uneven_rows(kind, 500_000, 10_000, 2000), store_schema=False)
    code = f"""{PROBE}
    dataset = hr.Dataset(sys.argv[1], 256, shuffle={shuffle}, memory_limit="64MiB")
    assert sum(batch.num_rows for batch in dataset) == 510_000
    print((status("VmHWM") - start) / 1024)
    """
    assert float(run_python(code, path, parquet(rows(2)))) < 80


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rank": 1, "world_size": 3},
        {"shuffle": True},
        {"shuffle": True, "rank": 1, "world_size": 3, "lanes": 2},
        {"shuffle": True, "bucket_by": "x", "filters": [("row", ">", 1000)]},
    ],
)
def test_blocks_in_parts_give_the_same_batches(parquet, options):
    path = parquet(uneven_rows("lists", 60_000, 2000, 500))
    tight, roomy = (hr.Dataset(path, 64, memory_limit=x, **options) for x in ("3MiB", "1GiB"))
    for step in (0, 955):
        # With the same blocks, the order does not depend on the limit.
        tight.load_state_dict(tight.state_dict() | {"epoch": 0, "step": step})
        roomy.load_state_dict(tight.state_dict() | {"settings": roomy.state_dict()["settings"]})
        for found, expected in zip(tight, roomy, strict=True):
            assert np.array_equal(found["row"], expected["row"])
            assert np.array_equal(found["x"].offsets[0], expected["x"].offsets[0])
            assert np.array_equal(found["x"].values, expected["x"].values)


def test_a_batch_of_long_rows_that_cannot_fit(parquet):
    batches = iter(
        hr.Dataset(parquet(uneven_rows("lists", 64_000, 64, 8000)), 64, memory_limit="4MiB")
    )
    for _ in range(1000):
        next(batches)
    with pytest.raises(hr.DataError, match=r'"x", row 64000: .* memory_limit of about 12 MiB'):
        next(batches)
