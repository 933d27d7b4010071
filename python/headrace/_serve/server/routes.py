"""The table of all routes, and the handlers of those outside ``/v2``."""

from __future__ import annotations

from typing import Any

from pydantic_core import PydanticSerializationError

from headrace._recipe.item_search import checked_k
from headrace._serve.server import inference_protocol
from headrace._serve.server.messages import Refusal, Request, Response, json_response, parse_json
from headrace._serve.server.service import Query, Route, Routes, Service, checked_query
from headrace._serve.server.settings import Limits

_PROMETHEUS_TEXT = ((b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),)


def all_routes(name: str) -> Routes:
    """By path, for a model that is served as ``name``."""
    live, ready = Route("health", "GET", _live, True), Route("ready", "GET", _ready, True)
    return {
        "/predict": Route("predict", "POST", _predict),
        "/recommend": Route("recommend", "POST", _recommend),
        "/metrics": Route("metrics", "GET", _metrics),
        "/health": live,
        "/ready": ready,
        "/v2": Route("metadata", "GET", inference_protocol.server_metadata),
        "/v2/health/live": live,
        "/v2/health/ready": ready,
        f"/v2/models/{name}": Route("metadata", "GET", inference_protocol.model_metadata),
        f"/v2/models/{name}/ready": Route("ready", "GET", _ready),
        f"/v2/models/{name}/infer": Route("infer", "POST", inference_protocol.infer),
    }


def _parse_body(request: Request, *optional: str) -> dict[str, Any]:
    content = parse_json(request.body, "the body")
    if not isinstance(content, dict) or "rows" not in content:
        raise Refusal('the body must be an object such as {"rows": [{"item_id": 7}]}.')
    if unknown := content.keys() - {"rows", *optional}:
        known = '" and "'.join(("rows", *optional))
        raise Refusal(f'the body may have "{known}", but not "{min(unknown)}".')
    return content


def _parse_predict(request: Request, limits: Limits) -> Query:
    content = _parse_body(request, "context")
    return checked_query(content["rows"], content.get("context"), request, limits)


async def _predict(service: Service, request: Request) -> Response:
    scores = await service.score(request, await service.parse(_parse_predict, request))
    lists = {label: values.tolist() for label, values in scores.items()}
    return json_response({"scores": lists, "version": request.version.name})


def _parse_recommend(request: Request, limits: Limits) -> tuple[Query, int, bool]:
    content = _parse_body(request, "k", "allow_seen")
    query = checked_query(content["rows"], None, request, limits)
    k, allow_seen = checked_k(content.get("k", 10)), content.get("allow_seen", False)
    if not isinstance(allow_seen, bool):
        raise Refusal('"allow_seen" must be true or false.')
    if query.size * k > limits.items:
        raise Refusal(
            f"the request asks for {query.size * k:,} items, and the limit is {limits.items:,}. "
            "Send fewer rows at a time, or start the server with a higher --max-rows.",
            413,
        )
    return query, k, allow_seen


async def _recommend(service: Service, request: Request) -> Response:
    query, k, allow_seen = await service.parse(_parse_recommend, request)
    found = await service.recommend(request, query, k, allow_seen=allow_seen)
    try:
        return json_response({**found, "version": request.version.name})
    except PydanticSerializationError:
        raise Refusal(
            "JSON cannot hold this model's items, which are bytes and not text. Train on them as "
            "text, such as hexadecimal."
        ) from None


async def _metrics(service: Service, request: Request) -> Response:
    return Response(await service.metrics.exposition(), headers=_PROMETHEUS_TEXT)


async def _live(service: Service, request: Request) -> Response:
    return json_response({"live": True})


async def _ready(service: Service, request: Request) -> Response:
    if service.is_draining:
        raise Refusal("the server is stopping.", 503)
    return json_response({"name": service.settings.name, "ready": True})
