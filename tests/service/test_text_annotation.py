"""A parameter that is annotated `opserve.Text` gets strings, however they are sent."""

import pytest

import opserve


def infer(server, model, name, data):
    tensor = {"name": name, "datatype": "BYTES", "shape": [len(data)], "data": data}
    return server.post(f"/v2/models/{model}/infer", inputs=[tensor]).json()


def graph_of(op, dtype=None):
    graph = opserve.Graph()
    graph.outputs = [graph.add(op, graph.input("items", ("N",), dtype))]
    return graph


@pytest.mark.parametrize("items", [["café", ""], ["NaN"], []])
def test_strings_arrive_through_every_door(server, client, items):
    wanted, encoded = [item.upper() for item in items], [item.encode() for item in items]
    for call in opserve.get_op("upper_case"), client.op("upper_case"):
        assert call(items).tolist() == call(encoded).tolist() == wanted
    assert server.post("/v1/ops/upper_case/forward", inputs=[items]).json()["outputs"][0]["data"] == wanted
    assert infer(server, "upper_case", "items", items)["outputs"][0]["data"] == wanted
    for dtype in "bytes", "string", None:
        graph = graph_of("upper_case", dtype)
        for model in opserve.compile(graph), client.put_graph("upper", graph):
            assert model(items=items if dtype == "string" else encoded).tolist() == wanted
        assert infer(server, "upper", "items", items)["outputs"][0]["data"] == wanted
    reply = server.post("/v1/graphs/upper/forward", inputs={"items": items})
    assert reply.json()["outputs"][0]["data"] == wanted


def test_optional_and_variadic_parameters_and_backward(client):
    assert client.op("joined_texts")(b"-", "é".encode(), "b") == "é-b"
    assert client.op("joined_texts")(None, b"a", b"b") == "ab"
    y, backward = client.op("letters_times").vjp(["éé".encode()], [3])
    assert y == [6] and backward([1])[1] == [2]


@pytest.mark.parametrize(("items", "problem"), [([b"\xff"], "not UTF-8"), ([1], "takes text, got float32")])
def test_what_is_not_text_is_the_callers_fault(client, items, problem):
    for call in opserve.get_op("upper_case"), client.op("upper_case"):
        with pytest.raises(opserve.InvalidInput, match=f"input 'items'.*{problem}"):
            call(items)


@pytest.mark.parametrize("op", ["upper_case_unmarked", "encoded_length_unmarked"])
def test_a_failure_on_bytes_names_the_annotation(server, client, op):
    client.put_graph("unmarked", graph_of(op))
    for model in op, "unmarked":
        assert infer(server, model, "items", ["café"])["error"].count("opserve.Text") == 1


def test_the_annotation_shows_in_metadata_and_samples(server):
    assert server.http.get("/v2/models/upper_case").json()["inputs"][0]["datatype"] == "BYTES"
    assert server.http.get("/v2/models/hash_words").json()["inputs"][0]["datatype"] == "BYTES"
    assert server.post("/v1/ops/upper_case/sample").json()["inputs"][0]["dtype"] == "string"


def test_the_examples_take_text_under_v2(server):
    assert infer(server, "count_words", "text", ["no\N{NO-BREAK SPACE}break"])["outputs"][0]["data"] == [2]


def test_a_kwarg_is_not_a_tensor_of_text():
    def split(text, *, separator: opserve.Text):
        return text

    with pytest.raises(TypeError, match="a kwarg is a `str`"):
        opserve.op(split)
