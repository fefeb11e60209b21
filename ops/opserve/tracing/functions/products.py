"""Products of vectors, matrices and tensors."""

import functools
from typing import Any

import numpy as np

from opserve.base.errors import ShapeMismatch
from opserve.operators.shapes import maximum, minimum, normalize_axes, same, show
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.einsum import Term, contracted, contracted_all
from opserve.tracing.functions.elements import matmul, promoted
from opserve.tracing.functions.views import as_sizes, moveaxis
from opserve.tracing.stand_in import apply, as_stand_in


def conjugated(x: Tensor) -> Tensor:
    x = as_stand_in(x)
    return np.conjugate(x) if x.dtype.kind == "c" else x


def _flat(x: Tensor) -> Tensor:
    return as_stand_in(x).ravel()


@implements(np.tensordot)
def tensordot(a: Tensor, b: Tensor, axes: Any = 2) -> Tensor:
    a, b = as_stand_in(a), as_stand_in(b)
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axes(as_sizes(left), a.ndim), normalize_axes(as_sizes(right), b.ndim)
    if len(left) != len(right):
        raise ShapeMismatch(f"tensordot needs as many axes of each operand, got {left} and {right}")
    labels = [left[right.index(axis)] if axis in right else a.ndim + axis for axis in range(b.ndim)]
    kept = set(range(a.ndim + b.ndim)) - set(left)
    return contracted(Term(a, range(a.ndim)), Term(b, labels), kept).value


@implements(np.dot, method="dot", keeps_order=True)
def dot(a: Tensor, b: Tensor, out: Any = None) -> Tensor:
    a, b = as_stand_in(a), as_stand_in(b)
    if not (a.ndim and b.ndim):
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Tensor, b: Tensor) -> Tensor:
    a, b = as_stand_in(a), as_stand_in(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.outer, keeps_order=True)
def outer(a: Tensor, b: Tensor, out: Any = None) -> Tensor:
    return _flat(a)[:, None] * _flat(b)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Tensor, x2: Tensor, *, axis: int = -1) -> Tensor:
    left, right = (moveaxis(x, axis, -1) for x in (conjugated(x1), as_stand_in(x2)))
    same(left.shape[-1], right.shape[-1], "the lengths of the vectors")
    products = left * right
    return products.sum(-1, products.dtype)


implements(np.vdot)(lambda a, b: matmul(conjugated(_flat(a)), _flat(b)))
implements(np.linalg.tensordot)(lambda x1, x2, *, axes=2: tensordot(x1, x2, axes))
implements(np.matvec)(lambda x1, x2: matmul(x1, as_stand_in(x2)[..., None])[..., 0])
implements(np.vecmat)(lambda x1, x2: matmul(conjugated(x1)[..., None, :], x2)[..., 0, :])


@implements(np.linalg.outer, keeps_order=True)
def _outer_of_vectors(x1: Tensor, x2: Tensor) -> Tensor:
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise ShapeMismatch("np.linalg.outer takes two vectors")
    return outer(x1, x2)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Tensor:
    arrays = [*map(as_stand_in, arrays)]
    if len(arrays) == 2:
        return dot(*arrays)
    labels = [[place, place + 1] for place in range(len(arrays))]
    labels[0], labels[-1] = labels[0][-arrays[0].ndim :], labels[-1][: arrays[-1].ndim]
    if len(arrays) < 2 or any(x.ndim != len(own) for x, own in zip(arrays, labels, strict=True)):
        raise ShapeMismatch("multi_dot takes two or more matrices; the first and the last may be vectors")
    return contracted_all([*map(Term, arrays, labels)], labels[0][:-1] + labels[-1][1:])


@implements(np.kron)
def kron(a: Tensor, b: Tensor) -> Tensor:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = (np.expand_dims(as_stand_in(x), range(rank - np.ndim(x))) for x in (a, b))
    blocks = np.expand_dims(a, range(1, 2 * rank, 2)) * np.expand_dims(b, range(0, 2 * rank, 2))
    return blocks.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


@implements(np.cross)
def cross(a: Tensor, b: Tensor, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis, axis, axis)
    a, b = moveaxis(as_stand_in(a), axisa, -1), moveaxis(as_stand_in(b), axisb, -1)
    lengths = {int(a.shape[-1]), int(b.shape[-1])}
    if not lengths <= {2, 3}:
        raise ShapeMismatch(f"cross takes vectors of 2 or 3, got {show(a.shape)} and {show(b.shape)}")

    def term(i: int, j: int) -> Tensor:
        return a[..., i] * b[..., j] if i < a.shape[-1] and j < b.shape[-1] else 0

    parts = [term(i, j) - term(j, i) for i, j in ((1, 2), (2, 0), (0, 1))]
    return parts[2] if lengths == {2} else np.stack(parts, axisc)


@implements(np.linalg.cross)
def _cross_in_space(x1: Tensor, x2: Tensor, *, axis: int = -1) -> Tensor:
    for x in x1, x2:
        same(np.shape(x)[axis], 3, "the length of the vectors and 3")
    return cross(x1, x2, axis=axis)


def _slide(a: Tensor, v: Tensor, mode: str = "full", is_correlation: bool = False) -> Tensor:
    a, v = (x if x.ndim or is_correlation else x[None] for x in promoted(as_stand_in(a), as_stand_in(v)))
    sliding = functools.partial(apply, "np::convolve", a, conjugated(v[::-1]) if is_correlation else v)
    if mode != "same":
        return sliding(mode=mode)
    n, m = a.shape[0], v.shape[0]
    is_swapped = minimum(maximum(m - n, 0), 1) if is_correlation else 0  # NumPy then centres the other way
    start = (minimum(n, m) - 1 + is_swapped) // 2
    return sliding(mode="full")[start : start + maximum(n, m)]


implements(np.convolve)(lambda a, v, mode="full": _slide(a, v, mode))
implements(np.correlate)(lambda a, v, mode="valid": _slide(a, v, mode, is_correlation=True))
