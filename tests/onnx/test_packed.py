"""A file's tensors of 4 and 2 bits, which stay packed."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import opserve
from opserve.api.models import read_model
from opserve.dialects.mxnet.files.symbol import write_symbol
from opserve.dialects.onnx.files import reading
from tests.onnx.models import check, runtimes, saved, written
from tests.tracing.compare import assert_same

LAYER = """g (float[N, 37] x) => (float[N, 3] y) {
    d = DequantizeLinear<axis = 0, block_size = 16>(w, scale, zero)
    y = MatMul(x, d)
}"""
X = np.linspace(-1, 1, 74, dtype="float32").reshape(2, 37)


def layer(folder, dtype, text=LAYER):
    random, bounds = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    w, zero = (random.integers(bounds.min, bounds.max + 1, (rows, 3)).astype(dtype) for rows in (37, 3))
    return written(
        folder, text, 21 if bounds.bits == 4 else 25, w=w, scale=random.random((3, 3), "float32"), zero=zero
    )


def tensors(path):
    return {x.name: x for x in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2])
def test_blocks_run_and_stay_packed(tmp_path, dtype):
    graph = opserve.apply_pass("optimize", check(path := layer(tmp_path, dtype), x=X))
    assert graph.args["w_bytes"].nbytes == -(-37 * 3 * ml_dtypes.iinfo(dtype).bits // 8)
    assert tensors(saved(read_model(write_symbol(graph), args=graph.args), tmp_path)) == tensors(path)


def test_bytes_that_the_file_has_as_integers(tmp_path):
    model = onnx.load(path := layer(tmp_path, ml_dtypes.int4))
    weight = model.graph.initializer[0]
    weight.int32_data[:] = weight.raw_data
    weight.ClearField("raw_data")
    onnx.save(model, path)
    check(path, x=X)


def test_a_branch_may_read_them(tmp_path):
    text = """g (float[N, 37] x, bool c) => (float[N, 3] y) { y = If(c) <
        then_branch = a () => (float[N, 3] p) {
            d = DequantizeLinear<axis = 0, block_size = 16>(w, scale, zero)  p = MatMul(x, d)
        },
        else_branch = b () => (float[N, 3] q) { e = Cast<to = 1>(w)  q = MatMul(x, e) }> }"""
    for c in True, False:
        check(layer(tmp_path, ml_dtypes.int4, text), x=X, c=np.array(c))


def test_quantizing_to_four_bits_is_not_taken_for_eight(tmp_path):
    text = """g (float[2, 37] x) => (float[2, 37] y) {
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"""
    graph = opserve.load(path := written(tmp_path, text, 21, s=np.float32(0.01), z=ml_dtypes.int4(0)))
    assert graph.missing_ops == ["onnx::Constant of int4"]
    assert_same(runtimes(saved(graph, tmp_path), {"x": X}), runtimes(path, {"x": X}))


def test_a_graph_that_was_stored_before_we_read_them_runs(tmp_path, monkeypatch):
    path = layer(tmp_path, ml_dtypes.int4)
    with monkeypatch.context() as earlier:
        earlier.setattr(reading, "PACKED_TYPES", {})
        stored = opserve.load(path)
    assert stored.missing_ops == ["onnx::Constant of int4"]
    graph = read_model(write_symbol(stored), args=stored.args)
    assert_same([opserve.compile(graph)(x=X)], runtimes(path, {"x": X}))
    assert tensors(saved(graph, tmp_path)) == tensors(path)
