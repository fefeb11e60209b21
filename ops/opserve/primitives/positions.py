"""Index tensors, which come in any real dtype, as positions that are safe to use."""

from typing import Literal, TypeAlias

from opserve.base.arrays import Array, namespace, widened
from opserve.base.errors import InvalidInput

Mode: TypeAlias = Literal["clip", "wrap", "raise"]

_FAR = 2.0**62  # beyond any axis, yet within int64


def whole_numbers(indices: Array) -> Array:
    """Indices as int64, rounded towards zero. NaN counts as far below the range."""
    if indices.dtype.kind == "f":
        xp = namespace(indices)
        indices = xp.fmin(xp.fmax(indices.astype("float64"), -_FAR), _FAR)
    elif indices.dtype == "uint64":
        indices = indices.clip(0, int(_FAR))
    return indices.astype("int64", copy=False)


def checked(indices: Array, low: int, high: int, name: str) -> Array:
    """Indices as int64, all of which must lie from `low` to `high`."""
    found = whole_numbers(indices)
    outside = (found < low) | (found > high)
    if outside.any():
        raise InvalidInput(f"{name} must lie from {low} to {high}, got {indices[outside][0].item()}")
    return found


def positions(indices: Array, size: int, mode: Mode = "clip") -> Array:
    """Indices brought onto an axis of this size."""
    if size == 0 and indices.size:
        raise InvalidInput("can't take elements from an axis of size 0")
    if mode == "raise":
        return checked(indices, 0, size - 1, "indices")
    if mode == "clip":
        return whole_numbers(indices).clip(0, size - 1)
    return whole_numbers(indices % size if indices.dtype == "uint64" else indices) % size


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
