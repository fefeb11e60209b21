"""Elementwise operators that fit neither table: piecewise functions, selection and the sum of many."""

import numpy as np

from opserve.base.arrays import Array, Namespace
from opserve.base.errors import InvalidInput
from opserve.composites.derived import derived
from opserve.operators.batch import leading
from opserve.operators.builtin import builtin
from opserve.operators.shapes import Shape

_MOST_FUSED_TERMS = 16  # a formula's depth is limited


@builtin(
    "clip",
    accepts="numbers",
    formula=lambda: "min(max(data, a_min), a_max)",
    differs="`a_min` above `a_max` is an error.",
)
def clip(data: Array, *, a_min: float, a_max: float) -> Array:
    """Limit each element to the range from `a_min` to `a_max`."""
    if data.dtype.kind not in "iu":
        return data.clip(a_min, a_max)
    # Beside a float, integers would be rounded to float64.
    held = np.iinfo(data.dtype)
    return data.clip(*(int(min(max(bound, held.min), held.max)) for bound in (a_min, a_max)))


@clip.register_shape
def _(data: Shape, *, a_min: float, a_max: float) -> Shape:
    if not a_min <= a_max:
        raise InvalidInput(f"a_min must be at most a_max, got {a_min} and {a_max}")
    return data


@clip.register_backward
def _(grad: Array, data: Array, *, a_min: float, a_max: float) -> Array:
    return grad * ((data >= a_min) & (data <= a_max))


@builtin("hard_sigmoid", shape="(...)->(...)", formula=lambda: "min(1, max(0, alpha * data + beta))")
def hard_sigmoid(data: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    """`alpha * data + beta`, limited to the range from 0 to 1."""
    return (alpha * data + beta).clip(0, 1)


@hard_sigmoid.register_backward
def _(grad: Array, output: Array, *, alpha: float) -> Array:
    return alpha * grad * ((output > 0) & (output < 1))


def _smooth_l1_formula(scalar: float) -> str | None:
    linear, quadratic = "abs(data) - 0.5 / (scalar * scalar)", "0.5 * scalar * scalar * data * data"
    return f"where(abs(data) * (scalar * scalar) > 1, {linear}, {quadratic})" if scalar else None


@builtin("smooth_l1", shape="(...)->(...)", accepts="numbers", formula=_smooth_l1_formula, maps=leading)
def smooth_l1(data: Array, *, scalar: float = 1.0, xp: Namespace) -> Array:
    """`(scalar * x) ** 2 / 2` up to where its slope reaches 1, and a straight line from there."""
    slope = _smooth_l1_slope(data, scalar)
    offset = 0.5 / (scalar * scalar) if scalar * scalar else 0
    return xp.where(abs(slope) < 1, 0.5 * slope * data, slope * data - offset)


def _smooth_l1_slope(data: Array, scalar: float) -> Array:
    return (scalar * scalar * data).clip(-1, 1)


@smooth_l1.register_backward
def _(grad: Array, data: Array, *, scalar: float) -> Array:
    return grad * _smooth_l1_slope(data, scalar)


# It has no formula, as one would line a vector of conditions up with the last axis.
@derived("where", accepts="anything", indices=["condition"])
def where(condition: Array, x: Array, y: Array, *, xp: Namespace) -> Array:
    """`x` where the condition isn't 0, else `y`. A vector of conditions chooses along the first axis."""
    return xp.where((condition != 0).reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


@where.register_shape
def _(
    condition: Shape | None = None, x: Shape | None = None, y: Shape | None = None
) -> dict[str, Shape | None]:
    shape = y if x is None else x
    if condition is None:  # it may turn out to be a vector, so nothing follows for it
        return dict.fromkeys(["x", "y", "output"], shape)
    if len(condition) == 1:
        return {"condition": shape and shape[:1], **dict.fromkeys(["x", "y", "output"], shape)}
    return dict.fromkeys(["condition", "x", "y", "output"], condition if shape is None else shape)


def _terms(count: int) -> list[str]:
    return [f"arg{index}" for index in range(count)]


def _sum_formula(num_args: int) -> str | None:
    return " + ".join(_terms(num_args)) if num_args <= _MOST_FUSED_TERMS else None


@derived(
    "add_n",
    identity_when=lambda num_args: num_args == 1,
    aliases=["ElementWiseSum"],
    accepts="anything",
    formula=_sum_formula,
)
def add_n(*args: Array) -> Array:
    """The sum of tensors of one shape."""
    total = args[0] + args[1] if len(args) > 1 else args[0]
    for term in args[2:]:
        total += term
    return total


@add_n.register_shape
def _(*args: Shape | None) -> dict[str, Shape | None]:
    known = next((shape for shape in args if shape is not None), None)
    return dict.fromkeys([*_terms(len(args)), "output"], known)


@builtin("_contrib_gradientmultiplier", shape="(...)->(...)", maps=leading)
def gradient_multiplier(data: Array, *, scalar: float = 1.0, is_int: bool = True) -> Array:
    """The data, unchanged, with its gradient multiplied by `scalar`. `is_int` has no effect."""
    return data


@gradient_multiplier.register_backward
def _(grad: Array, *, scalar: float) -> Array:
    return grad * scalar
