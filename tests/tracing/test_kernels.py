"""The primitives' compiled kernels against NumPy, and which steps are left to their references."""

import math
from unittest import mock

import numpy as np
import pytest
from scipy import signal, special

import opserve
from opserve.kernels.cpu import launch
from opserve.kernels.cpu.launch import Launch
from opserve.runtime import loops, lowering
from opserve.runtime.device import Cpu
from opserve.runtime.instructions import Reference
from opserve.runtime.lowering import Lowering
from tests.tracing.compare import assert_same, floats, named, numpys, several, traced

EDGES = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-40, 1e-20, 1e20, -3e38, 100, np.inf, -np.inf, np.nan])


@pytest.fixture(autouse=True)
def harsh(monkeypatch):
    """Threads for the smallest work, small tensors outside the arena, and an arena full of NaN."""
    monkeypatch.setattr(launch, "WORK_FOR_THREADS", 0)
    monkeypatch.setattr(launch, "WORK_FOR_TASK", 500)
    monkeypatch.setattr(lowering, "_WORTH_NO_COPY", 256)
    for arena in Cpu._idle:
        arena.memory.fill(0xFF)


def run(function, *inputs, references=()):
    """Our results, NumPy's, and the plan's instructions, in which only `references` may lack a kernel."""
    want, before = numpys(function, inputs), [x.copy() for x in inputs]
    model = opserve.compile(traced(function, len(inputs), len(want)), threads=2)
    with mock.patch.object(Lowering, "run", autospec=True, side_effect=Lowering.run) as lowered:
        got = several(model(**named(inputs)))
    for x, copy in zip(inputs, before, strict=True):
        np.testing.assert_array_equal(x, copy)
        assert not any(np.shares_memory(x, result) for result in got)
    instructions = [instruction for _, instruction in lowered.call_args.args[0].instructions]
    assert [x.step.op for x in instructions if isinstance(x, Reference)] == [*references]
    return got, want, instructions


def check(function, *inputs, launches=None, references=()):
    got, want, instructions = run(function, *inputs, references=references)
    assert_same(got, want)
    assert launches in (None, sum(isinstance(x, Launch) for x in instructions))


def check_each(function, *inputs, ulps=4):
    """Element by element, with the signs of zeros."""
    for ours, theirs in zip(*run(function, *inputs)[:2], strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
            continue
        info = np.finfo(theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=ulps * info.eps, atol=info.tiny)
        zeros = (theirs == 0) & (ours == 0)
        np.testing.assert_array_equal(np.signbit(ours[zeros]), np.signbit(theirs[zeros]))


def noise(*shape, dtype="float32", seed=0):
    return floats(*shape, low=-2, high=2, seed=seed, dtype=dtype)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "int32", "float64", "complex64", "complex128"])
def test_any_dtype_moves_without_references(dtype):
    def shuffle(x):
        joined = np.concatenate([x[::-1, 1::2].T, np.broadcast_to(x[0, :6], (2, 6))])
        joined[1:4, ::2] = x[2, :3]
        return joined.reshape(3, -1), x.T

    check(shuffle, (9 * noise(6, 21)).astype(dtype) * (1 + 1j if "complex" in dtype else True))


@pytest.mark.parametrize("dtype", ["bool", "float32", "float64", "complex128"])
def test_few_long_rows_are_interleaved(dtype):
    check(lambda x: (x[0].repeat(2), x.T.ravel(), x[1, :5].repeat(4)), (noise(3, 37).round()).astype(dtype))


def test_large_inputs_and_results_are_not_copied():
    x = noise(40, 30)
    for given in x, x.T.copy().T, np.broadcast_to(x[0], x.shape):
        got, want, instructions = run(lambda x: x[1:, :, None] * 2, given)
        assert_same(got, want)
        assert [type(x) for x in instructions] == [Launch]
    graph = traced(lambda x: x + 1)
    graph.outputs = graph.outputs * 2
    assert not np.shares_memory(*opserve.compile(graph)(x0=x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_masks_fuse_into_the_loop(dtype):
    def clipped(x, y):
        return np.where((x > 0) & ~(y > x) | np.isnan(y), x, y * (x < -1))

    check(
        clipped,
        noise(5, 19, dtype=dtype),
        noise(5, 19, dtype=dtype, seed=1),
        launches=1 if dtype == "float32" else None,
    )


def test_booleans_keep_their_own_arithmetic():
    a, b = noise(3, 11) > 0, noise(11) > 0
    check(lambda a, b: (a + b, a * b, a ^ b, (a + b).astype("float32"), a.astype("int64"), a * 0.1), a, b)


def test_casts_round_where_numpy_does():
    x = np.float64([1e-60, 0, 1 + 1e-12, 1e300, np.nan])
    check_each(lambda x: (x.astype("float32").astype("float64") - 1, x.astype(bool), x > 1), x)
    halves = np.arange(1 << 16, dtype="uint16").view("float16")
    check_each(lambda x: x.astype("float32"), halves, ulps=0)
    counts = np.int64([2**62 + 1, 2**53 + 1, -5, 3])
    check_each(lambda x: (x.astype("float32"), x / 2, x == 3), counts, ulps=0)
    check(lambda x: x == 2**53 + 1, counts, references=["np::equal"])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32"])
def test_quantizing_and_back_is_one_loop(dtype):
    bounds, x = np.iinfo(dtype), 300 * noise(7, 33)
    check(lambda x: x.clip(bounds.min, bounds.max).astype(dtype), x, launches=1)
    check(lambda x: (np.rint(x / 3).clip(0, 127).astype(dtype).astype("float32") - 5) * 3, x, launches=1)
    check_each(lambda x: x.astype(dtype).astype("float32"), np.float32([-0.5, 0.99, 126.7, -0.0]), ulps=0)


@pytest.mark.parametrize("exponent", [2, 0.5, -1, -2, 3, 0, 1, 1.7, -0.5, 40])
def test_powers(exponent):
    check_each(lambda x: x**exponent, np.concatenate([EDGES, floats(50, low=0, high=9)]))


def test_scalars_are_rounded_as_numpy_rounds_them():
    def scaled(x):
        return x * 1e300, x * 1e-60, x + 0, 0 - x, x > 1e-60, x == 0.1, np.where(x > 0, np.nan, x)

    check_each(scaled, np.append(EDGES, np.float32(0.1)), ulps=0)


@pytest.mark.parametrize(
    "function",
    [
        *(np.sin, np.cos, np.log1p, np.expm1, np.log2, np.log10, np.exp2, np.floor, np.rint, np.sign),
        *(np.tan, np.arctan, np.arcsin, np.arccos),
        *(np.isfinite, np.isinf, special.erf, special.erfc, special.ndtr, special.expit),
    ],
    ids=lambda function: function.__name__,
)
def test_functions_of_one_operand(function):
    sizes = np.float32(10 ** np.linspace(-9, 6, 2001))
    x = np.concatenate([EDGES, sizes, -sizes, np.float32(np.arange(-40, 40) * np.pi / 2), 8 * noise(999)])
    check_each(lambda x: function(x), x, ulps=6)


@pytest.mark.parametrize("function", [np.hypot, np.arctan2, np.logaddexp, np.copysign, np.power])
def test_functions_of_two_operands(function):
    x = np.concatenate([EDGES, floats(17, low=0.1, high=30)])
    check_each(lambda x, y: function(x, y), x[:, None], x)


@pytest.mark.parametrize(
    "name",
    "exp exp2 expm1 log log1p log2 log10 sin cos tan tanh sinh cosh arctan arcsin arccos".split(),  # noqa: SIM905
)
def test_float64_functions_of_one_operand(name):
    sizes = np.concatenate([10 ** np.linspace(-323, 308, 999), np.arange(1, 9000, 7) * np.pi / 2])
    x = np.concatenate([EDGES, sizes, -sizes, *(x * noise(999, dtype="float64") for x in (0.5, 4, 375))])
    check_each(lambda x: getattr(np, name)(x), x, ulps=3)


@pytest.mark.parametrize("function", [np.arctan2, np.power])
def test_float64_functions_of_two_operands(function):
    x = np.concatenate([EDGES, [5e-324, 1e308, 1.3, 2400], 10 ** noise(40, dtype="float64")])
    check_each(lambda x, y: function(x, y), x[:, None], x, ulps=2)


def test_float64_error_functions():
    x = np.concatenate([EDGES, 13 * noise(999, dtype="float64"), noise(999, dtype="float64")])
    got, _, _ = run(lambda x: (special.erf(x), special.erfc(x)), x)
    for ours, exact in zip(got, (math.erf, math.erfc), strict=True):  # SciPy's erfc loses digits far out
        np.testing.assert_allclose(ours, [*map(exact, x)], rtol=5 * np.finfo(float).eps)


def test_powers_and_logarithms_are_whole_where_they_should_be():
    for dtype, count in ("float64", 23), ("float32", 11):
        x = np.arange(count, dtype=dtype)
        for result in run(
            lambda x, y: (np.log10(y), np.log2(np.exp2(x))), x, (10 ** x.astype(float)).astype(dtype)
        )[0]:
            np.testing.assert_array_equal(result, x)
    assert run(lambda x: 3**x, np.arange(30.0))[0][0].tolist() == [3**x for x in range(30)]


def test_float64_loops():
    check(
        lambda x: np.exp(-x * x) * special.ndtr(x) + np.sin(x) / 0.1, noise(37, dtype="float64"), launches=1
    )


@pytest.mark.parametrize("dtype", ["int64", "int8", "uint32"])
def test_integer_loops_wrap_around(dtype):
    def mixed(x):
        return np.where(x > 3, np.minimum(x * 77 + 100, 90), -x) - x, x.astype("int16") <= x, x > 2.5

    info = np.iinfo(dtype)
    check(mixed, np.array([info.min, info.max, info.max - 1, *range(20)], dtype))


def test_arrays_without_axes():
    check(lambda x, y: (x * 2 + 1, (x * y).sum() / x, x > 0), np.array(1.5, "float32"), noise(4))


def test_a_value_with_several_consumers_in_one_loop_is_never_stored():
    def swish(x):
        inner = np.tanh(x * 3)
        return inner * np.exp(inner) - inner

    check(swish, noise(70), launches=1)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *(((5, 37), 1), ((300, 3), 1), ((700, 21), 0), ((70_001,), None), ((4, 9, 5, 11), (0, 2))),
        *(((3, 2, 3, 2, 3, 17), (1, 5)), ((1, 6), 0), ((600, 3), 0), ((2, 9), ())),
    ],
)
def test_reductions(name, shape, axis):
    x = noise(*shape)
    x.flat[7 % x.size] = np.nan if len(shape) > 1 else 9
    check(lambda x, y: getattr(np, name)(x * y + 1, axis=axis), x, noise(*shape[-1:]))


def test_a_chain_with_a_row_reduction_is_one_loop():
    check(lambda x, y: ((x[:, None] - y) ** 2).sum(-1), noise(9, 40), noise(5, 40), launches=1)


def test_softmax_is_recognized_unless_its_parts_are_wanted():
    def parts(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(1, keepdims=True), weights

    x = noise(5, 37)
    x[0, 3], x[1, 5], x[2, 0], x[3] = np.nan, np.inf, -np.inf, -np.inf
    check(lambda x: parts(x)[0], x, launches=1)
    check(parts, x, launches=4)


def test_reductions_of_other_dtypes():
    def counted(x, n):
        return (x > 0).sum(1), (x > 1.9).any(0), np.all(x, 1), n.mean(0), x.astype("float64").max()

    check(counted, noise(20, 33), np.arange(24).reshape(2, 12))


@pytest.mark.parametrize(("shape", "axis"), [((1 << 21,), 0), ((1 << 18, 9), 0)])
def test_sums_do_not_drift(shape, axis):
    (got,), *_ = run(lambda x: x.mean(axis), np.full(shape, 0.7, "float32"))
    np.testing.assert_array_equal(got, np.float32(0.7))


def test_a_stencil_reads_the_old_values():
    def diffuse(u):
        u = u * 1.5
        for _ in range(3):
            u[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
            u[1:3] = u[:2] * 2
            u[::-2] = u[::2]
        return u

    check(diffuse, noise(12, 21))


def test_an_assignment_is_in_place_only_where_the_old_values_are_dead():
    def assign(x):
        y = np.exp(x)
        y[0] += 1
        y[:, 3] = 0
        return y

    def keep(x):
        y = np.exp(x)
        later, view = y * 2, y.copy().T
        y[0] = 5
        return later + y, view

    check(assign, noise(6, 20), launches=3)
    check(keep, noise(6, 20))


@pytest.mark.parametrize("seed", range(12))
def test_random_assignments(seed):
    def program(x):
        rng, arrays = np.random.default_rng(seed), [x + x]

        def window():
            rows, columns = (slice(start, start + 4) for start in rng.integers(5, size=2))
            return arrays[rng.integers(len(arrays))][rows, columns][:: rng.choice([1, -1])]

        for move in rng.integers(5, size=12):
            whole = arrays[rng.integers(len(arrays))]
            if move < 3:
                window()[...] = window() if move == 0 else window() + window().T
            else:
                arrays.append(
                    whole + arrays[0] if move == 3 else whole.T.reshape(4, 16).reshape(8, 8) + whole
                )
        return arrays[-1], arrays[len(arrays) // 2]

    check(program, noise(8, 8))


@pytest.mark.parametrize("dtype", ["float32", "bool", "complex128"])
def test_gathers(dtype):
    x, rows = noise(5, 6, 19).round().astype(dtype), np.int32([[4, -5, 0], [1, 1, -1]])
    fixed = np.array([18, -2, 0])
    check(lambda x: (x[:, :, fixed], x.T[fixed], x[fixed % 5, fixed[:, None] % 6]), x)
    check(lambda x, rows: (x[rows], x[:, rows, rows[0]]), x, rows, references=["check indices"] * 2)


@pytest.mark.parametrize("index", [np.int64([0, 5]), np.int8([-6]), np.uint64([2**63])])
def test_an_index_out_of_range_is_refused(index):
    table = noise(5, 4)
    with pytest.raises(opserve.InvalidInput, match="out of bounds"):
        opserve.compile(traced(lambda x, rows: x[rows], 2))(x0=table, x1=index)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scatters(dtype):
    def put(x, rows):
        added, replaced = 2 * x, x.copy()
        np.add.at(added, (slice(None), rows), x[:, :2, None])
        np.add.at(added, (rows[0], rows[1], rows[0]), 1)
        replaced[rows.ravel()] = x[1, :, None]  # of two writes to one place, the last stays
        return added, replaced, x

    check(
        put, noise(5, 6, 19, dtype=dtype), np.int32([[4, -5, 4], [1, 1, 1]]), references=["check indices"] * 3
    )


def test_many_terms_for_one_element_do_not_drift():
    def count(x):
        totals = np.zeros_like(x, shape=2)
        np.add.at(totals, np.zeros(len(x), int), x)
        return totals

    total = opserve.compile(traced(count, 1))(x0=np.full(1_000_000, 0.1, "float32"))
    np.testing.assert_allclose(total, [1e5, 0], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_running_sums(dtype):
    def sums(x):
        return *(x.cumsum(axis) for axis in range(3)), x[::-1].cumsum(0)[::-1], x.T[..., ::-1].cumsum(2)

    check_each(sums, noise(5, 6, 19, dtype=dtype), ulps=0)


def test_a_cheap_value_is_computed_again_rather_than_stored(monkeypatch):
    monkeypatch.setattr(loops, "_UNCACHED", 0)

    def shared(x):
        y = (x * x + 1) / 3
        return y - x, y * x

    check(shared, noise(40, 50), launches=2)


def test_points_are_turned_once_for_all_their_distances():
    check(lambda x, y: np.square(x[:, None] - y).sum(-1), noise(300, 3), noise(5, 3), launches=2)


def test_narrow_rows():
    def swing(state):
        for _ in range(2):
            state = state + 0.1 * np.stack([state[:, 1], -np.sin(state[:, 0])], axis=1)
        return state

    check(swing, noise(301, 2))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        *(((7, 19), (19, 35)), ((2, 3, 5, 8), (2, 3, 8, 17)), ((2, 1, 5, 8), (3, 8, 4)), ((3, 5, 8), (8, 9))),
        *(((5, 8), (3, 8, 9)), ((19,), (19, 4)), ((6, 19), (19,)), ((19,), (19,)), ((8,), (2, 8, 9))),
        *(((3, 1, 8), (1, 1, 8, 9)), ((70, 1, 2, 5), (2, 5, 2)), ((4, 1), (1, 5)), ((70, 3), (3, 3))),
    ],
)
def test_products(left, right):
    x, y = noise(*left), noise(*right, seed=1)
    check(lambda x, y: x @ y, x, y)
    check(lambda x: x @ y, x)
    check(lambda y: x @ y, y)


def test_products_of_transposed_heads():
    def attend(q, k):
        q, k = (x.reshape(2, 7, 3, 8).transpose(0, 2, 1, 3) for x in (q, k))
        return (q @ k.swapaxes(-1, -2) @ k).transpose(0, 2, 1, 3).reshape(2, 7, 24)

    check(attend, noise(2, 7, 24), noise(2, 7, 24, seed=1))


def test_a_dense_layer_absorbs_its_bias_residual_and_activation():
    weight, bias = noise(20, 20), noise(20)
    check(lambda x: np.minimum(np.maximum(x @ weight.T + bias + x, 0), 2), noise(3, 5, 20), launches=1)


def test_plans_share_packed_weights():
    weight = noise(20, 20)
    model = opserve.compile(traced(lambda x: x @ weight))
    for rows in 3, 4:
        assert_same([model(x0=noise(rows, 20))], [noise(rows, 20) @ weight])
    first, second = ({id(held) for held in planned.plan._held} for planned in model._runner.plans.plans())
    assert first == second and len(first) == 2


def test_what_is_left_to_blas():
    check(lambda x: x @ x[0], noise(300, 300), references=["np::matmul"])
    check(lambda x: x.T @ x, noise(5000, 3), references=["np::matmul"])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("length", [1, 31, 32, 100, 1000])
def test_searching(dtype, length):
    table, values = (np.round(20 * noise(size)).astype(dtype) for size in (length, 203))
    if dtype != "int64":
        table[2:5], values[:3] = np.nan, (np.nan, np.inf, -np.inf)
    values = np.concatenate([values, np.sort(values), np.sort(table)])
    check(lambda a, v: (a.searchsorted(v), a.searchsorted(v, "right")), np.sort(table), values)


@pytest.mark.parametrize("count", [1, 5, 18])
def test_short_convolutions(count):
    def convolved(x, taps):
        return np.convolve(x, taps), np.convolve(taps, x, "valid")

    x, taps = noise(300, dtype="float64"), noise(count, dtype="float64")
    check(convolved, x, taps)
    taps[0] = np.inf
    check(convolved, x, taps)


def test_recursive_filters():
    b, a = signal.butter(4, 0.2)
    check(lambda x: signal.lfilter(b, a, x), noise(3, 500, dtype="float64"))


def test_counting_and_distances():
    def counted(places):
        totals = np.zeros_like(places, shape=7)
        np.add.at(totals, places, 2**60 + 1)
        return totals

    check(counted, np.arange(20) % 6, references=["check indices"])
    check(lambda a, b: abs(a[:, None] - b).sum(-1), noise(40, 13), noise(50, 13))


def test_vectors_that_nothing_reads_are_not_computed():
    a = noise(5, 5, dtype="float64")
    check(lambda a: np.linalg.svd(a).S, a, references=["np::svd without vectors"])
    check(lambda a: np.linalg.eigh(a, "U")[0], a, references=["np::eigh without vectors"])


def test_sizes_with_names_are_operands_of_loops():
    model = opserve.compile(traced(lambda x: np.where(x > 1, x / len(x), np.arange(len(x)) - len(x))))
    for x in noise(5), noise(7), noise(40):
        result = model.run({"x0": x}, profile=True)
        assert_same([*result.values()], [np.where(x > 1, x / len(x), np.arange(len(x)) - len(x))])
    assert "reference" not in {row["kind"] for row in result.profile}
