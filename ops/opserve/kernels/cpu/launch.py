"""Calling kernels: a launch holds one call's arguments, and a batch runs many with no Python in between."""

import ctypes
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from typing import Any

import numpy as np
from llvmlite import ir

from opserve.base.arrays import Array
from opserve.expr.nodes import PrimExpr
from opserve.expr.sizes import larger, shortened, smaller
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
    Staged,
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

# The addresses of a table and its counters, how many threads share them, and which of its launches to run.
_Job = ctypes.c_int64 * 5


@dataclass(frozen=True)
class Static:
    """An argument that the kernel is compiled for. Flags, text and None are static as they are."""

    value: Any


class Subroutine:
    """What a kernel gets for a launch as its last argument. In place of a task, it gives that some words."""

    def __init__(self, code: Int) -> None:
        self._code, self._arguments = code, _word(code.ir.operands[0], 1)  # they follow it in the table

    def call(self, words: Sequence[Staged]) -> None:
        builder = building.get()
        with builder.goto_entry_block():
            room = builder.alloca(I64, len(words))
        for at, word in enumerate(words):
            is_address = isinstance(word, Pointer)
            builder.store(builder.ptrtoint(word.ir, I64) if is_address else Int.of(word).ir, _word(room, at))
        function = builder.inttoptr(self._code.ir, SIGNATURE.as_pointer())
        builder.call(function, [self._arguments, builder.ptrtoint(room, I64)])


def words_at(address: Int, count: int) -> list[Int]:
    """Those that a subroutine was given."""
    words = _words(building.get().inttoptr(address.ir, I64.as_pointer()))
    return [next(words) for _ in range(count)]


def _flatten(argument: Any, leaves: list[Any]) -> Any:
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
    if isinstance(argument, PrimExpr | Code):
        leaves.append(argument)
        return int
    if kind is Launch:
        leaves += [argument.code, *argument.leaves]
        return kind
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
    if structure is Launch:
        return Subroutine(next(words))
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
        self.leaves: list[Any] = []
        self.code = _code(kernel, _flatten(arguments, self.leaves))

    @property
    def buffers(self) -> list[Buffer]:
        return [x.owner for x in self.leaves if isinstance(x, Address) and isinstance(x.owner, Buffer)]


def _repeat(task: Staged, count: Staged, launches: tuple[tuple[Staged, ...], ...]) -> None:
    builder = building.get()
    rooms = [builder.alloca(I64, len(firsts) + 1) for _, _, firsts, _ in launches]
    for turn in loop(0, count):
        for (code, tasks, firsts, steps), room in zip(launches, rooms, strict=True):
            for at, (first, step) in enumerate(zip(firsts, steps, strict=True)):
                word = Int(builder.ptrtoint(first.ir, I64)) if isinstance(first, Pointer) else first
                builder.store((word + turn * step).ir, _word(room, at))
            for number in loop(0, tasks):
                builder.call(builder.inttoptr(code.ir, SIGNATURE.as_pointer()), [room, number.ir])


def repeated(count: Any, firsts: Sequence[Launch], seconds: Sequence[Launch]) -> Launch:
    """Launches, `count` times over on one thread. Their arguments move on as from `firsts` to `seconds`."""

    def step(first: Any, second: Any) -> Any:
        return second.byte_offset - first.byte_offset if isinstance(first, Address) else second - first

    rows = tuple(
        (first.code, first.tasks, tuple(first.leaves), tuple(map(step, first.leaves, second.leaves)))
        for first, second in zip(firsts, seconds, strict=True)
    )
    return Launch(_repeat, 1, 0, count, rows)


def task_count(work: int, threads: int, most: int) -> int:
    """Several for each thread, so that one which is held up doesn't hold up the rest. 0 if `most` is."""
    if threads == 1:
        return smaller(1, most)  # type: ignore[no-any-return]
    wanted = smaller(work // (WORK_FOR_TASK * threads), _TASKS_PER_THREAD) * threads
    return shortened(smaller(larger(wanted, 1), most))  # type: ignore[no-any-return]


def _run_table(job: ir.Value, seat: ir.Value) -> None:
    """What each thread runs: claim tasks of a launch until none is left, wait for all, go on to the next.

    A thread starts with its own share, so that it mostly reads what it wrote in the launch before, and then
    helps with the others'. Nobody waits for a thread that hasn't arrived, so a late one costs nothing.
    """
    builder, header = building.get(), _words(job)
    table, counters = (builder.inttoptr(next(header).ir, I64.as_pointer()) for _ in range(2))
    seats = next(header)
    for index in loop(next(header), next(header)):
        row = _words(table, 3 * index)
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
    """Launches that run one after another. Their buffers must have been placed.

    Each run brings numbers for its `sizes`: the entries of its table that have names in them.
    """

    def __init__(self, launches: Sequence[Launch], threads: int) -> None:
        self._threads, self._count = threads, len(launches)
        table, in_arena = list[Any]([0] * (3 * len(launches))), list[int]()
        outside: dict[Buffer, list[int]] = defaultdict(list)
        self._held: list[tuple[int, Any]] = []  # code and constants, each with an entry that points into it
        for index, launch in enumerate(launches):
            table[3 * index + 1 : 3 * index + 3] = len(table), launch.tasks
            self._held.append((3 * index, launch.code))
            for leaf in launch.leaves:
                if isinstance(leaf, Code):
                    self._held.append((len(table), leaf))
                    table.append(0)
                elif not isinstance(leaf, Address):
                    table.append(leaf)
                elif isinstance(leaf.owner, Buffer):
                    (outside[leaf.owner] if leaf.owner.is_outside else in_arena).append(len(table))
                    table.append(leaf.owner.offset + leaf.byte_offset)
                else:
                    self._held.append((len(table), leaf.owner))
                    table.append(leaf.byte_offset)
        works = Counter(launch.work for launch in launches) if threads > 1 else Counter()
        table.append(reduce(lambda total, x: shortened(total + x * works[x]), works, 0))
        named = [at for at, x in enumerate(table) if type(x) is not int]
        sizes = {x: at for at, x in enumerate(dict.fromkeys(table[at] for at in named))}
        self.sizes, self._named = tuple(sizes), np.array([named, [sizes[table[at]] for at in named]], "intp")
        self._relative = np.array([x if type(x) is int else 0 for x in table], "int64")
        self._in_arena = np.array(in_arena, "intp")
        self._outside = {buffer: np.array(places) for buffer, places in outside.items()}
        self._load()

    def _load(self) -> None:
        self._runner, self._table = _runner(), self._relative.copy()
        for place, held in self._held:
            self._table[place] += held.address if isinstance(held, Code) else held.ctypes.data
        self._bound: tuple[Any, ...] = (None, None)
        self._counters = ctypes.c_int64 * (self._count * (self._threads + 1) * _COUNTER_SPACING)

    def __getstate__(self) -> dict[str, Any]:
        """Without addresses, which are good for one process only."""
        loaded = ("_runner", "_table", "_bound", "_counters", "sizes")
        return {name: x for name, x in vars(self).items() if name not in loaded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load()

    def run(
        self,
        arena_address: int = 0,
        outside: Mapping[Buffer, Array] = {},
        sizes: Sequence[int] = (),
        part: range | None = None,
    ) -> None:
        bound = self._bound
        if bound[0] != arena_address or bound[1] is not sizes:
            table = self._table.copy()
            if sizes:
                table[self._named[0]] += np.array(sizes, "int64")[self._named[1]]
            table[self._in_arena] += arena_address
            seats = self._threads if table[-1] >= WORK_FOR_THREADS else 1
            bound = self._bound = (arena_address, sizes, table, table.ctypes.data, seats)
        *_, table, address, seats = bound
        if self._outside:
            table = table.copy()
            for buffer, places in self._outside.items():
                table[places] += outside[buffer].ctypes.data
            address = table.ctypes.data
        counters = self._counters()
        job = _Job(
            address,
            ctypes.addressof(counters),
            seats,
            *((part.start, part.stop) if part else (0, self._count)),
        )

        def take_part(seat: int, alive: Any = (table, counters)) -> None:  # for a helper that comes late
            self._runner(job, seat)

        if seats > 1:
            helpers.invite(seats - 1, take_part)
        take_part(0)
