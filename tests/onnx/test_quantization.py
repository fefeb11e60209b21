"""Quantized operators: exact sums, constant weights, and packed formats against ONNX's reference."""

import numpy as np
import onnx.reference
import pytest

import opserve
from opserve.dialects.onnx.operators.gguf import GGUF_FORMATS
from opserve.graph.runner import run_graph
from tests.onnx.models import check, written
from tests.onnx.test_control import shapes_of


def codes(*shape, low=0):
    return np.random.default_rng(sum(shape)).integers(low, 256, shape).astype("uint8")


@pytest.mark.parametrize(("depth", "low"), [(258, 250), (1001, 250), (400, 0)])
def test_integer_products_are_exact_past_the_precision_of_float32(tmp_path, depth, low):
    a, b = codes(5, depth, low=250), codes(depth, 7, low=low)
    text = f"g (uint8[N, {depth}] a) => (int32[N, 7] y) {{ y = MatMulInteger(a, b, zero) }}"
    model = opserve.compile(opserve.load(written(tmp_path, text, b=b, zero=np.uint8(1))))
    np.testing.assert_array_equal(model(a=a), (a.astype(int) - 1) @ b.astype(int))


@pytest.mark.parametrize(("channels", "group", "kernel"), [(24, 1, 3), (24, 24, 3), (24, 1, 1), (300, 1, 1)])
def test_integer_convolutions_are_exact(tmp_path, channels, group, kernel):
    text = f"""g (uint8[N, {channels}, H, W] x) => (int32[N, 24, A, B] y) {{
        y = ConvInteger<group = {group}, pads = [1, 1, 1, 1]>(x, w, zero)
    }}"""
    path = written(tmp_path, text, w=codes(24, channels // group, kernel, kernel, low=240), zero=np.uint8(3))
    check(path, x=codes(1, channels, 24, 24, low=240))


def test_dequantized_weights_are_constants_and_sizes_keep_their_names(tmp_path):
    text = """g (float[N, 4, H, 5] x) => (uint8[N, 2, H, 5] y) {
        w = DequantizeLinear<axis = 0>(codes, scales, zeros)
        c = Conv(x, w)
        y, scale, zero = DynamicQuantizeLinear(c)
    }"""
    path = written(
        tmp_path, text, codes=codes(2, 4, 1, 1), scales=np.float32([0.5, 2]), zeros=np.uint8([9, 200])
    )
    inputs = {"x": np.float32(codes(1, 4, 3, 5))}
    profile = opserve.compile(check(path, **inputs)).run(inputs, profile=True).profile
    assert "onnx::DequantizeLinear" not in {row["op"] for row in profile if row["seconds"]}
    assert shapes_of(path) == [("N", 2, "H", 5)]


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_packed_formats(tmp_path, name):
    elements, size, _ = GGUF_FORMATS[name]
    text = (
        f'g (uint8[B] x) => (y) {{ y = DequantizePacked<format = "{name}", shape = [3, {4 * elements}]>(x) }}'
    )
    path, x = written(tmp_path, text, 29), codes(12 * size)
    with np.errstate(all="ignore"):
        (want,) = onnx.reference.ReferenceEvaluator(str(path)).run(None, {"x": x})
    np.testing.assert_array_equal(run_graph(opserve.load(path), {"x": x})[0], want, strict=True)


QUANTIZED = "q = QuantizeLinear(x, scale, zero)"
LAYERS = {
    "converted back": (f"{QUANTIZED} y = DequantizeLinear(q, scale, zero)", "y = Identity(x)"),
    "moved as codes": (
        f"""{QUANTIZED} p = MaxPool<kernel_shape = [2, 2]>(q) t = Transpose(p) c = Concat<axis = 0>(t, t)
        g = Gather(c, places) y = DequantizeLinear(g, scale, zero)""",
        """p = MaxPool<kernel_shape = [2, 2]>(x) t = Transpose(p) c = Concat<axis = 0>(t, t)
        y = Gather(c, places)""",
    ),
    "QLinearConv": (
        f"""{QUANTIZED} c = QLinearConv<pads = [1, 1, 1, 1]>(q, scale, zero, w, step, none, wide, zero)
        y = DequantizeLinear(c, wide, zero)""",
        "r = DequantizeLinear(w, step) y = Conv<pads = [1, 1, 1, 1]>(x, r)",
    ),
    "QLinearMatMul": (
        f"""{QUANTIZED} c = QLinearMatMul(q, scale, zero, m, step, none, wide, zero)
        y = DequantizeLinear(c, wide, zero)""",
        "r = DequantizeLinear(m, step) y = MatMul(x, r)",
    ),
    "MatMulInteger": (
        """q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, m, z) f = Cast<to = 1>(i) t = Mul(s, step)
        y = Mul(f, t)""",
        "r = DequantizeLinear(m, step) y = MatMul(x, r)",
    ),
    "ConvInteger": (
        """q, s, z = DynamicQuantizeLinear(x) i = ConvInteger(q, w, z) f = Cast<to = 1>(i) t = Mul(s, step)
        y = Mul(f, t)""",
        "r = DequantizeLinear(w, step) y = Conv(x, r)",
    ),
}


@pytest.mark.parametrize(("quantized", "plain"), LAYERS.values(), ids=LAYERS)
def test_derivatives_pass_straight_through_quantizing(tmp_path, quantized, plain):
    rng = np.random.default_rng(0)
    inputs = {"x": np.float32(rng.permutation(np.linspace(-1, 2, 32)).reshape(1, 2, 4, 4))}
    weights = {
        name: rng.integers(-99, 99, shape, "int8") for name, shape in {"w": (3, 2, 3, 3), "m": (4, 5)}.items()
    }
    weights |= {"scale": np.float32(0.02), "step": np.float32(0.01), "wide": np.float32(0.2)}
    weights |= {"zero": np.uint8(127), "none": np.int8(0), "places": np.int64([0, 4, 4])}
    found = []
    for body in quantized, plain:
        text = f"g (float[1, 2, 4, 4] x) => (y) {{ {body} }}"
        graph = opserve.load(written(tmp_path, text, **weights))
        model = opserve.compile(graph, threads=1)
        y, backward = model.vjp(inputs)
        np.testing.assert_array_equal(y, model(**inputs))
        found.append([backward(np.ones_like(y))["x"], model.jvp(inputs, {"x": np.cos(9 * inputs["x"])})[1]])
    for got, want in zip(*found, strict=True):
        np.testing.assert_allclose(got, want, atol=0.02 * abs(want).max())


def test_only_what_saturates_or_is_cast_has_no_gradient(tmp_path):
    text = f"""g (float[5] x) => (y, z) {{
        {QUANTIZED} y = DequantizeLinear(q, scale, zero) i = Cast<to = 6>(y) z = Cast<to = 1>(i)
    }}"""
    model = opserve.compile(opserve.load(written(tmp_path, text, scale=np.float32(0.5), zero=np.uint8(3))))
    (y, z), backward = model.vjp(x=np.float32([-2, -1.5, 0.3, 126, 127]))
    assert backward(np.ones_like(y), np.full_like(z, 10))["x"].tolist() == [0, 1, 1, 1, 0]


def test_mxnets_quantized_layers_pass_the_gradient_through_too():
    weight, ends = np.int8([[127, -64, 0], [10, 20, 30]]), np.float32([[-1], [1]])
    graph = opserve.Graph()
    data, low, high = graph.add(
        "_contrib_quantize_v2", graph.input("x"), min_calib_range=-2, max_calib_range=2
    )
    others = [graph.input(name) for name in ("w", "low", "high")]
    sums = graph.add(
        "_contrib_quantized_fully_connected",
        data,
        others[0],
        low,
        high,
        *others[1:],
        num_hidden=2,
        no_bias=True,
    )
    graph.outputs = [
        graph.add(
            "_contrib_dequantize",
            *graph.add("_contrib_requantize", *sums, min_calib_range=-4, max_calib_range=4),
        )
    ]
    model = opserve.compile(graph, threads=1)
    y, backward = model.vjp(x=np.float32([[1, -0.5, 0.2]]), w=weight, low=ends[0], high=ends[1], wrt=["x"])
    np.testing.assert_allclose(backward(np.ones_like(y))["x"][0], weight.sum(0) / 127, rtol=0.01)


_BRANCHES = "If<then_branch = {0}, else_branch = {0}>(c)".format
_THROUGH_BODIES = {
    "in": "q = QuantizeLinear(x, s)  y = " + _BRANCHES("b () => (float[2] z) { z = DequantizeLinear(q, s) }"),
    "out": f"""q = {_BRANCHES("b () => (uint8[2] z) { z = QuantizeLinear(x, s) }")}
        y = DequantizeLinear(q, s)""",
    "carried": """first = QuantizeLinear(x, s)
        q = Loop<body = b (int64 i, bool go, uint8[2] p) => (bool on, uint8[2] r) {
            on = Identity(go)  z = DequantizeLinear(p, s)  r = QuantizeLinear(z, s) }>(n, c, first)
        y = DequantizeLinear(q, s)""",
    "stacked": """q = Loop<body = b (int64 i, bool go) => (bool on, uint8[2] r) {
            on = Identity(go)  r = QuantizeLinear(x, s) }>(n, c)
        z = DequantizeLinear(q, s)  y = ReduceMean<keepdims = 0>(z, axes)""",
}


@pytest.mark.parametrize("way", _THROUGH_BODIES)
def test_a_gradient_follows_codes_through_a_body(tmp_path, way):
    weights = {"s": np.float32(0.5), "n": np.array(40), "axes": np.array([0])}
    path = written(tmp_path, f"g (float[2] x, bool c) => (y) {{ {_THROUGH_BODIES[way]} }}", **weights)
    y, backward = opserve.compile(opserve.load(path)).vjp(x=[1.1, 2], c=True, wrt=["x"])
    assert y.tolist() == [1, 2]
    np.testing.assert_allclose(backward(np.float32([3, 4]))["x"], [3, 4], rtol=1e-5)
