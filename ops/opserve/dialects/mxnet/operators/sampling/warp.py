"""Images read along a grid. A grid has shape (batch, 2, height, width): x and then y, from -1 to 1."""

import math
from typing import Literal

from opserve.base.arrays import Array, namespace, widened
from opserve.base.errors import InvalidInput
from opserve.dialects.mxnet.operators.sampling.points import Between, Points, channels_first, channels_last
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Count
from opserve.operators.shapes import Shape, require_rank


def _points(grid: Array, data_shape: tuple[int, ...]) -> Points:
    batch, _, height, width = data_shape
    x, y = widened(grid).swapaxes(0, 1) + 1
    return Points(
        namespace(grid).arange(batch)[:, None, None],
        Between.fading(y * ((height - 1) / 2), height),
        Between.fading(x * ((width - 1) / 2), width),
    )


def _sample(data: Array, grid: Array) -> Array:
    return channels_first(_points(grid, data.shape).read(channels_last(widened(data))))


def _data_grad(grad: Array, grid: Array, data_shape: tuple[int, ...]) -> Array:
    return channels_first(_points(grid, data_shape).images_grad(channels_last(widened(grad)), len(grid)))


def _grid_grad(grad: Array, data: Array, grid: Array) -> Array:
    y, x = _points(grid, data.shape).places_grad(channels_last(grad), channels_last(widened(data)))
    height, width = data.shape[2:]
    return namespace(grad).stack([x * ((width - 1) / 2), y * ((height - 1) / 2)], axis=1)


def _homogeneous(like: Array, height: int, width: int) -> Array:
    """A column (x, y, 1) for each pixel."""
    xp = namespace(like)
    x, y = xp.meshgrid(*(xp.linspace(-1, 1, size, dtype=like.dtype) for size in (width, height)))
    return xp.stack([x, y, xp.ones_like(x)]).reshape(3, height * width)


def _affine_grid(matrices: Array, size: tuple[int, ...]) -> Array:
    rows = widened(matrices).reshape(2 * len(matrices), 3)
    return (rows @ _homogeneous(rows, *size)).reshape(len(matrices), 2, *size)


def _matrices_grad(grid_grad: Array) -> Array:
    batch, _, height, width = grid_grad.shape
    rows = widened(grid_grad).reshape(2 * batch, height * width)
    return (rows @ _homogeneous(rows, height, width).T).reshape(batch, 6)


def _target(target_shape: tuple[int, int]) -> tuple[int, int]:
    if 0 in target_shape:
        raise InvalidInput(f"an affine transform needs a positive target_shape, got {target_shape}")
    return target_shape


def _per_grid_unit(pixels: Array) -> Array:
    """Distances in pixels, along x and y, as distances on the grid."""
    height, width = pixels.shape[2:]
    halves = namespace(pixels).asarray([(width - 1) / 2, (height - 1) / 2], pixels.dtype)
    return pixels / halves[:, None, None]


@builtin("BilinearSampler", shape="(n,c,h,w),(n,2,rows,columns)->(n,c,rows,columns)")
def bilinear_sampler(data: Array, grid: Array) -> Array:
    """Interpolate images at the points of a grid. -1 and 1 are the edge pixels, and beyond them is zero."""
    return _sample(data, grid)


@bilinear_sampler.gradient("data")
def _(grad: Array, grid: Array, data_shape: tuple[int, ...]) -> Array:
    return _data_grad(grad, grid, data_shape)


@bilinear_sampler.gradient("grid")
def _(grad: Array, data: Array, grid: Array) -> Array:
    return _grid_grad(grad, data, grid)


@builtin("GridGenerator", scratch=lambda target_shape: 6 * math.prod(target_shape))
def grid_generator(
    data: Array, *, transform_type: Literal["affine", "warp"], target_shape: tuple[Count, Count] = (0, 0)
) -> Array:
    """A grid for BilinearSampler: from 2 × 3 matrices (`affine`), or from a flow in pixels (`warp`)."""
    if transform_type == "affine":
        return _affine_grid(data, target_shape)
    xp, flow = namespace(data), widened(data)
    x, y = xp.meshgrid(*(xp.arange(size, dtype=flow.dtype) for size in (flow.shape[3], flow.shape[2])))
    return _per_grid_unit(flow + xp.stack([x, y])) - 1


@grid_generator.register_shape
def _(data: Shape, *, transform_type: str, target_shape: tuple[int, int]) -> dict[str, Shape]:
    require_rank(data, "data", 2 if transform_type == "affine" else 4)
    if transform_type == "affine":
        return {"data": (data[0], 6), "output": (data[0], 2, *_target(target_shape))}
    return dict.fromkeys(["data", "output"], (data[0], 2, *data[2:]))


@grid_generator.register_backward
def _(grad: Array, *, transform_type: str) -> Array:
    return _matrices_grad(grad) if transform_type == "affine" else _per_grid_unit(grad)


@builtin(
    "SpatialTransformer", scratch=lambda data, *, target_shape: 16 * max(data[0], 1) * math.prod(target_shape)
)
def spatial_transformer(
    data: Array,
    loc: Array,
    *,
    target_shape: tuple[Count, Count] = (0, 0),
    transform_type: Literal["affine"],
    sampler_type: Literal["bilinear"],
) -> Array:
    """Transform each image by its 2 × 3 matrix in `loc`: an affine GridGenerator, then BilinearSampler."""
    return _sample(data, _affine_grid(loc, target_shape))


@spatial_transformer.register_shape
def _(data: Shape, *, target_shape: tuple[int, int]) -> dict[str, Shape]:
    require_rank(data, "data", 4)
    return {"loc": (data[0], 6), "output": (*data[:2], *_target(target_shape))}


@spatial_transformer.gradient("data")
def _(grad: Array, loc: Array, data_shape: tuple[int, ...]) -> Array:
    return _data_grad(grad, _affine_grid(loc, grad.shape[2:]), data_shape)


@spatial_transformer.gradient("loc")
def _(grad: Array, data: Array, loc: Array) -> Array:
    return _matrices_grad(_grid_grad(grad, data, _affine_grid(loc, grad.shape[2:])))
