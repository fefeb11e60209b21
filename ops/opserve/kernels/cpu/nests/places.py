"""Views, indexing and writes inside a loop."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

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
    plus,
    size_of,
    unit,
)
from opserve.kernels.cpu.nests.elements import (
    as_index,
    common_shape,
)
from opserve.kernels.cpu.nests.numbers import (
    Number,
    from_lanes,
    function_of,
    in_lane,
)
from opserve.kernels.cpu.nests.scope import Scope, stored_in
from opserve.kernels.cpu.nests.sweeps import ALONE, writing
from opserve.kernels.cpu.staging import Int, Staged, at_least, at_most, where
from opserve.operators.shapes import normalize_axes
from opserve.operators.solver import has_holes
from opserve.program.form import Step, Symbol

_OUT_OF_RANGE = "an index is out of range"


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
            return data.reshaped(shape)
        places = dict(zip(old, new, strict=True))
        view = data.seen(shape, [(0, unit(len(shape), places.get(at, -1))) for at in range(len(data.shape))])
        view.reads = data.reads  # its elements come in the same order
        return view
    scope.require_shape([size_of(shape)], [size_of(data.shape)])
    if isinstance(data, Registers) and is_small(shape) and math.prod(shape) == len(data.elements):
        return Array(shape, data.dtype, lambda index: data.elements[dot(index, dense_strides(shape))])
    return scope.dense(data).reshaped(shape)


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


def sliced(scope: Scope, step: Step, data: Array) -> Any:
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
    is_start = (
        len(kwargs["begin"]) == 1
        and kwargs["step"][0] in (None, 1)
        and str(kwargs["begin"][0]) in ("None", "0")
    )
    if is_start and has_holes(step.reads[0].shape[0]) and isinstance(data, Stored) and data.is_whole:
        return data.reshaped(tuple(shape))  # so that it can be shortened in place
    return data.seen(tuple(shape), lines, repr([kwargs[name] for name in ("begin", "end", "step")]))


def _assign(scope: Scope, target: Stored, values: Array, combine: str = "set") -> None:
    """As in NumPy, all of the values are read before any is written."""
    values, key = scope.stretched(values, target.shape), target.reads[target.memory]
    if target.memory in values.reads and (key is None or values.reads[target.memory] != key):
        values = scope.copied(values)
    elif target.memory in values.reads and isinstance(values, Stored) and combine == "set":
        return  # they are there already
    scope.frame.spend(size_of(target.shape))
    scope.sweeps.add(writing(target, values, function_of(combine, target.dtype)))


def update_slice(scope: Scope, step: Step, data: Array, update: Array) -> Array:
    room = scope.writable(step.reads[0])
    _assign(scope, sliced(scope, step, room), scope.values[step.reads[1]])
    return room


def _place(scope: Scope, index: Number, size: Staged) -> Staged:
    at = as_index(index)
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
    middle, end = common_shape(indices), axis + len(indices)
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
    is_one_to_one = all(
        is_number(size, 1) or any(isinstance(steps[at], int) and steps[at] for _, steps in lines)
        for at, size in enumerate(shape)
    )
    return data.seen(shape, lines, (axis, *symbols) if is_one_to_one else None)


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
    middle, end = common_shape(indices), axis + len(indices)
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
        dict.fromkeys(
            [ALONE, *(m for x in (data, *map(scope.values.__getitem__, step.reads[1:])) for m in x.reads)]
        ),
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


def _lengthened(scope: Scope, rows: Stored, shape: Shape) -> Stored:
    """Its block doubles as it fills, so that appending in each turn takes linear time."""
    if rows.memory.slot is None:
        rows = scope.copied(rows, scope.frame.new_slot())
    size = scope.bytes_of(shape, rows.dtype, size_of(shape))
    address = scope.frame.hold(rows.memory, Int.of(size), keeps_contents=True)
    return stored_in(rows.memory, address, shape, rows.dtype, rows.lanes)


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
    first, *others = step.reads
    if axis == 0 and has_holes(first.shape[0]) and scope.may_overwrite(first, others):
        room, start = _lengthened(scope, scope.writable(first, others), shape), parts[0].shape[0]
        parts = tuple(scope.values[x] for x in others)
    else:
        room = scope.room(shape, step.specs[0].dtype)
    for part in parts:
        scope.require_shape(part.shape, window := (*shape[:axis], part.shape[axis], *shape[axis + 1 :]))
        lines = [(start if at == axis else 0, unit(rank, at)) for at in range(rank)]
        scope.sweeps.add(writing(room.seen(window, lines), part))
        start = plus(start, part.shape[axis])
    return room
