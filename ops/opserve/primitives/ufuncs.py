"""Functions of elements, with their gradients. The primitives and MXNet's operators share these rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve.base.arrays import Array, special
from opserve.base.errors import PluginFailed
from opserve.primitives import slopes
from opserve.primitives.slopes import ROOT_PI, bell, finite, gap, log_ratio, nonzero, ratio, where

_UNARY, _BINARY, _SHAPED = ("data",), ("lhs", "rhs"), ("a", "b", "data")


@dataclass(frozen=True)
class Ufunc:
    """`gradients` has a rule for each operand, or None where the function is flat in it.

    A rule names what it reads: `grad`, operands and `output`. `formula` is for the compiled loops.
    """

    function: Callable[..., Array]
    operands: tuple[str, ...]
    formula: str | None
    gradients: tuple[Callable[..., Array] | None, ...]
    commutative: bool = False
    holomorphic: bool = True  # if not, its rules deal with complex numbers themselves
    on_device: bool = True  # whether CuPy has it, and as exactly


UFUNCS: dict[str, Ufunc] = {}
SPECIAL: list[str] = []  # those that are scipy.special's
PARAMETRIC: list[str] = []  # those with a derivative by their last operand alone


def _row(name: str, formula: str | None, *gradients: Callable[..., Array] | None, **options: Any) -> None:
    function = options.pop("function", None) or getattr(np, name)
    operands = options.pop("operands", _UNARY if len(gradients) == 1 else _BINARY)
    UFUNCS[name] = Ufunc(function, operands, formula, gradients, **options)


def _special(name: str, formula: str | None, *gradients: Callable[..., Array] | None, **options: Any) -> None:
    def function(*operands: Array) -> Array:
        arrays = [x for x in operands if hasattr(x, "shape")]
        return getattr(special(arrays[0]), name)(*operands)

    SPECIAL.append(name)
    _row(name, formula, *gradients, function=function, **options)


def _parametric(name: str, *rules: Callable[..., Array], operands: tuple[str, ...] = _BINARY) -> None:
    """The rules are for the last operands. Those before them are parameters, whose derivative is an error."""

    PARAMETRIC.append(name)

    def unknown(grad: Array) -> Array:
        raise PluginFailed(f"{name} has a derivative by its last argument, and none by its parameters")

    _special(
        name, None, *[unknown] * (len(operands) - len(rules)), *rules, operands=operands, on_device=False
    )


def _ahead(grad: Array, mine: Array, theirs: Array) -> Array:
    """The gradient of the larger of two. At a tie each gets half, as a central difference has it."""
    return where(mine > theirs, grad, where(mine == theirs, grad / 2, 0))


def _ahead_of_nan(grad: Array, mine: Array, theirs: Array) -> Array:
    return where(np.isnan(theirs), grad, _ahead(grad, mine, theirs))


def _share_of(grad: Array, lead: Array) -> Array:
    """The gradient of one term of a logarithm of two exponentials, from how far it leads the other."""
    return grad * special(lead).expit(lead)


def _turning(grad: Array, data: Array) -> Array:
    """The sign of a real number is flat, but that of a complex one turns with it."""
    if data.dtype.kind != "c":
        return np.zeros_like(data)
    length = nonzero(abs(data))
    return 1j * (data / length) * (np.conjugate(data / length) * grad).imag / length


# fmt: off
_row("add", "lhs + rhs", lambda grad: grad, lambda grad: grad, commutative=True)
_row("subtract", "lhs - rhs", lambda grad: grad, lambda grad: -grad)
_row("multiply", "lhs * rhs", lambda grad, rhs: grad * rhs, lambda grad, lhs: grad * lhs, commutative=True)
_row("divide", "lhs / rhs", lambda grad, rhs: grad / rhs, lambda grad, lhs, rhs: -grad * (lhs / rhs) / rhs)
for _name in "power", "float_power":  # the comparisons keep 0 * inf out of the slopes of x ** 0 and 0 ** y
    _row(_name, "lhs ** rhs",
         lambda grad, lhs, rhs: grad * (finite(rhs) * lhs ** (rhs - (rhs != 0))),
         lambda grad, lhs, output: grad * (output * np.log(finite(nonzero(lhs)))))
_row("floor_divide", None, None, None, on_device=False)  # CuPy rounds the quotient first
_row("remainder", None, lambda grad: grad, lambda grad, lhs, rhs: -grad * (lhs // rhs), on_device=False)
_row("fmod", None, lambda grad: grad, lambda grad, lhs, rhs, output: -grad * np.rint((lhs - output) / rhs),
     on_device=False)
_row("maximum", "max(lhs, rhs)", lambda grad, lhs, rhs: _ahead(grad, lhs, rhs),
     lambda grad, lhs, rhs: _ahead(grad, rhs, lhs), commutative=True)
_row("minimum", "min(lhs, rhs)", lambda grad, lhs, rhs: _ahead(grad, -lhs, -rhs),
     lambda grad, lhs, rhs: _ahead(grad, -rhs, -lhs), commutative=True)
_row("fmax", None, lambda grad, lhs, rhs: _ahead_of_nan(grad, lhs, rhs),
     lambda grad, lhs, rhs: _ahead_of_nan(grad, rhs, lhs))
_row("fmin", None, lambda grad, lhs, rhs: _ahead_of_nan(grad, -lhs, -rhs),
     lambda grad, lhs, rhs: _ahead_of_nan(grad, -rhs, -lhs))
_row("hypot", None, lambda grad, lhs, output: grad * ratio(finite(lhs), finite(output)),
     lambda grad, rhs, output: grad * ratio(finite(rhs), finite(output)))
_row("arctan2", None, lambda grad, lhs, rhs: grad * slopes.angle(rhs, lhs),
     lambda grad, lhs, rhs: -grad * slopes.angle(lhs, rhs))
_row("logaddexp", None, lambda grad, lhs, rhs: _share_of(grad, gap(lhs, rhs)),
     lambda grad, lhs, rhs: _share_of(grad, gap(rhs, lhs)))
_row("logaddexp2", None, lambda grad, lhs, rhs: _share_of(grad, gap(lhs, rhs) * math.log(2)),
     lambda grad, lhs, rhs: _share_of(grad, gap(rhs, lhs) * math.log(2)),
     on_device=False)  # CuPy's loses a small term
_row("copysign", None, lambda grad, lhs, output: grad * np.sign(lhs) * np.sign(output), None)
_row("heaviside", None, None, lambda grad, lhs: grad * (lhs == 0))
_row("ldexp", None, lambda grad, rhs: grad * np.exp2(rhs), None)
_row("nextafter", None, lambda grad: grad, None)
_row("where", "where(condition, lhs, rhs)", None, lambda grad, condition: where(condition != 0, grad, 0),
     lambda grad, condition: where(condition != 0, 0, grad),
     function=where, operands=("condition", *_BINARY))

for _name, _sign in {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">",
                     "greater_equal": ">="}.items():
    _row(_name, f"lhs {_sign} rhs", None, None, commutative=_sign in ("==", "!="))
_row("logical_and", "(lhs != 0) * (rhs != 0)", None, None, commutative=True)
_row("logical_or", "max(lhs != 0, rhs != 0)", None, None, commutative=True)
_row("logical_xor", "(lhs != 0) != (rhs != 0)", None, None, commutative=True)
_row("logical_not", "data == 0", None)
_row("isnan", "data != data", None)
for _name in "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift", "gcd", "lcm":
    _row(_name, None, None, None)
for _name in "invert", "isinf", "isfinite", "signbit", "floor", "ceil", "trunc", "rint":
    _row(_name, None, None)
for _name in "spacing", "bitwise_count":
    _row(_name, None, None, on_device=False)

_row("positive", "data", lambda grad: grad)
_row("negative", "-data", lambda grad: -grad)
for _name in "absolute", "fabs":
    _row(_name, "abs(data)", lambda grad, data: grad * np.sign(data), holomorphic=False)
_row("sign", "where(data == data, (data > 0) - (data < 0), data)", _turning, holomorphic=False)
_row("reciprocal", "1 / data", lambda grad, output: -grad * output * output)
_row("square", "data * data", lambda grad, data: 2 * grad * data)
_row("sqrt", "sqrt(data)", lambda grad, output: 0.5 * grad / output)
_row("cbrt", None, lambda grad, output: grad / (3 * output * output))
_row("conjugate", "data", lambda grad: np.conjugate(grad), holomorphic=False)
_row("real", "data", lambda grad: grad, holomorphic=False, function=lambda data: data.real)
_row("imag", None, lambda grad: 1j * grad, holomorphic=False, function=lambda data: data.imag)

_row("exp", "exp(data)", lambda grad, output: grad * output)
_row("exp2", "2 ** data", lambda grad, output: grad * output * math.log(2))
_row("expm1", "expm1(data)", lambda grad, data: grad * np.exp(data))
_row("log", "log(data)", lambda grad, data: grad / data)
_row("log1p", "log1p(data)", lambda grad, data: grad / (1 + data))
# No formulas for these two: log(x) / log(base) would miss the whole numbers at the base's powers.
_row("log2", None, lambda grad, data: grad / data / math.log(2))
_row("log10", None, lambda grad, data: grad / data / math.log(10))

_row("sin", "sin(data)", lambda grad, data: grad * np.cos(data))
_row("cos", "cos(data)", lambda grad, data: -grad * np.sin(data))
_row("tan", "tan(data)", lambda grad, output: grad * (1 + output * output))
_row("arcsin", "asin(data)", lambda grad, data: grad / np.sqrt((1 - data) * (1 + data)))
_row("arccos", "acos(data)", lambda grad, data: -grad / np.sqrt((1 - data) * (1 + data)))
_row("arctan", "atan(data)", lambda grad, data: grad / (1 + data * data))
_row("sinh", "sinh(data)", lambda grad, data: grad * np.cosh(data))
_row("cosh", "cosh(data)", lambda grad, data: grad * np.sinh(data))
_row("tanh", "tanh(data)", lambda grad, data: grad * (4 * slopes.logistic(data + data)))
_row("arcsinh", None, lambda grad, output: grad / np.cosh(output))
_row("arccosh", None, lambda grad, data: grad / (np.sqrt(data - 1) * np.sqrt(data + 1)))
_row("arctanh", None, lambda grad, data: grad / ((1 - data) * (1 + data)))
_row("sinc", None, lambda grad, data: grad * slopes.sinc(data), on_device=False)  # CuPy's makes 1 of NaN
for _name in "degrees", "rad2deg":
    _row(_name, "data * (180 / pi)", lambda grad: grad * (180 / math.pi))
for _name in "radians", "deg2rad":
    _row(_name, "data * (pi / 180)", lambda grad: grad * (math.pi / 180))

_special("erf", "erf(data)", lambda grad, data: grad * np.exp(-data * data) * (2 / ROOT_PI))
_special("erfc", None, lambda grad, data: grad * np.exp(-data * data) * (-2 / ROOT_PI))
_special("erfcx", None, lambda grad, data: grad * slopes.erfcx(data))
_special("erfinv", None, lambda grad, output: grad * np.exp(output * output) * (ROOT_PI / 2))
_special("erfcinv", None, lambda grad, output: grad * np.exp(output * output) * (-ROOT_PI / 2))
_special("ndtr", None, lambda grad, data: grad * bell(data))
_special("log_ndtr", None,
         lambda grad, data: grad * (math.sqrt(2 / math.pi) / special(data).erfcx(-math.sqrt(0.5) * data)))
_special("ndtri", None, lambda grad, output: grad / bell(output))
_special("expit", "sigmoid(data)", lambda grad, data: grad * slopes.logistic(data))
_special("log_expit", None, lambda grad, data: grad * special(data).expit(-data))
_special("logit", None, lambda grad, data: grad / (data * (1 - data)),
         on_device=False)  # CuPy's cancels near a half
_special("gamma", None, lambda grad, data: grad * special(data).gamma(data) * special(data).digamma(data))
_special("gammaln", None, lambda grad, data: grad * special(data).digamma(data))
_special("psi", None, lambda grad, data: grad * slopes.digamma(data), on_device=False)
_special("betaln", None, lambda grad, lhs, rhs: grad * slopes.betaln(lhs, rhs),
         lambda grad, lhs, rhs: grad * slopes.betaln(rhs, lhs))
_special("xlogy", None, lambda grad, rhs: grad * np.log(rhs), lambda grad, lhs, rhs: grad * ratio(lhs, rhs))
_special("xlog1py", None, lambda grad, rhs: grad * np.log1p(rhs),
         lambda grad, lhs, rhs: grad * ratio(lhs, 1 + rhs))
_special("entr", None, lambda grad, data: -grad * (np.log(data) + 1))
_special("rel_entr", None, lambda grad, lhs, rhs: grad * (log_ratio(lhs, rhs) + 1),
         lambda grad, lhs, rhs: -grad * ratio(lhs, rhs), on_device=False)  # CuPy's quotient overflows
_special("j0", None, lambda grad, data: -grad * special(data).j1(data))
_special("j1", None,
         lambda grad, data, output: grad * (special(data).j0(data) - slopes.over_argument(output, data)))
_special("i0", None, lambda grad, data: grad * special(data).i1(data))
_special("i1", None,
         lambda grad, data, output: grad * (special(data).i0(data) - slopes.over_argument(output, data)))
_special("i0e", None, lambda grad, data: grad * slopes.i0e(data), on_device=False)  # CuPy's overflows
_special("k0", None, lambda grad, data: -grad * special(data).k1(data))
_special("k1", None, lambda grad, data, output: -grad * (special(data).k0(data) + output / data))
_special("y0", None, lambda grad, data: -grad * special(data).y1(data))
_special("y1", None, lambda grad, data, output: grad * (special(data).y0(data) - output / data))
_special("exp1", None, lambda grad, data: -grad * np.exp(-data) / data)
_special("expi", None, lambda grad, data: grad * (np.exp(data / 2) / data * np.exp(data / 2)))
_special("kl_div", None, lambda grad, lhs, rhs: grad * log_ratio(lhs, rhs),
         lambda grad, lhs, rhs: grad * slopes.shortfall(lhs, rhs))
_special("huber", None, lambda grad, lhs, rhs: grad * np.maximum(np.abs(rhs) - lhs, 0),
         lambda grad, lhs, rhs: grad * np.sign(rhs) * np.minimum(np.abs(rhs), lhs))

_special("beta", None, lambda grad, lhs, rhs, output: grad * output * slopes.betaln(lhs, rhs),
         lambda grad, lhs, rhs, output: grad * output * slopes.betaln(rhs, lhs), on_device=False)
_special("binom", None, lambda grad, lhs, rhs, output: -grad * output * slopes.betaln(lhs - rhs + 1, rhs),
         lambda grad, lhs, rhs, output: grad * output * slopes.betaln(lhs - rhs + 1, 2 * rhs - lhs),
         on_device=False)
_special("i1e", None, lambda grad, data, output: grad * (
    special(data).i0e(data) - slopes.over_argument(output, data) - np.sign(data) * output), on_device=False)
_special("dawsn", None, lambda grad, data, output: grad * (1 - 2 * data * output), on_device=False)
_special("erfi", None, lambda grad, data: grad * np.exp(data * data) * (2 / ROOT_PI), on_device=False)
_special("wofz", None, lambda grad, data, output: grad * (2j / ROOT_PI - 2 * data * output), on_device=False)
_special("lambertw", None, lambda grad, output: grad * np.exp(-output) / (1 + output), on_device=False)
_parametric("zeta", lambda grad, lhs, rhs: -grad * lhs * slopes.zeta(lhs + 1, rhs))
_parametric("gammainc", lambda grad, lhs, rhs: grad * slopes.gamma_density(lhs, rhs))
_parametric("gammaincc", lambda grad, lhs, rhs: -grad * slopes.gamma_density(lhs, rhs))
_parametric("gammaincinv", lambda grad, lhs, output: grad / slopes.gamma_density(lhs, output))
_parametric("gammainccinv", lambda grad, lhs, output: -grad / slopes.gamma_density(lhs, output))
_parametric("betainc", lambda grad, a, b, data: grad * slopes.beta_density(a, b, data), operands=_SHAPED)
_parametric("betaincc", lambda grad, a, b, data: -grad * slopes.beta_density(a, b, data), operands=_SHAPED)
_parametric("betaincinv", lambda grad, a, b, output: grad / slopes.beta_density(a, b, output),
            operands=_SHAPED)
_parametric("stdtr", lambda grad, lhs, rhs: grad * slopes.student_density(lhs, rhs))
_parametric("stdtrit", lambda grad, lhs, output: grad / slopes.student_density(lhs, output))
_parametric("jv", lambda grad, lhs, rhs: grad * slopes.bessel("jv", lhs, rhs, -1))
_parametric("yv", lambda grad, lhs, rhs: grad * slopes.bessel("yv", lhs, rhs, -1))
_parametric("iv", lambda grad, lhs, rhs: grad * slopes.bessel("iv", lhs, rhs, 1))
_parametric("kv", lambda grad, lhs, rhs: -grad * slopes.bessel("kv", lhs, rhs, 1))
# fmt: on
