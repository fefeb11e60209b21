"""`_image_resize`, which in MXNet is OpenCV's: each axis in turn, and 8-bit images in fixed point."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from opserve.base.errors import InvalidInput
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.classic.common import arange
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Dim, minimum, require, require_rank
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np

_NEAREST, _LINEAR, _CUBIC, _AREA, _LANCZOS = range(5)
_ONE = 2048  # as a fixed-point weight


class _Axis(NamedTuple):
    old: Dim
    new: Dim

    @property
    def step(self) -> Tensor:
        """In old pixels. Rounded as OpenCV rounds it, which decides the nearest pixel."""
        return 1 / (np.asarray(self.new, float) / np.asarray(self.old, float))

    @property
    def starts(self) -> Tensor:
        return np.arange(self.new) * self.step


class _Taps(NamedTuple):
    """For each new pixel, the first old one that it reads, and the weights from there on."""

    first: Tensor
    weights: list[Tensor]


def _cubic(distance: Tensor) -> Tensor:
    near = (1.25 * distance - 2.25) * distance * distance + 1
    return np.where(distance <= 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)


_KERNELS: dict[int, tuple[int, Callable[[Tensor], Tensor]]] = {
    _LINEAR: (1, lambda distance: 1 - distance),
    _CUBIC: (2, _cubic),
    _LANCZOS: (4, lambda distance: np.sinc(distance) * np.sinc(distance / 4)),
}


def _interpolating(axis: _Axis, interp: int) -> _Taps:
    reach, kernel = _KERNELS[interp]
    centers = ((arange(axis.new) + 0.5) * axis.step - 0.5).astype("float32")
    before = np.floor(centers)
    weights = [kernel(abs(centers - before - tap)) for tap in range(1 - reach, 1 + reach)]
    total = sum(weights) if interp == _LANCZOS else 1
    return _Taps(before + 1 - reach, [weight / total for weight in weights])


def _averaging(axis: _Axis) -> _Taps:
    """By how much of each old pixel the new one covers."""
    first, ends = np.floor(axis.starts), axis.starts + axis.step
    count = math.ceil(int(axis.old) / int(axis.new)) + 1
    covered = (
        np.minimum(ends, first + tap + 1) - np.maximum(axis.starts, first + tap) for tap in range(count)
    )
    return _Taps(first, [np.where(part > 1e-3, part, 0) / axis.step for part in covered])


def _spreading(axis: _Axis) -> _Taps:
    """The method by area, where either axis grows."""
    first = np.floor(axis.starts)
    over = (arange(axis.new) + 1 - (first + 1) * (axis.new / axis.old)).astype("float32")
    share = np.where(over > 0, over - np.floor(over), 0)
    return _Taps(first, [1 - share, share])


def _pixels(data: Tensor, places: Tensor, axis: int) -> Tensor:
    return np.take(data, np.clip(places.astype("int64"), 0, data.shape[axis] - 1), axis)


def _terms(data: Tensor, taps: _Taps, axis: int, dtype: str) -> list[Tensor]:
    weights = [np.rint(x * _ONE) for x in taps.weights] if dtype == "int32" else taps.weights
    return [
        _pixels(data, taps.first + tap, axis).astype(dtype) * x.astype(dtype).reshape(-1, *[1] * (-1 - axis))
        for tap, x in enumerate(weights)
    ]


def _in_fixed_point(data: Tensor, rows: _Taps, columns: _Taps) -> Tensor:
    across: Tensor = sum(_terms(data, columns, -2, "int32"))
    if len(rows.weights) == 2:  # OpenCV drops bits on the way here
        return (sum(term // 2**16 for term in _terms(across // 16, rows, -3, "int32")) + 2) // 4
    return (sum(_terms(across, rows, -3, "int32")) + _ONE**2 // 2) // _ONE**2


def _axes(height: Dim, width: Dim, size: tuple[int, ...], keep_ratio: bool) -> tuple[_Axis, _Axis]:
    if len(size) not in (1, 2):
        raise InvalidInput(f"size must be one number, or a width and a height; got {size}")
    for side in height, width:
        require(side >= 1, "an empty image can't be resized")
    if keep_ratio and len(size) == 1:
        shorter = minimum(height, width)
        return _Axis(height, height * size[0] // shorter), _Axis(width, width * size[0] // shorter)
    return _Axis(height, size[-1]), _Axis(width, size[0])


@composite(
    "_image_resize",
    aliases=["_npx__image_resize"],
    differs="Has a true gradient. With `interp` 2 or 3, a uint8 pixel that lies halfway may differ by 1.",
)
def resize(
    data: Tensor, *, size: tuple[Positive, ...], keep_ratio: bool = False, interp: Literal[0, 1, 2, 3, 4] = 1
) -> Tensor:
    """Scale HWC or NHWC images to `size`, (width, height) or, with `keep_ratio`, the shorter side.

    `interp` is 0 for the nearest pixel, 1 for bilinear, 2 for bicubic, 3 for by area and 4 for Lanczos.
    """
    require_rank(data.shape, "data", 3, 4)
    axes = _axes(data.shape[-3], data.shape[-2], size, keep_ratio)
    if interp == _NEAREST:
        return _pixels(_pixels(data, axes[0].starts, -3), axes[1].starts, -2)
    if data.dtype.kind != "f" and data.dtype != "uint8":
        raise InvalidInput(f"data must be uint8 or floating-point, got {data.dtype}")
    averages = interp == _AREA and all(axis.old >= axis.new for axis in axes)
    by_area = _averaging if averages else _spreading
    rows, columns = (by_area(axis) if interp == _AREA else _interpolating(axis, interp) for axis in axes)
    if data.dtype == "uint8" and not averages:
        return np.clip(_in_fixed_point(data, rows, columns), 0, 255).astype("uint8")
    dtype = np.promote_types(data.dtype, "float32").name
    result: Tensor = sum(_terms(sum(_terms(data, columns, -2, dtype)), rows, -3, dtype))
    if data.dtype == "uint8":  # only when it halves both sides does OpenCV round halves up
        result = np.floor(result + 0.5) if all(x.old == 2 * x.new for x in axes) else np.rint(result)
    return result.astype(data.dtype)
