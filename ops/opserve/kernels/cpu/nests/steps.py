"""How each primitive is compiled inside a loop. A rule gives None to leave a step to its reference."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from opserve.base.arrays import FLOAT32, FLOAT64, DType
from opserve.base.errors import InvalidInput, PluginFailed
from opserve.expr.nodes import PrimExpr
from opserve.expr.sizes import is_given, usual
from opserve.kernels.cpu.control import vector_loop
from opserve.kernels.cpu.nests.arrays import (
    Array,
    Counting,
    Index,
    Line,
    Registers,
    Shape,
    Stored,
    dense_strides,
    dot,
    each,
    is_number,
    is_small,
    lanes_of,
    plus,
    size_of,
    unit,
)
from opserve.kernels.cpu.nests.numbers import (
    BOOL,
    COSTLY,
    INT64,
    Number,
    constant,
    from_lanes,
    from_parts,
    function_of,
    in_lane,
    maximum,
    minimum,
    on_lanes,
    small_power,
    spread,
)
from opserve.kernels.cpu.nests.numbers import where as choose
from opserve.kernels.cpu.nests.scope import Scope
from opserve.kernels.cpu.staging import Cell, Int, Lanes, Pointer, Staged, at_least, at_most, where
from opserve.operators.shapes import normalize_axes
from opserve.primitives.elementwise import Elementwise
from opserve.program.form import Step, Symbol

_OUT_OF_RANGE = "an index is out of range"
_FOR_BLAS = 48**3  # multiplications in a product of matrices
_LOOSE = ("reassoc", "contract")  # a sum's terms may be added in any order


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


def _common(arrays: Sequence[Array]) -> Shape:
    """A size that is known while compiling is preferred."""
    rank = max(len(x.shape) for x in arrays)
    columns = zip(*((*[1] * (rank - len(x.shape)), *x.shape) for x in arrays), strict=True)
    return tuple(
        min((x for x in sizes if not is_number(x, 1)), key=lambda x: not isinstance(x, int), default=1)
        for sizes in columns
    )


def _lazy(scope: Scope, function: Callable[..., Any], dtype: DType, operands: Sequence[Array]) -> Array:
    shape, reads = _common(operands), dict[Any, Any]()
    arrays = [scope.stretched(x, shape) for x in operands]
    for memory, key in (item for x in arrays for item in x.reads.items()):
        reads[memory] = key if reads.get(memory, key) == key else None

    def at(index: Index) -> Any:
        elements = {id(x): x for x in arrays}
        found = {key: x.at(index) for key, x in elements.items()}
        return function(*(found[id(x)] for x in arrays))

    return Array(shape, dtype, at, reads)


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


def _function(step: Step) -> tuple[Callable[..., Any], list[DType]] | None:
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
    function, dtypes = computing or _function(step)  # type: ignore[misc]
    given, result = step.call.own.operands(step.call.env, inputs), step.specs[0].dtype  # type: ignore[attr-defined]
    numbers = [
        x
        if isinstance(x, Array)
        else scalar(scope.number(x).to(dtype) if isinstance(x, PrimExpr) else constant(x, dtype))
        for x, dtype in zip(given, dtypes, strict=True)
    ]
    if result == INT64 and (line := _counted_on(step.op, numbers)):
        return line
    in_c, shape = COSTLY.get(step.op.removeprefix("np::")), _common(numbers)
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
                _lazy(scope, lambda x, _: x.to(result), result, [x, Array(shape, BOOL, lambda index: None)])
                for x in numbers
            ],
        )
    return _lazy(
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
    starts = [Pointer(x.places([0] * len(x.shape))[0]) for x in rooms]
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
    (start, steps), number = lines[0].line, _index(others[0].at(()))
    if op == "np::add":
        return Counting(lines[0].shape, (start + number, steps))
    return (
        Counting(lines[0].shape, (start * number, [step * number for step in steps]))
        if isinstance(number, int)
        else None
    )


def _index(number: Number) -> Staged:
    return number.ir.constant if isinstance(getattr(number.ir, "constant", None), int) else number.as_int()


def cast(scope: Scope, step: Step, data: Array) -> Array:
    dtype = step.specs[0].dtype
    return data if data.dtype == dtype else _lazy(scope, lambda x: x.to(dtype), dtype, [data])


def checked(scope: Scope, step: Step, data: Array, is_right: Array) -> Array:
    kwargs = step.call.kwargs
    for index in each(is_right.shape):
        scope.frame.check(
            is_right.at(index).in_all_lanes(),
            kwargs["problem"],
            InvalidInput if kwargs["is_callers"] else PluginFailed,
        )
    return data


def _new_shape(scope: Scope, step: Step, data: Array) -> list[Staged]:
    kwargs, rank = step.call.kwargs, len(step.specs[0].shape)
    if step.op == "np::expand_dims":
        sizes = iter(data.shape)
        return [1 if axis in normalize_axes(kwargs["axis"], rank) else next(sizes) for axis in range(rank)]
    if step.op == "np::squeeze":
        axes = normalize_axes(kwargs["axis"], len(data.shape))
        scope.require_shape([data.shape[axis] for axis in axes], [1] * len(axes))
        return [size for axis, size in enumerate(data.shape) if axis not in axes]
    if step.op == "np::unfollowed":
        return [*data.shape]
    return [*map(scope.size, step.specs[0].shape)]


def reshape(scope: Scope, step: Step, data: Array, *_: Array) -> Array:
    shape = tuple(_new_shape(scope, step, data))
    old, new = ([axis for axis, size in enumerate(x) if not is_number(size, 1)] for x in (data.shape, shape))
    pairs = [(data.shape[a], shape[b]) for a, b in zip(old, new, strict=False)]
    if len(old) == len(new) and (
        len(old) == 1 or all(a is b or (isinstance(a, int) and is_number(b, a)) for a, b in pairs)
    ):
        scope.require_shape([a for a, _ in pairs], [b for _, b in pairs])
        if isinstance(data, Stored) and data.is_whole:
            return Stored(data.memory, data.address, shape, data.dtype, data.lanes)
        places = dict(zip(old, new, strict=True))
        return data.seen(
            shape, [(0, unit(len(shape), places.get(axis, -1))) for axis in range(len(data.shape))]
        )
    scope.require_shape([size_of(shape)], [size_of(data.shape)])
    if isinstance(data, Registers) and is_small(shape) and math.prod(shape) == len(data.elements):
        return Array(shape, data.dtype, lambda index: data.elements[dot(index, dense_strides(shape))])
    room = scope.dense(data)
    return Stored(room.memory, room.address, shape, room.dtype, room.lanes)


def broadcast_to(scope: Scope, step: Step, data: Array) -> Array:
    shape = tuple(map(scope.size, step.call.kwargs["shape"]))
    for size in (x for x in shape if not isinstance(x, int)):
        scope.frame.check(size >= 0, "a size is negative")
    return scope.stretched(data, shape)


def transpose(scope: Scope, step: Step, data: Array) -> Array:
    rank = len(data.shape)
    order = [axis % rank for axis in step.call.kwargs["axes"] or reversed(range(rank))]
    return data.seen(
        tuple(data.shape[axis] for axis in order),
        [(0, unit(rank, order.index(axis))) for axis in range(rank)],
    )


def _window(scope: Scope, step: Step, data: Array) -> Any:
    """With Python's meaning of a slice."""
    kwargs, shape, rank = step.call.kwargs, [*data.shape], len(data.shape)
    lines: list[Line] = [(0, unit(rank, axis)) for axis in range(rank)]
    for axis, bounds in enumerate(zip(kwargs["begin"], kwargs["end"], kwargs["step"], strict=True)):
        begin, end, stride = (x if x is None else scope.size(x) for x in bounds)
        size, stride = shape[axis], stride or 1
        if all(isinstance(x, int | None) for x in (size, begin, end)):
            span = range(size)[begin:end:stride]
            shape[axis], lines[axis] = len(span), (span.start, unit(rank, axis, stride))
        elif begin is not None or end is not None or stride != 1:
            low, high = (Int.of(0), Int.of(size)) if stride > 0 else (Int.of(-1), Int.of(size) - 1)
            first, last = (
                default
                if x is None
                else at_most(at_least(where(Int.of(x) < 0, Int.of(size) + x, x), low), high)
                for x, default in zip((begin, end), (low, high)[:: 1 if stride > 0 else -1], strict=True)
            )
            reach = at_least(last - first if stride > 0 else first - last, 0)
            shape[axis], lines[axis] = (
                (reach + (abs(stride) - 1)) // abs(stride),
                (first, unit(rank, axis, stride)),
            )
    return data.seen(tuple(shape), lines, repr([kwargs[name] for name in ("begin", "end", "step")]))


def _assign(scope: Scope, target: Stored, values: Array, combine: str = "set") -> None:
    """As in NumPy, all of the values are read before any is written."""
    values, key = scope.stretched(values, target.shape), target.reads[target.memory]
    if target.memory in values.reads and (key is None or values.reads[target.memory] != key):
        values = scope.copied(values)
    elif target.memory in values.reads and isinstance(values, Stored) and combine == "set":
        return  # they are there already
    scope.frame.spend(size_of(target.shape))
    function = function_of(combine, target.dtype)
    for index in each(target.shape):
        value = values.at(index).to(target.dtype)
        target.put(index, function(target.at(index), value) if function else value)


def update_slice(scope: Scope, step: Step, data: Array, update: Array) -> Array:
    room = scope.writable(step.reads[0])
    _assign(scope, _window(scope, step, room), scope.values[step.reads[1]])
    return room


def _place(scope: Scope, index: Number, size: Staged) -> Staged:
    at = _index(index)
    if isinstance(at, int) and isinstance(size, int):
        scope.frame.check(-size <= at < size, _OUT_OF_RANGE)
        return at % size if -size <= at < size else Int.of(0)
    at = Int.of(at)
    at = where(at < 0, at + size, at) if index.dtype.kind == "i" else at
    scope.frame.check(at.within(size), _OUT_OF_RANGE)
    return at


def _taken(scope: Scope, step: Step, data: Array, symbols: Sequence[Symbol]) -> Any:
    """A view, if each index is one number or is evenly spaced."""
    axis, indices = step.call.kwargs["axis"], [scope.values[x] for x in symbols]
    if not all(isinstance(x, Counting) or not x.shape for x in indices):
        return None
    middle, end = _common(indices), axis + len(indices)
    shape = (*data.shape[:axis], *middle, *data.shape[end:])
    lines: list[Line] = [(0, unit(len(shape), at)) for at in range(axis)]
    for index, size in zip(indices, data.shape[axis:], strict=False):
        start, steps = (
            _within(scope, scope.stretched(index, middle), size)
            if index.shape
            else (_place(scope, index.at(()), size), [0] * len(middle))
        )
        lines.append((start, [*[0] * axis, *steps, *[0] * (len(data.shape) - end)]))
    lines += [(0, unit(len(shape), at)) for at in range(axis + len(middle), len(shape))]
    return data.seen(shape, lines, (axis, *symbols))


def _within(scope: Scope, index: Any, size: Staged) -> Line:
    """Its first and last are checked. All count from the start, or all from the end."""
    (start, steps), is_empty = index.line, Int.of(size_of(index.shape)).equals(0)
    reaches = [Int.of(step) * (Int.of(length) - 1) for step, length in zip(steps, index.shape, strict=True)]
    low, high = (
        reduce(operator.add, (bound(x, 0) for x in reaches), Int.of(start)) for bound in (at_most, at_least)
    )
    shift = where(high < 0, Int.of(size), 0)
    scope.frame.check(is_empty | ((low + shift).within(size) & (high + shift).within(size)), _OUT_OF_RANGE)
    return where(is_empty, Int.of(0), shift + start), steps


def _finder(
    scope: Scope, step: Step, data: Array, symbols: Sequence[Symbol]
) -> tuple[Shape, Callable[[Index], Index]]:
    """The shape of what any indices take, and where each of its elements lies."""
    axis, indices = step.call.kwargs["axis"], [scope.values[x] for x in symbols]
    middle, end = _common(indices), axis + len(indices)
    indices = [scope.stretched(scope.settled(x), middle) for x in indices]

    def find(index: Index) -> Index:
        own = index[axis : axis + len(middle)]
        places = (_place(scope, x.at(own), size) for x, size in zip(indices, data.shape[axis:], strict=False))
        return [*index[:axis], *places, *index[axis + len(middle) :]]

    return (*data.shape[:axis], *middle, *data.shape[end:]), find


def _from_each_lane(scope: Scope, step: Step, data: Array, indices: Sequence[Array]) -> Array:
    axis, end = (first := step.call.kwargs["axis"]), first + len(indices)
    pairs = [*zip(indices, data.shape[axis:end], strict=True)]
    places = [
        [_place(scope, in_lane(x.at(()), lane), size) for x, size in pairs] for lane in range(scope.lanes)
    ]
    return Array(
        (*data.shape[:axis], *data.shape[end:]),
        data.dtype,
        lambda index: from_lanes([data.at([*index[:axis], *own, *index[axis:]]) for own in places]),
        dict.fromkeys(data.reads),
    )


def gather(scope: Scope, step: Step, data: Array, *indices: Array) -> Array:
    if any(x in scope.wide for x in step.reads[1:]):
        return _from_each_lane(scope, step, scope.settled(data), indices)
    if (view := _taken(scope, step, data, step.reads[1:])) is not None:
        return view  # type: ignore[no-any-return]
    data = scope.settled(data)
    shape, find = _finder(scope, step, data, step.reads[1:])
    return Array(
        shape,
        data.dtype,
        lambda index: data.at(find(index)),
        dict.fromkeys(m for x in (data, *map(scope.values.__getitem__, step.reads[1:])) for m in x.reads),
    )


def scatter(scope: Scope, step: Step, data: Array, updates: Array, *indices: Array) -> Array:
    symbols, combine = step.reads[2:], step.call.kwargs["combine"]
    is_view = all(
        not x.shape or (isinstance(x, Counting) and step.call.kwargs["is_distinct"]) for x in indices
    )
    room = scope.writable(step.reads[0], symbols if is_view else step.reads[1:])
    if is_view:
        _assign(scope, _taken(scope, step, room, symbols), scope.values[step.reads[1]], combine)
        return room
    if (view := _taken(scope, step, room, symbols)) is not None:
        _assign(scope, view, scope.values[step.reads[1]], combine)
        return room
    shape, find = _finder(scope, step, room, symbols)
    updates, function = scope.stretched(scope.values[step.reads[1]], shape), function_of(combine, room.dtype)
    scope.frame.spend(size_of(shape))
    for index in each(shape):
        place, value = find(index), updates.at(index).to(room.dtype)
        room.put(place, function(room.at(place), value) if function else value)
    return room


def concat(scope: Scope, step: Step, *parts: Array) -> Array:
    rank = len(parts[0].shape)
    axis, start = step.call.kwargs["dim"] % rank, 0
    shape = (
        *parts[0].shape[:axis],
        reduce(plus, (x.shape[axis] for x in parts)),
        *parts[0].shape[axis + 1 :],
    )
    if is_small(shape) and all(is_small(x.shape) for x in parts):
        sources = [(x, at) for x in parts for at in range(x.shape[axis])]
        return Array(
            shape,
            parts[0].dtype,
            lambda index: sources[index[axis]][0].at(
                [*index[:axis], sources[index[axis]][1], *index[axis + 1 :]]
            ),
        )
    room = scope.room(shape, step.specs[0].dtype)
    for part in parts:
        scope.require_shape(part.shape, window := (*shape[:axis], part.shape[axis], *shape[axis + 1 :]))
        room.seen(window, [(start if at == axis else 0, unit(rank, at)) for at in range(rank)]).fill(part)
        start = plus(start, part.shape[axis])
    return room


def _add(total: Any, term: Any) -> Any:
    return total.__add__(term, _LOOSE if total.dtype.kind == "f" else ())


def reduced(
    scope: Scope, terms: Array, axes: Sequence[int], combine: Callable[..., Any], start: Any, dtype: DType
) -> Array:
    """The result has the other axes. Memory is walked in the order of all the axes."""
    kept = [axis for axis in range(len(terms.shape)) if axis not in axes]
    shape, along = (tuple(terms.shape[axis] for axis in group) for group in (kept, axes))
    scope.frame.spend(size_of(terms.shape))

    def one(index: Index) -> Any:
        places = (
            [
                dict(zip((*kept, *axes), (*index, *rest), strict=True))[axis]
                for axis in range(len(terms.shape))
            ]
            for rest in each(along)
        )
        if is_small(along) and math.prod(along):
            return reduce(combine, (terms.at(place).to(dtype) for place in places))
        (total := Variable(dtype, scope.lanes)).set(constant(start, dtype))
        for place in places:
            total.set(combine(total.get(), terms.at(place).to(dtype)))
        return total.get()

    if (
        not axes
        or not kept
        or kept[-1] < axes[-1]
        or is_small(terms.shape)
        or (is_small(shape) and math.prod(shape) < 8)
    ):
        result = Array(shape, dtype, one)
        return Registers(result) if is_small(shape) else scope.copied(result)
    room = scope.copied(Array(shape, dtype, lambda index: constant(start, dtype)))
    for index in each(terms.shape):
        place = [index[axis] for axis in kept]
        room.put(place, combine(room.at(place), terms.at(index).to(dtype)))
    return room


def reduction(scope: Scope, step: Step, data: Array) -> Array:
    name, result = step.op.removeprefix("np::"), step.specs[0].dtype
    axes = sorted(normalize_axes(step.call.kwargs["axis"], len(data.shape)))
    count, dtype = size_of([data.shape[axis] for axis in axes]), result
    combine: Callable[..., Any]
    if name in ("max", "min"):
        scope.frame.check(count > 0, "there is no largest or smallest of no elements")
        limits = (
            (-math.inf, math.inf)
            if dtype.kind == "f"
            else (0, 1)
            if dtype == BOOL
            else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        combine, start = (maximum, limits[0]) if name == "max" else (minimum, limits[1])
    else:
        combine, start = (operator.mul, 1) if name in ("prod", "all") else (_add, 0)
        dtype = (
            FLOAT64 if dtype == FLOAT32 and combine is _add and not is_small([count]) else dtype
        )  # lest it drift
    total = reduced(scope, data, axes, combine, start, dtype)
    divisor = Number(Int.of(count).ir, INT64).to(dtype) if name == "mean" else None
    if divisor or dtype != result:
        total = _lazy(scope, lambda x: (x / divisor if divisor else x).to(result), result, [total])
    if not step.call.kwargs["keepdims"]:
        return total
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(data.shape))
    return total.seen(shape, [(0, unit(len(shape), axis)) for axis in range(len(shape)) if axis not in axes])


def arg_extreme(scope: Scope, step: Step, data: Array) -> Array:
    """The first NaN, or else the first of the best."""
    axis, data = step.call.kwargs["axis"] % len(data.shape), scope.settled(data)
    scope.frame.check(data.shape[axis] > 0, "there is no largest or smallest of no elements")
    scope.frame.spend(size_of(data.shape))
    kept = bool(step.call.kwargs.get("keepdims"))

    def one(index: Index) -> Any:
        before, after = index[:axis], index[axis + kept :]
        best, place = Variable(data.dtype, scope.lanes), Variable(INT64, scope.lanes)
        best.set(data.at([*before, 0, *after]))
        place.set(constant(0, INT64))
        for (at,) in each(data.shape[axis : axis + 1]):
            x, old = data.at([*before, at, *after]), best.get()
            is_better = old.equals(old) & ~(x <= old if step.op == "np::argmax" else x >= old)
            best.set(choose(is_better, x, old))
            place.set(choose(is_better, Number(Int.of(at).ir, INT64), place.get()))
        return place.get()

    result = Array((*data.shape[:axis], *[1] * kept, *data.shape[axis + 1 :]), INT64, one)
    return Registers(result) if is_small(result.shape) else scope.copied(result)


def running(scope: Scope, step: Step, data: Array) -> Array:
    dtype, axis = step.specs[0].dtype, step.call.kwargs["axis"] % len(data.shape)
    room = scope.copied(Array(data.shape, dtype, data.at))
    name = step.call.kwargs.get("combine") or ("add" if step.op == "np::cumsum" else "multiply")
    combine: Any = function_of(name, dtype)
    length = data.shape[axis]
    rest = max(length - 1, 0) if isinstance(length, int) else length - 1
    for index in each((*data.shape[:axis], rest, *data.shape[axis + 1 :])):
        after = [*index[:axis], plus(index[axis], 1), *index[axis + 1 :]]
        room.put(after, combine(room.at(index), room.at(after)))
    return room


def matmul(scope: Scope, step: Step, lhs: Array, rhs: Array) -> Array:
    """A sum of products, over axes in such an order that the last is adjacent in memory."""
    dtype, depth, batch = step.specs[0].dtype, lhs.shape[-1], ()
    scope.require_shape([depth], [rhs.shape[-min(len(rhs.shape), 2)]])
    if max(len(lhs.shape), len(rhs.shape)) > 2:
        batch = _common([Array(x.shape[:-2], dtype, x.at) for x in (lhs, rhs)])
    rows, columns = lhs.shape[-2:-1], rhs.shape[-1:] * (len(rhs.shape) > 1)
    lhs, rhs = scope.settled(lhs) if columns else lhs, scope.settled(rhs) if rows else rhs
    lhs, rhs = (scope.stretched(x, (*batch, *x.shape[-2:])) if len(x.shape) > 1 else x for x in (lhs, rhs))
    shape, at = (*batch, *rows, *columns), len(batch) + len(rows)
    matrix, axis = (rhs, -1) if columns and not is_number(columns[0], 1) else (lhs, -2) if rows else (None, 0)
    is_across = isinstance(matrix, Stored) and is_number(matrix.line[1][axis], 1)
    place = (at if matrix is rhs else len(batch)) if is_across else len(shape)

    def term(index: Index) -> Any:
        inner, index = index[place], [*index[:place], *index[place + 1 :]]
        left = lhs.at([*(index[:at] if rows else ()), inner])
        right = rhs.at([*index[: len(batch)], inner, *index[at:]] if columns else [inner])
        return left.to(dtype).__mul__(right.to(dtype), _LOOSE if dtype.kind == "f" else ())

    reads = dict.fromkeys([*lhs.reads, *rhs.reads])
    if is_number(depth, 1):
        return Array(shape, dtype, lambda index: term([*index[:place], 0, *index[place:]]), reads)
    return reduced(
        scope, Array((*shape[:place], depth, *shape[place:]), dtype, term), [place], _add, 0, dtype
    )


def count_to(scope: Scope, step: Step, *count: Array) -> Array:
    size = _index(count[0].at(())) if count else scope.size(step.call.kwargs["count"])
    scope.frame.check(size >= 0, "a count must not be negative")
    return Counting((size,), (0, [1]))


def sizes(scope: Scope, step: Step) -> Array:
    values = [Number(Int.of(scope.size(x)).ir, INT64) for x in step.call.kwargs["values"]]
    return Array((len(values),), INT64, lambda index: values[index[0]])


def nonzero(scope: Scope, step: Step, data: Array) -> Array:
    """Each index is written, and kept by counting on."""
    rank, count = len(data.shape), Cell(Int.of(0))
    room = scope.room((rank, plus(size_of(data.shape), 1)), INT64)
    for index in each(data.shape):
        for axis, at in enumerate(index):
            room.put([axis, count.value], Number(Int.of(at).ir, INT64))
        count.value += data.at(index).to(BOOL).as_int()
    return Stored(
        room.memory, room.address, (rank, count.value), INT64, line=None if rank == 1 else room.line
    )


_RULES: dict[str, Callable[..., Array]] = {
    "np::cast": cast,
    "np::checked": checked,
    **dict.fromkeys(("np::reshape", "np::expand_dims", "np::squeeze", "np::unfollowed"), reshape),
    "np::broadcast_to": broadcast_to,
    "transpose": transpose,
    "np::slice": _window,
    "np::update_slice": update_slice,
    "np::gather": gather,
    "np::scatter": scatter,
    "Concat": concat,
    **{f"np::{name}": reduction for name in ("sum", "mean", "prod", "max", "min", "any", "all")},
    **dict.fromkeys(("np::argmax", "np::argmin"), arg_extreme),
    **dict.fromkeys(("np::cumsum", "np::cumprod", "np::accumulate"), running),
    "np::matmul": matmul,
    **dict.fromkeys(("np::count_to", "np::arange"), count_to),
    "np::sizes": sizes,
    "np::nonzero": nonzero,
}


def rule_for(step: Step) -> Callable[..., Array] | None:
    if isinstance(step.call.own, Elementwise):
        return elementwise if _function(step) else None
    rule, data = _RULES.get(step.op), step.reads[0] if step.reads else None
    if step.op == "np::accumulate" and not function_of(step.call.kwargs["combine"], step.specs[0].dtype):
        return None
    is_extreme = step.op in ("np::max", "np::min", "np::argmax", "np::argmin") or step.call.kwargs.get(
        "combine"
    ) in ("maximum", "minimum")
    if (is_extreme and data.dtype.kind == "c") or (rule is sizes and not is_small(step.specs[0].shape)):  # type: ignore[union-attr]
        return None
    if rule is matmul and min(len(x.shape) for x in step.reads) > 1:
        counts = [usual(x) if is_given(x) else 48 for x in (*step.specs[0].shape[-2:], data.shape[-1])]  # type: ignore[union-attr]
        return None if min(counts) > 4 and math.prod(counts) > _FOR_BLAS else rule
    return rule
