"""`x[a:b]`, where a bound is a traced value. It is a view whose size depends on values."""

from typing import Any

import numpy as np

from opserve.tracing.stand_in import METHODS, StandIn, View, apply, as_stand_in, is_stand_in
from opserve.tracing.trace import refuse


def _is_traced(part: Any) -> bool:
    return type(part) is slice and any(is_stand_in(x) and x.known is None for x in (part.start, part.stop))


def with_traced_slices(x: StandIn, key: Any) -> tuple[StandIn, Any]:
    """The view that those slices give, and what is left of the key."""
    parts = key if type(key) is tuple else (key,)
    if not any(map(_is_traced, parts)):
        return x, key
    if any(part is None or part is ... or np.ndim(part) for part in parts):
        refuse("a slice with a traced bound, beside None, ... or an array,", "index in two steps")
    for axis, part in enumerate(parts):
        x = _sliced(x, axis, part) if _is_traced(part) else x
    return x, tuple(slice(None) if _is_traced(part) else part for part in parts)


def _sliced(x: StandIn, axis: int, part: slice) -> StandIn:
    size, step = as_stand_in(x.shape[axis]), 1 if part.step is None else int(part.step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Any) -> Any:
        if given is None:
            return default
        return np.minimum(np.maximum(np.where(as_stand_in(given) < 0, size + given, given), low), high)

    start, stop = map(bound, (part.start, part.stop), (low, high) if step > 0 else (high, low))
    places = start + step * apply("np::count_to", np.maximum(-((start - stop) // step), 0))
    take, put = "np::gather", "np::scatter"
    return x.viewed(
        View(
            lambda base: apply(take, base, places, axis=axis),
            lambda base, new: apply(put, base, new, places, axis=axis),
        )
    )


METHODS.update(with_traced_slices=with_traced_slices)
