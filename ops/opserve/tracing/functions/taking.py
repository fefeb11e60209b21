"""Functions that take, put and choose elements."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.operators.shapes import normalize_axis, require_rank
from opserve.tracing.decisions import is_exactly
from opserve.tracing.dispatch import Tensor, elementwise, implements
from opserve.tracing.functions.creation import arange, full, positions, tri
from opserve.tracing.functions.elements import promoted
from opserve.tracing.functions.rounding import clip
from opserve.tracing.functions.views import broadcast_arrays, ravel, with_axis, with_rank
from opserve.tracing.stand_in import apply, as_stand_in, detached, is_stand_in
from opserve.tracing.trace import following, refuse


def as_indices(indices: Any) -> Tensor:
    indices = as_stand_in(indices)
    return indices.astype("int64") if indices.dtype == bool or 0 in indices.shape else indices


def _within(indices: Any, size: Any, mode: str) -> Tensor:
    indices = as_indices(indices)
    if mode == "raise":
        return indices
    if mode not in ("wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', got {mode!r}")
    return indices.astype("int64") % size if mode == "wrap" else clip(indices.astype("int64"), 0, size - 1)


def not_negative(indices: Tensor) -> Tensor:
    """Indices that fail as out of bounds where others would count from the end."""
    indices = indices.astype("int64")
    return np.where(indices < 0, np.iinfo("int64").min, indices)


def _target(a: Any, name: str) -> Tensor:
    if not is_stand_in(a):
        refuse(f"np.{name} into a plain array", "start from np.zeros_like(x, shape=...)")
    return a


@implements(np.take, method="take", keeps_order=True)
def take(a: Tensor, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Tensor:
    a, axis = with_axis(a, axis)
    return apply("np::gather", a, _within(indices, a.shape[axis], mode), axis=axis)


def _key_along(arr: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    require_rank(indices.shape, "indices", arr.ndim)
    return tuple(
        indices if place == axis else positions(size, place, arr.ndim) for place, size in enumerate(arr.shape)
    )


@implements(np.take_along_axis)
def take_along_axis(arr: Tensor, indices: Tensor, axis: int | None = -1) -> Tensor:
    arr, axis = with_axis(arr, axis)
    return arr[_key_along(arr, as_stand_in(indices), axis)]


@implements(np.put_along_axis)
def put_along_axis(arr: Tensor, indices: Tensor, values: Any, axis: int | None) -> None:
    target, axis = with_axis(_target(arr, "put_along_axis"), axis)
    target = detached(target)
    target[_key_along(target, as_stand_in(indices), axis)] = values
    arr[...] = target.reshape(arr.shape)


def _cycled(values: Any, places: Tensor, dtype: Any) -> Tensor:
    return take(as_stand_in(values).astype(dtype), places, mode="wrap")


@implements(np.put, method="put")
def put(a: Tensor, ind: Any, v: Any, mode: str = "raise") -> None:
    places = ravel(_within(ind, _target(a, "put").size, mode))
    if not is_exactly(as_stand_in(v).size, 0):
        put_along_axis(a, places, _cycled(v, arange(places.size), a.dtype), None)


@implements(np.putmask)
def putmask(a: Tensor, mask: Tensor, values: Any) -> None:
    places = arange(_target(a, "putmask").size).reshape(a.shape)
    a[...] = np.where(as_stand_in(mask).reshape(a.shape), _cycled(values, places, a.dtype), a)


@implements(np.place)
def place(arr: Tensor, mask: Tensor, vals: Any) -> None:
    mask = as_stand_in(mask).reshape(_target(arr, "place").shape) != 0
    arr[...] = np.where(mask, _cycled(vals, mask.cumsum().reshape(arr.shape) - 1, arr.dtype), arr)


@implements(np.copyto)
def copyto(dst: Tensor, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    given = np.result_type(_target(dst, "copyto").dtype, src) if type(src) in (int, float) else None
    src = as_stand_in(src)
    if not np.can_cast(given or src.dtype, dst.dtype, casting):
        raise TypeError(f"{src.dtype} can't be copied into {dst.dtype} under the rule {casting!r}")
    _target(dst, "copyto")[...] = src if where is True else np.where(where, src.astype(dst.dtype), dst)


@implements(method="fill")
def fill(a: Tensor, value: Any) -> None:
    if np.ndim(value):
        raise ValueError("fill takes one number")
    if not a.is_scalar:
        a[...] = value


@implements(np.flatnonzero)
def flatnonzero(a: Tensor) -> Tensor:
    return apply("np::nonzero", ravel(a))[0]


@implements(np.argwhere)
def argwhere(a: Tensor) -> Tensor:
    return apply("np::nonzero", with_rank(a, 1)).T[:, : a.ndim]


@implements(np.compress)
def compress(condition: Tensor, a: Tensor, axis: int | None = None, out: Any = None) -> Tensor:
    require_rank(as_stand_in(condition).shape, "condition", 1)
    return extract(condition, a, axis)


def extract(condition: Tensor, a: Tensor, axis: int | None) -> Tensor:
    return take(a, flatnonzero(condition) if is_stand_in(condition) else np.flatnonzero(condition), axis)


implements(np.extract)(lambda condition, arr: extract(condition, arr, None))
implements(method="compress")(lambda a, condition, axis=None, out=None: compress(condition, a, axis))


@implements(np.choose, method="choose")
def choose(a: Tensor, choices: Any, out: Any = None, mode: str = "raise") -> Tensor:
    if as_stand_in(a).dtype.kind not in "biu":
        raise TypeError("np.choose takes integers or booleans for its indices")
    a, *choices = broadcast_arrays(a, *promoted(*choices))
    return take_along_axis(np.stack(choices), not_negative(_within(a, len(choices), mode))[None], 0)[0]


@implements(np.select)
def select(condlist: Sequence[Tensor], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    result, *choices = promoted(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        if as_stand_in(condition).dtype != bool:
            raise TypeError("each entry of condlist must be boolean")
        result = elementwise("where", condition, choice, result)
    return result


@implements(np.piecewise)
def piecewise(x: Tensor, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Tensor:
    x = as_stand_in(x)
    is_single = not isinstance(condlist, list | tuple) and np.ndim(condlist) <= x.ndim
    masks = [as_stand_in(condition) != 0 for condition in ([condlist] if is_single else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(~functools.reduce(np.logical_or, masks))
    result = full(x.size, 0, x.dtype)
    for mask, piece in zip(map(ravel, masks), funclist, strict=True):
        result[mask] = piece(ravel(x)[mask], *args, **kw) if callable(piece) else piece
    return result.reshape(x.shape)


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    axis = normalize_axis(axis, arr.ndim)
    rows = np.moveaxis(arr, axis, -1)

    def one(row: Tensor) -> Tensor:
        result = detached(func1d(row, *args, **kwargs))
        return result.astype(vars(one).setdefault("dtype", result.dtype))  # the first row's, on any path

    flat = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
    results = user.stacked(one, flat) if (user := following()) else np.stack([*map(one, flat)])
    joined, rank = results.reshape((*rows.shape[:-1], *results.shape[1:])), results.ndim - 1
    return np.moveaxis(joined, range(-rank, 0), range(axis, axis + rank))


def _triangle(m: Tensor, k: Any) -> Tensor:
    require_rank(as_stand_in(k).shape, "k", 0)
    return tri(m.shape[-min(m.ndim, 2)], m.shape[-1], k, bool)


@implements(np.tril, keeps_order=True)
def tril(m: Tensor, k: Any = 0) -> Tensor:
    m = as_stand_in(m)
    return np.where(_triangle(m, k), m, np.zeros((), m.dtype))


@implements(np.triu, keeps_order=True)
def triu(m: Tensor, k: Any = 0) -> Tensor:
    m = as_stand_in(m)
    return np.where(_triangle(m, k - 1), np.zeros((), m.dtype), m)


implements(np.tril_indices)(lambda n, k=0, m=None: np.nonzero(tri(n, m, k, bool)))
implements(np.triu_indices)(lambda n, k=0, m=None: np.nonzero(~tri(n, m, k - 1, bool)))
implements(np.tril_indices_from)(lambda arr, k=0: np.nonzero(_triangle(arr, k)))
implements(np.triu_indices_from)(lambda arr, k=0: np.nonzero(~_triangle(arr, k - 1)))
