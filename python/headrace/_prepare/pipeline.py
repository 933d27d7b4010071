"""The steps from events and side tables to the four folders."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from headrace._errors import ConfigError, DataError
from headrace._prepare.database import Database, scratch_database
from headrace._prepare.joins import count_unmatched, list_items, require_unique_keys
from headrace._prepare.layout import Join, Layout
from headrace._prepare.negatives import sample_negatives
from headrace._prepare.request import Request
from headrace._prepare.staging import stage
from headrace._prepare.timeline import PARTS, item_sequence, order_events
from headrace._prepare.times import Scale, scale_of, split_moments
from headrace._prepare.writer import Writer
from headrace._recipe.prepared import ITEMS_FOLDER
from headrace._train.progress import progress


class Counts(NamedTuple):
    rows: dict[str, int]
    """Of each part, with the sampled ones."""
    items: int
    unmatched: dict[Join, int]
    """The distinct keys that each side table lacks."""
    without_user: int
    without_item_or_time: int
    without_negatives: int


def write_prepared(request: Request, layout: Layout, folder: Path, scratch: Path) -> Counts:
    """Fills the empty ``folder``. The caller removes ``scratch``."""
    with scratch_database(scratch, request.memory_limit, request.threads) as database:
        with progress("Reading", sum(source.rows for source in layout.sources)) as report:
            stage(database, layout, lambda rows: report(rows, None))
        require_unique_keys(database, layout)
        unmatched = {join: count_unmatched(database, layout, join) for join in layout.joins}
        scale = scale_of(database, layout)
        split = split_moments(request.split, scale) if request.split else None
        _require_training_events(database, layout, scale, split)
        given = database.count("s0")
        item_type = list_items(database, layout)
        order_events(database, layout, scale, split)
        events = database.count("events")

        sampled = "events WHERE false"
        if request.negatives:
            sample_negatives(database, request.negatives, request.seed)
            sampled = "events SEMI JOIN (FROM free WHERE free3 > 0) USING (start) WHERE true"
        rows = {
            name: database.count(f"events WHERE part = {part}")
            + request.negatives * database.count(f"{sampled} AND part = {part}")
            for part, name in enumerate(PARTS)
        }

        sequence = item_sequence(database, scratch / "sequence")
        writer = Writer(database, layout, item_type, sequence, request.max_history)
        writer.write_items(folder / ITEMS_FOLDER)
        _write_parts(writer, folder, request.seed, sum(rows.values()))
        return Counts(
            rows=rows,
            items=database.count("items"),
            unmatched=unmatched,
            without_user=database.count(f"events WHERE {layout.user.key} IS NULL"),
            without_item_or_time=given - events,
            without_negatives=events - database.count(sampled) if request.negatives else 0,
        )


def _write_parts(writer: Writer, folder: Path, seed: int, total_rows: int) -> None:
    done = 0

    def advance(rows: int) -> None:
        nonlocal done
        report(done := done + rows, None)

    with progress("Writing", total_rows) as report:
        for part, name in enumerate(PARTS):
            writer.write_part(folder / name, part, seed, advance)


def _require_training_events(
    database: Database, layout: Layout, scale: Scale, split: tuple[int, int] | None
) -> None:
    events = layout.sources[0].name
    [earliest] = database.row(
        f"SELECT min({scale.moment}) FROM s0 WHERE {layout.item.key} IS NOT NULL"
    )
    if earliest is None:
        raise DataError(
            f'{events} has no row with both "{layout.item.name}" and "{layout.time.name}".'
        )
    if split is not None and earliest >= split[0]:
        raise ConfigError(
            f"{events} has no event before the first time of --split, so there would be nothing "
            "to train on. Split later."
        )
