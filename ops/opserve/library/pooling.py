"""Pooling. Maxima and sums over a box are separable, so each is taken along one axis at a time."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from opserve.arrays import Array, namespace, widened
from opserve.errors import InvalidInput
from opserve.library.windows import Layout, Margins, Slide, Window
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Shape, require, with_dim


def pool_along(data: Array, axis: int, slide: Slide, combine: np.ufunc = np.add) -> Array:
    """The sum or the maximum of each window along one axis. Padding takes no part."""
    if slide.positions == 1 and slide.before == 0 and slide.kernel >= slide.size:
        return combine.reduce(data, axis=axis, keepdims=True)
    start = 0 if combine is np.add else np.finfo(data.dtype).min
    pooled = namespace(data).full(with_dim(data.shape, axis, slide.positions), start, data.dtype)
    for positions, elements in _taps(axis, slide):
        combine(pooled[positions], data[elements], out=pooled[positions])
    return pooled


def _taps(axis: int, slide: Slide) -> Iterator[tuple[Any, Any]]:
    leading = (slice(None),) * axis
    return (((*leading, positions), (*leading, elements)) for _, positions, elements in slide.taps())


def _slides(window: Window) -> list[tuple[int, Slide]]:
    return list(enumerate(window.slides, 1 if window.channels_last else 2))


def _pool(data: Array, window: Window, combine: np.ufunc = np.add) -> Array:
    if window.kernel == window.sizes and all(s.positions == 1 and s.before == 0 for s in window.slides):
        return combine.reduce(data, axis=tuple(axis for axis, _ in _slides(window)), keepdims=True)
    for axis, slide in _slides(window):
        data = pool_along(data, axis, slide, combine)
    return data


def _spread(grad: Array, window: Window) -> Array:
    """The transpose of a sum: each element gets the gradients of all the windows that it is in."""
    xp = namespace(grad)
    for axis, slide in reversed(_slides(window)):
        spread = xp.zeros(with_dim(grad.shape, axis, slide.size), grad.dtype)
        for positions, elements in _taps(axis, slide):
            spread[elements] += grad[positions]
        grad = spread
    return grad


def _route(grad: Array, data: Array, slides: list[tuple[int, Slide]]) -> Array:
    """Give each window's gradient to its first maximum, in row-major order."""
    if not slides:
        return grad
    xp, (axis, slide) = namespace(grad), slides[-1]
    maxima = pool_along(data, axis, slide, np.maximum)
    grad = _route(grad, maxima, slides[:-1])
    routed, unclaimed = xp.zeros(data.shape, grad.dtype), xp.ones(maxima.shape, bool)
    for positions, elements in _taps(axis, slide):
        claims = (data[elements] == maxima[positions]) & unclaimed[positions]
        unclaimed[positions] ^= claims
        routed[elements] += xp.where(claims, grad[positions], 0)
    return routed


def _average(sums: Array, window: Window, count_include_pad: bool | None) -> Array:
    """Divide by each window's area. What overhangs the padding never counts."""
    xp, area = namespace(sums), 1
    for axis, slide in _slides(window):
        margin = 0 if count_include_pad is False else slide.before
        starts = xp.arange(slide.positions) * slide.stride - slide.before
        lengths = xp.minimum(starts + slide.kernel, slide.size + margin) - xp.maximum(starts, -margin)
        area = area * xp.maximum(lengths, 1).astype(sums.dtype).reshape(-1, *[1] * (sums.ndim - axis - 1))
    return sums / area


def _scratch(data: Any, **kwargs: Any) -> int:
    """Between two axes, one may have grown before the other has shrunk."""
    window = Window.of_pooling(data, **kwargs)
    return int(data[0] * window.channels(data) * math.prod(map(max, window.sizes, window.positions)))


def _pooled_shape(data: Shape, **kwargs: Any) -> Shape:
    if kwargs["pool_type"] == "lp" and kwargs["p_value"] is None:
        raise InvalidInput("pool_type 'lp' needs p_value")
    window = Window.of_pooling(data, **kwargs)
    for size in window.sizes:
        require(size >= 1, f"there is nothing to pool in a spatial size of {size}")
    return window.shape(data[0], window.channels(data), window.positions)


@builtin(
    "Pooling",
    scratch=_scratch,
    differs="An average over no elements is always 0, never NaN. `same` works in any number of dimensions, "
    "and `p_value` may be above 3.",
)
def pooling(
    data: Array,
    *,
    kernel: Margins = (),
    pool_type: Literal["max", "avg", "sum", "lp"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["valid", "full", "same"] = "valid",
    stride: Margins = (),
    pad: Margins = (),
    p_value: Positive | None = None,
    count_include_pad: bool | None = None,
    layout: Layout = None,
) -> Array:
    """The maximum, average, sum or `sum(x ** p) ** (1 / p)` of each window, over one to three spatial axes.

    `valid` drops a last window that doesn't fit, `full` keeps it, and `same` gives ceil(size / stride)
    windows. An average counts the padding unless `count_include_pad` is false.
    """
    window = Window.of_pooling(data.shape, kernel, stride, pad, global_pool, pooling_convention, layout)
    if pool_type == "max":
        return _pool(data, window, np.maximum)
    if pool_type == "lp" and p_value is not None and p_value > 1:
        sums = _pool(widened(data) ** p_value, window)
        return np.copysign(abs(sums) ** (1 / p_value), sums)
    sums = _pool(widened(data), window)
    return _average(sums, window, count_include_pad) if pool_type == "avg" else sums


pooling.register_shape(_pooled_shape)


@pooling.gradient(when=lambda pool_type: pool_type == "max")
def _(grad: Array, data: Array, **kwargs: Any) -> Array:
    return _route(grad, data, _slides(Window.of_pooling(data.shape, **kwargs)))


@pooling.gradient(when=lambda pool_type: pool_type in ("avg", "sum"))
def _(
    grad: Array, data_shape: Shape, *, pool_type: str, count_include_pad: bool | None, **kwargs: Any
) -> Array:
    window, grad = Window.of_pooling(data_shape, **kwargs), widened(grad)
    return _spread(_average(grad, window, count_include_pad) if pool_type == "avg" else grad, window)


@pooling.gradient(when=lambda pool_type: pool_type == "lp")
def _(grad: Array, data: Array, output: Array, *, p_value: int, **kwargs: Any) -> Array:
    power = widened(output) ** (p_value - 1)
    shares = namespace(grad).where(power == 0, 0, grad / power)
    return _spread(shares, Window.of_pooling(data.shape, **kwargs)) * widened(data) ** (p_value - 1)


def _zero_padded(data: Array, window: Window) -> tuple[Array, Window]:
    """The data with its padding written out as zeros, and the same window over that."""
    margins = [(0, 0), (0, 0), *((slide.before, slide.before) for slide in window.slides)]
    slides = (slide._replace(size=slide.size + 2 * slide.before, before=0) for slide in window.slides)
    return namespace(data).pad(data, margins), Window(tuple(slides))


def _padded_size(data: Any, **kwargs: Any) -> int:
    slides = Window.of_pooling(data, **kwargs).slides
    return int(data[0] * data[1] * math.prod(slide.size + 2 * slide.before for slide in slides))


@builtin(
    "Pooling_v1",
    scratch=_padded_size,
    differs="Where a window has several maxima, only the first gets its gradient, not all.",
)
def pooling_v1(
    data: Array,
    *,
    kernel: Margins = (),
    pool_type: Literal["max", "avg", "sum"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["valid", "full"] = "valid",
    stride: Margins = (),
    pad: Margins = (),
) -> Array:
    """The older `Pooling`: padding is zeros even to a maximum, and averages are over the whole kernel."""
    window = Window.of_pooling(data.shape, kernel, stride, pad, global_pool, pooling_convention)
    if pool_type == "max":
        return _pool(*_zero_padded(data, window), np.maximum)
    return _pool(widened(data), window) / (math.prod(window.kernel) if pool_type == "avg" else 1)


pooling_v1.register_shape(_pooled_shape)


@pooling_v1.gradient(when=lambda pool_type: pool_type == "max")
def _(grad: Array, data: Array, **kwargs: Any) -> Array:
    window = Window.of_pooling(data.shape, **kwargs)
    padded, over_padded = _zero_padded(data, window)
    inside = (slice(slide.before, slide.before + slide.size) for slide in window.slides)
    return _route(grad, padded, _slides(over_padded))[:, :, *inside]


@pooling_v1.gradient(when=lambda pool_type: pool_type != "max")
def _(grad: Array, data_shape: Shape, *, pool_type: str, **kwargs: Any) -> Array:
    window = Window.of_pooling(data_shape, **kwargs)
    return _spread(widened(grad) / (math.prod(window.kernel) if pool_type == "avg" else 1), window)
