"""A square matrix's elements above its diagonal, which has one for each pair of rows."""

import importlib

import numpy as np

from opserve.base.arrays import Array, Namespace
from opserve.operators.batch import Batch
from opserve.operators.builtin import builtin
from opserve.operators.call import applied
from opserve.operators.shapes import Dim, Shape, maximum, require_rank
from opserve.primitives.indexing import scatter
from opserve.primitives.matrices import side_of


def places_of_pairs(side: Dim, xp: Namespace) -> Array:
    """In the flattened matrix. Each row skips one more than the last."""
    rows, steps = xp.arange(maximum(side - 1, 0)), xp.ones(side * (side - 1) // 2, "int64")
    steps[rows * (2 * side - rows - 1) // 2] = rows + 2
    return steps.cumsum() - 1


@builtin("np::above_diagonal", accepts="anything")
def above_diagonal(data: Array, *, xp: Namespace) -> Array:
    """Row after row, as SciPy condenses a matrix of distances."""
    if xp is np and data.dtype.char in "fd":
        return importlib.import_module("scipy.spatial.distance").squareform(data, checks=False)
    return data.ravel()[places_of_pairs(len(data), xp)]


@above_diagonal.register_shape
def _(data: Shape) -> Shape:
    require_rank(data, "data", 2)
    return (side_of(data) * (data[0] - 1) // 2,)


@above_diagonal.register_backward
def _(grad: Array, data_shape: Shape, *, xp: Namespace) -> Array:
    side = data_shape[0]
    whole = applied(
        scatter, xp.zeros(side * side, grad.dtype), grad, places_of_pairs(side, xp), combine="add"
    )
    return whole.reshape(data_shape)


@above_diagonal.register_map
def _(batch: Batch) -> Array:
    (data,) = batch.inputs
    return data.reshape(batch.count, data.shape[1] * data.shape[2])[
        :, places_of_pairs(data.shape[1], data.namespace)
    ]
