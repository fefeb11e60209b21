"""Pooling. Maxima and sums over a box are separable, so each is taken along one axis at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from opserve.base.arrays import Array, namespace, widened
from opserve.base.errors import InvalidInput
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.own import Traits
from opserve.operators.shapes import Shape, require, with_dim
from opserve.primitives.layers.intervals import first_maxima, reduce_intervals
from opserve.primitives.layers.windows import Layout, Margins, Slide, Window
from opserve.primitives.positions import scatter_add

_MOST_TAPS = 32  # along one axis; a longer window is taken as an interval, and not a tap at a time


def is_quick_to_walk(slides: Sequence[Slide]) -> bool:
    """Whether visiting every tap of every window, padding too, is in proportion to the image or result."""
    return all(s.kernel * s.positions <= _MOST_TAPS * max(s.size, s.positions) for s in slides)


def _reduce(data: Array, axes: tuple[int, ...], combine: np.ufunc) -> Array:
    # CuPy has no `maximum.reduce`.
    if combine is np.add:
        return data.sum(axis=axes, keepdims=True)
    return np.maximum(data.max(axis=axes, keepdims=True), np.finfo(data.dtype).min)  # as any other window


def pool_along(data: Array, axis: int, slide: Slide, combine: np.ufunc = np.add) -> Array:
    """The sum or the maximum of each window along one axis. Padding takes no part."""
    if slide.positions == 1 and slide.before == 0 and slide.kernel >= slide.size:
        return _reduce(data, (axis,), combine)
    start = 0 if combine is np.add else np.finfo(data.dtype).min
    if slide.kernel > _MOST_TAPS:
        return reduce_intervals(data, axis, *slide.bounds(namespace(data)), combine, start)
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
        return _reduce(data, tuple(axis for axis, _ in _slides(window)), combine)
    for axis, slide in _slides(window):
        data = pool_along(data, axis, slide, combine)
    return data


def _spread(grad: Array, window: Window) -> Array:
    """The transpose of a sum: each element gets the gradients of all the windows that it is in."""
    xp = namespace(grad)
    for axis, slide in reversed(_slides(window)):
        if slide.kernel > _MOST_TAPS:
            grad = reduce_intervals(grad, axis, *slide.covering(xp))
            continue
        spread = xp.zeros_like(grad, order="C", shape=with_dim(grad.shape, axis, slide.size))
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
    if slide.kernel > _MOST_TAPS:
        rows = (array.swapaxes(axis, -1) for array in (grad, data, maxima))
        return _route_in_intervals(*rows, slide=slide).swapaxes(axis, -1)
    routed, unclaimed = xp.zeros_like(grad, order="C", shape=data.shape), xp.ones(maxima.shape, bool)
    for positions, elements in _taps(axis, slide):
        claims = (data[elements] == maxima[positions]) & unclaimed[positions]
        unclaimed[positions] ^= claims
        routed[elements] += xp.where(claims, grad[positions], 0)
    return routed


def _route_in_intervals(grad: Array, data: Array, maxima: Array, *, slide: Slide) -> Array:
    """`_route` along the last axis, for long windows."""
    xp = namespace(data)
    starts, stops = slide.bounds(xp)
    places = xp.minimum(first_maxima(data, starts, stops), slide.size - 1)
    claims = (xp.take_along_axis(data, places, -1) == maxima) & (starts < stops)
    rows = xp.arange(math.prod(data.shape[:-1])).reshape(*data.shape[:-1], 1)
    routed = scatter_add(xp.where(claims, grad, 0), rows * slide.size + places, 1, data.size, 1)
    return routed.reshape(data.shape)


def _lengths(like: Array, window: Window, with_padding: bool) -> Iterator[Array]:
    """The windows' lengths along each axis, shaped to broadcast. What overhangs the padding never counts."""
    for axis, slide in _slides(window):
        starts, stops = slide.bounds(namespace(like), slide.before if with_padding else 0)
        yield (stops - starts).reshape(slide.positions, *[1] * (like.ndim - axis - 1))


def _average(sums: Array, window: Window, count_include_pad: bool | None) -> Array:
    """Divide by each window's area."""
    lengths = _lengths(sums, window, with_padding=count_include_pad is not False)
    return sums / math.prod(np.maximum(length, 1).astype(sums.dtype) for length in lengths)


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
    whole_gradient=lambda global_pool, pool_type: not global_pool or pool_type == "max",
    traits=Traits(is_layer=True),
    keeps_rows=lambda: True,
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


def _padding_wins(maxima: Array, window: Window) -> Array:
    """The windows whose maximum is a zero of the padding, given their maxima without it."""
    is_negative, has_padding = maxima < 0, False
    for padded, bare in zip(_lengths(maxima, window, True), _lengths(maxima, window, False), strict=True):
        is_negative, has_padding = is_negative & (padded > 0), (padded > bare) | has_padding
    return is_negative & has_padding


def _divisor(window: Window, pool_type: str) -> float:
    return float(math.prod(window.kernel)) if pool_type == "avg" else 1


@builtin(
    "Pooling_v1",
    scratch=_scratch,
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
        maxima = _pool(data, window, np.maximum)
        return namespace(data).where(_padding_wins(maxima, window), 0, maxima)
    return _pool(widened(data), window) / _divisor(window, pool_type)


pooling_v1.register_shape(_pooled_shape)


@pooling_v1.gradient(when=lambda pool_type: pool_type == "max")
def _(grad: Array, data: Array, **kwargs: Any) -> Array:
    window = Window.of_pooling(data.shape, **kwargs)
    grad = namespace(grad).where(_padding_wins(_pool(data, window, np.maximum), window), 0, grad)
    return _route(grad, data, _slides(window))


@pooling_v1.gradient(when=lambda pool_type: pool_type != "max")
def _(grad: Array, data_shape: Shape, *, pool_type: str, **kwargs: Any) -> Array:
    window = Window.of_pooling(data_shape, **kwargs)
    return _spread(widened(grad) / _divisor(window, pool_type), window)
