from collections import Counter

import numpy as np
import pytest

import opserve
from opserve.api.models import read_model
from opserve.dialects.mxnet.files.symbol import write_symbol
from opserve.graph.runner import run_graph
from tests.graphs import RandomGraph, assert_close, floats, network
from tests.operators.table import Draw

KEEPING = (
    "fold_batchnorm",
    "fold_constants",
    "eliminate_common_subexpressions",
    "simplify",
    "strip_training",
    "fuse_elementwise",
    "join_layers",
    "optimize",
)
IMAGE = {"data": floats(2, 3, 6, 6)}


def ops(graph):
    return Counter(node.op for node in graph.nodes if not node.is_variable)


def through(name, build, x, **options):
    """The graph that `build` makes of one input, after a pass that must keep its answers and names."""
    graph = opserve.Graph()
    built = build(graph, graph.input("x"))
    graph.outputs = list(built) if isinstance(built, tuple) else [built]
    result = opserve.apply_pass(name, graph, **options)
    assert_close(run_graph(result, {"x": x}), run_graph(graph, {"x": x}))
    assert result.output_names == graph.output_names
    return result


@pytest.mark.parametrize("seed", range(80))
def test_random_passes_keep_a_random_graphs_answers(seed):
    drawn = RandomGraph(seed)
    graph, expected = drawn.graph, run_graph(drawn.graph, drawn.inputs)
    for name in Draw(seed).choice(KEEPING, 4):
        graph = opserve.apply_pass(name, graph)
    graph = read_model(write_symbol(graph), args=graph.args, aux=graph.aux)
    assert_close(run_graph(graph, drawn.inputs), expected)
    assert graph.output_names == drawn.graph.output_names
    assert_close(run_graph(drawn.graph, drawn.inputs), expected, tolerance=0)


def test_optimize_reports_and_proves_its_work():
    result = opserve.apply_pass("optimize", network(), shapes={"data": ("N", 3, "H", 9)}, verify=True)
    assert ops(result) == dict.fromkeys(("Convolution", "relu", "Pooling", "FullyConnected", "softmax"), 1)
    report = result.report
    assert [(side["nodes"], side["parameters"]) for side in (report["before"], report["after"])] == [
        (7, 7),
        (5, 3),
    ]
    assert report["verify"]["max_difference"] < 1e-6 and report["verify"]["shapes"] == {"data": (2, 3, 8, 9)}
    changed = opserve.apply_pass(
        "scale_outputs", network(), by=3, shapes={"data": (1, 3, 5, 5)}, verify=True
    ).report["verify"]
    assert changed["max_difference"] == pytest.approx(2 * changed["max_magnitude"])


def test_fold_batchnorm_says_why_it_skips():
    graph = network()
    graph.outputs += graph.find(["conv_output"])
    result = opserve.apply_pass("fold_batchnorm", graph)
    assert result.report["skipped"] == [{"node": "norm", "reason": "conv_output is used elsewhere too"}]


@pytest.mark.parametrize("op", ["Convolution", "Deconvolution"])
def test_fold_batchnorm_with_groups_and_a_shared_weight(op):
    def build(graph, x):
        weight = graph.alloc_arg("w", floats(4, 2, 3, 3))

        def branch(seed):
            layer = graph.add(op, x, weight, kernel=(3, 3), num_filter=4, num_group=2, no_bias=True)
            return graph.add(
                "BatchNorm",
                layer,
                *(graph.alloc_arg("p", abs(floats(4, seed=seed + i))) for i in range(4)),
                fix_gamma=seed > 0,
            )

        return branch(0), branch(9)

    assert ops(through("fold_batchnorm", build, floats(1, 4, 5, 5))) == {op: 2}


@pytest.mark.parametrize("op", ["Convolution", "Deconvolution"])
@pytest.mark.parametrize("groups", [1, 3])
def test_fold_batchnorm_with_channels_last(op, groups):
    def build(graph, x):
        weight = graph.alloc_arg("w", floats(3, 3, 3, 3 // groups))
        kwargs = {"kernel": (3, 3), "num_filter": 3, "num_group": groups, "no_bias": True, "layout": "NHWC"}
        statistics = [graph.alloc_arg("p", abs(floats(3, seed=seed))) for seed in range(4)]
        return graph.add("BatchNorm", graph.add(op, x, weight, **kwargs), *statistics, axis=3)

    assert ops(through("fold_batchnorm", build, floats(1, 5, 5, 3))) == {op: 1}


def test_simplify():
    def build(graph, x):
        x = graph.add(
            "transpose",
            graph.add("transpose", graph.add("_mul_scalar", x, scalar=1), axes=(0, 2, 3, 1)),
            axes=(0, 3, 1, 2),
        )
        x = graph.add("Pad", x, mode="constant", pad_width=(0, 0, 0, 0, 1, 1, 2, 2))
        x = graph.add(
            "Convolution",
            x,
            graph.alloc_arg("w", floats(2, 3, 3, 3)),
            kernel=(3, 3),
            num_filter=2,
            no_bias=True,
        )
        return graph.add("Reshape", graph.add("Flatten", x), shape=(-1, 2))

    assert ops(through("simplify", build, IMAGE["data"])) == {"Convolution": 1, "Reshape": 1}


def test_constants_fold_and_repeats_merge_but_draws_do_not():
    def build(graph, x):
        constant = graph.add("exp", graph.add("_arange", start=0, stop=3))
        sums = [graph.add("broadcast_add", x, constant) for _ in range(2)]
        return (
            *sums,
            *(graph.add("Dropout", x) for _ in range(2)),
            graph.add("split", constant, num_outputs=3, axis=0)[1],
        )

    assert ops(through("fold_constants", build, floats(3))) == {"broadcast_add": 2, "Dropout": 2, "_copy": 1}
    merged = ops(through("eliminate_common_subexpressions", build, floats(3)))
    assert (merged["broadcast_add"], merged["Dropout"]) == (1, 2)


@pytest.mark.parametrize("kwargs", [{}, {"multi_output": True}, {"preserve_shape": True}])
def test_strip_training_keeps_each_kind_of_softmax(kwargs):
    result = through(
        "strip_training", lambda graph, x: graph.add("SoftmaxOutput", x, **kwargs), floats(2, 3, 4)
    )
    assert [node.name for node in result.nodes if node.is_variable] == ["x"]


def test_extract_drops_what_is_cut_off():
    result = opserve.apply_pass("extract", network(), outputs=["conv_output"])
    assert (result.output_names, list(result.args), result.aux) == (["conv_output"], ["filters", "bias"], {})


def test_long_chains_fuse_in_pieces_that_have_gradients():
    def build(graph, x):
        for _ in range(50):
            x = graph.add("sin", x)
        return x

    result = through("fuse_elementwise", build, floats(4))
    assert set(ops(result)) == {"_formula"} and 1 < ops(result)["_formula"] < 6
    assert opserve.compile(result).vjp(x=[0])[1]([1])["x"] == [1]


def test_a_pattern_becomes_a_custom_operator():
    def build(graph, x):
        other = graph.add("exp", x)
        return graph.add("elemwise_mul", graph.add("sigmoid", x), x), graph.add(
            "elemwise_mul", other, graph.add("sigmoid", x)
        )

    result = through("use_silu", build, floats(5))
    assert [value.node.kwargs.get("op_type") for value in result.outputs] == ["silu", None]


def test_a_commutative_pattern_takes_the_side_that_is_not_shared():
    graph = opserve.Graph()
    shared, private = graph.add("exp", graph.input("a")), graph.add("exp", graph.input("b"))
    graph.outputs = [graph.add("elemwise_add", shared, private), shared]
    (match,) = opserve.Pattern("elemwise_add", opserve.Pattern("exp", "x"), "other").find(graph)
    assert (match["x"].name, match["other"]) == ("b", shared)


def test_only_a_new_node_takes_the_name_of_a_match():
    graph = opserve.Graph()
    copied = graph.add("_copy", graph.add("exp", graph.input("x"), name="kept"), name="dropped")
    graph.outputs = [graph.add("sin", copied, name="last")]
    for match in opserve.Pattern("_copy", "x").find(graph):
        match.replace(match["x"])
    for match in opserve.Pattern("sin", "x").find(graph):
        match.replace(graph.add("cos", match["x"]))
    assert [(node.name, node.op) for node in graph.nodes] == [("x", "null"), ("kept", "exp"), ("last", "cos")]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("cycle", "its own output"),
        ("lose", "used but gone"),
        ("write", "read-only"),
        ("empty", "one or more"),
        ("nope", "no operator"),
    ],
)
def test_a_failed_pass_changes_nothing(how, message):
    graph = network()
    with pytest.raises(opserve.PluginFailed, match=f"pass break_graph.*{message}"):
        opserve.apply_pass("break_graph", graph, how=how)
    np.testing.assert_array_equal(run_graph(graph, IMAGE), run_graph(network(), IMAGE))


def test_a_pattern_reads_mxnets_kwargs_as_people_write_them():
    graph = network()
    for kwargs in {"kernel": [3, 3]}, {"kernel": "(3,3)", "stride": (1, 1), "dilate": 1, "no_bias": "False"}:
        assert len([*opserve.Pattern("Convolution", **kwargs).find(graph)]) == 1
    assert not [*opserve.Pattern("Convolution", stride=(2, 2)).find(graph)]
    assert [*opserve.Pattern(("relu", "BatchNorm"), eps=np.float32(1e-3)).find(graph)]


@pytest.mark.parametrize(
    ("kwargs", "message"), [({"pool_typ": "max"}, "did you mean 'pool_type'"), ({"pool_type": "mx"}, "'max'")]
)
def test_a_misspelt_kwarg_is_refused(kwargs, message):
    with pytest.raises(opserve.InvalidInput, match=f"never match.*{message}"):
        list(opserve.Pattern("relu", opserve.Pattern("Pooling", **kwargs)).find(network()))


def test_mxnets_bodies_are_reported_and_keep_the_order_of_their_variables():
    @opserve.graph_pass
    def swap_operands(graph):
        node = graph.outputs[0].node.kwargs["body"].outputs[0].node
        node.inputs = node.inputs[::-1]

    body, graph = opserve.Graph(), opserve.Graph()
    body.outputs = [body.add("broadcast_sub", body.input("a"), body.input("b"))]
    graph.outputs = [graph.add("_CachedOp", graph.input("x"), graph.input("y"), body=body)]
    assert "nothing inside its body" in str(opserve.apply_pass("optimize", graph).report["skipped"])
    with pytest.raises(opserve.PluginFailed, match="by position"):
        swap_operands(graph)


@pytest.mark.parametrize(("is_int", "dtype"), [(False, "int32"), (True, "bool")])
def test_a_product_with_one_stays_where_it_changes_the_dtype(is_int, dtype):
    graph = opserve.Graph()
    graph.outputs = [graph.add("_mul_scalar", graph.input("x", dtype=dtype), scalar=1, is_int=is_int)]
    old, new = (
        run_graph(x, {"x": np.ones(2, dtype)}) for x in (graph, opserve.apply_pass("simplify", graph))
    )
    np.testing.assert_array_equal(new[0], old[0], strict=True)


def test_a_rank_that_is_only_a_hint_decides_nothing():
    def build(graph, x):
        weight, statistics = graph.alloc_arg("w", floats(3, 3)), [abs(floats(3, seed=i)) for i in range(4)]
        dense = graph.add("FullyConnected", x, weight, num_hidden=3, no_bias=True, flatten=False)
        norm = graph.add("BatchNorm", dense, *(graph.alloc_arg("p", array) for array in statistics))
        return norm, graph.add("SoftmaxOutput", x)

    through("optimize", build, floats(2, 3, 3), shapes={"x": (2, 3)})


def test_fold_batchnorm_leaves_weights_that_would_overflow():
    def build(graph, x):
        dense = graph.add(
            "FullyConnected", x, graph.alloc_arg("w", np.float16([[512]])), num_hidden=1, no_bias=True
        )
        statistics = (graph.alloc_arg("p", np.float32([number])) for number in (512, 0, 0, 1))
        return graph.add("BatchNorm", dense, *statistics, fix_gamma=False)

    assert "BatchNorm" in ops(through("fold_batchnorm", build, np.float16([[2**-10]])))


def test_equal_losses_each_keep_their_gradient():
    graph = opserve.Graph()
    x = graph.input("x")
    graph.outputs = [graph.add("elemwise_add", *(graph.add("MakeLoss", x) for _ in range(2)))]
    merged = opserve.apply_pass("eliminate_common_subexpressions", graph)
    assert opserve.compile(merged).vjp(x=[0])[1]([1])["x"] == [2]


def test_a_traced_function_reads_each_size_off_its_own_input():
    def mean_of_second(first, second):
        return (
            sum(first[:, column].sum() for column in range(first.shape[1])) + second.sum() / second.shape[0]
        )

    graph = opserve.Graph()
    inputs = (graph.input(name, ("N", 2), "float32") for name in "ab")
    graph.outputs = [graph.trace(mean_of_second, *inputs)]
    assert run_graph(graph, {"a": np.zeros((1, 2), "f"), "b": np.ones((5, 2), "f")}) == [2]
