"""Images at another size, by interpolating or by averaging. Both work on one axis at a time."""

from typing import Annotated, Literal, TypeAlias

import msgspec

from opserve.base.arrays import Array, namespace, widened
from opserve.base.errors import InvalidInput
from opserve.composites.derived import derived
from opserve.composites.interpolation import along_axis, counting, taps_around
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Dim, Shape, require, require_rank
from opserve.tracing.symbolic import numpy as np

_Mode: TypeAlias = Literal[
    "size", "odd_scale", "like", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up"
]
_Scale: TypeAlias = Annotated[float, msgspec.Meta(gt=0, le=2**31)]
_Size: TypeAlias = tuple[int, ...]

_ROWS, _COLUMNS = 2, 3
# The remainder that each mode wants of a size, and the way that it moves a size to get there.
_PARITY = {"to_even_down": (0, -1), "to_even_up": (0, 1), "to_odd_down": (1, -1), "to_odd_up": (1, 1)}


def _require_pixels(data: Shape) -> None:
    require_rank(data, "data", 4)
    for size in data[2:]:
        require(size >= 1, f"data's height and width must be at least 1, got {size}")


def _scratch(data: _Size, *, output_shape: _Size) -> int:
    """With one axis resized and not yet the other, an image can be larger than either end."""
    return 2 * max(data[0] * data[1], 1) * max(data[2], output_shape[2]) * max(data[3], output_shape[3])


def neighbours(like: Array, old: Dim, new: Dim | Array, align_corners: bool) -> tuple[Array, Array, Array]:
    """For each new pixel: the old pixels before and after it, and the share of the latter."""
    step = np.divide(old - 1, np.maximum(new - 1, 1)) if align_corners else np.divide(old, new)
    pixels, step = counting(like, new), step.astype(like.dtype)
    places = pixels * step if align_corners else (pixels + 0.5) * step - 0.5
    places *= np.greater(new, 1)  # in either alignment, MXNet takes a lone pixel from the corner
    (before, _), (after, share) = taps_around(places.clip(0, old - 1), old)
    return before, after, share


def interpolate(data: Array, axis: int, size: Dim | Array, align_corners: bool) -> Array:
    before, after, share = neighbours(data, data.shape[axis], size, align_corners)
    return along_axis(data, axis, [(before, 1 - share), (after, share)])


@derived(
    "_contrib_BilinearResize2D",
    arguments=lambda mode: ["data", "like"] if mode == "like" else ["data"],
    scratch=_scratch,
    differs="`scale_height` and `scale_width` each work without the other; MXNet needs both.",
)
def bilinear_resize(
    data: Array,
    like: Array,
    *,
    height: Positive = 1,
    width: Positive = 1,
    scale_height: _Scale | None = None,
    scale_width: _Scale | None = None,
    mode: _Mode = "size",
    align_corners: bool = True,
    output_shape: _Size,
) -> Array:
    """Resize images by bilinear interpolation.

    In mode `size`, an axis is multiplied by its scale or, without one, set to `height` or `width`.
    `odd_scale` takes an odd size n to (n - 1) × scale + 1, `like` copies the size of a second input,
    and the other modes move to the nearest even or odd size.
    """
    # Gathering columns is the slower step, so it goes where there are fewer rows.
    axes = (_COLUMNS, _ROWS) if output_shape[_ROWS] > data.shape[_ROWS] else (_ROWS, _COLUMNS)
    output = widened(data)
    for axis in axes:
        if output_shape[axis] != data.shape[axis]:
            output = interpolate(output, axis, output_shape[axis], align_corners)
    return output


def _scaled(size: Dim, scale: float) -> Dim | None:
    """MXNet truncates a float32 product. A formula can say the same only if that product is exact."""
    if isinstance(size, int):
        return int(np.float32(scale) * np.float32(size))
    numerator, denominator = scale.as_integer_ratio()
    return size * numerator // denominator if denominator <= 256 else None


def _resized(size: Dim, mode: _Mode, fixed: Dim, scale: float | None) -> Dim | None:
    if mode in _PARITY:
        remainder, way = _PARITY[mode]
        return size + way * ((size + remainder) % 2)
    if scale is None:
        if mode == "odd_scale":
            raise InvalidInput("mode 'odd_scale' needs both scale_height and scale_width")
        return fixed
    odd = size % 2 if mode == "odd_scale" else 0
    scaled = _scaled(size - odd, scale)
    return None if scaled is None else scaled + odd


@bilinear_resize.register_shape
def _(
    data: Shape,
    like: Shape,
    *,
    height: int,
    width: int,
    scale_height: float | None,
    scale_width: float | None,
    mode: _Mode,
) -> tuple[Dim | None, ...]:
    _require_pixels(data)
    if mode == "like":
        require_rank(like, "like", 4)
        return (*data[:2], *like[2:])
    return (
        *data[:2],
        _resized(data[2], mode, height, scale_height),
        _resized(data[3], mode, width, scale_width),
    )


def _windows(like: Array, old: int, new: int) -> tuple[Array, Array]:
    """For each new pixel: the first of the old pixels that it overlaps, and how many there are."""
    edges = namespace(like).arange(new + 1) * old
    first = edges[:-1] // new
    stop = (edges[1:] + new - 1) // new
    return first, stop - first


def _window_sums(data: Array, size: _Size) -> Array:
    """Overlap is symmetric, so this is its own transpose."""
    xp = namespace(data)
    for axis, new in enumerate(size, _ROWS):
        old = data.shape[axis]
        if old % new == 0:
            data = data.reshape(*data.shape[:axis], new, old // new, *data.shape[axis + 1 :]).sum(axis + 1)
            continue
        first, count = _windows(data, old, new)
        taps = xp.arange(old // new + 2)[:, None]
        windows = data.take(xp.minimum(first + taps, old - 1), axis)
        inside = taps < count
        data = xp.where(inside[..., None] if axis == _ROWS else inside, windows, 0).sum(axis)
    return data


def _window_areas(like: Array, old: _Size, new: _Size) -> Array:
    (_, rows), (_, columns) = (_windows(like, *sizes) for sizes in zip(old, new, strict=True))
    return (rows[:, None] * columns).astype(like.dtype)


@builtin("_contrib_AdaptiveAvgPooling2D", scratch=_scratch)
def adaptive_avg_pooling(
    data: Array, *, output_size: tuple[Positive, ...] = (), output_shape: _Size
) -> Array:
    """Resize images to `output_size`, 1 × 1 by default: each new pixel is the mean of those it overlaps."""
    sums = _window_sums(widened(data), output_shape[2:])
    return sums / _window_areas(sums, data.shape[2:], output_shape[2:])


@adaptive_avg_pooling.register_shape
def _(data: Shape, *, output_size: _Size) -> Shape:
    _require_pixels(data)
    if len(output_size) > 2:
        raise InvalidInput(f"output_size must be one size, or a height and a width, got {output_size}")
    size = output_size or (1,)
    return (*data[:2], size[0], size[-1])


@adaptive_avg_pooling.register_backward
def _(grad: Array, data_shape: _Size) -> Array:
    grad = widened(grad)
    return _window_sums(grad / _window_areas(grad, data_shape[2:], grad.shape[2:]), data_shape[2:])
