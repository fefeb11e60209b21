"""`map`, and `mapped` on the wire: the result is that of a call for each row."""

import numpy as np
import pytest

import opserve
from tests.service.derivable import GRAPHS, OPERATORS, Subject, close, draw

WITHOUT_GRADIENTS = {
    "no backward": ("tally", {}, {"data": np.array([2.0, 1, 2])}),
    "text out": ("echo", {}, {"data": np.array(["a", "bc"], "T")}),
    "MXNet's": (
        "best_boxes",
        {"count": 2},
        {"scores": draw(3, 1).astype("f"), "boxes": draw(3, 4).astype("f")},
    ),
    "a shape as an input": ("onnx::Reshape", {}, {"data": draw(6), "shape": np.array([3, 2])}),
    "an absent label": ("SoftmaxOutput", {}, {"data": draw(2, 3)}),
}
CASES = {case: row for case, row in OPERATORS.items() if "random" not in case} | WITHOUT_GRADIENTS


def check_map(subject, inputs, shared):
    """Floating rows differ, and keep their signs and their order."""
    rows = [
        {
            name: x if name in shared or x.dtype.kind not in "fc" else x * (1 + at / 8)
            for name, x in inputs.items()
        }
        for at in range(3)
    ]
    stacks = {name: np.stack([row[name] for row in rows]) for name in inputs if name not in shared}
    want = [np.stack(ys) for ys in zip(*map(subject.forward, rows), strict=True)]
    for count in 3, 1:
        some = {name: x[:count] for name, x in stacks.items()}
        close(subject.map(inputs | some, shared=shared), [y[:count] for y in want])
    none = subject.map(inputs | {name: x[:0] for name, x in stacks.items()}, shared=shared)
    assert [(len(y), y.ndim, y.dtype) for y in none] == [(0, y.ndim, y.dtype) for y in want]


@pytest.mark.parametrize("case", CASES)
def test_an_operator_is_called_for_each_row(ops, case):
    name, kwargs, inputs = CASES[case][:3]
    subject = Subject(ops(name, **kwargs), [*inputs], is_train="training" in CASES[case][3:])
    check_map(subject, inputs, [*inputs][1:])
    if len(inputs) > 1 and name != "onnx::Reshape":
        check_map(subject, inputs, [])


@pytest.mark.parametrize("case", [case for case in GRAPHS if case != "training"])
def test_a_graph_is_called_for_each_row(models, case, tmp_path):
    build, _, inputs, *_ = GRAPHS[case]
    check_map(Subject(models(build(tmp_path)), None), inputs, [*inputs][1:])


@pytest.mark.parametrize("case", ["If", "sizes from values"])
def test_rows_take_their_own_paths(models, case, tmp_path):
    build, _, *calls = GRAPHS[case]
    model = models(build(tmp_path))
    close([model.map(x=np.stack([x["x"] for x in calls]))], [np.stack([model(**x) for x in calls])])


def test_an_output_that_no_row_changes(models):
    graph = opserve.Graph()
    text = graph.add("repeat_text", graph.input("text"), times=2)
    graph.outputs = [text, *(graph.add(op, graph.input(op)) for op in ("negative", "square"))]
    found = models(graph).map(text="a", negative=[1], square=[2, 3], shared=["text", "negative"])
    assert [x.tolist() for x in found] == [["aa", "aa"], [[-1], [-1]], [4, 9]]


@pytest.mark.parametrize(
    ("name", "kwargs", "inputs"),
    [("jitter", {"scalar": 1}, 1), ("noisy_energy", {}, 1), ("Dropout", {}, 1), ("sample_uniform", {}, 2)],
)
def test_rows_draw_differently_and_a_seed_repeats_them(ops, name, kwargs, inputs):
    def rows(seed):
        ones = np.ones((4, 64))
        return ops(name, **kwargs).map(*(ones, 2 * ones)[:inputs], is_train=True, seed=seed)

    assert len(np.unique(np.concatenate([rows(1), rows(2), rows(None)]), axis=0)) == 12
    close([rows(1)], [rows(1)], 0)


@pytest.mark.parametrize(
    ("use", "problem"),
    [
        (
            lambda op: op("misfit").map(draw(2, 3), draw(4, 3)),
            "one number of rows, got 2 in rates and 4 in data",
        ),
        (lambda op: op("misfit").map(draw(2, 3), 1), "misfit: 'data' is mapped, so it needs a first axis"),
        (lambda op: op("misfit").map(1, 1, shared=["date"]), "misfit: shared: .*did you mean 'data'"),
        (lambda op: op("misfit").map(1, 1, shared=["rates", "data"]), "nothing is mapped"),
        (lambda op: op("soft_dense", units=4).map(draw(2, 3), draw(2, 4, 3)), "data must have"),
        (
            lambda op: op("tally").map([[1, 1], [1, 2]]),
            r"row 1 gives float32 \(2,\), and row 0 float32 \(1,\)",
        ),
    ],
)
def test_refusals(ops, use, problem):
    with pytest.raises(opserve.InvalidInput, match=problem):
        use(ops)


def test_results_that_no_machine_holds_are_refused_with_their_size():
    with pytest.raises(
        opserve.TooLarge, match="8,000,000,000,000,000 bytes for the results of 100,000,000 rows"
    ):
        opserve.compile(opserve.get_op("tile"), kwargs={"reps": 10**7}).map(np.broadcast_to(1.0, (10**8, 1)))


def test_it_is_one_request(client):
    sent = []
    client._transport.http.event_hooks["request"].append(sent.append)
    client.op("misfit").map(draw(50, 3), draw(3), shared="data")
    assert [request.url.path for request in sent] == ["/v1/ops/misfit/forward"]


def posted(server, name, action, **body):
    """The reply in JSON, with arrays for its lists of tensors."""
    reply = server.post(f"/v1/ops/{name}/{action}", **body)
    assert reply.status_code == 200, reply.text
    return {
        key: [x and np.reshape(x["data"], x["shape"]) for x in value] if isinstance(value, list) else value
        for key, value in reply.json().items()
    }


def test_mapped_derivatives_are_those_of_each_row(server, client):
    rates, data, weights = draw(3, 2).astype("f"), draw(2).astype("f"), [1, 2, 3]
    same = {"inputs": [rates.tolist(), data.tolist()], "mapped": ["rates"]}
    each = [client.op("misfit").grad(row, data)[1] for row in rates]
    want = [np.stack(grads).astype("d") for grads in zip(*each, strict=True)]
    close(posted(server, "misfit", "grad", **same)["in_grads"], want)
    close(
        posted(server, "misfit", "backward", **same, out_grads=[2], wrt=["data"])["in_grads"],
        [None, 2 * want[1]],
    )
    close(
        posted(server, "misfit", "backward", **same, out_grads=[weights])["in_grads"],
        [(x.T * weights).T for x in want],
    )
    pushed = posted(server, "misfit", "jvp", **same, tangents=[rates.tolist(), [1, 0]])["tangents"]
    close(pushed, [(want[0] * rates).sum(1) + want[1][:, 0]])
    for more, problem in [
        ({"out_grads": [[1, 2]]}, "one number of rows"),
        ({"shared": []}, "not both"),
        ({"mapped": ["rate"]}, "did you mean 'rates'"),
        ({"seeds": [1]}, "1 in seeds"),
    ]:
        reply = server.post("/v1/ops/misfit/grad", **same | more)
        assert reply.status_code == 422 and problem in reply.text


@pytest.mark.parametrize("name", ["noisy_energy", "Dropout"])
def test_mapped_backward_repeats_the_draws_of_forward(server, name):
    """At inputs of one, each output is the sum of its gradients, or a third of that."""
    ones, power = np.ones((3, 16)).tolist(), 3 if name == "noisy_energy" else 1
    weight = 1 if name == "noisy_energy" else ones[0]

    def sums(action, key, **body):
        return posted(server, name, action, is_train=True, **body)[key][0].reshape(3, -1).sum(1)

    rows = {"inputs": [ones], "mapped": ["data"]}
    seed = posted(server, name, "forward", is_train=True, **rows)["seed"]
    close(
        [sums("backward", "in_grads", **rows, out_grads=[weight], seed=seed)],
        [power * sums("forward", "outputs", **rows, seed=seed)],
    )
    assert (
        "needs the seed"
        in server.post(f"/v1/ops/{name}/backward", is_train=True, **rows, out_grads=[weight]).text
    )

    alone = [
        posted(server, name, "forward", inputs=[ones[0]], is_train=True, seed=x)["outputs"][0]
        for x in (4, 4, 9)
    ]
    close(
        posted(server, name, "forward", **rows, is_train=True, seeds=[4, 4, 9])["outputs"], [np.stack(alone)]
    )
    pulled = sums("backward", "in_grads", inputs=[ones[0]], mapped=[], out_grads=[[weight] * 3], seed=4)
    close([pulled], [np.full(3, power * alone[0].sum())])


def test_each_row_has_its_own_states(server):
    data = [[[10.0]], [[0.0]], [[20.0]]]
    for mapped, mean in (["data"], [0]), (["data", "mean"], [[0]] * 3):
        reply = posted(server, "center", "forward", inputs=[data, mean], mapped=mapped, is_train=True)
        close(reply["aux"], [np.array([[1.0], [0], [2]])])
    inputs = [[[[1], [-1]]] * 2, [1], [0], [0], [5]]  # the mean stays, and the variance moves
    aux = posted(server, "BatchNorm", "forward", inputs=inputs, mapped=["data"], is_train=True)["aux"]
    close(aux, [np.zeros((2, 1)), np.full((2, 1), 4.6)])


def test_past_the_memory_limit_it_works_in_chunks_or_is_refused_and_the_log_tells_of_slower_paths(start):
    server, reports = start("--workers", 1, "--max-memory-bytes", 4 << 20), []

    def report(done, total):
        reports.append((done, total))

    with server.client() as client:
        model, rows = client.op("quartic"), draw(100, 120)  # all rows' products have 11 MB
        close([model.map(rows, on_progress=report)], [np.sum(rows**2, 1) ** 2])
        assert reports and {total for _, total in reports} == {100}
        x = rows[0]
        close([model.hessian(x)["data"]["data"]], [4 * (x @ x) * np.eye(120) + 8 * np.outer(x, x)])
        for use, size in [
            (
                lambda: client.op("sum").hessian(np.ones(1000), out_grads=[[1]]),
                "8,000,000 bytes .* for its Hessian",
            ),
            (lambda: client.op("square").jacobian(np.ones(1000)), "8,000,000 bytes .* for its Jacobian"),
            (lambda: client.op("tile", reps=1000).map(np.ones((1000, 1))), "8,000,000 bytes .* 1,000 rows"),
        ]:
            with pytest.raises(opserve.TooLarge, match=size):
                use()
        client.op("positive_energy").map(draw(2, 3))
        client.op("foreign_energy").jvp([draw(2)], [draw(2)])
    slower = "\n".join(x["event"] for x in server.events if x["event"].startswith("slower path"))
    assert "positive_energy is run for each row: some sizes depend on values" in slower
    assert "forward mode through foreign_energy takes a backward for each element" in slower
