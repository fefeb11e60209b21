"""Everything that a formula may call: how each is computed, and its derivatives."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opserve.base.arrays import Array, special


@dataclass(frozen=True)
class Function:
    compute: Callable[..., Array]
    # One formula per operand, for its share of `grad`. The operands are x, y and z; the result is `out`.
    gradients: tuple[str | None, ...]


def _row(compute: Callable[..., Array], *gradients: str | None) -> Function:
    return Function(compute, gradients)


def _flag(comparison: np.ufunc) -> Function:
    return _row(lambda x, y: comparison(x, y).astype(np.result_type(x.dtype, y.dtype)), None, None)


FUNCTIONS = {
    "+": _row(np.add, "grad", "grad"),
    "-": _row(np.subtract, "grad", "-grad"),
    "*": _row(np.multiply, "grad * y", "grad * x"),
    "/": _row(np.divide, "grad / y", "-grad * out / y"),
    "**": _row(
        np.power,
        "where(y == 0, 0, grad * y * x ** (y - 1))",
        "where((x == 0) + (out == 0), 0, grad * out * log(x))",
    ),
    "neg": _row(np.negative, "-grad"),
    "==": _flag(np.equal),
    "!=": _flag(np.not_equal),
    "<": _flag(np.less),
    "<=": _flag(np.less_equal),
    ">": _flag(np.greater),
    ">=": _flag(np.greater_equal),
    "where": _row(lambda x, y, z: np.where(x != 0, y, z), None, "where(x, grad, 0)", "where(x, 0, grad)"),
    # A tie goes to the first operand.
    "min": _row(np.minimum, "where(x <= y, grad, 0)", "where(x <= y, 0, grad)"),
    "max": _row(np.maximum, "where(x >= y, grad, 0)", "where(x >= y, 0, grad)"),
    "abs": _row(np.abs, "grad * ((x > 0) - (x < 0))"),
    "sqrt": _row(np.sqrt, "0.5 * grad / out"),
    "exp": _row(np.exp, "grad * out"),
    "expm1": _row(np.expm1, "grad * exp(x)"),
    "log": _row(np.log, "grad / x"),
    "log1p": _row(np.log1p, "grad / (1 + x)"),
    "sigmoid": _row(lambda x: special(x).expit(x), "grad * sigmoid(x) * sigmoid(-x)"),
    "erf": _row(lambda x: special(x).erf(x), "grad * 1.1283791670955126 * exp(-x * x)"),
    "sin": _row(np.sin, "grad * cos(x)"),
    "cos": _row(np.cos, "-grad * sin(x)"),
    "tan": _row(np.tan, "grad * (1 + out * out)"),
    "asin": _row(np.arcsin, "grad / sqrt((1 - x) * (1 + x))"),
    "acos": _row(np.arccos, "-grad / sqrt((1 - x) * (1 + x))"),
    "atan": _row(np.arctan, "grad / (1 + x * x)"),
    "sinh": _row(np.sinh, "grad * cosh(x)"),
    "cosh": _row(np.cosh, "grad * sinh(x)"),
    "tanh": _row(np.tanh, "grad / cosh(x) / cosh(x)"),
}
SYNONYMS = {
    "arcsin": "asin",
    "arccos": "acos",
    "arctan": "atan",
    "minimum": "min",
    "maximum": "max",
    "pow": "**",
}
