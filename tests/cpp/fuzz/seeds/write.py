"""Writes the synthetic Parquet and ORC files that the fuzzer starts from, beside this script."""

from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq

HERE = Path(__file__).parent
INTEGERS = pa.array([3, None, -7, 2**40] * 5)
TEXT = pa.array(["a", None, "1,2", ""] * 5)
FLAT = {"a": INTEGERS, "b": TEXT}
LISTS = {
    "a": pa.array([[1, None], None, [], [4]] * 5),
    "b": pa.array([[["x"], None, []], None, [["y", None]], []] * 5),
}
NUMBERS = {
    "a": pa.array([Decimal("1.25"), None] * 4, pa.decimal128(20, 2)),
    "b": pa.array([1.5, None] * 4).cast(pa.float16()),
    "c": pa.array([True, None] * 4),
}
TIMES = {
    "a": pa.array([datetime(2026, 1, 2, 3), None] * 4),
    "b": pa.array([date(2026, 1, 2), None] * 4),
    "c": pa.array([Decimal(7), None] * 4, pa.decimal128(5, 0)),
}
STRUCTS = {
    "a": pa.array([[("k", 1)], None] * 4, pa.map_(pa.string(), pa.uint8())),
    "b": pa.array([{"x": 1.5}, None] * 4),
}


def write(name: str, columns: dict[str, pa.Array], **options: object) -> None:
    small = {"compression": "none", "write_statistics": False, "store_schema": False}
    pq.write_table(pa.table(columns), HERE / f"{name}.parquet", **small | options)


write("dictionary", FLAT, compression="snappy", row_group_size=12)
write("plain", FLAT, use_dictionary=False, data_page_size=1, write_batch_size=8)
write(
    "delta",
    FLAT,
    use_dictionary=False,
    column_encoding={"a": "DELTA_BINARY_PACKED", "b": "DELTA_BYTE_ARRAY"},
)
write("lists", LISTS)
write("lists_v2", LISTS, data_page_version="2.0", data_page_size=1, write_batch_size=16)
write("numbers", NUMBERS, use_dictionary=False)
write("times", TIMES, use_deprecated_int96_timestamps=True, store_decimal_as_integer=True)
write("structs", STRUCTS)
for codec in ("uncompressed", "zlib", "zstd"):
    pyarrow.orc.write_table(
        pa.table(FLAT), HERE / f"{codec}.orc", compression=codec, row_index_stride=8
    )
