"""Symbols of earlier versions, and what saving keeps. Upgrades are checked against what MXNet 1.9.1 makes."""

import struct

import numpy as np
import pytest

import opserve
from opserve.api.models import read_model
from opserve.dialects.mxnet.files.params import read_params, write_params
from opserve.dialects.mxnet.files.symbol import write_symbol


def node(op, name, *inputs, **fields):
    return {"op": op, "name": name, "inputs": [[position, 0] for position in inputs], **fields}


def symbol(*nodes, version=None):
    stated = {"attrs": {"mxnet_version": ["int", version]}} if version else {}
    return {"nodes": [node("null", "x"), *nodes], "arg_nodes": [0], "heads": [[len(nodes), 0]], **stated}


def rewritten(document):
    return {entry["name"]: entry for entry in write_symbol(read_model(document))["nodes"]}


@pytest.mark.parametrize(
    ("op", "axis", "version", "expected"),
    [
        ("argmax", "-1", None, [1]),
        ("argmin", "-1", 904, [0]),
        ("argmax", "-1", 905, [1, 0]),
        ("argmax", "1", 904, [1, 0]),
        ("max", "-1", 904, [9, 3]),
    ],
)
def test_an_axis_of_minus_one_keeps_the_meaning_of_its_version(op, axis, version, expected):
    graph = read_model(symbol(node(op, "a", 0, attr={"axis": axis}), version=version))
    for model in graph, read_model(write_symbol(graph)):
        assert opserve.compile(model)(x=[[1, 9], [3, 2]]).tolist() == expected


def test_hints_and_initializers_reach_the_variables():
    hints = {"gamma_lr_mult": "2", "ctx_group": "a"}
    nodes = rewritten(
        symbol(node("null", "g"), node("null", "b"), node("BatchNorm", "", 0, 1, 2, attr=hints))
    )
    assert nodes["g"]["attrs"] == {"__lr_mult__": "2"} and nodes[""]["attrs"] == {"__ctx_group__": "a"}
    assert nodes["moving_var"]["attrs"] == {"__ctx_group__": "a", "__init__": '["one", {}]'}


@pytest.mark.parametrize(("version", "key"), [(905, "__lr_mult__"), (10901, "lr_mult")])
def test_a_custom_nodes_hint_is_a_kwarg_only_in_a_current_file(version, key):
    custom = node("Custom", "c", 0, attrs={"op_type": "absent", "lr_mult": "2"})
    assert rewritten(symbol(custom, version=version))["c"]["attrs"] == {"op_type": "absent", key: "2"}


def test_the_store_keeps_what_an_unknown_operator_holds(client):
    held = {"subgraphs": [symbol(node("relu", "inner", 0))], "vendor": {"a": [1.5, None]}}
    block = node("_block", "b", 2, attrs={"own_lr_mult": "2"}, control_deps=[2], **held)
    graph = read_model(symbol(node("null", "unused"), node("exp", "e", 0), block))
    written = write_symbol(client.put_graph("foreign", graph.copy()).download())["nodes"][-1]
    assert written == block | {"inputs": [[1, 0, 0]], "control_deps": [1]}


@pytest.mark.parametrize(
    "fields", [{"control_deps": [7]}, {"control_deps": [1]}, {"more": b"bytes"}, {"more": [2**70]}]
)
def test_what_cannot_be_kept_is_refused(fields):
    with pytest.raises(opserve.InvalidGraph, match="node 'b'"):
        rewritten(symbol(node("null", "unused"), node("_block", "b", 0, **fields)))


@pytest.mark.parametrize(("shape", "magic"), [((2,), 0xF993FAC9), ((), 0xF993FACA), ((0, 2), 0xF993FACA)])
def test_a_params_file_has_one_layout(shape, magic):
    data = b"".join(write_params({"a": np.ones(3, "float32"), "b": np.ones(shape, "float32")}))
    assert data.count(struct.pack("<I", magic)) == 2
    assert [array.shape for array in read_params(data)[0]] == [(3,), shape]
