"""Calling kernels: a launch holds one call's arguments, and a batch runs many with no Python in between."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from llvmlite import ir

from opserve.base.arrays import Array
from opserve.kernels.cpu.compiler import SIGNATURE, Code
from opserve.kernels.cpu.control import loop, repeat_while, share, when
from opserve.kernels.cpu.conversion import element_type
from opserve.kernels.cpu.staging import (
    I32,
    I64,
    VOID,
    Cell,
    Int,
    Pointer,
    building,
    call,
    splat_bits,
    splat_double,
)
from opserve.kernels.cpu.target import IS_X86
from opserve.kernels.cpu.threads import helpers
from opserve.kernels.cpu.views import Address, Buffer

# Work is counted in multiply-adds, or what takes as long. Less than this doesn't repay waking a thread,
WORK_FOR_THREADS = 4_000_000
# and less than this doesn't repay handing out a task.
WORK_FOR_TASK = 60_000
_TASKS_PER_THREAD = 6
_SPINS_BEFORE_YIELD = 2000
_COUNTER_SPACING = 8  # each has a cache line: one per thread for tasks claimed, and one for tasks done

_Job = ctypes.c_int64 * 3  # the addresses of a table and its counters, and how many threads share them


@dataclass(frozen=True)
class Static:
    """An argument that the kernel is compiled for. Flags, text and None are static as they are."""

    value: Any


def _flatten(argument: Any, leaves: list[int | Address]) -> Any:
    """Collect what is passed at run time, and give the structure that is left."""
    kind = type(argument)
    if isinstance(argument, tuple):
        structure = [kind]
        for item in argument:
            if type(item) is int:  # as most are
                leaves.append(item)
            structure.append(int if type(item) is int else _flatten(item, leaves))
        return tuple(structure)
    if kind is Address:
        leaves.append(argument)
        return Address, argument.dtype.char
    if kind is float:
        leaves.append(ctypes.c_uint32.from_buffer(ctypes.c_float(argument)).value)
        return kind
    if kind is np.float64:
        leaves.append(int(argument.view("int64")))
        return kind
    assert isinstance(argument, Static | bool | str | None), argument
    return argument


def _staged(structure: Any, words: Iterator[Int]) -> Any:
    if structure is int:
        return next(words)
    if structure is float:
        return splat_bits(next(words))
    if structure is np.float64:
        return splat_double(next(words))
    if isinstance(structure, tuple) and structure[0] is Address:
        return Pointer(building.get().inttoptr(next(words).ir, element_type(structure[1]).as_pointer()))
    if isinstance(structure, tuple):
        items = [_staged(item, words) for item in structure[1:]]
        return tuple(items) if structure[0] is tuple else structure[0](*items)
    return structure.value if isinstance(structure, Static) else structure


def _word(words: ir.Value, index: Any) -> ir.Value:
    return building.get().gep(words, [Int.of(index).ir])


def _words(words: ir.Value, start: Any = 0) -> Iterator[Int]:
    while True:
        yield Int(building.get().load(_word(words, start)))
        start += 1


@lru_cache(maxsize=512)
def _code(kernel: Callable[..., None], structure: Any) -> Code:
    def build(words: ir.Value, task: ir.Value) -> None:
        kernel(Int(task), *_staged(structure, _words(words)))

    return Code(f"{kernel.__module__}.{kernel.__name__} {structure}", build)


class Launch:
    """`kernel(task, *arguments)` for each of `tasks`, in any order and on any threads.

    Integers, floats and addresses in the arguments, also within tuples, are passed at run time.
    A `float` arrives in single precision, and a `np.float64` in double.
    """

    __slots__ = ("code", "leaves", "tasks", "work")

    def __init__(self, kernel: Callable[..., None], tasks: int, work: int, *arguments: Any) -> None:
        self.tasks, self.work = tasks, work
        self.leaves: list[int | Address] = []
        self.code = _code(kernel, _flatten(arguments, self.leaves))

    @property
    def buffers(self) -> list[Buffer]:
        return [x.owner for x in self.leaves if isinstance(x, Address) and isinstance(x.owner, Buffer)]


def task_count(work: int, threads: int, most: int) -> int:
    """Several tasks for each thread, so that one which is held up doesn't hold up the rest."""
    wanted = min(work // WORK_FOR_TASK // threads, _TASKS_PER_THREAD) * threads if threads > 1 else 1
    return max(1, min(wanted, most))


def _run_table(job: ir.Value, seat: ir.Value) -> None:
    """What each thread runs: claim tasks of a launch until none is left, wait for all, go on to the next.

    A thread starts with its own share, so that it mostly reads what it wrote in the launch before, and then
    helps with the others'. Nobody waits for a thread that hasn't arrived, so a late one costs nothing.
    """
    builder, header = building.get(), _words(job)
    table, counters = (builder.inttoptr(next(header).ir, I64.as_pointer()) for _ in range(2))
    seats = next(header)
    for index in loop(0, next(_words(table))):
        row = _words(table, 1 + 3 * index)
        kernel = builder.inttoptr(next(row).ir, SIGNATURE.as_pointer())
        arguments, tasks, first_counter = _word(table, next(row)), next(row), index * (seats + 1)
        done, finished = _word(counters, (first_counter + seats) * _COUNTER_SPACING), Cell(Int.of(0))
        for turn in loop(Int(seat), Int(seat) + seats):
            claimed = _word(counters, (first_counter + turn % seats) * _COUNTER_SPACING)
            for task in _claims(claimed, *share(turn % seats, seats, tasks)):
                builder.call(kernel, [arguments, task.ir])
                finished.value += 1
        with when(finished.value > 0):
            builder.atomic_rmw("add", done, finished.value.ir, "release")
        _wait_for(done, tasks)


def _claims(counter: ir.Value, first: Int, end: Int) -> Iterator[Int]:
    builder = building.get()
    # Looking first leaves the counter's line shared, where a claim would take it from the other threads.
    for _ in repeat_while(lambda: first + Int(builder.load_atomic(counter, "monotonic", 8)) < end):
        task = first + Int(builder.atomic_rmw("add", counter, I64(1), "monotonic"))
        with when(task < end):
            yield task


def _wait_for(counter: ir.Value, count: Int) -> None:
    spins = Cell(Int.of(0))
    for _ in repeat_while(lambda: Int(building.get().load_atomic(counter, "acquire", 8)) < count):
        spins.value += 1
        if IS_X86:
            call("llvm.x86.sse2.pause", VOID)
        with when(spins.value > _SPINS_BEFORE_YIELD):
            call("sched_yield", I32)


@cache
def _runner() -> Callable[[Any, int], None]:
    code = Code("runner", _run_table)
    function: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address)
    function.code = code  # two threads may each make one, and the cache keeps only the last
    return function  # type: ignore[no-any-return]


class Batch:
    """Launches that run one after another. Their buffers must have been placed."""

    def __init__(self, launches: Sequence[Launch], threads: int) -> None:
        self._launches = launches  # holds their code and constants alive
        self._runner = _runner()
        self._helpers = threads - 1 if sum(launch.work for launch in launches) >= WORK_FOR_THREADS else 0
        table, in_arena = [len(launches), *[0] * (3 * len(launches))], list[int]()
        outside: dict[Buffer, list[int]] = defaultdict(list)
        for index, launch in enumerate(launches):
            table[1 + 3 * index : 4 + 3 * index] = launch.code.address, len(table), launch.tasks
            for leaf in launch.leaves:
                if not isinstance(leaf, Address):
                    table.append(leaf)
                elif isinstance(leaf.owner, Buffer):
                    (outside[leaf.owner] if leaf.owner.is_outside else in_arena).append(len(table))
                    table.append(leaf.owner.offset + leaf.byte_offset)
                else:
                    table.append(leaf.owner.ctypes.data + leaf.byte_offset)
        self._table, self._in_arena = np.array(table, "int64"), np.array(in_arena, "int64")
        self._outside = {buffer: np.array(places) for buffer, places in outside.items()}
        self._bound: tuple[int, Any, int] = (0, self._table, self._table.ctypes.data)
        self._counters = ctypes.c_int64 * (len(launches) * (self._helpers + 2) * _COUNTER_SPACING)

    def run(self, arena_address: int = 0, outside: Mapping[Buffer, Array] = {}) -> None:
        bound = self._bound
        if bound[0] != arena_address:
            table = self._table.copy()
            table[self._in_arena] += arena_address
            bound = self._bound = (arena_address, table, table.ctypes.data)
        if self._outside:
            table = bound[1].copy()
            for buffer, places in self._outside.items():
                table[places] += outside[buffer].ctypes.data
            bound = (arena_address, table, table.ctypes.data)
        counters = self._counters()
        job = _Job(bound[2], ctypes.addressof(counters), self._helpers + 1)

        def take_part(seat: int, alive: Any = (bound, counters)) -> None:  # for a helper that comes late
            self._runner(job, seat)

        if self._helpers:
            helpers.invite(self._helpers, take_part)
        take_part(0)
