"""`_image_resize`, which in MXNet is OpenCV's: each axis in turn, and 8-bit images in fixed point."""

import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from opserve.base.errors import InvalidInput
from opserve.composites.base import composite
from opserve.composites.interpolation import Tap, along_axis, cubic_weight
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

    def inside(self, places: Tensor) -> Tensor:
        return np.clip(places.astype("int64"), 0, self.old - 1)


def _taps(axis: _Axis, first: Tensor, weights: Iterable[Tensor]) -> list[Tap]:
    """From the first old pixel that each new one reads, and the weights from there on."""
    return [(axis.inside(first + tap), weight) for tap, weight in enumerate(weights)]


_KERNELS: dict[int, tuple[int, Callable[[Tensor], Tensor]]] = {
    _LINEAR: (1, lambda distance: 1 - distance),
    _CUBIC: (2, cubic_weight),
    _LANCZOS: (4, lambda distance: np.sinc(distance) * np.sinc(distance / 4)),
}


def _interpolating(axis: _Axis, interp: int) -> list[Tap]:
    reach, kernel = _KERNELS[interp]
    centers = ((arange(axis.new) + 0.5) * axis.step - 0.5).astype("float32")
    before = np.floor(centers)
    weights = [kernel(abs(centers - before - tap)) for tap in range(1 - reach, 1 + reach)]
    total = sum(weights) if interp == _LANCZOS else 1
    return _taps(axis, before + 1 - reach, [weight / total for weight in weights])


def _averaging(axis: _Axis) -> list[Tap]:
    """By how much of each old pixel the new one covers."""
    first, ends = np.floor(axis.starts), axis.starts + axis.step
    count = math.ceil(int(axis.old) / int(axis.new)) + 1
    covered = (
        np.minimum(ends, first + tap + 1) - np.maximum(axis.starts, first + tap) for tap in range(count)
    )
    return _taps(axis, first, [np.where(part > 1e-3, part, 0) / axis.step for part in covered])


def _spreading(axis: _Axis) -> list[Tap]:
    """The method by area, where either axis grows."""
    first = np.floor(axis.starts)
    over = (arange(axis.new) + 1 - (first + 1) * (axis.new / axis.old)).astype("float32")
    share = np.where(over > 0, over - np.floor(over), 0)
    return _taps(axis, first, [1 - share, share])


def _in_fixed_point(data: Tensor, rows: list[Tap], columns: list[Tap]) -> Tensor:
    rows, columns = ([(at, np.rint(x * _ONE).astype("int32")) for at, x in taps] for taps in (rows, columns))
    across = along_axis(data, -2, columns, "int32")
    if len(rows) == 2:  # OpenCV drops bits on the way here
        return (sum(along_axis(across // 16, -3, [tap]) // 2**16 for tap in rows) + 2) // 4
    return (along_axis(across, -3, rows) + _ONE**2 // 2) // _ONE**2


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
        return data.take(axes[0].inside(axes[0].starts), -3).take(axes[1].inside(axes[1].starts), -2)
    if data.dtype.kind != "f" and data.dtype != "uint8":
        raise InvalidInput(f"data must be uint8 or floating-point, got {data.dtype}")
    averages = interp == _AREA and all(axis.old >= axis.new for axis in axes)
    by_area = _averaging if averages else _spreading
    rows, columns = (by_area(axis) if interp == _AREA else _interpolating(axis, interp) for axis in axes)
    if data.dtype == "uint8" and not averages:
        return np.clip(_in_fixed_point(data, rows, columns), 0, 255).astype("uint8")
    dtype = np.promote_types(data.dtype, "float32")
    result = along_axis(along_axis(data, -2, columns, dtype), -3, rows)
    if data.dtype == "uint8":  # only when it halves both sides does OpenCV round halves up
        result = np.floor(result + 0.5) if all(x.old == 2 * x.new for x in axes) else np.rint(result)
    return result.astype(data.dtype)
