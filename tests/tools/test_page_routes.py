"""What the page asks of the server: samples, what arguments mean, a graph in full, and sizes for names."""

from fnmatch import fnmatchcase

import numpy as np
import pytest

import opserve
from opserve.graph.sizing import guessed_shapes
from opserve.help.notes import documented, table
from opserve.help.samples import sample_inputs, usual_kwargs
from opserve.operators.call import Call
from opserve.operators.registry import registry
from tests.graphs import floats, network
from tests.servers import ROOT

EXAMPLE_PLUGINS = [
    "smooth",
    "soft_dense",
    "jitter",
    "tally",
    "center",
    "count_words",
    "unzip_text",
    "pendulum",
    "damped_wave",
]


@pytest.fixture(scope="module")
def builtins(server):
    listed = [op["name"] for op in server.http.get("/v1/ops").json()["ops"] if "origin" not in op]
    return {info["name"]: info for info in (server.http.get(f"/v1/ops/{name}").json() for name in listed)}


@pytest.fixture(scope="module")
def samples(server, builtins):
    """Of the example plugins, and of every built-in that can be called on its own."""
    in_graphs = {name for name, info in builtins.items() if any(x["type"] == "graph" for x in info["kwargs"])}
    assert len(in_graphs) < 10 < 400 < len(builtins)
    names = [*sorted(builtins.keys() - in_graphs - {"Custom"}), *EXAMPLE_PLUGINS]
    return {name: server.post(f"/v1/ops/{name}/sample").json() for name in names}


def test_every_operator_has_a_sample(samples):
    assert {name: x for name, x in samples.items() if None in x.get("inputs", [None])} == {}


@pytest.mark.sweep
def test_every_sample_runs_as_offered(server, samples):
    failures = {}
    for name, sample in samples.items():
        reply = server.post(f"/v1/ops/{name}/forward", kwargs=sample["kwargs"], inputs=sample["inputs"])
        outputs = reply.json().get("outputs")
        if (
            not outputs
            or not outputs[0]["data"]
            or {"NaN", "Infinity", "-Infinity"} & set(outputs[0]["data"])
        ):
            failures[name] = reply.text
    assert failures == {}


def test_a_sample_fits_the_kwargs_and_inputs_that_the_caller_has(server):
    sample = server.post("/v1/ops/FullyConnected/sample", kwargs={"num_hidden": 4}, shapes=[[1, 7]]).json()
    assert [x["shape"] for x in sample["inputs"]] == [[1, 7], [4, 7], [4]]
    assert sample["docs"]["weight"] == "(num_hidden, features)."
    assert server.post("/v1/ops/sum/sample", kwargs={"axis": 9}).json()["inputs"] == [None]
    assert server.post("/v1/ops/sum/sample", kwargs={"axis": "x"}).status_code == 422


def test_every_kwarg_of_a_builtin_is_explained(builtins):
    assert [
        (name, x["name"]) for name, info in builtins.items() for x in info["kwargs"] if "doc" not in x
    ] == []
    meanings = {name: {x["name"]: x["doc"] for x in builtins[name]["kwargs"]} for name in ("topk", "diag")}
    assert "How many" in meanings["topk"]["k"] and "diagonal" in meanings["diag"]["k"]


def test_the_tables_have_no_dead_rows(builtins):
    def unmatched(rows, names):
        return [x for key in rows for x in key.split() if not any(fnmatchcase(name, x) for name in names)]

    assert unmatched(table("examples"), builtins) == []
    for kwarg, entry in table("meanings")["kwargs"].items():
        users = [name for name, info in builtins.items() if any(x["name"] == kwarg for x in info["kwargs"])]
        assert users and unmatched(entry if isinstance(entry, dict) else {}, users) == [], kwarg


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    data (array): the rows,\n        one by one.\n    k: how many.\n\nReturns:\n    out: no.",
        "Parameters\n----------\ndata : array\n    the rows,\n    one by one.\nk : int\n    how many.\n\n"
        "Returns\n-------\nout : array\n    no.",
    ],
)
def test_a_docstring_explains_arguments(section):
    assert documented(f"Summary.\n\n{section}") == {"data": "the rows, one by one.", "k": "how many."}


def test_a_plugin_is_offered_with_its_example_and_is_not_run(monkeypatch):
    monkeypatch.setattr(registry, "plugins", {})

    @opserve.op
    def exemplary(matrix, words, ids, *, k: int):
        """Never run.

        Example:
            exemplary([[4, 2], [2, 5]], ["a b"], int64([7]), k=9)
        """
        pytest.fail("it ran")

    operator = registry.plugins["exemplary"]
    assert usual_kwargs(operator) == {"k": 9}
    inputs = sample_inputs(Call(operator, {"k": 9}))
    assert [(x.dtype.kind, x.tolist()) for x in inputs] == [
        ("f", [[4, 2], [2, 5]]),
        ("T", ["a b"]),
        ("i", [7]),
    ]


def test_inspecting_a_graph_whose_input_has_no_shape(server, client):
    client.put_graph("inspected", network())
    reply = server.post("/v1/graphs/inspected/inspect").json()
    client.delete_graph("inspected")
    assert (reply["shapes"], reply["sizes"]) == ({"data": ["N", 3, "H", "W"]}, {"N": 2, "H": 224, "W": 224})
    conv = reply["nodes"][1]
    assert (conv["kwargs"]["kernel"], conv["outputs"][0]["shape"]) == ("(3, 3)", ["N", 4, "H - 2", "W - 2"])
    assert [(x["role"], x["name"], x["source"]) for x in conv["inputs"]] == [
        ("data", "data", 0),
        ("weight", "filters", None),
        ("bias", "bias", None),
    ]


def test_guessed_shapes_leave_out_weights_and_share_no_name():
    graph = opserve.Graph()
    graph.outputs = [
        graph.add("Convolution", graph.input(name), kernel=(3, 3), num_filter=2) for name in "ab"
    ]
    assert guessed_shapes(graph, {}) == {"a": ["N", "C", "H", "W"], "b": ["N2", "C2", "H2", "W2"]}


def test_verify_makes_up_the_weights_and_states_that_a_graph_lacks():
    graph = opserve.Graph()
    graph.outputs = [graph.add("BatchNorm", graph.input("data"), name="norm")]
    report = opserve.apply_pass("optimize", graph, shapes={"data": ("N", 3)}, verify=True).report
    assert report["verify"]["shapes"]["norm_moving_var"] == (3,)


def test_extract_takes_the_name_of_a_node():
    assert opserve.apply_pass("extract", network(), outputs="relu, pool_output").output_names == [
        "relu_output",
        "pool_output",
    ]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("N", 3, "H", "W"), (2, 3, 29, 29)),
        (("N", 3, "H", 11), (2, 3, 83, 11)),
        ((None, 3, None, None), (2, 3, 29, 29)),
    ],
)
def test_verify_finds_the_one_size_that_a_dense_layer_allows(shape, expected):
    graph = opserve.Graph()
    filters, dense = (
        graph.alloc_arg("filters", floats(1, 3, 3, 3)),
        graph.alloc_arg("dense", np.ones((2, 729), "f")),
    )
    x = graph.add("Convolution", graph.input("data"), filters, kernel=(3, 3), num_filter=1, no_bias=True)
    graph.outputs = [graph.add("FullyConnected", x, dense, num_hidden=2, no_bias=True)]
    report = opserve.apply_pass("optimize", graph, shapes={"data": shape}, verify=True).report
    assert report["verify"]["shapes"] == {"data": expected}


def test_the_apis_examples_run_as_they_are(start):
    server = start("--workers", 1)
    document, names = server.http.get("/openapi.json").json(), {}
    routes = [
        (method, path, x) for path, methods in document["paths"].items() for method, x in methods.items()
    ]
    assert {tag for *_, x in routes for tag in x["tags"]} == {x["name"] for x in document["tags"]}
    for method, path, operation in sorted(routes, key=lambda x: (x[0] != "put", x[0] == "delete")):
        parameters = operation.get("parameters", [])
        url = path.format(**{x["name"]: x["example"] for x in parameters if x["in"] == "path"} | names)
        query = {
            x["name"]: x["schema"]["enum"][0] for x in parameters if x["in"] == "query" and x.get("required")
        }
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("example")
        reply = server.http.request(method, url, json=body, params=query)
        assert reply.is_success, f"{method} {url}: {reply.text}"
        if path.endswith("/sessions"):
            names["id"] = reply.json()["session"]


def test_each_example_operator_explains_its_arguments_and_its_sample_shows_something(start):
    server = start("--workers", 1, plugins=["--plugin", ROOT / "examples/plugins"])
    for name in (x["name"] for x in server.http.get("/v1/ops").json()["ops"] if x.get("origin")):
        sample = server.post(f"/v1/ops/{name}/sample").json()
        assert all(x.get("doc") for x in server.http.get(f"/v1/ops/{name}").json()["kwargs"]), name
        assert len(sample.pop("docs")) == len(sample["inputs"]), name
        assert server.post(f"/v1/ops/{name}/forward", **sample).json()["outputs"][0] != sample["inputs"][0], (
            name
        )


def test_a_constraint_reads_as_a_product():
    graph = opserve.Graph()
    weights = (
        graph.alloc_arg("filters", np.ones((4, 1, 4, 4), "float32")),
        graph.alloc_arg("dense", np.ones((2, 64), "float32")),
    )
    pooled = graph.add("Pooling", graph.input("data"), kernel=(4, 4), stride=(4, 4))
    mapped = graph.add("Convolution", pooled, weights[0], kernel=(4, 4), num_filter=4, no_bias=True)
    graph.outputs = [graph.add("FullyConnected", mapped, weights[1], num_hidden=2, no_bias=True)]
    constraints = opserve.compile(graph).infer_shape({"data": ("N", 1, "H", "W")}).constraints
    assert constraints[0] == "(H // 4 - 3) * (W // 4 - 3) == 16"
