"""The core behind all doors. A door admits a call, fills its body, submits it, and finishes it."""

import asyncio
import re
import time
from collections.abc import Callable
from typing import Any

from opserve.base.errors import OpserveError, Unavailable
from opserve_service.calls.access import Access
from opserve_service.calls.bodies import Body, Budget
from opserve_service.calls.call import Call
from opserve_service.calls.metrics import Metrics
from opserve_service.calls.queue import Queue
from opserve_service.calls.supervisor import Supervisor
from opserve_service.handlers.catalog import Catalog
from opserve_service.handlers.context import Context
from opserve_service.handlers.execute import execute
from opserve_service.handlers.jobs import Job
from opserve_service.log import log
from opserve_service.workers.shared import THRESHOLD

_TICK_SECONDS = 0.02
_SESSION_ID = re.compile(r"(?<=/sessions/)[^/]+")  # a secret
ABANDONED = 499  # nginx's status for a client that has left


class Service:
    def __init__(self, context: Context, access: Access, metrics: Metrics) -> None:
        self.context, self.settings, self.access, self.metrics = context, context.settings, access, metrics
        self.budget = Budget(self.settings.max_queue_bytes)
        self.queue = Queue(self.settings, metrics)
        self.supervisor = Supervisor(self.queue, self._adopt)
        self.draining = False

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Keep the workers until this is cancelled. Raises Unavailable if the first can't start."""
        try:
            await self.supervisor.start()
            on_ready()
            while True:  # one timer for all calls is cheaper than one each
                await asyncio.sleep(_TICK_SECONDS)
                self.queue.tick()
                self.budget.free_idle_memory()
        finally:
            await self.supervisor.stop()
            self.budget.slots.close_idle()

    def _adopt(self, catalog: Catalog) -> None:
        self.context.catalog = catalog

    @property
    def trouble(self) -> str | None:
        """Why it isn't ready, if it isn't."""
        return "draining" if self.draining else self.supervisor.trouble

    def require_ready(self) -> None:
        if trouble := self.trouble:
            raise Unavailable(f"the server isn't ready: {trouble}")

    def render_metrics(self) -> bytes:
        workers = [worker for worker in self.queue.workers if worker.is_reachable]
        return self.metrics.render(self.queue.length, self.budget.held, workers)

    def admit(self, call: Call) -> None:
        """Give the call room for its body or else refuse it, so that no body is read in vain."""
        request, settings = call.request, self.settings
        if (route := request.route) is None:
            return
        try:
            self.access.check(request.key, route.writes)
            if route.runs:
                call.usage = self.metrics.models.usage_of(request.target)
            if request.fault:
                call.refuse(request.fault)
                return
            self.require_ready()
            limit = settings.max_graph_bytes if route.carries_graph else settings.max_call_bytes
            if THRESHOLD < request.length <= limit:
                self.queue.admit()
            call.job = Job(
                route.name, request.name, call.id, request.media_type, request.accept, request.extras
            )
            call.body = Body(self.budget, request.length, limit)
        except OpserveError as error:
            call.refuse(error)

    def submit(self, call: Call) -> None:
        """Answer a call whose body is whole: at once, or later through its `on_change`."""
        assert call.request.route and call.body
        if call.request.route.in_gateway:
            call.answer = execute(self.context, call.job)
            return
        try:
            if not self.queue.workers:  # the last may have gone while the body arrived
                self.require_ready()
            call.body.give_to(call.job)
            self.queue.submit(call)
        except OpserveError as error:
            call.refuse(error)

    def abandon(self, call: Call) -> None:
        """Finish a call whose client has left. A queued one must wait: a worker may have its body."""
        call.abandoned_at, call.on_change = time.monotonic(), lambda: None
        if call.queued_at is None or call.answer:
            self.finish(call)
        else:
            call.on_change = lambda: self.abandon(call) if call.answer else None

    def finish(self, call: Call) -> None:
        if call.body:
            call.body.release()
        request, seconds = call.request, time.monotonic() - call.began
        status = call.answer.status if call.answer and not call.abandoned_at else ABANDONED
        self.metrics.requests.count(request.target[0], status, seconds)
        if usage := call.usage:
            usage.calls += 1
            usage.last_call = time.time()
            if status >= 400:
                usage.errors += 1
                usage.error_seconds += seconds
            else:
                usage.success_seconds += seconds
        writes = request.route and request.route.writes
        if writes:
            self.metrics.models.look_up_anew()
        if self.settings.access_log or writes or (request.route and status >= 400):
            fields: dict[str, Any] = {
                "method": request.method,
                "path": _SESSION_ID.sub("{id}", request.path[:300]),
            }
            log("request", request_id=call.id, **fields, status=status, seconds=round(seconds, 6))
