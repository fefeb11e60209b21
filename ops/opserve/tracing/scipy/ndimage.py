"""The linear filters of `scipy.ndimage`. Each pass is in float64, and rounded to the input's dtype."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import ndimage

from opserve.operators.shapes import normalize_axis, require, require_rank
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.scipy.sliding import along_rows, convolved, total, window
from opserve.tracing.stand_in import as_stand_in, is_stand_in
from opserve.tracing.trace import refuse

_PADDINGS: dict[str, Any] = {
    "reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect", "nearest": "edge",
    "wrap": "wrap", "grid-wrap": "wrap", "constant": "constant", "grid-constant": "constant",
}  # fmt: skip


def _image(input: Tensor, output: Any) -> Tensor:
    image = as_stand_in(input)
    if output is not None or image.dtype.char not in "fd":
        refuse("a filter with `output`, or of other than real floats", "filter float32 or float64")
    return image


def _plain(setting: Any) -> Any:
    """A small array of settings is a stand-in too."""
    return setting.known.tolist() if is_stand_in(setting) and setting.known is not None else setting


def _per_axis(image: Tensor, axes: Any, *settings: Any) -> Iterator[tuple[Any, ...]]:
    """Each axis with its settings, each of which is one for all or a sequence."""
    axes = range(image.ndim) if axes is None else np.atleast_1d(_plain(axes))
    axes = [normalize_axis(int(axis), image.ndim) for axis in axes]
    require(len(set(axes)) == len(axes), "the axes must be unique")
    listed = (
        x if isinstance(x, list | tuple) or np.ndim(x) else [x] * len(axes) for x in map(_plain, settings)
    )
    return zip(axes, *listed, strict=True)


def _margins(width: Any, origin: int, is_correlation: bool) -> tuple[Any, Any]:
    near, far = width // 2 + origin, (width - 1) // 2 - origin
    require(near >= 0, "the origin must lie within the weights")
    require(far >= 0, "the origin must lie within the weights")
    return (near, far) if is_correlation else (far, near)


def _extended(image: Tensor, margins: Any, mode: Any, cval: Any) -> Tensor:
    require(mode in _PADDINGS, f"the boundary mode {mode!r} is unknown")
    fill = {"constant_values": cval} if _PADDINGS[mode] == "constant" else {}
    return np.pad(image.astype(float), margins, _PADDINGS[mode], **fill)


def _weights(weights: Tensor, rank: int, is_correlation: bool) -> Tensor:
    weights = as_stand_in(weights)
    require_rank(weights.shape, "the weights", rank)
    if weights.dtype.kind == "c":
        refuse("a filter with complex weights", "filter with each part")
    return np.flip(weights.astype(float)) if is_correlation else weights.astype(float)


def _sliding(of_lines: Any, of_boxes: Any, is_correlation: bool) -> Callable[..., Tensor]:
    @implements(of_lines)
    def lines(
        input: Tensor, weights: Tensor, axis: int = -1, output: Any = None, mode: str = "reflect",
        cval: Any = 0.0, origin: int = 0,
    ) -> Tensor:  # fmt: skip
        image, taps = np.moveaxis(_image(input, output), axis, -1), _weights(weights, 1, is_correlation)
        margins = [(0, 0)] * (image.ndim - 1) + [_margins(taps.size, origin, is_correlation)]
        return np.moveaxis(along_rows(_extended(image, margins, mode, cval), taps), -1, axis).astype(
            image.dtype
        )

    @implements(of_boxes)
    def boxes(
        input: Tensor,
        weights: Tensor,
        output: Any = None,
        mode: str = "reflect",
        cval: Any = 0.0,
        origin: Any = 0,
    ) -> Tensor:
        image, known = _image(input, output), as_stand_in(weights).known
        kernel = _weights(weights, image.ndim, is_correlation)
        margins = [_margins(kernel.shape[x], at, is_correlation) for x, at in _per_axis(image, None, origin)]
        extended = _extended(image, margins, mode, cval)
        if known is None or known.all() or not known.any():
            return convolved(extended, kernel).astype(image.dtype)
        # SciPy skips the weights that are 0, so a NaN doesn't spread through them.
        places = map(tuple, np.argwhere(np.flip(known) if is_correlation else known).tolist())
        return total(window(extended, kernel.shape, x) * kernel[x] for x in places).astype(image.dtype)

    return lines


correlate1d = _sliding(ndimage.correlate1d, ndimage.correlate, is_correlation=True)
convolve1d = _sliding(ndimage.convolve1d, ndimage.convolve, is_correlation=False)


@implements(ndimage.gaussian_filter1d)
def gaussian_filter1d(
    input: Tensor, sigma: Any, axis: int = -1, order: int = 0, output: Any = None, mode: str = "reflect",
    cval: Any = 0.0, truncate: float = 4.0, *, radius: Any = None,
) -> Tensor:  # fmt: skip
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    require(radius >= 0 and order >= 0, "the radius and the order must not be negative")
    require(is_stand_in(sigma) or sigma != 0, "sigma must not be 0")
    places = np.arange(-radius, radius + 1.0) / sigma
    bell = np.exp(-0.5 * places**2)
    earlier, hermite = 0.0, 1.0  # the polynomials in a Gaussian's derivatives
    for degree in range(order):
        earlier, hermite = hermite, places * hermite - degree * earlier
    return convolve1d(input, bell / bell.sum() * hermite / (-sigma) ** order, axis, output, mode, cval)


@implements(ndimage.gaussian_filter)
def gaussian_filter(
    input: Tensor, sigma: Any, order: Any = 0, output: Any = None, mode: Any = "reflect", cval: Any = 0.0,
    truncate: float = 4.0, *, radius: Any = None, axes: Any = None,
) -> Tensor:  # fmt: skip
    image = _image(input, output)
    for axis, width, degree, edges, reach in _per_axis(image, axes, sigma, order, mode, radius):
        if width > 1e-15:
            image = gaussian_filter1d(image, width, axis, degree, None, edges, cval, truncate, radius=reach)
    return image


@implements(ndimage.uniform_filter1d)
def uniform_filter1d(
    input: Tensor, size: int, axis: int = -1, output: Any = None, mode: str = "reflect", cval: Any = 0.0,
    origin: int = 0,
) -> Tensor:  # fmt: skip
    require(size >= 1, "the filter's size must be at least 1")
    return correlate1d(input, np.full(size, 1 / size), axis, output, mode, cval, origin)


@implements(ndimage.uniform_filter)
def uniform_filter(
    input: Tensor, size: Any = 3, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0,
    *, axes: Any = None,
) -> Tensor:  # fmt: skip
    image = _image(input, output)
    for axis, width, edges, at in _per_axis(image, axes, size, mode, origin):
        image = uniform_filter1d(image, int(width), axis, None, edges, cval, at) if width > 1 else image
    return image


@implements(ndimage.laplace)
def laplace(
    input: Tensor, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None
) -> Any:
    image = _image(input, output)
    return total(
        correlate1d(image, [1, -2, 1], x, None, edges, cval) for x, edges in _per_axis(image, axes, mode)
    )


def _edges(function: Any, smoothing: list[int]) -> None:
    @implements(function)
    def edges(
        input: Tensor, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
    ) -> Any:
        image = _image(input, output)
        modes = dict[int, str](_per_axis(image, None, mode))
        image = correlate1d(image, [-1, 0, 1], axis, None, modes.pop(normalize_axis(axis, image.ndim)), cval)
        for other, own in modes.items():
            image = correlate1d(image, smoothing, other, None, own, cval)
        return image


_edges(ndimage.sobel, [1, 2, 1])
_edges(ndimage.prewitt, [1, 1, 1])
