"""Convolutions, pools, normalizations, resizing and detection, beyond ONNX's own cases."""

import numpy as np
import onnx
import pytest
from onnx import helper

import opserve
from tests.onnx.models import check, runtimes, written
from tests.onnx.vision_cases import MAKERS, Case, Dice
from tests.tracing.compare import assert_gradients, assert_same, floats


def assert_named_shapes(model, case, want):
    """With a name for the first input's every size but its channels."""
    x = case.data[0]
    sizes = {f"d{axis}": size for axis, size in enumerate(x.shape)}
    shape = [size if axis == 1 else name for axis, (name, size) in enumerate(sizes.items())]
    shapes = {name: array.shape for name, array in case.inputs.items()} | {"x0": shape}
    for inferred, y in zip(model.infer_shape(shapes).outputs, want, strict=True):
        assert tuple(eval(str(size), dict(sizes)) for size in inferred) == y.shape


def assert_gradients_in_float64(case, path):
    def wide(arrays):
        return [x.astype("float64") if x.dtype.kind == "f" else x for x in arrays]

    case = case._replace(
        data=wide(case.data), constants=case.constants if "Resize" in case else wide(case.constants)
    )
    model = opserve.compile(opserve.load(case._replace(output_count=1).save(path)), threads=1)
    assert_gradients(model, lambda *xs: model(**dict(zip(case.inputs, xs, strict=True))), case.data)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("maker", MAKERS)
def test_random_nodes(maker, seed, tmp_path):
    case = maker(Dice(seed))
    path = case.save(tmp_path / "model.onnx")
    model = opserve.compile(check(path, **case.inputs), threads=1)
    if case.op_type != "NonMaxSuppression" and case.data[0].dtype.kind == "f":
        assert_named_shapes(model, case, runtimes(path, case.inputs))
        assert_gradients_in_float64(case, path)


@pytest.mark.parametrize(
    "node",
    [
        "Conv <pads = [0, 0, 1, 1], strides = [2, 2]> (x, w)",
        'Conv <auto_pad = "SAME_LOWER", strides = [2, 2]> (x, w)',
        "ConvTranspose <pads = [1, 1, 0, 0], strides = [2, 2]> (x, w)",
        'MaxPool <kernel_shape = [3, 3], auto_pad = "SAME_UPPER", strides = [2, 2]> (x)',
        "AveragePool <kernel_shape = [3, 3], ceil_mode = 1, strides = [2, 2]> (x)",
        'Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, , twice)',
        'Resize <mode = "linear"> (x, , twice)',
        "InstanceNormalization (x, v, v)",
    ],
)
def test_usual_forms_reach_kernels(node, tmp_path):
    constants = {"w": floats(4, 4, 3, 3), "v": floats(4), "twice": np.float32([1, 1, 2, 2])}
    path = written(tmp_path, f"g (float[1,4,8,8] x) => (float[N,C,H,W] y) {{ y = {node} }}", **constants)
    inputs = {"x": floats(1, 4, 8, 8)}
    profile = opserve.compile(check(path, **inputs), threads=1).run(inputs, profile=True).profile
    assert {row["kind"] for row in profile} - {"copy"} == {"kernel"}


def test_a_convolution_absorbs_its_batch_normalization(tmp_path):
    text = """g (float[1,4,8,8] x) => (float[1,4,1,1] y) {
        features = Conv (x, w)
        normal = BatchNormalization (features, v, v, v, v)
        y = GlobalMaxPool (normal)
    }"""
    graph = check(written(tmp_path, text, w=floats(4, 4, 3, 3), v=floats(4)), x=(x := floats(1, 4, 8, 8)))
    profile = opserve.compile(graph, threads=1).run({"x": x}, profile=True).profile
    assert [row["op"] for row in profile if row["kind"] != "copy"] == ["onnx::Conv", "onnx::GlobalMaxPool"]


@pytest.mark.parametrize("op_type", ["Conv", "MaxPool", "AveragePool"])
def test_same_padding_with_named_sizes(op_type, tmp_path):
    window = {"kernel_shape": [3, 4], "strides": [2, 3], "auto_pad": "SAME_UPPER"}
    case = Case(op_type, 18, [floats(1, 2, 8, 8)], [floats(2, 2, 3, 4)] * (op_type == "Conv"), window)
    model = opserve.compile(opserve.load(case.save(tmp_path / "model.onnx")))
    (shape,) = model.infer_shape({"x0": ["N", 2, "H", "W"]}).outputs
    for size in range(1, 8):
        assert [eval(str(x), {"H": size, "W": size}) for x in shape[2:]] == [-(-size // 2), -(-size // 3)]


def test_regions_whose_number_depends_on_the_data(tmp_path):
    text = """g (float[1,2,9,9] x, float[1,20,4] boxes, float[1,1,20] scores) => (float[R,2,2,2] y) {
        kept = NonMaxSuppression (boxes, scores, most, overlap, floor)
        images = Gather <axis = 1> (kept, zero)
        chosen = Gather <axis = 1> (kept, two)
        list = Gather (boxes, zero)
        rois = Gather (list, chosen)
        y = RoiAlign <output_height = 2, output_width = 2> (x, rois, images)
    }"""
    numbers = {"most": [9], "overlap": np.float32([0.3]), "floor": np.float32([0.6]), "zero": 0, "two": 2}
    boxes = np.sort(floats(1, 20, 4, low=0, high=9))
    for highest in 1, 0.55:  # the second leaves no box
        scores = floats(1, 1, 20, high=highest)
        check(written(tmp_path, text, **numbers), x=floats(1, 2, 9, 9), boxes=boxes, scores=scores)


def test_a_local_response_of_even_size_reaches_further_up(tmp_path):
    x = floats(1, 3, 2)
    path = Case("LRN", 13, [x], [], {"size": 2, "alpha": 2.0, "beta": 1.0}).save(tmp_path / "model.onnx")
    above = np.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0)])
    assert_same([opserve.compile(opserve.load(path))(x0=x)], [x / (1 + x**2 + above**2)])


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes", "problem"),
    [
        ("Conv", [floats(2, 2, 5, 5)], {}, "the kernel spans 5"),
        ("Conv", [floats(2, 2, 3, 3)], {"pads": [1, 1]}, "pads must have 4"),
        ("MaxPool", [], {"kernel_shape": [2]}, "doesn't fit data with 2 spatial"),
        ("Resize", [], {}, "either scales or sizes"),
        ("Resize", [None, np.float32([1, 1, 0, 2])], {}, "scales must be positive"),
        ("RoiAlign", [floats(1, 4), np.array([3])], {}, "indices must lie"),
    ],
)
def test_bad_nodes_are_refused(op_type, constants, attributes, problem, tmp_path):
    case = Case(op_type, 18, [floats(1, 2, 4, 4)], constants, attributes)
    with pytest.raises(opserve.OpserveError, match=problem):
        opserve.compile(opserve.load(case.save(tmp_path / "model.onnx"))).run(case.inputs)


@pytest.mark.parametrize("scale", [0.6, 0.7, 1.3, 2])
def test_one_plan_resizes_images_of_any_size(scale, caplog, tmp_path):
    scales = helper.make_tensor("scales", onnx.TensorProto.FLOAT, [4], [1, 1, scale, scale])
    x, y = (helper.make_tensor_value_info(name, scales.data_type, [1, 3, None, None]) for name in "xy")
    node = helper.make_node("Resize", ["x", "", "scales"], ["y"], mode="linear")
    graph = helper.make_graph([node], "g", [x], [y], [scales])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)]), tmp_path / "model.onnx")

    def model():
        return opserve.compile(opserve.load(tmp_path / "model.onnx"))

    general = model()
    with caplog.at_level("INFO"):
        for height, width in (7, 9), (8, 11), (10, 20), (30, 13), (50, 90):
            x = np.random.default_rng(0).random((1, 3, height, width), "float32")
            np.testing.assert_allclose(general(x=x), model()(x=x), 1e-5, strict=True)
    assert not caplog.records
