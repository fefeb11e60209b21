"""Primitives that take and put elements by arrays of indices. An index may count from the end."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from opserve.base.arrays import Array, Namespace, namespace, sum_to_shape, to_host, widened
from opserve.base.errors import InvalidInput
from opserve.operators.batch import Batch
from opserve.operators.builtin import builtin
from opserve.operators.call import applied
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
        if combine == "add" and data.dtype.kind in "fc":
            total = self.add_up(updates).reshape(data.shape)
            # A gradient starts from one broadcast zero. Memory that no index names then stays untouched.
            if any(data.strides) or data[(slice(1),) * data.ndim].any():
                total += data
            return total
        xp = namespace(data)
        result, rows, flat = data.reshape(self.box).copy(), self.rows(updates), self.flat.ravel()
        if combine == "set":
            last = slice(None) if xp is np else self.last_writers()  # a device writes in any order
            result[:, flat[last]] = rows[:, last]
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
def _(grad: Array, data_shape: Shape, *indices: Array, axis: int, xp: Namespace) -> Array:
    return applied(scatter, xp.zeros(data_shape, grad.dtype), grad, *indices, axis=axis, combine="add")


def _indexing_rows(batch: Batch, first: int) -> tuple[Array, list[Array], int]:
    """The data, and the indices from `first` on, where those differ between rows. The rows' axis is moved to
    before the indexed ones, and is indexed with them. Gives the rank of what one row takes, too."""
    places, data, axis = range(first, len(batch.inputs)), batch.inputs[0], batch.call.kwargs["axis"]
    rank = max(map(batch.rank, places))
    indices = [batch.padded(place, rank) for place in places]
    if first > 1 or batch.is_mapped[0]:
        data = np.moveaxis(batch.whole()[0], 0, axis)
        indices.insert(0, np.arange(batch.count).reshape(-1, *[1] * rank))
    return data, indices, batch.rank() - len(places) + rank


@gather.register_map
def _(batch: Batch) -> Array:
    axis = batch.call.kwargs["axis"]
    if not any(batch.is_mapped[1:]):
        return batch.apply(*batch.inputs, axis=axis + 1)
    data, indices, _ = _indexing_rows(batch, 1)
    return np.moveaxis(gather(data, *indices, axis=axis), axis, 0)


@builtin("np::scatter", accepts="anything", indices=["indices"], traits=Traits(moves="copy"))
def scatter(
    data: Array,
    updates: Array,
    *indices: Array,
    axis: Count = 0,
    combine: Combine = "set",
    is_distinct: bool = False,
) -> Array:
    """A copy of the data with `updates` put where `np::gather` would take. Of two sets, the last stays.

    `is_distinct` promises that no place comes twice.
    """
    return _Places(data.shape, indices, axis).combined(data, updates, combine)


@scatter.register_shape
def _(data: Shape, updates: Shape, *indices: Any, axis: int) -> Shape:
    if None not in indices:
        stretched(updates, _taken_shape(data, indices, axis), adds_axes=True)
    return data


@scatter.register_map
def _(batch: Batch) -> Array:
    axis, combine = batch.call.kwargs["axis"], batch.call.kwargs["combine"]
    data, indices, rank = _indexing_rows(batch, 2)
    if not any(batch.is_mapped[2:]):
        return batch.apply(batch.whole()[0], batch.padded(1, rank), *batch.inputs[2:], axis=axis + 1)
    updates = batch._replace(inputs=batch.whole(), is_mapped=[True] * len(batch.inputs)).padded(1, rank)
    return np.moveaxis(
        scatter(data, np.moveaxis(updates, 0, axis), *indices, axis=axis, combine=combine), axis, 0
    )


@scatter.gradient(when=lambda combine: combine in ("set", "add"))
def _(
    grad: Array,
    updates_shape: Shape,
    *indices: Array,
    axis: int,
    combine: str,
    is_distinct: bool,
    xp: Namespace,
) -> list[Array]:
    taken = applied(gather, grad, *indices, axis=axis)
    if (
        combine == "set" and not is_distinct and any(x.ndim for x in indices)
    ):  # of several updates to one place, only the last stayed
        end, common = axis + len(indices), broadcast(*(x.shape for x in indices))
        order = xp.arange(math.prod(common)).reshape(common)
        last = applied(
            gather, applied(scatter, xp.zeros(grad.shape[axis:end], order.dtype), order, *indices), *indices
        )
        taken = xp.where((last == order).reshape((*common, *[1] * (grad.ndim - end))), taken, 0)
    if combine == "set":
        grad = applied(scatter, grad, xp.zeros((), grad.dtype), *indices, axis=axis, is_distinct=is_distinct)
    return [grad, sum_to_shape(taken, updates_shape)]  # type: ignore[arg-type]


def _counted(flags: Array, like: Array, indices: Sequence[Array], axis: int) -> Array:
    """For each place, how many of the updates that go there are flagged."""
    zeros = namespace(like).zeros(like.shape, widened(like).real.dtype)
    return applied(scatter, zeros, flags.astype(zeros.dtype), *indices, axis=axis, combine="add")


@scatter.gradient(when=lambda combine: combine == "multiply")
def _(grad: Array, data: Array, updates: Array, *indices: Array, axis: int, xp: Namespace) -> list[Array]:
    """Zeros are counted apart from the product, which can then be divided by any one factor."""
    is_zero = updates == 0
    factors, zeros = updates + is_zero, _counted(is_zero, grad, indices, axis)
    scaled = (
        grad * applied(scatter, xp.ones_like(data), factors, *indices, axis=axis, combine="multiply").conj()
    )
    products, counts = (applied(gather, x, *indices, axis=axis) for x in (scaled * data.conj(), zeros))
    return [
        scaled * (zeros == 0),
        sum_to_shape(products / factors.conj() * (counts == is_zero), updates.shape),
    ]


@scatter.gradient(when=lambda combine: combine in ("maximum", "minimum"))
def _(grad: Array, data: Array, updates: Array, output: Array, *indices: Array, axis: int) -> list[Array]:
    stayed, won = data == output, applied(gather, output, *indices, axis=axis) == updates
    share = grad / (stayed + _counted(won, grad, indices, axis))
    return [share * stayed, sum_to_shape(applied(gather, share, *indices, axis=axis) * won, updates.shape)]


@builtin("np::nonzero", accepts="anything", dtypes=lambda: "int64")
def nonzero(data: Array, *, xp: Namespace) -> Array:
    """The indices of the elements that aren't zero: a row for each axis, and a column for each element."""
    return xp.nonzero(data)[0][None] if data.ndim == 1 else xp.stack(xp.nonzero(data))


@nonzero.register_shape
def _(data: Shape) -> Any:
    require_rank(data, "data", at_least=1)
    return len(data), None
