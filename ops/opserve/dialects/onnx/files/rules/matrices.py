"""Products, and eliminations that are unrolled column by column, in float64 as NumPy's are."""

from typing import Any

from opserve.dialects.onnx.files.lowering import emit, exports, no_form
from opserve.dialects.onnx.files.rules.dtypes import computed
from opserve.dialects.onnx.files.rules.reductions import along
from opserve.operators.shapes import broadcast, maximum, minimum
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np

_MOST_COLUMNS = 64


@exports("np::matmul")
def matmul(lhs: Tensor, rhs: Tensor, *, outputs: Any) -> Tensor:
    """A vector goes in as a matrix: ONNX Runtime fuses a Transpose wrongly into a product with one."""
    matrices = lhs[None] if lhs.ndim == 1 else lhs, rhs[:, None] if rhs.ndim == 1 else rhs
    result = computed("MatMul", *(x.astype(outputs[0].dtype, copy=False) for x in matrices))
    added = [axis for axis, x in ((-2, lhs), (-1, rhs)) if x.ndim == 1]
    return result.squeeze(added) if added else result


@exports("np::convolve")
def convolve(lhs: Tensor, rhs: Tensor, *, mode: str) -> Tensor:
    shorter, longer = minimum(lhs.size, rhs.size), maximum(lhs.size, rhs.size)
    swaps = isinstance(lhs.size, int) and (shorter == lhs.size or not isinstance(rhs.size, int))
    signal, taps = (rhs, lhs) if swaps else (lhs, rhs)
    margin = np.zeros(taps.size - 1, signal.dtype)
    padded, count = np.concatenate([margin, signal, margin]), signal.size + taps.size - 1
    if signal.dtype == "float32" and isinstance(taps.size, int):
        full = emit("Conv", padded[None, None], taps[None, None, ::-1])[0, 0]
    else:
        full = padded[np.arange(count)[:, None] + np.arange(taps.size)] @ taps[::-1]
    return full if mode == "full" else full[shorter - 1 : longer]


def _columns(data: Tensor) -> range:
    if not 0 < int(data.shape[-1]) <= _MOST_COLUMNS:
        no_form(f"ONNX has no such operator, and it is spelled out only for 1 to {_MOST_COLUMNS} columns")
    return range(data.shape[-1])


def _eliminated(rows: Tensor, columns: range) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan with partial pivoting. Gives the columns that are left, and the determinant's factors."""
    rows, places, factors = rows.astype(float, copy=False), np.array(columns)[:, None], []
    for column in columns:
        best = emit("ArgMax", abs(rows[..., column:, :1]), axis=rows.ndim - 2) + column
        chosen = along(rows, np.broadcast_to(best, (*best.shape[:-1], rows.shape[-1])), rows.ndim - 2)
        rows, pivot = np.where(places == best, rows[..., column : column + 1, :], rows), chosen[..., :1]
        scaled = chosen[..., 1:] / pivot
        rows = np.where(places == column, scaled, rows[..., 1:] - rows[..., :1] * scaled)
        factors.append(np.where(best == column, pivot, -pivot))
    return rows, np.concatenate(factors, -1)[..., 0, :]


@exports("np::solve")
def solve(data: Tensor, right: Tensor) -> Tensor:
    """A singular matrix gives infinities or NaN, since a model can't refuse it."""
    batch = broadcast(data.shape[:-2], right.shape[:-2])
    sides = [np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (data, right)]
    return _eliminated(np.concatenate(sides, -1), _columns(data))[0]


@exports("np::solve_triangular")
def solve_triangular(data: Tensor, right: Tensor, *, lower: bool) -> Tensor:
    return solve(np.tril(data) if lower else np.triu(data), right)


def _factors(data: Tensor) -> Tensor:
    """Of the determinant. Those after a 0 have been divided by it."""
    factors = _eliminated(np.concatenate([data, data[..., :1]], -1), _columns(data))[1]
    return np.where((factors == 0).any(-1, keepdims=True), 0, factors)


@exports("np::det")
def det(data: Tensor) -> Tensor:
    return emit("Det", data) if data.dtype == "float32" else _factors(data).prod(-1)


@exports("np::slogdet")
def slogdet(data: Tensor) -> list[Tensor]:
    factors = _factors(data)
    return [np.sign(factors).prod(-1), np.log(abs(factors)).sum(-1)]


@exports("np::cholesky")
def cholesky(data: Tensor) -> Tensor:
    rest, found, places = data.astype(float, copy=False), [], np.array(_columns(data))[:, None]
    for column in _columns(data):
        root = np.sqrt(rest[..., column : column + 1, :1])
        found.append(np.where(places >= column, rest[..., :1] / root, 0))
        rest = rest[..., 1:] - found[-1] * found[-1][..., column + 1 :, :].mT
    return np.concatenate(found, -1)
