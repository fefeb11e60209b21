"""The kernels for codes and for bfloat16, against the interpreter. OPSERVE_CPU chooses the target."""

import numpy as np
import pytest

import opserve
from opserve.base.errors import InvalidInput
from opserve.graph.runner import run_graph
from opserve.kernels.cpu.formats import HAS_BFLOAT16, bfloat16_of
from opserve.runtime import device
from tests.onnx.models import written


def codes(dtype, *shape):
    bounds = np.iinfo(dtype)
    return np.random.default_rng(sum(shape)).integers(bounds.min, bounds.max + 1, shape).astype(dtype)


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype("float32")


@pytest.fixture
def planned(monkeypatch):
    """The operators of the programs that reach the planner."""
    seen, real = [], device.Plan

    def plan(program, *arguments):
        seen.extend(step.op for step in program.steps)
        return real(program, *arguments)

    monkeypatch.setattr(device, "Plan", plan)
    return seen


def results(path, calls):
    """Those of one compiled model, in which nothing is left to NumPy, beside the interpreter's."""
    graph = opserve.load(path)
    model = opserve.compile(graph, threads=2)
    for inputs in calls:
        ours = model.run(inputs, profile=True)
        assert [row for row in ours.profile if row["kind"] == "reference"] == []
        yield from zip(ours.values(), run_graph(graph, inputs), strict=True)


@pytest.mark.parametrize(
    ("data", "weight", "weight_zero", "depth"),
    [
        ("uint8", "int8", 0, 64),
        ("int8", "int8", 0, 37),
        ("uint8", "uint8", 128, 3),
        ("int8", "uint8", 7, 601),
    ],
)
def test_kernels_for_integer_products_never_saturate(tmp_path, planned, data, weight, weight_zero, depth):
    text = f"""g ({data}[N, {depth}] a, {data} zero) => (int32[N, 53] y) {{
        y = MatMulInteger(a, b, zero, b_zero)
    }}"""
    b, rows = codes(weight, depth, 53), codes(data, 200, depth)
    b[:, 0], b[:, 1], rows[0] = np.iinfo(weight).min, np.iinfo(weight).max, np.iinfo(data).max
    model = opserve.compile(opserve.load(written(tmp_path, text, b=b, b_zero=np.array(weight_zero, weight))))
    for count, zero in (9, 0), (1, 100), (200, 3):
        want = (rows[:count].astype(int) - zero) @ (b.astype(int) - weight_zero)
        np.testing.assert_array_equal(model(a=rows[:count], zero=np.array(zero, data)), want)
    assert "np::integer_product" in planned and "np::matmul" not in planned


@pytest.mark.parametrize(
    ("data", "weight", "channels", "filters", "kernel", "attributes"),
    [
        ("uint8", "int8", 3, 20, (5, 5), "pads = [2, 2, 2, 2], strides = [2, 2]"),
        ("uint8", "int8", 16, 40, (3, 3), "pads = [1, 2, 1, 2], dilations = [1, 2]"),
        ("int8", "int8", 10, 7, (3, 1), "pads = [1, 0, 1, 0]"),
        ("uint8", "uint8", 3, 5, (3,), "pads = [1, 1]"),
        ("uint8", "int8", 24, 16, (3, 3), "pads = [1, 1, 1, 1], group = 8"),
        ("int8", "uint8", 21, 21, (3, 3), "pads = [1, 1, 1, 1], group = 21, strides = [2, 2]"),
    ],
)
def test_kernels_for_integer_convolutions_are_exact(
    tmp_path, planned, data, weight, channels, filters, kernel, attributes
):
    text = f"""g ({data}[N, {channels}, {", ".join("HW"[: len(kernel)])}] x) => (y) {{
        y = ConvInteger<{attributes}>(x, w, zero)
    }}"""
    groups = int(attributes.partition("group = ")[2].partition(",")[0] or 1)
    path = written(
        tmp_path, text, w=codes(weight, filters, channels // groups, *kernel), zero=np.array(9, data)
    )
    calls = [{"x": codes(data, n, channels, *sizes[: len(kernel)])} for n, *sizes in ((2, 9, 17), (1, 30, 5))]
    for got, want in results(path, calls):
        np.testing.assert_array_equal(got, want, strict=True)
    assert "np::integer_convolution" in planned and "Convolution" not in planned


@pytest.mark.parametrize(("channels", "group"), [(3, 1), (8, 1), (8, 8)])
def test_kernels_pad_codes_unevenly(tmp_path, planned, channels, group):
    text = f"""g (uint8[N, {channels}, 8, 10] x) => (y) {{
        y = ConvInteger<auto_pad = "SAME_UPPER", strides = [2, 2], group = {group}>(x, w, zero)
    }}"""
    path = written(tmp_path, text, w=codes("int8", 8, channels // group, 3, 3), zero=np.uint8(9))
    for got, want in results(path, [{"x": codes("uint8", 2, channels, 8, 10)}]):
        np.testing.assert_array_equal(got, want, strict=True)
    assert "Pad" not in planned


@pytest.mark.parametrize(
    ("op", "shapes", "kwargs"),
    [
        ("np::integer_product", [(3, 8), (), (5, 8), (5, 1)], {}),
        (
            "np::integer_convolution",
            [(1, 4, 6), (), (5, 4, 3), ()],
            {"kernel": (3,), "before": (2,), "after": (0,)},
        ),
        ("np::block_product", [(3, 2, 16), (3, 2, 1), (5, 2, 16), (5, 2, 1), (5, 1, 1)], {}),
    ],
)
def test_kernels_agree_with_their_primitives_which_check_sizes(op, shapes, kwargs):
    inputs = [codes("int8", *shape) for shape in shapes]
    if op == "np::block_product":
        inputs[1], inputs[4] = np.ones(shapes[1], "float32"), np.full(shapes[4], 0.5, "float32")
    graph, primitive = opserve.Graph(), opserve.get_op(op)
    constants = (graph.alloc_arg("constant", x) for x in inputs[1:])
    graph.outputs = [graph.add(op, graph.input("x", dtype="int8"), *constants, **kwargs)]
    np.testing.assert_array_equal(
        opserve.compile(graph)(x=inputs[0]), primitive(*inputs, **kwargs), strict=True
    )
    with pytest.raises(InvalidInput):
        opserve.compile(graph)(x=inputs[0][:, :1])


def test_kernels_take_in_a_residual_block_between_codes(tmp_path, planned):
    """Its scales are powers of two, so that float32 has the same sums as integers."""
    text = """g (float[N, 8, H, W] x) => (uint8[N, 20, H, W] y, float[N, 8, H, W] z) {
        q = QuantizeLinear(x, fine, zero)
        d = DequantizeLinear(q, fine, zero)
        main = DequantizeLinear<axis = 0>(main_codes, scales)
        side = DequantizeLinear<axis = 0>(side_codes, scales)
        a = Conv<pads = [1, 1, 1, 1]>(d, main, bias)
        aq = QuantizeLinear(a, coarse, zero)
        ad = DequantizeLinear(aq, coarse, zero)
        b = Conv(d, side)
        bq = QuantizeLinear(b, coarse, zero)
        bd = DequantizeLinear(bq, coarse, zero)
        total = Add(ad, bd)
        positive = Relu(total)
        y = QuantizeLinear(positive, coarse)
        z = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(d)
    }"""
    weights = {"main_codes": codes("int8", 20, 8, 3, 3), "side_codes": codes("int8", 20, 8, 1, 1)}
    scales = {
        "fine": 2**-5,
        "coarse": 2**-3,
        "scales": 2.0 ** -(7 + np.arange(20) % 3),
        "bias": np.arange(20) / 8,
    }
    path = written(
        tmp_path, text, zero=np.uint8(120), **weights, **{k: np.float32(x) for k, x in scales.items()}
    )
    for got, want in results(path, [{"x": normal(2, 8, 9, 11)}, {"x": normal(3, 8, 20, 4)}]):
        np.testing.assert_array_equal(got, want, strict=True)
    assert "Convolution" not in planned


@pytest.mark.parametrize(
    ("bits", "depth", "size", "level", "has_zeros"),
    [
        (4, 64, 32, 0, False),
        (4, 100, 16, 4, True),
        (8, 64, 32, 4, False),
        (8, 96, 32, 4, True),
        (2, 32, 32, 0, True),
    ],
)
def test_kernels_unpack_blocks(tmp_path, planned, bits, depth, size, level, has_zeros):
    text = f"""g (float[B, S, {depth}] x) => (float[B, S, 40] y) {{
        p = com.microsoft.MatMulNBits<K = {depth}, N = 40, bits = {bits}, block_size = {size},
            accuracy_level = {level}>(x, packed, scales{", zeros" * has_zeros})
        y = Tanh(p)
    }}"""
    count = -(-depth // size)
    arrays = {
        "packed": codes("uint8", 40, count, size * bits // 8),
        "scales": normal(40, count) / 2**bits / 8,
    }
    arrays |= {"zeros": codes("uint8", 40, -(-count * bits // 8))} if has_zeros else {}
    calls = [{"x": normal(*rows, depth)} for rows in ((2, 9), (1, 1), (2, 2), (3, 70))]
    for got, want in results(written(tmp_path, text, **arrays), calls):
        np.testing.assert_allclose(got, want, atol=1e-5)
    assert "np::block_product" in planned and "np::matmul" not in planned


def test_kernels_keep_weights_of_8_bits_beside_float_data(tmp_path, planned):
    text = """g (float[N, 37] x) => (float[N, 21] y) {
        w = DequantizeLinear<axis = 0>(codes, scales, zeros)
        y = Gemm<transB = 1>(x, w)
    }"""
    path = written(
        tmp_path, text, codes=codes("int8", 21, 37), scales=normal(21) / 512, zeros=codes("int8", 21)
    )
    for got, want in results(path, [{"x": normal(5, 37)}, {"x": normal(2, 37)}]):
        np.testing.assert_allclose(got, want, atol=1e-5)
    assert "np::block_product" in planned


def test_weights_that_a_call_gives_are_used(tmp_path):
    text = "g (uint8[N, 8] a) => (int32[N, 5] y) { y = MatMulInteger(a, b) }"
    model = opserve.compile(opserve.load(written(tmp_path, text, b=codes("int8", 8, 5))))
    a, b = codes("uint8", 3, 8), codes("int8", 5, 8).T
    model(a=a)
    np.testing.assert_array_equal(model(a=a, b=b), a.astype(int) @ b)


@pytest.mark.parametrize(
    ("op", "weight", "shapes"),
    [("MatMul", (34, 21), [(5, 34), (1, 34)]), ("Conv", (21, 34, 1, 2), [(2, 34, 3, 5)])],
)
def test_kernels_round_to_bfloat16_only_when_asked(tmp_path, op, weight, shapes):
    def rounded(x):
        return (bfloat16_of(x).astype("uint32") << 16).view("float32") if HAS_BFLOAT16 else x

    graph = opserve.load(written(tmp_path, f"g (float[] x) => (y) {{ y = {op}(x, w) }}", w=normal(*weight)))
    plain, low = opserve.compile(graph), opserve.compile(graph, precision="bfloat16")
    assert (plain.precision, low.precision) == ("float32", "bfloat16" if HAS_BFLOAT16 else "float32")
    for x in (normal(*shape) for shape in shapes):
        np.testing.assert_allclose(plain(x=x), run_graph(graph, {"x": x})[0], atol=1e-5)
        np.testing.assert_allclose(low(x=x), plain(x=rounded(x), w=rounded(graph.args["w"])), atol=1e-5)


def test_a_processor_without_bfloat16_runs_in_float32(monkeypatch):
    monkeypatch.setattr(device, "HAS_BFLOAT16", False)
    assert device.open_device("cpu", 1, "bfloat16").precision == "float32"
    with pytest.raises(InvalidInput, match="precision must be float32 or bfloat16, got 'half'"):
        device.open_device("cpu", 1, "half")
