"""Layers that have a kernel, recognised where an exporter or a NumPy function has spelled them out."""

from functools import partial

from opserve.expr.nodes import Apply, FloatImm, Var
from opserve.expr.sizes import usual
from opserve.kernels.cpu import rows
from opserve.kernels.cpu.target import LANES
from opserve.operators.shapes import normalize_axes
from opserve.program.form import Step, Symbol
from opserve.program.matching import Fit, Tree, fit_from
from opserve.runtime.lowering import Lowering
from opserve.runtime.rules.sequences import over_rows


def _np(op: str, *inputs: Tree | str, name: str | None = None) -> Tree:
    return Tree(lambda plan, step: step.op == f"np::{op}" and plan.suits_kernels(step), inputs, name)


def _is_square(plan: Lowering, step: Step) -> bool:
    formula = plan.formula(step) if plan.suits_kernels(step) else None
    match formula and formula.tree:
        case (
            Apply(function="**", operands=(Var(), FloatImm(value=2)))
            | Apply(function="*", operands=(Var(), Var()))
        ):
            return formula is not None and len(set(formula.operands.values())) == 1
    return False


_WEIGHTS = _np("exp", _np("subtract", "x", _np("max", "x")), name="weights")
_SOFTMAX = _np("divide", _WEIGHTS, _np("sum", "weights"))

_CENTRED = _np("subtract", "x", _np("mean", "x"), name="centred")
_STEADIED = _np("add", _np("mean", Tree(_is_square, ["centred"])), name="steadied")
_SCORES = _np("divide", _CENTRED, _np("sqrt", _STEADIED), name="scores")
_LAYER_NORM = _np("add", _np("multiply", _SCORES, "gain"), "shift")


def _along_axis(plan: Lowering, tree: Tree, first: Step) -> tuple[Fit, int] | None:
    """A fit whose reductions all take one axis, and keep it."""
    fit = fit_from(tree, plan, first)
    if fit is None or not plan.absorbed.isdisjoint(fit.calls):
        return None
    reductions = [step.call.kwargs for step in fit.calls if "keepdims" in step.call.kwargs]
    axes, *others = {normalize_axes(x["axis"], len(plan.shape(first.reads[0]))) for x in reductions}
    is_along_one = len(axes) == 1 and not others and all(x["keepdims"] for x in reductions)
    return (fit, axes[0]) if is_along_one else None


def spelled_softmax(plan: Lowering, largest: Step) -> tuple[Fit, int] | None:
    """The steps and the axis of `e = exp(x - x.max(axis)); e / e.sum(axis)`."""
    return _along_axis(plan, _SOFTMAX, largest)


def softmax(plan: Lowering, largest: Step) -> bool:
    if not (found := spelled_softmax(plan, largest)):
        return False
    (fit, axis), x = found, largest.reads[0]
    if usual(plan.shape(x)[axis]) < 2 * LANES or not plan.view(x).has_adjacent(axis):
        return False
    plan.absorbed.update(fit.calls)
    plan.views[fit.calls[0].outputs[0]] = over_rows(plan, rows.exact_softmax, plan.view(x), axis)
    return True


def _added_number(plan: Lowering, fit: Fit) -> float | None:
    formula = next(plan.formula(step) for step in fit.calls if fit.named["steadied"] in step.outputs)
    match formula and formula.tree:
        case Apply(operands=(Var(), FloatImm(value=number)) | (FloatImm(value=number), Var())):
            return number
    return None


def _is_vector(plan: Lowering, vector: Symbol, x: Symbol, axis: int) -> bool:
    """Whether it has been computed, and broadcasts along that axis of `x` alone."""
    shape, rank = plan.shape(vector), len(plan.shape(x))
    along = tuple(size if place == axis else 1 for place, size in enumerate(plan.shape(x)))
    return plan.is_ready(vector) and (1,) * (rank - len(shape)) + shape == along


def layer_norm(plan: Lowering, mean: Step) -> bool:
    """`c = x - x.mean(axis); c / sqrt((c ** 2).mean(axis) + eps) * gain + shift`."""
    if not (found := _along_axis(plan, _LAYER_NORM, mean)):
        return False
    (fit, axis), x = found, mean.reads[0]
    eps, vectors = _added_number(plan, fit), (fit.named["gain"], fit.named["shift"])
    if eps is None or fit.named["scores"].shape != x.shape:  # a constant of one element may add axes
        return False
    if usual(plan.shape(x)[axis]) < LANES or not all(_is_vector(plan, vector, x, axis) for vector in vectors):
        return False
    if not plan.view(x).has_adjacent(axis):
        return False
    plan.absorbed.update(fit.calls)
    gamma, beta = (plan.dense(plan.view(vector)) for vector in vectors)
    kernel = partial(rows.layer_norm, gamma=gamma, beta=beta, eps=eps)
    plan.views[fit.calls[0].outputs[0]] = over_rows(plan, kernel, plan.view(x), axis)
    return True
