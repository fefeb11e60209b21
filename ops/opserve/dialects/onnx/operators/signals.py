"""Fourier transforms, windows and mel filters. A last axis holds the real part, and maybe the imaginary."""

import math
from typing import Any

from opserve.base.arrays import widened
from opserve.dialects.onnx.operators.operator import element_type, onnx_op
from opserve.dialects.onnx.operators.shapes import axes_of, size_of
from opserve.operators.shapes import maximum, normalize_axis, require, require_rank, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.creation import arange
from opserve.tracing.symbolic import numpy as np


def _as_numbers(parts: Tensor) -> Tensor:
    parts, count = widened(parts), int(parts.shape[-1])
    require(count in (1, 2), f"the last axis must have size 1 or 2, got {count}")
    return parts[..., 0] if count == 1 else parts[..., 0] + 1j * parts[..., 1]


def _transformed(signal: Tensor, length: Any, axis: int, inverse: int, onesided: int) -> Tensor:
    if onesided and inverse:
        return np.fft.irfft(signal, length, axis)[..., None]
    require(not onesided or signal.dtype.kind == "f", "a one-sided transform needs a real signal")
    result = (np.fft.rfft if onesided else np.fft.ifft if inverse else np.fft.fft)(signal, length, axis)
    return np.stack([result.real, result.imag], -1)


@onnx_op("DFT", was_attribute={"axis": int})
def dft(
    x: Tensor, dft_length: Tensor = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Tensor:
    (place,) = axes_of((1 if opset < 20 else -2) if axis is None else axis)
    length = None if dft_length is None else size_of(dft_length)
    return _transformed(_as_numbers(x), length, normalize_axis(place, x.ndim), inverse, onesided)


@onnx_op("STFT")
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor = None,
    frame_length: Tensor = None,
    *,
    onesided: int = 1,
) -> Tensor:
    require_rank(signal.shape, "signal", 2, 3)
    samples = widened(signal) if signal.ndim == 2 else _as_numbers(signal)  # PyTorch leaves out the last axis
    step, size = size_of(frame_step), samples.shape[1]
    length = size_of(frame_length) if frame_length is not None else size if window is None else window.size
    require(step >= 1, f"frame_step must be positive, got {step}")
    require(size >= length, f"a signal of {size} samples is shorter than a frame of {length}")
    frames = samples.take(arange((size - length) // step + 1)[:, None] * step + arange(length), 1)
    if window is not None:
        same(window.size, length, "the window's size and frame_length")
        frames = frames * window
    return _transformed(frames, None, -1, False, onesided)


def _cosine_window(size: Tensor, periodic: int, output_datatype: int, *weights: float) -> Tensor:
    count = size_of(size)
    require(count >= 0, f"size must not be negative, got {count}")
    phases = arange(count) * (2 * math.pi) / maximum(count if periodic else count - 1, 1)
    window: Tensor = sum(weight * np.cos(order * phases) for order, weight in enumerate(weights))
    return window.astype(element_type(output_datatype))


@onnx_op("HannWindow", own_dtype=True)
def hann_window(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@onnx_op("BlackmanWindow", own_dtype=True)
def blackman_window(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@onnx_op("HammingWindow", own_dtype=True)
def hamming_window(
    size: Tensor,
    *,
    periodic: int = 1,
    output_datatype: int = 1,
    alpha: float = 0.54,
    beta: float = 0.46,
    opset: int,
) -> Tensor:
    weights = (alpha, -beta) if opset >= 29 else (25 / 46, -21 / 46)
    return _cosine_window(size, periodic, output_datatype, *weights)


@onnx_op("MelWeightMatrix", own_dtype=True)
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles whose corners are at whole bins, evenly spaced in the logarithm of 700 Hz + frequency."""
    count, length = size_of(num_mel_bins) + 2, size_of(dft_length)
    low, high = (700 + edge.reshape(()).astype(float) for edge in (lower_edge_hertz, upper_edge_hertz))
    hertz = low * (high / low) ** (arange(count) / count) - 700
    corners, bins = np.floor((length + 1) * hertz / sample_rate), arange(length // 2 + 1)[:, None]
    offsets, widths = bins - corners[1:-1], np.maximum(np.diff(corners), 1)
    weights = np.maximum(1 - abs(offsets) / np.where(offsets < 0, widths[:-1], widths[1:]), 0)
    return weights.astype(element_type(output_datatype))
