"""Functions of one element."""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from opserve.arrays import Array, special
from opserve.operators.builtin import Options, builtin


def unary(
    name: str,
    doc: str,
    function: Callable[[Array], Array],
    grad: Callable[..., Array] | None,
    fused: str | None = None,
    **options: Unpack[Options],
) -> None:
    """Register one row. `grad` names what it reads, or is None where the function is flat."""

    def forward(data: Array) -> Array:
        return function(data)

    forward.__doc__ = doc
    defaults: Any = {"shape": "(...)->(...)", "formula": lambda: fused}
    builtin(name, **defaults | options)(forward).register_backward(grad or (lambda: ()))


# fmt: off
unary("exp", "e to the power of each element.", np.exp,
      lambda grad, output: grad * output, "exp(data)")
unary("sigmoid", "The logistic function, 1 / (1 + exp(-x)).", lambda x: special(x).expit(x),
      lambda grad, output: grad * output * (1 - output), "sigmoid(data)")
unary("relu", "max(x, 0).", lambda x: np.maximum(x, 0),
      lambda grad, output: grad * (output > 0), "max(data, 0)", accepts="numbers")
unary("floor", "Round towards minus infinity.", np.floor, None, accepts="numbers")
# fmt: on
