"""`x[a:b]`, where a bound is a traced value. It is a view whose size depends on values."""

from typing import Any

import numpy as np

from opserve.expr.nodes import PrimExpr
from opserve.primitives.slices import span_of
from opserve.tracing.stand_in import METHODS, StandIn, View, apply, as_stand_in, is_stand_in
from opserve.tracing.trace import following


def _is_traced(part: Any) -> bool:
    return type(part) is slice and any(is_stand_in(x) and x.known is None for x in (part.start, part.stop))


def with_traced_slices(x: StandIn, key: Any) -> tuple[StandIn, Any]:
    """The view that those slices give, and what is left of the key."""
    parts = key if type(key) is tuple else (key,)
    control = following() and following().control
    if (
        control
        and control.is_native
        and control.rolling
        and _needs_one_step(x, plain := _spelled_out(x, parts))
    ):
        view = _in_one_step(x, [part for part in plain if part is not None])
        return view, (*(part and slice(None) for part in plain if part is None or type(part) is slice), ...)
    if not any(map(_is_traced, parts)):
        return x, key
    axis = 0
    for part in _spelled_out(x, parts):
        if _is_traced(part) and axis < x.ndim:
            x = _viewed(x, [_places(x.shape[axis], part)], axis)
        axis += _axes_taken(part)
    return x, tuple(slice(None) if _is_traced(part) else part for part in parts)


def _axes_taken(part: Any) -> int:
    if part is None or part is ... or type(part) is slice:
        return int(type(part) is slice)
    index = part if hasattr(part, "dtype") else np.asarray(part)
    return index.ndim if index.dtype == bool else 1


def _spelled_out(x: StandIn, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """With a slice for each axis that `...` stands for."""
    for at in (at for at, part in enumerate(parts) if part is ...):
        return (*parts[:at], *[slice(None)] * (x.ndim - sum(map(_axes_taken, parts))), *parts[at + 1 :])
    return parts


def _needs_one_step(x: StandIn, parts: tuple[Any, ...]) -> bool:
    """Whether slices and numbers, of which some are traced, take a part of a part."""
    parts = tuple(part for part in parts if part is not None)
    numbers = [part for part in parts if type(part) is not slice]
    are_plain = all(
        type(x) is int or (is_stand_in(x) and not x.shape and x.dtype.kind in "iu") for x in numbers
    )
    has_traced = any(map(_is_traced, parts)) or any(is_stand_in(x) and x.known is None for x in numbers)
    slices = [part for part in parts if type(part) is slice and (_is_traced(part) or part != slice(None))]
    return are_plain and has_traced and len(parts) <= x.ndim and bool(slices or len(numbers) < len(parts))


def _in_one_step(x: StandIn, parts: list[Any]) -> StandIn:
    """In a loop, a view of a view would be copied whole at each assignment, and in the gradient."""
    count, indices = sum(type(part) is slice for part in parts), list[StandIn]()
    for size, part in zip(x.shape, parts, strict=False):
        if type(part) is slice:
            later = count - 1 - sum(index.ndim > 0 for index in indices)
            part = _places(size, part)[(..., *[None] * later)]
        indices.append(as_stand_in(part))
    return _viewed(x, indices, 0)


def _viewed(x: StandIn, indices: list[StandIn], axis: int) -> StandIn:
    return x.viewed(
        View(
            lambda base: apply("np::gather", base, *indices, axis=axis),
            lambda base, new: apply("np::scatter", base, new, *indices, axis=axis, is_distinct=True),
        )
    )


def _places(length: Any, part: slice) -> StandIn:
    if not _is_traced(part):
        first, count, step = span_of(
            length, slice(*(x if x is None else _plain(x) for x in (part.start, part.stop, part.step)))
        )
        return first + step * apply("np::arange", count=count)  # type: ignore[no-any-return]
    size, step = as_stand_in(length), 1 if part.step is None else int(part.step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Any) -> Any:
        if given is None:
            return default
        return np.minimum(np.maximum(np.where(as_stand_in(given) < 0, size + given, given), low), high)

    start, stop = map(bound, (part.start, part.stop), (low, high) if step > 0 else (high, low))
    return start + step * apply("np::count_to", np.maximum(-((start - stop) // step), 0))  # type: ignore[no-any-return]


def _plain(bound: Any) -> Any:
    return bound if isinstance(bound, PrimExpr) else int(bound)


METHODS.update(with_traced_slices=with_traced_slices)
