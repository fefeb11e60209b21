"""Keeping the workers running: starting them, replacing those that end, and swapping all on a reload."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import watchfiles

from opserve.base.errors import Unavailable
from opserve.base.system import groups_killed_whole, memory_left, memory_limit
from opserve_service.calls.queue import Queue
from opserve_service.handlers.catalog import Catalog
from opserve_service.log import log
from opserve_service.settings import MIB, PROCESS_BYTES
from opserve_service.workers.host import resident_bytes
from opserve_service.workers.process import WorkerProcess

_LEAST_PATIENCE = 15
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.25, 30
_LARGEST_MARGIN = 512 * MIB
_FASTEST_GROWTH, _SHORTEST_PAUSE = 16_000 * MIB, 0.005  # bytes a second, and seconds


class Supervisor:
    def __init__(self, queue: Queue, on_catalog: Callable[[Catalog], None]) -> None:
        self.queue, self.settings = queue, queue.settings
        self.trouble: str | None = "starting"  # why no call can be served, if none can
        self._on_catalog = on_catalog
        self._current: dict[int, WorkerProcess] = {}  # by seat
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Raises Unavailable if the first workers can't start."""
        self._report_memory()
        await self._start_all()
        if groups := groups_killed_whole():
            self._spawn(self._guard_memory(groups))
        if self.settings.reload:
            self._spawn(self._reload_on_change())

    async def stop(self) -> None:
        self.trouble = "draining"
        for task in self._tasks:
            task.cancel()
        self.queue.fail_all(Unavailable("the server is draining"))
        for worker in self.queue.workers:
            worker.kill() if worker.bundles else worker.retire()
        await asyncio.gather(
            *self._tasks, *(worker.gone() for worker in self.queue.workers), return_exceptions=True
        )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _launch(self, seat: int) -> tuple[WorkerProcess, Catalog]:
        worker, devices = WorkerProcess(self.queue.on_answers), self.settings.devices
        try:
            return worker, await worker.start(self.settings, devices[seat % len(devices)])
        except OSError as error:
            raise Unavailable(f"a worker process can't be made: {error}") from None

    async def _start_all(self) -> None:
        """Seat a whole new set of workers or, if one of them fails, none."""
        launches = [asyncio.create_task(self._launch(seat)) for seat in range(self.settings.workers)]
        try:
            started = await asyncio.gather(*launches)
        except BaseException:
            for launch in launches:
                if not launch.cancel() and not launch.cancelled() and not launch.exception():
                    launch.result()[0].retire()
            raise
        for seat, (worker, catalog) in enumerate(started):
            self._seat(seat, worker, catalog)

    def _seat(self, seat: int, worker: WorkerProcess, catalog: Catalog) -> None:
        if seat in self._current:
            self._current[seat].retire()
        self._current[seat], self.trouble = worker, None
        self._on_catalog(catalog)
        self.queue.workers.append(worker)
        self._spawn(self._replace_at_end(seat, worker))
        self.queue.dispatch()
        log("worker ready", pid=worker.process.pid)

    async def _replace_at_end(self, seat: int, worker: WorkerProcess) -> None:
        how = await asyncio.shield(worker.ended)
        self.queue.on_end(worker, how)
        if self._current[seat] is not worker:
            return
        log("worker ended", logging.WARNING, pid=worker.process.pid, how=how, reason=worker.end)
        self.queue.metrics.restarts.labels(worker.end).inc()
        delay = _FIRST_BACK_OFF
        while self._current[seat] is worker:  # a reload may fill the seat meanwhile
            # An import may hang. It isn't cut short, but calls wait no longer for it than they might run.
            slow = asyncio.get_running_loop().call_later(
                max(self.settings.timeout, _LEAST_PATIENCE), self._give_up, "a new worker is still starting"
            )
            try:
                self._seat(seat, *await self._launch(seat))
            except Unavailable as error:
                log("worker restart failed", logging.ERROR, reason=str(error), retry_in=delay)
                self.queue.metrics.restarts.labels("failed_start").inc()
                slow.cancel()
                self._give_up(f"no worker can start: {error}")
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LONGEST_BACK_OFF)
            finally:
                slow.cancel()

    def _give_up(self, trouble: str) -> None:
        if not self.queue.workers:
            self.trouble = trouble
            self.queue.fail_all(Unavailable(trouble))

    def _report_memory(self) -> None:
        if (limit := memory_limit()) is not None:
            settings, fits = self.settings, self.settings.room_needed <= limit
            log(
                "limits fit the container" if fits else "limits exceed the container's memory",
                logging.INFO if fits else logging.WARNING,
                container_bytes=limit,
                needed_bytes=settings.room_needed,
                workers=settings.workers,
                **{name: getattr(settings, name) for name in settings.__struct_fields__ if "_bytes" in name},
            )

    async def _guard_memory(self, groups: list[Path]) -> None:
        """End the largest worker before the kernel ends the whole container.

        The limits leave out what can't be known ahead, such as a plugin's temporary arrays.
        """
        margin = min((memory_limit() or 0) // 16, _LARGEST_MARGIN)
        while True:
            spare = min(map(memory_left, groups)) - margin
            if spare < 0 and self.queue.workers:
                sizes = {worker: resident_bytes(worker.process.pid) for worker in self.queue.workers}
                largest = max(sizes, key=sizes.__getitem__)
                if sizes[largest] > 2 * PROCESS_BYTES:  # or a new one would soon be as large
                    largest.stop_for_memory()
                    await asyncio.wait([largest.ended])
            await asyncio.sleep(min(max(spare / _FASTEST_GROWTH, _SHORTEST_PAUSE), 1))

    async def _reload_on_change(self) -> None:
        folders = {_folder_of(plugin) for plugin in self.settings.plugins} or {Path.cwd()}
        attempt = None
        async for _ in watchfiles.awatch(*folders, watch_filter=watchfiles.PythonFilter()):
            if attempt:
                attempt.cancel()  # it may hang on the very line that was just mended
            attempt = self._spawn(self._reload())

    async def _reload(self) -> None:
        try:
            await self._start_all()
            log("reloaded")
        except Unavailable as error:
            log("reload failed; the old workers go on", logging.ERROR, reason=str(error))


def _folder_of(plugin: str) -> Path:
    """Where a plugin and the modules beside it lie, found without importing it."""
    path = Path(plugin)
    if not path.exists() and (spec := find_spec(plugin.partition(".")[0])):
        path = Path(spec.origin or next(iter(spec.submodule_search_locations or ["."])))
    return path if path.is_dir() else path.parent
