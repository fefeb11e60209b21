"""The same elements in another order."""

from opserve.base.arrays import Array, Namespace
from opserve.base.errors import InvalidInput
from opserve.composites.derived import derived
from opserve.operators.kwargs import Positive
from opserve.operators.own import Traits
from opserve.operators.shapes import Shape, exact_quotient, normalize_axis, require_rank


@derived(
    "SwapAxis",
    identity_when=lambda dim1, dim2: dim1 == dim2,
    traits=Traits(moves="view"),
    aliases=["swapaxes"],
    accepts="anything",
)
def swap_axes(data: Array, *, dim1: int = 0, dim2: int = 0) -> Array:
    """Exchange two axes."""
    return data.swapaxes(dim1, dim2)


@swap_axes.register_shape
def _(data: Shape, *, dim1: int, dim2: int) -> Shape:
    first, second = normalize_axis(dim1, len(data), "dim1"), normalize_axis(dim2, len(data), "dim2")
    dims = list(data)
    dims[first], dims[second] = data[second], data[first]
    return tuple(dims)


@derived("reverse", aliases=["flip"], accepts="anything")
def reverse(data: Array, *, axis: tuple[int, ...], xp: Namespace) -> Array:
    """Reverse the order of the elements along the given axes."""
    return xp.flip(data, axis)


@reverse.register_shape
def _(data: Shape, *, axis: tuple[int, ...]) -> Shape:
    if len({normalize_axis(each, len(data)) for each in axis}) < len(axis):
        raise InvalidInput(f"axis must name each dimension at most once, got {axis}")
    return data


@derived("depth_to_space", accepts="anything")
def depth_to_space(data: Array, *, block_size: Positive) -> Array:
    """Spread the channels of NCHW data over square blocks of pixels, as ONNX's DepthToSpace in DCR mode."""
    require_rank(data.shape, "data", 4)
    batch, channels, height, width = data.shape
    depth = exact_quotient(channels, block_size**2, "the number of channels")
    blocks = data.reshape(batch, block_size, block_size, depth, height, width)
    return blocks.transpose(0, 3, 4, 1, 5, 2).reshape(batch, depth, height * block_size, width * block_size)


@derived("space_to_depth", accepts="anything")
def space_to_depth(data: Array, *, block_size: Positive) -> Array:
    """Gather square blocks of pixels of NCHW data into channels: the inverse of `depth_to_space`."""
    require_rank(data.shape, "data", 4)
    batch, depth, height, width = data.shape
    rows = exact_quotient(height, block_size, "the height")
    columns = exact_quotient(width, block_size, "the width")
    blocks = data.reshape(batch, depth, rows, block_size, columns, block_size)
    return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(batch, depth * block_size**2, rows, columns)
