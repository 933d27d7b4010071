"""``headrace prepare``."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from headrace import _arguments, _core
from headrace._cli.interrupts import interrupted_by
from headrace._cli.prepare_sources import SourceFiles
from headrace._cli.text_options import text_options
from headrace._errors import ConfigError, DataError, Error
from headrace._prepare.database import MIN_BYTES_PER_THREAD
from headrace._prepare.layout import Layout
from headrace._prepare.pipeline import Counts, write_prepared
from headrace._prepare.request import Request, SideTable
from headrace._prepare.timeline import PARTS
from headrace._prepare.times import require_time
from headrace._recipe.fields import loose_name
from headrace._recipe.prepared import FILE_NAME, ITEMS_FOLDER
from headrace._storage.durable import sync
from headrace._storage.interface import Storage, reporting
from headrace._storage.outputs import empty_folder, require_apart
from headrace._storage.storage import LocalStorage
from headrace._storage.stores import redacted

# An object store cannot rename a folder. There, the output is whole once it has `train`.
_FOLDERS = (ITEMS_FOLDER, *reversed(PARTS))
_PORT_OR_PASSWORD = re.compile(r"\d+($|[/&?])|.*@")


def prepare(arguments: Namespace) -> None:
    joins = [_source_and_key(text) for text in arguments.join]
    require_apart(arguments.output, [*arguments.events, *(source for source, _ in joins)])
    storage = empty_folder(arguments.output)
    request = _request(arguments, joins)
    layout = Layout(request)
    with interrupted_by(signal.SIGINT, signal.SIGTERM), _drafted(storage) as (draft, scratch):
        counts = write_prepared(request, layout, draft, scratch)
    rows = ", ".join(f"{count:,} in {part}" for part, count in counts.rows.items())
    print(f"Wrote {sum(counts.rows.values()):,} rows to {storage.name}: {rows}.")
    print(f"Its folder {ITEMS_FOLDER}/ lists the {counts.items:,} items.")
    for note in _notes(request, layout, counts):
        print(note)


def _source_and_key(text: str) -> tuple[str, str]:
    source, _, key = text.rpartition(":")
    is_part_of_uri = key.startswith("//") or ("://" in source and _PORT_OR_PASSWORD.match(key))
    if not source or not key or is_part_of_uri:
        raise ConfigError(
            f"--join {redacted(text)} has no key. Write SOURCE:KEY, such as items.csv:item_id."
        )
    return source, key


def _split(words: Sequence[str]) -> tuple[str, str] | None:
    if list(words) == ["last"]:
        return None
    if len(words) != 2:
        raise ConfigError(
            f"--split takes `last` or two times, not {' '.join(words)}. Put a time with spaces "
            "in quotes."
        )
    for word in words:
        require_time(word)
    return words[0], words[1]


def _request(arguments: Namespace, joins: Sequence[tuple[str, str]]) -> Request:
    split = _split(arguments.split)
    memory_limit = _arguments.size_in_bytes("--memory-limit", arguments.memory_limit)
    if memory_limit < MIN_BYTES_PER_THREAD:
        raise ConfigError(f"--memory-limit must be at least {MIN_BYTES_PER_THREAD >> 20}MiB.")
    keys = {loose_name(name) for name in (arguments.user, arguments.item, *(k for _, k in joins))}
    needed = keys | {loose_name(name) for name in (arguments.time, *arguments.context)}

    csv = text_options(arguments)
    files = [SourceFiles(arguments.events, csv), *(SourceFiles([each], csv) for each, _ in joins)]
    names = [name for each in files for name in each.column_names]
    for name in arguments.ignore:
        if loose_name(name) in needed:
            raise ConfigError(f'"{name}" cannot be ignored, because another option names it.')
        if loose_name(name) not in map(loose_name, names):
            near = _core.suggest(name, names)
            raise DataError(f'no source has a column "{name}" to leave out. {near}')
    ignored = set(map(loose_name, arguments.ignore))
    events, *sides = (
        each.open(keys=keys, named=needed | ignored, ignored=ignored) for each in files
    )
    return Request(
        events=events,
        side_tables=[SideTable(side, key) for side, (_, key) in zip(sides, joins, strict=True)],
        user=arguments.user,
        item=arguments.item,
        time=arguments.time,
        split=split,
        negatives=arguments.negatives,
        context=arguments.context,
        max_history=arguments.max_history,
        seed=arguments.seed,
        memory_limit=memory_limit,
        threads=arguments.threads,
    )


@contextlib.contextmanager
def _drafted(storage: Storage) -> Iterator[tuple[Path, Path]]:
    """A folder that becomes the output unless the block fails, and one for scratch files."""
    folder = Path(os.path.realpath(storage.local))
    with reporting(f"cannot write {storage.name}"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as hidden:
            draft = Path(hidden, "prepared")
            draft.mkdir()
            yield draft, Path(hidden)
            for path in (*draft.rglob("*"), draft):
                sync(path)
            os.replace(draft, folder)
        sync(folder.parent)
    if not isinstance(storage, LocalStorage):
        _send(storage)


def _send(storage: Storage) -> None:
    with storage.claim():
        if storage.names():
            raise ConfigError(f"another job has written {storage.name}. Choose another --output.")
        try:
            storage.send(f"{folder}/{FILE_NAME}" for folder in _FOLDERS)
        except BaseException:
            with contextlib.suppress(Error):
                for folder in reversed(_FOLDERS):
                    storage.remove(folder)
            raise


def _notes(request: Request, layout: Layout, counts: Counts) -> Iterator[str]:
    if counts.without_item_or_time:
        yield f"Events left out for lack of an item or a time: {counts.without_item_or_time:,}."
    if counts.without_user:
        yield f"Events without a user, and so without a history: {counts.without_user:,}."
    if request.split is None and not counts.rows["test"]:
        yield "No user has events at three different times, so none were held out."
    for join, count in counts.unmatched.items():
        if count:
            side = layout.sources[join.key.table].name
            yield f'Values of "{join.on.name}" that {side} lacks, and that get nulls: {count:,}.'
    for column in layout.renamed:
        source = layout.sources[column.table]
        yield f'"{source.schema.names[column.position]}" of {source.name} is "{column.name}".'
    if layout.left_out:
        yield (
            "Left out, as they could tell an event from a sampled row: "
            f"{', '.join(column.name for column in layout.left_out)}. Keep those that do not "
            "depend on the item with --context."
        )
    if counts.without_negatives:
        yield f"Events of users with every item, so no negatives: {counts.without_negatives:,}."
