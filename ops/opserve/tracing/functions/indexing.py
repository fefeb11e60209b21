"""`x[key]` and `x[key] = value`, with NumPy's rules for slices, arrays of indices and masks."""

from typing import Any, NamedTuple

import numpy as np

from opserve.base.errors import ShapeMismatch
from opserve.operators.shapes import is_negative, merge, require, show
from opserve.tracing.dispatch import UFUNC_METHODS, Tensor, implements
from opserve.tracing.functions.refusals import unless
from opserve.tracing.functions.views import as_size, broadcast_to, expand_dims, squeeze, transpose
from opserve.tracing.stand_in import (
    METHODS,
    StandIn,
    View,
    apply,
    as_stand_in,
    detached,
    is_stand_in,
    is_traced,
)
from opserve.tracing.trace import refuse

_WHOLE = slice(None)


def _is_array(part: Any) -> bool:
    return isinstance(part, np.ndarray)


def _is_mask(part: Any) -> bool:
    return _is_array(part) and part.dtype == bool


def _part(part: Any) -> Any:
    """One item of a key as None, ..., a slice, a size, or an array of integers or booleans."""
    if part is None or part is ...:
        return part
    if isinstance(part, slice):
        start, stop, step = (None if x is None else as_size(x) for x in (part.start, part.stop, part.step))
        return slice(start, stop, None if step is None else int(step))
    if isinstance(part, list | tuple | range):
        part = as_stand_in(part) if is_traced(part) else np.array(part, None if len(part) else "int64")
    if _is_flag(part):
        refuse("a single boolean among other indices", "use np.where, or None for a new axis")
    if _is_array(part) and part.dtype.kind not in "iub":
        raise IndexError(f"arrays used as indices must be of integer or boolean type, got {part.dtype}")
    return part if _is_array(part) else as_size(part)


def _parts(x: StandIn, key: Any) -> list[Any]:
    """The key with a part for each axis. An ellipsis stays too, since it separates arrays of indices."""
    parts = [*map(_part, key if isinstance(key, tuple) else (key,))]
    used = sum(part.ndim if _is_mask(part) else part is not None and part is not ... for part in parts)
    ellipses = [place for place, part in enumerate(parts) if part is ...]
    if used > x.ndim or len(ellipses) > 1:
        raise ShapeMismatch(
            f"{used} indices, or a second ellipsis, are too many for the shape {show(x.shape)}"
        )
    place = ellipses[0] if ellipses else len(parts)
    parts[place:place] = [_WHOLE] * (x.ndim - used)
    spelled: list[Any] = []
    for part in parts:
        if _is_mask(part):
            axis = sum(earlier is not None and earlier is not ... for earlier in spelled)
            if merge(part.shape, x.shape[axis : axis + part.ndim]) is None:
                raise ShapeMismatch(
                    f"a mask of shape {show(part.shape)} doesn't fit the shape {show(x.shape)}"
                )
        spelled += np.nonzero(part) if _is_mask(part) else [part]
    return spelled


def _sliced(x: StandIn, slices: list[slice]) -> StandIn:
    while slices and slices[-1] == _WHOLE:
        slices = slices[:-1]
    window = {
        "begin": tuple(part.start for part in slices),
        "end": tuple(part.stop for part in slices),
        "step": tuple(1 if part.step is None else part.step for part in slices),
    }
    if not slices:
        return x.viewed(View(lambda base: base, lambda _, new: new), is_ordered=True, is_compact=True)
    view = View(
        lambda base: apply("np::slice", base, **window),
        lambda base, new: apply("np::update_slice", base, new, **window),
    )
    return x.viewed(view, is_ordered=True, is_compact=x.is_ordered and window["step"] == (1,))


def _basic(x: StandIn, parts: list[Any]) -> StandIn:
    """The view that slices, single indices and new axes give."""
    indices = [part for part in parts if part is not None and part is not ...]
    slices, dropped = [], []
    for axis, (part, size) in enumerate(zip(indices, x.shape, strict=True)):
        if not isinstance(part, slice):
            problem = f"index {part} is out of bounds for axis {axis} of the shape {show(x.shape)}"
            require(size + part >= 0 if is_negative(part) else size > part, problem)
            dropped.append(axis)
            part = slice(part, None if part == -1 else part + 1)
        slices.append(part)
    kept = [part for part in parts if part is None or isinstance(part, slice)]
    result = _sliced(x, slices)
    result = squeeze(result, dropped) if dropped else result
    new = [place for place, part in enumerate(kept) if part is None]
    return expand_dims(result, new) if new else result


class _Advanced(NamedTuple):
    """A view whose indexed axes are neighbours, from `axis` on, with the indices for them."""

    view: StandIn
    indices: list[StandIn]
    axis: int

    @classmethod
    def of(cls, x: StandIn, parts: list[Any]) -> "_Advanced":
        is_index = [not (part is None or part is ... or isinstance(part, slice)) for part in parts]
        view = _basic(x, [_WHOLE if indexed else part for part, indexed in zip(parts, is_index, strict=True)])
        places = [place for place, indexed in enumerate(is_index) if indexed]
        axes = [sum(part is not ... for part in parts[:place]) for place in places]
        indices = [detached(parts[place]) for place in places]
        if places[-1] - places[0] == len(places) - 1:
            return cls(view, indices, axes[0])
        return cls(
            transpose(view, [*axes, *(axis for axis in range(view.ndim) if axis not in axes)]), indices, 0
        )

    def take(self, data: StandIn) -> Any:
        return apply("np::gather", data, *self.indices, axis=self.axis)

    def put(self, data: StandIn, updates: StandIn, combine: str = "set") -> Any:
        return apply("np::scatter", data, updates, *self.indices, axis=self.axis, combine=combine)


def _is_flag(key: Any) -> bool:
    """A single boolean. As a whole key, it is a mask for a new axis."""
    return isinstance(key, bool | np.bool_) or (_is_mask(key) and not key.ndim)


def _get(x: StandIn, key: Any) -> StandIn:
    if _is_flag(key):
        return _get(expand_dims(x, 0), expand_dims(key, 0))
    parts = _parts(x, key)
    if not any(map(_is_array, parts)):
        result = _basic(x, parts)
        result.indexed = (x, parts)
    elif all(is_stand_in(part) and part.is_scalar for part in parts if _is_array(part)):
        advanced = _Advanced.of(x, [part for part in parts if part is not ...])  # as single indices, a view
        result = advanced.view.viewed(View(advanced.take, advanced.put))
    else:
        advanced = _Advanced.of(x, parts)
        return advanced.take(advanced.view)  # type: ignore[no-any-return]
    return result if result.shape or any(part is ... for part in parts) else detached(result)


def _fitted(value: Any, x: StandIn, rank: int) -> Any:
    """A value as assignment takes it: in the target's dtype, and without spare leading axes of size 1."""
    value = as_stand_in(value if is_traced(value) else np.asarray(value, x.dtype))
    if not rank and value.is_scalar and x.dtype.kind == "i" and value.dtype.kind == "f":
        value = unless(~np.isfinite(value), value, "cannot convert NaN or infinity to an integer")
    value = value.astype(x.dtype)
    return squeeze(value, range(value.ndim - rank)) if value.ndim > rank else value


def _set(x: StandIn, key: Any, value: Any) -> None:
    if x.is_scalar:
        raise TypeError("a NumPy scalar doesn't support item assignment")
    if _is_flag(key):
        return _set(expand_dims(x, 0), expand_dims(key, 0), value)
    if key is ... and is_stand_in(value) and (x.symbol.shape is None or x.symbol.dtype is None):
        return x.assign(value)  # an operator such as +=, on a value of which little is known
    is_filling = is_stand_in(key) and _is_mask(key) and key.ndim and not as_stand_in(value).ndim
    if (
        is_filling and merge(key.shape, x.shape[: key.ndim]) is not None
    ):  # this way, no size depends on values
        filled: Any = np.where(key[(..., *[None] * (x.ndim - key.ndim))], _fitted(value, x, 0), x)
        return x.assign(filled)
    parts = _parts(x, key)
    if any(map(_is_array, parts)):
        advanced = _Advanced.of(x, parts)
        updates = _fitted(value, x, advanced.take(advanced.view).ndim)
        return advanced.view.assign(advanced.put(advanced.view, updates))
    view = _basic(x, parts)
    if not view.ndim and not any(part is ... for part in parts) and x.dtype != bool and np.ndim(value):
        refuse("assigning an array to one element", "assign a number")  # NumPy's releases differ
    if not (is_stand_in(value) and value.is_view_of(x, parts)):  # as at the end of `x[key] += y`
        view.assign(broadcast_to(_fitted(value, x, view.ndim), view.shape))
    return None


def _update_at(combine: str, negate: bool = False) -> Any:
    def update(x: Any, key: Any, value: Any) -> None:
        if not is_stand_in(x):
            refuse(f"np.{combine}.at on a plain array", "start from np.zeros_like(x, shape=...)")
        if not np.can_cast(given := as_stand_in(value).dtype, x.dtype, "same_kind") and (
            given.kind != "i" or x.dtype.kind != "u"
        ):
            refuse(f"np.{combine}.at of {given} into {x.dtype}, which rounds each step,", "cast either one")
        parts = _parts(x, key)
        if not any(map(_is_array, parts)):
            x[key] = getattr(np, combine)(x[key], -value if negate else value)
            return
        advanced, updates = _Advanced.of(x, parts), as_stand_in(value).astype(x.dtype)
        advanced.view.assign(advanced.put(advanced.view, -updates if negate else updates, combine))

    return update


@implements(np.nonzero, method="nonzero")
def nonzero(a: Tensor) -> tuple[Tensor, ...]:
    return tuple(apply("np::nonzero", a))


METHODS.update(__getitem__=_get, __setitem__=_set)
UFUNC_METHODS.update(
    {(getattr(np, x), "at"): _update_at(x) for x in ("add", "multiply", "maximum", "minimum")}
)
UFUNC_METHODS[np.subtract, "at"] = _update_at("add", negate=True)
