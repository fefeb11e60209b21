"""One body while it is being compiled: its values, and the memory that it may write over."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir

from opserve.base.arrays import FLOAT64, DType
from opserve.base.errors import ShapeMismatch, TooLarge
from opserve.expr.functions import FUNCTIONS
from opserve.expr.nodes import IntImm, PrimExpr, Var, fold
from opserve.kernels.cpu.nests.arrays import (
    Array,
    Counting,
    Registers,
    Shape,
    Stored,
    broadcast,
    is_number,
    is_small,
    on_stack,
    size_of,
    times,
    unit,
)
from opserve.kernels.cpu.nests.frame import Frame, Memory
from opserve.kernels.cpu.nests.numbers import INT64, Number, constant, function_of
from opserve.kernels.cpu.nests.sweeps import Sweeps, writing
from opserve.kernels.cpu.staging import Int, Staged, building
from opserve.program.form import Program, Symbol

_ON_SIZES = {"//": "floor_divide", "%": "remainder", "neg": "negative"}
_WHOLE = ("+", "-", "*", "//", "%", "neg", "min", "max")
_MOST_BYTES = 2.0**46


class Scope:
    def __init__(
        self,
        frame: Frame,
        program: Program,
        sizes: Mapping[Var, Staged],
        owned: Collection[Memory] = (),
        wide: Mapping[Symbol, int] = {},
    ) -> None:
        """The values that are `wide` have an element for each of several rows."""
        self.frame, self.program, self.wide = frame, program, wide
        self.sizes, self.owned = dict(sizes), set(owned)
        self.values: dict[Symbol, Array] = {}
        self.uses = Counter(
            [*(x for step in program.steps for x in dict.fromkeys(step.reads)), *program.outputs]
        )
        self.dying: Collection[Symbol] = ()  # that nothing reads after the current step
        self.lanes = 1  # of what the current step makes
        self.sweeps = Sweeps(self.require_shape)

    def lanes_of(self, symbol: Symbol) -> int:
        return self.wide.get(symbol, 1)

    def define(self, symbol: Symbol, value: Array) -> None:
        """A value is computed now if it is small, or would be computed more than once."""
        self.lanes = self.lanes_of(symbol)
        self.require_shape(
            value.shape, [x if type(x) is int else y for x, y in zip(symbol.shape, value.shape, strict=True)]
        )
        self.sizes.update((x, y) for x, y in zip(symbol.shape, value.shape, strict=True) if x in symbol.holes)
        for size, staged in zip(symbol.shape, value.shape, strict=True):
            self.sweeps.note_equal(size if isinstance(size, PrimExpr) else staged, staged)
        if any(
            type(x) is int and not isinstance(y, int) for x, y in zip(symbol.shape, value.shape, strict=True)
        ):
            value = with_shape(
                value, [x if type(x) is int else y for x, y in zip(symbol.shape, value.shape, strict=True)]
            )
        if is_small(value.shape) and not (isinstance(value, Registers | Counting) or value.is_awaited):
            value = Registers(value)
        self.values[symbol] = self.settled(value) if self.uses[symbol] > 1 else value

    def settled(self, value: Array) -> Array:
        """Such that it may be read many times."""
        return value if value.is_cheap else self.copied(value)

    def size(self, size: Any) -> Staged:
        return (
            self.number(size).as_int()
            if isinstance(size, PrimExpr) and not isinstance(size, IntImm)
            else int(size)
        )

    def number(self, expr: PrimExpr) -> Number:
        def leaf(part: Any) -> Any:
            return (
                Number(Int.of(self.sizes[part]).ir, INT64)
                if isinstance(part, Var)
                else constant(part.value, np.dtype(part.dtype))
            )

        def combine(name: str, *operands: Number) -> Any:
            is_whole = name in _WHOLE and all(x.dtype == INT64 for x in operands)
            ufunc = _ON_SIZES.get(name) or FUNCTIONS[name].__name__
            dtype = INT64 if is_whole else FLOAT64
            return function_of(ufunc, dtype)(*(x.to(dtype) for x in operands))  # type: ignore[misc]

        return fold(expr, leaf, combine)  # type: ignore[no-any-return]

    def require_shape(self, shape: Sequence[Staged], wanted: Sequence[Staged]) -> None:
        for x, y in zip(shape, wanted, strict=True):
            if x is not y:
                are_equal = x == y if isinstance(x, int) and isinstance(y, int) else Int.of(x).equals(y)
                self.frame.check(are_equal, "sizes that depend on values don't fit together", ShapeMismatch)
                self.sweeps.note_equal(x, y)

    def stretched(self, value: Array, shape: Shape) -> Array:
        """Broadcast. A size that only a run knows isn't taken to be 1."""
        padded = (*[1] * (len(shape) - len(value.shape)), *value.shape)
        pairs = [*zip(padded, shape, strict=True)]
        self.require_shape([y if is_number(x, 1) else x for x, y in pairs], shape)
        is_repeated = any(is_number(x, 1) and not is_number(y, 1) for x, y in pairs)
        return broadcast(self.settled(value) if is_repeated else value, shape)

    def room(self, shape: Shape, dtype: DType, memory: Memory | None = None) -> Stored:
        if is_small(shape) and memory is None:
            room = on_stack(shape, dtype, self.lanes)
            self.owned.add(room.memory)
            return room
        self.owned.add(memory := memory or self.frame.new_slot())
        self.frame.spend(count := size_of(shape))
        return stored_in(
            memory, self.frame.hold(memory, self.bytes_of(shape, dtype, count)), shape, dtype, self.lanes
        )

    def bytes_of(self, shape: Shape, dtype: DType, count: Staged) -> Staged:
        if not isinstance(count, int):  # or the product might wrap around, and the block be too small
            rough = reduce(operator.mul, (Number(Int.of(x).ir, INT64).to(FLOAT64) for x in shape))
            self.frame.check((rough < _MOST_BYTES).as_condition(), "an array is too large", TooLarge)
        return times(count, dtype.itemsize * self.lanes)

    def copied(self, value: Array, memory: Memory | None = None) -> Stored:
        self.sweeps.add(writing(room := self.room(value.shape, value.dtype, memory), value))
        return room

    def dense(self, value: Array) -> Stored:
        return value if isinstance(value, Stored) and value.is_whole else self.copied(value)

    def is_ours(self, value: Array) -> bool:
        return (
            isinstance(value, Stored)
            and value.is_whole
            and value.memory in self.owned
            and value.lanes == self.lanes
        )

    def may_overwrite(self, symbol: Symbol, still_read: Collection[Symbol]) -> bool:
        return symbol in self.dying and symbol not in still_read and self.is_ours(self.values[symbol])

    def writable(self, symbol: Symbol, still_read: Collection[Symbol] = ()) -> Stored:
        """The value's own memory if this step is the last to read it, and else a copy.

        Whatever else comes from that memory, and is read later, is copied out of it first.
        """
        value: Any = self.values[symbol]
        if not self.may_overwrite(symbol, still_read):
            return self.copied(value)
        lanes = self.lanes
        for other, array in self.values.items():
            if (
                value.memory in array.reads
                and other is not symbol
                and (other not in self.dying or other in still_read)
            ):
                self.lanes = self.lanes_of(other)
                self.values[other] = self.copied(array)
        self.lanes = lanes
        return value  # type: ignore[no-any-return]


def stored_in(memory: Memory, address: Int, shape: Shape, dtype: DType, lanes: int = 1) -> Stored:
    return Stored(
        memory, building.get().inttoptr(address.ir, ir.IntType(8).as_pointer()), shape, dtype, lanes
    )


def with_shape(value: Array, shape: Sequence[Staged]) -> Array:
    """For sizes that are known to be the same."""
    if isinstance(value, Stored) and value.is_whole:
        return value.reshaped(tuple(shape))
    return value.seen(tuple(shape), [(0, unit(len(shape), axis)) for axis in range(len(shape))])
