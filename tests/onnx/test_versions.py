"""Operators whose meaning or spelling changed: read in their own operator set, and exported in later ones."""

from fractions import Fraction
from math import ceil, floor

import numpy as np
import onnx
import pytest

import opserve
from opserve.dialects.onnx.files.versions import is_same_between
from opserve.dialects.onnx.operators.operator import OLDEST_OPSET, OnnxOperator
from opserve.operators.registry import registry
from tests.onnx.models import check, needing, runtimes, saved, written
from tests.tracing.compare import assert_same, floats

X = floats(2, 4, 3, 2, low=-3, high=3)
CONSTANTS = {
    "ones": np.ones(4, "float32"),
    "pair": np.float32([2, 3]),
    "each": np.abs(X[0]) + 1,
    "grow": np.float32([1, 1, 2, 2.5]),
    "mixed": np.float32([1, 1, 0.7, 3]),
    "none": np.zeros(0, "float32"),
    "at": np.ones((1, 4, 3, 2), "int64"),
    "rows": X[:1] * 2,
    "boxes": np.float32([[0, 0.5, 1, 2]]),
    "first": np.int64([0]),
    "grid": floats(2, 2, 2, 2, low=-1, high=1),
    "five": np.array(5),
}
# The operator set, the rank of y, and the nodes. These are only respelled, so they need no shapes.
RESPELLED = [
    (7, 4, "y = BatchNormalization<spatial = 1>(x, ones, ones, ones, ones)"),
    (7, 4, "y = Clip<min = -0.5>(x)"),
    (7, 4, "r = Floor(x)  h = Cast<to = 10>(r)  c = Clip<max = 0.5>(h)  y = Cast<to = 1>(c)"),
    (7, 4, "z = Sub(x, x)  i = Div(x, z)  y = Clip<min = 0.0>(i)"),
    (17, 4, "y = DFT(x)"),
    (17, 4, "y = DFT<axis = 2>(x)"),
    (7, 4, "y = Dropout<ratio = 0.3>(x)"),
    (16, 4, 'y = GridSample<mode = "bicubic">(x, grid)'),
    (16, 4, 'y = GridSample<mode = "bilinear">(x, grid)'),
    (17, 1, "y = HammingWindow(five)"),
    (7, 4, "y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 1.5>(x)"),
    (
        7,
        4,
        "d = Cast<to = 11>(x)  p = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 1.5>(d)  y = Cast<to = 1>(p)",
    ),
    (10, 4, 'y = Resize<mode = "linear">(x, mixed)'),
    (10, 4, "y = Resize(x, mixed)"),
    (10, 4, "y = Resize(x, grow)"),
    (11, 4, "y = Resize(x, none, mixed)"),
    (9, 4, "y = MeanVarianceNormalization(x)"),
    (9, 5, "a = Abs(x)  i = Cast<to = 7>(a)  y = OneHot(i, five, pair)"),
    (10, 4, "y = RoiAlign<output_height = 2>(x, boxes, first)"),
    (9, 4, "y = Scatter(x, at, rows)"),
    (9, 4, "y = Slice<starts = [1], ends = [99]>(x)"),
    (9, 4, "y = Slice<starts = [1], ends = [-1], axes = [1]>(x)"),
    (11, 4, "rest, y = Split<axis = 1, split = [1, 3]>(x)"),
    (11, 4, "rest, y = Split<axis = 1>(x)"),
    (13, 4, "y, rest = Split<axis = 1>(x)"),
    (11, 5, "u = Unsqueeze<axes = [0, -1]>(x)  y = Squeeze<axes = [0]>(u)"),
    (9, 4, "y, places = TopK<k = 2, axis = 1>(x)"),
    (7, 4, "y = Upsample<scales = [1.0, 1.0, 2.0, 2.5]>(x)"),
    (9, 4, 'y = Upsample<mode = "linear">(x, grow)'),
    *(
        (11, 4, f"y = {op}{axis}(x)")
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis in ("", "<axis = 3>")
    ),
    *(
        (11, 2, f"a = Abs(x)  y = Reduce{op}<axes = [1, -1], keepdims = 0>(a)")
        for op in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    ),
]
# The later version can't say what these did, so they are written in terms of other operators.
REWRITTEN = [
    (7, 4, "y = BatchNormalization<spatial = 0>(x, each, each, each, each)"),
    (18, 4, "y = GroupNormalization<num_groups = 2>(x, pair, pair)"),
    (11, 4, 'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, none, grow)'),
]


def model_of(folder, opset, rank, nodes):
    used = {name: x for name, x in CONSTANTS.items() if name in nodes}
    text = f"g (float[N, 4, 3, 2] x) => (float[{', '.join('?' * rank)}] y) {{ {nodes} }}"
    return written(folder, text, opset, **used)


@pytest.mark.parametrize(("opset", "rank", "nodes"), RESPELLED + REWRITTEN)
def test_an_old_node_keeps_its_meaning_in_later_sets(tmp_path, opset, rank, nodes):
    path = model_of(tmp_path, opset, rank, nodes)
    graph, want = opserve.load(path), runtimes(path, {"x": X})
    assert_same([opserve.compile(graph, threads=1)(x=X)], want)
    assert_same(runtimes(saved(needing(graph, 21), tmp_path), {"x": X})[:1], want)
    latest = opserve.load(saved(needing(graph, 29), tmp_path))  # which ONNX Runtime doesn't have yet
    assert_same(opserve.compile(latest, threads=1)(x=X)[:1], want)


@pytest.mark.parametrize(("opset", "rank", "nodes"), RESPELLED)
def test_respelling_needs_no_shapes(tmp_path, opset, rank, nodes):
    graph = opserve.load(
        model_of(tmp_path, opset, rank, "v = example.Unheard(x)  " + nodes.replace("(x", "(v"))
    )
    saved(needing(graph, 29), tmp_path)


def test_every_change_of_a_signature_is_known():
    """A new release of ONNX may retire an attribute or change a default."""

    def defaults(schema):
        return {name: str(x.default_value) for name, x in schema.attributes.items()}

    unknown = []
    for new in onnx.defs.get_all_schemas_with_history():
        name, version = new.name, new.since_version
        if version > OLDEST_OPSET and onnx.defs.has(name, version - 1) and not new.domain:
            old = onnx.defs.get_schema(name, version - 1)
            is_ours = isinstance(registry.builtins.get(f"onnx::{name}"), OnnxOperator)
            differs = not defaults(old).items() <= defaults(new).items() or new.deprecated > old.deprecated
            if is_ours and differs and is_same_between(name, version - 1, version):
                unknown.append((name, version))
    assert not unknown


@pytest.mark.parametrize("step", ["k = Unsqueeze<axes = [0]>(i)  e = Gather(a, k)", "e, mask = Dropout(a)"])
def test_a_loops_body_is_raised_with_python_after_it(tmp_path, step):
    text = f"""g (float[4] x) => (float[4] y) {{
        y = Loop<body = b (int64 i, bool c, float[4] a) => (bool d, float[4] o) {{
            d = Identity(c)  {step}  o = Add(a, e)
        }}>(three, go, x) }}"""
    path = written(tmp_path, text, 9, three=3, go=True)
    graph, inputs = opserve.load(path), {"x": X.ravel()[:4]}
    graph.outputs = [graph.trace(np.negative, graph.outputs[0])]
    assert_same(runtimes(saved(graph, tmp_path), inputs), [-runtimes(path, inputs)[0]])


def test_a_node_is_never_written_in_a_set_that_lacks_what_it_says(tmp_path):
    graph = opserve.load(
        written(tmp_path, "g (float[2, 4, 3, 2] x) => (float[2, 4, 3, 2] y) { y = Neg(x) }", 11)
    )
    margins = graph.alloc_arg("margins", np.int64([0, 0, 0, 1, 0, 0, 0, 0]))
    wrapped = graph.add("onnx::Pad", graph.outputs[0], margins, mode="wrap")
    graph.outputs = [graph.add("onnx::Unsqueeze", wrapped, axes=(0,))]
    want = np.pad(-X, [(0, 0), (0, 0), (0, 0), (1, 0)], "wrap")[None]
    assert_same(runtimes(saved(graph, tmp_path), {"x": X}), [want])


def test_an_operator_that_a_runtime_had_before_the_standard(tmp_path):
    check(model_of(tmp_path, 14, 4, "y = LayerNormalization(x, pair, pair)"), x=X)


def test_a_node_that_we_cant_read_is_not_moved_to_a_set_that_changed_it(tmp_path):
    graph = opserve.load(model_of(tmp_path, 6, 4, "y = Add<broadcast = 1, axis = 1>(x, ones)"))
    saved(graph, tmp_path)
    with pytest.raises(opserve.InvalidGraph, match="'Add' is of operator set 6, and the file needs 18"):
        saved(needing(graph, 18), tmp_path)


def test_a_model_must_say_its_operator_set(tmp_path):
    model = onnx.load(path := model_of(tmp_path, 18, 4, "y = Softmax(x)"))
    del model.opset_import[0]
    onnx.save(model, path)
    with pytest.raises(opserve.InvalidGraph, match="imports no standard operator set"):
        opserve.load(path)


HALF = Fraction(1, 2)
PLACES = {
    "half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF,
    "half_pixel_symmetric": lambda i, old, new: (i + HALF) * old / new - HALF,
    "asymmetric": lambda i, old, new: Fraction(i * old, new),
}
ROUNDINGS = {
    "round_prefer_floor": lambda place: ceil(place - HALF),
    "round_prefer_ceil": lambda place: floor(place + HALF),
    "floor": floor,
    "ceil": ceil,
}


def resizer(folder, transformation, rounding, by):
    options = f'coordinate_transformation_mode = "{transformation}", nearest_mode = "{rounding}"'
    inputs = {"int64": 'x, "", "", s', "float": 'x, "", s'}[by]
    return written(
        folder, f"g (float[W] x, {by}[1] s) => (float[?] y) {{ y = Resize<{options}>({inputs}) }}", 19
    )


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("transformation", PLACES)
def test_nearest_resize_to_sizes_takes_the_exact_pixel(tmp_path, transformation, rounding):
    model = opserve.compile(opserve.load(resizer(tmp_path, transformation, rounding, "int64")), threads=1)
    for old, new in (20, 6), (14, 19), (10, 6), (9, 21), (23, 14), (14, 4), (22, 26), (1000, 300), (30, 52):
        pixels = [ROUNDINGS[rounding](PLACES[transformation](i, old, new)) for i in range(new)]
        got = model(x=np.arange(old, dtype="float32"), s=np.int64([new]))
        assert got.tolist() == np.clip(pixels, 0, old - 1).tolist()


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nearest_resize_by_a_scale_follows_onnx_runtime(tmp_path, rounding):
    model = opserve.compile(
        opserve.load(path := resizer(tmp_path, "half_pixel", rounding, "float")), threads=1
    )
    for scale in 0.3, 0.6, 0.7, 1.2, 2.2:
        inputs = {"x": np.arange(40, dtype="float32"), "s": np.float32([scale])}
        assert_same([model(**inputs)], runtimes(path, inputs))
