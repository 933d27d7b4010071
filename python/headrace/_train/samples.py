"""The synthetic sample files that the demo and the manual's examples read."""

from __future__ import annotations

import io

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from headrace._train.synthetic import click_log
from headrace._train.synthetic_events import event_log

_TRAINING_ROWS_PER_VALIDATION_ROW = 5


def sample_files(rows: int, seed: int) -> dict[str, bytes]:
    """The content of each file by its name. ``clicks.parquet`` has ``rows`` rows.

    ``clicks.csv`` holds the same rows without their histories, and ``validation.parquet`` holds
    other rows of the same log.
    """
    log = _with_short_values(_clicks(rows, seed)[0])
    training = log.slice(0, rows)
    events, items = event_log(rows, seed)
    return {
        "clicks.parquet": _parquet(training),
        "validation.parquet": _parquet(log.slice(rows)),
        "clicks.csv": _csv(training.drop_columns("history")),
        "events.csv": _csv(events),
        "items.csv": _csv(items),
    }


def validation_chances(rows: int, seed: int) -> NDArray[np.float64]:
    """The true chance of a click in each row of ``validation.parquet``."""
    return _clicks(rows, seed)[1][rows:]


def _clicks(rows: int, seed: int) -> tuple[pa.Table, NDArray[np.float64]]:
    return click_log(rows + rows // _TRAINING_ROWS_PER_VALIDATION_ROW, seed)


def _with_short_values(log: pa.Table) -> pa.Table:
    """Numbers the users and the items from 1, and rounds the prices to cents."""
    history = log["history"].combine_chunks()
    _, users = np.unique(log["user_id"].to_numpy(), return_inverse=True)
    _, items = np.unique(np.concatenate([log["item_id"], history.values]), return_inverse=True)
    price = log["price"].to_numpy()
    return pa.table(
        {
            "click": log["click"],
            "user_id": users + 1,
            "item_id": items[: len(log)] + 1,
            "site": log["site"],
            "price": pa.array(price.round(2), mask=np.isnan(price)),
            "history": pa.ListArray.from_arrays(history.offsets, items[len(log) :] + 1),
        }
    )


def _parquet(table: pa.Table) -> bytes:
    pq.write_table(table, content := io.BytesIO(), row_group_size=25_000)
    return content.getvalue()


def _csv(table: pa.Table) -> bytes:
    if "price" in table.column_names:
        cents = table["price"].cast(pa.decimal128(9, 2))
        table = table.set_column(table.column_names.index("price"), "price", cents)
    # pyarrow would put the names of the header in quotes.
    content = io.BytesIO()
    content.write(f"{','.join(table.column_names)}\n".encode())
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    pyarrow.csv.write_csv(table, content, options)
    return content.getvalue()
