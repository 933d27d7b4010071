"""The ASGI application: finds the route, checks the token, reads the body and answers."""

from __future__ import annotations

import hmac
import re
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from headrace._errors import ConfigError, DataError
from headrace._serve.server.body import (
    LARGE_BYTES,
    LargeBodySlots,
    Receive,
    decompress,
    receive_body,
    too_large,
)
from headrace._serve.server.log import log
from headrace._serve.server.messages import Refusal, Request, Response
from headrace._serve.server.service import Route, Routes, Service

_VERSIONED_PATH = re.compile("(/v2/models/[^/]+)/versions/([^/]+)(/[^/]+)?")


class App:
    def __init__(self, service: Service, routes: Routes) -> None:
        self._service, self._routes = service, routes
        self._token, self._max_bytes = service.settings.token, service.settings.limits.body_bytes
        self._slots = LargeBodySlots()

    async def __call__(
        self, scope: Any, receive: Receive, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        started = time.perf_counter()
        headers = dict(scope["headers"])
        route, version = self._find(scope["path"])
        try:
            admitted = self._admit(route, scope["method"], headers)
            # A body in chunks has no declared size, and a compressed one may grow.
            size = int(headers.get(b"content-length", 0))
            if size > self._max_bytes:
                raise too_large(self._max_bytes)
            is_unsized = b"transfer-encoding" in headers or b"content-encoding" in headers
            if size > LARGE_BYTES or is_unsized:
                with self._slots.taken():
                    response = await self._answer(admitted, version, headers, receive)
            else:
                response = await self._answer(admitted, version, headers, receive)
        except Exception as error:
            response = _refusal_for(error).response()
        self._service.metrics.record_request(
            route.name if route else "other", response.status, time.perf_counter() - started
        )
        sent = [*response.headers, (b"content-length", b"%d" % len(response.body))]
        # After a refusal, a client that waited for leave to send its body may or may not send it.
        if self._service.is_draining or (response.status != 200 and b"expect" in headers):
            sent.append((b"connection", b"close"))
        await send({"type": "http.response.start", "status": response.status, "headers": sent})
        await send({"type": "http.response.body", "body": response.body})

    def _find(self, path: str) -> tuple[Route | None, str | None]:
        """The route, and the model's version if the path names one."""
        if route := self._routes.get(path):
            return route, None
        if found := _VERSIONED_PATH.fullmatch(path):
            return self._routes.get(found[1] + (found[3] or "")), found[2]
        return self._routes.get(path.removesuffix("/")), None

    def _admit(self, route: Route | None, method: str, headers: dict[bytes, bytes]) -> Route:
        if self._token is not None and not (route and route.is_public):
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self._token):
                raise Refusal(
                    "this needs the server's token, as the header Authorization: Bearer TOKEN.",
                    401,
                    [(b"www-authenticate", b"Bearer")],
                )
        if route is None:
            raise Refusal(f"there is no such path, only {', '.join(self._routes)}.", 404)
        if method != route.method and (method, route.method) != ("HEAD", "GET"):
            raise Refusal(f"use {route.method} here.", 405, [(b"allow", route.method.encode())])
        return route

    async def _answer(
        self, route: Route, version: str | None, headers: dict[bytes, bytes], receive: Receive
    ) -> Response:
        body = await receive_body(receive, self._max_bytes)
        encoding = headers.get(b"content-encoding", b"identity")
        if encoding != b"identity" and body:
            body = await self._service.in_thread(decompress, body, encoding, self._max_bytes)
        current = self._service.versions.current
        if version is not None and version != current.name:
            raise Refusal(f"only version {current.name} is being served.", 404)
        return await route.handler(self._service, Request(headers, body, current))


def _refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, DataError | ConfigError):
        return Refusal(str(error))
    log(f"A request failed: {''.join(traceback.format_exception(error)).rstrip()}")
    return Refusal("the server failed on this request. Its log says why.", 500)
