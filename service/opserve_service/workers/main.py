"""A worker process: load the plugins, then answer one bundle of jobs after another."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import msgspec

from opserve.api.warm import warm_up
from opserve.base.errors import Unavailable
from opserve.base.limits import limits
from opserve.base.progress import reporting
from opserve.execution.plan_cache import plan_cache_counts
from opserve.kernels.cpu import compiler
from opserve.operators.plugins import load_plugins
from opserve.operators.registry import Origins, registry
from opserve_service.handlers.batching import execute_together
from opserve_service.handlers.catalog import Catalog
from opserve_service.handlers.context import Context
from opserve_service.handlers.execute import execute
from opserve_service.handlers.jobs import Job
from opserve_service.handlers.readiness import prepare_stored
from opserve_service.log import log, start_logging
from opserve_service.settings import Settings
from opserve_service.store import folder
from opserve_service.workers import frames, host
from opserve_service.workers.shared import THRESHOLD, Attachments
from opserve_service.workers.throttle import Throttle

# Of compiling, so much doesn't count against --timeout. Kernels are cached, so a retry gets further.
_FREE_COMPILING_SECONDS = 10


class Worker:
    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.incoming = connection, connection.makefile("rb", 1 << 17)
        self.attachments = Attachments()
        self.pauses = 0
        self.compiling_seconds = 0.0  # of the current call
        self.throttle: Throttle | None = None  # from the current call's first progress on
        self.sending = threading.Lock()  # a plugin's own threads may report progress

    def receive(self) -> bytes:
        """The next frame, or nothing once the server has hung up."""
        return self.incoming.read(int.from_bytes(self.incoming.read(frames.HEADER)))

    def send(self, message: frames.FromWorker) -> None:
        with self.sending:
            self.connection.sendall(frames.frame(message))

    def report_progress(self, done: float, total: float | None) -> None:
        throttle = self.throttle = self.throttle or Throttle()
        if steps := throttle.passes(done, total):
            self.send(frames.Progress(steps))

    def reset_clock(self) -> None:
        self.send(frames.Clock("reset"))

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        self.pauses += 1
        self.send(frames.Clock("stop"))
        try:
            yield
        finally:
            self.pauses -= 1
            self.send(frames.Clock("stop" if self.pauses else "resume"))

    @contextmanager
    def compiling(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # no call waits for it
            yield
            return
        start = time.monotonic()
        with self.off_the_clock() if self.compiling_seconds < _FREE_COMPILING_SECONDS else nullcontext():
            yield
        self.compiling_seconds += time.monotonic() - start

    def start(self) -> Context:
        settings, device = msgspec.msgpack.decode(self.receive(), type=tuple[Settings, str])
        limits.memory, limits.nodes = settings.max_memory_bytes, settings.max_nodes
        limits.rank = settings.max_rank
        context = Context(settings, device)
        registry.formulas = context.store.formulas
        context.device.check_health()
        # Bytecode is matched to its source by whole seconds, so a quick edit could go unseen.
        sys.dont_write_bytecode |= settings.reload
        Origins.strict = True
        for source, names in load_plugins(settings.plugins).items():
            log("plugin loaded", source=source, defines=names)
        if settings.warm:
            warm_up(device)
        prepare_stored(context)
        compiler.while_compiling, folder.while_on_disk = self.compiling, self.off_the_clock
        context.set_timeout = lambda seconds: self.send(frames.OwnTimeout(seconds))
        return context

    def serve(self, context: Context) -> None:
        decoder = msgspec.msgpack.Decoder(frames.Bundles)
        with reporting(self.report_progress):
            while received := self.receive():
                for jobs in decoder.decode(received):
                    if not self.answer(context, jobs):
                        return

    def answer(self, context: Context, jobs: list[Job]) -> bool:
        """Whether the worker is still fit to serve."""
        start, is_fit = time.perf_counter(), True
        for job in jobs:
            if job.shared:
                job.body = self.attachments.read(job.shared)
        # A job that is in a batch or was sent ahead may be decoded again, so its body must last.
        is_alone, shared = len(jobs) == 1, jobs[0].shared
        may_rerun = not is_alone or shared is None or shared.was_sent_ahead
        context.may_shift, self.compiling_seconds, self.throttle = not may_rerun, 0, None
        if is_alone:
            answers, sizes = [execute(context, jobs[0])], [1]
        else:
            answers, sizes = execute_together(context, jobs, self.reset_clock)
        for index, answer in enumerate(answers):
            if answer.length > THRESHOLD and jobs[index].shared:
                answer.pieces = self.attachments.write(jobs[index], answer.pieces, answer.length, may_rerun)
            if answer.status >= 500:
                is_fit = is_fit and _is_healthy(context)
        (sessions := context.sessions).drop_expired(unless_within=1)
        seconds, held = time.perf_counter() - start, (len(sessions), sessions.size)
        self.send(frames.Answers(answers, seconds, sizes, plan_cache_counts(), not is_fit, held))
        return is_fit


def _is_healthy(context: Context) -> bool:
    try:
        context.device.check_health()
    except Exception as error:
        log("device lost", logging.ERROR, error)
        return False
    return not context.ran_out_of_memory


def main(connection: int, lifeline: int) -> None:
    # The lifeline closes when the server ends, however it ends. This then kills our whole process group,
    # even if a plugin is stuck in native code or has forked.
    subprocess.Popen(["/bin/sh", "-c", "trap '' TERM INT; read _; kill -s KILL 0"], stdin=lifeline)
    for stop in signal.SIGTERM, signal.SIGINT:  # a service manager signals us too, but the server drains us
        signal.signal(stop, lambda *_: None)
    start_logging()
    host.keep_freed_memory()
    host.volunteer_for_oom_kill()
    worker = Worker(socket.socket(fileno=connection))
    worker.connection.setblocking(True)
    worker.connection.set_inheritable(False)
    code = 0
    try:
        try:
            context = worker.start()
            worker.send(frames.Ready(Catalog.of_this_process(), context.sessions.tag))
        except Exception as error:
            explained = isinstance(error, Unavailable)
            log("worker can't start", logging.ERROR, None if explained else error)
            worker.send(frames.Failed(str(error) if explained else f"{type(error).__name__}: {error}"))
        else:
            worker.serve(context)
    except ConnectionError:
        pass  # the server is gone
    except BaseException as error:
        log("worker is exiting", logging.ERROR, error)
        code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
    finally:
        # Not Python's own exit, which would wait for any thread that a plugin has started.
        sys.stdout.flush()
        os._exit(code)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
