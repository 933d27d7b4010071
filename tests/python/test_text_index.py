"""The pass over a text file: shared among threads and workers, and made once in a command."""

import csv
import gzip
import io
from functools import cache

import pytest

import headrace as hr
from headrace import _core
from headrace._data import source as sources
from headrace._data.index_cache import caching_text_indexes, current_cache
from helpers import bytes_read, read_all

MIB = 1 << 20
NOTES = {
    "plain": lambda row: "x" * (row % 700),
    "quoted": lambda row: 'a,"b" ' * (row % 120),
    "lines": lambda row: "some\nwords\r\n" * (row % 60),
    # Taken from the wrong line on, these look like good rows, and so mislead a thread.
    "rows in quotes": lambda row: "1,2,3\n" * (row % 7 * 400) if row % 25 == 0 else "x" * 40,
    "long": lambda row: "y\n" * 700_000 if row % 9000 == 4 else "z" * 200,
}
# The fingerprints hold the rows of each piece, which stored states and the data order depend on.
FINGERPRINTS = {
    "plain": "e7d6088dd1abd2f7",
    "quoted": "0823136158743403",
    "lines": "b25bb975df8fbcbe",
    "rows in quotes": "365d5ba7c28cb645",
    "long": "dbacafbec282b35a",
}


@cache
def text_of(kind, rows=20_000):
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\r\n" if kind == "quoted" else "\n")
    writer.writerow(["row", "price", "note"])
    # Only one late row makes the prices fractions.
    writer.writerows(
        [row, 0.5 if row == rows - 900 else row % 9, NOTES[kind](row)] for row in range(rows)
    )
    return out.getvalue().encode()


def written(tmp_path, text, name="data.csv"):
    (tmp_path / name).write_bytes(text)
    return tmp_path / name


def share_of(path, rank, world_size):
    options = _core.DatasetOptions()
    options.rank, options.world_size, options.csv = rank, world_size, hr.Csv()._to_native()
    return _core.index_own_share(sources.to_native(sources.as_mix(path)), options)


@pytest.mark.parametrize("kind", NOTES)
@pytest.mark.parametrize(("threads", "workers"), [(1, 0), (16, 0), (2, 3), (1, 40)])
def test_any_threads_and_workers_find_the_same_pieces(tmp_path, kind, threads, workers):
    path = written(tmp_path, text_of(kind))
    with caching_text_indexes():
        for share in [share_of(path, rank, workers) for rank in range(workers)]:
            current_cache().add_bytes(share)
        dataset = hr.Dataset(path, 20_000, threads=threads)
    assert dataset.state_dict()["data"] == FINGERPRINTS[kind]
    assert [x.dtype for x in dataset.schema.values()] == ["int64", "float64", "str"]
    [batch] = dataset
    assert batch["row"].tolist() == list(range(20_000))
    assert batch["note"].tolist() == list(map(NOTES[kind], range(20_000)))


@pytest.mark.parametrize("kind", ["plain", "lines"])
@pytest.mark.parametrize("workers", [0, 3])
def test_the_first_bad_line_is_reported(tmp_path, kind, workers):
    text = text_of(kind)
    for row in (12_001, 19_001):
        text = text.replace(b"\n%d," % row, b"\n%d,0," % row)
    line = text[: text.index(b"\n12001,")].count(b"\n") + 2
    path = written(tmp_path, text)
    with caching_text_indexes():
        for share in [share_of(path, rank, workers) for rank in range(workers)]:
            current_cache().add_bytes(share)
        with pytest.raises(hr.DataError, match=f"line {line}: it has 4 fields"):
            hr.Dataset(path, 100, threads=8)


def test_each_worker_reads_its_share(tmp_path):
    text = text_of("plain", 140_000)
    path, workers = written(tmp_path, text), 8
    with caching_text_indexes():
        shares = []
        for rank in range(workers):
            with bytes_read() as count:
                shares.append(share_of(path, rank, workers))
            # The first mebibyte tells the layout.
            assert count() < len(text) / workers + 2.2 * MIB
        for share in shares:
            current_cache().add_bytes(share)
        with bytes_read() as count:
            assert hr.Dataset(path, 100).num_rows == 140_000
        assert count() < 1.1 * MIB


@pytest.mark.parametrize("pack", [bytes, lambda text: gzip.compress(text, 0)])
def test_a_file_is_indexed_once_for_all_its_datasets(tmp_path, pack):
    path = written(tmp_path, pack(text_of("plain")))
    size = path.stat().st_size
    with caching_text_indexes():
        with bytes_read() as first:
            hr.Dataset(path, 100)
        with bytes_read() as second:
            hr.Dataset(path, 100, fields=["price"], holdout=10)
        assert size <= first() < 1.05 * size
        assert second() < 1.4 * MIB
        assert read_all(path, 5000, fields=["row"])["row"] == list(range(20_000))


def test_a_command_indexes_once(cli, tmp_path):
    path = written(tmp_path, text_of("plain", 140_000))
    cli("convert", written(tmp_path, b"a\n1\n", "a.csv"), "--output", tmp_path / "a.parquet")
    with bytes_read() as count:
        cli("convert", path, "--output", tmp_path / "out.parquet")
    # One pass finds the rows and types, and the other converts.
    assert count() < 2.2 * path.stat().st_size


def test_the_cache_serves_only_the_same_question(tmp_path):
    path = written(tmp_path, b"a;b;c\n1,5;1.234;7\n2,25;2.345;x\n")
    with caching_text_indexes():
        assert hr.Dataset(path, 1, fields=["a"]).schema["a"].dtype == "float64"
        assert read_all(path) == {"a": [1.5, 2.25], "b": [1234, 2345], "c": ["7", "x"]}
        with pytest.raises(hr.DataError, match="decimal mark"):
            hr.Dataset(path, 1, fields=["b"])
        assert hr.Dataset(path, 1, csv=hr.Csv(null_values=["x"])).schema["c"].dtype == "int64"
        written(tmp_path, b"a;b;c\n1,5;1.234;7\n2,25;2.345;8\n")
        assert read_all(path)["c"] == [7, 8]
