"""Loops over the elements of arrays of one shape, joined into one where their order allows.

A loop isn't emitted when it is asked for: a gap is left for it. If the next can take it along, past whatever
has come between them, it moves to that one's gap.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir

from opserve.kernels.cpu.control import declare_parallel
from opserve.kernels.cpu.nests.arrays import (
    Array,
    Index,
    Shape,
    Stored,
    each,
    is_number,
    is_small,
    last_looped,
    size_key,
)
from opserve.kernels.cpu.nests.frame import Memory
from opserve.kernels.cpu.staging import Staged, building
from opserve.program.form import Step, Symbol
from opserve.program.routines import Routine

Windows: TypeAlias = Mapping[Memory, Hashable]  # as in `Array.reads`
# Among the reads of an array whose elements take checks or loops. It would keep a sweep from using vectors.
ALONE = Memory()
_LOOKED_BACK = 6  # loops
_SUMS = ("np::sum", "np::mean", "np::matmul")


class Task(NamedTuple):
    """What is done for each index of a shape."""

    shape: Shape
    act: Callable[[Index], None]
    reads: Windows
    writes: Windows
    is_parallel: bool  # whether the turns of its innermost loop write different elements

    @property
    def sizes(self) -> Shape:
        return tuple(x for x in self.shape if not is_number(x, 1))


def _shared(first: Task, second: Task) -> list[tuple[Hashable, Hashable]]:
    """The two windows of each memory that one writes and the other uses."""
    pairs = (first.writes, second.reads), (first.writes, second.writes), (first.reads, second.writes)
    return [(key, other[memory]) for one, other in pairs for memory, key in one.items() if memory in other]


class _Sweep:
    def __init__(self, tasks: list[Task]) -> None:
        builder = building.get()
        self.tasks, self._gap, self._after = tasks, builder.append_basic_block(), builder.append_basic_block()
        self._counts = {
            x: (len(x.accesses), x.escapes) for task in tasks for x in (*task.reads, *task.writes)
        }
        builder.branch(self._gap)
        builder.position_at_end(self._after)

    def is_overtaken(self) -> bool:
        """By code that has been emitted since, and must stay after it."""
        written = {x for task in self.tasks for x in task.writes}
        return any(
            memory.escapes > escapes
            or any(memory in written or isinstance(x, ir.StoreInstr) for x in memory.accesses[count:])
            for memory, (count, escapes) in self._counts.items()
        )

    def emit(self) -> None:
        builder = building.get()
        with builder.goto_block(self._gap):
            first, last = len(builder.function.blocks), self._gap
            for index in each(self.tasks[0].sizes) if self.tasks else ():
                for task in self.tasks:
                    given = iter(index)
                    task.act([0 if is_number(x, 1) else next(given) for x in task.shape])
                for memory in self._counts:
                    memory.latest = None
                last = builder.block
            builder.branch(self._after)
        if self.tasks and all(task.is_parallel for task in self.tasks):
            sizes = self.tasks[0].sizes
            declare_parallel(last.terminator, builder.function.blocks[first:], sizes[last_looped(sizes)])


class Sweeps:
    def __init__(self, require_equal: Callable[[Sequence[Staged], Sequence[Staged]], None]) -> None:
        self._require_equal, self._waiting, self._equals = require_equal, list[_Sweep](), dict[Any, Any]()

    def note_equal(self, first: Any, second: Any) -> None:
        """Two sizes, or a size and its expression."""
        if (one := self._root(first)) != (other := self._root(second)):
            self._equals[one] = other

    def _root(self, size: Any) -> Any:
        key = size_key(size)
        while key in self._equals:
            key = self._equals[key]
        return key

    def add(self, task: Task) -> None:
        if is_small(task.shape) or ALONE in task.reads:
            for index in each(task.shape):
                task.act(index)
                for memory in task.writes:
                    memory.latest = None
            return
        tasks, passed, roots = [task], list[Task](), [*map(self._root, task.sizes)]
        for sweep in reversed([x for x in self._waiting if x.tasks][-_LOOKED_BACK:]):
            if (
                [*map(self._root, sweep.tasks[0].sizes)] == roots
                and not sweep.is_overtaken()
                and not any(_shared(x, y) for x in sweep.tasks for y in passed)
                and all(
                    a == b and a is not None for x in sweep.tasks for y in tasks for a, b in _shared(x, y)
                )
            ):
                self._require_equal(sweep.tasks[0].sizes, task.sizes)
                tasks, sweep.tasks = [*sweep.tasks, *tasks], []
            else:
                passed += sweep.tasks
        self._waiting.append(_Sweep(tasks))

    def finish(self) -> None:
        """Before the block of code that they are in ends."""
        while self._waiting:
            self._waiting.pop(0).emit()


def writing(target: Stored, source: Array, combine: Callable[..., Any] | None = None) -> Task:
    def act(index: Index) -> None:
        value = source.at(index).to(target.dtype)
        target.put(index, value := combine(target.at(index), value) if combine else value)
        target.memory.latest = value

    steps = (step for step, size in zip(target.line[1], target.shape, strict=True) if not is_number(size, 1))
    return Task(target.shape, act, source.reads, target.reads, not any(is_number(x, 0) for x in steps))


def with_sums_left_open(steps: Sequence[Step]) -> list[Step]:
    """What comes from a long sum waits until a large step needs it, so that the sweep stays open."""
    ordered, waiting, late = list[Step](), list[Step](), set[Symbol]()
    for step in steps:
        takes_small, gives_small = (all(is_small(x.shape) for x in xs) for xs in (step.reads, step.outputs))
        if not late.isdisjoint(step.reads):
            if takes_small and gives_small and not isinstance(step.call, Routine):
                waiting.append(step)
                late.update(step.outputs)
                continue
            ordered, waiting, late = ordered + waiting, [], set()
        ordered.append(step)
        late.update(step.outputs if gives_small and not takes_small and step.op in _SUMS else ())
    return ordered + waiting
