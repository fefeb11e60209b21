"""Shared memory for large bodies. Its pages are reused, since fresh ones cost more than the copy does."""

import itertools
import mmap
import os
from collections import OrderedDict

import numpy as np

from opserve.wire.encoding import Pieces
from opserve_service.handlers.jobs import Job, SharedBody
from opserve_service.workers import host

THRESHOLD = 32 << 10  # smaller bodies go through the socket
_IDLE_SLOTS = 64
_serials = itertools.count()


class _Mapping:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.view = descriptor, memoryview(b"")

    def reserve(self, size: int) -> memoryview:
        """A view of at least `size` bytes. Either process may grow the file."""
        if len(self.view) < size:
            if (length := os.fstat(self.descriptor).st_size) < size:
                os.ftruncate(self.descriptor, length := size + size // 8)
            self.view = memoryview(mmap.mmap(self.descriptor, length))
        return self.view


class Slot(_Mapping):
    def __init__(self) -> None:
        descriptor, self.path = host.shared_file()
        super().__init__(descriptor)
        self.serial = next(_serials)

    def holding(self, start: int, length: int) -> SharedBody:
        return SharedBody(self.serial, self.path, start, length)


class Slots:
    """The HTTP process's side. A slot belongs to one request, until its reply has left the process."""

    def __init__(self, most_idle_bytes: int) -> None:
        self._idle: list[Slot] = []
        self._most_idle_bytes = most_idle_bytes

    def take(self) -> Slot:
        return self._idle.pop() if self._idle else Slot()

    def give_back(self, slot: Slot) -> None:
        self._idle.append(slot)
        while (
            len(self._idle) > _IDLE_SLOTS
            or sum(len(idle.view) for idle in self._idle) > self._most_idle_bytes
        ):
            self._close(self._idle.pop(0))

    def close_idle(self) -> None:
        while self._idle:
            self._close(self._idle.pop())

    def _close(self, slot: Slot) -> None:
        host.close_shared_file(slot.descriptor, slot.path)


class Attachments:
    """A worker's side: the slots that it has mapped."""

    def __init__(self) -> None:
        self._mapped: OrderedDict[int, _Mapping] = OrderedDict()

    def _mapping(self, shared: SharedBody) -> _Mapping:
        if shared.serial not in self._mapped:
            self._mapped[shared.serial] = _Mapping(os.open(shared.path, os.O_RDWR))
            if len(self._mapped) > _IDLE_SLOTS:
                os.close(self._mapped.popitem(last=False)[1].descriptor)
        self._mapped.move_to_end(shared.serial)
        return self._mapped[shared.serial]

    def read(self, shared: SharedBody) -> memoryview:
        end = shared.start + shared.length
        return self._mapping(shared).reserve(end)[shared.start : end]

    def write(self, job: Job, pieces: Pieces, length: int, keep_request: bool) -> int:
        """Put an answer in its request's place, or else after it. Gives where it starts."""
        assert job.shared is not None
        start = position = job.shared.start + job.shared.length if keep_request else 0
        if not keep_request:  # a result may be a view of the request
            whole = np.frombuffer(job.body.obj, "uint8")
            pieces = [
                bytes(x) if np.may_share_memory(np.frombuffer(x, "uint8"), whole) else x for x in pieces
            ]
        view = self._mapping(job.shared).reserve(start + length)
        for piece in pieces:
            view[position : position + len(piece)] = piece
            position += len(piece)
        return start
