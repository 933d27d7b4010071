"""One local copy of a store's exports, so that several workers map the same files."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from headrace._errors import CheckpointError, ConfigError
from headrace._recipe.export_chain import EXPORT_FILE, Link, MappedChain, fetched, read_chain
from headrace._recipe.export_folder import MODEL_FILE
from headrace._recipe.export_items import items_file
from headrace._storage.durable import locked
from headrace._storage.interface import reporting


class Mirror:
    """Workers give it the same folder, and the first to need an export fetches it.

    A copy is named by a digest in decimal, since a delta finds its parent among numbered siblings.
    """

    def __init__(self, folder: Path) -> None:
        # The outer folder's lock is shared while copies are in use, and the inner one's is held
        # while they are fetched.
        self._outer, self._copies = folder, folder / "exports"
        self._copies.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def local_copy(self, uri: str, known: MappedChain | None) -> Iterator[str]:
        """A folder to open the export from, with the exports since ``known`` that it builds on."""
        chain = {self._path(link): link for link in read_chain(Link(uri), known)}
        paths, is_fetched = list(chain), False
        try:
            with locked(self._outer, exclusive=False):
                with locked(self._copies, exclusive=True):
                    for path, link in chain.items():
                        if not path.exists():
                            _fetch(link, path)
                is_fetched = True
                yield str(paths[-1])
        except CheckpointError as error:
            if is_fetched:
                # The store may get a sound file in place of a damaged one.
                with locked(self._outer, exclusive=True):
                    _remove(paths)
            message = str(error)
            for path, link in chain.items():
                message = message.replace(str(path), link.name)
            raise type(error)(message) from None
        if not chain[paths[0]].manifest.parent:
            # Mapped files outlast their names. If the lock is taken, its holder tidies up.
            with contextlib.suppress(ConfigError), locked(self._outer, exclusive=True, wait=False):
                _remove([path for path in self._copies.iterdir() if path not in chain])

    def _path(self, link: Link) -> Path:
        content = f"{link.content}{link.manifest.native.text()}".encode()
        return self._copies / str(int.from_bytes(hashlib.sha256(content).digest()[:12], "big"))


def _fetch(link: Link, path: Path) -> None:
    link.storage.fetch(filter(None, [EXPORT_FILE, MODEL_FILE, items_file(link)]))
    with fetched([link]), reporting(f"cannot copy {link.name}"):
        link.storage.local.rename(path)


def _remove(paths: list[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
