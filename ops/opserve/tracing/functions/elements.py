"""Functions of elements that aren't ufuncs, copies, and what code may ask of an array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opserve.expr.algebra import is_integer
from opserve.expr.nodes import PrimExpr
from opserve.operators.shapes import normalize_axis
from opserve.tracing.dispatch import Tensor, elementwise, implements
from opserve.tracing.functions.refusals import unless
from opserve.tracing.stand_in import apply, as_stand_in, detached, is_number, is_stand_in
from opserve.tracing.trace import refuse


@implements(np.astype, method="astype", view=True)
def astype(x: Tensor, dtype: Any, *, copy: bool = True) -> Tensor:
    if isinstance(dtype, np.ndarray):
        raise TypeError("an array is no dtype")
    if x.symbol.dtype is None or x.dtype != np.dtype(dtype):
        return detached(apply("np::cast", x, dtype=np.dtype(dtype)), x.is_ordered)
    return copy_of(x) if copy else x


@implements(np.copy, view=True)
def copy_of(a: Tensor, order: str = "K") -> Tensor:
    if order not in ("C", "F", "A", "K"):
        refuse(f"order={order!r}", 'it may be "C", "F", "A" or "K"')
    result = detached(a, order == "C" or (order != "F" and a.is_ordered))
    result.is_scalar = a.is_scalar
    return result


@implements(method="copy", view=True)
def _copy_method(a: Tensor, order: str = "C") -> Tensor:
    return copy_of(a, order)


@implements(np.where, keeps_order=True)
def where(condition: Tensor, *choices: Tensor) -> Tensor:
    return elementwise("where", condition, *choices) if choices else np.nonzero(condition)


def result_type(*values: Any) -> Any:
    """NumPy's, for stand-ins and symbolic sizes too."""

    def sample(value: Any) -> Any:
        if isinstance(value, PrimExpr):
            return 1 if is_integer(value) else 1.0
        return as_stand_in(value).dtype if is_stand_in(value) or isinstance(value, list) else value

    return np.result_type(*map(sample, values))


def promoted(*arrays: Tensor) -> list[Tensor]:
    """Stand-ins of the arrays' common dtype."""
    tensors = [*map(as_stand_in, arrays)]
    if any(x.symbol.dtype is None for x in tensors):
        return tensors
    dtype = result_type(*(x if is_number(x) else tensor for x, tensor in zip(arrays, tensors, strict=True)))
    return [x.astype(dtype, copy=False) for x in tensors]


def each_of(arrays: Any, with_axes: Callable[[Tensor], Tensor]) -> Any:
    """With axes of size 1 added to each. The rows of one array, which may be very many, stay one array."""
    if not (is_stand_in(arrays) and arrays.ndim):
        return [with_axes(as_stand_in(x)) for x in arrays]
    return arrays.reshape((arrays.shape[0], *with_axes(arrays.sum(0)).shape))


@implements(np.concatenate, keeps_order=True)
def concatenate(arrays: Any, axis: int | None = 0, out: Any = None, *, dtype: Any = None) -> Tensor:
    if is_stand_in(arrays) and arrays.ndim > 1:
        rows = unless(
            as_stand_in(arrays.shape[0]) == 0, arrays.copy(), "need at least one array to concatenate"
        )
        rows, axis = (
            (rows.reshape(1, rows.size), 0) if axis is None else (rows, normalize_axis(axis, rows.ndim - 1))
        )
        sizes = (rows := np.moveaxis(rows, 0, axis)).shape
        joined = rows.reshape((*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :])).copy()
    else:
        joined = apply(
            "Concat", *(x.ravel() if axis is None else x for x in promoted(*arrays)), dim=axis or 0
        )
    return joined if dtype is None else joined.astype(dtype)


@implements(np.stack, keeps_order=True)
def stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None) -> Tensor:
    return concatenate(each_of(arrays, lambda x: np.expand_dims(x, axis)), axis, dtype=dtype)


@implements(np.matmul, np.linalg.matmul, keeps_order=True)
def matmul(x1: Tensor, x2: Tensor) -> Tensor:
    return apply("np::matmul", x1, x2)


implements(np.result_type)(result_type)
implements(np.shape)(lambda a: as_stand_in(a).shape)
implements(np.ndim)(lambda a: as_stand_in(a).ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
implements(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
implements(np.isrealobj)(lambda x: x.dtype.kind != "c")
implements(np.sinc, keeps_order=True)(lambda x: elementwise("sinc", x))
