"""`verify` must notice a wrecked model, pass a sound change, and never pass for lack of evidence."""

import numpy as np
import pytest

import opserve
from opserve.passes.inputs import random_inputs
from tests.graphs import floats
from tests.onnx.models import written

TABLE = floats(3000, 4)
BRANCHES = (
    "then_branch = t () => (float[] u) {{ u = {}(x) }}, else_branch = e () => (float[] v) {{ v = {}(x) }}"
)


def swapped(graph, other, verify=1e-3, **options):
    """The result of a pass that puts another graph in this one's place."""
    opserve.CustomPass("swap_for_test").set_body(lambda _: other.copy())
    return opserve.apply_pass("swap_for_test", graph, verify=verify, **options)


def loaded(folder, signature, body, **constants):
    constants = {name: np.float32(x) if isinstance(x, float) else x for name, x in constants.items()}
    outputs = "" if "=>" in signature else "=> (float[] y)"
    return opserve.load(written(folder, f"g {signature} {outputs} {{ {body} }}", **constants))


def branching(condition):
    return [f"{condition}  y = If<{BRANCHES.format(*pair)}>(c)" for pair in (("Sin", "Abs"), ("Cos", "Abs"))]


@pytest.mark.parametrize(
    ("signature", "bodies", "constants"),
    [
        ("(float[N, 4] x)", ["y = Relu(x)", "y = Identity(x)"], {}),
        ("(float[N, 4] x)", ["y = Min(x, k)", "y = Identity(x)"], {"k": 6.0}),
        ("(float[1] x)", ["y = Max(x, k)", "y = Identity(x)"], {"k": -1000.0}),
        ("(float[N, 4] x)", ["y = Log(x)", "a = Log(x)  y = Mul(a, k)"], {"k": 1.01}),
        ("(float[N, 4] x)", ["y = Softmax(x)", "a = Exp(x)  b = ReduceSum(a, k)  y = Div(a, b)"],
         {"k": [1]}),
        ("(float[N, 4] x)", [f"y = LayerNormalization<epsilon = {x}>(x, k)" for x in ("1e-5", "1e-9")],
         {"k": np.ones(4, "float32")}),
        ("(uint8[N, 4] x)", ["y = Cast<to = 1>(x)", "a = Cast<to = 3>(x)  y = Cast<to = 1>(a)"], {}),
        ("(int64[N, 4] x)", ["y = Cast<to = 1>(x)", "a = Abs(x)  y = Cast<to = 1>(a)"], {}),
        ("(float[N, 4] x, int64[N, 4] mask)",
         ["m = Cast<to = 1>(mask)  y = Mul(x, m)", "y = Identity(x)"], {}),
        ("(float[N] x)", ["y = Neg(x)", "a = Neg(x)  y = Cast<to = 11>(a)"], {}),
        ("(float[N, T] x)", ["y = Neg(x)", "a = Slice(x, s, e, k)  y = Neg(a)"],
         {"s": [0], "e": [32], "k": [1]}),
        ("(float[N, 4] x)", ["a = Squeeze(x)  y = Neg(a)", "y = Neg(x)"], {}),
        ("(float[N] x, float[N] z)", [f"a = Shape({name})  b = Cast<to = 1>(a)  c = ReduceSum(z)"
                                      "  d = Add(x, c)  y = Mul(d, b)" for name in "xz"], {}),
        ("(float[N] x, bool c)", branching(""), {}),
        ("(float[N] x, bool d)", branching("c = Not(d)"), {}),
        ("(float[N] x, int64 rate)", branching("c = Equal(rate, k)"), {"k": 16000}),
        ("(float[N, 50] x)", branching("a = ReduceMax<keepdims = 0>(x)  c = Less(a, k)"), {"k": 0.0}),
        ("(float[N] x) => (float[] big, float[] y)",
         [f"big = Mul(x, k)  y = {op}(x)" for op in ("Sin", "Cos")], {"k": 1e6}),
        ("(float[N, 4] x, bool[N, 4] m)", [f"a = {op}(x)  y = Where(m, a, k)" for op in ("Sin", "Cos")],
         {"k": -3e38}),
    ],
)  # fmt: skip
def test_damage_is_noticed_and_its_absence_too(tmp_path, signature, bodies, constants):
    sound, wrecked = (loaded(tmp_path, signature, body, **constants) for body in bodies)
    assert swapped(sound, sound, verify=0).report["verify"]["max_difference"] == 0
    with pytest.raises(opserve.InvalidGraph, match="tolerance"):
        swapped(sound, wrecked)


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("(int64[1] ids)", "y = Gather(table, ids)"),
        ("(int32[N, T] ids)", "a = Flatten(ids)  b = Cast<to = 7>(a)  c = Neg(table)  y = Gather(c, b)"),
        ("(int64[N] ids, bool c)", "y = If<then_branch = t () => (float[] u) { u = Gather(table, ids) },"
                                   " else_branch = e () => (float[] v) { v = Gather(table, ids) }>(c)"),
    ],
)  # fmt: skip
def test_one_wrecked_row_of_a_table_is_noticed(tmp_path, signature, body):
    wrecked = TABLE.copy()
    wrecked[1234] = 0
    with pytest.raises(opserve.InvalidGraph, match="tolerance"):
        swapped(*(loaded(tmp_path, signature, body, table=table) for table in (TABLE, wrecked)))


def test_one_wrecked_row_of_mxnets_embedding_is_noticed():
    def lookup(table):
        graph = opserve.Graph()
        ids, weight = graph.input("ids", (1, 2)), graph.alloc_arg("weight", table)
        graph.outputs = [graph.add("Embedding", ids, weight, input_dim=len(table), output_dim=4, name="e")]
        return graph

    with pytest.raises(opserve.InvalidGraph, match="tolerance"):
        swapped(lookup(TABLE), lookup(np.where(np.arange(3000)[:, None] == 77, 0, TABLE)))


def test_rounding_that_large_inputs_magnify_is_no_damage(tmp_path):
    body = "a = Gemm(x, w)  b = Mul(a, k)  y = Sin(b)"
    graph = loaded(tmp_path, "(float[N, 8] x)", body, w=floats(8, 8), k=0.3)
    report = opserve.apply_pass("optimize", graph, verify=1e-5).report
    assert report["after"]["nodes"] == 2 and report["verify"]["max_difference"] > 0


@pytest.mark.parametrize(
    "body",
    [
        "a = Sub(x, k)  y = Sqrt(a)",
        "a = Sub(x, k)  y = Relu(a)",
        "a = Greater(x, k)  y = Compress(x, a)",
    ],
)
def test_outputs_that_show_nothing_need_samples(tmp_path, body):
    graph = loaded(tmp_path, "(float[N] z)", f"x = Neg(z)  {body}", k=1e7)
    with pytest.raises(opserve.InvalidInput, match=r"zeros, NaN or empty.*samples"):
        swapped(graph, graph)
    assert swapped(graph, graph, samples=[{"z": [-2e7]}]).report["verify"]["max_magnitude"] > 0


def test_a_result_without_any_of_the_outputs_is_not_verified(tmp_path):
    graph = loaded(tmp_path, "(float[N] x)", "y = Neg(x)")
    other = loaded(tmp_path, "(float[N] x) => (float[] a, float[] b)", "a = Sin(x)  b = Cos(x)")
    with pytest.raises(opserve.InvalidInput, match="none of its outputs"):
        swapped(graph, other)


def test_a_branch_that_stays_unreached_is_reported_and_a_sample_reaches_it(tmp_path):
    bodies = branching("a = ReduceSum<keepdims = 0>(x)  c = Equal(a, k)")
    sound, wrecked = (loaded(tmp_path, "(float[N] x)", body, k=12.5) for body in bodies)
    assert "never reached its then_branch" in str(swapped(sound, wrecked).report["skipped"])
    with pytest.raises(opserve.InvalidGraph, match=r"on a sample with 'x' \(2,\).*tolerance"):
        swapped(sound, wrecked, samples=[{"x": [12, 0.5]}])


def test_samples_stand_in_for_shapes_and_reach_a_pass_that_asks():
    @opserve.graph_pass
    def calibrate_for_test(graph, *, samples: list[dict[str, np.ndarray]]):
        seen.extend(samples)

    graph, seen = opserve.Graph(), []
    graph.outputs = [graph.add("exp", graph.input("x"))]
    report = opserve.apply_pass("calibrate_for_test", graph, samples=[{"x": [[1, 2]]}], verify=0).report
    assert report["verify"]["runs"] > 1
    np.testing.assert_array_equal(seen[0]["x"], np.float32([[1, 2]]), strict=True)
    with pytest.raises(opserve.InvalidInput, match="needs `samples`"):
        calibrate_for_test(graph)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ({"x": [1]}, "must be a list"),
        ([{"z": [1]}], r"samples\[0\].*'z'"),
        ([{"x": [1]}, {"x": [[1]]}], r"samples\[1\].*shape"),
        ([{}], r"samples\[0\].*missing"),
    ],
)
def test_bad_samples_are_named(tmp_path, samples, message):
    graph = loaded(tmp_path, "(float[N] x)", "y = Neg(x)")
    with pytest.raises(opserve.InvalidInput, match=message):
        swapped(graph, graph, samples=samples)


def test_random_inputs_are_valid_and_can_be_joined(tmp_path):
    body = """a = Gather(table, ids)  b = Gather(kinds, kind)  c = Add(a, b)
        m = Cast<to = 1>(mask)  y = MatMul(m, c)"""
    signature = "(int64[N, T] ids, int64[N, T] kind, int64[N, 1, T] mask)"
    graph = loaded(tmp_path, signature, body, table=TABLE, kinds=TABLE[:2])
    first, second = (random_inputs(graph, rows=rows, seed=rows) for rows in (1, 3))
    joined = {name: np.concatenate([first[name], second[name]]) for name in first}
    assert opserve.compile(graph)(**joined).shape == (4, 1, 4)
    assert joined["ids"].max() > 2500 and {*joined["kind"].flat} == {*joined["mask"].flat} == {0, 1}
