"""Calls of unequal lengths in one batch: `pad` has a value for each input that may be made longer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import Array
from opserve.base.bare import as_tensor, settle
from opserve.base.errors import InvalidInput, OpserveError, excerpt, unknown_name
from opserve.expr.nodes import PrimExpr
from opserve.graph.graph import Graph
from opserve.graph.interface import required_inputs


class Padding(NamedTuple):
    """Of one input."""

    value: Any
    axes: dict[int, str]  # each with its dimension's name

    def to(self, array: Array, shape: Sequence[int]) -> Array:
        if array.shape == tuple(shape):
            return array
        longer = np.full(shape, settle(as_tensor(self.value), array.dtype), array.dtype)
        longer[corner(array.shape)] = array
        return longer


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def paddings(graph: Graph, pad: Mapping[str, Any]) -> dict[str, Padding]:
    inputs, found = required_inputs(graph) if pad else {}, {}
    for name, value in pad.items():
        if name not in inputs:
            raise InvalidInput(f"pad: {unknown_name('input', name, inputs)}")
        sizes = enumerate(inputs[name].shape or ())
        axes = {
            at: str(x) if isinstance(x, PrimExpr) else f"{name}[{at}]"
            for at, x in sizes
            if at and type(x) is not int
        }
        if not axes:
            raise InvalidInput(f"pad: the input {excerpt(name)} declares no named dimension after its first")
        try:
            settle(as_tensor(value), inputs[name].dtype)
        except OpserveError as error:
            raise error.at(f"pad[{excerpt(name)}]") from None
        found[name] = Padding(value, axes)
    return found
