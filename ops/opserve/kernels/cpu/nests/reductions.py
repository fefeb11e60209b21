"""Reductions, running sums and small products inside a loop."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from opserve.base.arrays import FLOAT32, FLOAT64, DType
from opserve.kernels.cpu.nests.arrays import (
    Array,
    Index,
    Registers,
    Stored,
    each,
    is_number,
    is_small,
    last_looped,
    plus,
    size_of,
    unit,
)
from opserve.kernels.cpu.nests.elements import (
    Variable,
    all_reads,
    common_shape,
    lazy,
)
from opserve.kernels.cpu.nests.numbers import (
    BOOL,
    INT64,
    Number,
    constant,
    function_of,
    maximum,
    minimum,
)
from opserve.kernels.cpu.nests.numbers import where as choose
from opserve.kernels.cpu.nests.scope import Scope
from opserve.kernels.cpu.nests.sweeps import ALONE, Task
from opserve.kernels.cpu.staging import Int
from opserve.operators.shapes import normalize_axes
from opserve.program.form import Step

_LOOSE = ("reassoc", "contract")  # a sum's terms may be added in any order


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

    if not axes:
        return lazy(scope, lambda x: x.to(dtype), dtype, [terms])
    is_across = kept and kept[-1] > axes[-1] and not (is_small(shape) and math.prod(shape) < 8)
    if is_small(terms.shape) or not (is_across or (combine is _add and not kept)):
        result = Array(shape, dtype, one, dict.fromkeys([*terms.reads, ALONE]))
        return Registers(result) if is_small(shape) else scope.copied(result)
    room = scope.copied(Array(shape, dtype, lambda index: constant(start, dtype)))

    def add_in(index: Index) -> None:
        place = [index[axis] for axis in kept]
        room.put(place, combine(room.at(place), terms.at(index).to(dtype)))

    is_parallel = not kept or last_looped(terms.shape) in kept  # one total stays in a register
    scope.sweeps.add(Task(terms.shape, add_in, terms.reads, {room.memory: None}, is_parallel))
    return room if kept else Array((), dtype, room.at, room.reads)


def added_up(scope: Scope, terms: Array) -> Any:
    return reduced(scope, terms, range(len(terms.shape)), _add, 0, terms.dtype).at(())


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
        total = lazy(scope, lambda x: (x / divisor if divisor else x).to(result), result, [total])
    if step.call.kwargs["keepdims"] and axes:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(data.shape))
        total = total.seen(shape, [(0, unit(len(shape), at)) for at in range(len(shape)) if at not in axes])
    total.is_awaited = not is_small(data.shape)
    return total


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

    result = Array((*data.shape[:axis], *[1] * kept, *data.shape[axis + 1 :]), INT64, one, {ALONE: None})
    return Registers(result) if is_small(result.shape) else scope.copied(result)


def running(scope: Scope, step: Step, data: Array) -> Array:
    dtype, axis = step.specs[0].dtype, step.call.kwargs["axis"] % len(data.shape)
    room = scope.copied(Array(data.shape, dtype, data.at, data.reads))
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
        batch = common_shape([Array(x.shape[:-2], dtype, x.at) for x in (lhs, rhs)])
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

    reads = dict.fromkeys([*lhs.reads, *rhs.reads]) if shape else all_reads([lhs, rhs])
    if is_number(depth, 1):
        return Array(
            shape, dtype, lambda index: term([*index[:place], 0, *index[place:]]), dict.fromkeys(reads)
        )
    terms = Array((*shape[:place], depth, *shape[place:]), dtype, term, reads)
    total = reduced(scope, terms, [place], _add, 0, dtype)
    total.is_awaited = not is_small(terms.shape)
    return total
