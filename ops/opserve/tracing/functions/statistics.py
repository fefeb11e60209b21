"""Averages, quantiles, covariances and histograms."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opserve.expr.nodes import PrimExpr
from opserve.operators.shapes import merge, require, require_rank
from opserve.tracing.decisions import is_exactly
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.creation import full, linspace
from opserve.tracing.functions.elements import result_type
from opserve.tracing.functions.ordering import searchsorted
from opserve.tracing.functions.reductions import count_of
from opserve.tracing.functions.refusals import unless
from opserve.tracing.functions.taking import not_negative, take_along_axis
from opserve.tracing.functions.views import as_size, axes_of, broadcast_to, with_rank
from opserve.tracing.stand_in import apply, as_stand_in, is_number, is_traced
from opserve.tracing.trace import following, refuse


@implements(np.average)
def average(
    a: Tensor, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    a = as_stand_in(a)
    if weights is None:
        mean = a.mean(axis, keepdims=keepdims)
        total = as_stand_in(count_of(a, axis, keepdims)).astype(mean.dtype)
    else:
        weights = as_stand_in(weights)
        axes = axes_of(a, axis)
        wanted = a.shape if weights.ndim == a.ndim or axis is None else tuple(a.shape[x] for x in axes)
        require(
            merge(weights.shape, wanted) is not None, "the weights must have the shape of a, or of its axes"
        )
        if weights.ndim != a.ndim:
            others = [place for place in range(a.ndim) if place not in axes]
            weights = np.expand_dims(weights.transpose(np.argsort(axes)), others)
        weights = weights.astype(result_type(a, weights, float if a.dtype.kind in "biu" else 1.0))
        total = weights.sum(axis, keepdims=keepdims)
        total = unless(total == 0, total, "weights sum to zero, can't be normalized", ZeroDivisionError)
        mean = (a * weights).sum(axis, keepdims=keepdims) / total
    return (mean, broadcast_to(total, mean.shape)) if returned else mean


class _Ranked:
    """The elements along some axes, in order. NaN is left out, or else makes up its whole row."""

    def __init__(self, a: Tensor, axis: Any, keepdims: bool, skips_nan: bool) -> None:
        a = as_stand_in(a)
        axes = axes_of(a, axis)
        shape = [
            1 if place in axes else x for place, x in enumerate(a.shape) if keepdims or place not in axes
        ]
        size = count_of(a, axes, keepdims)
        if size == 0 and following():
            refuse("a median or quantile of no elements", "test for that first")
        require(size > 0, "a median or quantile needs at least one element")
        self.rows = np.sort(np.moveaxis(a, axes, range(-len(axes), 0)).reshape(*shape, size))
        self.last = as_stand_in(size - 1)
        if a.dtype.kind in "fc" and skips_nan:
            self.last = np.maximum(self.last - np.isnan(self.rows).sum(-1), 0)
        self._spreads_nan = a.dtype.kind in "fc" and not skips_nan

    def at(self, ranks: Tensor) -> Tensor:
        ranks = with_rank(not_negative(ranks)[..., None], self.rows.ndim)
        found = take_along_axis(with_rank(self.rows, ranks.ndim), ranks)[..., 0]
        return np.where(np.isnan(self.rows[..., -1]), np.nan, found) if self._spreads_nan else found


def _median(skips_nan: bool) -> Callable[..., Tensor]:
    def median(
        a: Tensor, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
    ) -> Tensor:
        ranked = _Ranked(a, axis, keepdims, skips_nan)
        low, high = ranked.at(ranked.last // 2), ranked.at((ranked.last + 1) // 2)
        return np.where(ranked.last % 2, np.stack([low, high]).mean(0), low)

    return median


_PICKS: dict[str, Any] = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def _quantile(whole: int, skips_nan: bool) -> Callable[..., Tensor]:
    def quantile(
        a: Tensor,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Tensor:
        if method not in (methods := ["linear", "midpoint", *_PICKS]):
            refuse(f"the method {method!r} of a quantile", f"it may be {', '.join(methods)}")
        if not is_traced(q) and not 0 <= np.min(q) <= np.max(q) <= whole:
            raise ValueError(f"q must be in the range [0, {whole}]")
        ranked = _Ranked(a, axis, keepdims, skips_nan)
        if ranked.rows.dtype.kind in "bc" and following():
            refuse(f"a quantile of {ranked.rows.dtype}", "use real numbers")
        shares = as_stand_in(q)[(..., *[None] * (ranked.rows.ndim - 1))]
        ranks = np.where((shares < 0) | (shares > whole), -1, shares / whole * ranked.last)
        if method in _PICKS or (method == "linear" and whole == 1 and shares.dtype.kind in "iu"):
            return ranked.at(_PICKS.get(method, np.floor)(ranks))
        dtype = result_type(ranked.rows, q if is_number(q) else shares / whole, 1.0)
        low, high = (ranked.at(end(ranks)) for end in (np.floor, np.ceil))
        part = np.where(method == "midpoint", 0.5, ranks - np.floor(ranks)).astype(dtype)
        span = high * 1.0 - low
        return np.where(part < 0.5, low + span * part, high - span * (1 - part))

    return quantile


implements(np.median)(_median(skips_nan=False))
implements(np.nanmedian)(_median(skips_nan=True))
implements(np.quantile)(_quantile(1, skips_nan=False))
implements(np.nanquantile)(_quantile(1, skips_nan=True))
implements(np.percentile)(_quantile(100, skips_nan=False))
implements(np.nanpercentile)(_quantile(100, skips_nan=True))


def _weights_like(ones: Tensor, weights: Any) -> Tensor:
    weights = as_stand_in(weights)
    if merge(weights.shape, ones.shape) is None:
        raise ValueError("there must be one weight for each sample")
    return unless(weights < 0, ones * weights, "weights cannot be negative")


@implements(np.cov)
def cov(
    m: Tensor,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Tensor:
    parts = [as_stand_in(x) for x in (m, y) if x is not None]
    for x in parts:
        require_rank(x.shape, "m and y", 0, 1, 2)
    turned = [not rowvar and x.ndim == 2 for x in parts]
    if y is not None and turned[1]:
        turned[1] = not is_exactly(parts[1].shape[0], 1)
    parts = [with_rank(x.T if turns else x, 2) for x, turns in zip(parts, turned, strict=True)]
    rows: Tensor = parts[0] if y is None else np.concatenate(parts)
    rows = rows.astype(dtype or result_type(rows, float))
    ones = full(rows.shape[1], 1, rows.real.dtype)
    frequencies, trust = (ones if x is None else _weights_like(ones, x) for x in (fweights, aweights))
    if fweights is not None:
        frequencies = unless(frequencies % 1 != 0, frequencies, "fweights must be integer", TypeError)
    weights, is_weighted = frequencies * trust, fweights is not None or aweights is not None
    mean, total = average(rows, 1, weights if is_weighted else None, returned=True, keepdims=True)
    share = 1 if aweights is None else (weights * trust).sum() / total.real
    freedom = total.real - (int(not bias) if ddof is None else ddof) * share
    gaps = rows - mean
    weighted = gaps * weights if is_weighted else gaps  # BLAS does half the work for a matrix by itself
    return (gaps @ weighted.T.conj() / np.maximum(freedom, 0)).squeeze()


@implements(np.corrcoef)
def corrcoef(x: Tensor, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    matrix = cov(x, y, rowvar, dtype=dtype)
    if not matrix.ndim:
        return matrix / matrix
    deviations = np.sqrt(np.diagonal(matrix).real)
    result = matrix / deviations[:, None] / deviations
    return result if result.dtype.kind == "c" else result.clip(-1, 1)


def _added_into(totals: Tensor, places: Tensor, weights: Any) -> Tensor:
    if weights is not None and merge(as_stand_in(weights).shape, places.shape) is None:
        raise ValueError("the weights must have the shape of the data")
    np.add.at(totals, places, 1 if weights is None else weights)
    return totals


@implements(np.bincount)
def bincount(x: Tensor, weights: Any = None, minlength: Any = 0) -> Tensor:
    if not is_traced(x):  # then the size is known
        length = np.bincount(x, minlength=minlength).size
        return _added_into(full(length, 0.0), as_stand_in(x), weights)
    x = as_stand_in(x)
    require_rank(x.shape, "x", 1)
    if x.dtype.kind not in "iub":
        raise TypeError(f"np.bincount counts integers, got {x.dtype}")
    places = unless(as_stand_in(minlength) < 0, x.astype("int64"), "minlength must not be negative")
    length = np.maximum(places.max(initial=-1) + 1, as_stand_in(minlength))
    bins = apply("np::count_to", np.where(places.min(initial=0) < 0, -1, length))  # which refuses that
    return _added_into(bins * (0 if weights is None else 0.0), places, weights)


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Tensor, bins: Any = 10, range: Any = None, weights: Any = None) -> Tensor:
    if isinstance(bins, str):
        refuse(f"bins={bins!r}", "give a number of bins, or their edges")
    if not isinstance(bins, PrimExpr) and (edges := as_stand_in(bins)).ndim:
        require_rank(edges.shape, "bins", 1)
        return unless(edges[:-1] > edges[1:], edges, "bins must increase monotonically")
    bins, a = as_size(bins), as_stand_in(a)
    require(bins > 0, f"the number of bins must be positive, got {bins}")
    if range is None:
        range = (0, 1) if a.size == 0 else (a.min(), a.max())
    low, high = range
    dtype, margin = (
        result_type(low, high, a, 1.0),
        as_stand_in(low == high).astype(result_type(low, high, 1.0)) / 2,
    )
    edges = linspace(low - margin, high + margin, bins + 1, dtype=dtype)
    edges = unless(~(np.isfinite(low) & np.isfinite(high)), edges, "the range is not finite")
    edges = unless(low > high, edges, "max must be larger than min in range")
    return unless(edges[:-1] >= edges[1:], edges, "too many bins for the data's range")


@implements(np.histogram)
def histogram(
    a: Tensor, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Tensor, Tensor]:
    a, edges = as_stand_in(a), histogram_bin_edges(a, bins, range)
    places = np.where(a == edges[-1], edges.size - 1, searchsorted(edges, a, "right"))
    totals = full(edges.size + 1, 0, int if weights is None else as_stand_in(weights).dtype)
    counts = _added_into(totals, places, weights)[1:-1]  # the two ends have what lies outside
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges
