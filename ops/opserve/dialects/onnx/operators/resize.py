"""Resize and Upsample. They work on one axis at a time, unless a built-in layer does the same."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from opserve.base.errors import InvalidInput
from opserve.composites.interpolation import along_axis, counting, cubic_weight
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.expr.sizes import is_given
from opserve.operators.shapes import Dim, maximum, may_be_zero, normalize_axes
from opserve.operators.solver import plain
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import known_number, known_values, sizes_of
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]
Transformation: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
]  # fmt: skip

_EXACT = 2**24  # float32 has all whole numbers up to it
_CENTERED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_ROUNDINGS = {
    "round_prefer_floor": lambda places, slack: np.ceil(places - 0.5 - slack),
    "round_prefer_ceil": lambda places, slack: np.floor(places + 0.5 + slack),
    "floor": lambda places, slack: np.floor(places + slack),
    "ceil": lambda places, slack: np.ceil(places - slack),
}


class Stretch(NamedTuple):
    """What happens to one axis."""

    axis: int
    old: Dim
    new: Dim
    scale: Tensor  # None for new / old
    region: Tensor = None  # the start and end of a crop, as fractions

    @property
    def is_exact(self) -> bool:
        """Whether the scale is the ratio of the sizes, with nothing rounded off."""
        if self.scale is None or (scale := known_number(self.scale)) is None:
            return self.scale is None
        numerator, denominator = scale.as_integer_ratio()
        return bool(self.old * numerator == self.new * denominator)

    @property
    def is_rational(self) -> bool:
        """Whether its places follow from whole sizes alone, and from no scale or region of the file's."""
        return self.region is None and (self.scale is None or self.scale.dtype == "float64")

    @property
    def changes_nothing(self) -> bool:
        region = (0, 1) if self.region is None else known_values(self.region)
        return self.old == self.new and self.is_exact and region is not None and tuple(region) == (0, 1)

    def factor(self, dtype: Any) -> Tensor:
        return (
            _real(self.new, dtype) / _real(self.old, dtype)
            if self.scale is None
            else self.scale.astype(dtype)
        )

    def places(self, transformation: Transformation, dtype: Any) -> Tensor:
        """Where each new pixel lies among the old."""
        pixels, scale = apply("np::arange", count=self.new).astype(dtype), self.factor(dtype)
        old, new = _real(self.old, dtype), _real(self.new, dtype)
        centered, intervals = (pixels + 0.5) / scale - 0.5, np.maximum(new - 1, 1)
        match transformation:
            case "half_pixel":
                return centered
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (scale * old)) + (pixels + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return np.where(new > 1, centered, 0)
            case "align_corners":
                return pixels * (old - 1) / intervals
            case "asymmetric":
                return pixels / scale
            case "tf_half_pixel_for_nn":
                return (pixels + 0.5) / scale
        start, end = self.region.astype(dtype)
        spread = start * (old - 1) + pixels * (end - start) * (old - 1) / intervals
        return np.where(new > 1, spread, 0.5 * (start + end) * (old - 1))


@dataclass
class Resampler:
    mode: Mode
    transformation: Transformation
    rounding: Rounding | None  # None is the old rule: down on an axis that grows, and up on one that shrinks
    cubic_coefficient: float = -0.75
    antialias: bool = False
    excludes_outside: bool = False
    extrapolation: float = 0

    def resize(self, x: Tensor, stretches: list[Stretch]) -> Tensor:
        stretches = [stretch for stretch in stretches if not stretch.changes_nothing]
        if (y := self._by_layer(x, stretches)) is not None:
            return y
        y, outside = x, []
        for stretch in stretches:
            is_wide = stretch.is_rational if self.mode == "nearest" else x.dtype == "float64"
            places = stretch.places(self.transformation, "float64" if is_wide else "float32")
            y = (self._nearest if self.mode == "nearest" else self._interpolated)(y, stretch, places)
            if stretch.region is not None:
                is_outside = (places < 0) | (places > stretch.old - 1)
                outside.append(is_outside[(..., *[None] * (x.ndim - 1 - stretch.axis))])
        if y.dtype.kind == "f" and x.dtype.kind in "iu":
            y = np.clip(np.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        for mask in outside:
            y = np.where(mask, self.extrapolation, y)
        return y

    def _by_layer(self, x: Tensor, stretches: list[Stretch]) -> Tensor:
        """None, unless a built-in with a kernel gives the same."""
        if x.ndim != 4 or x.dtype.kind != "f" or sorted(s.axis for s in stretches) != [2, 3]:
            return None
        sizes: list[Any] = [size for s in sorted(stretches, key=lambda s: s.axis) for size in (s.old, s.new)]
        if any(map(may_be_zero, sizes)):
            return None
        rows, height, columns, width = sizes
        is_exact, factor = all(s.is_exact for s in stretches), plain(height // rows)
        if self.mode == "nearest":
            is_whole = is_exact and (height, width) == (rows * factor, columns * factor)
            repeats = is_whole and isinstance(factor, int) and self._repeats_pixels(factor)
            return apply("UpSampling", x, scale=factor, sample_type="nearest") if repeats else None
        if not all(map(is_given, sizes)):
            return None
        is_aligned = self.transformation == "align_corners"
        is_centered = self.transformation in _CENTERED and is_exact and height > 1 and width > 1
        if self.mode != "linear" or self.antialias or not (is_aligned or is_centered):
            return None
        if type(height) is type(width) is int:
            return apply("_contrib_BilinearResize2D", x, height=height, width=width, align_corners=is_aligned)
        like = np.zeros((1, 1, height, width), x.dtype)  # those kwargs take no names
        return apply("_contrib_BilinearResize2D", x, like, mode="like", align_corners=is_aligned)

    def _repeats_pixels(self, factor: int) -> bool:
        if self.transformation in _CENTERED:
            return self.rounding in ("round_prefer_floor", "round_prefer_ceil")
        if (self.transformation, self.rounding) == ("asymmetric", "round_prefer_floor"):
            return factor == 2
        return self.transformation in ("asymmetric", "tf_half_pixel_for_nn") and self.rounding in (
            "floor",
            None,
        )

    def _nearest(self, x: Tensor, stretch: Stretch, places: Tensor) -> Tensor:
        if self.rounding is None:
            pixels = np.where(stretch.scale < 1, np.ceil(places), np.floor(places))
            return x.take(_inside(pixels, stretch), stretch.axis)
        # A place that only rounding has moved off a tie is on it. From sizes, that gives the exact pixel. A
        # float32 scale has lost its exact value, and there the slack is ONNX Runtime's.
        slack = 1e-8 if stretch.is_rational else 1e-6 if self.rounding.startswith("round") else 0
        return x.take(
            _inside(_ROUNDINGS[self.rounding](places.astype("float64"), slack), stretch), stretch.axis
        )

    def _interpolated(self, x: Tensor, stretch: Stretch, places: Tensor) -> Tensor:
        reach: Dim = 1 if self.mode == "linear" else 2
        narrowing = 1
        if self.antialias:  # the filter is as much wider as the image gets smaller
            narrowing = np.minimum(stretch.factor(places.dtype), 1)
            reach = maximum(reach, reach * stretch.old // maximum(stretch.new, 1) + 2)
        pixels = np.floor(places) + (counting(places, 2 * reach) + 1 - reach)[:, None]
        distances = abs(pixels - places) * narrowing
        is_linear = self.mode == "linear"
        weights = (
            np.maximum(1 - distances, 0) if is_linear else cubic_weight(distances, self.cubic_coefficient)
        )
        if self.excludes_outside:
            weights = np.where((pixels >= 0) & (pixels < stretch.old), weights, 0)
        if self.excludes_outside or self.antialias:
            weights = weights / np.where(weights.sum(0) == 0, 1, weights.sum(0))
        # How many taps there are may be a name, so they come as one, on an axis of their own.
        tap = _inside(pixels, stretch), weights
        return along_axis(x, stretch.axis, [tap], np.promote_types(x.dtype, weights.dtype)).sum(stretch.axis)


def _real(size: Dim, dtype: Any) -> Tensor:
    return as_stand_in(size).astype(dtype)


def _inside(pixels: Tensor, stretch: Stretch) -> Tensor:
    return np.clip(pixels.astype("int64"), 0, stretch.old - 1)


def _scaled(size: Any, scale: float) -> Dim:
    """The whole part of their product in float32, which may have been rounded up to a whole number."""
    if type(size) is int:
        return int(np.float32(size) * np.float32(scale))
    numerator, denominator = scale.as_integer_ratio()
    product, limit = size * numerator, 1
    if denominator <= 256 and product < _EXACT:
        return plain(product // denominator)
    # Rounding adds at most half of the last place, which is a share of 2**-25 to 2**-24.
    least, most = (product * (2**25 + part) // (denominator * 2**25) for part in (1, 2))
    if not most - least:
        return plain(least)
    while limit < most:
        limit *= 2
    return plain((product * 2**25 + limit * denominator) // (denominator * 2**25))


def _by_scales(x: Tensor, axes: tuple[int, ...], scales: Tensor) -> list[Stretch]:
    olds, scales = [x.shape[axis] for axis in axes], as_stand_in(scales).astype("float32")
    if scales.shape != (len(axes),):
        raise InvalidInput(f"scales must have {len(axes)} values, got shape {scales.shape}")
    if (known := known_values(scales)) is not None and not ((known > 0) & (known < np.inf)).all():
        raise InvalidInput(f"scales must be positive, got {known.tolist()}")
    if (
        known is not None
        and all(map(is_given, olds))
        and all(x * math.ceil(2 * known.max()) < _EXACT for x in olds)
    ):
        news = [*map(_scaled, olds, known.tolist())]
    else:
        news = sizes_of((as_stand_in(olds).astype("float32") * scales).astype("int64"))
    return [Stretch(*row) for row in zip(axes, olds, news, scales, strict=True)]


def _by_sizes(x: Tensor, axes: tuple[int, ...], sizes: Tensor, policy: Policy) -> list[Stretch]:
    olds, scale = [x.shape[axis] for axis in axes], None
    if sizes.shape != (len(axes),):
        raise InvalidInput(f"sizes must have {len(axes)} values, got shape {sizes.shape}")
    if policy != "stretch":
        ratios = sizes / as_stand_in(olds)
        scale = ratios.min() if policy == "not_larger" else ratios.max()
        sizes = (scale * as_stand_in(olds) + 0.5).astype("int64")
    return [Stretch(*row, scale) for row in zip(axes, olds, sizes_of(sizes), strict=True)]


def _is_given(tensor: Tensor) -> bool:
    return tensor is not None and tensor.size != 0


@onnx_op("Resize")
def resize(
    x: Tensor,
    roi: Tensor = None,
    scales: Tensor = None,
    sizes: Tensor = None,
    *,
    antialias: int = 0,
    axes: tuple[int, ...] | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:  # its second input was the scales
        return upsample(x, roi, mode=mode)
    if _is_given(scales) == _is_given(sizes):
        raise InvalidInput("it takes either scales or sizes")
    axes = normalize_axes(axes or None, x.ndim)
    stretches = (
        _by_scales(x, axes, scales)
        if _is_given(scales)
        else _by_sizes(x, axes, sizes, keep_aspect_ratio_policy)
    )
    if coordinate_transformation_mode == "tf_crop_and_resize":
        regions = roi.reshape(2, len(axes)).T if _is_given(roi) else as_stand_in([[0.0, 1.0]] * len(axes))
        stretches = [s._replace(region=region) for s, region in zip(stretches, regions, strict=True)]
    options = cubic_coeff_a, bool(antialias), bool(exclude_outside), extrapolation_value
    return Resampler(mode, coordinate_transformation_mode, nearest_mode, *options).resize(x, stretches)


@onnx_op("Upsample", was_attribute={"scales": tuple[float, ...]})
def upsample(x: Tensor, scales: Any, *, mode: Mode | Literal["bilinear"] = "nearest") -> Tensor:
    resampler = Resampler("linear" if mode == "bilinear" else mode, "asymmetric", rounding=None)
    return resampler.resize(x, _by_scales(x, tuple(range(x.ndim)), scales))
