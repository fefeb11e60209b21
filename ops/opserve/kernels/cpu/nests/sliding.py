"""Windows and convolutions inside a loop."""

from collections.abc import Callable

from opserve.expr.sizes import usual
from opserve.kernels.cpu.control import loop
from opserve.kernels.cpu.nests.arrays import Array, Shape, Stored, each, plus, size_of, unit
from opserve.kernels.cpu.nests.numbers import constant
from opserve.kernels.cpu.nests.scope import Scope
from opserve.kernels.cpu.staging import Int, at_least, at_most
from opserve.program.form import Step

_LONGEST_FILTER = 256


def _zeros(scope: Scope, step: Step, shape: Shape) -> Stored:
    dtype = step.specs[0].dtype
    return scope.copied(Array(shape, dtype, lambda index: constant(0, dtype)))


def windows(scope: Scope, step: Step, data: Array) -> Array:
    rank, width = len(data.shape), scope.size(step.call.kwargs["width"])
    axis = step.call.kwargs["axis"] % rank
    scope.frame.check(Int.of(width).within(plus(data.shape[axis], 1)), "a window doesn't fit")
    shape = (*data.shape[:axis], data.shape[axis] - width + 1, width, *data.shape[axis + 1 :])
    lines = [(0, unit(rank + 1, at + (at > axis))) for at in range(rank)]
    lines[axis][1][axis + 1] = 1
    return scope.settled(data).seen(shape, lines)


def overlap_add(scope: Scope, step: Step, data: Array) -> Array:
    axis = step.call.kwargs["axis"] % (len(data.shape) - 1)
    count, width = data.shape[axis : axis + 2]
    scope.frame.check(count >= 1, "there must be at least one window")
    room = _zeros(scope, step, (*data.shape[:axis], count + width - 1, *data.shape[axis + 2 :]))
    scope.frame.spend(size_of(data.shape))
    for index in each(data.shape):
        place = [*index[:axis], plus(*index[axis : axis + 2]), *index[axis + 2 :]]
        room.put(place, room.at(place) + data.at(index))
    return room


def _lengths(step: Step) -> list[int]:
    return [usual(x.shape[0]) if x.is_given else _LONGEST_FILTER for x in step.reads]


def convolve(scope: Scope, step: Step, *operands: Array) -> Array:
    """Each weight times a run of the signal. Which is which matters only for the speed."""
    lengths, dtype = _lengths(step), step.specs[0].dtype
    signal, weights = map(scope.settled, operands if lengths[0] >= lengths[1] else operands[::-1])
    n, m = Int.of(signal.shape[0]), Int.of(weights.shape[0])
    scope.frame.check((n >= 1) & (m >= 1), "an operand of a convolution can't be empty")
    left_out = at_most(n, m) - 1 if step.call.kwargs["mode"] == "valid" else Int.of(0)
    room = _zeros(scope, step, (count := n + m - 1 - 2 * left_out,))
    scope.frame.spend(count * m)
    for tap in loop(0, m):
        weight, shift = weights.at([tap]).to(dtype), left_out - tap
        for at in loop(at_least(shift, 0), at_most(count + shift, n)):
            room.put([at - shift], room.at([at - shift]) + signal.at([at]).to(dtype) * weight)
    return room


def sliding_rule(step: Step) -> Callable[..., Array] | None:
    if step.op == "np::convolve":
        return convolve if min(_lengths(step)) <= _LONGEST_FILTER else None
    return {"np::windows": windows, "np::overlap_add": overlap_add}.get(step.op)
