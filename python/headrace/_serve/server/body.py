"""Receives and decompresses request bodies, within the limits."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from headrace._serve.server.messages import Refusal

Receive = Callable[[], Awaitable[Any]]

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
# A body above this size needs one of the slots, so that many of them cannot exhaust memory.
LARGE_BYTES = 256 << 10
_LARGE_BODY_SLOTS = 64


class LargeBodySlots:
    """Counts the large bodies that a worker holds. Only its event loop may use it."""

    def __init__(self) -> None:
        self._free = _LARGE_BODY_SLOTS

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        if self._free == 0:
            raise Refusal(
                f"{_LARGE_BODY_SLOTS} large requests are in progress. Try again shortly.",
                503,
                [(b"retry-after", b"1")],
            )
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1


def too_large(limit: int, subject: str = "the body") -> Refusal:
    return Refusal(
        f"{subject} has more than {limit:,} bytes. Send fewer rows at a time, or start the server "
        "with a higher --max-body-mib.",
        413,
    )


async def receive_body(receive: Receive, limit: int) -> bytes:
    pieces, size = [], 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise Refusal("the connection ended before the body did.", 408)
        pieces.append(message["body"])
        size += len(message["body"])
        if size > limit:
            raise too_large(limit)
        if not message["more_body"]:
            return b"".join(pieces)


def decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding.lower() not in (b"gzip", b"deflate"):
        raise Refusal("the Content-Encoding must be gzip or deflate, or be left out.", 415)
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise Refusal(f"the body is not compressed as Content-Encoding says: {error}.") from None
    if len(plain) > limit:
        raise too_large(limit, "the decompressed body")
    if not stream.eof or stream.unused_data:
        raise Refusal("the body must be exactly one whole compressed stream.")
    return plain
