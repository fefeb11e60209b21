"""Small ONNX models for tests, and holding ours to ONNX Runtime's answers."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import opserve
from tests.tracing.compare import assert_gradients, assert_same, on_stand_in_gpu

onnxruntime.disable_telemetry_events()


def written(folder, text, opset=18, name="model.onnx", **initializers):
    """A file from ONNX's own text syntax."""
    domains = '"example": 1, "local": 1' + ', "com.microsoft": 1' * ("com.microsoft" in text)
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, {domains}]> {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in initializers.items()
    )
    onnx.save(model, folder / name)
    return folder / name


def runtimes(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, inputs)


def check(path, **inputs):
    """Compiled, on the stand-in for a GPU, and written back, it gives ONNX Runtime's answers."""
    graph, want = opserve.load(path), runtimes(path, inputs)
    for model in opserve.compile(graph, threads=1), on_stand_in_gpu(graph):
        assert_same(model.run(inputs).values(), want)
    opserve.save(graph, path.with_name("saved.onnx"))
    assert_same(runtimes(path.with_name("saved.onnx"), inputs), want)
    return graph


def saved(graph, folder):
    """In a folder of its own, away from any external data, and valid by ONNX's checker."""
    path = Path(tempfile.mkdtemp(dir=folder), "saved.onnx")
    opserve.save(graph, path)
    onnx.checker.check_model(path, full_check=True)
    return path


def needing(graph, opset):
    """The graph with a further output, for which its file needs this operator set or a later one."""
    graph = graph.copy()
    one = graph.alloc_arg("one", np.ones(1, "float32"))
    newer = {18: "Mish", 21: "Identity", 29: "Log1p"}[opset]
    graph.outputs = [*graph.outputs, graph.add(f"onnx::{newer}", one, opset=opset)]
    return graph


def check_gradients(op_type, *inputs, **kwargs):
    """One node against its own finite differences, in float64."""
    graph = opserve.Graph()
    value = graph.add(f"onnx::{op_type}", *(graph.input(f"x{i}") for i in range(len(inputs))), **kwargs)
    graph.outputs = list(value) if isinstance(value, tuple) else [value]
    model = opserve.compile(graph, threads=1)
    assert_gradients(model, lambda *xs: model(**{f"x{i}": x for i, x in enumerate(xs)}), inputs)
