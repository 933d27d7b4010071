"""Prometheus metrics, summed over all workers."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Mapping
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from headrace._serve.loaded_model import IdCounts
from headrace._serve.server.versions import Versions

_FLUSH_SECONDS = 0.02
_LATENCY_BUCKETS = (*(step * 10**power / 1e5 for power in range(5) for step in (2.5, 5, 10)), 5, 10)


class Metrics:
    """A worker's metrics. Only its event loop may record requests and scores.

    Raising two counters for each column would take longer than scoring a row. So records wait in
    lists for a moment, and are added up together.

    Args:
        folder: With several workers, ``PROMETHEUS_MULTIPROC_DIR``, where each keeps its values.
    """

    def __init__(self, folder: Path | None) -> None:
        self._registry = own = CollectorRegistry()
        self._is_shared = folder is not None
        if folder is not None:
            self._registry = CollectorRegistry()
            MultiProcessCollector(self._registry, str(folder))
        self._requests = Counter(
            "headrace_requests", "Requests answered.", ["route", "status"], registry=own
        )
        self._latency = Histogram(
            "headrace_request_duration_seconds",
            "From a request's headers to its response.",
            ["route"],
            buckets=_LATENCY_BUCKETS,
            registry=own,
        )
        self._rows = Counter("headrace_rows", "Rows scored.", registry=own)
        self._ids = Counter("headrace_ids", "Ids looked up.", ["column"], registry=own)
        self._unknown_ids = Counter(
            "headrace_unknown_ids", "Ids that the model has no row for.", ["column"], registry=own
        )
        self._version = Gauge(
            "headrace_model_version",
            "The oldest version that a worker serves.",
            registry=own,
            multiprocess_mode="livemin",
        )
        self._newest = Gauge(
            "headrace_newest_version",
            "The highest version in the folder, whether or not it opens.",
            registry=own,
            multiprocess_mode="livemax",
        )
        self._pending_requests: list[tuple[str, int, float]] = []
        self._pending_counts: list[Mapping[str, IdCounts]] = []
        self._pending_rows = 0

    def record_versions(self, versions: Versions) -> None:
        self._version.set(int(versions.current.name))
        self._newest.set(versions.newest)

    def record_scores(self, rows: int, counts: Mapping[str, IdCounts]) -> None:
        """They are flushed with the request that is recorded next."""
        self._pending_rows += rows
        self._pending_counts.append(counts)

    def record_request(self, route: str, status: int, seconds: float) -> None:
        if not self._pending_requests:
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._flush)
        self._pending_requests.append((route, status, seconds))

    async def exposition(self) -> bytes:
        """In Prometheus's text format."""
        self._flush()
        if self._is_shared:
            await asyncio.sleep(5 * _FLUSH_SECONDS)  # The other workers flush meanwhile.
        return await asyncio.to_thread(generate_latest, self._registry)

    def _flush(self) -> None:
        latencies = collections.defaultdict(list)
        for route, status, seconds in self._pending_requests:
            latencies[route, status].append(seconds)
        for (route, status), times in latencies.items():
            self._requests.labels(route, status).inc(len(times))
            observe = self._latency.labels(route).observe
            for seconds in times:
                observe(seconds)
        by_column = collections.defaultdict(list)
        for counts in self._pending_counts:
            for column, count in counts.items():
                by_column[column].append(count)
        for column, each in by_column.items():
            ids, unknown = map(sum, zip(*each, strict=True))
            self._ids.labels(column).inc(ids)
            self._unknown_ids.labels(column).inc(unknown)
        self._rows.inc(self._pending_rows)
        self._pending_requests, self._pending_counts, self._pending_rows = [], [], 0
