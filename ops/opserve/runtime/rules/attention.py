"""Attention, however it is spelled: a product, elementwise steps, softmax, more of them, and a product."""

from collections.abc import Sequence
from functools import partial

from opserve.base.arrays import FLOAT32
from opserve.expr.sizes import usual
from opserve.kernels.cpu.attention import MOST_FEATURES, MOST_KEYS, Adjustment, attend
from opserve.kernels.cpu.views import View
from opserve.program.form import Step, Symbol
from opserve.runtime.lowering import Lowering
from opserve.runtime.rules.products import order_read_in
from opserve.runtime.rules.runs import Run, runs_from
from opserve.runtime.rules.spellings import spelled_softmax

_FEWEST_QUERIES = 4  # they fill a vector's lanes
_MOST_STEPS = 6  # on each side of the softmax


def attention(plan: Lowering, product: Step) -> bool:
    """The kernel takes the place of the second product, when the mask and the values have been computed."""
    if not plan.suits_kernels(product) or not all(2 <= len(plan.shape(x)) <= 4 for x in product.reads):
        return False
    shape = plan.shape(product.outputs[0])
    if usual(shape[-2]) < _FEWEST_QUERIES or shape[-1] > MOST_KEYS or product.reads[1] in plan.constants:
        return False
    before = _adjusted(plan, product.outputs[0])
    softmax = _softmax_of(plan, before.last)
    after = _adjusted(plan, softmax[-1].outputs[0]) if softmax else None
    last = after and plan.only_consumer(after.last)
    if not after or not last or last.op != "np::matmul" or last.reads[1] is after.last:
        return False
    values, result = plan.shape(last.reads[1]), plan.shape(last.outputs[0])
    if len(values) < 2 or result[:-1] != shape[:-1]:
        return False
    if max(plan.shape(product.reads[0])[-1], values[-1]) > MOST_FEATURES:
        return False
    steps = [product, *before.steps, *softmax, *after.steps]
    plan.postpone(steps, last, partial(_emit, plan, product, before, after, last))
    return True


def _adjusted(plan: Lowering, first: Symbol) -> Run:
    return [x for x in runs_from(plan, first, _MOST_STEPS) if plan.dtype(x.last) == FLOAT32][-1]


def _softmax_of(plan: Lowering, scores: Symbol) -> Sequence[Step]:
    """The steps that alone read the scores, if they are a softmax over the last axis."""
    readers, axis = plan.all_readers(scores), len(plan.shape(scores)) - 1
    if (step := plan.only_consumer(scores)) and step.op == "softmax":
        kwargs = step.call.kwargs
        is_plain = kwargs["temperature"] in (None, 1) and not kwargs["use_length"]
        return [step] if is_plain and kwargs["axis"] in (-1, axis) else []
    spelled = spelled_softmax(plan, readers[0]) if len(readers) == 2 else None
    return spelled[0].calls[::-1] if spelled and spelled[1] == axis else []


def _emit(plan: Lowering, product: Step, before: Run, after: Run, last: Step) -> None:
    output = last.outputs[0]
    batch = (1, 1, *plan.shape(output))[-4:-2]

    def stacked(view: View) -> View:
        return view.broadcast((*batch, *view.shape[-2:]))

    def adjustment(adjusted: Run) -> Adjustment:
        names = {value: f"arg{index}" for index, value in enumerate(adjusted.chain.inputs)}
        own = names.pop(adjusted.first, "unused")
        return Adjustment(
            adjusted.chain.formula, own, {x: _by_key(plan, value) for value, x in names.items()}
        )

    queries, keys, values = map(plan.view, (*product.reads, last.reads[1]))
    queries = queries if queries.has_adjacent(-1) else plan.dense(queries)
    target = plan.output(output, order_read_in(plan, output), in_place=False)
    views = stacked(queries), stacked(keys).transposed(0, 1, 3, 2), stacked(values), stacked(target)
    plan.emit(attend(*views, adjustment(before), adjustment(after), plan.threads))


def _by_key(plan: Lowering, mask: Symbol) -> View:
    """With the queries adjacent, as the kernel's lanes are. Layers with the same mask share the copy."""
    view = plan.view(mask)
    rank = len(view.shape)
    if rank < 2 or view.shape[-2] == 1 or view.strides[-2] in (0, 1):
        return view
    distinct = view
    for axis, stride in enumerate(view.strides):
        distinct = distinct if stride != 0 else distinct.sliced(axis, 0, 1)
    return plan.dense(distinct, (*range(rank - 2), rank - 1, rank - 2))
