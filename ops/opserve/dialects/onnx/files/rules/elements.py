"""The primitives that are functions of elements. Each form gets stand-ins of one dtype."""

import functools
import math
from collections.abc import Callable
from typing import Any

from opserve.base.arrays import widened
from opserve.dialects.onnx.files.lowering import emit, exports, no_form
from opserve.dialects.onnx.files.rules.core import measured
from opserve.dialects.onnx.files.rules.dtypes import computed, held
from opserve.dialects.onnx.files.rules.real_functions import IN_FLOAT64, SPELLED
from opserve.dialects.onnx.operators.arithmetic import SAME_AS_UFUNC
from opserve.expr.functions import evaluate
from opserve.expr.nodes import PrimExpr
from opserve.expr.parser import parse_formula
from opserve.operators.call import Call
from opserve.operators.formula import working_dtype
from opserve.primitives.elementwise import Elementwise
from opserve.primitives.ufuncs import UFUNCS
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import known_number, known_values
from opserve.tracing.functions.elements import result_type
from opserve.tracing.stand_in import StandIn, as_stand_in, is_stand_in
from opserve.tracing.symbolic import numpy as np

_NODES = {name: op_type for op_type, name in SAME_AS_UFUNC.items() if op_type not in ("Expm1", "Log1p")}
_NODES |= {"divide": "Div", "maximum": "Max", "minimum": "Min", "fabs": "Abs"}


def _same(x: Tensor) -> Tensor:
    return x


def _nowhere(x: Tensor) -> Tensor:
    return np.zeros_like(x, bool)


def _is_positive(x: Tensor) -> bool:
    """Whether that is known of every element."""
    return (values := known_values(x)) is not None and bool((values > 0).all())


def _divisor(b: Tensor) -> Tensor:
    """With 1 for 0 and -1, by which a processor may refuse to divide."""
    return b if _is_positive(b) else np.where((b == 0) | (b + 1 == 0) & (b < 0), 1, b)


def _integer_quotient(a: Tensor, b: Tensor) -> Tensor:
    divisor = _divisor(b)
    cut = computed("Div", a, divisor)
    if _is_positive(b):
        return cut - (cut * b > a)
    rest = a - cut * divisor
    return np.where(divisor == b, cut - ((rest != 0) & ((rest < 0) != (b < 0))), a * b)


def _integer_fmod(a: Tensor, b: Tensor) -> Tensor:
    return a - computed("Div", a, _divisor(b)) * _divisor(b)


def _integer_power(a: Tensor, b: Tensor) -> Tensor:
    """By squaring, since runtimes take Pow through floating point."""
    exponents, result = known_values(b), np.ones_like(a)
    for _ in range(
        8 * b.itemsize if exponents is None else max(1, int(exponents.max(initial=0)).bit_length())
    ):
        result, a, b = np.where(b & 1, result * a, result), a * a, computed("Div", b, np.array(2, b.dtype))
    return result


def _power_of_two(exponent: Tensor) -> Tensor:
    """0 where a shift leaves no bit."""
    powers = np.array([1 << n for n in range(8 * exponent.itemsize)] + [0], "uint64").astype(exponent.dtype)
    return as_stand_in(powers)[
        np.where((exponent < 0) | (exponent >= len(powers)), len(powers) - 1, exponent)
    ]


def _right_shift(a: Tensor, b: Tensor) -> Tensor:
    factor = _power_of_two(b)
    return np.where(factor > 0, a // factor, -(a < 0).astype(a.dtype))


def _bit_count(x: Tensor) -> Tensor:
    x = x.astype("uint8") if x.dtype == bool else x
    bits = (1 << np.arange(8 * x.itemsize, dtype="uint64")).astype(x.dtype)
    return ((abs(x)[..., None] & bits) != 0).sum(-1)


def _is_opposite(rest: Tensor, b: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (b < 0))


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = np.fmod(a, b)
    return np.where(_is_opposite(rest, b), rest + b, rest)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Not the floor of `a / b`, which is rounded first."""
    rest = np.fmod(a, b)
    return np.where(b == 0, a / b, np.rint((a - rest) / b) - _is_opposite(rest, b))


def _power(a: Tensor, b: Tensor) -> Tensor:
    return a * a if not b.ndim and known_number(b) == 2 else emit("Pow", a, b)


def _ldexp(a: Tensor, b: Tensor) -> Tensor:
    """In three factors, of which each is finite."""
    exponent = b.astype(float).clip(-2200, 2200)
    third = np.trunc(exponent / 3)
    return a * 2**third * 2**third * 2 ** (exponent - 2 * third)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == bool:
        return (condition & a) | (~condition & b)
    return emit("Where", condition, held("Where", a), held("Where", b))


# fmt: off
_ON_ANY: dict[str, Callable[..., Tensor]] = {
    "where": _where, "positive": _same, "conjugate": _same, "real": _same, "imag": np.zeros_like,
    "square": lambda x: x * x,
    "not_equal": lambda a, b: ~(a == b),
}
_ON_BOOLEANS: dict[str, Callable[..., Tensor]] = {
    "invert": np.logical_not, "absolute": _same, "bitwise_xor": np.logical_xor,
    "equal": functools.partial(emit, "Equal"),
    **dict.fromkeys(["add", "bitwise_or", "maximum", "fmax"], np.logical_or),
    **dict.fromkeys(["multiply", "bitwise_and", "minimum", "fmin"], np.logical_and),
}
_ON_INTEGERS: dict[str, Callable[..., Tensor]] = {
    "floor": _same, "ceil": _same, "trunc": _same, "fmax": np.maximum, "fmin": np.minimum,
    "isnan": _nowhere, "isinf": _nowhere, "isfinite": lambda x: ~_nowhere(x), "signbit": lambda x: x < 0,
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0),
    "reciprocal": lambda x: np.where(abs(x) == 1, x, 0),
    "floor_divide": _integer_quotient, "fmod": _integer_fmod, "power": _integer_power,
    "remainder": lambda a, b: computed("Mod", a, _divisor(b)),
    "left_shift": lambda a, b: a * _power_of_two(b), "right_shift": _right_shift, "bitwise_count": _bit_count,
}
_ON_FLOATS: dict[str, Callable[..., Tensor]] = {
    "floor_divide": _floor_divide, "remainder": _remainder, "power": _power, "float_power": _power,
    "fmod": functools.partial(emit, "Mod", fmod=1), "ldexp": _ldexp,
    "fmax": lambda a, b: np.where((a >= b) | np.isnan(b), a, b),
    "fmin": lambda a, b: np.where((a <= b) | np.isnan(b), a, b),
    "isinf": lambda x: abs(x) == math.inf, "isfinite": lambda x: abs(x) < math.inf,
    "signbit": lambda x: (x < 0) | (1 / x < 0),
    "copysign": lambda a, b: abs(a) * (1 - 2 * np.signbit(b).astype(a.dtype)),
    "sign": functools.partial(emit, "Sign"),  # here, as that of a float16 NaN would be 0
    "trunc": lambda x: np.floor(abs(x)) * np.sign(x),
    "heaviside": lambda a, b: np.where(a == 0, b, np.maximum(np.sign(a), 0)),
    **SPELLED,
}
# fmt: on


def as_dtype(operand: Any, dtype: Any) -> Tensor:
    """A tensor, a number or a named size."""
    if isinstance(operand, PrimExpr):
        operand = measured(operand)[0]
    return (
        operand.astype(dtype, copy=False)
        if is_stand_in(operand)
        else as_stand_in(np.array(operand).astype(dtype))
    )


def _common_dtype(name: str, operands: list[Any], output: Any) -> Any:
    """ONNX promotes nothing."""
    if name.startswith("logical_"):
        return bool
    if name == "where" or (output.kind != "b" and name != "bitwise_count"):
        return output
    dtype = result_type(*operands)
    if dtype.kind in "iu":  # NumPy compares with integers that the dtype can't hold
        held = np.iinfo(dtype)
        beyond = [np.min_scalar_type(x) for x in operands if type(x) is int and not held.min <= x <= held.max]
        return np.result_type(dtype, *beyond)
    return dtype


@exports(*(f"np::{name}" for name in UFUNCS))
def function_of_elements(*tensors: Tensor, call: Call, outputs: Any) -> Tensor:
    assert isinstance(call.own, Elementwise)
    name, operands = call.operator.name.removeprefix("np::"), call.own.operands(call.env, tensors)
    dtype = np.dtype(_common_dtype(name, operands, outputs[0].dtype))
    roles = UFUNCS[name].operands
    operands = [
        as_dtype(x, bool if role == "condition" else dtype) for role, x in zip(roles, operands, strict=True)
    ]
    tables = {"b": [_ON_BOOLEANS, _ON_INTEGERS], "f": [_ON_FLOATS]}.get(dtype.kind, [_ON_INTEGERS])
    for table in _ON_ANY, *tables, *[IN_FLOAT64] * (dtype == "float64"):
        if name in table:
            return table[name](*(operands if table is _ON_ANY else map(widened, operands)))
    if name in _NODES:
        return computed(_NODES[name], *operands)
    if (text := UFUNCS[name].formula) is None:
        no_form(f"ONNX has no {name}")
    named = dict(zip(roles, operands, strict=True))
    return evaluate(parse_formula(text, roles), named, StandIn.namespace, working_dtype(dtype))


@exports("np::frexp")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    size = np.where(np.isfinite(x) & (x != 0), abs(x), 0.5)
    guess = np.floor(np.log2(size)).astype("int32")  # next to a power of 2, it may be one off
    scaled = np.ldexp(size, -guess)
    exponent = guess + (scaled >= 1) + (scaled >= 2)
    return np.ldexp(x, -exponent), exponent
