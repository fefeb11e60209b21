"""The small language that kernels are written in.

A kernel is a Python function that runs once, on stand-ins for its arguments. What it does with them is
recorded as LLVM instructions. So an ordinary `for` or `if` is unrolled or decided at compile time, while
`loop`, `when` and `cases` of `control.py` become loops and branches of the compiled code.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from opserve.kernels.cpu.target import LANES

Staged: TypeAlias = Any  # a number or an address while planning; an Int, Vector or Pointer while compiling


BOOL, I32, I64, F32, VOID = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.VoidType()
FLOATS, INTS = (ir.VectorType(element, LANES) for element in (F32, I32))
F64 = ir.DoubleType()
DOUBLES = ir.VectorType(F64, LANES)
POINTER = F32.as_pointer()

building: ContextVar[ir.IRBuilder] = ContextVar("building")


def call(name: str, returns: ir.Type, *operands: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a function of the C library."""
    builder = building.get()
    signature = ir.FunctionType(returns, [operand.type for operand in operands])
    return builder.call(
        builder.module.globals.get(name) or ir.Function(builder.module, signature, name), operands
    )


def _instruction(name: str, *options: str, swap: bool = False, gives: str | None = None) -> Any:
    def method(self: _Register, other: Staged) -> Staged:
        operands = (self.ir, self.of(other).ir)[:: -1 if swap else 1]
        result = getattr(building.get(), name)(*options, *operands)
        return (Condition if gives else type(self))(result)

    return method


def _comparisons(instruction: str, *signs: str) -> list[Any]:
    return [_instruction(instruction, sign, gives="condition") for sign in signs]


class _Register:
    def __init__(self, value: ir.Value) -> None:
        self.ir = value

    @classmethod
    def of(cls, value: Staged) -> Staged:
        return value

    def __bool__(self) -> bool:
        raise TypeError("a staged value is known only at run time; use `when` or `where`")


class Condition(_Register):
    """A yes or no, or one per lane."""

    __and__, __or__ = _instruction("and_"), _instruction("or_")

    def __invert__(self) -> Condition:
        return Condition(building.get().not_(self.ir))

    def in_first_lane(self) -> Condition:
        """One yes or no, to branch on."""
        return Condition(building.get().extract_element(self.ir, I32(0)))

    def in_any_lane(self) -> Condition:
        return Condition(call(f"llvm.vector.reduce.or.v{LANES}i1", BOOL, self.ir))


class Int(_Register):
    """A 64-bit integer. `//` and `%` are for operands that aren't negative."""

    @classmethod
    def of(cls, value: Staged) -> Staged:
        return value if isinstance(value, _Register) else cls(I64(int(value)))

    __add__ = __radd__ = _instruction("add")
    __mul__ = __rmul__ = _instruction("mul")
    __sub__, __rsub__ = _instruction("sub"), _instruction("sub", swap=True)
    __floordiv__, __mod__ = _instruction("udiv"), _instruction("urem")
    __lt__, __le__, __gt__, __ge__, equals = _comparisons("icmp_signed", "<", "<=", ">", ">=", "==")

    def within(self, size: Staged) -> Condition:
        """0 <= self < size."""
        return Condition(building.get().icmp_unsigned("<", self.ir, Int.of(size).ir))

    def to_vector(self) -> Vector:
        return Vector(_splat(building.get().sitofp(self.ir, F32)))

    def to_integers(self) -> Integers:
        return Integers(_splat(self.ir))

    def to_doubles(self) -> Doubles:
        return Doubles(_splat(building.get().sitofp(self.ir, F64)))


class Lanes(_Register):
    """`LANES` elements of any type."""

    def lanes(self) -> list[ir.Value]:
        return [building.get().extract_element(self.ir, I32(lane)) for lane in range(LANES)]

    @staticmethod
    def holding(vector: ir.Value) -> Staged:
        element = vector.type.element
        return (Vector if element == F32 else Doubles if element == F64 else Lanes)(vector)

    @staticmethod
    def from_lanes(lanes: Iterable[ir.Value]) -> Staged:
        scalars = list(lanes)
        vector = ir.VectorType(scalars[0].type, LANES)(None)
        for index, lane in enumerate(scalars):
            vector = building.get().insert_element(vector, lane, I32(index))
        return Lanes.holding(vector)


class Vector(Lanes):
    """`LANES` floats. A Python number stands for a vector full of it."""

    TYPE = FLOATS

    @classmethod
    def of(cls, value: Staged) -> Staged:
        return value if isinstance(value, _Register) else cls(FLOATS([float(np.float32(value))] * LANES))

    __add__ = __radd__ = _instruction("fadd")
    __mul__ = __rmul__ = _instruction("fmul")
    __sub__, __rsub__ = _instruction("fsub"), _instruction("fsub", swap=True)
    __truediv__, __rtruediv__ = _instruction("fdiv"), _instruction("fdiv", swap=True)
    __lt__, __le__, __gt__, __ge__, equals = _comparisons("fcmp_ordered", "<", "<=", ">", ">=", "==")
    (differs,) = _comparisons("fcmp_unordered", "!=")

    def __neg__(self) -> Vector:
        return type(self)(building.get().fneg(self.ir))

    def __abs__(self) -> Vector:
        return intrinsic("fabs", self)

    def to(self, kind: type[Vector]) -> Staged:
        """In single or double precision."""
        resize = building.get().fpext if kind is Doubles else building.get().fptrunc
        return self if type(self) is kind else kind(resize(self.ir, kind.TYPE))

    def across(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """All lanes combined, in every lane."""
        vector = self
        for bit in range(LANES.bit_length() - 1):
            order = INTS([lane ^ (1 << bit) for lane in range(LANES)])
            vector = combine(vector, type(self)(building.get().shuffle_vector(vector.ir, vector.ir, order)))
        return vector


class Doubles(Vector):
    TYPE = DOUBLES

    @classmethod
    def of(cls, value: Staged) -> Staged:
        return value if isinstance(value, _Register) else cls(DOUBLES([float(value)] * LANES))


class Integers(Lanes):
    """`LANES` 64-bit integers, which wrap around."""

    TYPE = ir.VectorType(I64, LANES)

    @classmethod
    def of(cls, value: Staged) -> Staged:
        return value if isinstance(value, _Register) else cls(cls.TYPE([int(value)] * LANES))

    __add__, __sub__, __mul__ = _instruction("add"), _instruction("sub"), _instruction("mul")
    __lt__, __le__, __gt__, __ge__ = _comparisons("icmp_signed", "<", "<=", ">", ">=")
    equals, differs = _comparisons("icmp_signed", "==", "!=")

    def __neg__(self) -> Integers:
        return Integers(building.get().neg(self.ir))


class Words(Lanes):
    """`LANES` 32-bit integers, which wrap around. `>>` keeps the sign."""

    @classmethod
    def of(cls, value: Staged) -> Staged:
        return value if isinstance(value, _Register) else cls(INTS([int(value)] * LANES))

    @classmethod
    def inside(cls, vector: Lanes) -> Words:
        """The same bits, as `as_floats` gives them back."""
        return cls(building.get().bitcast(vector.ir, INTS))

    __add__, __sub__, __mul__ = _instruction("add"), _instruction("sub"), _instruction("mul")
    __and__, __xor__ = _instruction("and_"), _instruction("xor")
    __lshift__, __rshift__ = _instruction("shl"), _instruction("ashr")

    def as_floats(self) -> Vector:
        return Vector(building.get().bitcast(self.ir, FLOATS))

    def converted(self) -> Vector:
        return Vector(building.get().sitofp(self.ir, FLOATS))


class Pointer(_Register):
    """The address of elements, which are floats in most kernels. With a `count`, only so many are touched."""

    def __add__(self, elements: Staged) -> Pointer:
        return Pointer(building.get().gep(self.ir, [Int.of(elements).ir]))

    def like(self, other: Pointer) -> Pointer:
        """The same address, for the other's kind of elements."""
        return Pointer(building.get().bitcast(self.ir, other.ir.type))

    @property
    def vector_type(self) -> ir.VectorType:
        return ir.VectorType(self.ir.type.pointee, LANES)

    def _vectors(self) -> ir.Value:
        return building.get().bitcast(self.ir, self.vector_type.as_pointer())

    def load(self, count: Staged = None, fill: float = 0) -> Staged:
        if count is None:
            return Lanes.holding(building.get().load(self._vectors(), align=1))
        kind = self.vector_type
        operands = (self._vectors(), I32(1), first_lanes(count).ir, kind([fill] * LANES))
        return Lanes.holding(call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, *operands))

    def store(self, vector: Lanes, count: Staged = None) -> None:
        if count is None:
            building.get().store(vector.ir, self._vectors(), align=1)
        else:
            operands = (vector.ir, self._vectors(), I32(1), first_lanes(count).ir)
            call(f"llvm.masked.store.{_suffix(self.vector_type)}.p0", VOID, *operands)

    def store_first(self, vector: Lanes) -> None:
        building.get().store(vector.lanes()[0], self.ir)

    def broadcast(self) -> Staged:
        return Lanes.holding(_splat(building.get().load(self.ir, align=1)))

    def integer(self) -> Int:
        """The int32 that lies here in place of a float."""
        builder = building.get()
        return Int(builder.sext(builder.bitcast(builder.load(self.ir, align=4), I32), I64))

    def whole_number(self, signed: bool) -> Int:
        """For an address of integers."""
        builder = building.get()
        return Int((builder.sext if signed else builder.zext)(builder.load(self.ir), I64))

    def _spread(self, stride: Int, count: Staged) -> list[ir.Value]:
        if count is None:  # step by step, since every multiple of the stride would take a register
            return [x.ir for x in itertools.accumulate([stride] * (LANES - 1), operator.add, initial=self)]
        # Lanes past `count` go to the first element, so that they stay in bounds.
        steps = (where(count > lane, Int.of(lane), 0) for lane in range(LANES))
        return [(self + stride * step).ir for step in steps]

    def gather(self, stride: Int, count: Staged = None) -> Staged:
        return Lanes.from_lanes(building.get().load(address) for address in self._spread(stride, count))

    def scatter(self, vector: Lanes, stride: Int, count: Staged = None) -> None:
        for lane, address in reversed([*zip(vector.lanes(), self._spread(stride, count), strict=True)]):
            building.get().store(lane, address)

    def scratch(self, vectors: Staged = 1) -> Pointer:
        """Room on the stack for vectors of the same elements. Unless its size is fixed, ask outside loops."""
        builder = building.get()
        with builder.goto_entry_block() if isinstance(vectors, int) else nullcontext():
            room = builder.alloca(self.vector_type, Int.of(vectors).ir)
        return Pointer(builder.bitcast(room, self.ir.type))

    def prefetch(self, near: bool = True) -> None:
        """Start to load this line into the first or the second cache. Any address is harmless."""
        call(
            "llvm.prefetch.p0",
            VOID,
            building.get().bitcast(self.ir, POINTER),
            I32(0),
            I32(3 if near else 2),
            I32(1),
        )


class Cell:
    """A variable: the way to carry a value out of a loop or a branch."""

    def __init__(self, initial: Staged) -> None:
        builder = building.get()
        self._kind = type(initial)
        with builder.goto_entry_block():
            self._slot = builder.alloca(initial.ir.type)
        self.value = initial

    @classmethod
    def holding(cls, kind: ir.Type) -> Cell:
        return cls(Lanes(kind(ir.Undefined)))

    @property
    def value(self) -> Staged:
        return self._kind(building.get().load(self._slot))

    @value.setter
    def value(self, value: Staged) -> None:
        building.get().store(self._kind.of(value).ir, self._slot)


class LongSum:
    """A sum of any number of vectors. It is kept in float64, since a million terms drift by 1% in float32."""

    def __init__(self) -> None:
        self._total = Cell(Doubles.of(0))

    def add(self, term: Vector) -> None:
        self._total.value += term.to(Doubles)

    @property
    def value(self) -> Staged:
        return self._total.value.to(Vector)


class PointerTable:
    """An array of pointers on the stack. They come back as pointers to floats."""

    def __init__(self, length: Int) -> None:
        self._slots = building.get().alloca(POINTER, length.ir)

    def __getitem__(self, index: Int) -> Pointer:
        return Pointer(building.get().load(building.get().gep(self._slots, [index.ir])))

    def __setitem__(self, index: Int, pointer: Pointer) -> None:
        builder = building.get()
        builder.store(builder.bitcast(pointer.ir, POINTER), builder.gep(self._slots, [index.ir]))


def transposed(rows: Sequence[Staged]) -> list[Staged]:
    """A square of `LANES` vectors. Each round zips the first half of them with the second."""
    half = LANES // 2
    orders = [INTS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [
            type(a)(building.get().shuffle_vector(a.ir, b.ir, order)) for a, b in pairs for order in orders
        ]
    return list(rows)


def _splat(scalar: ir.Value) -> ir.Value:
    empty = ir.VectorType(scalar.type, LANES)(None)
    return building.get().shuffle_vector(
        building.get().insert_element(empty, scalar, I32(0)), empty, INTS(None)
    )


def _suffix(kind: ir.VectorType) -> str:
    return f"v{LANES}{kind.element.intrinsic_name}"


def splat_double(bits: Int) -> Doubles:
    return Doubles(_splat(building.get().bitcast(bits.ir, F64)))


def splat_bits(bits: Int) -> Vector:
    """A vector full of the float whose bits are the low 32 of an integer."""
    return Vector(_splat(building.get().bitcast(building.get().trunc(bits.ir, I32), F32)))


def first_lanes(count: Int) -> Condition:
    limit = _splat(building.get().trunc(count.ir, I32))
    return Condition(building.get().icmp_signed("<", INTS(list(range(LANES))), limit))


def intrinsic(name: str, *operands: Staged) -> Vector:
    kind = Doubles if Doubles in map(type, operands) else Vector
    return kind(call(f"llvm.{name}.{_suffix(kind.TYPE)}", kind.TYPE, *(kind.of(x).ir for x in operands)))


def fma(left: Staged, right: Staged, addend: Staged) -> Vector:
    return intrinsic("fmuladd", left, right, addend)


def where(condition: Condition, yes: Staged, no: Staged) -> Staged:
    kind = type(yes if isinstance(yes, _Register) else no)
    return kind(building.get().select(condition.ir, kind.of(yes).ir, kind.of(no).ir))


def at_most(value: Staged, bound: Staged) -> Staged:
    """The smaller. A NaN in `value` stays."""
    return where(value > bound, bound, value)


def at_least(value: Staged, bound: Staged) -> Staged:
    return where(value < bound, bound, value)
