"""Loops in machine code: NumPy's results and errors, their derivatives and rows, and ways to stop them."""

import itertools
import math
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from onnx import TensorProto, helper
from scipy import linalg, special

import opserve
from opserve.base.limits import limits
from opserve.execution.runner import Runner
from opserve.kernels.cpu.nests import function as emitting
from opserve.runtime import native
from tests.tracing.compare import several

serial = itertools.count()
TURNS = 300  # too many to unroll


@pytest.fixture
def made(monkeypatch):
    """The native functions that are compiled. None may fail and be run again by value."""
    found, compile_one = [], native.Native.__init__

    def noting(self, *arguments, **options):
        compile_one(self, *arguments, **options)
        found.append(self)

    def no_second_try(self, error, *_):
        raise error

    monkeypatch.setattr(native.Native, "__init__", noting)
    monkeypatch.setattr(Runner, "again", no_second_try)
    return found


def compiled(function, threads=1, **kwargs):
    operator = opserve.op(function, name=f"native{next(serial)}", trace=True)
    return opserve.compile(operator, kwargs=kwargs, threads=threads)


def left_to_python(made):
    assert made, "nothing was native"
    return [x.step.op for one in made for x in one.requests if hasattr(x, "step")]


def random(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape)


def assert_gradient(function, *inputs):
    model, steps = compiled(function), [random(*x.shape, seed=1) * 1e-6 for x in inputs]
    value, grads = model.grad(*inputs)
    up, down = (function(*(x + h * dx for x, dx in zip(inputs, steps, strict=True))) for h in (1, -1))
    assert value == pytest.approx(function(*inputs), rel=1e-10)
    assert sum(map(np.vdot, several(grads), steps)) == pytest.approx((up - down) / 2, rel=1e-5)


EDGES = {
    "f": [0.0, -0.0, 1.5, -2.0, 3.0, 1e30, np.inf, -np.inf, np.nan],
    "i": [0, 1, -1, 2, -7, 63, 64, "min", "max"],
    "u": [0, 1, 2, 7, 64, "max"],
    "c": [0, 1 + 2j, -3j, -1.5, 0.5 - 0.25j],
}
BINARY = {
    "f": "add subtract multiply divide floor_divide remainder fmod power maximum minimum fmax fmin less "
    "not_equal copysign hypot arctan2 logaddexp logical_xor",
    "i": "add subtract multiply divide floor_divide remainder maximum greater_equal left_shift right_shift "
    "bitwise_xor",
    "c": "add multiply equal",
}


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "int8", "uint32", "complex128"])
def test_arithmetic_at_the_edges_is_numpys(dtype, made):
    kind = np.dtype(dtype).kind
    values = [getattr(np.iinfo(dtype), x) if isinstance(x, str) else x for x in EDGES[kind]]
    xs, ys = (np.tile(x.ravel(), 4) for x in np.meshgrid(*[np.array(values, dtype)] * 2))
    ufuncs = tuple(getattr(np, name) for name in BINARY[kind.replace("u", "i")].split())

    def pairs(xs, ys):
        results = np.zeros((len(xs), len(ufuncs)), complex if kind == "c" else float)
        for at in range(len(xs)):
            for place, ufunc in enumerate(ufuncs):
                value = ufunc(xs[at], ys[at])
                results[at, place] = value % 127 if value.dtype.kind in "iu" else value
        return results

    with np.errstate(all="ignore"):
        want = pairs(xs, ys)
    np.testing.assert_allclose(
        compiled(pairs)(xs, ys), want, rtol=4 * np.finfo(np.result_type(dtype, "f")).eps
    )
    assert not left_to_python(made)


@pytest.mark.parametrize("dtype", ["complex128", "complex64"])
def test_complex_functions_are_numpys_on_their_cuts_and_in_lanes(dtype, made):
    ufuncs = np.sqrt, np.log, np.sin, np.tan, np.cosh, np.arcsin, np.arccos, np.arctan

    def each(xs, ys):
        return np.array([[x**y, *(ufunc(x) for ufunc in ufuncs)] for x, y in zip(xs, ys, strict=True)])

    values = np.array([*EDGES["c"], complex(-1.5, -0.0), 2], dtype)
    xs, ys = (np.tile(x.ravel(), 10) for x in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        want, model = each(xs, ys), compiled(each)
    for got in model(xs, ys), *model.map(np.stack([xs] * 3), ys, shared=["ys"]):
        np.testing.assert_allclose(got, want, rtol=16 * np.finfo(dtype).eps)
    assert not left_to_python(made)


def filtered(move, readings):
    mean, cov, total = np.zeros(3), np.eye(3), 0.0
    for reading in readings:
        mean, cov = move @ mean / 4, move @ cov @ move.T / 16 + np.eye(3)
        gain = cov @ np.linalg.inv(cov + np.eye(3))
        total += np.linalg.slogdet(cov)[1] + np.linalg.solve(np.linalg.cholesky(cov), reading - mean).sum()
        mean, cov = mean + gain @ (reading - mean), cov - gain @ cov
    return total


def test_solves_and_factors_call_lapack(made):
    move, readings = random(3, 3), random(TURNS, 3)
    assert compiled(filtered)(move, readings) == pytest.approx(filtered(move, readings), rel=1e-12)
    assert not left_to_python(made) and {"dgetrf", "dpotrf"} <= made[0].routines.keys()
    assert_gradient(filtered, move, readings)


@pytest.mark.parametrize("factor", [np.linalg.cholesky, lambda x: np.linalg.qr(x)[1]])
@pytest.mark.parametrize("shape", [(40, 40), (2, 33, 33)])
def test_large_factors_have_gradients_by_substitution(factor, shape):
    def weighted(x):
        return np.sum(np.sin(factor(x @ x.mT + 30 * np.eye(shape[-1]))))

    assert_gradient(weighted, random(*shape) - 1)


def in_turns(step):
    def function(xs):
        total = step(xs[0])
        for x in xs:
            total = total * 0.5 + step(x)
        return total

    return function


def product_of(left, values, right):
    count = values.shape[-1]
    return (left[..., :count] * np.sqrt(values)[..., None, :]) @ right[..., :count, :]


def root_of(values, vectors):
    return product_of(vectors, values + 9, vectors.conj().mT)


GUFUNCS = {
    "fft": lambda x: np.fft.fft(x) + np.fft.ifft(x, norm="forward") + np.fft.fft(x, axis=0, norm="ortho"),
    "padded": lambda x: np.fft.fft(x, 9, norm="forward")[..., :3] + np.fft.ifft(x, 3),
    "real": lambda x: np.fft.rfft(x.real, 6) + np.fft.rfft(x.real, 7) + np.fft.irfft(x, 5)[..., :4],
    "planes": lambda x: np.fft.irfft2(np.fft.rfft2(x.real) ** 2, x.shape[-2:]),
    "eigh": lambda x: (
        root_of(*np.linalg.eigh(x[..., :3, :3])) - root_of(*np.linalg.eigh(x[..., :3, :3], "U")) / 2
    ),
    "eigvalsh": lambda x: np.linalg.eigvalsh(x[..., :3, :3]) + 2 * np.linalg.eigvalsh(x[..., :3, :3], "U"),
    "eigvals": lambda x: abs(np.linalg.eigvals(x[..., :3, :3] + 0j)).max(-1),
    "svd": lambda x: product_of(*np.linalg.svd(x)) + product_of(*np.linalg.svd(x * x, full_matrices=False)),
    "svdvals": np.linalg.svdvals,
    "qr": lambda x: (factors := np.linalg.qr(x)).Q @ (factors.R * factors.R),
    "lstsq": lambda x: np.linalg.lstsq(a := x.reshape(-1, x.shape[-1]), a[:, :2] ** 2)[0],
}


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float64", (5, 3)), ("float64", (2, 3, 40)), ("float32", (4, 4)), ("complex128", (2, 6, 3))],
)
@pytest.mark.parametrize("name", GUFUNCS)
def test_transforms_and_decompositions_call_numpys_own_loops(name, dtype, shape, made, monkeypatch):
    xs, function = random(TURNS, *shape).astype(dtype), in_turns(GUFUNCS[name])
    xs = xs + 1j * random(TURNS, *shape, seed=1) if xs.dtype.kind == "c" else xs
    with monkeypatch.context() as patch:
        patch.delattr(native._Workspace, "_delegate")
        got, want = compiled(function)(xs), function(xs)
    assert made
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want, rtol=0, atol=100 * np.finfo(dtype).eps * abs(want).max())
    if shape == (5, 3):
        assert_gradient(lambda xs: abs(function(xs)).sum(), xs)


@pytest.mark.parametrize("name", ["svdvals", "eigvals", "lstsq"])
def test_a_decomposition_of_nan_is_numpys_error(name):
    xs, function = random(TURNS, 4, 4), in_turns(GUFUNCS[name])
    xs[TURNS // 2, 0, 0] = np.nan
    with pytest.raises(np.linalg.LinAlgError) as numpys:
        function(xs)
    with pytest.raises(opserve.OpserveError, match=str(numpys.value)):
        compiled(function)(xs)


def test_decompositions_and_transforms_of_windows_that_grow_from_nothing(made):
    def function(x):
        total = 0.0
        for count in range(TURNS):
            total += np.linalg.svdvals(x[: count % 7]).sum() + abs(np.fft.rfft(x[: count % 7 + 1, 0])).sum()
        return total

    assert_gradient(function, random(7, 3))


def test_determinants_have_their_signs(made):
    def signed(matrices):
        return np.array([np.linalg.det(x) + np.linalg.slogdet(x)[0] for x in matrices])

    matrices = random(TURNS, 4, 4) - 1
    np.testing.assert_allclose(compiled(signed)(matrices), signed(matrices), rtol=1e-10)
    assert not left_to_python(made)


def test_large_products_call_blas(made):
    def powered(weights, state):
        for _ in range(TURNS):
            state = np.tanh(state @ weights / 30)
        return state.sum()

    assert_gradient(powered, random(40, 40), random(33, 40))
    assert not left_to_python(made) and "dgemm" in made[0].routines


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "uint8"])
@pytest.mark.parametrize("shape, axis", [((3,), 0), ((40,), 0), ((5, 7), 0), ((5, 7), -1), ((200,), 0)])
def test_sorts_and_searches_are_numpys(dtype, shape, axis, made, monkeypatch):
    def ordered(blocks):
        rows = []
        for block in blocks:
            table = np.sort(block.ravel()[1:])
            places = [np.searchsorted(table, block, side) for side in ("left", "right")]
            rows.append(np.stack([np.sort(block, axis), np.argsort(block, axis, stable=True), *places]))
        return np.array(rows)

    asked, delegate = [], native._Workspace._delegate
    monkeypatch.setattr(native._Workspace, "_delegate", lambda *x: asked.append(x) or delegate(*x))
    edges = EDGES["f"] if dtype[0] == "f" else [0, 1, 2, 127, 128, 255]
    blocks = np.random.default_rng(0).choice(edges, (TURNS, *shape)).astype(dtype)
    np.testing.assert_array_equal(compiled(ordered)(blocks), ordered(blocks))
    assert made and bool(asked) == (shape == (200,))


def test_tables_medians_and_masks_in_a_loop_have_gradients(made):
    def driven(forcing, field):
        level, field = 0.5, field.copy()
        for at in range(9, len(forcing)):
            level = np.interp(level, np.linspace(0, 2, len(forcing)), forcing) / 200 + np.median(
                forcing[at - 9 : at]
            )
            field[field > level] *= 0.999
        return level + field.sum()

    assert_gradient(driven, random(TURNS), random(6, 7, seed=2))
    assert {*left_to_python(made)} <= {"np::sort", "np::argsort"}  # for long rows


STEPS = {
    "special functions": lambda x: (
        special.gammaln(x) + special.xlogy(x, 2.0) + special.j0(x) + special.ndtri(x / 2)
    ),
    "sinc and heaviside": lambda x: np.sinc(x - x[0, 0]) + np.heaviside(x - x[0, 0], 0.5),
    "running sums": lambda x: x.cumsum(0) + x.cumprod(1) + np.maximum.accumulate(x),
    "powers of integers": lambda x: x * (np.arange(6) - 3) ** (x > 0).cumsum(1) / 30,
    "complex functions": lambda x: abs(
        np.sqrt(z := x - 1j * x.T) + np.log(z) * np.cos(z) + np.tanh(z) * z**1.5
    ),
    "windows": lambda x: (np.lib.stride_tricks.sliding_window_view(x, 3, 1) ** 2).sum(-1),
    "a full convolution": lambda x: np.convolve(x[0, :3], x.ravel()),
    "a valid convolution": lambda x: np.convolve(x.ravel(), x[0], "valid") + np.convolve(x[1], x[0], "valid"),
    "a triangular solve": lambda x: linalg.solve_triangular(x + 3 * np.eye(6), x[:, :2], lower=True),
    "an upper one": lambda x: linalg.solve_triangular(x + 3 * np.eye(6), x[0]),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_and_their_gradients_need_no_python(name, made):
    step = STEPS[name]

    def repeated(blocks):
        total = 0.0
        for block in blocks:
            result = step(block).ravel()
            total += np.sin(result / 9) @ np.linspace(1, 2, len(result))
        return total

    assert_gradient(repeated, random(4 * TURNS, 6, 6))
    assert not left_to_python(made)


def test_a_determinant_has_its_gradient_whether_or_not_it_is_zero(made):
    def volumes(matrices):
        return sum(np.linalg.det(x) for x in matrices)

    matrices = random(20 * TURNS, 3, 3)
    matrices[::7, 0] = 0
    assert_gradient(volumes, matrices)
    assert "np::det::backward" not in left_to_python(made)


@pytest.mark.parametrize("step", [np.corrcoef, lambda x, y: np.fft.ifft(np.fft.fft(x) * y).real])
def test_slices_whose_lengths_agree_only_at_run_time_have_gradients(step):
    def lagged(x):
        total = 0.0
        for lag in range(TURNS):
            total += step(x[lag:], x[: len(x) - lag]).sum()
        return total

    assert_gradient(lagged, random(2 * TURNS))


def triangular(matrix):
    lower = np.eye(len(matrix))
    for j in range(len(matrix)):
        for i in range(j + 1, len(matrix)):
            lower[i, j] = (matrix[i, j] - lower[i, :j] @ lower[j, :j]) / 30
    return np.sum(lower**2)


def bracketed(incomes):
    def tax(income):
        if income < 0.8:
            return 0.1 * income
        return math.sqrt(income) - 0.2

    return np.sum(np.array([x - tax(x) for x in incomes if x > 0.6]) ** 2)


@pytest.mark.parametrize("function, shape", [(triangular, (25, 25)), (bracketed, (5000,))])
def test_sizes_that_change_from_turn_to_turn(function, shape, made):
    assert_gradient(function, random(*shape))
    assert not left_to_python(made)


@pytest.mark.parametrize("index", [TURNS, -TURNS - 1, 2**62, -(2**63)])
@pytest.mark.parametrize("writes", [False, True])
def test_an_index_out_of_range_is_numpys_error(index, writes):
    def scattered(x, places):
        out = np.zeros(len(x))
        for at in range(len(x)):
            if writes:
                out[places[at]] += x[at]
            else:
                out[at] = x[places[at]]
        return out

    x, places, model = random(TURNS), np.arange(TURNS) - 5, compiled(scattered)
    np.testing.assert_array_equal(model(x, places), scattered(x, places))
    places[200] = index
    with pytest.raises(opserve.OpserveError, match=f"index {index} is out of bounds"):
        model(x, places)


def oscillator(rates, pushes):
    state, path = np.array([1.0, 0.0]), np.zeros((len(pushes), 2))
    for at, push in enumerate(pushes):
        state = state + 0.01 * np.array([state[1], push - rates[0] * np.sin(state[0]) - rates[1] * state[1]])
        path[at] = state if state[0] > 0 else state / 2
    return path


def halved(rates, pushes):
    size = rates[0] * 100
    while size > rates[1]:
        size /= 2
    return size * pushes


@pytest.mark.parametrize("rows", [1, 3, 16, 37, 300])
@pytest.mark.parametrize("function", [oscillator, halved])
def test_rows_share_vectors_if_they_take_one_path(function, rows, made, monkeypatch):
    widths, choose = [], emitting.lanes_for
    monkeypatch.setattr(emitting, "lanes_for", lambda loop: widths.append(choose(loop)) or widths[-1])
    rates, pushes, model = random(rows, 2), random(TURNS), compiled(function, threads=2)
    for _ in range(2):
        got = model.map(rates, pushes, shared=["pushes"])
        np.testing.assert_allclose(got, [function(x, pushes) for x in rates], rtol=1e-9, atol=1e-12)
    assert any(widths) == (function is oscillator and rows > 1)


def test_jacobians_and_hessians_are_those_of_differences(made):
    def energy(rates, pushes):
        return np.sum(oscillator(rates, pushes) ** 2)

    rates, pushes, path, total = random(2), random(TURNS), compiled(oscillator), compiled(energy)

    def differences(function):
        return np.stack([(function(rates + h) - function(rates - h)) / 2e-6 for h in 1e-6 * np.eye(2)], -1)

    jacobian = path.jacobian(rates, pushes, wrt=["rates"])["output"]["rates"]
    np.testing.assert_allclose(jacobian, differences(lambda x: oscillator(x, pushes)), atol=1e-7)
    hessian = total.hessian(rates, pushes, wrt=["rates"])["rates"]["rates"]
    np.testing.assert_allclose(hessian, differences(lambda x: total.grad(x, pushes)[1][0]), rtol=1e-6)


def diffused(field, *, steps: int):
    for _ in range(steps):
        inner = field[1:-1, 1:-1]
        flow = field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2] - 4 * inner
        field = field.copy()
        field[1:-1, 1:-1] += 0.1 * inner * flow
    return np.sum(field**2)


def test_a_gradient_checkpoints_where_its_residuals_would_not_fit(made, monkeypatch):
    field = random(64, 64)
    value, want = compiled(diffused, steps=503).grad(field)
    monkeypatch.setattr(limits, "memory", 6 << 20)  # a fifth of all residuals
    again, got = compiled(diffused, steps=503).grad(field)
    assert again == pytest.approx(value, rel=1e-12)
    np.testing.assert_allclose(got, want, rtol=1e-10)


def relaxed(field):
    field = field.copy()
    for i in range(1, len(field) - 1):
        for j in range(1, len(field) - 1):
            if (i + j) % 2 == 0:
                field[i, j] = np.sqrt(field[i - 1, j] * field[i, j + 1] + 1)
    return field.sum()


def factored(matrix):
    lower = np.eye(len(matrix))
    for i in range(len(matrix)):
        for j in range(i):
            lower[i, j] = (matrix[i, j] - sum(lower[i, k] * lower[j, k] for k in range(j))) / 30
    return lower.sum()


@pytest.mark.parametrize("function, side", [(relaxed, 200), (factored, 70)])
def test_an_inner_step_saves_the_elements_that_it_reads_and_not_their_array(
    function, side, made, monkeypatch
):
    field, step = random(side, side), random(side, side, seed=1)
    monkeypatch.setattr(limits, "memory", 8 << 20)  # far less than a field for each turn
    _, got = compiled(function).grad(field)
    want = (function(field + 1e-6 * step) - function(field - 1e-6 * step)) / 2e-6
    assert np.vdot(got, step) == pytest.approx(want, rel=1e-6)


@pytest.mark.parametrize("function", [triangular, factored])
def test_backward_undoes_the_writes_to_an_array_that_is_read_far_more(function, made, monkeypatch):
    matrix, step = random(120, 120), random(120, 120, seed=1)
    monkeypatch.setattr(limits, "memory", 3 << 20)  # the rows that it reads come to 4.6 MB
    _, got = compiled(function).grad(matrix)
    want = (function(matrix + 1e-6 * step) - function(matrix - 1e-6 * step)) / 2e-6
    assert np.vdot(got, step) == pytest.approx(want, rel=1e-6)


def test_undone_writes_have_second_derivatives(made):
    model, matrix, step = compiled(triangular), random(25, 25), random(25, 25, seed=1)
    up, down = (model.grad(matrix + h * step)[1] for h in (1e-6, -1e-6))
    np.testing.assert_allclose(model.hvp([matrix], [step]), (up - down) / 2e-6, atol=1e-9)


def narrowing(row, odds):
    for _ in range(len(row) - 5):
        row = np.maximum(odds[0] * row[1:] + odds[1] * row[:-1], 0.9)
    return row.sum()


def test_an_array_that_shrinks_has_checkpoints_too(made, monkeypatch):
    monkeypatch.setattr(limits, "memory", 4 << 20)  # its rows come to 16 MB
    model, inputs, steps = (
        compiled(narrowing),
        [random(2000), np.array([0.4, 0.6])],
        [random(2000), random(2)],
    )
    along = sum(map(np.vdot, model.grad(*inputs)[1], steps))
    assert along == pytest.approx(model.jvp(inputs, steps)[1], rel=1e-10)


def until_flat(field):
    spreads = []
    while field.std() > 0.02:
        field = field + 0.004 * (np.roll(field, 1) - field) * field - 0.003 * (field - field.mean())
        spreads.append(field.std())
    return np.sum(field**2) + np.array(spreads).sum()


def with_a_break(field):
    for _ in range(2000):
        field = field * np.cos(field / 20)
        if field.max() < 0.6:
            break
    return field.sum()


@pytest.mark.parametrize("function", [until_flat, with_a_break])
def test_a_loop_that_values_end_has_checkpoints_too(function, made, monkeypatch):
    monkeypatch.setattr(limits, "memory", 4 << 20)  # hundreds of turns save 16 kB or more each
    model, field, step = compiled(function), random(2000), random(2000, seed=1)
    value, grad = model.grad(field)
    np.testing.assert_allclose([value, grad @ step], [function(field), model.jvp([field], [step])[1]], 1e-9)


def test_checkpoints_keep_quick_steps_residuals_in_the_cache(made):
    assert_gradient(lambda field: diffused(field, steps=400), random(100, 100))
    held = sum(space.held for one in made for space in native._idle.get(one))
    assert held < 400 * 100 * 100 * 8 / 3


def rooted(xs):
    total = 0.0
    for x in xs:
        total = total * 0.99 + np.where(x > 0, np.sqrt(x), 0.0)
    return total


def test_a_side_that_is_not_taken_adds_nothing_even_if_its_slope_is_nan(made):
    model, weights = compiled(rooted), 0.99 ** np.arange(TURNS)[::-1]
    for lowest, has_met_nan in (0.5, False), (-0.5, True), (0.5, True):
        xs = np.linspace(lowest, 1.5, TURNS)
        np.testing.assert_allclose(model.grad(xs)[1], np.where(xs > 0, weights / 2 / np.sqrt(abs(xs)), 0))
        assert any(x._careful for x in made) == has_met_nan


WINDOWS = {
    "None": lambda x, at: x[:, at : at + 2, None],
    "None first": lambda x, at: x[None, 1, None, at:],
    "an ellipsis": lambda x, at: x[..., at % 3 : 4],
    "an ellipsis of no axes": lambda x, at: x[1, at : at + 2, ..., 2],
    "an array": lambda x, at: x[np.array([2, 0]), at : at + 2],
    "a mask": lambda x, at: x[np.array([True, False, True]), None, at : at + 2, 1],
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_traced_slice_may_stand_beside_any_index(name, made):
    window = WINDOWS[name]

    def summed(x):
        total = 0.0
        for at in range(x.shape[1] - 1):
            part = window(x, at)
            total += np.sum(np.sin(part).cumsum(-1) * part.ndim)
        return total

    assert_gradient(summed, random(3, TURNS, 4))
    assert not left_to_python(made)


def test_the_code_does_not_grow_with_the_turns(made):
    for steps in 1000, 100_000:
        compiled(diffused, steps=steps)(random(4, 4))
    assert made[0].length == made[1].length


def test_results_are_the_callers_own(made):
    model, rates = compiled(oscillator), random(2)
    parts = [model(rates, random(TURNS, seed=seed))[5:] for seed in range(3)]
    for seed, part in enumerate(parts):
        np.testing.assert_allclose(part, oscillator(rates, random(TURNS, seed=seed))[5:])
        part[:] = 0


def test_progress_comes_from_inside(made):
    def long(x, *, progress: opserve.Progress):
        for at in range(20_000_000):
            x = x * 0.5 + 1
            progress(at + 1, 20_000_000)
        return x

    seen = []
    assert compiled(long).run(np.array(1.0), on_progress=lambda *x: seen.append(x)).outputs == [2]
    assert seen == sorted(seen) and seen[-1] == (20_000_000, 20_000_000) and 3 < len(seen) < 100
    assert not left_to_python(made)


ENDLESS = """
import numpy as np, opserve

@opserve.op(trace=True)
def spin(x):
    while x > 0:
        x = x * 1.0
    return x

model = opserve.compile(spin)
model(np.array(-1.0))
try:
    print("running", flush=True)
    model(np.array(1.0))
except KeyboardInterrupt:
    print("stopped", model(np.array(-2.0)))
"""


def test_ctrl_c_stops_a_loop(tmp_path):
    (script := tmp_path / "endless.py").write_text(ENDLESS)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "running\n"
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=20)[0] == "stopped -2.0\n"
        finally:
            process.kill()


def test_an_onnx_scan_is_native(made, tmp_path):
    def values(*names, shape):
        return [helper.make_tensor_value_info(x, TensorProto.DOUBLE, shape) for x in names]

    nodes = [
        helper.make_node("Mul", ["state", "row"], ["product"]),
        helper.make_node("Tanh", ["product"], ["next"]),
        helper.make_node("Neg", ["next"], ["seen"]),
    ]
    body = helper.make_graph(
        nodes, "body", values("state", "row", shape=[3]), values("next", "seen", shape=[3])
    )
    scan = helper.make_node("Scan", ["first", "rows"], ["last", "all"], body=body, num_scan_inputs=1)
    inputs = [*values("first", shape=[3]), *values("rows", shape=["N", 3])]
    graph = helper.make_graph([scan], "scan", inputs, values("all", shape=["N", 3]))
    (tmp_path / "scan.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    model, first, rows = (
        opserve.compile(opserve.load(tmp_path / "scan.onnx")),
        random(3),
        random(TURNS, 3) + 1,
    )

    def plain(first):
        return -np.array([*itertools.accumulate(rows, lambda x, y: np.tanh(x * y), initial=first)][1:])

    got, grads = model.grad(first=first, rows=rows, out_grads=[np.ones((TURNS, 3))])
    np.testing.assert_allclose(got, plain(first), rtol=1e-12)
    np.testing.assert_allclose(
        grads["first"], (plain(first + 1e-6) - plain(first - 1e-6)).sum(0) / 2e-6, rtol=1e-5
    )
    assert not left_to_python(made)
