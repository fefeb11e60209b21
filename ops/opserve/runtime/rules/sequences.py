"""The parts of sequence models: softmax, layer normalization, attention and recurrent layers."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from opserve.base.arrays import Array
from opserve.kernels.cpu import rows
from opserve.kernels.cpu.convolution import Filters, convolve
from opserve.kernels.cpu.elementwise import count_from
from opserve.kernels.cpu.launch import Launch
from opserve.kernels.cpu.views import View
from opserve.primitives.layers.rnn.weights import GATES, Layout, Weights
from opserve.program.form import Step
from opserve.runtime.lowering import Lowering
from opserve.runtime.rules.layers import as_pixels
from opserve.runtime.rules.pointwise import compute
from opserve.runtime.rules.products import multiply_stacks

_LARGEST_COUNT = 2**24  # up to which float32 holds every integer
# x0, x1... are the gates' terms from the input, and h0, h1... those from the hidden state.
_CANDIDATE = "tanh(x2 + sigmoid(x0 + h0) * h2)"
_NEXT_CELL = "sigmoid(x1 + h1) * cell + sigmoid(x0 + h0) * tanh(x2 + h2)"
_NEXT_HIDDEN = {
    "rnn_relu": "max(x0 + h0, 0)",
    "rnn_tanh": "tanh(x0 + h0)",
    "lstm": "sigmoid(x3 + h3) * tanh(cell)",
    "gru": f"{_CANDIDATE} + sigmoid(x1 + h1) * (hidden - {_CANDIDATE})",
}


def over_rows(plan: Lowering, kernel: Callable[[View, View, int], Launch], source: View, axis: int) -> View:
    """Apply a kernel along one axis, and give its result."""
    axis %= len(source.shape)
    order = [*(other for other in source.order if other != axis), axis]
    target = View.empty(source.shape, order)
    matrices = (plan.matrix(view.transposed(*order), view.shape[axis]) for view in (source, target))
    plan.emit(kernel(next(matrices), next(matrices), plan.threads))
    return target


def softmax(plan: Lowering, step: Step) -> bool:
    kwargs, shape = step.call.kwargs, plan.shape(step.inputs[0])
    if kwargs["temperature"] not in (None, 1) or not shape:
        return False
    axis = kwargs["axis"] % len(shape)
    if kwargs["use_length"] and shape[axis] > _LARGEST_COUNT:
        return False
    logits = plan.view(step.inputs[0])
    if not kwargs["use_length"]:
        plan.views[step.outputs[0]] = over_rows(plan, rows.softmax, logits, axis)
        return True
    lengths = plan.dense(plan.view(step.inputs[1])).reshaped((*shape[:axis], 1, *shape[axis + 1 :]))
    assert lengths is not None
    counts = View.empty([size if at == axis else 1 for at, size in enumerate(shape)], None, np.dtype("int64"))
    plan.emit(count_from(1, counts))
    masked = View.empty(shape, logits.order)
    compute(plan, "where(count <= length, x, -1e999)", masked, x=logits, count=counts, length=lengths)
    plan.views[step.outputs[0]] = result = over_rows(plan, rows.softmax, masked, axis)
    compute(plan, "where(count <= length, x, 0)", result, x=result, count=counts, length=lengths)
    return True


def layer_norm(plan: Lowering, step: Step) -> bool:
    if len(step.outputs) > 1:
        return False
    gamma, beta = (plan.dense(plan.view(value)) for value in step.inputs[1:])
    kernel = partial(rows.layer_norm, gamma=gamma, beta=beta, eps=step.call.kwargs["eps"])
    plan.views[step.outputs[0]] = over_rows(plan, kernel, plan.view(step.inputs[0]), step.call.kwargs["axis"])
    return True


def _heads(plan: Lowering, projection: View, heads: int, parts: int) -> list[View]:
    """The queries, keys or values in a projection, each as (batch × heads, time, size)."""
    time, batch, width = projection.shape
    dense, size = plan.dense(projection), width // (heads * parts)
    shape, strides = (batch * heads, time, size), (parts * size, batch * width, 1)
    return [View(dense.address + part * size, shape, strides) for part in range(parts)]


def attention_scores(plan: Lowering, step: Step) -> bool:
    queries, keys, _ = _heads(plan, plan.view(step.inputs[0]), step.call.kwargs["heads"], 3)
    scores = plan.output(step.outputs[0], in_place=False)
    scaled = View.empty(queries.shape)
    compute(plan, "x / root", scaled, x=queries, root=math.sqrt(keys.shape[2]))
    multiply_stacks(plan, scaled, keys.transposed(0, 2, 1), scores)
    return True


def attention_values(plan: Lowering, step: Step) -> bool:
    heads = step.call.kwargs["heads"]
    *_, values = _heads(plan, plan.view(step.inputs[0]), heads, 3)
    attention = plan.dense(plan.view(step.inputs[1]))
    (result,) = _heads(plan, plan.output(step.outputs[0], in_place=False), heads, 1)
    multiply_stacks(plan, attention, values, result)
    return True


def _dense_filters(weight: Array, bias: Array) -> Filters:
    return Filters.pack(weight[None, :, None], bias=bias)


def _pack_cell(weights: Weights) -> tuple[Filters, Filters]:
    from_input = _dense_filters(weights.input, weights.input_bias)
    return from_input, _dense_filters(weights.hidden, weights.hidden_bias)


def rnn(plan: Lowering, step: Step) -> bool:
    kwargs, parameters = step.call.kwargs, step.reads[1]
    layout, (steps, batch, features) = Layout.of(kwargs), plan.shape(step.inputs[0])
    unusual = (
        kwargs["projection_size"]
        or kwargs["use_sequence_length"]
        or kwargs["lstm_state_clip_min"] is not None
    )
    if unusual or step.call.is_random or parameters not in plan.constants:
        return False
    layers = layout.unpack(plan.constants[parameters], features)
    packed = plan.constants.derive(step.call, [parameters], lambda: [[*map(_pack_cell, x)] for x in layers])
    data, firsts = plan.view(step.inputs[0]), [plan.view(value) for value in step.inputs[2:]]
    lasts = [View.empty(first.shape) for first in firsts]
    for depth, layer in enumerate(packed):
        output = View.empty((steps, batch, layout.directions * layout.state_size))
        for direction, filters in enumerate(layer):
            states = [last.sliced(0, depth * layout.directions + direction, 1) for last in lasts]
            for first, state in zip(firsts, states, strict=True):
                plan.copy(first.sliced(0, depth * layout.directions + direction, 1), state)
            part = output.sliced(2, direction * layout.state_size, layout.state_size)
            _scan(plan, layout, filters, data, states, part, -1 if direction else 1)
        data = output
    plan.views.update(zip(step.outputs, [data, *lasts], strict=False))
    return True


def _scan(
    plan: Lowering,
    layout: Layout,
    filters: tuple[Filters, Filters],
    data: View,
    states: list[View],
    output: View,
    step: int,
) -> None:
    """One direction of one layer. `states` hold the first states, and afterwards the last."""
    size = layout.state_size

    def multiplied(source: View, weights: Filters, target: View) -> View:
        left, right = (as_pixels(plan.matrix(view, view.shape[2])) for view in (source, target))
        plan.emit(convolve(left, weights, right, plan.threads))
        return target

    def gates(prefix: str, terms: View) -> dict[str, View]:
        return {f"{prefix}{gate}": terms.sliced(2, gate * size, size) for gate in range(GATES[layout.mode])}

    from_input = multiplied(data, filters[0], View.empty((*data.shape[:2], layout.gate_size)))
    from_hidden, length = View.empty((1, data.shape[1], layout.gate_size)), data.shape[0]
    first = 0 if step > 0 else length - 1

    def advance(time: int, previous: View) -> None:
        multiplied(previous, filters[1], from_hidden)
        operands = gates("x", from_input.sliced(0, time, 1)) | gates("h", from_hidden)
        if layout.mode == "lstm":
            compute(plan, _NEXT_CELL, states[1], **operands, cell=states[1])
        hidden = output.sliced(0, time, 1)
        compute(plan, _NEXT_HIDDEN[layout.mode], hidden, **operands, hidden=previous, cell=states[-1])

    advance(first, states[0])
    plan.repeat(
        length - 1, lambda turn: advance(first + (turn + 1) * step, output.sliced(0, first + turn * step, 1))
    )
    plan.copy(output.sliced(0, first + (length - 1) * step, 1), states[0])
