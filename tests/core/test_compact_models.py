"""Fused, quantized and sparse models, as MXNet wrote them; record_compact_models.py made them."""

import json
import struct
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import opserve
from opserve.api.models import params_file, read_model, symbol_file
from opserve.base.errors import InvalidGraph, InvalidInput, TooLarge
from opserve.base.limits import limits
from opserve.dialects.mxnet.files.params import read_params
from opserve.graph.inference import infer
from opserve.operators.registry import registry

RECORDED = dict(np.load(Path(__file__).with_name("compact_models.npz")))
CASES = sorted({key.partition("/")[0] for key in RECORDED})
# Shares of the largest value: what float32 costs, and what a few layers in 8 bits do.
EXACT, ROUNDED = 1e-5, 0.05


def model(case):
    return read_model(RECORDED[f"{case}/symbol"].item(), RECORDED[f"{case}/params"].tobytes())


def answer(graph, case, **options):
    return np.concatenate(
        [*opserve.compile(graph).run({"data": RECORDED[f"{case}/data"]}, **options).values()]
    )


def error(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return np.abs(got - want).max() / np.abs(want).max()


def tolerance(case):
    return ROUNDED if "int8" in case else EXACT


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_gives_the_float32_models_answer(case):
    assert error(answer(model(case), case), RECORDED[f"{case}/float32"]) < tolerance(case)


@pytest.mark.parametrize("case", ["attention-int8", "attention-int8_unfused"])
def test_gives_mxnets_own_int8_answer_where_that_loses_nothing_more(case):
    assert error(answer(model(case), case), RECORDED[f"{case}/mxnet"]) < EXACT


@pytest.mark.parametrize("case", [case for case in CASES if "int8" in case])
def test_every_quantized_tensor_has_mxnets_name_and_dtype(case):
    graph = model(case)
    specs = infer(graph.nodes, {**graph.parameters(), "data": RECORDED[f"{case}/data"]}).specs
    found = {value.name: spec.dtype.name for value, spec in specs.items() if spec.dtype != "float32"}
    assert found == json.loads(RECORDED[f"{case}/dtypes"].item())


def test_the_models_have_every_fused_operator():
    used = {node.op for case in CASES for node in model(case).nodes}
    assert {name for name in registry.builtins if name.startswith("_sg_")} <= used


@pytest.mark.slow
@pytest.mark.parametrize("case", ["residual-int8", "sparse-stored"])
def test_is_the_same_after_saving_and_after_optimizing(case):
    graph = model(case)
    want = answer(graph, case)
    assert error(answer(read_model(symbol_file(graph), b"".join(params_file(graph))), case), want) == 0
    assert error(answer(opserve.apply_pass("optimize", graph), case), want) < EXACT


def test_a_fused_batch_norm_keeps_to_its_moving_statistics_in_training():
    graph = model("residual-fused")
    graph.outputs = [next(node for node in graph.nodes if node.op == "_sg_mkldnn_conv").outputs[0]]
    assert error(answer(graph, "residual-fused", is_train=True), answer(graph, "residual-fused")) < EXACT


@pytest.mark.parametrize(
    "case", ["residual-fused", "residual-int8", "embeddings-int8_uncalibrated", "sparse-stored"]
)
def test_leaves_as_onnx_with_a_named_batch(case, tmp_path):
    data, path = RECORDED[f"{case}/data"], str(tmp_path / "model.onnx")
    opserve.save(model(case), path, shapes={"data": ("N", *data.shape[1:])})
    (got,) = onnxruntime.InferenceSession(path).run(None, {"data": data})
    assert error(got, RECORDED[f"{case}/float32"]) < tolerance(case)


def test_a_tensor_of_zeros_has_codes_of_zero():
    codes, low, high = registry.builtins["_contrib_quantize_v2"](np.zeros(3, "float32"))
    assert (codes.tolist(), low.item(), high.item()) == ([0, 0, 0], 0, 0)


@pytest.mark.parametrize(
    ("data", "low", "message"),
    [(np.float32([1]), [0], "must be int8, uint8 or int32"), (np.int8([1]), [0, 0], r"the shape \(1,\)")],
)
def test_what_is_not_a_quantized_tensor_is_refused(data, low, message):
    with pytest.raises(InvalidInput, match=message):
        registry.builtins["_contrib_dequantize"](data, np.float32(low), np.float32([1]))


def sparse_file(shape, values, *indices, copies=1, stored_shape=None):
    """Row-sparse with one list of indices, CSR with two."""

    def packed(shape):
        return struct.pack(f"<i{len(shape)}q", len(shape), *shape)

    values, indices = np.float32(values), [np.int64(x) for x in indices]
    head = struct.pack("<Ii", 0xF993FAC9, len(indices)) + packed(stored_shape or values.shape) + packed(shape)
    head += struct.pack("<iii", 1, 0, 0) + b"".join(struct.pack("<i", 6) + packed(x.shape) for x in indices)
    array = head + b"".join(x.tobytes() for x in (values, *indices))
    return struct.pack("<QQQ", 0x112, 0, copies) + array * copies + struct.pack("<Q", 0)


@pytest.mark.parametrize(
    ("parts", "dense"),
    [
        (([[1, 2]], [1]), [[0, 0], [1, 2]]),
        (([3, 4], [0, 0, 2], [1, 0]), [[0, 0], [4, 3]]),
        (([], [], []), [[0, 0], [0, 0]]),
    ],
)
def test_a_sparse_array_is_read_as_a_dense_one(parts, dense):
    assert read_params(sparse_file((2, 2), *parts))[0][0].tolist() == dense


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (([[1, 2]], [2]), "rows lie outside"),
        (([[1, 2]], [-1]), "rows lie outside"),
        (([[1]], [0]), "rows have another shape"),
        (([[1, 2], [3, 4]], [1, 1]), "rows are repeated"),
        (([[1, 2]], [[0]]), "aren't lists"),
        (([1], [0, 1], [0]), "don't add up"),
        (([1], [0, 2**62, 1], [0]), "don't add up"),
        (([1], [0, 0, 1], [2]), "columns lie outside"),
        (([1, 2], [0, 0, 2], [1, 1]), "columns are repeated"),
        (([[1]], [0, 0, 1], [0]), "no matrix"),
    ],
)
def test_a_damaged_sparse_array_is_refused(parts, message):
    with pytest.raises(InvalidGraph, match=f"damaged: a sparse array's .*{message}"):
        read_params(sparse_file((2, 2), *parts))


@pytest.mark.parametrize("stale", [0, 7])
def test_the_indices_say_how_many_values_a_sparse_array_has(stale):
    """MXNet writes the stored shape before it waits for the array, so that may be an earlier value's."""
    rows = sparse_file((2, 2), [[1, 2]], [1], stored_shape=(stale, 2), copies=2)
    cells = sparse_file((2, 2), [1, 2], [0, 0, 2], [0, 1], stored_shape=(stale,), copies=2)
    for file in rows, cells:
        assert [array.tolist() for array in read_params(file)[0]] == [[[0, 0], [1, 2]]] * 2


def test_sparse_arrays_count_together_against_the_memory_limit(monkeypatch):
    monkeypatch.setattr(limits, "memory", 6000)
    assert read_params(sparse_file((1000, 1), [[1]], [7]))[0][0].sum() == 1
    with pytest.raises(TooLarge, match=r"8,000 bytes .* sparse parameters"):
        read_params(sparse_file((1000, 1), [[1]], [7], copies=2))


def test_a_sparse_array_that_no_machine_could_hold_is_refused_without_a_limit_too():
    with pytest.raises(TooLarge, match="as a dense one"):
        read_params(sparse_file((2**58, 1), [[1]], [7]))
