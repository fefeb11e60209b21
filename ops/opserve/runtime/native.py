"""Calling a loop or a branch that has been compiled, and answering what it asks for as it runs."""

import ctypes
import math
import sys
import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.budget import Cache, Cost
from opserve.base.errors import ShapeMismatch
from opserve.base.limits import limits
from opserve.base.specs import Spec, fits
from opserve.kernels.cpu.compiler import Code
from opserve.kernels.cpu.nests.frame import DONE, FAILURE, FIRST_ROW, HASTY, HELP, REQUEST, TOTAL, Growth
from opserve.kernels.cpu.nests.function import Delegated, Described, Nest
from opserve.kernels.cpu.nests.routines import address_of
from opserve.kernels.cpu.target import LANES
from opserve.kernels.cpu.views import CACHE_LINE
from opserve.operators.call import Context
from opserve.operators.shapes import show
from opserve.program.form import Step
from opserve.program.nested import Loop
from opserve.program.routines import Routine, report

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_Help = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_MOST_KEPT = 256
_WORTH_THREADS = 1e-3  # seconds
_NO_REPORT = -1  # a NaN


class _Hasty(Exception):
    """A result has NaN, where the chain rule's own products may give none."""


class Native(Routine):
    """For a block, or for a loop over rows."""

    def __init__(self, step: Step, threads: int, may_hasten: bool = True) -> None:
        super().__init__("np::native", len(step.inputs), step.call.specs, [step.call])  # type: ignore[attr-defined]
        self.trusted, nest = True, Nest(step, may_hasten)
        self._code = Code(None, nest.emit, vectorizes=True)
        self._threads = threads if isinstance(step.call, Loop) else 1
        self._seconds = math.inf  # that a row took last time
        self.arrays_in, self.arrays_out = nest.inputs, nest.outputs
        self.constants, self.sizes, frame = nest.constants, nest.sizes, nest.frame
        self.length, self.slots, self.routines = frame.length, frame.slots, frame.routines
        self.requests, self.failures = frame.requests, frame.failures
        self._step = step if frame.is_hasty else None
        self._careful: Native | None = None  # which takes over once it has met with NaN

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        if self._careful is None:
            try:
                return self._in_shares(inputs, context)
            except _Hasty:
                assert self._step is not None
                self._careful = Native(self._step, self._threads, may_hasten=False)
        return self._careful.run(inputs, specs, context)

    def _in_shares(self, inputs: Sequence[Array], context: Context) -> list[Array]:
        if self._threads == 1 or (count := int(inputs[0])) < 2 * LANES:
            return self._alone(inputs, context)
        start, share = time.perf_counter(), -(-count // (self._threads * LANES)) * LANES
        if count * self._seconds < _WORTH_THREADS:
            results = self._alone(inputs, context)
            self._seconds = (time.perf_counter() - start) / count
            return results
        is_over = threading.Event()

        def some(first: int) -> list[Array]:
            return self._alone([np.array(min(share, count - first)), *inputs[1:]], context, first, is_over)

        with ThreadPoolExecutor(self._threads - 1) as pool:
            try:
                others = [
                    pool.submit(copy_context().run, some, first) for first in range(share, count, share)
                ]
                parts = [some(0), *(x.result() for x in others)]
            finally:
                is_over.set()
        self._seconds = (time.perf_counter() - start) / share
        return [*map(np.concatenate, zip(*(x[:-1] for x in parts), strict=True)), inputs[0]]

    def _alone(
        self, inputs: Sequence[Array], context: Context, first_row: int = 0, is_over: Any = None
    ) -> list[Array]:
        idle = _idle.get(self) or _idle.put(self, [])
        try:
            space = idle.pop()
        except IndexError:
            space = _Workspace(self, _Function(self._code.address))
        held, space.is_over = space.held, is_over
        results = space.run(inputs, context, first_row)
        idle.append(space)
        if space.held != held:
            _idle.put(self, idle)  # at its new cost
        return results


class _Workspace:
    """The table and the blocks of one run at a time. The next finds them, and allocates nothing."""

    def __init__(self, native: Native, function: Any) -> None:
        self._native, self._function, self.held = native, function, 0
        self._words: Any = (ctypes.c_int64 * native.length)()
        self._blocks: dict[int, Array] = {}  # by their addresses
        self._lent: list[int] = []  # those that results lie in
        self._error: BaseException | None = None
        self.is_over: threading.Event | None = None  # set when another thread's rows have failed
        self._words[DONE] = _NO_REPORT
        next(helping := self._helping())
        self._help = _Help(helping.send)
        self._words[HELP] = ctypes.cast(self._help, ctypes.c_void_p).value or 0
        for described, array in native.constants:
            self._describe(described, array)
        for name, place in native.routines.items():
            self._words[place] = address_of(name)
        for slot, size in native.slots.items():
            self._grow(slot, size)

    def _helping(self) -> Generator[int, Any, None]:
        """A generator, since a function could be interrupted before its `try`."""
        answer = 0
        while True:
            try:
                yield answer
                answer, request = 0, self._native.requests[self._words[REQUEST]]
                if isinstance(request, Growth):
                    self._grow(request.slot, self._words[request.slot + 2], request.keeps_contents)
                elif request:
                    self._delegate(request)
                self._report()
                if self.is_over and self.is_over.is_set():
                    raise CancelledError
            except GeneratorExit:
                return
            except BaseException as error:
                answer, self._error = 1, error

    def _report(self) -> None:
        if self._words[DONE] != _NO_REPORT:
            done, total = np.array(self._words[DONE : TOTAL + 1], "int64").view("float64").tolist()
            self._words[DONE] = _NO_REPORT
            report(done, total)

    def _grow(self, slot: int, size: int, keeps_contents: bool = False) -> None:
        address, before = self._words[slot : slot + 2]
        old = self._blocks.pop(address, None)
        self.held -= before
        if not keeps_contents:
            old = None
        limits.check_memory(self.held + size + before * keeps_contents, "for its loops")
        size = max(size, min(2 * before, (limits.memory - self.held - before) // 2))
        block = np.empty(size + CACHE_LINE, "uint8")
        start = -block.ctypes.data % CACHE_LINE
        if old is not None:
            block[start : start + before] = old[address - old.ctypes.data :][:before]
        self._words[slot : slot + 2] = (address := block.ctypes.data + start), size
        self._blocks[address], self.held = block, self.held + size

    def _describe(self, described: Described, array: Array) -> None:
        self._words[described.place : described.place + 1 + described.rank] = array.ctypes.data, *array.shape

    def _array(self, described: Described) -> Array:
        address, *shape = self._words[described.place : described.place + 1 + described.rank]
        if (block := self._blocks.get(address)) is not None:
            return np.ndarray(shape, described.dtype, block, -block.ctypes.data % CACHE_LINE)
        size = math.prod(shape) * described.dtype.itemsize
        return np.ndarray(shape, described.dtype, _VIEW_OF(address, size, _READ_ONLY) if size else b"")

    def _delegate(self, request: Delegated) -> None:
        sizes = {name: self._words[place] for name, place in request.sizes.items()}
        inputs = [x and self._array(x) for x in request.inputs]
        results = request.step.run(inputs, self._context._replace(sizes=sizes or {"": 0}))
        for (slot, described), like, result in zip(
            request.outputs, request.step.outputs, results, strict=True
        ):
            if not fits(result.shape, [x if type(x) is int else None for x in like.shape]):
                raise ShapeMismatch(
                    f"{request.step.op} gives the shape {result.shape}, and not {show(like.shape)}"
                )
            if self._words[slot + 1] < (size := result.size * described.dtype.itemsize):
                self._grow(slot, size)
            self._words[described.place : described.place + 1 + described.rank] = (
                self._words[slot],
                *result.shape,
            )
            self._array(described)[...] = result

    def run(self, inputs: Sequence[Array], context: Context, first_row: int) -> list[Array]:
        native, words, self._context = self._native, self._words, context
        words[FIRST_ROW] = first_row
        for address in self._lent:
            if sys.getrefcount(self._blocks[address]) > 2:  # someone still has that result
                slot = next(slot for slot in native.slots if words[slot] == address)
                self.held -= words[slot + 1]
                del self._blocks[address]
                words[slot : slot + 2] = 0, 0
                self._grow(slot, native.slots[slot])
        arrays = [x if x.flags.c_contiguous and x.flags.aligned else x.copy() for x in inputs]
        for described, array in zip(native.arrays_in, arrays, strict=True):
            self._describe(described, array)
        for name, place in native.sizes.items():
            words[place] = context.sizes[name]
        self._function(words, 0)
        if self._error:
            raise self._error
        if words[FAILURE] == HASTY:
            raise _Hasty
        if words[FAILURE]:
            kind, problem = native.failures[words[FAILURE] - 1]
            raise kind(problem)
        self._report()
        self._lent = [words[x.place] for x in native.arrays_out]
        return [*map(self._array, native.arrays_out)]


_idle = Cache[list[_Workspace]](lambda spaces: Cost(sum(x.held for x in spaces)), _MOST_KEPT)
_VIEW_OF = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100
