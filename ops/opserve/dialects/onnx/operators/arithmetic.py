"""Functions of elements, casts, and products of matrices."""

import functools
from collections.abc import Callable
from typing import Any, Literal

from opserve.base.arrays import STRING, DType, is_text, widened
from opserve.dialects.onnx.operators.operator import STRING_TYPE, element_type, onnx_op
from opserve.dialects.onnx.operators.text import holds_text
from opserve.operators.own import Traits
from opserve.tracing.dispatch import Tensor, elementwise
from opserve.tracing.expansion import known_number
from opserve.tracing.functions.creation import positions
from opserve.tracing.functions.taking import not_negative
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

_UNARY = {
    "Abs": "absolute", "Acos": "arccos", "Acosh": "arccosh", "Asin": "arcsin", "Asinh": "arcsinh",
    "Atan": "arctan", "Atanh": "arctanh", "BitwiseNot": "invert", "Ceil": "ceil", "Cos": "cos",
    "Cosh": "cosh", "Erf": "erf", "Exp": "exp", "Expm1": "expm1", "Floor": "floor", "Log": "log",
    "Neg": "negative", "Not": "logical_not", "Reciprocal": "reciprocal", "Round": "rint", "Sigmoid": "expit",
    "Sign": "sign", "Sin": "sin", "Sinh": "sinh", "Sqrt": "sqrt", "Tan": "tan", "Tanh": "tanh",
    "Log1p": "log1p", "IsNaN": "isnan",
}  # fmt: skip
_COMMUTATIVE = {
    "Add": "add", "Mul": "multiply", "And": "logical_and", "Or": "logical_or", "Xor": "logical_xor",
    "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor", "Equal": "equal",
}  # fmt: skip
_ORDERED = {
    "Sub": "subtract", "Greater": "greater", "GreaterOrEqual": "greater_equal", "Less": "less",
    "LessOrEqual": "less_equal",
}  # fmt: skip
# Each of these is one row of the ufuncs, and is written as that row too.
SAME_AS_UFUNC = _UNARY | _COMMUTATIVE | _ORDERED
LARGEST_FLOAT = 3.4028234663852886e38


def _unary(name: str) -> Callable[..., Tensor]:
    return lambda x: elementwise(name, x)


def _binary(name: str) -> Callable[..., Tensor]:
    return lambda a, b: elementwise(name, a, b)


def _variadic(name: str) -> Callable[..., Tensor]:
    return lambda first, *others: functools.reduce(_binary(name), others, first)


for _type, _name in _UNARY.items():
    onnx_op(_type, own_dtype=_type == "IsNaN")(_unary(_name))
for _type, _name in (_COMMUTATIVE | _ORDERED).items():
    if _type != "Equal":
        onnx_op(_type, own_dtype=True, traits=Traits(commutative=_type in _COMMUTATIVE))(_binary(_name))
for _type, _name in {"Sum": "add", "Max": "maximum", "Min": "minimum"}.items():
    onnx_op(_type, traits=Traits(commutative=True))(_variadic(_name))


@onnx_op("Equal", own_dtype=True, takes_text=True, traits=Traits(commutative=True))
def equal(a: Tensor, b: Tensor) -> Tensor:
    return apply("np::equal_text", a, b) if holds_text(a) else elementwise("equal", a, b)


@onnx_op("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first) / (1 + len(others))


@onnx_op("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    """Integers are rounded towards zero."""
    if a.dtype.kind == "f":
        return a / b
    floor = a // b
    return floor + np.logical_and(floor < 0, floor * b != a)


@onnx_op("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return np.fmod(a, b) if fmod else a % b


@onnx_op("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    exponent = known_number(y)
    if x.dtype.kind != "f":
        return x**y if y.dtype.kind != "f" and exponent is not None and exponent >= 0 else _whole_power(x, y)
    return x ** (y.astype(x.dtype) if exponent is None or y.ndim > x.ndim else exponent)


def _whole_power(x: Tensor, y: Tensor) -> Tensor:
    """A negative exponent gives a fraction, which is cut off."""
    return x.astype(float) ** y if y.dtype.kind == "f" else x ** abs(y) * ((y >= 0) | (abs(x) == 1))


@onnx_op("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@onnx_op("IsInf", own_dtype=True)
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative))


@onnx_op("Where", own_dtype=True, moves_text=True)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return np.where(condition, x, y)


@onnx_op("Clip", was_attribute={"min": float, "max": float})
def clip(x: Tensor, min: Any = None, max: Any = None, *, opset: int) -> Tensor:
    if opset < 11 and x.dtype != "float16":  # the attributes had these defaults
        min, max = -LARGEST_FLOAT if min is None else min, LARGEST_FLOAT if max is None else max
    low, high = (None if bound is None else known_number(bound) for bound in (min, max))
    if x.dtype.kind == "f" and low is not None and high is not None and low <= high:
        return apply("clip", x, a_min=low, a_max=high)  # which a layer's kernel absorbs
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


@onnx_op("Identity", takes_text=True, containers=lambda _, kinds: kinds)
def identity(x: Tensor) -> Tensor:
    return x


def _converted(x: Tensor, dtype: DType) -> Tensor:
    if is_text(dtype):
        return x if holds_text(x) else apply("np::format_text", x)
    return apply("np::parse_text", x, dtype=dtype) if holds_text(x) else x.astype(dtype, copy=False)


@onnx_op("Cast", own_dtype=True, takes_text=True)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _converted(x, STRING if to == STRING_TYPE else element_type(to))


@onnx_op("CastLike", own_dtype=True, takes_text=True)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _converted(x, like.dtype)


@onnx_op("BitCast", own_dtype=True)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return apply("np::bitcast", x, dtype=element_type(to))


@onnx_op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@onnx_op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = (a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None or beta == 0 else product + (c if beta == 1 else beta * c)


@onnx_op("GroupedMatMul")
def grouped_matmul(
    rows: Tensor, weights: Tensor, group_indices: Tensor, bias: Tensor = None, *, transB: int = 0
) -> Tensor:
    groups, matrices = not_negative(group_indices), weights.mT if transB else weights
    if isinstance(groups.size, int) and isinstance(weights.shape[0], int) and groups.size < weights.shape[0]:
        products = (rows[:, None, None] @ matrices[groups])[:, :, 0]
    else:  # multiplying by every matrix costs less than copying one for each choice
        products = (rows @ matrices)[groups, positions(rows.shape[0], 0, 2)]
    return products if bias is None else products + bias[groups]


@onnx_op("Einsum")
def einsum(first: Tensor, *others: Tensor, equation: str) -> Tensor:
    return np.einsum(equation, *map(widened, (first, *others)))


@onnx_op("Det")
def det(x: Tensor) -> Tensor:
    return np.linalg.det(widened(x))
