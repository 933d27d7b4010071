"""Parquet, ORC and Arrow data give pyarrow's values."""

import contextlib
import datetime
import decimal
import random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr
from helpers import read_all
from reference import assert_same, found

ORC_TYPES = [
    pa.bool_(),
    pa.int8(),
    pa.int16(),
    pa.int32(),
    pa.int64(),
    pa.float32(),
    pa.float64(),
    pa.string(),
    pa.binary(),
    pa.date32(),
    pa.decimal128(9, 2),
    pa.decimal128(18, 0),
]
PARQUET_TYPES = [
    *ORC_TYPES,
    pa.uint8(),
    pa.uint16(),
    pa.uint32(),
    pa.uint64(),
    pa.float16(),
    pa.binary(3),
    pa.large_string(),
    pa.decimal128(30, 5),
    *map(pa.timestamp, ["ms", "us", "ns"]),
    pa.time64("us"),
]
ARROW_TYPES = [
    *PARQUET_TYPES,
    pa.timestamp("s"),
    pa.string_view(),
    pa.binary_view(),
    pa.large_binary(),
    pa.decimal256(50, 3),
    pa.duration("ms"),
    pa.null(),
]


def nested(leaves, lists=(pa.list_,)):
    return st.recursive(
        st.sampled_from(leaves),
        lambda inner: (
            st.builds(lambda make, kind: make(kind), st.sampled_from(lists), inner)
            | st.builds(pa.map_, st.sampled_from([pa.string(), pa.int32()]), inner)
            | st.builds(lambda a, b: pa.struct({"p": a, "q": b}), inner, inner)
        ),
        max_leaves=4,
    )


def random_value(kind, rng, nulls, spread):
    if rng.random() < nulls or pa.types.is_null(kind):
        return None
    if pa.types.is_struct(kind):
        return {field.name: random_value(field.type, rng, nulls, spread) for field in kind}
    if pa.types.is_nested(kind):
        count = kind.list_size if pa.types.is_fixed_size_list(kind) else rng.choice([0, 1, 2, 5])
        if pa.types.is_map(kind):
            return [
                (
                    random_value(kind.key_type, rng, 0, spread),
                    random_value(kind.item_type, rng, nulls, spread),
                )
                for _ in range(count)
            ]
        return [random_value(kind.value_type, rng, nulls, spread) for _ in range(count)]
    number = rng.randrange(-spread, spread)
    if pa.types.is_integer(kind):
        info = np.iinfo(str(kind))
        return (
            rng.choice([info.min, info.max])
            if number % 7 == 0
            else info.min + (number - info.min) % 2**kind.bit_width
        )
    if pa.types.is_floating(kind):
        return np.dtype(f"float{kind.bit_width}").type(number % 2000 / 8)
    if pa.types.is_decimal(kind):
        return decimal.Decimal(number % 10**9 - 5 * 10**8).scaleb(-kind.scale)
    if pa.types.is_temporal(kind):
        return number % 10**5
    if pa.types.is_boolean(kind):
        return number > 0
    text = f"é{number}" * (number % 4)
    return (
        text
        if "string" in str(kind)
        else (b"%03d" % (number % 1000) if kind == pa.binary(3) else text.encode())
    )


@st.composite
def tables(draw, kinds):
    rng = random.Random(draw(st.integers(0, 2**32)))
    rows = draw(st.sampled_from([1, 9, 100, 700]))
    columns = {}
    for index, kind in enumerate(draw(st.lists(kinds, min_size=1, max_size=3))):
        nulls, spread = rng.choice([0, 0.05, 0.4, 0.97]), rng.choice([2, 300, 2**62])
        columns[f"c{index}"] = pa.array(
            [random_value(kind, rng, nulls, spread) for _ in range(rows)], kind
        )
    return pa.table(columns)


batch_sizes = st.sampled_from([1, 7, 64, 1000])
ENCODINGS = {
    "BOOLEAN": ["RLE"],
    "INT32": ["DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"],
    "INT64": ["DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"],
    "FLOAT": ["BYTE_STREAM_SPLIT"],
    "DOUBLE": ["BYTE_STREAM_SPLIT"],
    "BYTE_ARRAY": ["DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"],
    "FIXED_LEN_BYTE_ARRAY": ["DELTA_BYTE_ARRAY", "BYTE_STREAM_SPLIT"],
}


@given(tables(nested(PARQUET_TYPES)), batch_sizes, st.integers(0, 2**32))
def test_parquet(tmp_path, table, batch_size, seed):
    rng, path = random.Random(seed), tmp_path / "data"
    options = {
        "compression": rng.choice(["none", "snappy", "snappy", "gzip", "zstd", "lz4", "brotli"]),
        "data_page_version": rng.choice(["1.0", "2.0"]),
        "data_page_size": rng.choice([64, 1 << 20]),
        "write_batch_size": rng.choice([5, 1024]),
        "row_group_size": rng.choice([33, 1000]),
        "dictionary_pagesize_limit": rng.choice([100, 1 << 20]),
        "write_page_checksum": rng.random() < 0.5,
        "store_decimal_as_integer": rng.random() < 0.5,
    }
    pq.write_table(table, path, **options)
    if rng.random() < 0.5:
        encodings = {
            leaf.path: rng.choice(["PLAIN", *ENCODINGS[leaf.physical_type]])
            for leaf in pq.ParquetFile(path).schema
        }
        pq.write_table(table, path, use_dictionary=False, column_encoding=encodings, **options)
    assert_same(found(path, batch_size), table)
    assert_slices_agree(path, table)


def assert_slices_agree(source, table):
    """A worker skips the rows of the others."""
    mine = [row for row in range(len(table) // 24 * 24) if 8 <= row % 24 < 16]
    columns = found(source, 24, rank=1, world_size=3, drop_remainder=True)
    assert_same(
        columns, pa.concat_tables([table.slice(0, 0), *(table.slice(row, 8) for row in mine[::8])])
    )


@given(tables(nested(ORC_TYPES)), batch_sizes, st.sampled_from(["uncompressed", "zlib", "zstd"]))
def test_orc(tmp_path, table, batch_size, codec):
    pyarrow.orc.write_table(
        table, tmp_path / "data", compression=codec, batch_size=50, stripe_size=1024
    )
    table = pyarrow.orc.read_table(tmp_path / "data")
    assert_same(found(tmp_path / "data", batch_size), table)
    assert_slices_agree(tmp_path / "data", table)


@pytest.mark.slow
@given(
    tables(nested(ARROW_TYPES, [pa.list_, pa.large_list, lambda kind: pa.list_(kind, 2)])),
    batch_sizes,
)
def test_arrow_tables_and_streams(table, batch_size):
    table = pa.concat_tables([table.slice(1), table.slice(0, 5)])
    assert_same(found(table, batch_size), table)
    assert_same(found(table.to_reader(), batch_size), table)
    assert_slices_agree(table, table)


def test_arrow_layouts():
    words = pa.array(["a", None, "b", "b", "a", "c"])
    lists = [[1, 2], None, [], [None], [3], [4, 5]]
    table = pa.table(
        {
            "dictionary": words.dictionary_encode(),
            "null in it": words.dictionary_encode("encode"),
            "runs": pc.run_end_encode(words),
            "view": pa.array(lists, pa.list_view(pa.int8())),
            "large view": pa.array(lists, pa.large_list_view(pa.int8())),
            "union": pa.UnionArray.from_dense(
                pa.array([0, 1, 1, 0, 0, 1], pa.int8()),
                pa.array([0, 0, 1, 1, 2, 2], pa.int32()),
                [pa.array([1, None, 3]), words],
            ),
            "json": pa.array(["1", "{}", None, "2", "3", "4"], pa.json_()),
        }
    ).slice(1)
    assert_same(found(table), table)
    days = pa.array([datetime.date(1969, 12, 31)], pa.date64())
    assert read_all(pa.table({"d": days})) == {"d": days.to_pylist()}


def test_data_frames():
    columns = {"id": [3, 1, 2], "word": ["a", "b", "a"], "list": [[1], [], [2, 3]]}
    assert read_all(pl.DataFrame(columns).cast({"word": pl.Categorical})) == columns
    assert read_all(pd.DataFrame(columns, index=[7, 2, 4])) == columns
    with pytest.raises(hr.DataError, match="DataFrame"):
        hr.Dataset(pd.DataFrame({"mixed": [1, "a"]}), 1)
    with pytest.raises(hr.DataError, match="not a table"):
        hr.Dataset(pa.chunked_array([[1]]), 1)


def test_a_stream_serves_many_epochs_and_reports_its_failure():
    schema = pa.schema({"x": pa.int64()})

    def batches(fail):
        for start in range(0, 200_000, 50_000):
            yield pa.record_batch([np.arange(start, start + 50_000)], schema)
        if fail:
            raise OSError("the query was cancelled")

    dataset = hr.Dataset(
        pa.RecordBatchReader.from_batches(schema, batches(False)), 999, shuffle=True
    )
    for _ in range(2):
        assert (
            np.sort(np.concatenate([batch["x"] for batch in dataset])) == np.arange(200_000)
        ).all()
    with pytest.raises(hr.DataError, match="cancelled"):
        hr.Dataset(pa.RecordBatchReader.from_batches(schema, batches(True)), 1)


@pytest.mark.parametrize("kind", ["parquet", "orc"])
def test_the_formats_own_examples(real_data, kind):
    def read(path):
        if kind == "orc":
            return pyarrow.orc.read_table(path)
        return pq.ParquetFile(path, page_checksum_verification=True).read()

    paths = sorted((real_data / kind).glob(f"*.{kind}"))
    assert len(paths) > 30
    for path in paths:
        print(path.name)
        try:
            table = read(path) if "large_string_map" not in path.name else None
        except (pa.ArrowException, OSError):
            table = None
        if path.name == "int96_from_spark.parquet":
            # It has the year 9999, which pyarrow's nanoseconds wrap around.
            with pytest.raises(hr.DataError, match=r"2932896 days .* not fit datetime64\[ns\]"):
                found(path, 10_000)
        elif table is None:
            with pytest.raises(hr.DataError, match=path.name):
                found(path, 10_000)
        else:
            assert_same(found(path, 10_000), table)


def test_the_same_rows_in_every_format(tmp_path):
    rng = np.random.default_rng(0)
    nulls = rng.random((2, 500)) < 0.2
    table = pa.table(
        {
            "id": rng.integers(-(2**63), 2**63, 500),
            "price": pa.array(rng.random(500), mask=nulls[0]),
            "site": pa.array([f'a,"{x}"\n' for x in range(500)], mask=nulls[1]),
        }
    )
    # The suffixes mislead.
    pq.write_table(table, tmp_path / "a.csv")
    pyarrow.orc.write_table(table.select([2, 0, 1]), tmp_path / "b.parquet")
    pyarrow.csv.write_csv(table.select([1, 2, 0]), tmp_path / "c.orc")
    fields = ["id", "price", hr.Field("site", hash=True)]
    columns = [found(source, fields=fields) for source in [*sorted(tmp_path.iterdir()), table]]
    assert columns[1:] == columns[:1] * 3
    assert_same(found(tmp_path), pa.concat_tables([table] * 3))


@pytest.mark.parametrize("write", [pq.write_table, pyarrow.orc.write_table])
def test_a_file_cut_short(tmp_path, write):
    path = tmp_path / "cut"
    write(pa.table({"x": np.arange(1000)}), path)
    content = path.read_bytes()
    for size in (len(content) - 1, len(content) // 2, 12):
        path.write_bytes(content[:size])
        with pytest.raises(hr.DataError, match="cut"):
            read_all(path)


@pytest.mark.parametrize("content", [b"", b"not a parquet file", b"PAR1", bytes(range(256))])
def test_a_file_that_is_no_data(tmp_path, content):
    (tmp_path / "bad.parquet").write_bytes(content)
    with pytest.raises(hr.DataError, match=r"bad\.parquet"):
        hr.Dataset(tmp_path, 1)


def test_a_wrong_checksum(parquet):
    path = parquet(
        {"x": np.arange(1000)}, compression="none", use_dictionary=False, write_page_checksum=True
    )
    content = bytearray(path.read_bytes())
    content[500] ^= 1
    path.write_bytes(content)
    with pytest.raises(hr.DataError, match=rf'{path.name}, column "x".*checksum'):
        read_all(path)


def test_damage_is_an_error_or_goes_unnoticed_but_never_crashes(parquet):
    rng = random.Random(0)
    kinds = [pa.int64(), pa.string(), pa.list_(pa.list_(pa.float32())), pa.bool_()]
    columns = {
        str(kind): pa.array([random_value(kind, rng, 0.2, 50) for _ in range(200)], kind)
        for kind in kinds
    }
    refused = 0
    for codec, version in [("none", "1.0"), ("snappy", "2.0")]:
        path = parquet(columns, compression=codec, data_page_version=version)
        content = path.read_bytes()
        for _ in range(400):
            damaged = bytearray(content)
            damaged[rng.randrange(len(content))] = rng.randrange(256)
            path.write_bytes(damaged)
            refused += 1
            with contextlib.suppress(hr.Error):
                read_all(path, 100)
                refused -= 1
    assert refused > 50


def test_limits_on_nesting_and_pages(parquet):
    kind, value = pa.int8(), 1
    for _ in range(101):
        kind, value = pa.list_(kind), [value]
    with pytest.raises(hr.DataError, match="nest"):
        hr.Dataset(parquet({"deep": pa.array([value], kind)}, store_schema=False), 1)
    path = parquet(
        {"x": np.zeros(5 << 20)},
        use_dictionary=False,
        data_page_size=1 << 30,
        max_rows_per_page=1 << 30,
        row_group_size=1 << 30,
    )
    with pytest.raises(hr.DataError, match="a page of 40 MiB"):
        read_all(path, memory_limit="16MiB")


def test_levels_in_the_deprecated_encoding(parquet):
    """BIT_PACKED fills each byte from its highest bit."""
    plain = {"compression": "none", "use_dictionary": False, "data_page_version": "1.0"}
    rows = [0, None, 2, 3, None, None, 6, 7]
    path = parquet({"x": pa.array(rows, pa.int32())}, write_statistics=False, **plain)
    values = np.array([0, 2, 3, 6, 7], "<i4").tobytes()
    header, levels = b"\x15\x00\x15\x06\x15\x06", b"\x02\0\0\0\x03\xcd" + values
    content = path.read_bytes()
    assert levels in content
    content = content.replace(header, b"\x15\x00\x15\x08\x15\x06", 1)
    path.write_bytes(content.replace(levels, b"\xb3" + values + bytes(5)))
    assert read_all(path, fields=[hr.Field("x", default=-1)])["x"] == [0, -1, 2, 3, -1, -1, 6, 7]


@pytest.mark.parametrize("compression", ["uncompressed", "zlib", "snappy", "lz4", "zstd"])
def test_no_flipped_bit_in_orc_crashes(tmp_path, compression):
    columns = {"s": ["a", "bb", "a", "ccc"], "l": [[1, 2], [], [3], [4, 5, 6]]}
    path = tmp_path / "a.orc"
    pyarrow.orc.write_table(pa.table(columns), path, compression=compression)
    assert read_all(path) == columns
    good, refused = path.read_bytes(), 0
    for place in range(len(good)):
        path.write_bytes(good[:place] + bytes([good[place] ^ 0x10]) + good[place + 1 :])
        try:
            read_all(path, threads=1)
        except hr.DataError:
            refused += 1
    assert refused > len(good) // 4
