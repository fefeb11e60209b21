"""Primitives that take and put elements by arrays of indices. An index may count from the end."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from opserve.base.arrays import Array, Namespace, namespace, sum_to_shape, to_host
from opserve.base.errors import InvalidInput
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Count
from opserve.operators.own import Traits
from opserve.operators.shapes import Shape, broadcast, require_rank
from opserve.primitives.positions import checked, scatter_add
from opserve.primitives.slices import stretched

Combine: TypeAlias = Literal["set", "add", "multiply", "maximum", "minimum"]


class _Places:
    """Indices into neighbouring axes, as one index into the middle axis of a three-dimensional view."""

    def __init__(self, shape: Sequence[Any], indices: Sequence[Array], axis: int) -> None:
        end, flat = axis + len(indices), None
        for size, index in zip(shape[axis:end], indices, strict=True):
            if index.dtype.kind not in "iu":
                raise InvalidInput(f"indices must be integers, got {index.dtype}")
            found = checked(index, -size, size - 1, "indices")
            found = found + size * (found < 0)
            flat = found if flat is None else flat * size + found
        self.flat: Array = namespace(indices[0]).asarray(flat)
        self.box = (math.prod(shape[:axis]), math.prod(shape[axis:end]), math.prod(shape[end:]))
        self.taken_shape = (*shape[:axis], *self.flat.shape, *shape[end:])

    def take(self, data: Array) -> Array:
        return data.reshape(self.box).take(self.flat.ravel(), 1).reshape(self.taken_shape)

    def rows(self, taken: Array) -> Array:
        """Something that broadcasts to what `take` gives, in three dimensions."""
        whole = namespace(self.flat).broadcast_to(taken, self.taken_shape)
        return whole.reshape(self.box[0], self.flat.size, self.box[2])

    def add_up(self, taken: Array) -> Array:
        if taken.dtype.kind == "c":  # CuPy scatters real numbers only
            return self.add_up(taken.real) + 1j * self.add_up(taken.imag)
        return scatter_add(self.rows(taken), self.flat, *self.box).reshape(self.box)

    def last_writers(self) -> Array:
        """Whether each index is the last with its value, and so the one whose assignment stays."""
        xp, flat = namespace(self.flat), self.flat.ravel()
        last, order = xp.zeros(self.box[1], "int64"), xp.arange(flat.size)
        xp.maximum.at(last, flat, order)
        return last[flat] == order

    def combined(self, data: Array, updates: Array, combine: str) -> Array:
        xp = namespace(data)
        result, rows, flat = data.reshape(self.box).copy(), self.rows(updates), self.flat.ravel()
        if combine == "set":
            last = slice(None) if xp is np else self.last_writers()  # a device writes in any order
            result[:, flat[last]] = rows[:, last]
        elif combine == "add" and data.dtype.kind in "fc":
            result += self.add_up(updates)
        else:  # CuPy has these for few dtypes
            on_host = to_host(result)
            getattr(np, combine).at(on_host, (slice(None), to_host(flat)), to_host(rows))
            result = xp.asarray(on_host)
        return result.reshape(data.shape)


def _taken_shape(data: Shape, indices: Sequence[Shape], axis: int) -> Shape:
    require_rank(data, "data", at_least=axis + len(indices))
    return (*data[:axis], *broadcast(*indices), *data[axis + len(indices) :])


@builtin("np::gather", accepts="anything", indices=["indices"], traits=Traits(moves="copy"))
def gather(data: Array, *indices: Array, axis: Count = 0) -> Array:
    """`data[:, ..., i, j]`: the indices broadcast together, and are for the axes from `axis` on."""
    return _Places(data.shape, indices, axis).take(data)


@gather.register_shape
def _(data: Shape, *indices: Any, axis: int) -> Shape | None:
    return None if None in indices else _taken_shape(data, indices, axis)


@gather.gradient("data")
def _(grad: Array, data_shape: Shape, *indices: Array, axis: int) -> Array:
    return _Places(data_shape, indices, axis).add_up(grad).reshape(data_shape)


@builtin("np::scatter", accepts="anything", indices=["indices"], traits=Traits(moves="copy"))
def scatter(data: Array, updates: Array, *indices: Array, axis: Count = 0, combine: Combine = "set") -> Array:
    """A copy of the data with `updates` put where `np::gather` would take. Of two sets, the last stays."""
    return _Places(data.shape, indices, axis).combined(data, updates, combine)


@scatter.register_shape
def _(data: Shape, updates: Shape, *indices: Any, axis: int) -> Shape:
    if None not in indices:
        stretched(updates, _taken_shape(data, indices, axis), adds_axes=True)
    return data


@scatter.gradient(when=lambda combine: combine in ("set", "add"))
def _(grad: Array, updates_shape: tuple[int, ...], *indices: Array, axis: int, combine: str) -> list[Array]:
    places, left = _Places(grad.shape, indices, axis), grad
    taken = places.take(grad)
    if combine == "set":
        taken = (places.rows(taken) * places.last_writers()[:, None]).reshape(taken.shape)
        left = grad.reshape(places.box).copy()
        left[:, places.flat.ravel()] = 0
    return [left.reshape(grad.shape), sum_to_shape(taken, updates_shape)]


@scatter.gradient(when=lambda combine: combine == "multiply")
def _(grad: Array, data: Array, updates: Array, *indices: Array, axis: int, xp: Namespace) -> list[Array]:
    """Zeros are counted apart from the product, which can then be divided by any one factor."""
    places, is_zero = _Places(grad.shape, indices, axis), updates == 0
    factors, zeros = updates + is_zero, places.add_up(is_zero.astype("float64")).reshape(grad.shape)
    scaled = grad * np.conjugate(places.combined(xp.ones_like(data), factors, "multiply"))
    shares = (
        places.take(scaled * np.conjugate(data)) / np.conjugate(factors) * (places.take(zeros) == is_zero)
    )
    return [scaled * (zeros == 0), sum_to_shape(shares, updates.shape)]


@scatter.gradient(when=lambda combine: combine in ("maximum", "minimum"))
def _(grad: Array, data: Array, updates: Array, output: Array, *indices: Array, axis: int) -> list[Array]:
    places = _Places(grad.shape, indices, axis)
    stayed, won = data == output, places.take(output) == updates
    share = grad / (stayed + places.add_up(won.astype(grad.dtype)).reshape(grad.shape))
    return [share * stayed, sum_to_shape(places.take(share) * won, updates.shape)]


@builtin("np::nonzero", accepts="anything", dtypes=lambda: "int64")
def nonzero(data: Array, *, xp: Namespace) -> Array:
    """The indices of the elements that aren't zero: a row for each axis, and a column for each element."""
    return xp.stack(xp.nonzero(data))


@nonzero.register_shape
def _(data: Shape) -> Any:
    require_rank(data, "data", at_least=1)
    return len(data), None
