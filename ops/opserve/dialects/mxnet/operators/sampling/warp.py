"""Images read along a grid. A grid has shape (batch, 2, height, width): x and then y, from -1 to 1."""

import math
from collections.abc import Sequence
from typing import Literal

from opserve.base.arrays import Array, namespace, widened
from opserve.base.errors import InvalidInput
from opserve.composites.derived import derived
from opserve.composites.interpolation import affine_grid, counting, on_grid, points_scratch
from opserve.operators.kwargs import Count
from opserve.operators.shapes import Shape, require_rank


def _target(target_shape: tuple[int, int]) -> tuple[int, int]:
    if 0 in target_shape:
        raise InvalidInput(f"an affine transform needs a positive target_shape, got {target_shape}")
    return target_shape


def _places_and_data(places: str, wrt: Sequence[str]) -> list[str]:
    """Sampling is linear in the data, so only the gradient of the places reads it."""
    return [places, "data"] if places in wrt else [places]


@derived(
    "BilinearSampler",
    shape="(n,c,h,w),(n,2,rows,columns)->(n,c,rows,columns)",
    reads=lambda wrt: _places_and_data("grid", wrt),
    scratch=points_scratch,
)
def bilinear_sampler(data: Array, grid: Array) -> Array:
    """Interpolate images at the points of a grid. -1 and 1 are the edge pixels, and beyond them is zero."""
    return on_grid(data, grid, "linear", "zeros", align_corners=True)


@derived("GridGenerator", scratch=lambda target_shape: 6 * math.prod(target_shape))
def grid_generator(
    data: Array, *, transform_type: Literal["affine", "warp"], target_shape: tuple[Count, Count] = (0, 0)
) -> Array:
    """A grid for BilinearSampler: from 2 × 3 matrices (`affine`), or from a flow in pixels (`warp`)."""
    if transform_type == "affine":
        return affine_grid(data.reshape(data.shape[0], 2, 3), target_shape, align_corners=True)
    flow, (height, width) = widened(data), data.shape[2:]
    x, y = flow[:, 0] + counting(flow, width), flow[:, 1] + counting(flow, height)[:, None]
    return namespace(flow).stack([x * 2 / (width - 1), y * 2 / (height - 1)], 1) - 1


@grid_generator.register_shape
def _(data: Shape, *, transform_type: str, target_shape: tuple[int, int]) -> dict[str, Shape]:
    require_rank(data, "data", 2 if transform_type == "affine" else 4)
    if transform_type == "affine":
        return {"data": (data[0], 6), "output": (data[0], 2, *_target(target_shape))}
    return dict.fromkeys(["data", "output"], (data[0], 2, *data[2:]))


def _transformer_scratch(data: tuple[int, ...], *, target_shape: tuple[int, int]) -> int:
    return 16 * max(data[0], 1) * math.prod(target_shape) + points_scratch(data)


@derived("SpatialTransformer", reads=lambda wrt: _places_and_data("loc", wrt), scratch=_transformer_scratch)
def spatial_transformer(
    data: Array,
    loc: Array,
    *,
    target_shape: tuple[Count, Count] = (0, 0),
    transform_type: Literal["affine"],
    sampler_type: Literal["bilinear"],
) -> Array:
    """Transform each image by its 2 × 3 matrix in `loc`: an affine GridGenerator, then BilinearSampler."""
    grid = affine_grid(loc.reshape(loc.shape[0], 2, 3), target_shape, align_corners=True)
    return on_grid(data, grid, "linear", "zeros", align_corners=True)


@spatial_transformer.register_shape
def _(data: Shape, *, target_shape: tuple[int, int]) -> dict[str, Shape]:
    require_rank(data, "data", 4)
    return {"loc": (data[0], 6), "output": (*data[:2], *_target(target_shape))}
