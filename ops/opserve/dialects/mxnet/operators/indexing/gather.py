"""Look-ups by index, and their inverses."""

from typing import Literal

from opserve.base.arrays import FLOAT32, Array, DType, Namespace
from opserve.base.errors import ShapeMismatch
from opserve.composites.derived import derived
from opserve.operators.batch import leading
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import Shape, normalize_axis, require_rank, same, show, with_dim
from opserve.operators.solver import PartialShape
from opserve.primitives.positions import Mode, checked, positions, within


@derived("take", accepts="numbers", indices=["indices"])
def take(a: Array, indices: Array, *, axis: int = 0, mode: Mode = "clip") -> Array:
    """The slices along an axis that `indices` name. `mode` says what becomes of those out of range."""
    return a.take(positions(indices, a.shape[axis], mode), axis)


@take.register_shape
def _(a: Shape, indices: Shape, *, axis: int) -> Shape:
    return with_dim(a, normalize_axis(axis, len(a)), *indices)


@derived(
    "Embedding",
    shape="(...),(input_dim,output_dim)->(...,output_dim)",
    accepts="numbers",
    indices=["data"],
    dtypes=lambda weight, dtype: dtype if weight is None else weight,
    differs="The gradient is dense, whatever `sparse_grad` says.",
)
def embedding(
    data: Array,
    weight: Array,
    *,
    input_dim: Positive,
    output_dim: Positive,
    dtype: DType = FLOAT32,
    sparse_grad: bool = False,
) -> Array:
    """The row of `weight` for each index in `data`. An index out of range gives the nearest row."""
    return weight.take(positions(data, input_dim), 0)


@derived("pick", aliases=["choose_element_0index"], accepts="numbers", indices=["index"])
def pick(
    data: Array,
    index: Array,
    *,
    axis: int = -1,
    keepdims: bool = False,
    mode: Literal["clip", "wrap"] = "clip",
    output_shape: Shape,
    xp: Namespace,
) -> Array:
    """One element from each line along an axis. `index` has data's shape, with that axis absent or 1."""
    lines = positions(index, data.shape[axis], mode).reshape(with_dim(data.shape, axis % data.ndim, 1))
    return xp.take_along_axis(data, lines, axis).reshape(output_shape)


@pick.register_shape
def _(data: Shape, index: Shape | None = None, *, axis: int, keepdims: bool) -> dict[str, Shape]:
    axis = normalize_axis(axis, len(data))
    kept, dropped = with_dim(data, axis, 1), with_dim(data, axis) or (1,)
    index_keeps = index is not None and len(index) == len(data)
    return {"index": kept if index_keeps else dropped, "output": kept if keepdims else dropped}


@derived(
    "batch_take",
    shape="(n,k),(n)->(n)",
    accepts="numbers",
    indices=["indices"],
    differs="Has a gradient, and takes indices of any real dtype.",
)
def batch_take(a: Array, indices: Array, *, xp: Namespace) -> Array:
    """`a[i, indices[i]]` for each row of a matrix. An index out of range gives the nearest element."""
    return a[xp.arange(a.shape[0]), positions(indices, a.shape[1])]


@builtin("one_hot", maps=leading, shape="(...)->(...,depth)", indices=["indices"], dtypes=lambda dtype: dtype)
def one_hot(
    indices: Array,
    *,
    depth: Count,
    on_value: float = 1.0,
    off_value: float = 0.0,
    dtype: DType = FLOAT32,
    xp: Namespace,
) -> Array:
    """A new last axis that holds `on_value` at each index, if that is in range, and `off_value` elsewhere."""
    columns = within(indices, low=-1, high=depth, mode="clip").ravel()
    rows = xp.flatnonzero((columns >= 0) & (columns < depth))
    output = xp.full((indices.size, depth), off_value, dtype)
    output[rows, columns[rows]] = xp.full((), on_value, dtype)
    return output.reshape(*indices.shape, depth)


one_hot.flat()


def _addressed_shape(whole: Shape, indices: Shape) -> Shape:
    """The shape of `whole[indices[0], indices[1], ...]`."""
    require_rank(indices, "indices", at_least=2)
    count = int(indices[0])  # the rank depends on it, so a name here leaves the result unknown
    if not 1 <= count <= len(whole):
        raise ShapeMismatch(f"indices must address 1 to {len(whole)} axes of {show(whole)}, got {count}")
    return *indices[1:], *whole[count:]


def _coordinates(indices: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    return tuple(
        checked(indices[axis], -size, size - 1, f"indices[{axis}]")
        for axis, size in enumerate(shape[: len(indices)])
    )


@derived("gather_nd", accepts="numbers", indices=["indices"])
def gather_nd(data: Array, indices: Array) -> Array:
    """`data[indices[0], indices[1], ...]`. Negative indices count from the end."""
    return data[_coordinates(indices, data.shape)]


gather_nd.register_shape(lambda data, indices: _addressed_shape(data, indices))


@derived("scatter_nd", accepts="numbers", indices=["indices"])
def scatter_nd(data: Array, indices: Array, *, shape: tuple[Count, ...], xp: Namespace) -> Array:
    """Zeros, with `output[indices[0], indices[1], ...] = data`. Where indices repeat, any one wins."""
    output = xp.zeros_like(data, shape=shape)
    output[_coordinates(indices, shape)] = data
    return output


scatter_nd.register_shape(lambda indices, shape: {"data": _addressed_shape(shape, indices), "output": shape})


@scatter_nd.gradient("data")
def _(grad: Array, indices: Array) -> Array:
    """As in MXNet, also those that didn't win have a gradient."""
    return grad[_coordinates(indices, grad.shape)]


@builtin(
    "_contrib_boolean_mask",
    accepts="numbers",
    indices=["index"],
    differs="Masks along any axis; MXNet only along the first.",
)
def boolean_mask(data: Array, index: Array, *, axis: int = 0, xp: Namespace) -> Array:
    """The slices along an axis for which `index` isn't zero."""
    return data.take(xp.flatnonzero(index), axis)


@boolean_mask.register_shape
def _(data: Shape, *, axis: int) -> dict[str, PartialShape]:
    axis = normalize_axis(axis, len(data))
    return {"index": (data[axis],), "output": (*data[:axis], None, *data[axis + 1 :])}


@boolean_mask.gradient("data")
def _(grad: Array, index: Array, data_shape: Shape, *, axis: int, xp: Namespace) -> Array:
    kept = xp.flatnonzero(index)
    same(grad.shape[axis], len(kept), f"axis {axis} of the gradient and the number of slices kept")
    whole = xp.zeros(data_shape, grad.dtype)
    whole.swapaxes(0, axis)[kept] = grad.swapaxes(0, axis)
    return whole
