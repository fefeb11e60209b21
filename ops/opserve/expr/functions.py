"""Everything that a formula may call, and a formula's value on arrays.

Each function is NumPy's or SciPy's, so on stand-ins it is recorded as a primitive, which has its derivatives.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opserve.base.arrays import Array, DType, Namespace, special
from opserve.expr.nodes import PrimExpr, Var, fold

FUNCTIONS: dict[str, Callable[..., Array]] = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power, "neg": np.negative,
    "==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater,
    ">=": np.greater_equal, "where": lambda condition, x, y: np.where(condition != 0, x, y),
    "min": np.minimum, "max": np.maximum, "abs": np.abs, "sqrt": np.sqrt,
    "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p,
    "sigmoid": lambda x: special(x).expit(x), "erf": lambda x: special(x).erf(x),
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan,
    "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh,
}  # fmt: skip
# NumPy's own names serve too.
SYNONYMS = {"pow": "**"} | {FUNCTIONS[name].__name__: name for name in ("asin", "acos", "atan", "min", "max")}


def operand_count(name: str) -> int:
    function = FUNCTIONS[name]
    return function.nin if isinstance(function, np.ufunc) else function.__code__.co_argcount


def evaluate(
    formula: PrimExpr,
    values: Mapping[str, Any],
    xp: Namespace,
    dtype: DType,
    functions: Mapping[str, Callable[..., Array]] = FUNCTIONS,
) -> Array:
    """Each part has this dtype, so a comparison gives 1 or 0. Equal parts are computed once."""
    return fold(
        formula,
        lambda leaf: xp.asarray(values[leaf.name] if isinstance(leaf, Var) else float(leaf), dtype),
        lambda function, *operands: xp.asarray(functions[function](*operands), dtype),
    )
