"""Prometheus metrics. No label holds a caller's text."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from opserve_service.calls.models import Models
from opserve_service.handlers.context import Context
from opserve_service.workers.frames import Answers
from opserve_service.workers.process import WorkerProcess

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class _Requests(Collector):
    """Counted in plain lists: the library's own counters take locks, which shows in a small call."""

    def __init__(self) -> None:
        self._statuses: dict[tuple[str, int], int] = defaultdict(int)
        self._buckets: dict[str, list[int]] = defaultdict(lambda: [0] * (len(_SECONDS) + 1))
        self._seconds: dict[str, float] = defaultdict(float)

    def count(self, route: str, status: int, seconds: float) -> None:
        self._statuses[route, status] += 1
        self._buckets[route][bisect.bisect_left(_SECONDS, seconds)] += 1
        self._seconds[route] += seconds

    def collect(self) -> list[Metric]:
        requests = CounterMetricFamily("opserve_requests", "Requests answered.", labels=["route", "status"])
        for (route, status), count in self._statuses.items():
            requests.add_metric([route, str(status)], count)
        latency = HistogramMetricFamily(
            "opserve_request_seconds", "From arrival to answer.", labels=["route"]
        )
        for route, counts in self._buckets.items():
            buckets = zip([*map(str, _SECONDS), "+Inf"], itertools.accumulate(counts), strict=True)
            latency.add_metric([route], list(buckets), self._seconds[route])
        return [requests, latency]


class Metrics:
    def __init__(self, context: Context) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        ours: dict[str, Any] = {"namespace": "opserve", "registry": self._registry}
        self.requests, self.models = _Requests(), Models(context)
        self._registry.register(self.requests)
        self._registry.register(self.models)
        self._queue_length = Gauge("queue_length", "Calls waiting or running.", **ours)
        self._queue_bytes = Gauge("queue_bytes", "Bytes of large bodies being held.", **ours)
        self._workers = Gauge("workers", "Workers that are ready.", **ours)
        self._sessions = Gauge("sessions", "Live sessions.", **ours)
        self._session_bytes = Gauge("session_bytes", "Bytes that they hold.", **ours)
        self.restarts = Counter("worker_restarts", "Workers replaced.", ["reason"], **ours)
        for reason in "crash", "timeout", "abandoned", "memory", "failed_start":
            self.restarts.labels(reason)
        sizes = [2**power for power in range(11)]
        self._batch_size = Histogram(
            "batch_size", "Calls run as one, where batching is on.", buckets=sizes, **ours
        )
        plans = Counter("plan_cache", "Look-ups of a graph's plan.", ["result"], **ours)
        self._hits, self._misses = plans.labels("hit"), plans.labels("miss")

    def render(self, queue_length: int, queue_bytes: int, workers: Sequence[WorkerProcess]) -> bytes:
        self._queue_length.set(queue_length)
        self._queue_bytes.set(queue_bytes)
        self._workers.set(len(workers))
        self._sessions.set(sum(x.session_count for x in workers))
        self._session_bytes.set(sum(x.session_bytes for x in workers))
        return generate_latest(self._registry)

    def count_work(self, done: Answers, batched: bool) -> None:
        if done.plan_lookups:
            self._hits.inc(done.plan_lookups[0])
            self._misses.inc(done.plan_lookups[1])
        for size in done.batch_sizes if batched else ():
            self._batch_size.observe(size)
