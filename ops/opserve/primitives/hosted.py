"""How a primitive has SciPy's LAPACK take each of its matrices, on the host; and the triangular solve."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import Array, Namespace, sum_to_shape
from opserve.base.errors import InvalidInput
from opserve.operators.batch import broadcasting, leading
from opserve.operators.builtin import Builtin, builtin
from opserve.operators.call import applied
from opserve.primitives.matrices import own_dtype, solution_shape, solved
from opserve.primitives.products import adjoint

_WORTH_SUBSTITUTING = 32  # rows; a stack of smaller matrices is quicker in one general solve


def on_host(name: str, **options: Any) -> Callable[[Callable[..., Any]], Builtin]:
    def define(function: Callable[..., Any]) -> Builtin:
        usual: dict[str, Any] = {"accepts": "anything", "maps": leading, "dtypes": own_dtype}
        operator = builtin(f"np::{name}", **usual | options)(function)
        operator.device_arrays = False
        return operator

    return define


def scipy_linalg() -> Any:
    return importlib.import_module("scipy.linalg")


def each_matrix(function: Callable[..., Any], *matrices: Array, like: Sequence[Any]) -> list[Array]:
    """For each matrix of the leading axes, which broadcast. `like` has each result's last sizes and dtype."""
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in matrices))
    whole = [np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in matrices]
    results = [np.empty((*batch, *sizes), dtype) for sizes, dtype in like]
    for place in np.ndindex(batch) if results[0].size else ():
        try:
            parts = function(*(x[place] for x in whole))
        except (np.linalg.LinAlgError, ValueError) as error:
            raise InvalidInput(str(error)) from None
        for result, part in zip(results, parts if len(like) > 1 else [parts], strict=True):
            result[place] = part
    return results


def each_like_last(function: Callable[..., Any], *matrices: Array) -> Array:
    return each_matrix(function, *matrices, like=[(matrices[-1].shape[-2:], matrices[-1].dtype)])[0]


@builtin("np::solve_triangular", accepts="anything", maps=broadcasting, dtypes=own_dtype)
def solve_triangular(data: Array, right: Array, *, lower: bool, xp: Namespace) -> Array:
    """The matrices `x` for which one triangle of `data`, times `x`, is `right`. Leading axes broadcast."""
    is_stack_of_small = max(data.ndim, right.ndim) > 2 and data.shape[-1] < _WORTH_SUBSTITUTING
    if xp is not np or is_stack_of_small:  # in an upper triangle, elimination exchanges no rows
        flip = slice(None, None, -1 if lower else 1)
        return solved(xp.triu(data[..., flip, flip]), right[..., flip, :])[..., flip, :]
    return each_like_last(
        lambda a, b: scipy_linalg().solve_triangular(a, b, lower=lower, check_finite=False), data, right
    )


solve_triangular.register_shape(solution_shape)


def substituted(data: Array, right: Array, lower: bool) -> Array:
    return applied(solve_triangular, data, right, lower=lower)


@solve_triangular.register_backward
def _(grad: Array, data: Array, output: Array, right_shape: Any, *, lower: bool, wrt: list[str]) -> list[Any]:
    right_grad, data_grad = substituted(adjoint(data), grad, not lower), None
    if "data" in wrt:
        data_grad = sum_to_shape((np.tril if lower else np.triu)(-right_grad @ adjoint(output)), data.shape)
    return [data_grad, sum_to_shape(right_grad, right_shape)]
