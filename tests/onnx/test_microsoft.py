"""ONNX Runtime's own operators, held to its answers."""

import numpy as np
import onnx
import pytest

import opserve
from opserve.expr import Var
from tests.onnx.microsoft_cases import FLOATING, QUANTIZED, SPELLED, Fixed, attention, f, grouped, reseed
from tests.onnx.models import runtimes, written
from tests.tracing.compare import assert_gradients, assert_same

CASES = FLOATING | QUANTIZED | {name: make for name, (make, _) in SPELLED.items()}


def made(name, B=3, S=5):
    reseed(0)
    return CASES[name](B, S)


def fed(node):
    return {f"x{at}": x for at, x in enumerate(node.inputs) if isinstance(x, np.ndarray)}


def file_of(node, path, spelled=None):
    helper = onnx.helper
    names = ["" if x is None else f"x{at}" for at, x in enumerate(node.inputs)]
    domain = None if node.op_type == "SimplifiedLayerNormalization" else "com.microsoft"
    outputs = [name.strip("-") for name in node.outputs]
    nodes = [helper.make_node(node.op_type, names, outputs, "node", domain=domain, **node.attributes)]
    # ONNX Runtime doesn't infer the type of the scores.
    results = [
        helper.make_tensor_value_info(x, 1, None) if x == "s" else onnx.ValueInfoProto(name=x)
        for x in outputs
        if x
    ]
    graph = helper.make_graph(
        onnx.parser.parse_graph(f"g () => () {{ {spelled} }}").node if spelled else nodes,
        "g",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
            for name, x in fed(node).items()
        ],
        results,
        [
            onnx.numpy_helper.from_array(x.array, name)
            for name, x in zip(names, node.inputs, strict=True)
            if isinstance(x, Fixed)
        ],
    )
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=10), path)
    return path


def content(path):
    graph = onnx.load(path).graph
    nodes = [(x.domain, x.op_type, x.output, {y.name: y for y in x.attribute}) for x in graph.node]
    return nodes, {x.name: x for x in graph.initializer}


@pytest.mark.parametrize("name", CASES)
def test_it_runs_infers_and_is_saved_as_it_came(tmp_path, name):
    node = made(name)
    path, inputs = file_of(node, tmp_path / "model.onnx"), fed(node)
    reference = file_of(node, tmp_path / "spelled.onnx", SPELLED[name][1]) if name in SPELLED else path
    graph, want = opserve.apply_pass("optimize", opserve.load(path)), runtimes(reference, inputs)
    model = opserve.compile(graph, threads=1)
    assert_same(model.run(inputs).values(), want)

    opserve.save(graph, tmp_path / "saved.onnx")
    assert content(tmp_path / "saved.onnx") == content(path)

    # Every size is a sum of multiples of B and S, which two other pairs of them tell.
    others = fed(made(name, B=4)), fed(made(name, S=6))
    B, S = Var("B"), Var("S")
    shapes = {
        key: [
            size + (b - size) * (B - 3) + (s - size) * (S - 5)
            for size, b, s in zip(x.shape, *(other[key].shape for other in others), strict=True)
        ]
        for key, x in inputs.items()
    }
    inferred = model.infer_shape(shapes).outputs
    assert [eval(str(tuple(x)), {"B": 3, "S": 5}) for x in inferred] == [x.shape for x in want]


@pytest.mark.parametrize("name", [name for name in CASES if name not in QUANTIZED and "QLinear" not in name])
def test_its_gradients(name):
    node, graph = made(name), opserve.Graph()
    arrays = [x.array if isinstance(x, Fixed) else x for x in node.inputs if x is not None]
    last = max(at for at, x in enumerate(node.inputs) if x is not None)
    results = graph.add(
        ("onnx::" if node.op_type == "SimplifiedLayerNormalization" else "com.microsoft::") + node.op_type,
        *(graph.input(f"x{at}") for at in range(len(arrays))),
        absent=[at for at, x in enumerate(node.inputs[:last]) if x is None],
        **node.attributes,
    )
    graph.outputs = [results]
    model = opserve.compile(graph, threads=1)
    assert_gradients(model, lambda *xs: model(**{f"x{at}": x for at, x in enumerate(xs)}), arrays)


@pytest.mark.parametrize(
    "node, form",
    [
        (attention(2, 3, do_rotary=1), "Attention with this value of do_rotary"),
        (grouped(1, 3, k_quant_type="PER_TENSOR"), "GroupQueryAttention with this value of k_quant_type"),
        (grouped(1, 3, q_norm_epsilon=0.1), "GroupQueryAttention with the attribute q_norm_epsilon"),
    ],
)
def test_a_form_that_we_lack_is_named_and_saved(tmp_path, node, form):
    graph = opserve.load(path := file_of(node, tmp_path / "model.onnx"))
    assert graph.missing_ops == [f"com.microsoft::{form}"]
    opserve.save(graph, tmp_path / "saved.onnx")
    assert content(tmp_path / "saved.onnx") == content(path)


@pytest.mark.parametrize("room", [0, 9])
def test_decoding_with_a_cache_that_grows_or_has_room(tmp_path, room):
    text = """g (float[B, S, 128] x, int64[B, T] mask, float[B, 2, P, 16] past_k, float[B, 2, P, 16] past_v)
        => (float[B, S, 64] y, float[B, 2, T, 16] k, float[B, 2, T, 16] v)
        <int64[1] axes = {1}, int64 one = {1}> {
        counts = ReduceSum(mask, axes)  ends = Sub(counts, one)  last = Cast<to = 6>(ends)
        shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
            (x, "", "", past_k, past_v, last, total)
    }"""
    model = opserve.compile(opserve.load(path := written(tmp_path, text)), threads=1)
    assert str(model.infer_shape({}).outputs[1]) == "(B, 2, max(P, T), 16)"
    k = v = np.zeros((2, 2, room, 16), "float32")
    for new, total in (4, 4), (1, 5), (1, 6):
        inputs = {"x": f(2, new, 128), "mask": np.ones((2, total), "int64"), "past_k": k, "past_v": v}
        y, k, v = model.run(inputs).values()
        assert_same([y, k, v], runtimes(path, inputs))
