"""`np::convolve` and `np::lfilter`, where the filter is short."""

from opserve.expr.sizes import usual
from opserve.kernels.cpu import filters
from opserve.program.form import Step
from opserve.runtime.loops import PRECISIONS
from opserve.runtime.lowering import Lowering

_MOST_TAPS = 512  # a longer sum would drift in float32
_HIGHEST_ORDER = 12  # whose delays and coefficients nearly fit the registers


def convolve(plan: Lowering, step: Step) -> bool:
    taps, signal = sorted(step.reads, key=lambda x: usual(plan.shape(x)))
    (count,), (length,), is_full = plan.shape(taps), plan.shape(signal), step.call.kwargs["mode"] == "full"
    if plan.dtype(signal) not in PRECISIONS or count > _MOST_TAPS or length < count * (16 if is_full else 2):
        return False
    samples, weights = (plan.dense(plan.view(x)) for x in (signal, taps))
    target = plan.output(step.outputs[0], in_place=False)
    plan.emit(filters.convolve(samples, weights, target, is_full, plan.threads))
    return True


def recursive_filter(plan: Lowering, step: Step) -> bool:
    (*_, length), (count,), (order,) = (plan.shape(step.reads[at]) for at in (0, 2, 3))
    is_short = type(count) is type(order) is int and count - 1 <= order <= _HIGHEST_ORDER
    if plan.dtype(step.reads[0]) not in PRECISIONS or not is_short:
        return False
    signals, states, taps, feedback = (plan.dense(plan.view(x)) for x in step.reads)
    target = plan.output(step.outputs[0], in_place=False)
    plan.emit(
        filters.recursive_filter(plan.matrix(signals, length), states, taps, feedback, target, plan.threads)
    )
    return True
