"""Arrays in compiled code: in registers, in memory, or only as the way to each element.

A size, a stride or an index is a Python integer where that is known while compiling, and else an `Int`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from opserve.base.arrays import DType
from opserve.kernels.cpu.control import loop
from opserve.kernels.cpu.conversion import element_type
from opserve.kernels.cpu.nests.frame import Memory
from opserve.kernels.cpu.nests.numbers import BOOL, INT64, Number, constant, from_parts, spread
from opserve.kernels.cpu.staging import Int, Staged, building

Shape: TypeAlias = tuple[Staged, ...]
Index: TypeAlias = Sequence[Staged]
# An index as a function of another: a start, and a step for each of the other's axes.
Line: TypeAlias = tuple[Staged, Sequence[Staged]]

SMALL = 24  # elements that are kept in registers
_UNROLLED = 4  # elements along the last axis of a larger array


def is_number(size: Staged, number: int) -> bool:
    return isinstance(size, int) and size == number


def size_key(size: Any) -> Any:
    return size.ir if isinstance(size, Int) else size


def plus(x: Staged, y: Staged) -> Staged:
    if is_number(x, 0) or is_number(y, 0) or isinstance(x, int) == isinstance(y, int) is True:
        return y if is_number(x, 0) else x if is_number(y, 0) else x + y
    return Int(building.get().add(Int.of(x).ir, Int.of(y).ir, flags=["nsw"]))


def times(x: Staged, y: Staged) -> Staged:
    for a, b in (x, y), (y, x):
        if isinstance(a, int) and (a in (0, 1) or isinstance(b, int)):
            return b if a == 1 else a and a * b
    return Int(building.get().mul(Int.of(x).ir, Int.of(y).ir, flags=["nsw"]))


def dot(xs: Sequence[Staged], ys: Sequence[Staged], start: Staged = 0) -> Staged:
    return reduce(plus, map(times, xs, ys), start)


def size_of(shape: Sequence[Staged]) -> Staged:
    return reduce(times, shape, 1)


def dense_strides(shape: Shape) -> Shape:
    return tuple(itertools.accumulate(shape[:0:-1], times, initial=1))[::-1] if shape else ()


def is_small(shape: Sequence[Any]) -> bool:
    return all(isinstance(x, int) for x in shape) and math.prod(shape) <= SMALL


def each(shape: Shape, is_outermost: bool = True) -> Iterator[Index]:
    """Every index, in loops or unrolled."""
    if is_small(shape) if is_outermost else _is_unrolled(shape):
        yield from np.ndindex(shape)
        return
    for at in [0] if is_number(shape[0], 1) else loop(0, shape[0]):
        for rest in each(shape[1:], is_outermost=False):
            yield at, *rest


def last_looped(shape: Shape) -> int:
    """The axis of the innermost loop that `each` makes for a shape that isn't small."""
    return max(at for at, size in enumerate(shape) if not (is_number(size, 1) or _is_unrolled(shape[at:])))


def _is_unrolled(shape: Shape) -> bool:
    return is_small(shape) and math.prod(shape) <= _UNROLLED


class Array:
    """`reads` has the memory that its elements come from. With each goes a key for the window there that it
    reads element for element, if it does."""

    def __init__(
        self, shape: Shape, dtype: DType, at: Callable[[Index], Any], reads: Mapping[Memory, Hashable] = {}
    ) -> None:
        self.shape, self.dtype, self.at, self.reads = tuple(shape), dtype, at, reads
        self.is_cheap = False  # whether an element may be asked for again and again
        self.is_awaited = False  # whether a sweep is still adding it up, and would end if it were read

    def seen(self, shape: Shape, lines: Sequence[Line], key: Hashable = None) -> Array:
        """A view: a line for each of its own axes."""
        view = Array(
            shape,
            self.dtype,
            lambda index: self.at([dot(index, steps, start) for start, steps in lines]),
            dict.fromkeys(self.reads),
        )
        view.is_cheap = self.is_cheap
        return view


class Registers(Array):
    def __init__(self, source: Array) -> None:
        elements = {index: source.at(index) for index in np.ndindex(source.shape)}

        def at(index: Index) -> Any:
            if all(isinstance(x, int) for x in index):
                # One that is out of range comes after a check that always fails.
                return elements.get(tuple(index)) or constant(0, source.dtype)
            return self._spilled.at(index)

        super().__init__(source.shape, source.dtype, at)
        self.is_cheap, self.elements = True, [*elements.values()]
        builder = building.get()
        self._place = builder.block, builder.block.instructions[-1:]

    @cached_property
    def _spilled(self) -> Stored:
        """For an index that only a run knows. It is written where the elements were made."""
        room, builder = on_stack(self.shape, self.dtype, lanes_of(self.elements)), building.get()
        (block, last), here = self._place, builder.block
        builder.position_after(last[0]) if last else builder.position_at_start(block)
        room.fill(self)
        builder.position_at_end(here)
        return room


def lanes_of(elements: Sequence[Any]) -> int:
    return max((getattr(part.ir.type, "count", 1) for x in elements for part in x.parts), default=1)


class Counting(Array):
    """Integers that are evenly spaced along each axis. As indices, they take a view."""

    def __init__(self, shape: Shape, line: Line) -> None:
        super().__init__(shape, INT64, lambda index: Number(Int.of(dot(index, line[1], line[0])).ir, INT64))
        self.line, self.is_cheap = line, True

    def seen(self, shape: Shape, lines: Sequence[Line], key: Hashable = None) -> Array:
        return Counting(shape, _composed(self.line, lines, len(shape)))


def _composed(outer: Line, lines: Sequence[Line], rank: int) -> Line:
    start, strides = outer
    steps = tuple(dot([steps[axis] for _, steps in lines], strides) for axis in range(rank))
    return dot([first for first, _ in lines], strides, start), steps


class Stored(Array):
    """With several `lanes`, each element is that of as many rows."""

    def __init__(
        self,
        memory: Memory,
        address: ir.Value,
        shape: Shape,
        dtype: DType,
        lanes: int = 1,
        line: Line | None = None,
        key: Hashable = (),
    ) -> None:
        super().__init__(shape, dtype, self._load, {memory: key})
        self.memory, self._address, self.lanes, self.is_cheap = memory, address, lanes, True
        self.line, self.is_whole = line or (0, dense_strides(shape)), line is None

    @property
    def address(self) -> ir.Value:
        self.memory.escapes += 1
        return self._address

    def seen(self, shape: Shape, lines: Sequence[Line], key: Hashable = None) -> Stored:
        line = _composed(self.line, lines, len(shape))
        key = (key, *map(size_key, self.shape[1:])) if self.is_whole and key is not None else None
        return Stored(self.memory, self._address, shape, self.dtype, self.lanes, line, key)

    def reshaped(self, shape: Shape, line: Line | None = None) -> Stored:
        """Of one that is whole."""
        key = None if line else ()
        return Stored(self.memory, self._address, shape, self.dtype, self.lanes, line, key)

    def _places(self, index: Index) -> list[ir.Value]:
        """The address of each part of an element."""
        builder, count = building.get(), 1 + (self.dtype.kind == "c")
        kind = element_type(self.dtype.char.lower() if count > 1 else self.dtype.char)
        kind = kind if self.lanes == 1 else ir.VectorType(kind, self.lanes)
        first, start = (
            times(dot(index, self.line[1], self.line[0]), count),
            builder.bitcast(self._address, kind.as_pointer()),
        )
        return [builder.gep(start, [Int.of(plus(first, at)).ir], inbounds=True) for at in range(count)]

    def _load(self, index: Index) -> Any:
        if self.memory.latest is not None:
            return self.memory.latest
        builder = building.get()
        parts = [builder.load(place, align=min(self.dtype.alignment, 4)) for place in self._places(index)]
        self.memory.accesses += parts
        if self.dtype == BOOL:
            parts = [builder.icmp_unsigned("!=", x, x.type(None)) for x in parts]
        return from_parts(parts, self.dtype)

    def put(self, index: Index, value: Any) -> None:
        builder, value = building.get(), value.to(self.dtype)
        parts = (value.to(np.dtype("uint8")) if self.dtype == BOOL else value).parts
        for part, place in zip(parts, self._places(index), strict=True):
            stored = part.ir if self.lanes == 1 else spread(part.ir, self.lanes)
            self.memory.accesses.append(builder.store(stored, place, align=min(self.dtype.alignment, 4)))

    def fill(self, source: Array) -> None:
        for index in each(self.shape):
            self.put(index, source.at(index))


def on_stack(shape: Shape, dtype: DType, lanes: int) -> Stored:
    builder, byte = building.get(), ir.IntType(8)
    with builder.goto_entry_block():
        room = builder.alloca(byte, max(math.prod(shape), 1) * dtype.itemsize * lanes)
        room.align = 64 if lanes > 1 else 16
    return Stored(Memory(), room, shape, dtype, lanes)


def unit(rank: int, axis: int, step: Staged = 1) -> list[Staged]:
    return [step if at == axis else 0 for at in range(rank)]


def swapped(array: Array, axis: int = 0) -> Array:
    """With this axis and the last exchanged: for a matrix, its transpose."""
    rank = len(array.shape)
    if axis == rank - 1:
        return array
    order = [{axis: rank - 1, rank - 1: axis}.get(at, at) for at in range(rank)]
    return array.seen(tuple(array.shape[at] for at in order), [(0, unit(rank, at)) for at in order])


def broadcast(array: Array, shape: Shape) -> Array:
    extra = len(shape) - len(array.shape)
    if not extra and all(is_number(x, 1) <= is_number(y, 1) for x, y in zip(array.shape, shape, strict=True)):
        return array
    return array.seen(
        shape,
        [(0, unit(len(shape), extra + axis, int(not is_number(x, 1)))) for axis, x in enumerate(array.shape)],
    )
