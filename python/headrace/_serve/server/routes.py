"""The table of all routes, and the handlers of those outside ``/v2``."""

from __future__ import annotations

from headrace._serve.server import inference_protocol
from headrace._serve.server.messages import Refusal, Request, Response, json_response, parse_json
from headrace._serve.server.service import Query, Route, Routes, Service, checked_query
from headrace._serve.server.settings import Limits

_PREDICT_KEYS = frozenset(("rows", "context"))
_PROMETHEUS_TEXT = ((b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),)


def all_routes(name: str) -> Routes:
    """By path, for a model that is served as ``name``."""
    live, ready = Route("health", "GET", _live, True), Route("ready", "GET", _ready, True)
    return {
        "/predict": Route("predict", "POST", _predict),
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


def _parse_predict(request: Request, limits: Limits) -> Query:
    content = parse_json(request.body, "the body")
    if not isinstance(content, dict) or "rows" not in content:
        raise Refusal('the body must be an object such as {"rows": [{"item_id": 7}]}.')
    if not content.keys() <= _PREDICT_KEYS:
        unknown = min(content.keys() - _PREDICT_KEYS)
        raise Refusal(f'the body may have "rows" and "context", but not "{unknown}".')
    return checked_query(content["rows"], content.get("context"), request, limits)


async def _predict(service: Service, request: Request) -> Response:
    scores = await service.score(request, await service.parse(_parse_predict, request))
    lists = {label: values.tolist() for label, values in scores.items()}
    return json_response({"scores": lists, "version": request.version.name})


async def _metrics(service: Service, request: Request) -> Response:
    return Response(await service.metrics.exposition(), headers=_PROMETHEUS_TEXT)


async def _live(service: Service, request: Request) -> Response:
    return json_response({"live": True})


async def _ready(service: Service, request: Request) -> Response:
    if service.is_draining:
        raise Refusal("the server is stopping.", 503)
    return json_response({"name": service.settings.name, "ready": True})
