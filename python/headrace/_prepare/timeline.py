"""Puts each user's events in order, and each event in a part."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headrace._prepare.database import Database
from headrace._prepare.layout import Layout
from headrace._prepare.times import Scale

PARTS = ("train", "validation", "test")
_BATCH_ROWS = 1 << 18


def order_events(
    database: Database, layout: Layout, scale: Scale, split: tuple[int, int] | None
) -> None:
    """Replaces ``s0`` with ``events``, which has the same columns and these:

    - ``position``: counts from 0 by user, time and item, whatever the input's order was.
    - ``item``: as in ``items``.
    - ``start``, ``stop``: the user's strictly earlier events have the positions from ``start`` to
      before ``stop``. So ``start`` also identifies the user.
    - ``part``: an index of ``PARTS``.
    """
    values = ", ".join(column.value for column in layout.columns if column.table == 0)
    # An event without a user becomes a user of its own, who can have no earlier event.
    anonymous = f"(hash({layout.item.key}, {scale.moment}) >> 1)::BIGINT"
    database.run(
        f"""CREATE TABLE ordered AS
        SELECT *,
            row_number() OVER (ORDER BY who, moment, item, contents) - 1 AS position,
            rank() OVER (ORDER BY who, moment) - 1 AS stop,
            dense_rank() OVER (ORDER BY who, moment) AS step
        FROM (
            SELECT s0.*, items.item, coalesce({layout.user.key}, {anonymous}) AS who,
                {scale.moment} AS moment, hash({values}) AS contents
            FROM s0 JOIN items ON items.id = {layout.item.key}
        ) WHERE moment IS NOT NULL"""
    )
    database.run("DROP TABLE s0")
    database.run(
        """CREATE TABLE users AS
        SELECT who, min(position) AS start, min(step) AS first_step, max(step) AS last_step
        FROM ordered GROUP BY who"""
    )
    if split is None:
        part = (
            "CASE WHEN last_step - first_step < 2 THEN 0 ELSE greatest(2 - last_step + step, 0) END"
        )
    else:
        part = f"CASE WHEN moment < {split[0]} THEN 0 WHEN moment < {split[1]} THEN 1 ELSE 2 END"
    database.run(
        f"""CREATE TABLE events AS
        SELECT ordered.* EXCLUDE (who, moment, contents, step), start, ({part})::TINYINT AS part
        FROM ordered JOIN users USING (who)"""
    )
    database.run("DROP TABLE ordered")


def item_sequence(database: Database, path: Path) -> NDArray[np.int32]:
    """The ``item`` at each position, mapped from a new file. A history is a slice of it."""
    with path.open("wb") as file:
        for batch in database.batches("SELECT item FROM events ORDER BY position", _BATCH_ROWS):
            file.write(batch[0].to_numpy())
    return np.memmap(path, np.int32, "r")
