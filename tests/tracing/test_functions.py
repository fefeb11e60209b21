"""NumPy's functions, each held to NumPy on every route."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import logsumexp

import opserve
from opserve.primitives.ranking import stable_order
from opserve.tracing.stand_in import FUNCTIONS
from tests.tracing.compare import assert_gradients, check, check_by_value, floats, traced

X, Y = floats(5, 4, low=-2, high=2), floats(5, 4, seed=1)
N = np.random.default_rng(0).integers(0, 4, (5, 4), "int32")


def changed(x, change):
    change(copy := x.copy())
    return copy


def gaps(x, n):
    return np.where(n == 3, np.nan, x)


def extremes(x):
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, 4, 1 - 2**-24, -(2**30) + 64], "float32")
    return np.concatenate([x[0], special])


# Of two floating arrays and one of integers, whose results' shapes follow from theirs.
CASES = {
    "clip": lambda x, y, n: (
        np.clip(x, -1, 1),
        x.clip(max=y),
        np.clip(n, 0.5, 2),
        n.astype("u1").clip(-1, 2),
    ),
    "round": lambda x, y, n: (np.round(x), x.round(2), np.around(n * 7, -1), n.round(), np.fix(x)),
    "cumsum": lambda x, y, n: (np.cumsum(x), x.cumsum(0), n.cumsum(-1), (x > 0).cumsum(dtype="float32")),
    "cumprod": lambda x, y, n: (np.cumprod(x * n, 0), y.cumprod(), np.cumprod(x + 1j * y, 1)),
    "argmax": lambda x, y, n: (np.argmax(x), n.argmax(0), np.argmin(x, -1), x.argmin(keepdims=True)),
    "sort": lambda x, y, n: (np.sort(x), np.sort(x, None), np.argsort(n, 0, kind="stable"), y.argsort()),
    "take": lambda x, y, n: (
        np.take(x, n),
        x.take([0, -1], 1),
        x.take(n * 3, 0, mode="wrap"),
        x.take(9, 0, mode="clip"),
    ),
    "take_along_axis": lambda x, y, n: (np.take_along_axis(x, n, 1), np.take_along_axis(x, n[:1], 0)),
    "put_along_axis": lambda x, y, n: (np.put_along_axis(z := x.copy(), n[:, :1], y[:, :1], 1), z)[1],
    "pad": lambda x, y, n: (
        np.pad(x, 1),
        np.pad(n, ((0, 2), (1, 0)), constant_values=(7, 8)),
        np.pad(x, (1, 2), constant_values=y[0, 0]),
    ),
    "pad by position": lambda x, y, n: [
        np.pad(x, ((2, 12), (9, 0)), mode) for mode in ("edge", "wrap", "reflect", "symmetric")
    ],
    "tile": lambda x, y, n: (np.tile(x, 2), np.tile(x, (2, 1, 3)), np.tile(x[0], (x.shape[0], 1))),
    "repeat": lambda x, y, n: (np.repeat(x, 2), x.repeat(3, 0), np.repeat(x, [1, 0, 2, 3], axis=1)),
    "flip": lambda x, y, n: (np.flip(x), np.fliplr(x), np.flipud(x), *(np.rot90(x, k) for k in range(4))),
    "split": lambda x, y, n: (
        *np.split(x, 2, 1),
        *np.split(x, [1, -1]),
        *np.array_split(x, 3),
        *np.hsplit(x, 4),
    ),
    "tril": lambda x, y, n: (np.tril(x), np.triu(x, 1), np.tril(n > 1, -1), np.triu(x[0])),
    "var": lambda x, y, n: (
        np.var(x),
        x.std(0, ddof=1),
        n.var(1, keepdims=True),
        np.std(x + 1j * y),
        x.var(0, where=n < 3),
    ),
    "eye": lambda x, y, n: (np.eye(len(x), k=1) @ x, np.identity(len(x), int), np.tri(len(x), 3, -1)),
    "linspace": lambda x, y, n: (
        np.linspace(0, 1, len(x)),
        np.linspace(x[0], y[0], 3, axis=1),
        *np.linspace(x[0, 0], 2, 4, False, True),
    ),
    "spaces": lambda x, y, n: (
        np.logspace(0, 1, len(x)),
        np.logspace(x[0], 2, 3, base=2),
        np.geomspace(1, 9, len(x)),
        np.geomspace(-y[0], -3, 3, False),
        np.linspace(0, 9, len(x), dtype=int),
    ),
    "windows": lambda x, y, n: (
        np.hanning(len(x)),
        np.hamming(len(x)),
        np.blackman(len(x)),
        np.indices(x.shape),
    ),
    "initial": lambda x, y, n: (
        x.sum(0, where=n > 0, initial=2),
        np.prod(x, where=n > 2),
        x.max(0, initial=1, where=n > 1),
        np.min(x[:0], initial=3),
        np.all(x > 0, 1, where=n > 1),
        x.mean(0, where=n < 3),
    ),
    "counts": lambda x, y, n: (
        np.ptp(x, 0),
        np.count_nonzero(n, 1),
        np.cumulative_sum(x, axis=0, include_initial=True),
        np.cumulative_prod(x[0]),
    ),
    "accumulate": lambda x, y, n: (
        np.maximum.accumulate(x),
        np.minimum.accumulate(n, 1),
        np.logaddexp.accumulate(x),
        np.add.accumulate(x, 1),
        np.logical_or.accumulate(x > 1),
        np.logaddexp.reduce(x),
        np.fmax.reduce(x),
    ),
    "average": lambda x, y, n: (
        np.average(x, weights=y),
        *np.average(n, 1, y[0], True),
        *np.average(x, 0, returned=True),
    ),
    "median": lambda x, y, n: (
        np.median(x),
        np.median(x, 0),
        np.median(n, 1, keepdims=True),
        np.nanmedian(gaps(x, n), 0),
    ),
    "quantile": lambda x, y, n: (
        np.quantile(x, 0.3),
        np.percentile(x, [25, 70], 0),
        np.quantile(n, [0.1, 1], 1, keepdims=True),
        np.quantile(x, y[0] / 2),
        np.quantile(n, 1),
    ),
    "quantile methods": lambda x, y, n: [
        np.percentile(n, 40, 0, method=m) for m in ("lower", "higher", "nearest", "midpoint")
    ],
    "nan quantile": lambda x, y, n: (
        np.nanquantile(gaps(x, n), 0.3),
        np.nanpercentile(gaps(x, n), [10, 80], 0),
    ),
    "nan sums": lambda x, y, n: [
        f(gaps(x, n), 0)
        for f in (np.nansum, np.nanprod, np.nancumsum, np.nancumprod, np.nanmean, np.nanvar, np.nanstd)
    ],
    "nan extremes": lambda x, y, n: [
        f(gaps(x, n), 0) for f in (np.nanmax, np.nanmin, np.nanargmax, np.nanargmin)
    ],
    "cov": lambda x, y, n: (
        np.cov(x),
        np.cov(x[0]),
        np.cov(x, y, rowvar=False, bias=True),
        np.cov(x, fweights=n[0] + 1, aweights=y[0]),
        np.corrcoef(x, rowvar=False),
        np.corrcoef(x[:, 0], y[:, 0]),
    ),
    "histogram": lambda x, y, n: (
        *np.histogram(x, 3),
        *np.histogram(x, 4, (-1, 1), weights=y),
        *np.histogram(n, [0, 1, 3], density=True),
        np.histogram_bin_edges(n * 0),
        np.bincount([0, 2, 2, 1], x[0]),
    ),
    "search": lambda x, y, n: (
        np.searchsorted(np.sort(x[:, 0]), y),
        np.searchsorted([0, 1, 2], n, "right"),
        np.digitize(n, [0, 1, 2.5]),
        np.digitize(n, [2, 1], True),
        np.isin(n, [1, 3]),
        np.isin(n, n[0], invert=True),
    ),
    "partition": lambda x, y, n: (
        np.partition(x, 2)[:, 2],
        np.argpartition(x, -2, 0)[-2],
        changed(x, lambda z: z.sort(0)),
        np.lexsort((x[:, 0], n[:, 0])),
        *np.unravel_index(x.argmax(), x.shape),
    ),
    "close": lambda x, y, n: (
        np.isclose(x, y, atol=1),
        np.allclose(x, x + 1e-9),
        np.array_equal(n, n + 0),
        np.array_equal(n[0], n[0, :2]),
    ),
    "diff": lambda x, y, n: (
        np.diff(x),
        np.diff(x, 2, 0),
        np.diff(n > 1),
        np.diff(x, prepend=0, append=y),
        np.ediff1d(x, 1, [2, 3]),
        np.unwrap(x * 4, axis=0),
        np.unwrap(n * 2, period=5),
    ),
    "gradient": lambda x, y, n: (
        *np.gradient(x),
        *np.gradient(n, 0.5, y[0].cumsum(dtype=float), edge_order=2),
        np.gradient(x, y[0, 0], axis=0),
    ),
    "trapezoid": lambda x, y, n: (
        np.trapezoid(x),
        np.trapezoid(x, y[:, 0], axis=0),
        np.trapezoid(n, y),
        np.trapezoid(x, dx=0.1),
    ),
    "interp": lambda x, y, n: (
        np.interp(x * 3, y[:, 0].cumsum(dtype=float), x[:, 1]),
        np.interp(n, [1, 2], y[0, :2], -1, y[1, 1]),
        np.interp(x, y[0], x[0], period=1.5),
        np.interp(0.5, [0], x[0, :1]),
    ),
    "polynomials": lambda x, y, n: (
        np.polyval([1, -2, 3], x),
        np.polyval(y[0], x),
        np.vander(x[:, 0], 3),
        np.vander(n[0], increasing=True),
        np.polynomial.polynomial.polyval(x, [1, 2]),
    ),
    "diagonal": lambda x, y, n: (
        np.diagonal(x),
        x.diagonal(-2),
        np.trace(x, 1),
        n.trace(),
        np.diag(x, 9),
        np.diag(x[:, 0], -1),
        np.diagflat(x[:2]),
        np.linalg.trace(x[None]),
        np.linalg.diagonal(x[None]),
        changed(x, lambda z: np.fill_diagonal(z, y[0, :3])),
    ),
    "sliding": lambda x, y, n: (sliding_window_view(x, 3, 0), sliding_window_view(x, (2, 3))),
    "join": lambda x, y, n: (
        np.hstack([x, n]),
        np.hstack([x[0], 1]),
        np.vstack([x, y[0]]),
        np.dstack([x, y]),
        np.column_stack([x[:, 0], y]),
        np.block([[x, y], [np.ones((2, 8))]]),
        np.append(x, 1),
    ),
    "insert": lambda x, y, n: (
        np.insert(x, 1, y[0], 0),
        np.insert(x, -1, 7, 1),
        np.insert(x[0], [0, 2], y[0, :2]),
        np.insert(x, [1], y[:, :2], 1),
        np.delete(x, -2, 0),
        np.delete(x, [0, 2], 1),
        np.resize(x, (3, 9)),
    ),
    "unstack": lambda x, y, n: (*np.unstack(x, axis=1), *np.vsplit(x, [2]), *np.dsplit(x[None], 2)),
    "roll": lambda x, y, n: (
        np.roll(x, 1),
        np.roll(x, -7, 0),
        np.roll(x, (1, 2), (0, 1)),
        np.roll(x, n[0, 0], 1),
    ),
    "pad by statistics": lambda x, y, n: [np.pad(x, (1, 2), mode) for mode in ("maximum", "mean", "median")],
    "ranks": lambda x, y, n: (
        *np.atleast_1d(x[0, 0], x),
        np.atleast_2d(x[0]),
        np.atleast_3d(x[0]),
        np.rollaxis(x[None], 2),
        np.rollaxis(x[None], 0, 3),
        np.matrix_transpose(x),
    ),
    "meshgrid": lambda x, y, n: (
        *np.meshgrid(x[:, 0], y[0]),
        *np.meshgrid(x[0], n[:, 0], [1, 2], indexing="ij", sparse=True),
    ),
    "put": lambda x, y, n: [
        changed(x, change)
        for change in (
            lambda z: np.put(z, [0, -1, 7], y[0, :2]),
            lambda z: np.putmask(z, n > 1, y[0, :3]),
            lambda z: np.place(z, n > 1, y[0]),
            lambda z: np.copyto(z, y[0], where=n > 1),
            lambda z: z[1].fill(y[0, 0]),
        )
    ],
    "choose": lambda x, y, n: (
        np.choose(n, [x, y, 0, y[0]]),
        n.choose([x, y], mode="wrap"),
        np.select([x > 1, n > 1], [y, x * x], -1),
        np.compress([True, False, True], x, 1),
    ),
    "piecewise": lambda x, y, n: np.piecewise(x, [x < -1, x > 1], [np.sin, 3, lambda t: t * t]),
    "apply_along_axis": lambda x, y, n: (
        np.apply_along_axis(np.ptp, 0, x),
        np.apply_along_axis(lambda t: np.outer(t, t[:2]), 0, x),
    ),
    "parts": lambda x, y, n: (
        *np.modf(x),
        *np.frexp(x * 9),
        *divmod(x, y),
        *np.divmod(n, 3),
        np.i0(x),
        np.angle(x + 1j * y, True),
        (x + 1j).conj(),
        np.isreal(x + 1j * n),
        np.iscomplex(x),
    ),
    "views": lambda x, y, n: [
        changed(x, change)
        for change in (
            lambda z: np.flip(z)[0].fill(1),
            lambda z: np.split(z, 2, 1)[1].fill(2),
            lambda z: np.roll(z, 0, 0).fill(3),
            lambda z: np.tile(z, 1).fill(4),
            lambda z: np.rot90(z)[0].fill(5),
            lambda z: np.pad(z, 0).fill(6),
        )
    ],
    "softmax": lambda x, y, n: (
        scipy.special.softmax(x, -1),
        scipy.special.log_softmax(x),
        logsumexp(x, 0),
        logsumexp(x, 1, y, keepdims=True),
    ),
}

# The same, with results whose sizes depend on the values.
RAGGED = {
    "triangles": lambda x, y, n: (
        x[np.tril_indices_from(x)],
        x[np.triu_indices_from(x, 1)],
        x[np.tril_indices(len(x), -1, 4)],
        x[np.triu_indices(len(x), 0, 4)],
    ),
    "single boolean": lambda x, y, n: (
        x[x.sum() > 0],
        x[x.sum() < 0],
        changed(x, lambda z: z.__setitem__(y.min() > 0, y)),
        (x > 0) ** 2,
    ),
    "unique": lambda x, y, n: (
        np.unique(x),
        *np.unique(n, True, True, True),
        *np.unique(n % 2, True, True, True, 0),
    ),
    "nonzero": lambda x, y, n: (
        np.argwhere(n),
        np.flatnonzero(x > 0),
        np.extract(n, x),
        x.compress(x[:, 0] > 0, 0),
        np.delete(x, n[0, :2], 0),
    ),
    "counts by values": lambda x, y, n: (
        np.bincount(n[0]),
        np.bincount(n.ravel(), x.ravel(), 6),
        np.repeat(x, n[:, 0], 0),
    ),
}


@pytest.mark.parametrize("name", CASES | RAGGED)
def test_function(name):
    check((CASES | RAGGED)[name], X, Y, N, unknown_shapes=name in RAGGED)


def test_infinities_and_nan():
    def function(x):
        x = extremes(x)
        tests = np.isposinf(x), np.isneginf(x), np.isclose(x, x), np.isin(x, x), x.argmax(), np.sort(x)
        return (
            *tests,
            *np.modf(x),
            *np.frexp(x),
            np.nan_to_num(x, posinf=9, neginf=-9),
            np.median(x),
            np.unique(np.tile(x, 2)),
        )

    check(function, X, gradient=False, unknown_shapes=True)


def test_every_function_of_these_families_has_a_case():
    families = {"calculus", "diagonals", "missing", "ordering", "rounding", "shaping", "statistics", "taking"}
    names = {x.__name__ for x, ours in FUNCTIONS.items() if ours.__module__.rpartition(".")[2] in families}
    assert len(names) > 90
    assert names <= set(re.findall(r"(?:np\.| )(\w+)[(,)]", Path(__file__).read_text())) | {
        "sliding_window_view"
    }


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.pad(x, -1), "negative"),
        (lambda x: np.split(x, 3), "multiple of 3"),
        (lambda x: np.quantile(x, x.max()), "indices"),
        (lambda x: np.bincount(x[0].astype(int) - 5, minlength=9), "indices"),
        (lambda x: np.repeat(x, (x[:, 0] * 0).astype(int) - 1, 0), "negative"),
        (lambda x: np.nanargmax(x * np.nan), "indices"),
        (lambda x: x.diagonal().fill(0), "read-only"),
    ],
)
def test_bad_input(function, message):
    with pytest.raises(opserve.OpserveError, match=message):
        opserve.compile(traced(function))(x0=X)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: np.pad(x, 1, "linear_ramp"), "may be constant"),
        (lambda x: np.quantile(x, 0.5, method="hazen"), "may be linear"),
        (lambda x: np.histogram(x, "auto")[0], "number of bins"),
        (lambda x: changed(x.astype(int), lambda z: np.add.at(z, [0], 0.5)), "rounds each step"),
        (lambda x: changed(x, lambda z: z.T[0].ravel().fill(0)), "may or may not share memory"),
    ],
)
def test_what_has_no_trace_runs_by_value(function, reason):
    check_by_value(function, X, reason=reason, gradient=False)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_long_sorts_are_stable(dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(-40, 40, (50, 70)).astype(dtype)
    if x.dtype.kind == "f":
        x *= 1 + rng.integers(0, 3, x.shape) * np.finfo(dtype).eps
        x[::3, ::5], x[1::7, 1::3], x[2::9] = np.nan, -np.nan, rng.choice([0, -0.0, np.inf, -np.inf], 70)
    else:
        x[0, :2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    for data in x, x[1:], abs(x[1:]), np.sort(x, None).reshape(x.shape)[:40]:
        for axis in 0, 1:
            np.testing.assert_array_equal(stable_order(data, axis), data.argsort(axis, kind="stable"))


def test_whole_partitions_have_gradients():
    def parted(x):
        return np.partition(x, 100), x[np.argpartition(x, (3, -2))]

    assert_gradients(opserve.compile(traced(parted, 1, 2)), parted, [floats(300, dtype="float64")], step=1e-8)
