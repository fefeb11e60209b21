"""Elementwise steps inside a loop. Most give only the way to each element."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import DType
from opserve.base.errors import InvalidInput, PluginFailed
from opserve.expr.nodes import PrimExpr
from opserve.kernels.cpu.control import vector_loop
from opserve.kernels.cpu.conversion import element_type
from opserve.kernels.cpu.nests.arrays import (
    Array,
    Counting,
    Index,
    Registers,
    Shape,
    each,
    is_number,
    is_small,
    lanes_of,
    size_of,
)
from opserve.kernels.cpu.nests.numbers import (
    BOOL,
    COSTLY,
    INT64,
    Number,
    constant,
    from_parts,
    function_of,
    on_lanes,
    small_power,
    spread,
)
from opserve.kernels.cpu.nests.scope import Scope
from opserve.kernels.cpu.staging import Cell, Int, Lanes, Pointer, Staged, building
from opserve.program.form import Step


class Variable:
    """An element that is carried through a loop, or out of a branch."""

    def __init__(self, dtype: DType, lanes: int) -> None:
        self._dtype, self._lanes = dtype, lanes
        self._cells = [Cell.holding(self._widened(part.ir).type) for part in constant(0, dtype).parts]

    def _widened(self, value: Any) -> Any:
        return value if self._lanes == 1 else spread(value, self._lanes)

    def get(self) -> Any:
        return from_parts([cell.value.ir for cell in self._cells], self._dtype)

    def set(self, value: Any) -> None:
        for cell, part in zip(self._cells, value.to(self._dtype).parts, strict=True):
            cell.value = Lanes(self._widened(part.ir))


def common_shape(arrays: Sequence[Array]) -> Shape:
    """A size that is known while compiling is preferred."""
    rank = max(len(x.shape) for x in arrays)
    columns = zip(*((*[1] * (rank - len(x.shape)), *x.shape) for x in arrays), strict=True)
    return tuple(
        min((x for x in sizes if not is_number(x, 1)), key=lambda x: not isinstance(x, int), default=1)
        for sizes in columns
    )


def all_reads(arrays: Sequence[Array]) -> dict[Any, Any]:
    """Of one that takes the same element of each."""
    reads = dict[Any, Any]()
    for memory, key in (item for x in arrays for item in x.reads.items()):
        reads[memory] = key if reads.get(memory, key) == key else None
    return reads


def lazy(scope: Scope, function: Callable[..., Any], dtype: DType, operands: Sequence[Array]) -> Array:
    shape = common_shape(operands)
    arrays = [scope.stretched(x, shape) for x in operands]

    def at(index: Index) -> Any:
        elements = {id(x): x for x in arrays}
        found = {key: x.at(index) for key, x in elements.items()}
        return function(*(found[id(x)] for x in arrays))

    return Array(shape, dtype, at, all_reads(arrays))


def _computed_in(step: Step) -> list[DType] | None:
    """The dtype that NumPy gives each operand."""
    operator_: Any = step.call.own
    function, result = operator_.row.function, step.specs[0].dtype
    given = operator_.operands(step.call.env, [x.dtype for x in step.reads])
    kinds = [
        (int if "int" in x.dtype else float)
        if isinstance(x, PrimExpr)
        else x
        if isinstance(x, np.dtype)
        else BOOL
        if type(x) is bool
        else type(x)
        for x in given
    ]
    if isinstance(function, np.ufunc):
        dtypes = [*function.resolve_dtypes((*kinds, None))[:-1]]
        fits = all(
            type(x) is not int or y.kind not in "iu" or np.iinfo(y).min <= x <= np.iinfo(y).max
            for x, y in zip(given, dtypes, strict=True)
        )
        return dtypes if len({*dtypes}) == 1 and fits else None
    if step.op in ("np::real", "np::imag"):
        return given  # type: ignore[no-any-return]
    return [BOOL, result, result] if step.op == "np::where" else [result] * len(given)


def function_for(step: Step) -> tuple[Callable[..., Any], list[DType]] | None:
    name, exponent = step.op.removeprefix("np::"), step.call.kwargs.get("rhs")
    if len(step.reads) == 2 and step.reads[1].digest and not step.reads[1].shape:
        exponent = step.reads[1].contents.item()  # type: ignore[union-attr]
    if (dtypes := _computed_in(step)) is None:
        return None
    if (
        name in ("power", "float_power")
        and not isinstance(exponent, PrimExpr | None)
        and (power := small_power(exponent, dtypes[0]))
    ):
        return (lambda x, _: power(x)), dtypes
    function = function_of(name, dtypes[-1])
    return function and (function, dtypes)


def elementwise(scope: Scope, step: Step, *inputs: Array, computing: Any = None) -> Array:
    function, dtypes = computing or function_for(step)  # type: ignore[misc]
    function = operator.mul if step.op == "np::times" and scope.frame.is_hasty else function
    given, result = step.call.own.operands(step.call.env, inputs), step.specs[0].dtype  # type: ignore[attr-defined]
    numbers = [
        x
        if isinstance(x, Array)
        else scalar(scope.number(x).to(dtype) if isinstance(x, PrimExpr) else constant(x, dtype))
        for x, dtype in zip(given, dtypes, strict=True)
    ]
    if result == INT64 and (line := _counted_on(step.op, numbers)):
        return line
    in_c, shape = COSTLY.get(step.op.removeprefix("np::")), common_shape(numbers)
    if (
        in_c
        and function is function_of(step.op[4:], result)
        and result.kind == "f"
        and scope.lanes == 1
        and not is_small(shape)
    ):
        return _in_vectors(
            scope,
            in_c,
            [
                lazy(scope, lambda x, _: x.to(result), result, [x, Array(shape, BOOL, lambda index: None)])
                for x in numbers
            ],
        )
    return lazy(
        scope,
        lambda *xs: function(*(x.to(y) for x, y in zip(xs, dtypes, strict=True))).to(result),
        result,
        numbers,
    )


def scalar(number: Any) -> Array:
    return Registers(Array((), number.dtype, lambda index: number))


def _in_vectors(scope: Scope, name: str, operands: Sequence[Array]) -> Array:
    """LLVM has no vector forms of its own for these."""
    rooms = [*map(scope.copied, operands)]
    kind = element_type(rooms[0].dtype.char).as_pointer()
    starts = [Pointer(building.get().bitcast(x.address, kind)) for x in rooms]
    for offset, count in vector_loop(Int.of(size_of(rooms[0].shape))):
        result = on_lanes(name, [(x + offset).load(count, fill=1).ir for x in starts])
        (starts[0] + offset).store(Lanes(result), count)
    return rooms[0]


def _counted_on(op: str, operands: Sequence[Array]) -> Array | None:
    """Evenly spaced integers stay so when a number is added, or they are multiplied by one."""
    lines, others = [x for x in operands if isinstance(x, Counting)], [x for x in operands if not x.shape]
    if (
        op not in ("np::add", "np::multiply")
        or len(lines) != 1
        or len(others) != 1
        or not lines[0].shape
        or lanes_of(others[0].at(()).parts) > 1
    ):
        return None
    (start, steps), number = lines[0].line, as_index(others[0].at(()))
    if op == "np::add":
        return Counting(lines[0].shape, (start + number, steps))
    return (
        Counting(lines[0].shape, (start * number, [step * number for step in steps]))
        if isinstance(number, int)
        else None
    )


def as_index(number: Number) -> Staged:
    return number.ir.constant if isinstance(getattr(number.ir, "constant", None), int) else number.as_int()


def cast(scope: Scope, step: Step, data: Array) -> Array:
    dtype = step.specs[0].dtype
    return data if data.dtype == dtype else lazy(scope, lambda x: x.to(dtype), dtype, [data])


def checked(scope: Scope, step: Step, data: Array, is_right: Array) -> Array:
    kwargs = step.call.kwargs
    for index in each(is_right.shape):
        scope.frame.check(
            is_right.at(index).in_all_lanes(),
            kwargs["problem"],
            InvalidInput if kwargs["is_callers"] else PluginFailed,
        )
    return data
