"""Every request passes here for its id, its key, its limits and its metrics.

Routes of the table go straight to a worker: FastAPI's router would take longer than a small call does.
The rest go on to FastAPI.
"""

import asyncio
import itertools
import re
import secrets
import time
from typing import Any
from urllib.parse import parse_qsl

from opserve.errors import BadMediaType, MethodNotAllowed, OpserveError, Unavailable, excerpt
from opserve.formats.wire import JSON, MSGPACK
from opserve_service.access import Access
from opserve_service.app import HEALTH_PATHS, answer_through, build_app, is_open
from opserve_service.bodies import Body, Budget
from opserve_service.catalog import Catalog
from opserve_service.exchange import Exchange
from opserve_service.handlers.context import Context
from opserve_service.handlers.execute import execute
from opserve_service.handlers.forms import MULTIPART
from opserve_service.handlers.open_inference import HEADER_LENGTH
from opserve_service.jobs import Job
from opserve_service.log import log
from opserve_service.metrics import Metrics
from opserve_service.routes import Route, allowed_methods, match
from opserve_service.settings import Settings
from opserve_service.workers.queue import Queue
from opserve_service.workers.shared import THRESHOLD
from opserve_service.workers.supervisor import Supervisor

_PASSED_ON = frozenset({b"if-match", b"content-encoding", HEADER_LENGTH.encode()})
_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_CLIENT_GONE = 499


class Gateway:
    def __init__(self, settings: Settings, access: Access) -> None:
        self.settings, self.access = settings, access
        self.context, self.metrics = Context(settings), Metrics()
        self.budget = Budget(settings.max_queue_bytes)
        self.queue = Queue(settings, self.metrics)
        self.supervisor = Supervisor(self.queue, self._adopt)
        self.draining = False
        self.app = build_app(self.metrics, self._require_ready)
        self._tasks: set[asyncio.Task[None]] = set()
        self._ids = map(f"{secrets.token_hex(4)}-%x".__mod__, itertools.count())
        self.metrics.queue_length.set_function(lambda: self.queue.length)
        self.metrics.queue_bytes.set_function(lambda: self.budget.held)
        self.metrics.workers.set_function(lambda: sum(worker.is_reachable for worker in self.queue.workers))

    def _adopt(self, catalog: Catalog) -> None:
        self.context.catalog = catalog

    def _require_ready(self) -> None:
        if trouble := "draining" if self.draining else self.supervisor.trouble:
            raise Unavailable(f"the server isn't ready: {trouble}")

    def identify(self, exchange: Exchange) -> None:
        given = exchange.headers.get(b"x-request-id")
        exchange.request_id = given.decode() if given and _REQUEST_ID.fullmatch(given) else next(self._ids)

    def admit(self, exchange: Exchange) -> None:
        """Judge a request by its head, so that no body is read in vain."""
        path, headers = exchange.path, exchange.headers
        try:
            if path not in HEALTH_PATHS:
                self.access.check_host(headers.get(b"host", b""))
            route, name = match(exchange.method, path)
            exchange.route = route
            if route or not is_open(path):
                self.access.check_key(headers.get(b"authorization", b""), bool(route and route.writes))
            if route:
                self._prepare(exchange, route, name)
        except OpserveError as error:
            exchange.answer = exchange.failure(error)
            if isinstance(error, MethodNotAllowed):
                exchange.answer.headers.append((b"allow", allowed_methods(path).encode()))

    def _prepare(self, exchange: Exchange, route: Route, name: str) -> None:
        self._require_ready()
        accept = JSON if route.is_open_inference else exchange.accept
        extras = _extras(exchange) if exchange.query or not _PASSED_ON.isdisjoint(exchange.headers) else {}
        exchange.job = Job(route.name, name, exchange.request_id, exchange.media_type, accept, extras)
        declared = 0
        if route.body is not None:
            declared = exchange.declared_length
            if declared or b"transfer-encoding" in exchange.headers:
                _check_media_type(route, exchange)
        limit = self.settings.max_graph_bytes if route.carries_graph else self.settings.max_call_bytes
        exchange.body = Body(self.budget, declared, limit)
        if declared > THRESHOLD:
            self.queue.admit()

    def serve(self, exchange: Exchange) -> None:
        """Answer a whole request, at once or through its `resolve`."""
        exchange.is_served = True
        if exchange.route is None or exchange.body is None:
            self._tasks.add(task := asyncio.create_task(answer_through(self.app, exchange)))
            task.add_done_callback(self._tasks.discard)
        elif exchange.route.in_gateway:
            exchange.answer = execute(self.context, exchange.job)
        else:
            try:
                if not self.queue.workers:  # the last may have gone while the body arrived
                    self._require_ready()
                exchange.body.give_to(exchange.job)
                self.queue.submit(exchange)
            except OpserveError as error:
                exchange.refuse(error)

    def finish(self, exchange: Exchange) -> None:
        if exchange.body:
            exchange.body.release()
        route, seconds = exchange.route, time.monotonic() - exchange.began
        status = exchange.answer.status if exchange.answer and not exchange.is_abandoned else _CLIENT_GONE
        self.metrics.requests.count(route.name if route else "other", status, seconds)
        if self.settings.access_log or (route and (status >= 400 or route.writes)):
            fields: dict[str, Any] = {"method": exchange.method, "path": exchange.path[:300]}
            log("request", request_id=exchange.request_id, **fields, status=status, seconds=round(seconds, 6))


def _extras(exchange: Exchange) -> dict[str, str]:
    headers = {name.decode(): exchange.headers[name] for name in _PASSED_ON & exchange.headers.keys()}
    query = {f"?{key}": value for key, value in parse_qsl(exchange.query.decode("latin-1"))}
    return {name: value.decode("latin-1") for name, value in headers.items()} | query


def _check_media_type(route: Route, exchange: Exchange) -> None:
    job = exchange.job
    if route.is_open_inference:
        return  # its clients send no Content-Type
    if job.media_type == MULTIPART and route.name == "put_graph":
        job.extras["content-type"] = exchange.headers[b"content-type"].decode("latin-1")
    elif job.media_type not in (MSGPACK, JSON):
        raise BadMediaType(f"Content-Type must be {MSGPACK} or {JSON}, got {excerpt(job.media_type)}")
    if job.extras.get("content-encoding", "identity") != "identity":
        raise BadMediaType("this route takes no Content-Encoding")
