"""The addresses of object stores. C++ parses them, for the loader and for this module alike."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs

from headrace import _core
from headrace._arguments import StrPath
from headrace._errors import ConfigError, DataError, StoreError

PIECE_BYTES = 8 << 20
# pathlib leaves one slash of the two.
_URI_IN_TEXT = re.compile(
    r"""(?<![A-Za-z0-9+])([A-Za-z0-9+]+):(//?)([^\s"'`\\]*[^\s"'`\\.,:;)\]])"""
)


def _parse(source: str) -> _core.StoreUri | None:
    """``None`` for a local path, which need not be UTF-8."""
    text = os.fsencode(source).decode(errors="replace")
    return _core.StoreUri(text) if _core.is_remote(text) else None


def _parse_exactly(uri: str) -> _core.StoreUri:
    """For an address that will be used, and not just shown."""
    try:
        uri.encode()
    except UnicodeEncodeError:
        raise ConfigError(
            f"the address {without_secrets(uri)} is not UTF-8, as names in a store must be."
        ) from None
    return _core.StoreUri(uri)


def local_path(place: StrPath) -> Path | None:
    """That of a path or a ``file://`` URI; ``None`` for anything in a store."""
    text = os.fspath(place)
    if _parse(text) is not None:
        return None
    if text.startswith("file://"):
        return Path(unquote(text.removeprefix("file://"), errors="surrogateescape"))
    return Path(os.path.expanduser(text))


def redacted(text: str) -> str:
    """Any text, without the secrets of the URIs in it."""

    def replace(found: re.Match[str]) -> str:
        scheme, slashes, rest = found.groups()
        if slashes == "/" and not {"@", "?"} & set(rest):
            return found[0]
        return storable_address(f"{scheme}://{rest}").replace("//", slashes, 1)

    return _URI_IN_TEXT.sub(replace, text)


def without_secrets(source: str) -> str:
    """For messages: a URI without its credentials and options. A local path stays as it is."""
    uri = _parse(source)
    return source if uri is None else uri.without_secrets()


def storable_address(source: str) -> str:
    """For files: a URI without its secrets, but with its endpoint and other harmless options."""
    uri = _parse(source)
    return source if uri is None else uri.for_storing()


def is_outage(error: Exception) -> bool:
    """For an error of one of Arrow's file systems."""
    return _core.is_outage(str(error).encode(errors="replace").decode())


def open_store(source: str) -> tuple[Any, str]:
    """The pyarrow file system of a URI, and the path in it. Raises ``ConfigError``."""
    uri = _parse(source) and _parse_exactly(source)
    try:
        store, root = pyarrow.fs.FileSystem.from_uri(uri.root_for_arrow() if uri else source)
    except (DataError, pa.ArrowException, OSError) as error:
        reason = uri.safe_message(str(error)) if uri else error
        kind = StoreError if is_outage(error) else ConfigError
        raise kind(f"cannot open {without_secrets(source)}: {reason}") from None
    return store, (root.rstrip("/") + (uri.path() if uri else "")).rstrip("/")


def upload(path: Path, store: Any, key: str) -> None:
    with path.open("rb") as file, store.open_output_stream(key, compression=None) as stream:
        stream.upload(file, PIECE_BYTES)


def child_of(place: str, name: str) -> str:
    """The address of something in a folder. A URI keeps its credentials and options."""
    if (path := local_path(place)) is not None:
        return str(path / name)
    return at_path(place, f"{_parse_exactly(place).path().rstrip('/')}/{name}")


def at_path(uri: str, path: str) -> str:
    """Another address in the same store, with the same credentials and options."""
    root, _, options = _parse_exactly(uri).root_for_arrow().partition("/?")
    return root.rstrip("/") + path + (options and f"?{options}")
