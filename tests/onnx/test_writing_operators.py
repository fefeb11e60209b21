"""The table's samples of MXNet's operators, saved as ONNX and held to our answers in ONNX Runtime."""

import contextlib

import numpy as np
import onnx
import onnxruntime
import pytest

import opserve
from opserve.dialects.onnx.files.writing import write_onnx
from tests.operators import table

# Those of which some samples have no ONNX form.
REFUSED = {"erfinv", "ROIPooling", "_contrib_MultiBoxTarget"}
REFUSED |= {"_linalg_syevd", "_linalg_gelqf", "_sample_unique_zipfian"}
# Those of which some samples can be written only with numbers for sizes.
NEED_NUMBERS = {"squeeze", "scatter_nd", "UpSampling", "_contrib_bipartite_matching"}
NEED_NUMBERS |= {f"_linalg_{x}" for x in ("potrf", "potri", "trsm", "det", "slogdet", "maketrian")}
NEED_NUMBERS |= {"_linalg_extracttrian"}
# Of the NumPy-style operators.
REFUSED |= {
    "_npi_lcm", "_npi_lcm_scalar", "_npx_constraint_check", "_npi_insert_tensor", "_npi_norm", "_npi_svd",
    "_npi_eigh", "_npi_eigvalsh", "_npi_pinv", "_npi_pinv_scalar_rcond",
}  # fmt: skip
NEED_NUMBERS |= {
    "_np_squeeze", "_npi_polyval", "_npi_insert_slice", "_npi_det", "_npi_slogdet", "_npi_solve",
    "_npi_tensorinv",
}  # fmt: skip

ROWS = table.load_rows()


def run(model, inputs):
    onnx.checker.check_model(model, full_check=True)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, {entry.name: inputs[entry.name] for entry in session.get_inputs()})


def graph_of(call, sample):
    graph = opserve.Graph()
    variables = [graph.input(f"x{place}") for place in range(len(sample.inputs))]
    outputs = graph.add(call.operator.name, *variables, **table.text_kwargs(sample))
    graph.outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    return graph


def with_a_name(call, inputs):
    """The shapes, with a name for the first one's first size wherever that is a first size."""
    shapes = [x.shape for x in inputs]
    if not shapes or not shapes[0] or shapes[0][0] < 2:
        return None
    named = [("N", *shape[1:]) if shape[:1] == shapes[0][:1] else shape for shape in shapes]
    with contextlib.suppress(opserve.ShapeMismatch):
        call.infer(named, [x.dtype for x in inputs])
        return named


def assert_written(row, sample):
    sample.is_train = False
    call = table.bind(row.op, sample)
    graph, name = graph_of(call, sample), call.operator.name
    want = call.forward(sample.inputs, seed=0).outputs
    inputs = {f"x{place}": x for place, x in enumerate(sample.inputs)}
    dtypes = {key: x.dtype for key, x in inputs.items()}
    sizes = [x.itemsize for x in [*sample.inputs, *want] if x.dtype.kind == "f"]
    tolerance = table.TOLERANCES[min(sizes, default=8)]
    fixed, named = [x.shape for x in sample.inputs], with_a_name(call, sample.inputs)
    for shapes in [fixed] if named is None else [fixed, named]:
        try:
            model = write_onnx(graph, dict(zip(inputs, shapes, strict=True)), dtypes)
        except opserve.InvalidGraph:
            if name in REFUSED or (shapes is named and name in NEED_NUMBERS):
                return
            raise
        for theirs, ours in zip(run(model, inputs), want, strict=True):
            assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
            if call.is_random:
                continue
            if ours.dtype.kind != "f":
                np.testing.assert_array_equal(theirs, ours)
            else:
                np.testing.assert_allclose(theirs, ours, tolerance, tolerance / 5)


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.family}-{row.op}-{row.maker.__name__}")
def test_onnx_runtime_gives_our_answer(row):
    for seed in range(row.recorded):
        assert_written(row, row.draw(seed))
