"""The transpose of a linear function, from its trace."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.operators.differences import Direction, is_floating
from opserve.tracing.expansion import Expansion


def transposed(linear: Expansion, directions: Sequence[Direction]) -> list[list[Array | None]]:
    """Run the trace backwards. Each direction has an array per output, and gives one per input."""
    rng = np.random.default_rng(0)  # any point will do, but for exact zeros, which a backward may treat apart
    values: dict[Any, Any] = {
        x: np.asarray(rng.uniform(0.5, 1, x.shape), x.dtype) for x in linear.inputs if x
    }
    varying, steps = set(values), []
    for equation in linear.equations:
        call = equation.call
        inputs = [symbol and values.get(symbol, symbol.contents) for symbol in equation.inputs]
        outputs = call.forward(inputs).outputs
        values.update(zip(equation.outputs, outputs, strict=True))
        reached = [name for name, x in zip(call.arguments, equation.inputs, strict=False) if x in varying]
        if (wrt := call.differentiable(inputs, reached)) and any(map(is_floating, outputs)):
            varying.update(equation.outputs)
            steps.append((equation, inputs, outputs, wrt))

    def push(direction: Direction) -> list[Array | None]:
        shares: dict[Any, Array] = {}
        for symbol, tangent in zip(linear.outputs or (), direction, strict=True):
            shares[symbol] = add(shares.get(symbol), tangent)
        for equation, inputs, outputs, wrt in reversed(steps):
            given = [shares.pop(symbol, None) for symbol in equation.outputs]
            if any(share is not None for share in given):
                out_grads = [
                    np.zeros_like(y) if x is None else x for x, y in zip(given, outputs, strict=True)
                ]
                grads = equation.call.backward(out_grads, inputs, outputs, wrt)
                for source, grad in zip(equation.inputs, grads, strict=False):
                    shares[source] = add(shares.get(source), grad)
        return [symbol and shares.get(symbol) for symbol in linear.inputs]

    return [*map(push, directions)]


def add(first: Array | None, second: Array | None) -> Array | None:
    """None is zero."""
    return second if first is None else first if second is None else np.asarray(first + second)
