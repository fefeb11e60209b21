"""Whatever NumPy runs has NumPy's result, and the gradient of its path or an error with the line."""

import bisect
import contextlib
import decimal
import functools
import json
import math
import numbers
import operator
import pickle
import re
import statistics
import struct
import threading
import traceback
import warnings
from array import array
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from scipy import optimize, spatial, special

import opserve
from opserve.base.limits import limits
from opserve.composites.traced import why_by_value
from opserve.operators.purposes import meant_to
from tests.servers import Server
from tests.tracing.compare import assert_gradients, assert_same, check_by_value, numpys, traced

X = np.array([0.5, 2.25, 1.125])


def each(*functions, **named):
    named |= {x.__name__: x for x in functions}
    return pytest.mark.parametrize("function", named.values(), ids=named)


def compiled(function):
    return opserve.compile(traced(function), threads=1)


def kept_by_value(function):
    """Its `print` of nothing keeps it from being compiled."""

    def by_value(x):
        print(end="")
        return function(x)

    return by_value


either_tier = pytest.mark.parametrize("tier", [lambda x: x, kept_by_value], ids=["as it is", "by value"])


def assert_as_numpy(function, x=X):
    model, want = compiled(function), numpys(function, [x])
    assert_same([model(x0=x)], want)
    assert_same([model.vjp(x0=x)[0]], want)
    assert_gradients(model, function, [x])


def caught(x):
    try:
        return x * math.sqrt(x[0] - 1)
    except ValueError:
        return -x


def suppressed(x):
    with contextlib.suppress(ZeroDivisionError):
        x = x * (1 / float(x[0] - x[0]))
    return x * 3


def caught_from_errstate(x):
    try:
        with np.errstate(divide="raise"):
            return x / (x - x[0])
    except FloatingPointError:
        return x * x


def caught_from_a_warning(x):
    with warnings.catch_warnings(action="error"):
        try:
            return np.log(x - 1)
        except RuntimeWarning:
            return x * x


def caught_from_linalg(x):
    try:
        return np.linalg.solve(np.outer(x, [1, 1, 0]), x)
    except np.linalg.LinAlgError:
        return x * x


def caught_from_an_index(x):
    try:
        return x[int(x[1] * 2)] * x
    except IndexError:
        return x * x


def caught_from_shapes(x):
    try:
        return x + np.ones(4)
    except ValueError:
        return x * x


def matched(x):
    match x.sum():
        case float():
            return x * 2
    return x


@functools.singledispatch
def dispatched(value):
    return 1.0


dispatched.register(float, lambda value: value * 2)


def view_of_a_plain_array(x):
    grid = np.zeros((2, 3))
    row, column, flat = grid[0], grid.T[1], grid.reshape(-1)
    row += x
    column *= x[:2]
    flat[-1] = x[0]
    return grid * row


def written_through_flat(x):
    grid = np.zeros((3, 3))
    grid.flat[::4] = x
    return grid


def written_as_out(x):
    out = np.empty(3)
    np.multiply(x, x, out=out)
    np.add.at(out, [0, 0], x[1:])
    return out


def written_into_its_input(x):
    x *= x
    x[0] = 1
    return x


def written_into_integers(x):
    whole = np.zeros(3, int)
    whole[:] = x * 3
    return whole * x


def written_into_parts(x):
    z = np.zeros(3, complex)
    z.real, z.imag = x, x * x
    return abs(z)


def given_another_shape(x):
    y = x * x
    y.shape = (3, 1)
    return y


def sorted_in_place(x):
    y = x * x
    y.sort()
    return y


def generated(x):
    def running(values):
        total = 0.0
        for value in values:
            total += float(value)
            yield math.exp(-total)

    return np.fromiter(running(x), float)


def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments) * 2

    return wrapper


@logged
@np.errstate(all="ignore")
def decorated(x):
    return np.array([math.sin(x[0]), float(x[1])])


@contextlib.contextmanager
def doubled(x):
    yield math.exp(x[0]) * 2


def managed(x):
    with doubled(x) as gain:
        return x * gain


class Circle:
    def __init__(self, radius):
        self.radius = radius

    @property
    def radius(self):
        return self.__radius

    @radius.setter
    def radius(self, value):
        self.__radius = float(value)

    @functools.cached_property
    def area(self):
        return math.pi * math.pow(self.radius, 2)

    def __getitem__(self, angle):
        return math.cos(angle) * self.radius

    def __neg__(self):
        return -math.sqrt(self.radius)


class Ring(Circle):
    def __init__(self, radius):
        super().__init__(math.sqrt(radius))


def without_source(text):
    exec(text, scope := {"np": np, "math": math})
    return scope["function"]


@either_tier
@each(
    caught, suppressed, caught_from_errstate, caught_from_a_warning, caught_from_linalg, caught_from_an_index,
    caught_from_shapes, view_of_a_plain_array, written_through_flat, written_as_out,
    written_into_its_input, written_into_integers, sorted_in_place,
    generated, decorated,
    real=lambda x: x * (2 if isinstance(x[0], numbers.Real) else 3),
    type_name=lambda x: x * len(type(float(x[0])).__name__),
    class_name=lambda x: x * len(x[0].__class__.__name__),
    has_length=lambda x: x * (2 if hasattr(x[0], "__len__") else 3),
    is_true=lambda x: x * (2 if (float(x[0]) > 0) is True else 3),
    text=lambda x: x * len(f"{x[1]:.3f}"),
    two_lambdas=lambda x: (lambda a: math.exp(a[0]))(x) * (lambda a: math.sin(a[1]))(x),
    sorted_by_key=lambda x: np.array(sorted(x, key=lambda v: -math.exp(v))),
    reduced=lambda x: functools.reduce(operator.mul, map(math.exp, x)),
    looked_up=lambda x: x * bisect.bisect([0, 1, 2], x[2]),
    listed=lambda x: np.array([math.log(v) for v in x.tolist()]),
    vectorized=lambda x: np.vectorize(lambda v: math.exp(v) if v > 1 else v)(x),
    along_an_axis=lambda x: np.apply_along_axis(lambda v: float(v @ v), 1, np.outer(x, x)),
    piecewise=lambda x: np.piecewise(x, [x < 1, x >= 1], [lambda v: v * v, np.sqrt]),
    integer_power=lambda x: x * int(x[1]) ** -1,
    large_integer=lambda x: x * (int(x[1]) ** 70 / 2**70),
    remainder=lambda x: np.array(divmod(float(x[1]), -float(x[2]) * 0.9)),
    rounded=lambda x: x * round(x[1]) * round(float(x[2]), 1),
    whole=lambda x: x * float(x[0]).is_integer(),
    parts_of_a_float=lambda x: x * math.modf(x[1])[0] * math.ldexp(x[0], 2),
    exec_plain=without_source("def function(x): return np.array([math.exp(x[0]), float(x[1])]) * x[2]"),
    exec_loop=without_source(
        "def function(x):\n y = np.zeros(3)\n for i, v in enumerate(x):\n"
        "  if v > 1: y[i] = math.log(v)\n return y"
    ),
    exec_types=without_source(
        "def function(x): return x * (2 if type(x[0]) is np.float64 and isinstance(x[0], float) else 3)"
    ),
    exec_dtype=without_source("def function(x): return x.astype(float) * np.ones(3, float) * int(x[1])"),
)  # fmt: skip
def test_python_means_what_it_means_beside_numpy(function, tier):
    assert_as_numpy(tier(function))


@either_tier
@each(
    beside_a_float=lambda x: x * float(x[0]),
    beside_math=lambda x: x * math.exp(x[0]),
    beside_a_scalar=lambda x: x * np.float64(x[0]),
    floats_alone=lambda x: float(x[0]) / 3,
    summed=lambda x: sum(x) * x,
    larger=lambda x: max(x[1], 0.1) * np.ones(2, "float16"),
    item=lambda x: x * x.sum().item(),
    listed=lambda x: np.array([x[0], float(x[1])]),
    integer=lambda x: x * int(x[1]),
    function_of_a_float=lambda x: x * np.exp(float(x[0])),
    where=lambda x: np.where(x > 1, x, float(x[0])),
)
def test_float32_beside_pythons_numbers(function, tier):
    assert_as_numpy(tier(function), X.astype("float32"))


def stored_in_a_buffer(x):
    return x + array("d", [x[0]])[0]


def stored_in_records(x):
    table = np.zeros(3, [("mass", float)])
    table["mass"] = x
    return x + table["mass"]


def run_in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return x + pool.submit(np.exp, x).result()


@each(
    stored_in_a_buffer,
    stored_in_records,
    run_in_a_thread,
    hull=lambda x: x + spatial.ConvexHull(np.stack([x, x * x], 1)).volume,
    special=lambda x: x + special.struve(0, x),
    packed=lambda x: x + struct.unpack("d", struct.pack("d", x[0]))[0],
    as_bytes=lambda x: x + np.frombuffer(x.tobytes()),
    pickled=lambda x: x + pickle.loads(pickle.dumps(x)),
    as_text=lambda x: x + float(str(x[0])),
    formatted=lambda x: x + float(f"{x[0]:.17g}"),
    as_json=lambda x: x + json.loads(json.dumps(x.tolist()))[0],
    as_decimal=lambda x: x + float(decimal.Decimal(float(x[0]))),
    as_fraction=lambda x: x + float(Fraction(float(x[0]))),
    statistics=lambda x: x + statistics.stdev(x.tolist()),
    objects=lambda x: x + (x.astype(object) ** 2).astype(float),
    masked=lambda x: x + np.ma.masked_less(x, 1).mean(),
    reinterpreted=lambda x: x + x.view("int64").view("float64"),
    remembered=lambda x: x + functools.cache(math.exp)(x[0]),
    drawn_around=lambda x: x + np.random.default_rng(0).normal(x, 1.0),
)
def test_a_gradient_is_right_or_an_error_with_the_line(function):
    model = compiled(function)
    assert_same([model(x0=X)], numpys(function, [X]))
    assert_same([model.vjp(x0=X)[0]], numpys(function, [X]))
    try:
        assert_gradients(model, function, [X])
    except opserve.OpserveError as error:
        line = int(str(error).partition("test_by_value.py:")[2].split()[0])
        assert line in {number for *_, number in function.__code__.co_lines()}, error


@each(
    matched,
    managed,
    written_into_parts,
    given_another_shape,
    single_dispatch=lambda x: x * dispatched(x[0]),
    setter=lambda x: x * Circle(x[0]).radius,
    cached_property=lambda x: x * Circle(x[0]).area,
    subscript=lambda x: x * Circle(2.0)[x[0]],
    negation=lambda x: x * -Circle(x[0]),
    inherited=lambda x: x * Ring(x[0]).radius,
    exec_class=without_source(
        "class A:\n def f(self, v): return math.exp(v)\ndef function(x): return x * A().f(x[0])"
    ),
)
def test_python_that_may_not_be_followed_has_its_result_and_no_wrong_gradient(function):
    model = compiled(function)
    assert_same([model(x0=X), model.vjp(x0=X)[0]], numpys(function, [X]) * 2)
    try:
        assert_gradients(model, function, [X])
    except opserve.OpserveError as error:
        assert re.search(r"(test_by_value.py|<string>):\d+ in", str(error))


def test_an_escape_bars_only_the_inputs_that_have_left():
    model = opserve.compile(traced(lambda x, y: x * special.struve(0, y), 2))
    _, backward = model.vjp({"x0": X, "x1": X}, wrt=["x0"])
    np.testing.assert_allclose(backward(np.ones(3))["x0"], special.struve(0, X))
    with pytest.raises(opserve.OpserveError, match=r"test_by_value.py:\d+ .* through .*struve"):
        model.vjp({"x0": X, "x1": X}, wrt=["x1"])[1](np.ones(3))


def halved_until_near(x):
    low, high = 0.0, 4.0
    while high - low > 1e-12:
        middle = (low + high) / 2
        low, high = (low, middle) if middle**3 > x[0] else (middle, high)
    return low


def halved_by_where(x):
    low, high = np.zeros(3), np.full(3, 4.0)
    for _ in range(12):
        middle = (low + high) / 2
        is_past = middle**3 > x
        low, high = np.where(is_past, low, middle), np.where(is_past, middle, high)
    return low


def halved_by_signs(x):
    low, high = 0.0, 4.0
    for _ in range(50):
        middle = (low + high) / 2
        if (low**3 - x[0]) * (middle**3 - x[0]) <= 0:
            high = middle
        else:
            low = middle
    return low


@each(halved_until_near, halved_by_where, halved_by_signs)
def test_bisection_has_no_silent_zero(function):
    model = compiled(function)
    assert_same([model(x0=X)], numpys(function, [X]))
    with pytest.raises(opserve.OpserveError, match=r"test_by_value.py:\d+ .*brentq"):
        assert_gradients(model, function, [X])


def counted_above_a_level(x):
    count = 0
    for level in np.linspace(0, 0.49, 30):
        count += 1 if x[0] > level else 0
    return count * 1.0


def iterated_until_near(x):
    root = 1.0
    while abs(root * root - x[1]) > 1e-14:
        root = 0.9 * root + 0.1 * x[1] / root
    return root


@each(counted_above_a_level, iterated_until_near)
def test_other_loops_that_compare_are_not_taken_for_bisection(function):
    assert_as_numpy(function)


def turned_down(x):
    if x[0] < 1:
        raise ValueError(f"{x[0]} is too small")
    return x


def asserted(x):
    assert x.min() > 1
    return x


def strict(x):
    with np.errstate(invalid="raise"):
        return np.sqrt(x - 1)


def unused(x):
    math.log(x[0] - 1)
    return x


@each(
    turned_down,
    asserted,
    strict,
    unused,
    domain=lambda x: math.sqrt(x[0] - 1),
    overflow=lambda x: math.exp(x[1] * 1000),
    power=lambda x: float(x[1]) ** 1000,
    zero_to_a_power=lambda x: (float(x[0]) - 0.5) ** -1,
    division=lambda x: 1 / (float(x[0]) - 0.5),
    division_by_a_literal=lambda x: float(x[0]) / 0,
    not_whole=lambda x: int(x[0] * np.nan),
    ambiguous=lambda x: x if x > 0 else -x,
    misspelt=lambda x: x.summ(),
)
def test_what_python_raises_is_an_error_with_the_users_line(function):
    with pytest.raises(Exception) as raised:
        function(X)
    lines = [x.lineno for x in traceback.extract_tb(raised.tb) if x.filename == __file__]
    model = compiled(function)
    for call in model, model.vjp:
        with pytest.raises(opserve.OpserveError, match=rf"test_by_value.py:{lines[-1]} "):
            call(x0=X)


def test_what_a_compiled_step_refuses_is_the_callers_fault():
    with pytest.raises(opserve.InvalidInput, match=r"test_by_value.py.*index 4 is out of bounds"):
        compiled(lambda x: x[int(x[1] * 2)])(x0=X)
    with pytest.raises(opserve.InvalidInput, match="Singular"):
        compiled(lambda x: np.linalg.inv(np.outer(x, [1, 1, 0])))(x0=X)


def test_a_traceback_has_the_users_own_lines():
    with pytest.raises(opserve.OpserveError) as raised:
        compiled(lambda x: turned_down(x) * 2)(x0=X)
    shown = "".join(traceback.format_exception(raised.value))
    assert "turned_down(x) * 2" in shown and "ValueError: 0.5 is too small" in shown


@each(caught, generated, view_of_a_plain_array, stored_in_records)
def test_grad_runs_it_once(function):
    runs = []

    def counted(x):
        runs.append(1)
        return function(x).sum()

    model = compiled(counted)
    with contextlib.suppress(opserve.OpserveError):
        model.grad(x0=X)
    assert len(runs) == 1


def test_other_threads_see_numpy_and_the_function_unchanged():
    inside, done, seen = threading.Event(), threading.Event(), []

    def function(x):
        if threading.current_thread() is threading.main_thread():
            inside.set()
            done.wait(10)
        return np.zeros(3) + math.exp(x[0])

    def other():
        inside.wait(10)
        seen.extend([function(X), function.__code__, np.zeros, math.exp])
        done.set()

    before = [function.__code__, np.zeros, math.exp]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(other)
        compiled(function).vjp(x0=X)
    assert type(seen[0]) is np.ndarray and seen[1:] == before


def test_threads_have_their_own_recordings():
    model = compiled(iterated_until_near)
    with ThreadPoolExecutor(4) as pool:
        grads = pool.map(lambda k: model.vjp(x0=X * k)[1](1.0)["x0"][1], range(1, 5))
        np.testing.assert_allclose([*grads], 0.5 / np.sqrt(X[1] * np.arange(1, 5)))


def test_a_recording_past_the_memory_limit_is_an_error_that_harms_no_other_call(monkeypatch):
    def function(x):
        print(end="")
        y = x[0] * np.ones(10_000)
        for _ in range(int(x[1])):
            y = np.sin(y)
        return y.sum()

    model = compiled(function)
    monkeypatch.setattr(limits, "memory", 4 << 20)
    with pytest.raises(opserve.TooLarge, match=r"test_by_value.py:\d+ .*memory"):
        model.grad(x0=X * 100)
    assert_as_numpy(function, X + 0.1)


def test_onnx_refuses_it_with_the_line(tmp_path):
    with pytest.raises(opserve.OpserveError, match=r"test_by_value.py:\d+ in by_value, `print"):
        graph = traced(kept_by_value(np.exp))
        opserve.save(graph, tmp_path / "model.onnx", shapes={"x0": (3,)}, dtypes={"x0": "float64"})
    assert not (tmp_path / "model.onnx").exists()


PLUGIN = """
import itertools
import numpy as np
import opserve

rng, count = np.random.default_rng(0), itertools.count(1)

@opserve.op(trace=True)
def halved(x):
    print(end="")
    while x.max() > 1:
        x = x / 2
    return x

@opserve.op(trace=True)
def noisy(x):
    return x * rng.random(len(x))

@opserve.op(trace=True)
def counting(x):
    return x * next(count)

@opserve.op(trace=True)
def seeded(x, *, rng: opserve.Random):
    print(end="")
    return x * rng.random(len(x))
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    (plugin := (folder := tmp_path_factory.mktemp("by_value")) / "plugin.py").write_text(PLUGIN)
    flags = "--plugin", plugin, "--workers", 1, "--threads", 1, "--timeout", 3
    with Server(folder, *flags) as server, server.client() as client:
        yield client


@pytest.mark.parametrize("name", ["halved", "seeded"])
def test_a_later_backward_takes_the_same_path(served, name):
    result, backward = served.op(name).vjp(X)
    np.testing.assert_allclose(backward(np.ones(3)), result / X)


@pytest.mark.parametrize("name", ["noisy", "counting"])
def test_a_later_backward_that_cannot_repeat_its_forward_is_an_error(served, name):
    _, backward = served.op(name).vjp(X)
    with pytest.raises(opserve.OpserveError, match=r"plugin.py:\d+ .*`grad`"):
        backward(np.ones(3))
    result, grad = served.op(name).grad(X, out_grads=[np.ones(3)])
    np.testing.assert_allclose(grad, result / X)


@pytest.mark.slow
def test_an_endless_loop_ends_at_the_time_out_and_harms_no_other_call(served):
    halved = served.op("halved")
    for call in halved, functools.partial(halved.grad, out_grads=[np.ones(3)]):
        with pytest.raises(opserve.OpserveError, match="seconds"):
            call(X * np.inf)
        np.testing.assert_array_equal(halved(X), X / 4)


def test_a_call_that_the_function_fails_on_leaves_larger_ones_compiled():
    def spread(x):
        low, middle, high = x
        return (high - low) / middle

    call = traced(spread).outputs[0].node.bind()
    with pytest.raises(opserve.OpserveError, match="not enough values"):
        call.forward([np.ones(2)])
    with meant_to("run"):
        assert not why_by_value(call, [np.ones(3)])


def taylor_series(x):
    total, term, factorial, k = 0.0, 1.0, 1, 0
    while term > 1e-14:
        total, k = total + term, k + 1
        factorial *= k
        term = x[0] ** k / factorial
    return total


def test_a_shift_by_a_traced_count_may_pass_64_bits():
    check_by_value(
        lambda x: x * float(1 << int(x[0] * 20)), np.array([5.01]), reason="64 bits", gradient=False
    )


def squared_count(x):
    count = int(x[0] * 1e12)
    return x * float(count * count + count)


@each(
    taylor_series,
    squared_count,
    huge=lambda x: x * int(x[0] * 1e30),
    complex_root=lambda x: x * abs(float(-x[0]) ** 0.5),
)
def test_where_a_compiled_step_fails_and_python_has_a_result_it_is_given(function):
    x, graph = np.array([5.01, 0.5]), traced(function)
    model, alone = opserve.compile(graph), opserve.compile(graph.outputs[0].node.call.operator)
    want, step = function(x), np.array([0, 1e-6])
    slope = np.sum(function(x + step) - function(x - step)) / 2e-6
    weights = [np.ones_like(want)]
    np.testing.assert_allclose(model(x0=x), want, rtol=1e-12)
    np.testing.assert_allclose(alone.map(np.stack([x, x])), [want, want], rtol=1e-12)
    for grad in alone.grad(x, out_grads=weights)[1], model.vjp(x0=x)[1](*weights)["x0"]:
        np.testing.assert_allclose(grad[1], slope, rtol=1e-4)


def talkative(x):
    print(f"the sum is {x.sum():.2f}")
    return x[1:]


def strict(x):
    with np.errstate(all="raise"):
        return np.log(x[1:])


@each(
    talkative,
    strict,
    drawing=lambda x: x[1:] + np.random.rand(2) * np.random.default_rng().normal(),  # noqa: NPY002
    root=lambda x: x[1:] * optimize.brentq(lambda y: y**2 - x[0], 0, 9),
    roots=lambda x: optimize.fsolve(lambda y: y**2 - x[1:], x[1:]),
)
def test_shapes_that_depend_on_no_value_are_inferred(function, capsys):
    graph, draws = traced(function), pickle.dumps(np.random.get_state())  # noqa: NPY002
    call = graph.outputs[0].node.bind()
    assert why_by_value(call, [X]) and call.infer([(3,)], [X.dtype]).outputs == [(2,)]
    assert not capsys.readouterr().out and draws == pickle.dumps(np.random.get_state())  # noqa: NPY002
    assert opserve.compile(graph)(x0=X).shape == (2,)


def test_a_shape_that_depends_on_a_draw_is_not_inferred():
    call = traced(lambda x: x[1:] if np.random.rand() < 0.5 else x).outputs[0].node.bind()  # noqa: NPY002
    assert call.infer([(3,)]).outputs == [(None,)]


def test_windows_count_as_their_source_against_the_memory_limit(monkeypatch):
    monkeypatch.setattr(limits, "memory", 20_000_000)
    x = np.random.default_rng(0).random(100_000)
    model = compiled(lambda x: np.lib.stride_tricks.sliding_window_view(x, 1000).mean(1))
    np.testing.assert_allclose(model(x0=x), np.convolve(x, np.full(1000, 1e-3), "valid"))
    assert model.vjp(x0=x)[1](np.ones(99_001))["x0"].sum() == pytest.approx(99_001)
    with pytest.raises(opserve.TooLarge):
        compiled(lambda x: np.sort(np.lib.stride_tricks.sliding_window_view(x, 1000)))(x0=x)
