"""Reductions, activations, indexing, layout and signals: old operator sets, named sizes and gradients."""

import numpy as np
import onnx
import pytest
from onnx import helper

import opserve
from tests.onnx.models import check, check_gradients, runtimes, written
from tests.tracing.compare import floats


def signed(*shape, seed=0):
    return floats(*shape, low=-2, high=2, seed=seed)


def model(folder, nodes, opset, x, outputs="y", **constants):
    """Nodes in ONNX's text, on one input. The outputs' types are left to inference."""
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    sizes = f"[{','.join(f'size{axis}' for axis in range(x.ndim))}]" if x.ndim else ""
    head = f"g ({onnx.TensorProto.DataType.Name(kind).lower()}{sizes} x) => ({outputs})"
    return written(folder, f"{head} {{ {nodes} }}", opset, **constants)


def inferred(graph, shape, real):
    """The outputs' shapes, from names whose values are those of the real shape."""
    values = {name: size for name, size in zip(shape, real, strict=True) if isinstance(name, str)}
    shapes = opserve.compile(graph).infer_shape({"x": shape}).outputs
    return [tuple(eval(str(size), dict(values)) for size in found) for found in shapes]


X = signed(2, 4, 6, 8)
CASES = [
    (7, "y = ReduceL2 <axes = [1, -1], keepdims = 0> (x)", {}),
    (11, "y = ReduceMax <axes = [2]> (x)", {}),
    (13, "y = ReduceLogSumExp <axes = [0, 3]> (x)", {}),
    (13, "y = ReduceSum <noop_with_empty_axes = 1> (x)", {}),
    (12, "y = ArgMin <axis = 2, select_last_index = 1> (x)", {}),
    (14, "y = CumSum <exclusive = 1, reverse = 1> (x, a)", {"a": 2}),
    (9, "y, z = TopK <k = 3, axis = 2> (x)", {}),
    (11, "r = Round(x) y, z = TopK (r, k)", {"k": [5]}),
    (11, "r = Round(x) y, z = TopK <largest = 0> (r, k)", {"k": [5]}),
    (11, "y = Softmax (x)", {}),
    (11, "y = LogSoftmax <axis = 2> (x)", {}),
    (11, "y = Hardmax <axis = -2> (x)", {}),
    (13, "y = Softmax <axis = 1> (x)", {}),
    (9, "y = PRelu (x, s)", {"s": signed(4, 1, 1)}),
    (7, "y, z = Split <axis = 1, split = [1, 3]> (x)", {}),
    (13, "y, z = Split <axis = 3> (x)", {}),
    (18, "y, z, w = Split <axis = 3, num_outputs = 3> (x)", {}),
    (
        13,
        "y = Slice (x, b, e, a, s)",
        {"b": [-2, -1], "e": [2**63 - 1, -(2**63)], "a": [2, 3], "s": [-2, -1]},
    ),
    (13, "y = Tile (x, r)", {"r": [2, 1, 3, 1]}),
    (7, "y = Pad <pads = [0, 0, 1, 2, 0, 1, 3, 0], value = 1.5> (x)", {}),
    (11, 'y = Pad <mode = "reflect"> (x, p)', {"p": [0, 0, 1, 2, 0, 0, 3, 1]}),
    (11, 'y = Pad <mode = "edge"> (x, p)', {"p": [0, 0, -1, 2, 0, 0, 3, -2]}),
    (19, 'y = Pad <mode = "wrap"> (x, p, , a)', {"p": [2, 1], "a": [-2]}),
    (18, "y = CenterCropPad <axes = [2, 3]> (x, s)", {"s": [9, 5]}),
    (14, "y = Trilu <upper = 0> (x, k)", {"k": -1}),
    (11, 'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)', {}),
    (7, "y = SpaceToDepth <blocksize = 2> (x)", {}),
    (11, "y = GatherElements <axis = 2> (x, i)", {"i": [[[[5, -1], [0, 2]]]]}),
    (12, "y = GatherND <batch_dims = 1> (x, i)", {"i": [[[3, 1]], [[0, -1]]]}),
    (9, "y = Scatter <axis = 3> (x, i, u)", {"i": [[[[5, 1]]]], "u": signed(1, 1, 1, 2)}),
    (18, 'y = ScatterND <reduction = "max"> (x, i, u)', {"i": [[1, 2], [1, 2]], "u": signed(2, 6, 8)}),
    (10, "y = ReverseSequence (x, n)", {"n": [2, 1, 2, 1]}),
    (11, "i = ArgMax (x) y = OneHot <axis = 1> (i, d, v)", {"d": np.float32(2), "v": np.float32([-1, 3])}),
    (12, 'y = Einsum <equation = "abij,abkj->aik"> (x, x)', {}),
    (7, "y = Dropout <ratio = 0.3> (x)", {}),
    (17, "s = Unsqueeze (x, a) y = DFT <axis = 2, onesided = 1> (s)", {"a": [4]}),
    (17, "s = Reshape (x, r) y = STFT (s, step, w)", {"r": [0, -1, 1], "step": 5, "w": floats(16)}),
    (17, "s = Shape <start = 3> (x) n = Squeeze (s) y = HammingWindow (n)", {}),
    (
        13,
        "l = ArgMax <axis = 1, keepdims = 0> (x) y, z = SoftmaxCrossEntropyLoss <ignore_index = 1> (x, l)",
        {},
    ),
]


@pytest.mark.parametrize(("opset", "nodes", "constants"), CASES, ids=[case[1] for case in CASES])
def test_values_and_named_sizes(tmp_path, opset, nodes, constants):
    path = model(tmp_path, nodes, opset, X, "y, z" if "y, z" in nodes else "y", **constants)
    graph = check(path, x=X)
    assert inferred(graph, ["N", 4, "H", "W"], X.shape) == [y.shape for y in runtimes(path, {"x": X})]


SIZES = {"zero": 0, "one": 1, "two": 2, "seven": 7, "back": -2, "front": [0], "half": np.float32(0.5)}


@pytest.mark.parametrize(
    "nodes",
    [
        "m = Div (n, two)",
        "a = Sub (n, seven) b = Div (a, two) m = Abs (b)",
        "a = Sub (n, seven) b = Mod <fmod = 1> (a, two) m = Add (b, two)",
        "a = Mod (n, seven) b = Sub (seven, a) m = Mod (b, seven)",
        "c = Greater (n, seven) m = Where (c, seven, n)",
        "c = Equal (n, seven) d = Not (c) m = Cast <to = 7> (d)",
        "m = Pow (n, two)",
        "f = Cast <to = 1> (n) g = Mul (f, half) h = Ceil (g) m = Cast <to = 7> (h)",
        "a = Sub (seven, n) f = Cast <to = 1> (a) g = Mul (f, half) b = Cast <to = 7> (g) m = Add (b, seven)",
        "m = ReduceMax <keepdims = 0> (s)",
        "c = CumSum (s, zero) m = Gather (c, one)",
        "r = Range (n, one, back) m = Size (r)",
        "f = Cast <to = 1> (n) r = Range (half, f, half) m = Size (r)",
    ],
)
def test_arithmetic_on_sizes_stays_an_expression(tmp_path, nodes):
    nodes = f"s = Shape (x) n = Gather (s, zero) {nodes} v = Unsqueeze (m, front) y = ConstantOfShape (v)"
    path = model(tmp_path, nodes, 18, signed(1, 5), **SIZES)
    for size in 1, 4, 7, 8, 12:
        (want,) = runtimes(path, {"x": signed(size, 5)})
        assert inferred(opserve.load(path), ["N", 5], (size, 5)) == [want.shape]


def test_integer_division_cuts_off_at_the_dtype_s_limits(tmp_path):
    x = np.int32([-(2**31), -7, -6, 0, 7, 2**31 - 1])
    check(model(tmp_path, "y = Div (x, d)", 14, x, d=np.int32([[2], [-3], [-(2**31)]])), x=x)


def test_n_grams_with_skips_and_weights(tmp_path):
    x = np.random.default_rng(0).integers(4, size=(3, 40))
    nodes = """y = TfIdfVectorizer <mode = "TFIDF", min_gram_length = 1, max_gram_length = 3,
        max_skip_count = 2, ngram_counts = [0, 1, 5], pool_int64s = [2, 0, 1, 1, 0, 0, 1, 2, 2, 2, 9],
        ngram_indexes = [1, 0, 4, 3, 2], weights = [1.0, 2.0, 3.0, 4.0, 5.0]> (x)"""
    graph = check(model(tmp_path, nodes, 9, x), x=x)
    assert inferred(graph, ["N", "L"], x.shape) == [(3, 5)]


def indices(*values):
    return np.array(values)


ACTIVATIONS = (
    "Relu LeakyRelu Elu Selu Celu Gelu Swish Mish HardSwish Softplus Softsign Shrink Softmax LogSoftmax"
)
GRADIENTS = [
    *((name, [signed(3, 4)], {}) for name in ACTIVATIONS.split()),
    *((f"Reduce{name}", [floats(3, 4)], {"axes": (1,)}) for name in ("L1", "L2", "Prod", "Min", "LogSumExp")),
    ("PRelu", [signed(3, 4), signed(4)], {}),
    ("GeGLU", [signed(3, 4), floats(3, 4)], {"approximate": "tanh"}),
    ("CumProd", [floats(3, 4), np.array(1)], {"exclusive": 1, "reverse": 1}),
    ("LogCumSumExp", [signed(3, 4)], {}),
    ("TopK", [signed(3, 4)], {"k": 2}),
    ("Pad", [signed(1, 2, 3, 4), indices(0, 0, 1, 2, 0, 0, -1, 1), floats()], {}),
    ("Pad", [signed(1, 2, 3, 4), indices(0, 0, 1, 2, 0, 0, 2, 1)], {"mode": "reflect"}),
    ("Compress", [signed(3, 4), indices(True, False, True)], {"axis": 1}),
    ("OneHot", [indices(0, 2), np.array(3), floats(2)], {}),
    *(
        ("ScatterElements", [signed(4), indices(1, 3, 1), floats(3)], {"reduction": reduction})
        for reduction in ("add", "mul", "min", "mean")
    ),
    ("ScatterND", [signed(3), indices([1], [1], [2], [2]), np.float32([0, 2, 0, 0])], {"reduction": "mul"}),
    ("TensorScatter", [signed(2, 4, 3), floats(2, 2, 3), indices(3, 0)], {"mode": "circular"}),
    ("GroupedMatMul", [signed(2, 3), signed(3, 3, 4), indices([0, 2], [2, 1]), floats(3, 4)], {}),
    ("GroupedMatMul", [signed(1, 3), signed(3, 4, 3), indices([0, 2])], {"transB": 1}),
    ("Det", [signed(2, 3, 3)], {}),
    ("SoftmaxCrossEntropyLoss", [signed(3, 4), indices(0, -1, 3), floats(4)], {"ignore_index": -1}),
    ("DFT", [signed(2, 5, 2)], {"inverse": 1}),
    ("STFT", [signed(2, 12, 1), np.array(3), floats(4)], {}),
]


@pytest.mark.parametrize(("op_type", "inputs", "kwargs"), GRADIENTS, ids=[case[0] for case in GRADIENTS])
def test_gradients(op_type, inputs, kwargs):
    check_gradients(op_type, *inputs, **kwargs)


def run(path, x, **options):
    return list(opserve.compile(opserve.load(path), threads=1).run({"x": x}, **options).values())


@pytest.mark.parametrize(
    ("nodes", "mean", "deviation"),
    [
        ("y = RandomNormal <shape = [20000], mean = 3.0, scale = 2.0> ()", 3, 2),
        ("y = RandomNormalLike <dtype = 11> (x)", 0, 1),
        ("y = RandomUniform <shape = [20000], low = -1.0, high = 5.0, dtype = 11> ()", 2, 3**0.5),
        ("y = RandomUniformLike (x)", 0.5, 12**-0.5),
        ("y = Bernoulli <dtype = 7> (x)", 0.2, 0.4),
        ("l = Log (chances) y = Multinomial <sample_size = 20000> (l)", 1.6, 0.8),
        ("y = Dropout (x, ratio, yes)", 0.2, 0.1),
    ],
)
def test_draws_have_their_distributions(tmp_path, nodes, mean, deviation):
    x, constants = np.full(20000, 0.2, "float32"), {"chances": np.float32([[1, 0, 4, 0]]), "yes": True}
    path = model(tmp_path, nodes, 15, x, ratio=np.float32(0.2), **constants)
    (y,), (want,) = run(path, x, seed=0), runtimes(path, {"x": x})
    assert (y.shape, y.dtype) == (want.shape, want.dtype)
    assert [y.mean(dtype=float), y.std(dtype=float)] == pytest.approx([mean, deviation], abs=0.03 * deviation)
    assert (y == run(path, x, seed=0)[0]).all() and (y != run(path, x, seed=1)[0]).any()


def test_dropout_drops_only_in_its_own_training_mode(tmp_path):
    path = model(tmp_path, "y = Dropout (x, ratio)", 13, X, ratio=np.float32(0.5))
    np.testing.assert_array_equal(run(path, X, is_train=True)[0], X)


@pytest.mark.parametrize(
    ("nodes", "constants", "message"),
    [
        ("y, z = TopK (x, k)", {"k": [9]}, "k must be"),
        ("y, z = Split <axis = 1> (x, s)", {"s": [1, 2]}, "the parts' total"),
        ("y = Range (a, a, a)", {"a": 0}, "delta must not be 0"),
        ("y = Tile (x, r)", {"r": [2]}, "number of repeats"),
        ("y = GatherND (x, i)", {"i": [[2]]}, "indices"),
        ("y = ScatterND (x, i, u)", {"i": [[1]], "u": signed(8)}, "updates must be"),
        ("y = BitCast <to = 7> (x)", {}, "same number of bits"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, nodes, constants, message):
    with pytest.raises(opserve.OpserveError, match=message):
        run(model(tmp_path, nodes, 26, X, **constants), X)


def test_dropout_has_a_gradient_for_its_ratio(tmp_path):
    text = "g (float[40] x, float r) => (y) <bool t = {1}> { y = Dropout(x, r, t) }"
    y, backward = opserve.compile(opserve.load(written(tmp_path, text))).vjp(x=np.ones(40, "f"), r=0.5)
    assert y.any() and backward(np.ones_like(y))["r"] == pytest.approx(2 * y.sum())
