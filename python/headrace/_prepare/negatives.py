"""Samples items that a user never had."""

from __future__ import annotations

from headrace._prepare.database import Database
from headrace._prepare.timeline import PARTS


def sample_negatives(database: Database, count: int, seed: int) -> None:
    """Creates ``negatives(position, draw, item, id)``, with ``draw`` from 1 to ``count``.

    A draw is a rank among the items that are not the user's, so none is ever rejected, and a user
    who has nearly all items costs no more than another.
    """
    # By the part in which they first occur, so that a part draws from the first slots.
    database.run(
        f"""CREATE TABLE pool AS
        SELECT item, id, coalesce(first_part, {len(PARTS)}) AS first_part,
            row_number() OVER (ORDER BY first_part NULLS LAST, item) - 1 AS slot
        FROM items LEFT JOIN (SELECT item, min(part) AS first_part FROM events GROUP BY item)
        USING (item)"""
    )
    database.run(
        """CREATE TABLE owned AS
        SELECT start, slot, first_part FROM (SELECT DISTINCT start, item FROM events)
        JOIN pool USING (item)"""
    )
    sizes = [database.count(f"pool WHERE first_part <= {part}") for part in range(len(PARTS) + 1)]
    free = ", ".join(
        f"{size} - count(*) FILTER (first_part <= {part}) AS free{part}"
        for part, size in enumerate(sizes)
    )
    database.run(f"CREATE TABLE free AS SELECT start, {free} FROM owned GROUP BY start")
    # The free item of rank r has the slot r + skipped, for the last row whose free_before <= r.
    database.run(
        """CREATE TABLE skips AS
        SELECT start, slot + 1 - skipped AS free_before, max(skipped) AS skipped
        FROM (
            SELECT start, slot, row_number() OVER (PARTITION BY start ORDER BY slot) AS skipped
            FROM owned
        ) GROUP BY ALL"""
    )
    # One draw from each of `count` stretches, all turned by one random offset: every item is as
    # likely as any other, and an event's draws differ if there are enough items.
    low, high = f"(draw - 1) * size // {count}", f"draw * size // {count}"
    within = f"(hash(hash({seed}, position, draw)) >> 1)::BIGINT % greatest({high} - {low}, 1)"
    offset = f"(hash(hash({seed}, position, 0)) >> 1)::BIGINT % size"
    database.run(
        f"""CREATE TABLE draws AS
        SELECT position, draw, start, ({low} + {within} + {offset}) % size AS free_rank
        FROM (
            SELECT position, start,
                coalesce(nullif([free0, free1, free2][part + 1], 0), free3) AS size
            FROM events JOIN free USING (start)
        ), range(1, {count + 1}) AS numbers(draw) WHERE size > 0"""
    )
    database.run(
        """CREATE TABLE negatives AS
        SELECT position, draw, item, id FROM (
            SELECT position, draw, free_rank + coalesce(skipped, 0) AS slot
            FROM draws ASOF LEFT JOIN skips
            ON draws.start = skips.start AND free_rank >= free_before
        ) JOIN pool USING (slot)"""
    )
    database.run("DROP TABLE draws")
