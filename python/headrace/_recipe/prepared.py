"""What ``headrace prepare`` records about its columns, in every file that it writes."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from headrace._data.csv import Csv
from headrace._data.survey import survey
from headrace._errors import DataError, StoreError
from headrace._storage.stores import at_path, is_outage, local_path, open_store, without_secrets

METADATA_KEY = b"headrace.prepared"
VERSION = 1
ITEMS_FOLDER = "items"
FILE_NAME = "part-0.parquet"


class Prepared(NamedTuple):
    version: int
    user: str
    item: str
    time: str
    history: str
    item_columns: list[str]
    """Joined on the item, or on another of these."""
    user_columns: list[str]
    """Joined on the user, or on another of these."""
    event_columns: list[str]
    """All others, but for the user, the item, the time, the history and the label."""
    label: str | None
    items: str | None = None
    """The address of the folder with a row for each item, if it lies beside the data."""

    def metadata(self) -> dict[bytes, bytes]:
        stored = {key: value for key, value in self._asdict().items() if key != "items"}
        return {METADATA_KEY: json.dumps(stored).encode()}


def read_prepared(sources: Sequence[str]) -> Prepared | None:
    """``None`` unless ``headrace prepare`` wrote the first file of each source, all alike.

    Raises ``DataError`` for a source that the loader cannot open, and for a newer format.
    """
    found = [_read_source(source) for source in sources]
    if not found or found[0] is None:
        return None
    if any(each is None or each.metadata() != found[0].metadata() for each in found):
        return None
    return found[0]


def _read_source(source: str) -> Prepared | None:
    files = [file for file in survey(source, Csv(), rows=0).files if file.bytes]
    if not files or files[0].format != "Parquet":
        return None
    name = files[0].name
    if (path := local_path(name)) is not None:
        file = os.path.realpath(path)
        items = str(PurePosixPath(file).parent.parent / ITEMS_FOLDER)
        catalogue = f"{items}/{FILE_NAME}"
    else:
        key = PurePosixPath("/", name.split("/", 3)[3])
        folder = key.parent.parent / ITEMS_FOLDER
        file, items, catalogue = (
            at_path(source, str(x)) for x in (key, folder, folder / FILE_NAME)
        )
    prepared = _read_file(file)
    if prepared is None or _read_file(catalogue) != prepared:
        return prepared
    return prepared._replace(items=items)


def _read_file(address: str) -> Prepared | None:
    """``None`` also if there is no such file."""
    name = without_secrets(address)
    try:
        with _open(address) as stream:
            text = (pq.read_metadata(stream).metadata or {}).get(METADATA_KEY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (pa.ArrowException, OSError) as error:
        kind = StoreError if is_outage(error) else DataError
        raise kind(f"{name} is damaged or cannot be read: {error}") from None
    if text is None:
        return None
    try:
        content: Any = json.loads(text)
        if content["version"] != VERSION:
            raise DataError(
                f"{name} was prepared in format version {content['version']!r}, and this Headrace "
                f"reads version {VERSION}. Upgrade Headrace, or run `headrace prepare` again."
            )
        return TypeAdapter(Prepared).validate_python(content)._replace(items=None)
    except (ValueError, KeyError, TypeError):
        raise DataError(
            f"the metadata {METADATA_KEY.decode()} of {name} is damaged. Run `headrace prepare` "
            "again."
        ) from None


def _open(address: str) -> pa.NativeFile:
    if (path := local_path(address)) is not None:
        return pa.OSFile(bytes(path))
    store, key = open_store(address)
    return store.open_input_file(key)
