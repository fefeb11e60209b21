"""`np::matmul`, on the matrix kernel or, with a vector, as a sum of products."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from opserve.base.arrays import FLOAT32
from opserve.expr.sizes import has_names, usual
from opserve.kernels.cpu.control import share
from opserve.kernels.cpu.convolution import PANEL, convolve
from opserve.kernels.cpu.reduction import reduce
from opserve.kernels.cpu.target import LANES
from opserve.kernels.cpu.views import View, round_up
from opserve.passes.fuse_elementwise import Chain
from opserve.program.form import Step, Symbol
from opserve.runtime.loops import PRECISIONS
from opserve.runtime.lowering import Lowering, common_shape
from opserve.runtime.planner import parse
from opserve.runtime.rules.fusion import Fused
from opserve.runtime.rules.layers import as_pixels, dense_layer
from opserve.runtime.rules.packing import pack_at_run_time

_DEEPEST = 4096  # terms that one float32 register sums; BLAS takes longer sums in blocks, and drifts less
_FOR_BLAS = 1 << 16  # elements of one matrix, from which BLAS is faster at its product with a vector
_MOST_UNROLLED = 4
_MOST_LAUNCHES = 64
_PACKED_FLOATS = 1 << 16  # of right sides at a time, so that they are still in cache when they are read


def matmul(plan: Lowering, step: Step) -> bool:
    (lhs, rhs), output = step.reads, step.outputs[0]
    if _is_outer(plan, step):
        plan.precisions[output] = plan.dtype(output)
        _unroll(plan, plan.view(lhs), plan.view(rhs), plan.shape(output), output)
        return True
    if not plan.suits_kernels(step):
        return False
    left_shape, right_shape = plan.shape(lhs), plan.shape(rhs)
    rows, depth = (1, *left_shape)[-2:]
    columns = right_shape[-1] if len(right_shape) > 1 else 1
    is_shared = math.prod(right_shape[:-2]) == 1  # by all the left's matrices, whose rows then run on
    is_tiny = type(depth) is int and depth <= _MOST_UNROLLED and usual(columns) < LANES
    if is_shared and columns != 1 and not is_tiny and (fused := Fused.of(plan, step, axis=-1)):
        dense_layer(plan, fused, fused.weight.reshape(depth, columns).T, lhs)
        return True
    has_vector = columns == 1 or (math.prod(left_shape[:-1]) if is_shared else rows) == 1
    if is_shared and has_vector and not is_tiny and usual(math.prod(left_shape) * columns) > _FOR_BLAS:
        return False
    if depth > _DEEPEST and not has_vector:
        return False
    batch = common_shape(left_shape[:-2], right_shape[:-2])
    left = _as(plan.view(lhs), (*left_shape[:-2], rows, depth))
    right = _as(plan.view(rhs), (*right_shape[:-2], depth, columns))
    if is_tiny:
        _unroll(plan, left, right, (*batch, rows, columns), output)
    elif has_vector:
        operands = {"x": _as(left, (*left.shape, 1)), "y": _as(right, (*right_shape[:-2], 1, depth, columns))}
        target = _as(plan.output(output), (*batch, rows, 1, columns))
        shape = (*batch, rows, depth, columns)
        plan.emit(reduce("sum", parse("x * y", ("x", "y")), operands, shape, target, plan.threads, FLOAT32))
    elif is_shared:
        target = plan.output(output, in_place=False)
        matrices = plan.matrix(left, depth), _as(right, (depth, columns)), plan.matrix(target, columns)
        multiply_stacks(plan, *(_as(view, (1, *view.shape)) for view in matrices))
    else:
        left = left if left.has_adjacent(-1) else plan.dense(left)
        target = plan.output(output, order_read_in(plan, output), in_place=False)
        _multiply_batches(
            plan, left.broadcast((*batch, rows, depth)), right.broadcast((*batch, depth, columns)), target
        )
    return True


def _is_outer(plan: Lowering, step: Step) -> bool:
    """As gradients of products with a vector have it. It is elementwise, and best never stored."""
    lhs, rhs = step.reads
    return (
        plan.dtype(lhs) == plan.dtype(rhs) in PRECISIONS
        and min(len(plan.shape(lhs)), len(plan.shape(rhs))) > 1
        and plan.shape(lhs)[-1] == 1
    )


def _unroll(plan: Lowering, left: View, right: View, shape: tuple[int, ...], output: Symbol) -> None:
    """A few terms are a formula, whose loop runs across the rows or the batch."""
    views = {
        f"{name}{term}": _as(view.sliced(axis, term, 1).broadcast(shape), plan.shape(output))
        for term in range(left.shape[-1])
        for name, view, axis in (("x", left, -1), ("y", right, -2))
    }
    formula = parse(" + ".join(f"x{term} * y{term}" for term in range(left.shape[-1])), tuple(views))
    plan.defer(output, Chain.link(formula, {name: plan.value_in(view) for name, view in views.items()}))


def _as(view: View, shape: Sequence[int]) -> View:
    result = view.reshaped(shape)
    assert result is not None  # axes of size 1 never need a copy
    return result


def order_read_in(plan: Lowering, value: Symbol) -> Sequence[int] | None:
    """If its axes are about to change places, as attention's heads do, they are written in that order."""
    step, rank = plan.only_consumer(value), len(plan.shape(value))
    axes = [axis % rank for axis in step.call.kwargs["axes"]] if step and step.op == "transpose" else []
    return axes if axes[-1:] == [rank - 1] else None


def _multiply_batches(plan: Lowering, left: View, right: View, target: View) -> None:
    """The kernel loops over one axis of matrices. Axes that don't merge into it take a launch per index."""
    batch = target.shape[:-2]
    for split in range(len(batch)):
        stacks = [x.reshaped((*batch[:split], -1, *x.shape[-2:])) for x in (left, right, target)]
        if None not in stacks:
            break
    if has_names(batch[:split]) or math.prod(batch[:split]) > _MOST_LAUNCHES:
        result = target if target.reshaped((-1, *target.shape[-2:])) else View.empty(target.shape)
        left, right = (x if x.reshaped((-1, *x.shape[-2:])) else plan.dense(x) for x in (left, right))
        _multiply_batches(plan, left, right, result)
        if result is not target:
            plan.copy(result, target)
        return
    for parts in zip(*(_each_stack(view) for view in stacks if view), strict=True):
        multiply_stacks(plan, *parts)


def _each_stack(view: View) -> Iterator[View]:
    for index in np.ndindex(view.shape[:-3]):
        start = sum(at * stride for at, stride in zip(index, view.strides, strict=False))
        yield View(view.address + start, view.shape[-3:], view.strides[-3:])


def multiply_stacks(plan: Lowering, left: View, right: View, target: View) -> None:
    """`target = left @ right`, for stacks of matrices. The left's and the target's columns are adjacent."""
    count, depth, columns = right.shape
    cached = plan.threads * _PACKED_FLOATS // max(usual(depth * round_up(columns, PANEL)), 1)
    parts = max(min(-(-usual(count) // max(cached, plan.threads)), _MOST_LAUNCHES), 1)
    for part in range(parts):
        first, end = share(part, parts, count)
        source, weights, result = (x.sliced(0, first, end - first) for x in (left, right, target))
        filters, strides = pack_at_run_time(plan, weights), (left.strides[0], target.strides[0])
        source, result = (as_pixels(View(x.address, x.shape[1:], x.strides[1:])) for x in (source, result))
        plan.emit(convolve(source, filters, result, plan.threads, group_strides=strides))
