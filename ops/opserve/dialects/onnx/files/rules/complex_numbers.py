"""Complex numbers, with which ONNX's operators don't compute, as their real and imaginary parts."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from opserve.base.specs import Spec
from opserve.dialects.onnx.files.lowering import COMPLEX, RULES, emit, exports, is_complex, no_form
from opserve.dialects.onnx.files.rules.core import shaped_like
from opserve.dialects.onnx.files.rules.elements import as_dtype
from opserve.operators.shapes import maximum
from opserve.primitives.elementwise import Elementwise
from opserve.primitives.fourier import TRIGONOMETRIC, at_ends
from opserve.program.form import Step
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np

_LINEAR = ("np::sum", "np::mean", "np::cumsum")


class _Pair(NamedTuple):
    real: Tensor
    imag: Tensor

    @classmethod
    def of(cls, written: Tensor) -> "_Pair":
        return cls(written[..., 0], written[..., 1])

    def written(self) -> Tensor:
        return np.stack(np.broadcast_arrays(*self), -1)


def _product(a: _Pair, b: _Pair, times: Any = np.multiply) -> _Pair:
    return _Pair(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


def _quotient(a: _Pair, b: _Pair) -> _Pair:
    size = np.hypot(*b)
    return _Pair(*(x / size for x in _product(a, _Pair(b.real / size, -b.imag / size))))


def _polar(size: Tensor, angle: Tensor) -> _Pair:
    return _Pair(size * np.cos(angle), size * np.sin(angle))


def _power(a: _Pair, b: _Pair) -> _Pair:
    size, angle = np.hypot(*a), np.arctan2(a.imag, a.real)
    turned = np.where(size == 0, 0, b.imag * np.log(size))
    return _polar(size**b.real * np.exp(-b.imag * angle), b.real * angle + turned)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "real": lambda a: a.real,
    "imag": lambda a: a.imag,
    "absolute": lambda a: np.hypot(*a),
    "conjugate": lambda a: _Pair(a.real, -a.imag),
    "negative": lambda a: _Pair(-a.real, -a.imag),
    "add": lambda a, b: _Pair(*map(np.add, a, b)),
    "subtract": lambda a, b: _Pair(*map(np.subtract, a, b)),
    "multiply": _product,
    "square": lambda a: _product(a, a),
    "divide": _quotient,
    "power": _power,
    "matmul": lambda a, b: _product(a, b, np.matmul),
    "exp": lambda a: _polar(np.exp(a.real), a.imag),
    "log": lambda a: _Pair(np.log(np.hypot(*a)), np.arctan2(a.imag, a.real)),
    "equal": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "not_equal": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "where": lambda c, a, b: _Pair(*(np.where(np.logical_or(*c), *xs) for xs in zip(a, b, strict=True))),
}


def _transform(name: str, data: Tensor, n: Any, axis: int, norm: str) -> Tensor:
    """Of data that has one or two parts along its last axis."""
    rows, is_inverse = np.moveaxis(data, axis % (data.ndim - 1), -2), name[0] == "i"
    lead, size = rows.shape[:-2], n // 2 + 1 if name == "irfft" else n
    rows = rows.reshape(math.prod(lead), *rows.shape[-2:])
    if rows.shape[1] != size:
        rows = np.pad(rows, [(0, 0), (0, maximum(size - rows.shape[1], 0)), (0, 0)])[:, :size]
    if name == "irfft":
        rows = np.concatenate([rows, rows[:, 1 : (n + 1) // 2][:, ::-1] * np.array([1, -1], rows.dtype)], 1)
    # ONNX Runtime's DFT loses digits in float32, and its inverse scales in float32 whatever the dtype.
    rows = rows.astype(float, copy=False)
    found = emit("DFT", rows[..., ::-1] if is_inverse else rows)  # along axis 1, in every operator set
    found = shaped_like(found, Spec((rows.shape[0], n, 2), rows.dtype))
    found = found[..., ::-1] if is_inverse else found
    if norm != ("forward" if is_inverse else "backward"):
        found = found / (np.sqrt(as_dtype(n, float)) if norm == "ortho" else as_dtype(n, float))
    found = found[:, : n // 2 + 1] if name == "rfft" else found
    found = np.moveaxis(found.reshape(*lead, *found.shape[1:]), -2, axis % (data.ndim - 1))
    return found[..., 0] if name == "irfft" else found


@exports("np::fftconvolve")
def fftconvolve(lhs: Tensor, rhs: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    full = {axis: lhs.shape[axis] + rhs.shape[axis] - 1 for axis in axes}
    sizes = [1 << (size - 1).bit_length() if type(size) is int else size for size in full.values()]
    there, back = (np.fft.fftn, np.fft.ifftn) if lhs.dtype.kind == "c" else (np.fft.rfftn, np.fft.irfftn)
    result = back(there(lhs, sizes, [*full]) * there(rhs, sizes, [*full]), sizes, [*full])
    return result[tuple(slice(full.get(axis)) for axis in range(lhs.ndim))]


@exports("np::trigonometric")
def trigonometric(data: Tensor, *, family: str, type: int, norm: str, orthogonalize: bool) -> Tensor:
    """A Fourier transform of the whole period, between two turns of phase."""
    (a, b, c, inputs, outputs), n = TRIGONOMETRIC[family, type], data.shape[-1]
    period, places = 2 * n + c, as_stand_in(np.arange(n))
    angle, dtype = -2j * math.pi / as_stand_in(period), np.result_type(data.dtype, 1j)
    before = at_ends(places, inputs, 0.5**0.5 if orthogonalize else 0.5) * np.exp(angle * b * places)
    after = at_ends(places, outputs, 0.5**0.5 if orthogonalize else 1) * np.exp(angle * a * (places + b))
    sums = np.fft.fft(data * before.astype(dtype), period, -1, norm)[..., :n] * (2 * after).astype(dtype)
    return sums.real if family == "dct" else -sums.imag


def on_parts(*inputs: Tensor, whole: Step) -> Tensor:
    call, (output, *_) = whole.call, whole.outputs
    op, name = call.operator.name, call.operator.name.removeprefix("np::")
    if name in ("fft", "ifft", "rfft", "irfft"):
        return _transform(name, inputs[0][..., None] if name == "rfft" else inputs[0], **call.kwargs)
    if name == "fftconvolve":
        lhs, rhs = (x[..., 0] + 1j * x[..., 1] for x in inputs)
        result = fftconvolve(lhs, rhs, axes=call.kwargs["axes"])
        return _Pair(result.real, result.imag).written()
    given = [_Pair.of(x) if is_complex(like) else x for x, like in zip(inputs, whole.reads, strict=True)]
    if (call.traits.moves or op in _LINEAR) and call.kwargs.get("combine", "set") in ("set", "add"):
        sides = ([x[side] if isinstance(x, _Pair) else x for x in given] for side in (0, 1))
        return _Pair(*(apply(op, *side, **call.kwargs) for side in sides)).written()
    widest = np.result_type(*(x.dtype for x in (*whole.reads, output) if is_complex(x)))
    operands = call.own.operands(call.env, given) if isinstance(call.own, Elementwise) else given
    pairs = [_as_pair(x, np.zeros((), widest).real.dtype) for x in operands]
    if name == "cast" and is_complex(output):
        return pairs[0].written()
    if name == "cast":
        return np.logical_or(*pairs[0]) if output.dtype == bool else pairs[0].real
    if name not in _FUNCTIONS or op == name:
        no_form(f"ONNX has no {name} of complex numbers")
    result = _FUNCTIONS[name](*pairs)
    return result.written() if isinstance(result, _Pair) else result


def _as_pair(operand: Any, dtype: Any) -> _Pair:
    if isinstance(operand, _Pair | complex):
        return _Pair(as_dtype(operand.real, dtype), as_dtype(operand.imag, dtype))
    return _Pair(as_dtype(operand, dtype), np.zeros_like(as_dtype(operand, dtype)))


RULES[COMPLEX] = on_parts
