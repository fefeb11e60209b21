"""Functions of one or two elements, where the classic operators don't do the same."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opserve.base.arrays import FLOAT64
from opserve.base.errors import InvalidInput
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.numpy.common import (
    RIGHT_GRADIENT,
    as_dtype,
    define,
    floating,
    integral,
    promoted,
)
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import values_of
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

Binary = Callable[[Any, Any], Tensor]
_ONE_SHAPE, _BROADCAST = "(...)->(...)", "(...),(...)->(...)"


def _unary(name: str, doc: str, function: Callable[[Tensor], Tensor]) -> None:
    define(f"_npi_{name}", doc, lambda x: function(x), shape=_ONE_SHAPE)


_unary("logical_not", "True where x is 0.", np.logical_not)
_unary("bitwise_not", "Invert the bits of an integer or a boolean.", lambda x: ~integral(x))
_unary("isnan", "True where x is NaN.", np.isnan)
_unary("isinf", "True where x is infinite.", np.isinf)
_unary("isposinf", "True where x is plus infinity.", lambda x: floating(x) == np.inf)
_unary("isneginf", "True where x is minus infinity.", lambda x: floating(x) == -np.inf)
_unary("isfinite", "True where x is neither infinite nor NaN.", np.isfinite)


def _on_tensors(name: str, doc: str, function: Binary, takes_floats: bool = True) -> None:
    def forward(lhs: Tensor, rhs: Tensor) -> Tensor:
        return function(*(x if takes_floats else integral(x) for x in promoted(lhs, rhs)))

    define(f"_npi_{name}", f"{doc.format('lhs', 'rhs')}, with broadcasting.", forward, shape=_BROADCAST)


def _on_scalar(name: str, doc: str, function: Binary, operands: Callable[..., Any], reverse: bool) -> None:
    order = -1 if reverse else 1

    def forward(data: Tensor, *, scalar: float = 1.0, is_int: bool = True) -> Tensor:
        return function(*operands(data, scalar, is_int)[::order])

    doc = f"{doc.format(*('data', 'scalar')[::order])}, for each element."
    differs = RIGHT_GRADIENT if name == "arctan2" and reverse else ""
    define(f"_npi_{'r' * reverse}{name}_scalar", doc, forward, shape=_ONE_SHAPE, differs=differs)


def _usual(data: Tensor, scalar: float, is_int: bool) -> tuple[Tensor, Any]:
    """With integer data, `is_int` truncates the scalar; else they meet as float64."""
    if data.dtype.kind == "f" or not is_int:
        return floating(data, FLOAT64), scalar
    return _as_data(data.astype("int64") if data.dtype == bool else data, scalar, is_int)


def _as_data(data: Tensor, scalar: float, is_int: bool) -> tuple[Tensor, Any]:
    return integral(data), as_dtype(scalar, data.dtype)


def _as_floats(data: Tensor, scalar: float, is_int: bool) -> tuple[Tensor, Any]:
    return floating(data), scalar


def _in_floats(function: Binary) -> Binary:
    """Integers go through float64, and the result is truncated."""

    def forward(*operands: Any) -> Tensor:
        dtype = next(x.dtype for x in operands if isinstance(x, np.ndarray))
        widened = (floating(x, FLOAT64) if isinstance(x, np.ndarray) else float(x) for x in operands)
        return function(*widened).astype(dtype, copy=False)

    return forward


_copysign = _in_floats(lambda x, y: np.copysign(x, y + 0.0))  # the sum makes -0.0 positive, as MXNet has it
_ldexp = _in_floats(lambda x, y: x * 2.0**y)


# The classic operators have MXNet's answers for a divisor of 0 and for negative powers of integers.
for _name, _sign, _op in [
    ("add", "+", "broadcast_add"),
    ("subtract", "-", "broadcast_sub"),
    ("multiply", "*", "broadcast_mul"),
    ("mod", "%", "broadcast_mod"),
    ("power", "**", "broadcast_power"),
]:
    _on_tensors(_name, f"`{{}} {_sign} {{}}`", partial(apply, _op))

_DIVIDE = "`{} / {}`, which is float32 for integers"
_COPYSIGN, _LDEXP = "The magnitude of `{}` with the sign of `{}`", "`{} * 2 ** {}`"
_on_tensors("true_divide", _DIVIDE, lambda lhs, rhs: floating(lhs) / floating(rhs))
_on_tensors("copysign", _COPYSIGN, _copysign)
_on_tensors("ldexp", _LDEXP, _ldexp)
for _reverse in False, True:
    _on_scalar("true_divide", _DIVIDE, np.divide, _as_floats, _reverse)
    _on_scalar("copysign", _COPYSIGN, _copysign, _usual, _reverse)
    _on_scalar("ldexp", _LDEXP, _ldexp, _usual, _reverse)
    _on_scalar("arctan2", "The angle whose tangent is `{} / {}`", _in_floats(np.arctan2), _usual, _reverse)

for _operands, _docs in [
    (_as_data, {"bitwise_and": "`{} & {}`", "bitwise_or": "`{} | {}`", "bitwise_xor": "`{} ^ {}`"}),
    (_as_data, {"lcm": "The least common multiple of `{}` and `{}`"}),
    (_usual, {"equal": "`{} == {}`", "less": "`{} < {}`", "less_equal": "`{} <= {}`"}),
    (_usual, {"not_equal": "`{} != {}`", "greater": "`{} > {}`", "greater_equal": "`{} >= {}`"}),
]:
    for _name, _doc in _docs.items():
        _on_tensors(_name, _doc, getattr(np, _name), takes_floats=_operands is _usual)
        _on_scalar(_name, _doc, getattr(np, _name), _operands, reverse=False)


@composite("_npi_arctan2", shape=_BROADCAST)
def arctan2(x1: Tensor, x2: Tensor) -> Tensor:
    """The angle whose tangent is `x1 / x2`, with broadcasting."""
    return np.arctan2(*map(floating, promoted(x1, x2)))


@composite("_npi_around", shape=_ONE_SHAPE)
def around(x: Tensor, *, decimals: int = 0) -> Tensor:
    """Round to a number of decimals; halves go to the even neighbour. Integers are truncated."""
    if x.dtype.kind == "f":
        return np.round(x, decimals)
    unit = 10 ** min(max(-decimals, 0), 18)
    return (x - np.fmod(x.astype("int64"), unit)).astype(x.dtype)


@composite("_npi_nan_to_num", shape=_ONE_SHAPE)
def nan_to_num(
    data: Tensor,
    *,
    copy: bool = True,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Tensor:
    """Replace NaN and the infinities, which by default become the dtype's extremes."""
    return np.nan_to_num(data, nan=nan, posinf=posinf, neginf=neginf)


@composite("_npi_where", indices=["condition"])
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`x` where the condition isn't 0, and `y` elsewhere, with broadcasting."""
    return np.where(condition, *promoted(x, y))


@composite("_npi_where_lscalar", indices=["condition"], differs=RIGHT_GRADIENT)
def where_scalar_first(condition: Tensor, x: Tensor, *, scalar: float = 0.0) -> Tensor:
    """The scalar where the condition isn't 0, and `x` elsewhere."""
    return np.where(condition, as_dtype(scalar, x.dtype), x)


@composite("_npi_where_rscalar", indices=["condition"], differs=RIGHT_GRADIENT)
def where_scalar_second(condition: Tensor, y: Tensor, *, scalar: float = 0.0) -> Tensor:
    """`y` where the condition isn't 0, and the scalar elsewhere."""
    return np.where(condition, y, as_dtype(scalar, y.dtype))


@composite("_npi_where_scalar2", indices=["condition"], shape=_ONE_SHAPE)
def where_scalars(condition: Tensor, *, x: float = 0.0, y: float = 0.0) -> Tensor:
    """The number `x` where the condition isn't 0, and `y` elsewhere, as float32."""
    return np.where(condition, np.float32(x), np.float32(y))


@composite("_npx_constraint_check", indices=["input"], shape="(...)->()")
def constraint_check(input: Tensor, *, msg: str = "Constraint violated.") -> Tensor:
    """True, if every element is. Otherwise the call fails with `msg`."""
    if not values_of(input).all():
        raise InvalidInput(msg)
    return input.all()
