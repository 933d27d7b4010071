"""Follows a delta export to those that it builds on, in a local folder or a store."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace import _core
from headrace._arguments import StrPath
from headrace._embedding.embeddings import Embeddings
from headrace._embedding.manifest import MANIFEST, read_manifest
from headrace._embedding.table_files import reading
from headrace._errors import CheckpointError, ConfigError, StoreError
from headrace._storage.interface import Storage
from headrace._storage.sealed import checksum, unseal
from headrace._storage.storage import LocalStorage, open_storage
from headrace._storage.stores import at_path, without_secrets

EXPORT_FILE = "export.json"
TABLES = "tables"
FORMAT = "headrace.export"
VERSION = 2


class Link:
    """One export of a chain. The local copy of one in a store lasts as long as this does.

    Attributes:
        content: That of its export.json.
    """

    def __init__(self, place: StrPath | Storage) -> None:
        self.storage = place if isinstance(place, Storage) else open_storage(place)
        self.name, self.tables = self.storage.name, self.storage.local / TABLES
        where, text = f"{self.name}/{EXPORT_FILE}", self.read(EXPORT_FILE)
        self.content: dict[str, Any] = unseal(where, text, FORMAT, VERSION)
        self.storage.fetch([f"{TABLES}/{MANIFEST}"])
        with _naming([self]):
            self.manifest = read_manifest(self.tables)

    def read(self, name: str) -> bytes:
        if (content := self.storage.read(name)) is None:
            raise CheckpointError(
                f"{self.name}/{name} is missing. Name the --output of `headrace export`."
            )
        return content


@dataclass(frozen=True)
class MappedChain:
    """An export's tables, over those that it builds on.

    Attributes:
        id: That of the export's own save.
        checksum: Of all the chain's manifests. Unlike the id, `headrace tables` changes it.
    """

    embeddings: Embeddings
    id: str
    checksum: str


def read_chain(last: Link, known: MappedChain | None = None) -> list[Link]:
    """Oldest first: from the full export, or from the delta that builds on ``known``."""
    chain = [last]
    while parent := chain[-1].manifest.parent:
        wanted = (parent["id"], chain[-1].content.get("parent"))
        if known is not None and wanted == (known.id, known.checksum):
            break
        if any(link.manifest.id == parent["id"] for link in chain):
            raise CheckpointError(f"{last.name} is among its own parents.")
        chain.append(_find_parent(chain[-1], parent["id"], parent["path"]))
    return chain[::-1]


def map_chain(
    last: Link, known: MappedChain | None = None, threads: int | None = None
) -> MappedChain:
    """Reads only the deltas since ``known``, if the chain leads through that."""
    chain = read_chain(last, known)
    if not chain[0].manifest.parent:
        known = None
    # A mapped file outlasts its name, so the copies of a store's files need not be kept.
    with fetched(chain), reading(last.tables):
        embeddings = Embeddings._mapped(
            last.manifest,
            [link.manifest.native for link in chain],
            parent=None if known is None else known.embeddings,
            threads=threads,
        )
    total = "" if known is None else known.checksum
    for link in chain:
        total = checksum((total + link.manifest.native.text()).encode())
    return MappedChain(embeddings, last.manifest.id, total)


@contextlib.contextmanager
def fetched(chain: Sequence[Link]) -> Iterator[list[Path]]:
    """Local folders with each export's tables."""
    for link in chain:
        link.storage.fetch(f"{TABLES}/{file}" for file in link.manifest.native.part_files())
    with _naming(chain):
        yield [link.tables for link in chain]


def path_to_parent(output: Storage, parent: Link) -> str:
    """From the tables of a delta to those of its parent. Raises ``ConfigError``."""
    if isinstance(output, LocalStorage) == isinstance(parent.storage, LocalStorage):
        path = os.path.relpath(
            f"{_path_of(parent.storage)}/{TABLES}", f"{_path_of(output)}/{TABLES}"
        )
        found = _link_or_none(_beside(output, posixpath.join(TABLES, path, "..")))
        if found is not None and found.manifest.id == parent.manifest.id:
            return path
    raise ConfigError(
        f"a delta in {output.name} could not find its parent {parent.name}: both must be local, or "
        "in one bucket. Copy the parent there first, or leave out --parent."
    )


def relatives(link: Link) -> list[Link]:
    """Its chain, and the chains beside that which share an export with it, folded or not.

    Parents precede deltas.
    """
    found = {_path_of(each.storage): each for each in read_chain(link)}
    places = dict.fromkeys(place for each in found.values() for place in _siblings(each))
    others = {_path_of(each.storage): each for each in filter(None, map(_link_or_none, places))}
    while True:
        family = {each.manifest.id for each in found.values()}
        related = [
            path
            for path, other in others.items()
            if family & {other.manifest.id, other.manifest.parent and other.manifest.parent["id"]}
        ]
        if not related:
            return list(found.values())
        for path in related:
            chain = [others.pop(path)]
            with _unless_damaged():
                chain = read_chain(chain[0])
            for each in chain:
                found.setdefault(_path_of(each.storage), each)


def _find_parent(delta: Link, wanted: str, path: str) -> Link:
    place = _beside(delta.storage, posixpath.join(TABLES, path, ".."))
    try:
        parent = Link(place)
        if parent.manifest.id == wanted:
            return parent
        reason = f"{parent.name} is another export than the one that it was made from."
    except StoreError:
        raise
    except CheckpointError as error:
        reason = str(error).removesuffix(" Name the --output of `headrace export`.")
    # Exports may get their numbers only after they were written, when they move into one folder.
    for version in _siblings(delta):
        if posixpath.basename(without_secrets(version)).isdecimal():
            moved = _link_or_none(version)
            if moved is not None and moved.manifest.id == wanted:
                return moved
    raise CheckpointError(
        f"{delta.name} is a delta without its parent: {reason} Put the parent back, or export in "
        "full."
    )


@contextlib.contextmanager
def _unless_damaged() -> Iterator[None]:
    """Leaves the block at a file that is missing or damaged. A store's outage is still raised."""
    try:
        yield
    except StoreError:
        raise
    except CheckpointError:
        pass


def _link_or_none(place: str) -> Link | None:
    with _unless_damaged():
        return Link(place)
    return None


def _siblings(link: Link) -> list[str]:
    """The addresses of all that is in the export's folder; none if that may not be listed."""
    with _unless_damaged():
        names = open_storage(_beside(link.storage, "..")).names()
        return [_beside(link.storage, f"../{name}") for name in names if not name.startswith(".")]
    return []


def _path_of(storage: Storage) -> str:
    if isinstance(storage, LocalStorage):
        return os.path.realpath(storage.local)
    return "/" + _core.StoreUri(storage.address).path().strip("/")


def _beside(storage: Storage, relative: str) -> str:
    """The address that a relative path leads to. A URI keeps its credentials and options."""
    path = posixpath.normpath(posixpath.join(_path_of(storage), relative))
    if isinstance(storage, LocalStorage):
        return os.path.realpath(path)
    return at_path(storage.address, path)


@contextlib.contextmanager
def _naming(chain: Sequence[Link]) -> Iterator[None]:
    """Lets errors name a store's files, instead of their local copies."""
    try:
        yield
    except CheckpointError as error:
        message = str(error)
        for link in chain:
            if not isinstance(link.storage, LocalStorage):
                message = message.replace(str(link.storage.local), link.name)
        raise type(error)(message) from None
