"""Pooling. Every convention is written as padding at the far end, on which all runtimes agree."""

import math
from typing import Any

from opserve.base.arrays import widened
from opserve.dialects.onnx.files.lowering import emit, exports
from opserve.dialects.onnx.files.rules.layers import has_kernels, window_sums
from opserve.dialects.onnx.operators.windows import unfold
from opserve.operators.call import Call
from opserve.operators.shapes import Dim
from opserve.operators.solver import plain
from opserve.primitives.layers.windows import Slide, Window
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np


class _Pool:
    """Windows over data whose channels are on axis 1."""

    def __init__(self, window: Window, convention: str) -> None:
        self.slides, self.kernel = window.slides, window.kernel
        self.befores: list[int] = [slide.before for slide in self.slides]
        self.afters = [_end_padding(slide, convention) for slide in self.slides]

    @property
    def pads(self) -> list[int]:
        return self.befores + self.afters

    def fits_node(self, data: Tensor) -> bool:
        """Runtimes refuse a window that can lie wholly in the padding."""
        return has_kernels(data) and all(x < taps for x, taps in zip(self.pads, self.kernel * 2, strict=True))

    def node(self, op_type: str, data: Tensor, fill: float = 0, **attributes: Any) -> Tensor:
        pads: list[int] | None = self.pads
        if not self.fits_node(data):
            margins = np.array([0, 0, *self.befores, 0, 0, *self.afters])
            data, pads = emit("Pad", data, margins, np.array(fill, data.dtype)), None
        strides = [slide.stride for slide in self.slides]
        return emit(op_type, data, kernel_shape=self.kernel, strides=strides, pads=pads, **attributes)

    def maxima(self, data: Tensor) -> Tensor:
        return self.node("MaxPool", data, float(np.finfo(data.dtype).min))

    def sums(self, data: Tensor) -> Tensor:
        if not self.fits_node(data):
            return unfold(widened(data), self.slides).sum(2)
        return self.node("AveragePool", widened(data), count_include_pad=1) * math.prod(self.kernel)

    def areas(self, with_padding: bool) -> Tensor:
        """What overhangs the padding never counts."""
        areas = np.array(1)
        for slide in self.slides:
            starts, stops = slide.bounds(np, slide.before if with_padding else 0)
            areas = areas[..., None] * (stops - starts)
        return areas

    def averages(self, data: Tensor, with_padding: bool) -> Tensor:
        with_padding = with_padding and any(self.befores)
        if self.fits_node(data) and (not with_padding or self.befores == self.afters):
            return self.node("AveragePool", data, count_include_pad=int(with_padding))
        sums = self.sums(data)
        return sums / np.maximum(self.areas(with_padding), 1).astype(sums.dtype)


def _end_padding(slide: Slide, convention: str) -> int:
    """Enough for the last window, and too little for another, whatever a named size may be."""
    if isinstance(after := plain(slide.after), int):
        return int(max(after, slide.before))
    return int(slide.before + {"valid": 0, "full": slide.stride - 1, "same": slide.kernel - 1}[convention])


def _whole_images(data: Tensor, kind: str) -> Tensor:
    if kind != "sum" and has_kernels(data):
        return emit("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", data)
    return getattr(data, "mean" if kind == "avg" else kind)(tuple(range(2, data.ndim)), keepdims=True)


@exports("Pooling")
def pooling(data: Tensor, *, pool_type: str, p_value: int | None, call: Call) -> Tensor:
    kwargs, window = call.kwargs, Window.of_pooling(data.shape, **call.kwargs)
    if pool_type == "lp":
        assert p_value is not None
        sums = apply("Pooling", widened(data) ** p_value, **{**kwargs, "pool_type": "sum"})
        return sums if p_value == 1 else abs(sums) ** (1 / p_value) * np.sign(sums)
    data = window.from_layout(data)
    if kwargs["global_pool"]:
        return window.to_layout(_whole_images(data, pool_type))
    pool = _Pool(window, kwargs["pooling_convention"])
    if pool_type == "avg":
        return window.to_layout(pool.averages(data, kwargs["count_include_pad"] is not False))
    return window.to_layout(pool.maxima(data) if pool_type == "max" else pool.sums(data))


@exports("Pooling_v1")
def pooling_v1(data: Tensor, *, pool_type: str, global_pool: bool, call: Call) -> Tensor:
    if global_pool:
        return _whole_images(data, pool_type)
    pool = _Pool(Window.of_pooling(data.shape, **call.kwargs), call.kwargs["pooling_convention"])
    if pool_type != "max":
        return pool.sums(data) / math.prod(pool.kernel) if pool_type == "avg" else pool.sums(data)
    maxima = pool.maxima(data)
    if not any(pool.befores):
        return maxima
    return np.where(pool.areas(True) > pool.areas(False), np.maximum(maxima, 0), maxima)


def _shares(old: Dim, new: int, dtype: Any) -> Tensor:
    """Each old pixel's weight in each new one."""
    edges, pixels = as_stand_in(np.arange(new + 1))[:, None] * old, np.arange(old) * new
    overlaps = ((pixels < edges[1:]) & (pixels + new > edges[:-1])).astype(dtype)
    return overlaps / overlaps.sum(1, keepdims=True)


@exports("_contrib_AdaptiveAvgPooling2D")
def adaptive_pooling(data: Tensor, *, outputs: Any) -> Tensor:
    sizes = list(zip(data.shape[2:], outputs[0].shape[2:], strict=True))
    if outputs[0].shape[2:] == (1, 1):
        return _whole_images(data, "avg")
    if all(isinstance(old, int) and old % new == 0 for old, new in sizes):
        kernel = [old // new for old, new in sizes]
        return apply("Pooling", data, pool_type="avg", kernel=kernel, stride=kernel)
    rows, columns = (_shares(old, new, widened(data).dtype) for old, new in sizes)
    return window_sums(lambda x: rows @ x @ columns.T, widened(data))
