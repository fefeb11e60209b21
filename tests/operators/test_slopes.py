"""Derivatives against mpmath's differences, at tiny, huge, equal and infinite values, in both precisions."""

import functools
import itertools
import math

import numpy as np
import pytest
from mpmath import mp
from scipy import special

import opserve
from opserve.base.arrays import to_host
from opserve.composites.formulas import DefinedOperator
from opserve.expr.functions import FUNCTIONS
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.primitives.ufuncs import PARAMETRIC, UFUNCS
from opserve.testing import strict

TOLERANCES = {"float32": 3e-5, "float64": 1e-8}


def signed(*sizes):
    """Rounded to float32 where they fit, so that both precisions share their references."""
    return [sign * (float(np.float32(x)) if 1e-38 < x < 1e38 else x) for x in sizes for sign in (1, -1)]


ALONE = signed(1e-300, 1e-30, 1e-10, 1e-4, 0.03, 0.15, 0.7, 0.9999, 1.0001, 3.3, 9.1, 20.3, 30.3, 90.3, 130.3)
ALONE += signed(711.3, 3e4 + 0.25, 1e9, 1e30, 1e300)
PAIRED = [*signed(1e-200, 1e-23, 0.1, 1, 30.3, 1e9, 1e23, 1e200), signed(1.00001)[0]]


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def ndtr(x):
    return erfc(-x / mp.sqrt(2)) / 2


def erfc(x):
    return mp.erfc(x) if abs(x) < 1e6 else erfcx(x) * mp.exp(-x * x) if x > 0 else 2 - erfc(-x)


def erfcx(x):
    return mp.exp(x * x) * erfc(x) if x < 1e6 else (1 - 1 / (2 * x * x)) / (x * mp.sqrt(mp.pi))


def erfcinv(x):
    if x > 1e-5:
        return mp.erfinv(1 - x)
    return mp.findroot(lambda y: mp.log(mp.erfc(y) / x), special.erfcinv(float(x)))


def gammaln(x):
    return mp.re(mp.loggamma(x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def elu(x):
    return x if x > 0 else mp.expm1(x)


def cbrt(x):
    return mp.sign(x) * mp.cbrt(abs(x))


def same(x):
    return x


# fmt: off
UNARY = {
    **{name: getattr(mp, name) for name in ("sqrt", "exp", "expm1", "log", "log1p", "log10", "erf")},
    **{name: getattr(mp, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "gamma": mp.gamma, "fabs": abs, "erfinv": mp.erfinv, "degrees": mp.degrees, "radians": mp.radians,
    **{f"arc{name}": getattr(mp, f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **dict.fromkeys(["positive", "conjugate", "real"], same),
    "negative": lambda x: -x, "absolute": abs, "reciprocal": lambda x: 1 / x, "square": lambda x: x * x,
    "cbrt": cbrt, "exp2": lambda x: 2**x, "log2": lambda x: mp.log(x, 2), "sinc": mp.sincpi,
    "rad2deg": mp.degrees, "deg2rad": mp.radians, "erfc": erfc, "erfcx": erfcx, "erfcinv": erfcinv,
    "ndtr": ndtr, "log_ndtr": lambda x: mp.log(ndtr(x)), "ndtri": lambda x: -mp.sqrt(2) * erfcinv(2 * x),
    "expit": logistic, "log_expit": lambda x: -softplus(-x), "logit": lambda x: mp.log(x / (1 - x)),
    "gammaln": gammaln, "psi": mp.digamma, "entr": lambda x: -x * mp.log(x), "exp1": mp.e1, "expi": mp.ei,
    **{f"{kind}{n}": functools.partial(getattr(mp, f"bessel{kind}"), n) for kind in "jiky" for n in (0, 1)},
    "i0e": lambda x: mp.besseli(0, x) * mp.exp(-abs(x)),
}
BINARY = {
    "add": lambda x, y: x + y, "subtract": lambda x, y: x - y, "multiply": lambda x, y: x * y,
    "divide": lambda x, y: x / y, "power": mp.power, "float_power": mp.power, "maximum": max, "minimum": min,
    "fmax": max, "fmin": min, "hypot": mp.hypot, "arctan2": mp.atan2, "remainder": lambda x, y: x % y,
    "fmod": lambda x, y: mp.sign(x) * (abs(x) % abs(y)), "copysign": lambda x, y: abs(x) * mp.sign(y),
    "logaddexp": lambda x, y: mp.log(mp.exp(x) + mp.exp(y)),
    "logaddexp2": lambda x, y: mp.log(2**x + 2**y, 2),
    "betaln": lambda x, y: gammaln(x) + gammaln(y) - gammaln(x + y), "xlogy": lambda x, y: x * mp.log(y),
    "xlog1py": lambda x, y: x * mp.log1p(y), "rel_entr": lambda x, y: x * mp.log(x / y),
    "kl_div": lambda x, y: x * mp.log(x / y) - x + y,
    "huber": lambda x, y: y * y / 2 if abs(y) <= x else x * (abs(y) - x / 2),
}
OTHERS = {
    "rsqrt": lambda x: 1 / mp.sqrt(x), "rcbrt": lambda x: 1 / cbrt(x), "sigmoid": logistic, "abs": abs,
    "softsign": lambda x: x / (1 + abs(x)), "softrelu": softplus, "relu": lambda x: max(x, 0),
    "elu": lambda x: x if x > 0 else elu(x) / 4, "gelu": lambda x: x * ndtr(x),
    "leaky": lambda x: max(x, x / 4),
    "Elu": elu, "Celu": elu, "Swish": lambda x: x * logistic(x), "Mish": lambda x: x * mp.tanh(softplus(x)),
}
EXACT = UNARY | BINARY | OTHERS
CASES = [
    *((f"np::{name}", {}, name) for name in UNARY | BINARY),
    *((name, {}, name) for name in UNARY | OTHERS if name in registry.builtins),
    ("broadcast_div", {}, "divide"), ("broadcast_power", {}, "power"), ("broadcast_hypot", {}, "hypot"),
    *(("Activation", {"act_type": x}, x) for x in ("relu", "sigmoid", "tanh", "softrelu", "softsign")),
    *(("LeakyReLU", {"act_type": name}, name) for name in ("leaky", "elu", "gelu")),
    *((f"onnx::{name}", {}, name) for name in ("Elu", "Celu", "Swish", "Mish")),
    ("onnx::Gelu", {}, "gelu"), ("onnx::Softplus", {}, "softrelu"), ("onnx::Sigmoid", {}, "sigmoid"),
]
FORMULAS = {
    **{f"{name}(x)": name for name in FUNCTIONS if name in EXACT},
    **{f"a{name}(x)": f"arc{name}" for name in ("sin", "cos", "tan")},
    "x / y": "divide", "x ** y": "power",
}
# fmt: on
# Outside these sizes the functions themselves lose the phase, or mpmath takes seconds.
SIZES = dict.fromkeys(["j0", "j1", "y0", "y1"], (1e-31, 1e5)) | dict.fromkeys(["k0", "k1"], (1e-31, 21))
SIZES |= dict.fromkeys(["remainder", "fmod"], (0.01, 100))


@functools.cache
def differences(name, point, place):
    """The slopes just below and just above, with as many digits as it takes to see them. None at a pole."""
    point = [*map(mp.mpf, point)]
    x, orders = point[place], max(0, *(int(mp.log10(abs(y))) for y in point))
    for digits in 45 + orders, 720:
        with mp.workdps(digits):
            step = min(abs(x), 1) * mp.mpf(10) ** -20
            try:
                low, mid, high = (
                    EXACT[name](*point[:place], x + h, *point[place + 1 :]) for h in (-step, 0, step)
                )
            except ValueError:
                return None
            slopes = (mid - low) / step, (high - mid) / step
            if abs(high - low) > max(abs(mid), 1) * mp.mpf(10) ** (15 + orders * (len(point) - 1) - digits):
                break
    return slopes


def assert_slopes(operator, kwargs, name, dtype):
    limits, count = np.finfo(dtype), 2 if name in BINARY else 1
    least, most = SIZES.get(name, (float(limits.tiny), float(limits.max)))
    points = [
        *itertools.product(
            [x for x in (PAIRED if count == 2 else ALONE) if least < abs(x) < most], repeat=count
        )
    ]
    if "power" in name:  # float32 can't tell whether a huge exponent less one is odd
        points = [(x, y) for x, y in points if x > 0 or abs(y) < 2**24]
    inputs = [np.array(column, dtype) for column in zip(*points, strict=True)]
    call = Call(operator, kwargs, input_count=count)
    (output,) = call.forward(inputs).outputs
    grads, wrong, checked = call.backward([np.ones_like(output)], inputs), [], 0
    for at, place in itertools.product(np.flatnonzero(np.isfinite(output)), range(count)):
        sides, got = differences(name, points[at], place), float(grads[place][at])
        if sides and all(isinstance(x, mp.mpf) and abs(x) < float(limits.max) for x in sides):
            slack, checked = TOLERANCES[dtype] * max(map(abs, sides)) + 100 * float(limits.tiny), checked + 1
            if not min(sides) - slack <= got <= max(sides) + slack:
                wrong.append((points[at], place, got, float(sides[0])))
    assert checked > 3 and not wrong, wrong[:6]


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # of slopes that float32 can't hold
@pytest.mark.parametrize(("op", "kwargs", "name"), CASES, ids=[f"{op}-{name}" for op, _, name in CASES])
def test_an_operators_slopes(op, kwargs, name):
    for dtype in TOLERANCES:
        assert_slopes(registry.builtins[op], kwargs, name, dtype)


@pytest.mark.parametrize(("text", "name"), FORMULAS.items())
def test_a_formulas_slopes(text, name):
    for dtype in TOLERANCES:
        assert_slopes(DefinedOperator("f", ["x", "y"][: 1 + (name in BINARY)], text, {}), {}, name, dtype)


def test_no_rule_is_left_out():
    plain = {"heaviside", "ldexp", "nextafter", "where", "imag", "sign"}
    # These have the textbook's formulas, and are held to differences at ordinary values only.
    plain |= {"beta", "binom", "dawsn", "erfi", "i1e", "lambertw", "wofz", *PARAMETRIC}
    assert {name for name, row in UFUNCS.items() if any(row.gradients)} == {*UNARY, *BINARY, *plain}


@pytest.fixture(params=[np, strict], ids=["host", "device"])
def xp(request):
    return request.param


def gradients(xp, op, *inputs, grad=None, **kwargs):
    call, inputs = Call(registry.builtins[op], kwargs), [*map(xp.asarray, inputs)]
    (output,) = call.forward(inputs, 0, xp).outputs
    grad = xp.ones_like(output) if grad is None else xp.asarray(np.asarray(grad, output.dtype))
    return [*map(to_host, call.backward([grad], inputs, xp=xp))]


INF = math.inf
VANISHING = ["arctan", "arcsinh", "tanh", "expit", "erf", "erfc", "ndtr", "i0e", "reciprocal", "cbrt"]


@pytest.mark.parametrize("dtype", ["float16", *TOLERANCES])
@pytest.mark.parametrize(
    ("op", "kwargs", "inputs", "slopes"),
    [
        *((f"np::{name}", {}, [[-INF, INF]], [[0, 0]]) for name in VANISHING),
        *((f"np::{x}", {}, [[INF]], [[0]]) for x in ("log", "log1p", "sqrt", "erfcx", "log_ndtr", "k1")),
        *((f"np::{name}", {}, [[-INF]], [[0]]) for name in ("exp", "expm1", "expi")),
        ("np::log_expit", {}, [[-INF, INF]], [[1, 0]]),
        ("np::sinc", {}, [[0]], [[0]]),
        ("np::i1", {}, [[0]], [[0.5]]),
        ("Activation", {"act_type": "softrelu"}, [[-INF, INF]], [[0, 1]]),
        ("LeakyReLU", {"act_type": "gelu"}, [[-INF, INF]], [[0, 1]]),
        ("np::logaddexp", {}, [[-INF, INF, INF, -INF], [-INF, INF, 1, 1]],
         [[0.5, 0.5, 1, 0], [0.5, 0.5, 0, 1]]),
        ("np::hypot", {}, [[-INF, 0], [1, 0]], [[-1, 0], [0, 0]]),
        ("np::arctan2", {}, [[INF, 1, 0], [1, INF, 0]], [[0, 0, 0], [0, 0, 0]]),
        ("np::power", {}, [[INF, 2, 0.5, 0], [-1, -INF, INF, 2]], [[0, 0, 0, 0], [0, 0, 0, 0]]),
        ("np::maximum", {}, [[INF, -INF, 2], [INF, 1, 2]], [[0.5, 0, 0.5], [0.5, 1, 0.5]]),
        ("np::xlogy", {}, [[0, 0], [0, -1]], [[-INF, math.nan], [0, 0]]),
        ("np::rel_entr", {}, [[0], [0]], [[math.nan], [0]]),
        ("np::kl_div", {}, [[0, 1], [0, INF]], [[math.nan, -INF], [1, 1]]),
    ],
)  # fmt: skip
def test_limits(xp, op, kwargs, inputs, slopes, dtype):
    found = gradients(xp, op, *np.array(inputs, dtype), **kwargs)
    np.testing.assert_allclose(found, slopes, atol=1e-4 if dtype == "float16" else 1e-30)


@pytest.mark.parametrize("name", UNARY | BINARY)
def test_the_device_has_what_the_rules_call(name):
    inputs = np.float32([[0.3, 0.6], [0.7, 0.2]])[: 1 + (name in BINARY)]
    np.testing.assert_allclose(*(gradients(xp, f"np::{name}", *inputs) for xp in (strict, np)), rtol=1e-6)


def test_percentiles_have_a_gradient_by_their_rank():
    assert gradients(np, "_npi_percentile", np.float64([1, 5]), np.float64([30]))[1] == pytest.approx([0.04])


def exact_gradient(function, data, grad):
    def total(place, step):
        moved = [mp.mpf(float(x)) + step * (at == place) for at, x in enumerate(data)]
        return mp.fdot(grad, function(moved))

    with mp.workdps(1500):
        step = mp.mpf(10) ** -400
        return [float((total(at, step) - total(at, -step)) / (2 * step)) for at in range(len(data))]


PRODUCTS = [
    np.float32([1e-30, 1e-20]), np.float32([1e-30, 1, 1e30, 1e30, 1e-30]), np.float32([1e30, 0, -1e-9]),
    np.float32([0, 2, 0]), np.float32([1e-30, 1e-30, 1e30, 1e25]), np.float64([1e-200, -1e-200, 3]),
]  # fmt: skip


@pytest.mark.parametrize("data", [*PRODUCTS, np.float64([1e-300, 3, 1e300, 1e300, 1e-300])], ids=str)
@pytest.mark.parametrize("op", ["np::prod", "prod"])
def test_a_product_whose_parts_leave_the_range(xp, op, data):
    want = np.array(exact_gradient(lambda x: [mp.fprod(x)], data, [1]))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(gradients(xp, op, data)[0], want.astype(data.dtype), rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("data", PRODUCTS, ids=str)
def test_a_running_product_whose_parts_leave_the_range(xp, data):
    last = [0] * (len(data) - 1) + [1]
    want = gradients(xp, "np::prod", data)
    np.testing.assert_allclose(gradients(xp, "np::cumprod", data, grad=last, axis=0), want, rtol=1e-6)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "data", [[-1e9] * 3, [1e30] * 2, [-1e4, -1e4 + 1, 50, -30, 51], [-INF, 0, -INF, 1]], ids=str
)
def test_sums_of_exponentials(xp, data, dtype):
    data, grad = np.array(data, dtype), [0, *range(1, len(data))]
    finite = np.maximum(data, -1e30)
    want = exact_gradient(
        lambda x: [mp.log(mp.fsum(map(mp.exp, x[: n + 1]))) for n in range(len(x))], finite, grad
    )
    found = gradients(xp, "np::accumulate", data, grad=grad, axis=0, combine="logaddexp")[0]
    np.testing.assert_allclose(found, want, rtol=TOLERANCES[dtype], atol=1e-37)
    whole = exact_gradient(lambda x: [mp.log(mp.fsum(map(mp.exp, x)))], finite, [1])
    np.testing.assert_allclose(
        traced_gradient(lambda x: special.logsumexp(x), data), whole, rtol=TOLERANCES[dtype], atol=1e-37
    )


def traced_gradient(function, x):
    graph = opserve.Graph()
    graph.outputs = [graph.trace(function, graph.input("x", x.shape, x.dtype))]
    y, backward = opserve.compile(graph, threads=1).vjp(x=x)
    return backward(np.ones_like(y))["x"]


@pytest.mark.parametrize(
    ("function", "x", "want"),
    [
        (lambda x: np.linalg.norm(x), [0, 0], [0, 0]),
        (lambda x: np.linalg.norm(x), [3e18, -4e18], [0.6, -0.8]),
        (lambda x: np.linalg.norm(x, 3), [0, 2e-9], [0, 1]),
        (lambda x: np.sign(x[0] + 1j * x[1]).real, [3, 4], [16 / 125, -12 / 125]),
        (lambda x: x.std(), [5, 5], [0, 0]),
        (lambda x: np.sqrt(np.maximum(x, 0)), [-1, 4], [0, 0.25]),
        (lambda x: np.fmod(x[0], x[1]), [1, 0.1], [1, -9]),
    ],
)
def test_kinks(function, x, want):
    np.testing.assert_allclose(traced_gradient(function, np.float32(x)), want, rtol=1e-5)
