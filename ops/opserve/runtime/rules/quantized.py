"""Layers on codes. The elementwise steps after one are its outlet: scaling, a residual, requantizing."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opserve.base.arrays import FLOAT32, Array, DType
from opserve.expr.nodes import FLOAT, Apply, FloatImm, PrimExpr, Var
from opserve.kernels.cpu import formats, sliding
from opserve.kernels.cpu.blocks import packed_blocks
from opserve.kernels.cpu.convolution import Filters, Taps, convolve
from opserve.kernels.cpu.elementwise import apply_formula
from opserve.kernels.cpu.launch import Launch
from opserve.kernels.cpu.outlet import outlet
from opserve.kernels.cpu.requantizing import shortened_rounding
from opserve.kernels.cpu.views import Address, View
from opserve.operators.solver import plain
from opserve.passes.fuse_elementwise import Chain
from opserve.primitives.layers.integers import BYTES, INT32, MOST_DEPTH, padded_window
from opserve.program.form import Step, Symbol
from opserve.runtime.lowering import Lowering, channels_last
from opserve.runtime.planner import parse, plane_of, pooling_plane
from opserve.runtime.rules.layers import as_pixels, joined_groups, planar, reads_runs, taps_of
from opserve.runtime.rules.pointwise import compute
from opserve.runtime.rules.runs import Run, runs_from

T = TypeVar("T")

_MOST_STEPS = 32
_MOST_EXACT_TAPS = 256  # whose products of bytes a float32 sums without rounding
_INT16 = np.dtype("int16")

_Emit: TypeAlias = Callable[[Lowering, Step, Run], None]


def _take_run(plan: Lowering, step: Step, emit: _Emit) -> None:
    """The kernel takes the place of its run's last step, when all that the run reads is there."""
    runs = runs_from(plan, step.outputs[0], _MOST_STEPS)
    run = runs[-1]
    if any(reader in plan.absorbed or _is_max_pooling(reader) for reader in plan.all_readers(run.last)):
        # Another layer reads it, and had better read codes.
        run = next((x for x in reversed(runs) if plan.dtype(x.last) in BYTES), run)
    if run.steps:
        plan.postpone([step, *run.steps[:-1]], run.steps[-1], partial(emit, plan, step, run))
    else:
        emit(plan, step, run)


def _with_constant_weights(emit: _Emit) -> Callable[[Lowering, Step], bool]:
    def rule(plan: Lowering, step: Step) -> bool:
        if are_constant := all(x in plan.constants for x in step.reads[2:]):
            _take_run(plan, step, emit)
        return are_constant

    return rule


def _launch(plan: Lowering, run: Run, axis: int, sums: DType, layer: Callable[[Launch], Launch]) -> None:
    """`axis` is that of the filters, and `layer` makes the launch for an outlet."""
    shape = plan.shape(run.last)
    order = channels_last(len(shape)) if axis == 1 else tuple(range(len(shape)))

    def matrix(view: View) -> View | None:
        rows = plain(math.prod(shape[at] for at in order[:-1]))
        found = view.broadcast(shape).transposed(*order).reshaped((rows, shape[axis]))
        return found if found and (found.has_adjacent(1) or found.strides[1] == 0) else None

    names = {f"arg{at}": x for at, x in enumerate(run.chain.inputs)}
    inner = {
        name: plan.deferred[x]
        for name, x in names.items()
        if plan.shape(x) == shape and plan.can_take_in(x, FLOAT32)
    }
    chain = Chain.extend(run.chain.formula, names, inner)
    views = {f"arg{at}": plan.view(x) for at, x in enumerate(chain.inputs) if x is not run.first}
    others: Any = {
        name: matrix(x) or matrix(plan.dense(x.broadcast(shape), order)) for name, x in views.items()
    }
    own = f"arg{chain.inputs.index(run.first)}" if run.first in chain.inputs else "unused"
    result = plan.output(run.last, order)
    target: Any = result if matrix(result) else View.empty(shape, order, result.dtype)
    plan.emit(layer(outlet(chain.formula, own, sums, others, matrix(target))))  # type: ignore[arg-type]
    if target is not result:
        plan.copy(target, result)


def _derived(plan: Lowering, step: Step, pack: Callable[[Array], T]) -> T:
    """Something made from the weights less their zero points."""
    weight, zero = (plan.constants[x] for x in step.reads[2:])
    key = step.op, repr(step.call.kwargs)
    return plan.constants.derive(key, step.reads[2:], lambda: pack(weight.astype(_INT16) - zero))


def _pack(centered: Array) -> Filters:
    """From (groups, filters, taps, channels). Weights that don't fit a signed byte take two."""
    if not formats.HAS_BYTE_PRODUCTS or centered.min() < -128 or centered.max() > 127:
        return replace(Filters.pack(formats.as_words(centered)), format="shorts")
    each_unit = -centered.sum((2, 3), dtype=INT32)
    packed = Filters.pack(formats.as_words(centered.astype("int8")), bias=each_unit.view(FLOAT32))
    return replace(packed, format="bytes")


def _zero_points(plan: Lowering, zero: Symbol, count: int) -> Address:
    """So many copies of the data's."""
    if zero in plan.constants:
        return View.of(np.full(count, plan.constants[zero])).address
    plan.copy(plan.view(zero), room := View.empty((count,), None, plan.dtype(zero)))
    return room.address


def _for_data(plan: Lowering, filters: Filters, zero: Symbol) -> Filters:
    if filters.format == "shorts":
        return filters
    zeros = Address(_zero_points(plan, zero, 4 * filters.channels).owner)
    return replace(filters, zeros=zeros, format="signed bytes" if plan.dtype(zero).kind == "i" else "bytes")


def _in_words(plan: Lowering, step: Step, filters: Filters, room: View, inside: View) -> None:
    """Write the data as the filters take it, into a part of a new buffer. The rest is padding."""
    codes, zero = step.reads[:2]
    room.address.owner.size += 4  # a last word may reach past the channels, where its weights are zero
    if inside != room:
        plan.copy(View.of(np.zeros((), _INT16)) if filters.format == "shorts" else plan.view(zero), room)
    if filters.format == "shorts":
        compute(plan, "x - zero", inside, x=plan.view(codes), zero=plan.view(zero))
    else:
        plan.write(codes, inside)


def _dtype_of_data(plan: Lowering, step: Step, filters: Filters) -> DType:
    return _INT16 if filters.format == "shorts" else plan.dtype(step.reads[0])


@_with_constant_weights
def integer_product(plan: Lowering, step: Step, run: Run) -> None:
    (codes, zero), depth = step.reads[:2], plan.shape(step.reads[2])[1]
    filters = _for_data(plan, _derived(plan, step, lambda weight: _pack(weight[None, :, None])), zero)
    if filters.format == "shorts" or depth % 4:
        source = View.empty(plan.shape(codes), None, _dtype_of_data(plan, step, filters))
        _in_words(plan, step, filters, source, source)
    else:
        source = plan.view(codes)
    _multiply(plan, run, plan.matrix(source, depth), filters, INT32)


def _multiply(plan: Lowering, run: Run, rows: View, filters: Filters, sums: DType) -> None:
    target = as_pixels(View.empty((rows.shape[0], filters.filters)))
    layer = partial(convolve, as_pixels(rows), filters, target, plan.threads, (Taps(), Taps()))
    _launch(plan, run, -1, sums, layer)


@_with_constant_weights
def integer_convolution(plan: Lowering, step: Step, run: Run) -> None:
    (codes, zero), kwargs, shape = step.reads[:2], step.call.kwargs, plan.shape(step.reads[0])
    slides: Any = plane_of(padded_window(shape, **kwargs))
    pads = (0, *kwargs["before"])[-2:]
    down, across = (taps._replace(pad=pad) for taps, pad in zip(taps_of(slides), pads, strict=True))
    target, window = planar(View.empty(plan.shape(run.last))), (down, across)
    groups, channels, count, taps = kwargs["num_group"], shape[1], target.shape[1], down.count * across.count
    if groups == channels == count <= MOST_DEPTH and taps <= _MOST_EXACT_TAPS:
        weights = _derived(plan, step, lambda x: sliding.pack_depthwise(x, np.ones(count), np.zeros(count)))
        source, zeros = plan.image(planar(plan.view(codes))), _zero_points(plan, zero, channels)
        layer = partial(sliding.over_codes, source, zeros, weights, target, plan.threads, window)
        _launch(plan, run, 1, FLOAT32, layer)
        return
    by_runs = reads_runs(groups, channels, window)

    def pack(weight: Array) -> Filters:
        by_tap = weight.reshape(groups, count // groups, -1, taps).swapaxes(2, 3)
        return _pack(by_tap.reshape(1, count, down.count, -1) if by_runs else joined_groups(by_tap))

    filters = _for_data(plan, _derived(plan, step, pack), zero)
    each, padded = channels // filters.groups, any(kwargs["before"] + kwargs["after"])
    if by_runs or filters.format == "shorts" or each % 4:
        sizes = [slide.size for slide in slides[4 - len(shape) :]] if by_runs else shape[2:]
        dtype = _dtype_of_data(plan, step, filters)
        source = inside = View.empty((*shape[:2], *sizes), channels_last(len(shape)), dtype)
        for axis, margin in enumerate(kwargs["before"] if by_runs else (), 2):
            inside = inside.sliced(axis, margin, shape[axis])
        _in_words(plan, step, filters, source, inside)
    else:
        source = plan.view(codes)
    if by_runs:
        window, padded = (down._replace(pad=0), Taps(1, across.stride)), False
    layer = partial(convolve, plan.image(planar(source)), filters, target, plan.threads, window)
    _launch(plan, run, 1, INT32, partial(layer, group_strides=(each, filters.filters), padded=padded))


def _pack_blocks(codes: Array, zero_points: Array, scales: Array) -> tuple[Filters, bool]:
    """Also whether the codes less their zero points are signed bytes."""
    zeros, scales = (
        np.broadcast_to(x, (*codes.shape[:2], 1))[..., 0].astype(FLOAT32) for x in (zero_points, scales)
    )
    words, blocks = packed_blocks(codes, zeros, scales)
    low, high = int(codes.min()) - zeros.max(), int(codes.max()) - zeros.min()
    fits = (zeros == np.rint(zeros)).all() and low >= -128 and high <= 127 and codes.shape[2] % 16 == 0
    panels = Filters.pack(words[None, :, None]).weights
    return replace(Filters.around(panels, 1, codes[0].size, len(codes)), blocks=blocks), bool(fits)


@_with_constant_weights
def block_product(plan: Lowering, step: Step, run: Run) -> None:
    (data, scales, codes, *_), constants = step.reads, plan.constants
    filters, fits = constants.derive(
        step.op, step.reads[2:], lambda: _pack_blocks(*(constants[x] for x in step.reads[2:]))
    )
    if plan.all_readers(codes) == [step]:
        constants.let_go(codes)  # they may have been unpacked, to a byte each
    shape, blocks = plan.shape(data), filters.blocks
    has_codes = plan.dtype(data) == "int8" and plan.dtype(scales) == FLOAT32
    if blocks and fits and has_codes and formats.HAS_BYTE_PRODUCTS:
        formula, operands = plan.loop_of(data, FLOAT32)
        lifted = Apply("+", (shortened_rounding(formula), FloatImm(128)), FLOAT)
        source = View.empty(shape, None, np.dtype("uint8"))
        plan.emit(apply_formula(lifted, operands, source, plan.threads))
        blocks = blocks._replace(
            data_scales=plan.dense(plan.view(scales).broadcast((*shape[:-1], 1))).address
        )
        rows = plan.matrix(source, filters.channels)
        filters = replace(filters, channels=filters.channels // 4, format="bytes", blocks=blocks)
    else:
        source = plan.view(data)
        if source.dtype != FLOAT32 or np.any(constants.get(scales) != 1):
            compute(plan, "x * scale", floats := View.empty(shape), x=source, scale=plan.view(scales))
            source = floats
        rows = plan.matrix(source, filters.channels)
    _multiply(plan, run, rows, filters, FLOAT32)


def _is_max_pooling(step: Step) -> bool:
    kwargs = step.call.kwargs
    return step.op == "Pooling" and kwargs["pool_type"] == "max" and not kwargs["global_pool"]


def max_pooling(plan: Lowering, step: Step) -> bool:
    """Of codes that were about to be converted. The largest code stands for the largest value."""
    data = step.reads[0]
    if not (_is_max_pooling(step) and plan.can_take_in(data, FLOAT32)):
        return False
    slides = pooling_plane(plan.shape(data), step.call.kwargs)
    if not slides or not _is_rising((chain := plan.deferred[data]).formula):
        return False
    codes = plan.view(chain.inputs[0])
    if codes.dtype not in BYTES or codes.shape != plan.shape(data) or codes.shape[1] > MOST_DEPTH:
        return False
    source, lowest = plan.image(planar(codes)), np.iinfo(codes.dtype).min

    def emit(plan: Lowering, step: Step, run: Run) -> None:
        # The kernel pads with the lowest code, and subtracts that.
        value = Chain.link(chain.formula, {"arg0": Chain(parse(f"arg0 + {lowest}", ("arg0",)), [run.first])})
        operands = {f"arg{at}": value if x is run.first else x for at, x in enumerate(run.chain.inputs)}
        padding = View.of(np.full(codes.shape[1], lowest, codes.dtype)).address
        target = planar(View.empty(plan.shape(run.last)))
        layer = partial(sliding.over_codes, source, padding, None, target, plan.threads, taps_of(slides))
        _launch(plan, run._replace(chain=Chain.link(run.chain.formula, operands)), 1, FLOAT32, layer)

    _take_run(plan, step, emit)
    return True


def _is_rising(formula: PrimExpr) -> bool:
    match formula:
        case Apply(function="-", operands=(inner, FloatImm())):
            return _is_rising(inner)
        case Apply(function="*", operands=(inner, FloatImm(value=scale))):
            return scale > 0 and _is_rising(inner)
    return isinstance(formula, Var)
