"""The ASGI application. Every request passes here for its id, its key, its limits and its metrics.

Routes of the table go straight to a worker: FastAPI's router would take longer than a small call does.
The rest go on to FastAPI.
"""

import asyncio
import itertools
import logging
import re
import secrets
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl

from starlette.types import Message, Receive, Scope, Send

from opserve.errors import BadMediaType, MethodNotAllowed, OpserveError, Stalled, Unavailable, excerpt
from opserve.formats.wire import JSON, MSGPACK
from opserve_service.access import Access
from opserve_service.app import HEALTH_PATHS, build_app, is_open
from opserve_service.bodies import Bodies, Transfer
from opserve_service.catalog import Catalog
from opserve_service.handlers.context import Context
from opserve_service.handlers.execute import execute
from opserve_service.handlers.forms import MULTIPART
from opserve_service.handlers.open_inference import HEADER_LENGTH
from opserve_service.jobs import Answer, Job, failure
from opserve_service.log import log
from opserve_service.media import negotiate
from opserve_service.metrics import Metrics
from opserve_service.routes import Route, allowed_methods, match
from opserve_service.settings import Settings
from opserve_service.workers.queue import ClientGone, Queue
from opserve_service.workers.shared import THRESHOLD
from opserve_service.workers.supervisor import Supervisor

_PASSED_ON = (b"if-match", b"content-encoding", HEADER_LENGTH.encode())
_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_CLIENT_GONE = 499


class Gateway:
    def __init__(self, settings: Settings, access: Access) -> None:
        self.settings, self.access = settings, access
        self.context, self.metrics, self.bodies = Context(settings), Metrics(), Bodies(settings)
        self.queue = Queue(settings, self.metrics)
        self.supervisor = Supervisor(self.queue, self._adopt)
        self.draining = False
        self.hang_up: Callable[[Any], None] = lambda client: None  # the server knows how
        self._app = build_app(self.metrics, lambda: self.trouble)
        self._ids = map(f"{secrets.token_hex(4)}-{{:x}}".format, itertools.count())
        self.metrics.queue_length.set_function(lambda: self.queue.length)
        self.metrics.queue_bytes.set_function(lambda: self.bodies.held)
        self.metrics.workers.set_function(lambda: sum(worker.is_reachable for worker in self.queue.workers))

    @property
    def trouble(self) -> str | None:
        return "draining" if self.draining else self.supervisor.trouble

    def _adopt(self, catalog: Catalog) -> None:
        self.context.catalog = catalog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, headers, path = time.perf_counter(), dict(scope["headers"]), scope["path"]
        given = headers.get(b"x-request-id")
        request_id = given.decode() if given and _REQUEST_ID.fullmatch(given) else next(self._ids)
        media_type, accept = negotiate(headers.get(b"content-type", b""), headers.get(b"accept", b""))
        transfer, route, status = self.bodies.open(receive, send), None, _CLIENT_GONE
        try:
            try:
                if path not in HEALTH_PATHS:
                    self.access.check_host(headers.get(b"host", b""))
                route, name = match(scope["method"], path)
                if route is not None or not is_open(path):
                    self.access.check_key(headers.get(b"authorization", b""), bool(route and route.writes))
                if route is None:
                    status = await self._through_fastapi(scope, receive, send, request_id)
                    return
                job = Job(route.name, name, request_id, media_type, accept, {})
                answer = await self._answer(route, job, scope, headers, transfer)
            except OpserveError as error:
                answer = failure(error, accept, path.startswith("/v2"))
                if isinstance(error, Stalled):
                    answer.headers.append((b"connection", b"close"))
                if isinstance(error, MethodNotAllowed):
                    answer.headers.append((b"allow", (allowed_methods(path) or "GET").encode()))
            answer.headers.append((b"x-request-id", request_id.encode()))
            await self.bodies.write(transfer, answer)
            status = answer.status
        except ClientGone:
            pass
        except asyncio.CancelledError:
            if not transfer.waiting_since:
                raise
            log("client stalled", logging.WARNING, request_id=request_id)
            self.hang_up(scope["client"])
        finally:
            self.bodies.close(transfer)
            seconds = time.perf_counter() - start
            self.metrics.requests.count(route.name if route else "other", status, seconds)
            if self.settings.access_log or (route and (status >= 400 or route.writes)):
                fields = {"method": scope["method"], "path": path[:300], "status": status}
                log("request", request_id=request_id, **fields, seconds=round(seconds, 6))

    async def _through_fastapi(self, scope: Scope, receive: Receive, send: Send, request_id: str) -> int:
        status = 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        await self._app(scope, receive, send_with_id)
        return status

    async def _answer(
        self, route: Route, job: Job, scope: Scope, headers: dict[bytes, bytes], transfer: Transfer
    ) -> Answer:
        if self.trouble:
            raise Unavailable(f"the server isn't ready: {self.trouble}")
        if not headers.keys().isdisjoint(_PASSED_ON) or scope["query_string"]:
            job.extras = {
                name.decode(): headers[name].decode("latin-1") for name in _PASSED_ON if name in headers
            }
            job.extras |= {
                f"?{key}": value for key, value in parse_qsl(scope["query_string"].decode("latin-1"))
            }
        if route.is_open_inference:
            job.accept = JSON
        if route.body is not None:
            declared = int(headers.get(b"content-length", 0))
            if declared or b"transfer-encoding" in headers:
                _check_media_type(route, job, headers)
            limit = self.settings.max_graph_bytes if route.carries_graph else self.settings.max_call_bytes
            if THRESHOLD < declared <= limit:
                self.queue.admit()  # before the body is read in vain
            await self.bodies.read(transfer, job, declared, limit)
        if route.in_gateway:
            return execute(self.context, job)
        return await self.queue.submit(job, transfer.until_disconnect)


def _check_media_type(route: Route, job: Job, headers: dict[bytes, bytes]) -> None:
    if route.is_open_inference:
        return  # its clients send no Content-Type
    if job.media_type == MULTIPART and route.name == "put_graph":
        job.extras["content-type"] = headers[b"content-type"].decode("latin-1")
    elif job.media_type not in (MSGPACK, JSON):
        raise BadMediaType(f"Content-Type must be {MSGPACK} or {JSON}, got {excerpt(job.media_type)}")
    if job.extras.get("content-encoding", "identity") != "identity":
        raise BadMediaType("this route takes no Content-Encoding")
