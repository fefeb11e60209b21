"""The bounded queue of calls, and how they are bundled and handed to workers."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from opserve.errors import OpserveError, Overloaded, Timeout, WorkerDied
from opserve_service.jobs import Answer, Job
from opserve_service.log import log
from opserve_service.metrics import Metrics
from opserve_service.settings import Settings
from opserve_service.workers.frames import Answers
from opserve_service.workers.process import WorkerProcess

# Calls that last took less than this are sent ahead to a busy worker, which then never waits for its next.
_QUICK_SECONDS = 0.002
_MOST_SENT_AHEAD = 32
_MOST_TARGETS = 4096


class ClientGone(Exception):
    """Nobody is waiting for the answer any more."""


@dataclass(eq=False, slots=True)
class Ticket:
    job: Job
    answer: "asyncio.Future[Answer]"
    until_disconnect: Callable[[], Awaitable[Any]]
    watcher: "asyncio.Future[Any] | None" = None


@dataclass(eq=False, slots=True)
class Bundle:
    """One call, or calls of one target that a worker may run as a batch."""

    target: tuple[str, str]
    tickets: list[Ticket] = field(default_factory=list)
    timer: asyncio.TimerHandle | None = None  # while it waits to fill

    @property
    def jobs(self) -> list[Job]:
        return [ticket.job for ticket in self.tickets]


class Queue:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.settings, self.metrics = settings, metrics
        self.workers: list[WorkerProcess] = []
        self.length = 0  # calls that haven't been answered
        self._waiting: deque[Bundle] = deque()
        self._filling: dict[tuple[str, str], Bundle] = {}
        self._quick: set[tuple[str, str]] = set()
        self._batching: dict[tuple[str, str], tuple[int, float]] = {}

    def admit(self) -> None:
        if self.length >= self.settings.max_queue + self.settings.workers:
            raise Overloaded(f"the queue is full, with {self.settings.max_queue:,} calls waiting")

    async def submit(self, job: Job, until_disconnect: Callable[[], Awaitable[Any]]) -> Answer:
        self.admit()
        loop, target = asyncio.get_running_loop(), (job.route, job.name)
        ticket = Ticket(job, loop.create_future(), until_disconnect)
        if target in self._batching:
            self._join(ticket, target, loop)
        else:
            self._waiting.append(Bundle(target, [ticket]))
        self.dispatch()
        self.length += 1
        try:
            return await ticket.answer
        finally:
            self.length -= 1
            if ticket.watcher:
                ticket.watcher.cancel()

    def _join(self, ticket: Ticket, target: tuple[str, str], loop: asyncio.AbstractEventLoop) -> None:
        """A bundle joins the queue when it is full or has waited, and goes on filling until it is sent."""
        size, wait = self._batching[target]
        if (bundle := self._filling.get(target)) is None:
            bundle = self._filling[target] = Bundle(target)
            bundle.timer = loop.call_later(wait, self._release, bundle)
        bundle.tickets.append(ticket)
        if len(bundle.tickets) >= size:
            del self._filling[target]
            self._release(bundle)

    def _release(self, bundle: Bundle) -> None:
        if bundle.timer:
            bundle.timer.cancel()
            bundle.timer = None
            self._waiting.append(bundle)
            self.dispatch()

    def dispatch(self) -> None:
        while self._waiting and (worker := self._choose(self._waiting[0])):
            bundle = self._waiting.popleft()
            if self._filling.get(bundle.target) is bundle:
                del self._filling[bundle.target]
            if bundle.tickets:
                worker.send(bundle)

    def _choose(self, bundle: Bundle) -> WorkerProcess | None:
        best = None
        for worker in self.workers:
            if worker.is_reachable and (best is None or len(worker.bundles) < len(best.bundles)):
                best = worker
        if best is None or not best.bundles:
            return best
        quick = bundle.target in self._quick and best.bundles[-1].target in self._quick
        return (
            best if quick and len(best.bundles) < _MOST_SENT_AHEAD and best.elapsed < _QUICK_SECONDS else None
        )

    def on_answers(self, worker: WorkerProcess, bundle: Bundle, done: Answers) -> None:
        target = bundle.target
        for ticket, answer in zip(bundle.tickets, done.answers, strict=True):
            if not ticket.answer.done():
                ticket.answer.set_result(answer)
            if answer.batching:
                self._batching[target] = answer.batching
            elif answer.status == 200:
                self._batching.pop(target, None)
        if len(self._quick) + len(self._batching) > _MOST_TARGETS:
            self._quick, self._batching = set(), {}
        if done.seconds < _QUICK_SECONDS and target not in self._batching:
            self._quick.add(target)
        else:
            self._quick.discard(target)
        self.metrics.count_work(done, target in self._batching)
        if done.retire:
            worker.retired = True
            self._put_back(worker)
        self.dispatch()

    def on_end(self, worker: WorkerProcess, how: str) -> None:
        """Blame the call that was running, and queue again those that were behind it."""
        self.workers.remove(worker)
        running = worker.bundles.popleft() if worker.bundles else Bundle(("", ""))
        self._put_back(worker)
        if len(running.tickets) > 1 or running is not worker.overdue is not None:
            # In a batch any call may be at fault, so each runs again alone. So does one that only
            # began after the overdue call had, at the last moment, been answered.
            self._waiting.extendleft(Bundle(running.target, [ticket]) for ticket in reversed(running.tickets))
        elif running.tickets:
            job, limit = running.tickets[0].job, self.settings.timeout
            error: OpserveError = WorkerDied(f"{job.name}: the worker {how} during this call")
            if worker.overdue:
                error = Timeout(f"{job.name}: the call was stopped after the limit of {limit:g} seconds")
            log("call failed", logging.ERROR, request_id=job.request_id, code=error.code, message=str(error))
            self._fail(running, error)
        self._quick.discard(running.target)
        self.dispatch()

    def _put_back(self, worker: WorkerProcess) -> None:
        self._waiting.extendleft(reversed(worker.bundles))
        worker.bundles.clear()

    def _fail(self, bundle: Bundle, error: Exception) -> None:
        for ticket in bundle.tickets:
            if not ticket.answer.done():
                ticket.answer.set_exception(error)
        bundle.tickets = []

    def fail_all(self, error: OpserveError) -> None:
        for bundle in *self._waiting, *self._filling.values():
            self._fail(bundle, error)

    def tick(self) -> None:
        """Stop calls that are overdue, and drop those whose clients have left.

        Watching for a disconnect takes a task, so only calls that are still waiting by now get one.
        """
        for worker in self.workers:
            if worker.elapsed > self.settings.timeout and not worker.overdue:
                worker.overdue = worker.bundles[0]
                worker.kill()
        for bundle in self._waiting:
            for ticket in list(bundle.tickets):
                if ticket.watcher is None:
                    ticket.watcher = asyncio.ensure_future(ticket.until_disconnect())
                elif ticket.watcher.done():
                    bundle.tickets.remove(ticket)
                    self._fail(Bundle(bundle.target, [ticket]), ClientGone())
        if any(not bundle.tickets for bundle in self._waiting):
            self._waiting = deque(b for b in self._waiting if b.tickets or self._filling.get(b.target) is b)
