"""Prometheus metrics. Labels come from fixed sets, never from a caller's names."""

from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from opserve_service.workers.frames import Answers

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "opserve", "registry": self.registry}
        requests = Counter("requests", "Requests answered.", ["route", "status"], **ours)
        latency = Histogram("request_seconds", "From arrival to answer.", ["route"], buckets=_SECONDS, **ours)
        self._series = cache(lambda route, status: (requests.labels(route, status), latency.labels(route)))
        self.queue_length = Gauge("queue_length", "Calls waiting or running.", **ours)
        self.queue_bytes = Gauge("queue_bytes", "Bytes of bodies being held.", **ours)
        self.workers = Gauge("workers", "Workers that are ready.", **ours)
        self.restarts = Counter("worker_restarts", "Workers replaced.", ["reason"], **ours)
        for reason in "crash", "timeout", "failed_start":
            self.restarts.labels(reason)
        sizes = [2**power for power in range(11)]
        self._batch_size = Histogram(
            "batch_size", "Calls run as one, where batching is on.", buckets=sizes, **ours
        )
        plans = Counter("plan_cache", "Look-ups of a graph's plan.", ["result"], **ours)
        self._hits, self._misses = plans.labels("hit"), plans.labels("miss")

    def count_request(self, route: str, status: int, seconds: float) -> None:
        requests, latency = self._series(route, status)
        requests.inc()
        latency.observe(seconds)

    def count_work(self, done: Answers, batched: bool) -> None:
        if done.plan_hits or done.plan_misses:
            self._hits.inc(done.plan_hits)
            self._misses.inc(done.plan_misses)
        for size in done.batch_sizes if batched else ():
            self._batch_size.observe(size)
