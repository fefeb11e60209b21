"""`scipy.signal`: linear filters and convolutions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import signal

from opserve.expr.sizes import is_given
from opserve.operators.shapes import maximum, require, require_rank, same
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.scipy.checks import demanded
from opserve.tracing.scipy.sliding import along_rows, convolved
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as symbolic
from opserve.tracing.trace import refuse

_MOST_DIRECT = 512  # taps, where sizes have names and SciPy can't be asked


def _together(*tensors: Tensor, least: Any = bool) -> list[Tensor]:
    stand_ins = [*map(as_stand_in, tensors)]
    dtype = np.result_type(least, *(x.dtype for x in stand_ins))
    return [x.astype(dtype) for x in stand_ins]


def _padded(x: Tensor, before: Any, after: Any) -> Tensor:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)])


def _normalized(b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """Of one length, and with a denominator that starts with 1."""
    b, a = np.atleast_1d(b), np.atleast_1d(a)
    require(b.ndim == a.ndim == 1, "the coefficients must be vectors")
    first = demanded(a[0], a[0] != 0, "the first coefficient of `a` must not be 0")
    length = max(int(b.size), int(a.size))
    return _padded(b / first, 0, length - int(b.size)), _padded(a / first, 0, length - int(a.size))


@implements(signal.lfilter)
def lfilter(b: Tensor, a: Tensor, x: Tensor, axis: int = -1, zi: Tensor = None) -> Any:
    b, a, x, *given = _together(b, a, x, *([] if zi is None else [zi]))
    if x.dtype.char not in "fdFD":
        b, a, x, *given = _together(b, a, x, *given, least=float)
    is_recursive, x = int(a.size) > 1, np.moveaxis(x, axis, -1)
    b, a = _normalized(b, a)
    order, length = b.size - 1, x.shape[-1]
    state = symbolic.zeros((*x.shape[:-1], order), x.dtype)
    if given:
        require_rank(given[0].shape, "zi", x.ndim)
        state = np.moveaxis(given[0], axis, -1)
        same(state.shape[-1], order, "the length of zi and the filter's order")
        state = np.broadcast_to(state, (*x.shape[:-1], order))
    if is_recursive:
        y = apply("np::lfilter", x, state, b, a[1:])
    else:
        y = along_rows(_padded(x, order, 0), b) + _padded(as_stand_in(state), 0, length)[..., :length]
    if not given:
        return np.moveaxis(y, -1, axis)

    def echo(past: Tensor, taps: Tensor) -> Tensor:
        return along_rows(_padded(past, order, order)[..., length:], taps)

    final = _padded(state, 0, length)[..., length:] + echo(x, b) - (echo(y, a) if is_recursive else 0)
    return np.moveaxis(y, -1, axis), np.moveaxis(final, -1, axis)


@implements(signal.lfilter_zi)
def lfilter_zi(b: Tensor, a: Tensor) -> Tensor:
    """The state after a constant input of 1, whose output is the gain."""
    b, a = _normalized(*_together(b, a))
    return (b - a * (b.sum() / a.sum()))[:0:-1].cumsum()[::-1]


def _sections(sos: Tensor) -> Tensor:
    sos = np.atleast_2d(as_stand_in(sos))
    require_rank(sos.shape, "sos", 2)
    same(sos.shape[1], 6, "the length of a section and 6")
    return demanded(sos, sos[:, 3] == 1, "sos[:, 3] should be all ones")


@implements(signal.sosfilt)
def sosfilt(sos: Tensor, x: Tensor, axis: int = -1, zi: Tensor = None) -> Any:
    sos, finals = _sections(sos), []
    if zi is None:
        for section in sos:
            x = lfilter(section[:3], section[3:], x, axis)
        return x
    for section, state in zip(sos, as_stand_in(zi), strict=True):
        x, final = lfilter(section[:3], section[3:], x, axis, state)
        finals.append(final)
    return x, np.stack(finals)


def _both_ways(run: Callable[[Tensor], Tensor], x: Tensor, axis: int, padtype: Any, edge: int) -> Tensor:
    x, edge = np.moveaxis(as_stand_in(x), axis, -1), int(edge) if padtype else 0
    require(padtype in ("odd", "even", "constant", None), f"the padtype {padtype!r} is unknown")
    require(x.shape[-1] > edge, f"the length of x must be greater than padlen, which is {edge}")
    before, after = x[..., 1 : edge + 1][..., ::-1], x[..., ::-1][..., 1 : edge + 1]
    if padtype == "odd":
        before, after = 2 * x[..., :1] - before, 2 * x[..., -1:] - after
    elif padtype == "constant":
        before, after = np.broadcast_to(x[..., :1], before.shape), np.broadcast_to(x[..., -1:], after.shape)
    y = run(run(np.concatenate([before, x, after], -1))[..., ::-1])[..., ::-1]
    return np.moveaxis(y[..., edge : edge + x.shape[-1]], -1, axis)


@implements(signal.filtfilt)
def filtfilt(
    b: Tensor, a: Tensor, x: Tensor, axis: int = -1, padtype: Any = "odd", padlen: Any = None
) -> Tensor:
    steady = lfilter_zi(b, a)
    edge = 3 * (steady.size + 1) if padlen is None else padlen
    return _both_ways(lambda x: lfilter(b, a, x, zi=steady * x[..., :1])[0], x, axis, padtype, edge)


@implements(signal.sosfiltfilt)
def sosfiltfilt(sos: Tensor, x: Tensor, axis: int = -1, padtype: Any = "odd", padlen: Any = None) -> Tensor:
    if padlen is None:
        flat = (as_stand_in(sos).reshape(-1, 6)[:, 2::3] == 0).sum(0).min()
        padlen = 3 * (2 * len(_sections(sos)) + 1 - int(flat))

    def run(x: Tensor) -> Tensor:
        level = x[..., :1]
        for section in _sections(sos):
            b, a = section[:3], section[3:]
            x, level = lfilter(b, a, x, zi=lfilter_zi(b, a) * level)[0], level * (b.sum() / a.sum())
        return x

    return _both_ways(run, x, axis, padtype, padlen)


def _operands(in1: Tensor, in2: Tensor, mode: str, *ranks: int) -> list[Tensor]:
    in1, in2 = _together(in1, in2)
    require(mode in ("full", "same", "valid"), f"the mode must be full, same or valid, got {mode!r}")
    require_rank(in1.shape, "in1", *ranks or [in2.ndim])
    require_rank(in2.shape, "in2", in1.ndim)
    if in1.dtype == bool or not in1.ndim:
        refuse("a convolution of booleans or of scalars", "give it arrays of numbers")
    return [in1, in2]


def _larger_first(in1: Tensor, in2: Tensor) -> tuple[Tensor, Tensor]:
    for data, kernel in (in1, in2), (in2, in1):
        if all(n >= m for n, m in zip(data.shape, kernel.shape, strict=True)):
            return data, kernel
    raise ValueError(
        "for the mode 'valid', one input must be at least as large as the other in every dimension"
    )


def _direct(in1: Tensor, in2: Tensor, mode: str, lean: int = 0, **padding: Any) -> Tensor:
    """With a `lean` of 1, a kernel of even length has the other of its two middles for its centre."""
    if mode == "valid":
        return np.convolve(in1, in2, "valid") if in1.ndim == 1 else convolved(*_larger_first(in1, in2))
    if in1.ndim == 1 and mode == "full":
        return np.convolve(in1, in2)
    widths = [(m - 1, m - 1) if mode == "full" else ((m - lean) // 2, (m - 1 + lean) // 2) for m in in2.shape]
    return convolved(np.pad(in1, widths, padding.pop("edges", "constant"), **padding), in2)


@implements(signal.convolve)
def convolve(in1: Tensor, in2: Tensor, mode: str = "full", method: str = "auto") -> Tensor:
    in1, in2 = _operands(in1, in2, mode)
    require(method in ("auto", "direct", "fft"), f"the method must be auto, direct or fft, got {method!r}")
    sizes = [x.shape for x in (in1, in2)]
    if method == "auto" and all(type(size) is int for shape in sizes for size in shape):
        method = signal.choose_conv_method(*(np.broadcast_to(np.ones((), in1.dtype), x) for x in sizes), mode)
    elif method == "auto" and is_given(in1.size) and is_given(in2.size):
        method = "fft" if in1.size > _MOST_DIRECT and in2.size > _MOST_DIRECT else "direct"
    if method == "fft" and in1.dtype.kind in "fc":
        return _by_fft(in1, in2, mode).astype(in1.dtype)
    return _direct(in1, in2, mode)


@implements(signal.correlate)
def correlate(in1: Tensor, in2: Tensor, mode: str = "full", method: str = "auto") -> Tensor:
    return convolve(in1, np.flip(as_stand_in(in2)).conj(), mode, method)


def _by_fft(in1: Tensor, in2: Tensor, mode: str, axes: Any = None, in_blocks: bool = False) -> Tensor:
    in1, in2 = (x if x.dtype.kind in "fc" else x.astype(float) for x in map(as_stand_in, (in1, in2)))
    in1, in2 = _operands(in1, in2, mode)
    if 0 in (in1.size, in2.size):
        return as_stand_in(np.zeros(0))
    axes = [int(axis) % in1.ndim for axis in np.atleast_1d(range(in1.ndim) if axes is None else axes)]
    result = apply("np::fftconvolve", in1, in2, axes=tuple(axes), in_blocks=in_blocks)
    whole = result.shape
    kept = [*in1.shape] if mode == "same" else [*whole]
    if mode == "valid":
        steps = {axis: in1.shape[axis] - in2.shape[axis] for axis in axes}
        signs = {
            bool(x > 0) for axis, x in steps.items() if x != 0 and 1 not in (in1.shape[axis], in2.shape[axis])
        }
        require(len(signs) < 2, "for the mode 'valid', one input must be at least as large as the other")
        kept = [maximum(steps[x], -steps[x]) + 1 if x in steps else size for x, size in enumerate(whole)]
    return result[tuple(slice((n - m) // 2, (n - m) // 2 + m) for n, m in zip(whole, kept, strict=True))]


implements(signal.fftconvolve)(lambda in1, in2, mode="full", axes=None: _by_fft(in1, in2, mode, axes))
implements(signal.oaconvolve)(lambda in1, in2, mode="full", axes=None: _by_fft(in1, in2, mode, axes, True))


def _planar(function: Any, is_correlation: bool) -> None:
    @implements(function)
    def slide(
        in1: Tensor, in2: Tensor, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
    ) -> Any:
        in1, in2 = _operands(in1, in2, mode, 2)
        edges = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}.get(boundary)
        if edges is None:
            refuse(f"the boundary {boundary!r}", "it may be fill, wrap or symm")
        padding = {"constant_values": fillvalue} if boundary == "fill" else {"edges": edges}
        return _direct(in1, np.flip(in2).conj() if is_correlation else in2, mode, is_correlation, **padding)


_planar(signal.convolve2d, is_correlation=False)
_planar(signal.correlate2d, is_correlation=True)


@implements(signal.detrend)
def detrend(data: Tensor, axis: int = -1, type: str = "linear") -> Tensor:
    require(type in ("linear", "l", "constant", "c"), "the trend's type must be 'linear' or 'constant'")
    data = np.moveaxis(as_stand_in(data), axis, -1)
    result = data - data.mean(-1, keepdims=True)
    if type.startswith("l"):
        times = as_stand_in(symbolic.arange(data.shape[-1])).astype(result.real.dtype)
        times = times - times.mean()
        result = result - times * (result @ times)[..., None] / np.maximum(times @ times, 0.5)
    return np.moveaxis(result, -1, axis)
