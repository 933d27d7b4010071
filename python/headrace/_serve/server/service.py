"""What a route is, and what its handler may use."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from pydantic_core import to_json

from headrace import _core
from headrace._serve.loaded_model import IdCounts, Recommendations, Scores
from headrace._serve.server.messages import Refusal, Request, Response
from headrace._serve.server.metrics import Metrics
from headrace._serve.server.settings import Limits, Settings
from headrace._serve.server.versions import Versions

T = TypeVar("T")

# Work up to these sizes stays on the event loop: handing it to a thread would take longer.
_INLINE_BYTES = 16 << 10
_INLINE_ROWS = 8
# With fewer threads, one or two large requests would hold up all that are not tiny.
_MIN_THREADS = 4


class Route(NamedTuple):
    """A path's method and handler. ``name`` labels its metrics; a public one needs no token."""

    name: str
    method: str
    handler: Callable[[Service, Request], Awaitable[Response]]
    is_public: bool = False


Routes = Mapping[str, Route]


class Query(NamedTuple):
    """Rows to score, as records or as columns: never a source for ``Predictor`` to open."""

    rows: list[dict[str, Any]] | dict[str, Any]
    size: int
    context: dict[str, Any] | None


def require_few_rows(size: int, limits: Limits) -> None:
    if size > limits.rows:
        raise Refusal(
            f"the request has {size:,} rows, and the limit is {limits.rows:,}. Send fewer at a "
            "time, or start the server with a higher --max-rows.",
            413,
        )


def checked_query(rows: Any, context: Any, request: Request, limits: Limits) -> Query:
    if isinstance(rows, list):
        require_few_rows(size := len(rows), limits)
        for number, row in enumerate(rows):
            if not isinstance(row, dict):
                raise Refusal(f"row {number} must be an object, with a key for each column.")
    elif isinstance(rows, dict):
        for name, column in rows.items():
            if isinstance(column, str | dict) or not hasattr(column, "__len__"):
                raise Refusal(
                    f'column "{name}" must be a list with a value for each row. Give one row as '
                    '{"rows": [{...}]}.'
                )
        require_few_rows(size := max(map(len, rows.values()), default=0), limits)
    else:
        raise Refusal('"rows" must be a list of objects, or an object with a list for each column.')
    if context is not None:
        if not isinstance(context, dict):
            raise Refusal('"context" must be an object, with a key for each column.')
        allowed = limits.context_bytes // max(size, 1)
        if len(request.body) > allowed and len(to_json(context)) > allowed:
            raise Refusal(
                f"for {size:,} rows, the context may have {allowed:,} bytes. Send fewer rows at a "
                "time, or start the server with a higher --max-body-mib.",
                413,
            )
    return Query(rows, size, context)


class Service:
    """A worker's models, metrics and threads.

    Attributes:
        is_draining: Whether the server has been told to stop.
    """

    def __init__(self, settings: Settings, versions: Versions, metrics: Metrics) -> None:
        self.settings, self.versions, self.metrics = settings, versions, metrics
        self.is_draining = False
        threads = _core.default_threads() // (settings.workers * settings.threads)
        self._pool = ThreadPoolExecutor(max(threads, _MIN_THREADS))

    def in_thread(self, function: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)

    async def parse(self, parser: Callable[[Request, Limits], T], request: Request) -> T:
        if len(request.body) <= _INLINE_BYTES:
            return parser(request, self.settings.limits)
        return await self.in_thread(parser, request, self.settings.limits)

    async def score(self, request: Request, query: Query) -> Scores:
        predict = request.version.predictor._predict_counting
        is_tiny = query.size <= _INLINE_ROWS and len(request.body) <= _INLINE_BYTES
        if crosses := request.version.list_crosses:
            await self._require_small_crosses(request, query)
        if is_tiny and not crosses:
            scores, counts = predict(query.rows, query.context)
        else:
            scores, counts = await self.in_thread(predict, query.rows, query.context)
        self.metrics.record_scores(query.size, counts)
        return scores

    async def recommend(
        self, request: Request, query: Query, k: int, *, allow_seen: bool
    ) -> Recommendations:
        model = request.version.predictor._retriever()
        if request.version.list_crosses:
            await self._require_small_crosses(request, query)
        counts: dict[str, IdCounts] = {}
        found = await self.in_thread(
            lambda: model.recommend(query.rows, k, counts, allow_seen=allow_seen)
        )
        self.metrics.record_scores(query.size, counts)
        return found

    async def _require_small_crosses(self, request: Request, query: Query) -> None:
        combinations = await self.in_thread(request.version.list_crosses.most_combinations, *query)
        if combinations > (limit := self.settings.limits.body_bytes):
            raise Refusal(
                f"a cross of lists would have {combinations:,} combinations, and the limit is "
                f"{limit:,}. Send fewer rows or shorter lists.",
                413,
            )
