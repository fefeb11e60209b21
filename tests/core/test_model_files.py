import contextlib
import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opserve
from opserve.api.models import read_model
from opserve.dialects.mxnet.files.params import read_params, write_params
from opserve.dialects.mxnet.files.symbol import write_symbol
from opserve.graph.interface import required_inputs
from opserve.graph.runner import run_graph
from tests.graphs import assert_close, floats, network, scaled

IMAGE = {"data": floats(2, 3, 6, 6)}


def files(graph):
    named = {f"arg:{k}": x for k, x in graph.args.items()} | {f"aux:{k}": x for k, x in graph.aux.items()}
    return json.dumps(write_symbol(graph), indent=1).encode(), b"".join(write_params(named))


SYMBOL, PARAMS = files(network())


def symbol(*nodes, heads=None):
    listed = [
        {"op": op, "name": name, "inputs": [[i, 0] for i in inputs], **more}
        for op, name, inputs, more in nodes
    ]
    return {"nodes": listed, "heads": heads or [[len(nodes) - 1, 0]]}


def variable(name):
    return "null", name, [], {}


@pytest.mark.parametrize(
    "text",
    [
        SYMBOL,
        b"\xef\xbb\xbf" + SYMBOL.replace(b"\n", b"\r\n"),
        "\ufeff" + SYMBOL.decode(),
        SYMBOL.decode().encode("utf-16"),
    ],
)
def test_a_model_reads_the_same_however_it_was_saved(text):
    assert_close(run_graph(read_model(text, PARAMS), IMAGE), run_graph(network(), IMAGE))


def test_a_prefix_finds_its_files_and_the_last_epoch(tmp_path):
    for epoch in 2, 10:
        opserve.save(scaled(epoch), tmp_path / "a.b-symbol.json", tmp_path / f"a.b-{epoch:04}.params")
    found = [opserve.load(tmp_path / name).args["factor"][0] for name in ("a.b", ".", "a.b-0002.params")]
    assert found == [10, 10, 2]


@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<III", 2, 2, 3),
        struct.pack("<IIqq", 0xF993FAC8, 2, 2, 3),
        struct.pack("<IiIqq", 0xF993FAC9, 0, 2, 2, 3),
        struct.pack("<IiIqq", 0xF993FACA, 0, 2, 2, 3),
    ],
)
def test_every_layout_of_params(header):
    array = floats(2, 3).astype("float16")
    arrays, names = read_params(
        struct.pack("<QQQ", 0x112, 0, 1) + header + struct.pack("<iii", 2, 0, 2) + array.tobytes() + bytes(8)
    )
    np.testing.assert_array_equal(arrays[0], array, strict=True)
    assert names == []


def test_the_oldest_symbols():
    old = symbol(
        *map(variable, ("data", "bn_gamma", "bn_beta")),
        (
            "BatchNorm",
            "bn",
            [0, 1, 2],
            {"param": {"eps": "0"}, "attr": {"ctx_group": "a"}, "backward_source_id": -1},
        ),
        variable("label"),
        ("Softmax", "out", [3, 4], {"attr": {"lr_mult": "2", "workspace": "512"}}),
    )
    stored = {"bn_gamma": [9, 9], "bn_beta": [0, 0], "bn_moving_mean": [1, 0], "bn_moving_var": [4, 1]}
    graph = read_model(old, b"".join(write_params({name: np.float32(x) for name, x in stored.items()})))
    assert list(graph.aux) == ["bn_moving_mean", "bn_moving_var"] and list(required_inputs(graph)) == ["data"]
    assert opserve.compile(graph)(data=[[3, 1]]).tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize(
    ("text", "params", "message"),
    [
        (SYMBOL, PARAMS[:-20], "cut short"),
        (SYMBOL, b"", "params file is empty"),
        (SYMBOL, b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (PARAMS, SYMBOL, "swapped"),
        (SYMBOL[:-9], PARAMS, "not MXNet's symbol JSON"),
        (SYMBOL, files(scaled(1))[1], "another model's: they lack 'filters'.* have 'factor'"),
        (SYMBOL, PARAMS[:24] + PARAMS[24:28] + b"\7" + PARAMS[29:], "damaged: .* storage type 7"),
        (SYMBOL.replace(b'"num_filter"', b'"num_filters"'), PARAMS, "node 'conv'.*'num_filters'"),
        (
            SYMBOL.replace(b'"num_hidden": "5"', b'"num_hidden": "6"').replace(b"__shape__", b"__x__"),
            PARAMS,
            r"'dense' of shape \(6, \?\), got \(5, 4\)",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_for_what_it_is(text, params, message):
    with pytest.raises(opserve.InvalidGraph, match=message):
        read_model(text, params)


def test_unknown_operators_are_listed_and_the_rest_runs():
    graph = read_model(
        SYMBOL.replace(b'"op": "Dropout"', b'"op": "Mine"').replace(b'"op": "Pooling"', b'"op": "Yours"'),
        PARAMS,
    )
    assert graph.missing_ops == read_model(*files(graph)).missing_ops == ["Mine", "Yours"]
    assert_close(run_graph(graph, IMAGE, ["relu_output"]), run_graph(network(), IMAGE, ["relu_output"]))
    with pytest.raises(opserve.MissingOp, match=r"'Mine' \(node 'drop'\), 'Yours' \(node 'pool'\)"):
        run_graph(graph, IMAGE)


def test_no_parameters_and_shared_names():
    graph = read_model(
        symbol(variable("x"), ("exp", "n", [0], {}), ("negative", "n", [0], {}), heads=[[1, 0], [2, 0]])
    )
    assert opserve.compile(graph).run({"x": [0]}) == {"n_output": [1], "n_output#1": [0]}
    assert_close(
        run_graph(read_model(SYMBOL), IMAGE | network().args | network().aux), run_graph(network(), IMAGE)
    )


@settings(max_examples=400)
@given(st.data())
def test_damaged_files_load_or_are_refused(data):
    document, params = json.loads(SYMBOL), bytearray(PARAMS)
    junk = (
        st.none()
        | st.integers(-2, 20)
        | st.sampled_from(["", "0", "(0,)", "(1,2,3)", "None", "Custom", "RNN", "null", [], [[1, 5]], {}])
    )
    node = data.draw(st.sampled_from(document["nodes"]))
    place = data.draw(st.sampled_from([node, node.setdefault("attrs", {}), document]))
    place[data.draw(st.sampled_from(sorted({*place, "op_type", "__shape__"})))] = data.draw(junk)
    if data.draw(st.booleans()):
        document = json.loads(SYMBOL)
        params[data.draw(st.integers(0, 90) | st.integers(0, len(params) - 1))] = data.draw(
            st.integers(0, 255)
        )
    with contextlib.suppress(opserve.InvalidInput, opserve.TooLarge):
        assert run_graph(read_model(document, bytes(params)), IMAGE)
