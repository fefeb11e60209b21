"""MXNet's layers saved as ONNX: with weights as parameters, with named sizes, and as the expected nodes."""

import contextlib
import itertools

import numpy as np
import pytest

import opserve
from opserve.dialects.onnx.files.writing import write_onnx
from opserve.graph.interface import infer_shapes
from tests.onnx.test_writing_operators import run
from tests.operators import table

FAMILIES = [
    "activation",
    "attention",
    "dense",
    "detection",
    "losses",
    "normalization",
    "rnn",
    "sampling",
    "windows",
]
ROWS = [row for row in table.load_rows() if row.family in FAMILIES]
REFUSED = {"_contrib_MultiBoxTarget"}
WEIGHTS = {"weight", "bias", "gamma", "beta", "moving_mean", "moving_var", "parameters"}


def layer(call, sample):
    """A graph whose weights are parameters, and its other inputs."""
    graph, arrays = opserve.Graph(), dict(zip(call.inputs, sample.inputs, strict=True))
    outputs = graph.add(call.operator.name, *map(graph.input, arrays), **table.text_kwargs(sample))
    graph.outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    for name in WEIGHTS & arrays.keys():
        (graph.aux if name in call.aux else graph.args)[name] = arrays.pop(name)
    return graph, {name: x for name, x in arrays.items() if name not in call.labels}


def named_shapes(graph, inputs):
    """With a name for each size of the first input, wherever the layer still has its shapes with that."""
    shapes = {name: x.shape for name, x in inputs.items()}
    for axis, size in enumerate(next(iter(shapes.values()))):
        tried = {
            name: tuple(f"S{axis}" if (at, x) == (axis, size) else x for at, x in enumerate(shape))
            for name, shape in shapes.items()
        }
        with contextlib.suppress(opserve.ShapeMismatch):
            is_free = f"S{axis} == 1" not in infer_shapes(graph, tried).constraints
            shapes = tried if is_free else shapes
    return shapes


def assert_close(got, want, tolerance=1e-4):
    for theirs, ours in zip(got, want, strict=True):
        np.testing.assert_allclose(theirs, ours, tolerance, tolerance / 5, strict=True)


def is_refused(call, sample):
    name = call.operator.name
    return name in REFUSED or (name == "ROIPooling" and sample.inputs[0].dtype == "float64")


def assert_written(row, seed):
    sample = row.draw(seed)
    sample.is_train = False
    call = table.bind(row.op, sample)
    want, (graph, inputs) = call.forward(sample.inputs, seed=0).outputs, layer(call, sample)
    tolerance = table.TOLERANCES[min(x.itemsize for x in [*sample.inputs, *want] if x.dtype.kind == "f")]
    dtypes = {name: x.dtype for name, x in inputs.items()}
    for shapes in {name: x.shape for name, x in inputs.items()}, named_shapes(graph, inputs):
        if is_refused(call, sample):
            with pytest.raises(opserve.InvalidGraph, match=call.operator.name):
                write_onnx(graph, shapes, dtypes)
            continue
        model = write_onnx(graph, shapes, dtypes)
        assert [x.name for x in model.graph.input] == list(inputs)
        got = run(model, inputs)
        if call.is_random:
            assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
        else:
            assert_close(got, want, tolerance)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.op}-{row.maker.__name__}")
def test_onnx_runtime_gives_our_answer(row):
    for seed in range(row.recorded, row.recorded + 2):  # the recorded ones are written without parameters too
        assert_written(row, seed)


def written(graph, **shapes):
    return write_onnx(graph, shapes, {})


def node_types(model):
    return [node.op_type for node in model.graph.node]


def assert_agrees(graph, model, **inputs):
    assert_close(run(model, inputs), opserve.compile(graph, threads=1).run(inputs).values())


def one_node(op, *names, **kwargs):
    graph = opserve.Graph()
    outputs = graph.add(op, *map(graph.input, names), **kwargs)
    graph.outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    return graph


def test_a_classifier_is_the_usual_nodes_for_any_size_and_has_no_label():
    graph, draw = opserve.Graph(), table.Draw(0)

    def weights(*shapes, add=graph.alloc_arg):
        return [add("weight", draw.floats(shape, 0.1, 1)) for shape in shapes]

    x = graph.add("Convolution", graph.input("data"), *weights((4, 3, 3, 3), 4), kernel=(3, 3), num_filter=4)
    x = graph.add("BatchNorm", x, *weights(4, 4), *weights(4, 4, add=graph.alloc_aux))
    x = graph.add("LeakyReLU", x, *weights(4), act_type="prelu")
    x = graph.add("Pooling", x, kernel=(3, 3), stride=(2, 2), pooling_convention="full")
    x = graph.add("UpSampling", graph.add("Dropout", x), scale=2, sample_type="nearest")
    x = graph.add("Pooling", graph.add("Activation", x, act_type="tanh"), global_pool=True, pool_type="avg")
    x = graph.add("FullyConnected", x, *weights((5, 4), 5), num_hidden=5)
    graph.outputs = [graph.add("SoftmaxOutput", x, graph.input("softmax_label"))]

    model = written(graph, data=("N", 3, "H", "W"))
    assert [x.name for x in model.graph.input] == ["data"]
    assert [x.dim_param or x.dim_value for x in model.graph.output[0].type.tensor_type.shape.dim] == ["N", 5]
    assert node_types(model) == [
        "Conv", "BatchNormalization", "PRelu", "MaxPool", "Resize", "Tanh", "GlobalAveragePool", "Flatten",
        "Gemm", "Softmax",
    ]  # fmt: skip
    for shape in (1, 3, 8, 9), (3, 3, 11, 6):
        assert_agrees(graph, model, data=draw.floats(shape))


POOLS = [
    (
        "Pooling",
        {"pool_type": kind, "pooling_convention": convention, "pad": (pad, 0), "count_include_pad": counts},
    )
    for (kind, counts), (convention, pad) in itertools.product(
        [("max", None), ("avg", True), ("avg", False)], [("valid", 1), ("full", 1), ("full", 3), ("same", 0)]
    )
] + [
    ("Pooling_v1", {"pool_type": kind, "pooling_convention": "full", "pad": (1, 1)})
    for kind in ("max", "avg")
]
WINDOW = {"kernel": (3, 2), "stride": (2, 3)}
ON_IMAGES = [
    *((op, WINDOW | kwargs) for op, kwargs in POOLS),
    ("_contrib_AdaptiveAvgPooling2D", {"output_size": (3, 7)}),
    ("_contrib_BilinearResize2D", {"scale_height": 1.3, "scale_width": 0.5, "mode": "odd_scale"}),
    ("_contrib_BilinearResize2D", {"mode": "to_even_up", "align_corners": False}),
    ("_contrib_MultiBoxPrior", {"sizes": (0.2, 0.5), "ratios": (1, 2)}),
    ("GridGenerator", {"transform_type": "warp"}),
]


@pytest.mark.parametrize(("op", "kwargs"), ON_IMAGES, ids=str)
def test_one_file_serves_every_image_size(op, kwargs):
    graph = one_node(op, "data", **kwargs)
    model = written(graph, data=("N", 2, "H", "W"))
    for shape in (1, 2, 5, 6), (2, 2, 8, 4):
        assert_agrees(graph, model, data=table.Draw(0).floats(shape, -2, 0.5))


@pytest.mark.parametrize(("mode", "op_type"), [("lstm", "LSTM"), ("gru", "GRU"), ("rnn_relu", "RNN")])
def test_a_recurrent_layer_is_one_node_with_its_own_weights(mode, op_type):
    states, draw = ["state", "state_cell"][: 1 + (mode == "lstm")], table.Draw(0)
    options = {"bidirectional": True, "state_outputs": True, "use_sequence_length": True}
    graph = one_node(
        "RNN", "data", "flat", *states, "lengths", mode=mode, state_size=3, num_layers=2, **options
    )
    (size,) = infer_shapes(graph, {"data": (1, 1, 2)}).arguments["flat"]
    parts = [graph.alloc_arg("part", draw.floats(count, -1, 1)) for count in (6, size - 6)]
    graph.replace(graph.find(["flat"])[0], graph.add("_rnn_param_concat", *parts, dim=0))  # as Gluon has it
    model = written(graph, data=("T", "N", 2), lengths=("N",), **dict.fromkeys(states, (4, "N", 3)))
    layers = [node for node in model.graph.node if node.op_type == op_type]
    assert len(layers) == 2
    assert {name for node in layers for name in node.input[1:4]} <= {x.name for x in model.graph.initializer}
    for steps, lengths in (5, [5, 0, 2]), (1, [1]):
        inputs = {name: draw.floats((4, len(lengths), 3)) for name in states}
        data = draw.floats((steps, len(lengths), 2))
        assert_agrees(graph, model, data=data, lengths=np.array(lengths, "float32"), **inputs)


@pytest.mark.parametrize(
    "kwargs", [{}, {"id_index": 0, "topk": 50}, {"id_index": 0, "valid_thresh": 2}], ids=str
)
def test_suppression_of_crowds_with_ties_and_boxes_inside_out(kwargs):
    graph, draw = one_node("_contrib_box_nms", "data", overlap_thresh=0.25, **kwargs), table.Draw(0)
    model = written(graph, data=("N", "boxes", 6))
    assert node_types(model).count("NonMaxSuppression") == 1
    for size in (2, 200), (1, 7):
        starts = draw.integers((*size, 2), 0, 9)
        labels, scores = draw.integers((*size, 1), -1, 3) * 1000, draw.integers((*size, 1), 0, 4) / 4
        ends = starts + draw.integers((*size, 2), -2, 6)
        assert_agrees(graph, model, data=np.concatenate([labels, scores, starts, ends], -1))


def test_dropout_that_is_always_on_shares_its_draws_along_axes():
    model = written(one_node("Dropout", "data", p=0.75, mode="always", axes=(1,)), data=("N", 2))
    (result,) = run(model, {"data": np.ones((4000, 2), "float32")})
    assert set(result.ravel()) == {0, 4}
    assert (result[:, 0] == result[:, 1]).all()
    assert 0.7 < (result == 0).mean() < 0.8


def test_a_size_that_can_only_be_one_is_refused_as_a_name():
    with pytest.raises(opserve.InvalidGraph, match="N must be 1"):
        written(one_node("_contrib_box_decode", "data", "anchors"), data=(8, 5, 4), anchors=("N", 5, 4))


@pytest.mark.parametrize(
    ("op", "dtype", "kwargs"),
    [
        ("_contrib_AdaptiveAvgPooling2D", "float32", {"output_size": (3, 4)}),
        ("_contrib_PSROIPooling", "float32", {"spatial_scale": 1, "output_dim": 2, "pooled_size": 2}),
        ("LRN", "float64", {"nsize": 3}),
    ],
)
def test_a_value_that_isnt_finite_stays_in_its_own_window(op, dtype, kwargs):
    inputs = {"data": table.Draw(0).floats((2, 8, 7, 7), 0.1, 1).astype(dtype)}
    inputs["data"][0, 0, 0, 0], inputs["data"][0, 1, 1, 5], inputs["data"][0, 7, 6, 6] = (
        np.nan,
        np.inf,
        -np.inf,
    )
    if "PSROI" in op:
        inputs["rois"] = np.float32([[0, 0, 0, 6, 6], [1, 0, 0, 6, 6], [0, 2, 2, 4, 4]])
    graph = one_node(op, *inputs, **kwargs)
    model = write_onnx(graph, {name: x.shape for name, x in inputs.items()}, dict.fromkeys(inputs, dtype))
    assert_agrees(graph, model, **inputs)
    assert 0.75 < np.isfinite(run(model, inputs)[0]).mean() < 1
