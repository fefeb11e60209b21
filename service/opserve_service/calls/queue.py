"""The bounded queue of calls, and how they are bundled and handed to workers."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import filterfalse

from opserve.base.errors import OpserveError, Overloaded, SessionLost, Timeout, Unavailable, WorkerDied
from opserve.wire.messages import Done, Steps
from opserve_service.calls.call import Call
from opserve_service.calls.company import Company
from opserve_service.calls.metrics import Metrics
from opserve_service.handlers.jobs import answer_with
from opserve_service.handlers.live import LOST
from opserve_service.log import log
from opserve_service.settings import Settings
from opserve_service.workers.frames import Answers
from opserve_service.workers.process import WorkerProcess

# Calls that last took less than this are sent ahead to a busy worker, which then never waits for its next.
_QUICK_SECONDS = 0.002
_MOST_SENT_AHEAD = 32
_MOST_TARGETS = 4096
_GRACE_SECONDS = 2  # for a call whose client has left to end by itself, since a new worker takes as long
_LEFT = Unavailable("the client has left")


@dataclass(eq=False, slots=True)
class Bundle:
    """One call, or calls of one target that a worker may run as a batch."""

    target: tuple[str, str]
    calls: list[Call]
    company: Company | None = None  # if it may be a batch
    timer: asyncio.TimerHandle | None = None  # while it waits to fill

    def report(self, progress: Steps) -> None:
        if len(self.calls) == 1:  # of several, nothing says whose it is
            self.calls[0].report(progress)

    def count_run(self, seconds: float, runs: int) -> None:
        began = time.monotonic() - seconds
        for call in self.calls:
            if (usage := call.usage) and call.queued_at:
                usage.queue_seconds += began - call.queued_at
                usage.work_seconds += seconds
                usage.runs, runs = usage.runs + runs, 0


class Queue:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.settings, self.metrics = settings, metrics
        self.workers: list[WorkerProcess] = []
        self.length = 0  # calls that haven't been answered
        self._waiting: deque[Bundle] = deque()
        self._filling: dict[tuple[str, str], Bundle] = {}
        self._quick: set[tuple[str, str]] = set()
        self._batching: dict[tuple[str, str], Company] = {}

    def admit(self) -> None:
        if self.length >= self.settings.max_queue + self.settings.workers:
            raise Overloaded(f"the queue is full, with {self.settings.max_queue:,} calls waiting")

    def submit(self, call: Call) -> None:
        self.admit()
        self.length += 1
        call.queued_at, target = time.monotonic(), call.request.target
        if target in self._batching:
            self._join(call, target)
        else:
            self._waiting.append(Bundle(target, [call]))
        self.dispatch()

    def _join(self, call: Call, target: tuple[str, str]) -> None:
        """A bundle joins the queue when it has waited enough, and goes on filling until it is sent."""
        company, is_new = self._batching[target], target not in self._filling
        if is_new:
            self._filling[target] = Bundle(target, [], company)
        (bundle := self._filling[target]).calls.append(call)
        if len(bundle.calls) >= company.size:
            del self._filling[target]
        if bundle.timer:
            bundle.timer.cancel()
        elif not is_new:
            return
        if (seconds := company.patience(len(bundle.calls), time.monotonic() - bundle.calls[0].began)) > 0:
            bundle.timer = asyncio.get_running_loop().call_later(seconds, self._release, bundle)
        else:
            self._release(bundle)

    def _release(self, bundle: Bundle) -> None:
        bundle.timer = None
        self._waiting.append(bundle)
        self.dispatch()

    def dispatch(self) -> None:
        """In order, but a call that waits for its session's worker doesn't keep the others idle."""
        passed: list[Bundle] = []
        while self._waiting:
            bundle = self._waiting[0]
            holder = bundle.calls[0].request.holder if bundle.calls else None
            workers = self.workers if holder is None else [x for x in self.workers if x.tag == holder]
            if holder is not None and not any(x.is_reachable for x in workers):
                self._lose(self._waiting.popleft().calls[0], SessionLost(LOST))
            elif worker := self._choose(bundle, workers, may_be_busy=not passed):
                self._waiting.popleft()
                if self._filling and self._filling.get(bundle.target) is bundle:
                    del self._filling[bundle.target]
                if bundle.calls:
                    worker.send(bundle, [call.job for call in bundle.calls])
            elif any(x.is_reachable and not x.bundles for x in self.workers):
                passed.append(self._waiting.popleft())
            else:
                break
        if passed:
            self._waiting.extendleft(reversed(passed))

    def _choose(
        self, bundle: Bundle, workers: list[WorkerProcess], may_be_busy: bool
    ) -> WorkerProcess | None:
        best = None
        if bundle.target[0] == "start_session":  # it will stay where it begins
            workers = sorted((x for x in workers if x.is_reachable), key=lambda x: x.session_bytes)[:1]
        for worker in workers:
            if worker.is_reachable and (best is None or len(worker.bundles) < len(best.bundles)):
                best = worker
        if best is None or not best.bundles:
            return best
        quick = may_be_busy and bundle.target in self._quick and best.bundles[-1].target in self._quick
        most = 2 if bundle.company and not bundle.company.is_instant else _MOST_SENT_AHEAD  # so calls gather
        if quick and len(best.bundles) < most and best.elapsed < _QUICK_SECONDS:
            return best
        return None

    def _lose(self, call: Call, error: SessionLost) -> None:
        """Not at once, since a door may be submitting it."""
        is_ending = call.request.method == "DELETE"
        answer = answer_with(Done(), call.request.accept) if is_ending else call.failure(error)
        self.length -= 1
        asyncio.get_running_loop().call_soon(call.resolve, answer)

    def on_answers(self, worker: WorkerProcess, bundle: Bundle, done: Answers) -> None:
        target, good_runs = bundle.target, len(done.batch_sizes)
        for answer in done.answers:
            if answer.batching:
                if (known := self._batching.get(target)) is None or (
                    known.size,
                    known.wait,
                ) != answer.batching:
                    self._batching[target] = Company(*answer.batching)
            elif answer.status != 200:
                good_runs -= 1  # a call that fails has run alone
            elif self._batching:
                self._batching.pop(target, None)
        is_batched = target in self._batching
        if bundle.company:
            filling = self._filling.get(target)
            bundle.company.note(len(bundle.calls), len(filling.calls) if filling else 0, done.seconds)
        if done.seconds >= _QUICK_SECONDS or worker.own_timeout:  # its next may take hours
            self._quick.discard(target)
        else:
            self._quick.add(target)
        if len(self._quick) + len(self._batching) > _MOST_TARGETS:
            self._quick, self._batching = set(), {}
        if is_batched or done.plan_lookups:
            self.metrics.count_work(done, is_batched)
        bundle.count_run(done.seconds, good_runs)
        if done.retire:
            self._put_back(worker)
            worker.retire()
        if self._waiting:
            self.dispatch()
        self.length -= len(bundle.calls)
        for call, answer in zip(bundle.calls, done.answers):  # noqa: B905  (a keyword makes zip slow)
            call.resolve(answer)

    def on_end(self, worker: WorkerProcess, how: str) -> None:
        """Blame the call that was running, and queue again those that were behind it."""
        self.workers.remove(worker)
        seconds = worker.elapsed
        running = worker.bundles.popleft() if worker.bundles else Bundle(("", ""), [])
        self._put_back(worker)
        if worker.killed_for and worker.killed_for is not running:  # that was answered at the last moment
            self._waiting.appendleft(running)
        elif worker.end == "abandoned":
            running.count_run(seconds, 0)
            self._fail(running.calls, _LEFT)
        elif len(running.calls) > 1:  # any of them may be at fault, so each runs again alone
            self._waiting.extendleft(Bundle(running.target, [call]) for call in reversed(running.calls))
        elif running.calls:
            job, limit = running.calls[0].job, worker.own_timeout or self.settings.timeout
            is_of_a_session = running.calls[0].request.holder is not None
            name = "the session is lost" if is_of_a_session else job.name
            error: OpserveError = (SessionLost if is_of_a_session else WorkerDied)(
                f"{name}: the worker {how} during this call"
            )
            if worker.end == "timeout":
                error = Timeout(f"{name}: the call was stopped after the limit of {limit:g} seconds")
            log("call failed", logging.ERROR, request_id=job.request_id, code=error.code, message=str(error))
            running.count_run(seconds, 0)
            self._fail(running.calls, error)
        self._quick.discard(running.target)
        self.dispatch()

    def _put_back(self, worker: WorkerProcess) -> None:
        self._waiting.extendleft(reversed(worker.bundles))
        worker.bundles.clear()

    def _fail(self, calls: list[Call], error: OpserveError) -> None:
        for call in calls:
            self.length -= 1
            call.resolve(call.failure(error))

    def _take_out(self, is_taken: Callable[[Call], bool]) -> list[Call]:
        """Remove and return the matching calls that haven't yet been sent to a worker."""
        taken: list[Call] = []
        for bundle in *self._waiting, *self._filling.values():
            taken += filter(is_taken, bundle.calls)
            bundle.calls = list(filterfalse(is_taken, bundle.calls))
        return taken

    def fail_all(self, error: OpserveError) -> None:
        self._fail(self._take_out(lambda _: True), error)

    def tick(self) -> None:
        """Stop the calls that are overdue or whose clients have left, and keep the others' streams alive."""
        now, bundles = time.monotonic(), [*self._waiting, *self._filling.values()]
        for worker in self.workers:
            bundles += worker.bundles
            if worker.killed_for or not worker.bundles:
                continue
            if worker.elapsed > (worker.own_timeout or self.settings.timeout):
                worker.stop_call("timeout")
            elif all(_is_given_up(call, worker, now) for call in worker.bundles[0].calls):
                worker.stop_call("abandoned")
        for call in [call for bundle in bundles for call in bundle.calls]:
            call.keep_alive(now)
        if abandoned := self._take_out(lambda call: call.abandoned_at is not None):
            self._waiting = deque(b for b in self._waiting if b.calls or self._filling.get(b.target) is b)
            self._fail(abandoned, _LEFT)


def _is_given_up(call: Call, worker: WorkerProcess, now: float) -> bool:
    if worker.session_count:  # stopping it would lose them
        return False
    return call.abandoned_at is not None and now - max(call.abandoned_at, worker.began) > _GRACE_SECONDS
