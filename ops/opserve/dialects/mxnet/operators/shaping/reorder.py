"""The same elements in another order."""

from opserve.base.arrays import Array, Namespace
from opserve.composites.derived import derived
from opserve.operators.kwargs import Positive
from opserve.operators.own import Traits
from opserve.operators.shapes import Shape, exact_quotient, normalize_axes, normalize_axis, require_rank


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
    normalize_axes(axis, len(data))
    return data


@derived("depth_to_space", accepts="anything")
def depth_to_space(data: Array, *, block_size: Positive, output_shape: Shape) -> Array:
    """Spread the channels of NCHW data over square blocks of pixels, as ONNX's DepthToSpace in DCR mode."""
    blocks = data.reshape(output_shape[0], block_size, block_size, output_shape[1], *data.shape[2:])
    return blocks.transpose(0, 3, 4, 1, 5, 2).reshape(output_shape)


@depth_to_space.register_shape
def _(data: Shape, *, block_size: int) -> Shape:
    require_rank(data, "data", 4)
    batch, channels, height, width = data
    depth = exact_quotient(channels, block_size**2, "the number of channels")
    return batch, depth, height * block_size, width * block_size


@derived("space_to_depth", accepts="anything")
def space_to_depth(data: Array, *, block_size: Positive, output_shape: Shape) -> Array:
    """Gather square blocks of pixels of NCHW data into channels: the inverse of `depth_to_space`."""
    blocks = data.reshape(*data.shape[:2], output_shape[2], block_size, output_shape[3], block_size)
    return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(output_shape)


@space_to_depth.register_shape
def _(data: Shape, *, block_size: int) -> Shape:
    require_rank(data, "data", 4)
    batch, channels, height, width = data
    rows = exact_quotient(height, block_size, "the height")
    return batch, channels * block_size**2, rows, exact_quotient(width, block_size, "the width")
