"""Index tensors, which come in any real dtype, as positions that are safe to use."""

from typing import Literal, TypeAlias

from opserve.base.arrays import Array, is_recorded, namespace, widened
from opserve.base.errors import InvalidInput
from opserve.operators.batch import leading
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Extent
from opserve.operators.shapes import Dim

Mode: TypeAlias = Literal["clip", "wrap", "raise"]

_FAR = 2.0**62  # beyond any axis, yet within int64


def _whole_numbers(indices: Array) -> Array:
    if indices.dtype.kind == "f":
        xp = namespace(indices)
        indices = xp.fmin(xp.fmax(indices.astype("float64"), -_FAR), _FAR)
    elif indices.dtype == "uint64":
        indices = indices.clip(0, int(_FAR))
    return indices.astype("int64", copy=False)


def within(indices: Array, *, low: Extent, high: Extent, mode: Mode, name: str = "indices") -> Array:
    """Indices as int64, from `low` to `high`. They are rounded towards zero, and NaN counts as far below.

    `mode` says what becomes of the others; "wrap" is for a `low` of 0. An error calls them by `name`.
    """
    if is_recorded(indices):
        return _within(indices, low=low, high=high, mode=mode, name=name)
    if mode == "wrap":
        return _whole_numbers(indices % (high + 1) if indices.dtype == "uint64" else indices) % (high + 1)
    found = _whole_numbers(indices)
    if mode == "clip":
        return found.clip(low, high)
    if (outside := (found < low) | (found > high)).any():
        raise InvalidInput(f"{name} must lie from {low} to {high}, got {indices[outside][0].item()}")
    return found


# A check of values can't be traced, so it is a step of its own.
_within = builtin(
    "np::within", shape="(...)->(...)", indices=["indices"], dtypes=lambda: "int64", maps=leading
)(within)


def checked(indices: Array, low: Dim, high: Dim, name: str) -> Array:
    return within(indices, low=low, high=high, mode="raise", name=name)


def positions(indices: Array, size: Dim, mode: Mode = "clip") -> Array:
    """Indices brought onto an axis of this size."""
    if size == 0 and indices.size != 0:
        raise InvalidInput("can't take elements from an axis of size 0")
    return within(indices, low=0, high=size - 1, mode=mode)


def scatter_add(values: Array, where: Array, outer: int, size: int, inner: int) -> Array:
    """The gradient of `data[:, where, :]`, for data of shape (outer, size, inner). It comes flat."""
    xp = namespace(values)
    if not values.size:
        return xp.zeros(outer * size * inner, values.dtype)
    rows = xp.arange(outer)[:, None] * size + where.ravel()
    # With one index per element, `add.at` takes a loop that is several times quicker than its loop over rows.
    elements = rows[..., None] * inner + xp.arange(inner)
    addends = widened(values).ravel()
    total = xp.zeros(outer * size * inner, addends.dtype)
    xp.add.at(total, elements.ravel(), addends)
    return total
