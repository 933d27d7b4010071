"""Requests, responses and refusals, apart from how they travel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from headrace._serve.server.versions import Version

Headers = Sequence[tuple[bytes, bytes]]

_JSON: Headers = ((b"content-type", b"application/json"),)
_MAX_ERROR_CHARACTERS = 1000


class Request(NamedTuple):
    """A whole request, with its body decompressed, and the one model that answers it."""

    headers: dict[bytes, bytes]
    body: bytes
    version: Version


class Response(NamedTuple):
    body: bytes
    status: int = 200
    headers: Headers = _JSON


class Refusal(Exception):
    """Ends a request with an HTTP status and ``{"error": message}``."""

    def __init__(self, message: str, status: int = 400, headers: Headers = ()) -> None:
        super().__init__(message)
        self._status, self._headers = status, headers

    def response(self) -> Response:
        message = str(self)[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
        return Response(to_json({"error": message}), self._status, (*_JSON, *self._headers))


def json_response(content: Any) -> Response:
    return Response(to_json(content, inf_nan_mode="null"))


def parse_json(text: bytes | str, subject: str) -> Any:
    """Keeps integers exact, takes NaN, and refuses more than 200 levels of nesting."""
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        raise Refusal(f"{subject} is not JSON of at most 200 levels: {error}.") from None
