"""The built-in passes on ONNX's nodes. ONNX Runtime runs the model before and after."""

import numpy as np
import onnx
import pytest

import opserve
from tests.graphs import floats
from tests.onnx.models import runtimes, written
from tests.tracing.compare import assert_same

WEIGHTS = {
    "filters": floats(4, 2, 3, 3),
    "matrix": floats(4, 4, seed=1),
    "gain": floats(4, seed=2),
    "bias": floats(4, seed=3),
    "variance": floats(4, seed=4) ** 2 + 0.5,
    "planes": floats(4, 1, 1, seed=5),
    "naught": np.zeros(4, "float32"),
    "one": 1,
    "two": 2,
    "half": 0.5,
    "small": 1e-5,
    "root": 2**0.5,
}
INTEGERS = {"first": [0], "last": [-1], "zero": 0, "edges": [0, 0, 1, 2, 0, 0, 1, 0]}
NORM = """
    mean = ReduceMean(x, {axes})  centred = Sub(x, mean)  squared = Pow(centred, two)
    spread = ReduceMean(squared, {axes})  safe = Add(spread, small)  scale = Sqrt(safe)
    normal = Div(centred, scale)  scaled = Mul(normal, gain)  y = Add(scaled, bias)"""
GELU = "a = Div(x, {root})  b = Erf(a)  c = Add(b, one)  d = Mul(x, c)  y = Mul(d, half)"
STATISTICS = "y = BatchNormalization(a, gain, bias, bias, variance)"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"a = Conv<group = 2>(x, filters)  {STATISTICS}", "Conv"),
        (f"a = ConvTranspose<group = 2>(x, filters, bias)  {STATISTICS}", "ConvTranspose"),
        ("a = Conv<group = 2>(x, filters)  b = Mul(a, planes)  y = Add(planes, b)", "Conv"),
        ("a = Conv<group = 2, pads = [1, 1, 1, 1]>(x, filters)  y = Mul(a, gain)", "Conv Mul"),
        ("a = Pad(x, edges)  y = Conv<group = 2, pads = [1, 0, 0, 1]>(a, filters)", "Conv"),
        ("a = Pad(x, edges, half)  y = Conv<group = 2>(a, filters)", "Pad Conv"),
        ("a = Identity(x)  b = Dropout(a)  c = Cast<to = 1>(b)  d = Add(c, naught)  y = Relu(d)", "Relu"),
        ("a = Transpose<perm = [1, 0, 3, 2]>(x)  b = Transpose(a)  y = Relu(b)", "Transpose Relu"),
        ("a = Exp(x)  b = Exp(x)  c = Add(one, two)  d = Mul(a, c)  y = Sub(d, b)", "Exp Mul Sub"),
        ("a = Shape(x)  n = Gather(a, zero)  b = Unsqueeze(n, first)  c = Concat<axis = 0>(b, last)"
         "  y = Reshape(x, c)", "Reshape"),
        (NORM.format(axes="last"), "LayerNormalization"),
        (NORM.format(axes="first"), "ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul Add"),
        (GELU.format(root="root"), "Gelu"),
        (GELU.format(root="two"), "Div Erf Add Mul Mul"),
        ("a = ReduceMax<keepdims = 0>(x, last)  b = ReduceMax<keepdims = 0>(a, last)  c = MatMul(b, matrix)"
         f"  a2 = Add(c, bias)  {STATISTICS.replace('(a,', '(a2,')}", "ReduceMax ReduceMax Gemm"),
    ],
)  # fmt: skip
def test_optimize_leaves_fewer_nodes_and_the_same_answers(tmp_path, body, left):
    assert optimized(tmp_path, body, 20) == left.split()


def test_a_layer_stays_spelled_out_where_the_operator_set_lacks_it(tmp_path):
    assert "Erf" in optimized(tmp_path, GELU.format(root="root"), 17)


def optimized(folder, body, opset):
    constants = {name: np.float32(x) for name, x in WEIGHTS.items()} | INTEGERS
    path = written(folder, f"g (float[N, 4, H, 4] x) => (float[] y) {{ {body} }}", opset, **constants)
    opserve.save(opserve.apply_pass("optimize", opserve.load(path)), folder / "small.onnx")
    for x in floats(1, 4, 5, 4), floats(3, 4, 4, 4):
        assert_same(runtimes(folder / "small.onnx", {"x": x}), runtimes(path, {"x": x}))
    model = onnx.load(folder / "small.onnx")
    assert model.graph.output[0].name == "y"
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def test_extract_cuts_at_a_values_name(tmp_path):
    path = written(tmp_path, "g (float[N] x) => (float[N] y) { a = Exp(x)  b = Neg(a)  y = Abs(b) }")
    opserve.save(opserve.apply_pass("extract", opserve.load(path), outputs=["b"]), tmp_path / "part.onnx")
    assert_same(runtimes(tmp_path / "part.onnx", {"x": floats(3)}), [-np.exp(floats(3))])


def assert_optimize_keeps(path, **inputs):
    optimized = opserve.apply_pass("optimize", opserve.load(path))
    assert_same(opserve.compile(optimized).run(inputs).values(), runtimes(path, inputs))


@pytest.mark.parametrize("sizes", [(1, 3), (3, 1), (3, 3)])
def test_sizes_that_are_broadcast_together_may_differ(tmp_path, sizes):
    text = """g (float[N] x, float[M] y) => (float[K] wide, int64[2] both) {
        z = Add(x, y)  size = Shape(z)  own = Shape(x)  wide = Expand(x, size)
        both = Concat<axis = 0>(size, own) }"""
    assert_optimize_keeps(written(tmp_path, text), x=floats(sizes[0]), y=floats(sizes[1]))


def test_a_scale_that_would_overflow_the_weights_stays(tmp_path):
    text = "g (float16[N, 1] x) => (float16[N, 1] y) { a = Gemm(x, weight)  y = Mul(a, scale) }"
    path = written(tmp_path, text, weight=np.float16([[512]]), scale=np.float16(512))
    assert_optimize_keeps(path, x=np.float16([[2**-10]]))


def test_a_gelu_whose_constant_adds_an_axis_stays(tmp_path):
    constants = {name: np.float32(WEIGHTS[name]) for name in ("one", "root")} | {"half": np.float32([0.5])}
    path = written(tmp_path, f"g (float x) => (float[1] y) {{ {GELU.format(root='root')} }}", 20, **constants)
    assert opserve.compile(opserve.apply_pass("optimize", opserve.load(path)))(x=np.float32(1)).shape == (1,)


SIZES = {"zero": [0], "five": [5], "end": [2**63 - 1]}


@pytest.mark.parametrize(
    ("declared", "body", "sizes"),
    [
        ("float[N] x, float[N] z", "a = Shape(x)  b = Shape(z)  y = Concat<axis = 0>(a, b)", [(2,), (6,)]),
        ("float[N] x, float[N] z", "a = Shape(z)  b = Expand(x, a)  y = Shape(b)", [(1,), (6,)]),
        ("float[N, N] x", "a = Transpose(x)  b = Shape(a)  c = Reshape(x, b)  y = Shape(c)", [(2, 3)]),
        # With three elements, N - 5 counts from the end.
        ("float[N] x", "a = Shape(x)  b = Sub(a, five)  c = Slice(x, b, end)  y = Shape(c)", [(3,)]),
        ("float[N] x, float[M] z", "a = NonZero(z)  b = Cast<to = 1>(a)  c = Add(x, b)"
         "  d = Shape<start = 1>(c)  e = Shape(x)  y = Sub(d, e)", [(1,), (6,)]),
        ("float[N, H, W] x", "n = Shape<end = 1>(x)  a = Shape<start = 1>(x)  b = ReduceProd(a)"
         "  c = Concat<axis = 0>(n, b)  d = Reshape(x, c)  y = Shape(d)", [(0, 2, 3)]),
    ],
)  # fmt: skip
def test_optimize_assumes_nothing_of_sizes_that_is_not_enforced(tmp_path, declared, body, sizes):
    path = written(tmp_path, f"g ({declared}) => (int64[] y) {{ {body} }}", **SIZES)
    assert_optimize_keeps(path, **{name: floats(*shape) for name, shape in zip("xz", sizes, strict=False)})


def test_one_name_may_stand_for_sizes_that_must_differ(tmp_path):
    text = "g (float[N, N] x) => (float[2, 2] y) { a = MatMul(left, x)  y = MatMul(a, right) }"
    graph = opserve.load(written(tmp_path, text, left=floats(2, 3), right=floats(5, 2)))
    assert opserve.apply_pass("optimize", graph, verify=0).report["verify"]["shapes"] == {"x": (3, 5)}


@pytest.mark.parametrize(
    "body",
    [
        "y = Min(x, naught)",
        "y = Sub(x, x)",
        "a = Equal(x, x)  y = Cast<to = 1>(a)",
    ],
)
def test_a_small_input_is_not_taken_for_sizes(tmp_path, body):
    path = written(tmp_path, f"g (float[3] x) => (float[3] y) {{ {body} }}", naught=np.float32(0))
    assert_optimize_keeps(path, x=np.float32([-2, np.inf, 1 if "Min" in body else np.nan]))


def test_a_size_that_comes_from_the_data_may_be_negative_on_its_way(tmp_path):
    text = "g (int64[1] n) => (float[] y) { a = Min(n, zero)  b = Add(a, five)  y = ConstantOfShape(b) }"
    assert opserve.compile(opserve.load(written(tmp_path, text, **SIZES)))(n=np.int64([-2])).shape == (3,)


def test_a_scale_that_would_round_the_weights_to_nothing_stays(tmp_path):
    text = "g (float16[N, 1] x) => (float16[N, 1] y) { a = Gemm(x, weight)  y = Mul(a, scale) }"
    path = written(tmp_path, text, weight=np.float16([[2**-13]]), scale=np.float16(2**-13))
    optimized = opserve.apply_pass("optimize", opserve.load(path))
    assert opserve.compile(optimized)(x=np.float16([[2**15]])) == 2**-11


def test_an_optional_is_still_unwrapped(tmp_path):
    text = "g (optional(float[N]) x) => (float[N] y) { a = OptionalGetElement(x)  y = Neg(a) }"
    opserve.save(
        opserve.apply_pass("optimize", opserve.load(written(tmp_path, text))), tmp_path / "small.onnx"
    )
    assert_same(runtimes(tmp_path / "small.onnx", {"x": floats(3)}), [-floats(3)])


def test_an_input_with_a_default_is_not_folded(tmp_path):
    text = """g (float[N, 4] x, float scale, float shift) => (float[N, 4] y) {
        a = Gemm(x, matrix)  b = Mul(a, scale)  c = Neg(shift)  y = Add(b, c) }"""
    path = written(tmp_path, text, matrix=WEIGHTS["matrix"], scale=np.float32(1), shift=np.float32(0))
    assert_optimize_keeps(path, x=floats(2, 4))
    assert_optimize_keeps(path, x=floats(2, 4), scale=np.array(3, "float32"), shift=np.array(2, "float32"))

    @opserve.graph_pass
    def freeze_scale(graph):
        graph.replace(*graph.find(["scale"]), graph.alloc_arg("frozen", graph.args["scale"]))

    with pytest.raises(opserve.InvalidGraph, match="tolerance"):
        opserve.apply_pass("freeze_scale", opserve.load(path), verify=1e-3)


@pytest.mark.parametrize(
    ("node", "opset", "right", "wrong"),
    [
        ("LeakyRelu<alpha = 0.1>(x)", 18, {"alpha": 0.1}, {"alpha": 0.1001}),
        ("LeakyRelu(x)", 18, {"alpha": np.float32(0.01)}, {"alpha": 0.1}),
        ("Transpose<perm = [0, 1, 3, 2]>(x)", 18, {"perm": np.array([0, 1, 3, 2])}, {"perm": [0, 1]}),
        ("Transpose(x)", 18, {"perm": [3, 2, 1, 0]}, {"perm": [0, 1, 2, 3]}),
        ("Softmax(x)", 18, {"axis": -1}, {"axis": 1}),
        ("Softmax(x)", 11, {"axis": 1}, {"axis": -1}),
        ('Pad<mode = "edge">(x, edges)', 18, {"mode": b"edge"}, {"mode": "constant"}),
        ("ReduceMean(x, last)", 18, {"axes": [-1], "keepdims": True}, {"axes": [0]}),
        ("Conv<group = 2>(x, filters)", 18,
         {"strides": [1, 1], "pads": 0, "kernel_shape": (3, 3), "auto_pad": "NOTSET"}, {"strides": [2, 2]}),
        ('Conv<group = 2, auto_pad = "SAME_UPPER">(x, filters)', 18, {"dilations": 1}, {"pads": [0] * 4}),
    ],
)  # fmt: skip
def test_a_pattern_reads_attributes_as_people_write_them(tmp_path, node, opset, right, wrong):
    text = f"g (float[1, 4, 5, 5] x) => (float[] y) {{ y = {node} }}"
    graph = opserve.load(written(tmp_path, text, opset, filters=WEIGHTS["filters"], **INTEGERS))
    counts = [len([*opserve.Pattern(graph.outputs[0].node.op, **x).find(graph)]) for x in (right, wrong)]
    assert counts == [1, 0]


IF = """g (float[N] x, bool c) => (float[N] y) { y = If<
    then_branch = t () => (float[N] u) { r = Relu(x)  u = Neg(r) },
    else_branch = e () => (float[N] v) { v = Abs(x) }>(c) }"""


def test_a_pass_reports_the_bodies_and_the_matches_that_it_left(tmp_path):
    @opserve.graph_pass
    def drop_outer_relus(graph):
        for match in opserve.Pattern("onnx::Relu", "x").find(graph):
            match.replace(match["x"])

    assert drop_outer_relus(opserve.load(written(tmp_path, IF))).report["skipped"] == [
        {"node": "If0", "reason": "the pass changed nothing inside its then_branch and else_branch"},
        {"node": "Relu0", "reason": "it matches, but is inside If0"},
    ]


def test_a_pass_that_edits_a_body_leaves_the_original_alone(tmp_path):
    @opserve.graph_pass
    def drop_inner_relus(graph):
        for match in opserve.Pattern("onnx::Relu", "x").find(graph.outputs[0].node.kwargs["then_branch"]):
            match.replace(match["x"])

    graph, inputs = opserve.load(written(tmp_path, IF)), {"x": np.float32([-1]), "c": np.array(True)}
    result = drop_inner_relus(graph)
    assert [opserve.compile(x)(**inputs) for x in (graph, result)] == [0, 1]
    assert "then_branch" not in str(result.report["skipped"])
