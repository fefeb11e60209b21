"""Gluon's transforms of HWC images: crops, flips, and changes of color."""

from collections.abc import Callable

from opserve.base.errors import InvalidInput
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.classic.common import Decorator
from opserve.dialects.mxnet.operators.distributions import OTHER_NUMBERS, Deviation
from opserve.operators.kwargs import Count, Positive
from opserve.operators.resources import Random
from opserve.operators.shapes import require, require_rank, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np

_TRUE_GRADIENT = "Has a true gradient."
_GRAY = np.float32([0.299, 0.587, 0.114])
# The principal components of ImageNet's colors, as columns, times their eigenvalues.
_LIGHTS = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]) * [
    55.46,
    4.794,
    1.148,
]


def _transform(name: str) -> Decorator:
    differs = f"{OTHER_NUMBERS} {_TRUE_GRADIENT}" if name.startswith("random") else _TRUE_GRADIENT
    return composite(f"_image_{name}", aliases=[f"_npx__image_{name}"], differs=differs)


@composite("_image_crop", aliases=["_npx__image_crop"])
def crop(data: Tensor, *, x: Count, y: Count, width: Positive, height: Positive) -> Tensor:
    """The part of HWC or NHWC images whose top left corner is at (x, y)."""
    require_rank(data.shape, "data", 3, 4)
    require(data.shape[-3] >= y + height, f"the images must be at least {y + height} high")
    require(data.shape[-2] >= x + width, f"the images must be at least {x + width} wide")
    return data[..., y : y + height, x : x + width, :]


def _flipped(data: Tensor, axis: int) -> Tensor:
    require_rank(data.shape, "data", 3)
    return np.flip(data, axis)


@_transform("flip_left_right")
def flip_left_right(data: Tensor) -> Tensor:
    """Mirror an HWC image."""
    return _flipped(data, 1)


@_transform("flip_top_bottom")
def flip_top_bottom(data: Tensor) -> Tensor:
    """Reverse the rows of an HWC image."""
    return _flipped(data, 0)


@_transform("random_flip_left_right")
def random_flip_left_right(data: Tensor, *, rng: Random) -> Tensor:
    """Mirror an HWC image, half of the time."""
    return np.where(rng.random() < 0.5, _flipped(data, 1), data)


@_transform("random_flip_top_bottom")
def random_flip_top_bottom(data: Tensor, *, rng: Random) -> Tensor:
    """Reverse the rows of an HWC image, half of the time."""
    return np.where(rng.random() < 0.5, _flipped(data, 0), data)


def _is_gray(image: Tensor) -> bool:
    return bool(image.shape[2] == 1)


def _brightness(image: Tensor, factor: Tensor) -> Tensor:
    return image * factor


def _contrast(image: Tensor, factor: Tensor) -> Tensor:
    gray = image if _is_gray(image) else (image * _GRAY).sum(2)
    return image * factor + (1 - factor) * gray.mean()


def _saturation(image: Tensor, factor: Tensor) -> Tensor:
    """In MXNet, only blue counts towards the gray."""
    return image if _is_gray(image) else image * factor + image[..., 2, None] * _GRAY[2] * (1 - factor)


def _hue(image: Tensor, turns: Tensor) -> Tensor:
    """Each pixel keeps its highest and its lowest value."""
    if _is_gray(image):
        return image
    red, green, blue = (image[..., channel, None] for channel in range(3))
    high, low = image.max(2, keepdims=True), image.min(2, keepdims=True)
    span = np.where(high > low, high - low, 1)
    others = np.where(high == green, (blue - red) / span + 2, (red - green) / span + 4)
    sixths = np.where(high == red, (green - blue) / span, others) + 6 * turns + np.float32([0, 4, 2])
    return low + (high - low) * np.clip(abs(sixths - 6 * np.floor(sixths / 6) - 3) - 1, 0, 1)


def _lighting(image: Tensor, amounts: Tensor) -> Tensor:
    return image if _is_gray(image) else image + (_LIGHTS * amounts).sum(1).astype(image.dtype)


def _changed(data: Tensor, change: Callable[[Tensor, Tensor], Tensor], amount: Tensor) -> Tensor:
    require_rank(data.shape, "data", 3)
    if not _is_gray(data):
        same(data.shape[2], 3, "data's number of channels, unless it is 1, and that of RGB")
    dtype = data.dtype if data.dtype == "float64" else "float32"
    result = change(data.astype(dtype), amount.astype(dtype))
    return (np.clip(result, 0, 255) if data.dtype == "uint8" else result).astype(data.dtype)


def _random_change(name: str, change: Callable[[Tensor, Tensor], Tensor], doc: str) -> None:
    def body(data: Tensor, *, min_factor: Deviation, max_factor: Deviation, rng: Random) -> Tensor:
        return _changed(data, change, rng.uniform(min_factor, max_factor))

    body.__doc__ = f"{doc} from `min_factor` to `max_factor`."
    _transform(f"random_{name}")(body)


_random_change("brightness", _brightness, "Scale an HWC image by a random factor")
_random_change("contrast", _contrast, "Scale an HWC image's contrast by a random factor")
_random_change("saturation", _saturation, "Scale an HWC image's saturation by a random factor")
_random_change("hue", _hue, "Rotate an HWC image's hues by a random number of turns")


@_transform("random_color_jitter")
def color_jitter(
    data: Tensor, *, brightness: float, contrast: float, saturation: float, hue: float, rng: Random
) -> Tensor:
    """Change an HWC image's brightness, contrast, saturation and hue by up to so much, in a random order."""
    ranges = [
        (_brightness, 1, brightness),
        (_contrast, 1, contrast),
        (_saturation, 1, saturation),
        (_hue, 0, hue),
    ]
    changes = [(change, rng.uniform(idle - most, idle + most)) for change, idle, most in ranges if most > 0]
    order = np.argsort(rng.random(len(changes)))
    for turn in range(len(changes)):
        for place, (change, amount) in enumerate(changes):
            data = np.where(order[turn] == place, _changed(data, change, amount), data)
    return data


@_transform("adjust_lighting")
def adjust_lighting(data: Tensor, *, alpha: tuple[float, ...]) -> Tensor:
    """Add `alpha` of each of ImageNet's three principal colors to an HWC image."""
    if len(alpha) != 3:
        raise InvalidInput(f"alpha must have 3 values, got {alpha}")
    return _changed(data, _lighting, np.array(alpha))


@_transform("random_lighting")
def random_lighting(data: Tensor, *, alpha_std: Deviation = 0.05, rng: Random) -> Tensor:
    """`_image_adjust_lighting` with a normally distributed `alpha`."""
    return _changed(data, _lighting, rng.normal(0, alpha_std, 3))
