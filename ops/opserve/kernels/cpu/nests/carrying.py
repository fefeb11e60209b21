"""What goes from one turn to the next, out of a branch, or onto a loop's stacks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.kernels.cpu.nests.arrays import (
    Array,
    Registers,
    Shape,
    Stored,
    each,
    is_small,
    plus,
    size_of,
    unit,
)
from opserve.kernels.cpu.nests.elements import Variable
from opserve.kernels.cpu.nests.frame import Memory
from opserve.kernels.cpu.nests.numbers import in_lane
from opserve.kernels.cpu.nests.scope import Scope, stored_in
from opserve.kernels.cpu.nests.sweeps import writing
from opserve.kernels.cpu.staging import Cell, Int, Staged, at_most
from opserve.operators.solver import has_holes
from opserve.program.form import Symbol


class Home:
    """Where a value is between two turns, or after either side of a branch."""

    def __init__(self, scope: Scope, like: Symbol) -> None:
        self._dtype, self.lanes, self.is_small = like.spec.dtype, scope.lanes_of(like), is_small(like.shape)
        self._shape = [x if type(x) is int else Cell(Int.of(0)) for x in like.shape]
        self._elements = (
            {index: Variable(self._dtype, self.lanes) for index in np.ndindex(like.shape)}
            if self.is_small
            else {}
        )
        self.memory: Memory | None = None

    @property
    def is_fixed(self) -> bool:
        return all(type(x) is int for x in self._shape)

    def begin(self, scope: Scope, value: Any) -> None:
        if not self.is_small and value.memory.slot is None:
            value = scope.copied(value, scope.frame.new_slot())
        self.memory = None if self.is_small else value.memory
        self.note(scope, value)

    def note(self, scope: Scope, value: Array) -> None:
        """Its sizes and, if it is small, its elements."""
        scope.require_shape(
            value.shape, [x if type(x) is int else y for x, y in zip(self._shape, value.shape, strict=True)]
        )
        for cell, size in zip(self._shape, value.shape, strict=True):
            if isinstance(cell, Cell):
                cell.value = size
        for index, variable in self._elements.items():
            variable.set(value.at(index))

    def value(self, scope: Scope) -> Array:
        shape = tuple(x.value if isinstance(x, Cell) else x for x in self._shape)
        if self.memory is None:
            return Registers(Array(shape, self._dtype, lambda index: self._elements[tuple(index)].get()))
        scope.owned.add(self.memory)
        return stored_in(self.memory, scope.frame[self.memory.slot], shape, self._dtype, self.lanes)  # type: ignore[index]


def move(scope: Scope, values: Sequence[Array], homes: Sequence[Home]) -> None:
    """All at once. A large value is written over its home's last one, or else they trade their blocks."""
    sources, in_place = dict[Home, Any](), list[tuple[Home, Array]]()
    for at, (value, home) in enumerate(zip(values, homes, strict=True)):
        scope.lanes = home.lanes
        home.note(scope, value)
        is_shared = any(home.memory in x.reads for other, x in enumerate(values) if other != at)
        memory = getattr(value, "memory", None)
        if home.is_small:
            continue
        if scope.is_ours(value) and memory.slot is not None and memory not in sources.values():  # type: ignore[union-attr]
            sources[home] = memory
        elif home.memory and home.is_fixed and value.reads.get(home.memory, ()) == () and not is_shared:
            in_place.append((home, value))
        else:
            sources[home] = scope.copied(value, scope.frame.new_slot()).memory
    for home, value in in_place:
        scope.lanes = home.lanes
        scope.copied(value, home.memory)
    scope.sweeps.finish()
    while sources:
        home, source = sources.popitem()
        home.memory = home.memory or source
        if source is not home.memory:
            scope.frame.trade(source, home.memory)
            sources = {x: source if memory is home.memory else memory for x, memory in sources.items()}


class Pile:
    """The pieces that a loop joins."""

    def __init__(self, scope: Scope, like: Symbol, turns: Staged) -> None:
        self._dtype, self._lanes, self._rest = (
            like.spec.dtype,
            scope.lanes_of(like),
            tuple(map(scope.size, like.shape[1:])),
        )
        self._memory, self._length = scope.frame.new_slot(), Cell(Int.of(0))
        self._is_reserved = turns is not None and not has_holes(like.shape[0])
        if self._is_reserved:
            self._reserve(scope, (turns, scope.size(like.shape[0])), keeps_contents=False)

    def _reserve(self, scope: Scope, sizes: Shape, keeps_contents: bool) -> None:
        scope.lanes, shape = self._lanes, (*sizes, *self._rest)
        scope.frame.hold(self._memory, scope.bytes_of(shape, self._dtype, size_of(shape)), keeps_contents)

    def add(self, scope: Scope, piece: Array) -> None:
        start, rank = self._length.value, len(piece.shape)
        scope.require_shape(piece.shape[1:], self._rest)
        self._length.value = plus(start, piece.shape[0])
        if not self._is_reserved:
            self._reserve(scope, (self._length.value,), keeps_contents=True)
        lines = [(start if axis == 0 else 0, unit(rank, axis)) for axis in range(rank)]
        scope.sweeps.add(writing(self._whole(scope).seen(piece.shape, lines), piece))

    def add_rows(self, scope: Scope, piece: Array, lanes: int, count: Int) -> None:
        """A row from each lane, up to `count` rows in all."""
        start = self._length.value
        self._length.value = end = at_most(start + lanes, count)
        if not self._is_reserved:
            self._reserve(scope, (end,), keeps_contents=True)
        whole, places = self._whole(scope), [at_most(start + lane, end - 1) for lane in range(lanes)]
        for index in each(self._rest, is_outermost=False):
            element = piece.at([0, *index])
            for lane, place in enumerate(places):
                whole.put([place, *index], in_lane(element, lane))

    def _whole(self, scope: Scope) -> Stored:
        shape = (self._length.value, *self._rest)
        return stored_in(self._memory, scope.frame[self._memory.slot], shape, self._dtype, self._lanes)  # type: ignore[index]

    def value(self, scope: Scope) -> Array:
        scope.owned.add(self._memory)
        return self._whole(scope)
