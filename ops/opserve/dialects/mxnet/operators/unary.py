"""MXNet's functions of one element. Most are rows of `UFUNCS`, with MXNet's dtypes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Unpack

import numpy as np

from opserve.base.arrays import Array, widened
from opserve.operators.batch import leading
from opserve.operators.builtin import Options, builtin
from opserve.operators.own import Traits
from opserve.primitives.ufuncs import UFUNCS, Ufunc


def unary(
    name: str,
    doc: str,
    row: Ufunc | None = None,
    on_integers: Callable[[Array], Array] | None = None,
    **options: Unpack[Options],
) -> None:
    """Register a row, by default that of the same name.

    Without `on_integers`, integers go through float64 and the result is truncated.
    """
    row = row or ACTIVATIONS.get(name) or UFUNCS[name]
    function, formula = row.function, row.formula

    def forward(data: Array) -> Array:
        if data.dtype.kind == "f":
            return function(data)
        return on_integers(data) if on_integers else function(data.astype("float64"))

    forward.__doc__ = doc
    usual: Options = {"shape": "(...)->(...)", "accepts": "numbers", "maps": leading}
    define = builtin(name, **usual | {"formula": lambda: formula} | options)
    define(forward).register_backward(row.gradients[0] or (lambda: ()))


def _own(
    function: Callable[..., Array], grad: Callable[..., Array] | None, fused: str | None = None
) -> Ufunc:
    return Ufunc(function, ("data",), fused, (grad,))


def _unchanged(x: Array) -> Array:
    return x


def _sign(x: Array) -> Array:
    return (x > 0).astype(x.dtype) - (x < 0)


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return whole + np.copysign(abs(x - whole) >= 0.5, x)


def _round_half_down(x: Array) -> Array:
    below = np.floor(x)
    return below + (x > below + 0.5)


# fmt: off
# These are the kinds of `Activation` too.
ACTIVATIONS = {
    "relu": _own(lambda x: np.maximum(x, 0), lambda grad, output: grad * (output > 0), "max(0, data)"),
    "sigmoid": replace(UFUNCS["expit"], function=lambda x: 1 / (1 + np.exp(-widened(x)))),  # without SciPy
    "tanh": UFUNCS["tanh"],
    "softrelu": _own(lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
                     lambda grad, output: -grad * np.expm1(-output),
                     "max(0, data) + log1p(exp(min(data, -data)))"),
    "softsign": _own(lambda x: x / (1 + abs(x)), lambda grad, data: grad / np.square(1 + abs(data)),
                     "data / (1 + abs(data))"),
}

unary("negative", "-x.", on_integers=np.negative)
unary("abs", "The absolute value.",
      replace(UFUNCS["absolute"], gradients=(lambda grad, data: grad * _sign(data),)), np.abs)
unary("reciprocal", "1 / x.")
unary("square", "x * x.", on_integers=np.square)
unary("sqrt", "The square root.")
unary("rsqrt", "1 / sqrt(x).", _own(lambda x: 1 / np.sqrt(x),
      lambda grad, output: -0.5 * grad * output * output * output, "1 / sqrt(data)"))
unary("cbrt", "The cube root.")
unary("rcbrt", "1 / cbrt(x).",
      _own(lambda x: 1 / np.cbrt(x), lambda grad, output: grad * np.square(output * output) / -3))

unary("exp", "e to the power of each element.")
unary("expm1", "exp(x) - 1, accurate near 0.")
unary("log", "The natural logarithm.")
unary("log1p", "log(1 + x), accurate near 0.")
unary("log2", "The logarithm to base 2.")
unary("log10", "The logarithm to base 10.")

unary("sin", "The sine of an angle in radians.")
unary("cos", "The cosine of an angle in radians.")
unary("tan", "The tangent of an angle in radians.")
unary("arcsin", "The inverse sine, from -pi/2 to pi/2.")
unary("arccos", "The inverse cosine, from 0 to pi.")
unary("arctan", "The inverse tangent, from -pi/2 to pi/2.")
unary("degrees", "Convert radians to degrees.",
      replace(UFUNCS["degrees"], function=lambda x: x * (180 / math.pi)))
unary("radians", "Convert degrees to radians.",
      replace(UFUNCS["radians"], function=lambda x: x * (math.pi / 180)))

unary("sinh", "The hyperbolic sine.")
unary("cosh", "The hyperbolic cosine.")
unary("tanh", "The hyperbolic tangent.")
unary("arcsinh", "The inverse hyperbolic sine.",
      replace(UFUNCS["arcsinh"], gradients=(lambda grad, data: grad / np.hypot(data, 1),)))
unary("arccosh", "The inverse hyperbolic cosine.")
unary("arctanh", "The inverse hyperbolic tangent.")

unary("relu", "max(x, 0).", on_integers=ACTIVATIONS["relu"].function)
unary("sigmoid", "The logistic function, 1 / (1 + exp(-x)).")
unary("softsign", "x / (1 + |x|).")

unary("erf", "The error function.")
unary("erfinv", "The inverse of the error function.")
unary("gamma", "The gamma function.")
unary("gammaln", "log(|gamma(x)|).")

unary("sign", "-1, 0 or 1, by the sign of x; 0 for NaN.", _own(_sign, None, "(data > 0) - (data < 0)"))
unary("logical_not", "1 where x is 0, and 0 elsewhere.",
      replace(UFUNCS["logical_not"], function=lambda x: x == 0))
unary("floor", "Round towards minus infinity.", on_integers=_unchanged)
unary("ceil", "Round towards infinity.", on_integers=_unchanged)
unary("trunc", "Round towards zero.", on_integers=_unchanged)
unary("fix", "Round towards zero, as `trunc` does.", UFUNCS["trunc"], _unchanged)
unary("round", "Round to the nearest; halves go away from zero.", _own(_round_half_away, None), _unchanged)
unary("rint", "Round to the nearest; halves go towards minus infinity.", _own(_round_half_down, None),
      _unchanged)
unary("_contrib_round_ste", "`round`, with the gradient passed straight through.",
      _own(_round_half_away, lambda grad: grad), _unchanged)
unary("_contrib_sign_ste", "`sign`, with the gradient passed straight through.",
      _own(_sign, lambda grad: grad))

unary("_copy", "The data, unchanged.", replace(UFUNCS["positive"], function=_unchanged), _unchanged,
      aliases=["identity"], accepts="anything", identity_when=lambda: True)
unary("BlockGrad", "The data, unchanged, with a gradient of zero.", _own(_unchanged, None), _unchanged,
      aliases=["stop_gradient"], accepts="anything", traits=Traits(moves="view", training_only=True))
# fmt: on
