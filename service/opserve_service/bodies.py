"""Reading requests' bodies and writing replies', within a budget of bytes and a patience for slow clients."""

import asyncio
import time
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from starlette.types import Receive, Send

from opserve.errors import Overloaded, Stalled, TooLarge
from opserve.formats.wire import chunks
from opserve_service.jobs import Answer, Job
from opserve_service.settings import Settings
from opserve_service.workers.queue import ClientGone
from opserve_service.workers.shared import THRESHOLD, Slot, Slots

_PIECE = 1 << 22
_IDLE_SECONDS = 10


class Transfer:
    """What one request holds: its share of the budget, and perhaps a slot of shared memory."""

    __slots__ = ("held", "receive", "send", "slot", "task", "waiting_since")

    def __init__(self, receive: Receive, send: Send) -> None:
        self.receive, self.send = receive, send
        self.held = 0
        self.slot: Slot | None = None
        self.task = asyncio.current_task()
        self.waiting_since = 0.0  # for the client; 0 while we aren't

    async def until_disconnect(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass  # the body of a route that takes none


class Bodies:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._slots = Slots()
        self._transfers: set[Transfer] = set()
        self._last_large = 0.0
        self.held = 0

    def open(self, receive: Receive, send: Send) -> Transfer:
        transfer = Transfer(receive, send)
        self._transfers.add(transfer)
        return transfer

    def close(self, transfer: Transfer) -> None:
        self._transfers.discard(transfer)
        self.held -= transfer.held
        if transfer.slot:
            self._give_back(transfer.slot)

    def _give_back(self, slot: Slot) -> None:
        self._slots.give_back(slot)
        self._last_large = time.monotonic()

    async def tend(self) -> None:
        """Give up on stalled clients and free idle memory. One timer for all is cheaper than one each."""
        try:
            while True:
                await asyncio.sleep(min(1, self._settings.client_timeout / 4))
                now = time.monotonic()
                for transfer in self._transfers:
                    if transfer.task and 0 < transfer.waiting_since < now - self._settings.client_timeout:
                        transfer.task.cancel()
                if now - self._last_large > _IDLE_SECONDS:
                    self._slots.close_idle()
        finally:
            self._slots.close_idle()

    def _hold(self, transfer: Transfer, size: int, limit: int) -> None:
        if size > limit:
            raise TooLarge(f"the body has at least {size:,} bytes; the limit is {limit:,}")
        others = self.held - transfer.held
        # Small bodies are bounded by their count. One larger than the whole budget is admitted if alone.
        is_charged = size > max(transfer.held, THRESHOLD)
        if is_charged and others + size > self._settings.max_queue_bytes and others > size // 16:
            raise Overloaded(f"the queue is full, with {others:,} bytes held")
        transfer.held = max(size, transfer.held)
        self.held = others + transfer.held

    async def read(self, transfer: Transfer, job: Job, declared: int, limit: int) -> None:
        """Give the job its body: as bytes or, if it is large, in shared memory."""
        if declared > limit:
            raise TooLarge(f"the body has {declared:,} bytes; the limit is {limit:,}")
        small, length, more = b"", 0, True
        while more:
            transfer.waiting_since = time.monotonic()
            try:
                message = await transfer.receive()
            except asyncio.CancelledError:
                raise Stalled(f"nothing came for {self._settings.client_timeout:g} seconds") from None
            finally:
                transfer.waiting_since = 0
            if message["type"] != "http.request":
                raise ClientGone
            chunk, more = message.get("body", b""), message.get("more_body", False)
            start, length = length, length + len(chunk)
            self._hold(transfer, length, limit)  # what has arrived, so that a promise alone costs nothing
            if transfer.slot is None and max(length, declared) <= THRESHOLD:
                small += chunk
                continue
            if transfer.slot is None:
                transfer.slot = self._slots.take()
                start, chunk = 0, small + chunk
            transfer.slot.reserve(max(length, declared))[start:length] = chunk
        job.body, job.shared = (b"", transfer.slot.holding(length)) if transfer.slot else (small, None)

    async def write(self, transfer: Transfer, answer: Answer) -> None:
        answer.headers.append((b"content-length", b"%d" % answer.length))
        await transfer.send(
            {"type": "http.response.start", "status": answer.status, "headers": answer.headers}
        )
        if answer.pieces is not None and answer.length <= _PIECE:
            return await transfer.send({"type": "http.response.body", "body": b"".join(answer.pieces)})
        self.held, transfer.held = self.held - transfer.held + answer.length, answer.length
        pieces: Iterable[Any] = answer.pieces
        if answer.pieces is None and transfer.slot:
            # The transport may hold a view long after `send` returns, so the slot is free when the last dies.
            body = np.frombuffer(transfer.slot.reserve(answer.length), "uint8", answer.length)
            weakref.finalize(body, self._give_back, transfer.slot).atexit = False
            pieces, transfer.slot = [body], None
        sent = 0
        for chunk in chunks(pieces, _PIECE):
            sent += len(chunk)
            transfer.waiting_since = time.monotonic()
            await transfer.send(
                {"type": "http.response.body", "body": chunk, "more_body": sent < answer.length}
            )
            transfer.waiting_since = 0
        return None
