"""Elementwise operators, fused into chains that each run as one loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from opserve.expr.nodes import PrimExpr, Var, size, variables
from opserve.expr.parser import parse_formula
from opserve.graph.nodes import Value
from opserve.graph.steps import Forward
from opserve.kernels.cpu.elementwise import MAX_PARTS, apply_formula
from opserve.kernels.cpu.views import Buffer, View
from opserve.library.normalization import along
from opserve.operators.formula import as_formula
from opserve.passes.fuse_elementwise import Chain
from opserve.runtime.lowering import Lowering
from opserve.runtime.rules.fusion import constant_affine

_MOST_TERMS = 8
_parse = lru_cache(maxsize=256)(parse_formula)


def compute(plan: Lowering, text: str, target: View, **operands: View) -> None:
    formula = _parse(text, tuple(operands))
    used = {variable.name for variable in variables(formula)}
    plan.emit(apply_formula(formula, {k: v for k, v in operands.items() if k in used}, target, plan.threads))


@dataclass
class _Deferred:
    plan: Lowering
    chain: Chain
    output: Value

    def __call__(self) -> None:
        plan, sources = self.plan, [self.plan.view(value) for value in self.chain.inputs]
        shape = plan.shape(self.output)
        if (
            isinstance(self.chain.formula, Var)
            and len(sources) == 1
            and isinstance(sources[0].address.owner, Buffer)
        ):
            plan.views[self.output] = sources[0]
            return
        largest = max(sources, key=lambda view: view.size)
        target = plan.output(self.output, largest.broadcast(shape).order if largest.shape == shape else None)
        operands = {f"arg{index}": view for index, view in enumerate(sources)}
        plan.emit(apply_formula(self.chain.formula, operands, target, plan.threads))


def _formula(plan: Lowering, step: Forward) -> tuple[PrimExpr | None, Mapping[str, Value]]:
    data, rank = step.reads[0], len(plan.shape(step.reads[0]))
    if affine := constant_affine(plan, step):
        scale, shift = (plan.constant(along(vector, affine[0], rank)) for vector in affine[1:])
        return _parse("x * scale + shift", ("x", "scale", "shift")), {
            "x": data,
            "scale": scale,
            "shift": shift,
        }
    if step.op == "LeakyReLU" and len(step.reads) == 2:
        gamma = plan.constants.get(step.reads[1])
        if gamma is not None and gamma.ndim == 1 and rank > 1:
            slope = plan.constant(along(gamma, 1, rank))
            return _parse("where(x > 0, x, x * slope)", ("x", "slope")), {"x": data, "slope": slope}
    operands = dict(zip(step.call.inputs, step.reads, strict=False))
    if step.op == "where" and plan.shape(data) == plan.shape(step.outputs[0]):
        return _parse("where({}, {}, {})".format(*operands), tuple(operands)), operands
    return as_formula(step.call), operands


def elementwise(plan: Lowering, step: Forward) -> bool:
    if not step.reads or len(step.reads) > 32 or len(step.outputs) > 1:
        return False
    formula, operands = _formula(plan, step)
    if formula is None or size(formula) > MAX_PARTS:
        return False
    output, shape = step.outputs[0], plan.shape(step.outputs[0])
    # An operand that is broadcast is computed on its own, lest that be repeated for every element.
    inner = {
        name: waiting.chain
        for name, value in operands.items()
        if isinstance(waiting := plan.deferred.get(value), _Deferred) and plan.shape(value) == shape
    }
    chain = Chain.link(formula, {**operands, **inner})
    if inner and chain.is_too_long:
        chain, inner = Chain.link(formula, {**operands}), {}
    for name in inner:
        plan.deferred.pop(operands[name], None)
    for value in chain.inputs:
        plan.view(value)
    plan.deferred[output] = _Deferred(plan, chain, output)
    if plan.only_consumer(output) is None:
        plan.view(output)
    return True


def short_sum(plan: Lowering, step: Forward) -> bool:
    """A sum over one short axis, as a formula of its slices."""
    axes, shape = step.call.kwargs["axis"], plan.shape(step.inputs[0])
    if (
        not axes
        or len(axes) > 1
        or step.call.kwargs["exclude"]
        or len(shape) < 2
        or shape[axes[0]] > _MOST_TERMS
    ):
        return False
    source, axis = plan.view(step.inputs[0]), axes[0] % len(shape)
    terms = {f"x{index}": source.sliced(axis, index, 1) for index in range(shape[axis])}
    total = View.empty(terms["x0"].shape, source.order)
    compute(plan, " + ".join(terms), total, **terms)
    result = total.reshaped(plan.shape(step.outputs[0]))
    assert result is not None
    plan.views[step.outputs[0]] = result
    return True
