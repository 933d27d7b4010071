"""Uvicorn's HTTP connection, with the limits that it lacks: on headers and on slow clients."""

from __future__ import annotations

import math
import time
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from headrace._serve.server.messages import Refusal

_MAX_HEADER_BYTES = 64 << 10
_MAX_PIPELINED = 64


class Connection(HttpToolsProtocol):
    """The server must call ``enforce_timeout`` from time to time."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Each is infinite while the server is not waiting for the client in that way.
        self._sending_since, self._reading_since = time.monotonic(), math.inf
        # Bytes received since the last byte of a body: headers, trailers or empty lines.
        self._header_bytes = 0
        self._has_begun = self._is_in_body = False

    def enforce_timeout(self, seconds: float) -> None:
        now = time.monotonic()
        if self.transport.get_write_buffer_size() == 0:
            self._reading_since = math.inf
        else:
            self._reading_since = min(self._reading_since, now)
        if now - self._reading_since > seconds:
            self.transport.abort()
        elif now - self._sending_since > seconds:
            self._refuse(Refusal(f"the request did not arrive within {seconds:g} seconds.", 408))

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._sending_since = min(self._sending_since, time.monotonic())
        self._header_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, Refusal):
                self._refuse(error.__context__)
            else:
                self._has_begun = True
                self._refuse(Refusal(f"this is not a valid HTTP/1.1 request: {error}."))
        else:
            if self._header_bytes > _MAX_HEADER_BYTES:
                self._refuse(_large_headers())

    def on_message_begin(self) -> None:
        self._sending_since, self._has_begun = time.monotonic(), True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._header_bytes > _MAX_HEADER_BYTES and self._head_size() > _MAX_HEADER_BYTES:
            raise _large_headers()
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise Refusal(f"more than {_MAX_PIPELINED} requests are waiting.", 429)
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._is_in_body = True

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_in_body:
            self._sending_since, self._header_bytes = math.inf, 0
            self._has_begun = self._is_in_body = False
            super().on_message_complete()

    def _head_size(self) -> int:
        return len(self.url) + sum(len(b"%b: %b\r\n" % header) for header in self.headers)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parses the request again as plain HTTP/1.1.

        Java's client offers HTTP/2 by default, and the parser would then drop the body.
        """
        kept = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers):
            self._refuse(Refusal("this server is not a proxy.", 405))
            return
        start = b"%b %b HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"".join([start, *kept, b"\r\n", rest]))

    def _refuse(self, refusal: Refusal) -> None:
        """Closes the connection, and answers first unless that would pass for another answer."""
        if self.transport.is_closing():
            return
        if self._is_in_body:
            may_answer = not self.cycle.response_started and not self.pipeline
        else:
            may_answer = self._has_begun and (self.cycle is None or self.cycle.response_complete)
        if may_answer:
            body, status, headers = refusal.response()
            lines = [*headers, (b"content-length", b"%d" % len(body)), (b"connection", b"close")]
            head = [STATUS_LINE[status], *(b"%b: %b\r\n" % line for line in lines), b"\r\n"]
            self.transport.write(b"".join([*head, body]))
        self.transport.close()


def _large_headers() -> Refusal:
    return Refusal(f"the headers have more than {_MAX_HEADER_BYTES:,} bytes.", 431)
