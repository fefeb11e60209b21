"""Models of one node, and all the ways in which a model must agree with ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper

import opserve
from opserve.api.models import read_model
from opserve.dialects.mxnet.files.symbol import write_symbol
from opserve.graph.runner import run_graph
from tests.onnx.models import runtimes
from tests.tracing.compare import assert_same, named, on_stand_in_gpu

STRING = np.dtypes.StringDType()


def _attribute(name, value):
    if isinstance(value, np.ndarray) and name.endswith(("tensor", "splits", "membership_values")):
        return onnx.numpy_helper.from_array(value.astype(object) if value.dtype.kind == "U" else value)
    return value.ravel().tolist() if isinstance(value, np.ndarray) else value


def one_node(folder, op, inputs, outputs=1, version=3, rows="N", **attributes):
    """Its inputs are x0, x1 and so on, and their first size is `rows`. `version` is that of ai.onnx.ml."""
    domain, _, op_type = op.rpartition("::")
    attributes = {name: _attribute(name, x) for name, x in attributes.items()}
    names = [f"y{place}" for place in range(outputs)]
    infos = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [rows, *x.shape[1:]][: x.ndim]
        )
        for name, x in named(inputs).items()
    ]
    node = helper.make_node(op_type, list(named(inputs)), names, domain=domain, **attributes)
    graph = helper.make_graph([node], "g", infos, [onnx.ValueInfoProto(name=x) for x in names])
    imports = [helper.make_opsetid(*x) for x in {"": 21, "ai.onnx.ml": version, "com.microsoft": 1}.items()]
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=10), folder / "node.onnx")
    return folder / "node.onnx"


def answers(path, inputs):
    """ONNX Runtime's, with text as we have it."""
    return [x.astype(STRING) if x.dtype == object else x for x in runtimes(path, inputs)]


def check_all_ways(path, inputs, by_row=True):
    """With `by_row`, each output has a row for each of the inputs', and no other size depends on them."""
    graph, want = opserve.load(path), answers(path, inputs)
    model, stored = opserve.compile(graph, threads=1), read_model(write_symbol(graph), args=graph.args)
    assert_same(model.run(inputs).values(), want)
    assert_same(on_stand_in_gpu(graph).run(inputs).values(), want)
    assert_same(run_graph(stored, {name: model_input(x) for name, x in inputs.items()}), want)
    opserve.save(opserve.apply_pass("optimize", stored), path.with_name("saved.onnx"))
    assert_same(answers(path.with_name("saved.onnx"), inputs), want)
    if by_row:
        shapes = [tuple(map(str, shape)) for shape in model.infer_shape({}).outputs]
        assert shapes == [("N", *map(str, x.shape[1:])) for x in want]
        for count in 0, 1:
            assert_same(
                model.run({name: x[:count] for name, x in inputs.items()}).values(), [x[:count] for x in want]
            )
    return model


def model_input(x):
    return x.astype(STRING) if x.dtype.kind == "U" else x


def check_node(folder, op, inputs, outputs=1, by_row=True, **attributes):
    inputs = [*map(np.asarray, inputs)]
    return check_all_ways(one_node(folder, op, inputs, outputs, **attributes), named(inputs), by_row)
