"""The primitives as ONNX, held to NumPy in ONNX Runtime."""

import contextlib
import itertools

import numpy as np
import pytest
from scipy import fft, signal
from scipy.spatial.distance import pdist

import opserve
from opserve.composites.formulas import DefinedOperator
from opserve.dialects.onnx.files.writing import write_onnx
from opserve.operators.registry import registry
from opserve.primitives.ufuncs import PARAMETRIC, SPECIAL, UFUNCS
from opserve.tracing.dispatch import elementwise
from tests.onnx.test_writing_operators import run
from tests.tracing.compare import assert_same, floats, named, numpys, through_onnx, traced
from tests.tracing.test_real_functions import EXAMPLES

NO_FORM = {
    "betaln", "erfcinv", "erfinv", "exp1", "expi", "gcd", "i0", "i0e", "i1", "j0", "j1",
    "k0", "k1", "lcm", "ndtri", "nextafter", "psi", "spacing", "y0", "y1",
    "beta", "binom", "dawsn", "erfi", "i1e", "lambertw", "wofz", *PARAMETRIC,
}  # fmt: skip
REFUSED_EXAMPLES = {
    "align_points": "no svd",
    "robust_trend": "no lstsq",
    "huckel_density": "no eigh",
    "gaussian_process": "`shapes` as numbers",
}
# Beside 1, not beside their own size: ONNX Runtime's Sigmoid and Sin are no better, nor is SciPy's tail.
ABSOLUTELY_CLOSE = {"expit", "sinc", "log_ndtr"}
FLOATS = [0, 1e-12, 1e-5, 0.1, 0.3, 0.5, 0.9, 1, 1.5, 2, 2.5, 3, 8, 27, 1000, 1e20, np.inf]


def written(function, inputs, output_count=1, names=()):
    dtypes = {key: x.dtype for key, x in named(inputs).items()}
    shapes = {key: [dict(names).get(size, size) for size in x.shape] for key, x in named(inputs).items()}
    return write_onnx(traced(function, len(inputs), output_count), shapes, dtypes)


def telling_values(dtype):
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array([*FLOATS, *(-x for x in FLOATS[1:]), np.nan]).astype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    held = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 31, 63, 64, -1, -2, -7, 2**31 + 5, held.min, held.max, held.max // 3]
    return np.array([x for x in values if held.min <= x <= held.max], dtype)


def applied(name, call, lhs, rhs, exponents):
    """With operands for which NumPy's answer is defined."""
    if lhs.dtype.kind == "i" and name in ("power", "reciprocal"):
        lhs, rhs = np.where(lhs == 0, 1, lhs), rhs.clip(0)
    operands = [lhs, exponents if name == "ldexp" else rhs, lhs]
    return call(*operands[: len(UFUNCS[name].operands)])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bool", "int8", "int64", "uint64"])
def test_every_function_of_elements(dtype):
    values = telling_values(np.dtype(dtype))
    lhs, rhs = np.array(list(itertools.product(values, values))).T
    inputs, wanted = [lhs, rhs, np.resize(np.int32([0, 3, -7, 140, -1040, 5000]), lhs.shape)], {}
    for name in sorted(UFUNCS.keys() - NO_FORM - {*([] if dtype in ("float32", "float64") else SPECIAL)}):
        with contextlib.suppress(TypeError), np.errstate(all="ignore"):
            wanted[name] = applied(name, UFUNCS[name].function, *inputs)

    def function(*tensors):
        return [applied(name, lambda *xs, name=name: elementwise(name, *xs), *tensors) for name in wanted]

    answers = run(written(function, inputs, len(wanted)), named(inputs))
    for (name, want), got in zip(wanted.items(), answers, strict=True):
        if want.dtype.kind == "f":
            held = np.finfo(want.dtype)
            floor = 10 * held.eps if name in ABSOLUTELY_CLOSE else held.tiny
            np.testing.assert_allclose(got, want, 50 * held.eps, floor, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(got, want, name, strict=True)


@pytest.mark.parametrize("name", sorted(NO_FORM))
def test_a_function_that_onnx_lacks_is_refused_by_name(name):
    inputs = [np.ones(2, "int32" if name in ("gcd", "lcm") else "float32")] * len(UFUNCS[name].operands)
    with pytest.raises(
        opserve.InvalidGraph,
        match="complex numbers" if name in ("lambertw", "wofz") else f"ONNX has no {name}",
    ):
        written(lambda *xs: elementwise(name, *xs), inputs)


def reductions(x):
    totals = x.sum(0), x.sum(()), x[:2].prod(0), x.mean(), x.any(1), x.all(0), x.cumsum(0), x.cumprod(1)
    extremes = x.max(1), x.min((0, 1), keepdims=True), x.argmax(1), x.argmin(0), np.maximum.accumulate(x, 1)
    return *totals, *extremes, x[:, :0].sum(1), x[:, :0].all(1), x[:, :0].prod(1)


def orderings(x):
    ordered = np.sort(x[:, 0])
    return (
        x.argsort(0, "stable"),
        np.searchsorted(ordered, x),
        np.searchsorted(ordered, x, "right"),
        np.unique(x),
    )


def takings(x):
    rows = np.array([[0, -1], [2, 2]])
    return x[rows], x[None][:, rows, [1, -2]], x[x > 0], *np.nonzero(x), x.repeat((x[:, 0] > 0) + 1, 0)


def puttings(x):
    results = [x.copy() for _ in range(6)]
    results[0][1:-1, 1:3], results[1][::-2, -1:], results[2][[0, -1, 0]] = x[2:, :2], x[0, 0], x[1:4]
    for result, ufunc in zip(results[3:], (np.add, np.multiply, np.maximum), strict=True):
        ufunc.at(result, ([1, 1, -1, 0], [0, 0, 2, 1]), x[0])
    return results


def products(x):
    return x.T @ x, x @ x[0], np.convolve(x[:, 0], x[0]), np.convolve(x[0], x[:, 1], "valid")


@pytest.mark.parametrize("dtype", ["float32", "float64", "bool", "uint8", "int64"])
@pytest.mark.parametrize("function", [reductions, orderings, takings, puttings, products])
def test_primitives_with_a_named_size(function, dtype):
    plain, unusual = floats(2, 7, 4, low=-3, high=3).round().astype(int).astype(dtype)
    if unusual.dtype.kind == "f" and function is not products:
        unusual[[0, 2, 2, 4, 5], [0, 1, 3, 0, 0]] = np.nan, np.nan, np.nan, np.inf, -np.inf
    if dtype == "int64":
        unusual += 2**55  # which float64 would round
    model = written(function, [plain], len(numpys(function, [plain])), {7: "N"})
    for x in plain, unusual, plain[:5]:
        assert_same(run(model, named([x])), numpys(function, [x]))


def test_an_update_of_a_slice_that_is_empty_for_small_sizes():
    def smoothed(x):
        x = x.copy()
        x[1:-1] += x[2:] - x[:-2]
        return x

    model = written(smoothed, [floats(7, 2)], names={7: "N"})
    for x in floats(1, 2), floats(2, 2), floats(3, 2):
        assert_same(run(model, named([x])), [smoothed(x)])


def test_where_no_element_is_chosen():
    def of_chosen(x):
        chosen = x[x[:, 0] > 9]
        return chosen.T.reshape(2, 2, -1), chosen.sum(0), np.sort(chosen, 0), chosen @ chosen.T, x[[]]

    x = floats(7, 4)
    assert_same(run(written(of_chosen, [x], 5, {7: "N"}), named([x])), numpys(of_chosen, [x]))


def eliminations(x):
    square = x @ x.mT + np.eye(3, dtype=x.dtype)
    singular = np.concatenate([x[:, :2], 0 * x[:, :1]], 1).mT[..., ::-1]
    factors = np.linalg.cholesky(square), np.linalg.det(x), *np.linalg.slogdet(x), np.linalg.det(singular)
    return np.linalg.solve(square, x[0]), np.linalg.inv(square[:, ::-1]), *factors


def transforms(x):
    spectrum = np.fft.fft(x, axis=0, norm="ortho")
    mixed = np.where(x > 0, spectrum / (2 + 1j * x), np.exp(spectrum).conj() ** 2)
    back = np.fft.irfft(np.fft.rfft(x, 8, 1), 5, 1, "forward")
    return back, abs(np.fft.ifft(mixed, axis=0)), (spectrum @ spectrum.mT).sum(0).real


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", [eliminations, transforms])
def test_linear_algebra(function, dtype):
    x = floats(7, 3, 3, low=-1, high=1, dtype=dtype)
    want = numpys(function, [x])
    assert_same(run(written(function, [x], len(want), {7: "N"}), named([x])), want)


@pytest.mark.parametrize("opset", [19, 20, 23, 26])
def test_later_operator_sets(monkeypatch, opset):
    monkeypatch.setattr("opserve.dialects.onnx.files.writing.LOWEST_OPSET", opset)
    for function, x in (reductions, floats(7, 4)), (puttings, floats(7, 4)), (transforms, floats(7, 3, 3)):
        want = numpys(function, [x])
        model = written(function, [x], len(want))
        assert model.opset_import[0].version == opset
        assert_same(run(model, named([x])), want)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_stored_formula(monkeypatch, dtype):
    text = "where(x > 1, erf(x) * sigmoid(beta * y), log1p(x) ** 2 / atan(y))"
    monkeypatch.setattr(registry, "formulas", {"f": DefinedOperator("f", ["x", "y"], text, {"beta": 1.5})})
    graph, inputs = opserve.Graph(), {"x": floats(5, 3, dtype=dtype), "y": floats(3, dtype=dtype)}
    graph.outputs = [graph.add("f", graph.input("x"), graph.input("y"))]
    model = write_onnx(graph, {"x": ("N", 3), "y": (3,)}, dict.fromkeys(inputs, dtype))
    assert_same(run(model, inputs), [opserve.compile(graph)(**inputs)])


def test_a_complex_output_is_refused():
    with pytest.raises(opserve.InvalidGraph, match="complex"):
        written(lambda x: np.fft.fft(x), [floats(4)])


def test_draws_have_their_distributions():
    def draws(x, *, rng: opserve.Random):
        return rng.uniform(2, 4, x.shape), rng.normal(1, 3, x.shape), rng.uniform(2, 4, x.shape)

    x = floats(20000)
    first, normal, second = run(written(draws, [x], 3, {20000: "N"}), named([x]))
    moments = [first.mean(), first.min(), first.max(), normal.mean(), normal.std()]
    np.testing.assert_allclose(moments, [3, 2, 4, 1, 3], atol=0.2)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("function", "shapes"), EXAMPLES)
def test_a_real_function_with_a_named_size(tmp_path, function, shapes):
    inputs = [floats(*shape, dtype="float64", seed=place) for place, shape in enumerate(shapes)]
    want, lacking = numpys(function, inputs), REFUSED_EXAMPLES.get(function.__name__)
    graph = traced(function, len(inputs), len(want))
    with pytest.raises(opserve.InvalidGraph, match=lacking) if lacking else contextlib.nullcontext():
        for got in through_onnx(graph, named(inputs), tmp_path, {shapes[0][0]: "N"}):
            assert_same(got, want)


def test_primitives_that_are_written_as_several_others(tmp_path):
    def several_ways(x, k):
        transforms = fft.dct(x), fft.idst(x, 1, norm="ortho"), signal.fftconvolve(x, k, "same", 1)
        spectra = abs(signal.oaconvolve(x * 1j, k))
        return *transforms, spectra, np.isin(x, x[0]), *np.frexp(x), np.partition(x, 2)[:, 2], pdist(x)

    inputs = [floats(3, 8), floats(1, 3)]
    for results in through_onnx(traced(several_ways, 2, 9), named(inputs), tmp_path):
        assert_same(results, numpys(several_ways, inputs))
