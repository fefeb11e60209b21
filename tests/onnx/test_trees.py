"""Ensembles of trees, against ONNX Runtime and against a walk in plain Python."""

import operator

import numpy as np
import onnx
import pytest

import opserve
from opserve.base.tables import Table
from opserve.graph.runner import run_graph
from opserve.operators.registry import registry
from tests.onnx.models import saved
from tests.onnx.nodes import answers, check_node, one_node
from tests.tracing.compare import assert_same

REGRESSOR, CLASSIFIER = "ai.onnx.ml::TreeEnsembleRegressor", "ai.onnx.ml::TreeEnsembleClassifier"
ENSEMBLE = "ai.onnx.ml::TreeEnsemble"
TESTS = dict(
    zip(
        ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"],
        map(vars(operator).get, ["le", "lt", "ge", "gt", "eq", "ne"]),
        strict=True,
    )
)
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
# Rows and thresholds share few values, so that many are equal.
VALUES = np.float32([-np.inf, -2, -1, -0.0, 0.1, 1, 2, np.inf])


def rows(count=41, dtype="float32"):
    return np.random.default_rng(1).choice([*VALUES, 0, 0.5, np.nan], (count, 5)).astype(dtype)


def forest(prefix, targets, modes=("LEQ",), trees=14, low=0.0, high=1.0, missing=True, each=None):
    """Trees of all depths, from a lone leaf on. Each leaf has weights for `each` of the targets."""
    rng, nodes, leaves = np.random.default_rng(0), [], []

    def grow(tree, number, depth):
        if depth == 0 or rng.random() < 0.15:
            nodes.append((tree, number, 0, 0.0, "LEAF", 0, 0, 0))
            for target in rng.permutation(targets)[:each]:
                leaves.append((tree, number, int(target), rng.uniform(low, high) / trees))
            return
        test = int(rng.integers(4)), float(rng.choice(VALUES)), f"BRANCH_{rng.choice(modes)}"
        nodes.append((tree, number, *test, 2 * number + 1, 2 * number + 2, int(missing and rng.integers(2))))
        for child in 1, 2:
            grow(tree, 2 * number + child, depth - 1)

    for tree in range(trees):
        grow(3 * tree, 0, tree % 7)
    names = "treeids nodeids featureids values modes truenodeids falsenodeids missing_value_tracks_true"
    names = [
        *(f"nodes_{x}" for x in names.split()),
        *(f"{prefix}_{x}" for x in ("treeids", "nodeids", "ids", "weights")),
    ]
    return dict(zip(names, map(list, (*zip(*nodes, strict=True), *zip(*leaves, strict=True))), strict=True))


@pytest.mark.parametrize("modes", [*zip(TESTS), tuple(TESTS)])
@pytest.mark.parametrize("missing", [False, True])
def test_every_test_of_a_feature(tmp_path, modes, missing):
    check_node(tmp_path, REGRESSOR, [rows()], n_targets=1, **forest("target", [0], modes, missing=missing))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(("count", "each"), [(1, 1), (3, 3), (30, 1), (19, 4)])
def test_aggregates(tmp_path, aggregate, count, each):
    # ONNX Runtime leaves out the base of a target that none of a row's leaves has.
    base = np.arange(count) + 0.5 if each == count else None
    options = {"n_targets": count, "aggregate_function": aggregate, "base_values": base}
    check_node(tmp_path, REGRESSOR, [rows()], **options, **forest("target", range(count), low=-1, each=each))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(tmp_path, transform):
    small = {"high": 0.4}  # at 0.5, PROBIT's formula cancels, and rounding decides its digits
    for count in 1, 3:
        check_node(
            tmp_path,
            REGRESSOR,
            [rows()],
            n_targets=count,
            post_transform=transform,
            **forest("target", [0, count - 1], **small),
        )
    options = {"classlabels_strings": ["a", "ü", ""], "post_transform": transform}
    check_node(tmp_path, CLASSIFIER, [rows()], 2, **options, **forest("class", range(3), **small))


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
@pytest.mark.parametrize("base", [None, [0.05], [0.05, -0.1]])
@pytest.mark.parametrize("low", [0, -1])
@pytest.mark.parametrize("classes", [[0], [1], [0, 1]])
def test_two_classes(tmp_path, classes, low, base, transform):
    labels = {"classlabels_int64s": [5, 7]} if classes == [0] else {"classlabels_strings": ["no", "yes"]}
    options = {"base_values": base, "post_transform": transform}
    check_node(tmp_path, CLASSIFIER, [rows()], 2, **labels, **options, **forest("class", classes, low=low))


def test_other_inputs(tmp_path):
    options = forest("class", range(4), tuple(TESTS)) | {"classlabels_int64s": [9, 3, 4, -1]}
    for x in rows(dtype="float64"), np.arange(-20, 20).reshape(8, 5) % 5 - 2:
        check_node(tmp_path, CLASSIFIER, [x], 2, **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mode", TESTS)
def test_thresholds_in_float64_are_compared_exactly(tmp_path, mode, dtype):
    """ONNX Runtime takes them only with an input of float64."""
    options = forest("target", [0], [mode], trees=2, missing=False) | {"n_targets": 1}
    x = np.zeros((3, 5), dtype) + np.nextafter(np.array(0.1, dtype), np.array([[0], [0.1], [1]], dtype))
    options["nodes_values_as_tensor"] = np.full(len(options.pop("nodes_values")), 0.1)
    lone, yes, no = options["target_weights"]
    want = [[lone + (yes if TESTS[mode](float(row[0]), 0.1) else no)] for row in x]
    got = opserve.compile(opserve.load(one_node(tmp_path, REGRESSOR, [x], **options)))(x0=x)
    assert_same([got], [np.float32(want)])


def listed(dtype, **changes):
    """Two trees that share a split and a leaf, and one that is only a leaf."""
    tensors = {
        "nodes_modes": np.uint8([6, 0, 6, 3, 5, 0]),
        "leaf_weights": np.array([1, 2, 4, 8, 16, 32], dtype),
    }
    return {
        "version": 5,
        "n_targets": 2,
        "tree_roots": [0, 3, 5],
        "nodes_featureids": [0, 1, 2, 3, 4, 0],
        "nodes_splits": np.array([0, 0.5, 0, -1, 1, 0], dtype),
        "membership_values": np.array([2, 5, 3, 1, np.nan, 0, np.nan], dtype),
        "nodes_truenodeids": [1, 0, 2, 4, 4, 5],
        "nodes_trueleafs": [0, 1, 1, 0, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 2, 0, 5],
        "nodes_falseleafs": [0, 1, 1, 0, 1, 1],
        "nodes_missing_value_tracks_true": [1, 1, 0, 0, 0, 0],
        "leaf_targetids": [0, 1, 0, 1, 1, 0],
        **{name: onnx.numpy_helper.from_array(x) for name, x in tensors.items()},
    } | changes


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("aggregate", range(4))
def test_the_later_layout(tmp_path, dtype, aggregate):
    check_node(tmp_path, ENSEMBLE, [rows(60, dtype)], **listed(dtype, aggregate_function=aggregate))


@pytest.mark.parametrize(("number", "theirs"), [(1, 2), (2, 1), (3, 3)])
def test_the_later_layouts_transforms_have_the_standards_numbers(tmp_path, number, theirs):
    """ONNX Runtime swaps those of SOFTMAX and LOGISTIC."""
    x = rows()
    want = answers(one_node(tmp_path, ENSEMBLE, [x], **listed("float32", post_transform=theirs)), {"x0": x})
    path = one_node(tmp_path, ENSEMBLE, [x], **listed("float32", post_transform=number))
    assert_same([opserve.compile(opserve.load(path))(x0=x)], want)


def test_models_of_two_versions_are_saved_as_one(tmp_path):
    graph, x, wanted = opserve.Graph(), rows(), []
    data = graph.input("x0", x.shape, x.dtype)
    for version, targets in (1, 1), (3, 2):
        path = one_node(tmp_path, REGRESSOR, [x], version=version, n_targets=targets, **forest("target", [0]))
        graph.outputs += graph.add_graph(opserve.load(path), {"x0": data}).values()
        wanted += answers(path, {"x0": x})
    assert_same(answers(saved(graph, tmp_path), {"x0": x}), wanted)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_rows_scores_are_the_same_in_any_batch(tmp_path, threads):
    x, options = rows(9001), forest("target", range(6), tuple(TESTS), trees=29, low=-1)
    graph = opserve.load(one_node(tmp_path, REGRESSOR, [x], n_targets=6, **options))
    model, want = opserve.compile(graph, threads=threads), run_graph(graph, {"x0": x})[0]
    for count in 1, 11, 12, 13, 100, 9001:
        np.testing.assert_array_equal(model(x0=x[:count]), want[:count])
    assert {row["kind"] for row in model.run({"x0": x}, profile=True).profile} == {"kernel"}


def test_it_maps_and_is_flat(tmp_path):
    x = rows(12)
    model = opserve.compile(
        opserve.load(one_node(tmp_path, REGRESSOR, [x], n_targets=1, **forest("target", [0])))
    )
    y, backward = model.vjp({"x0": x})
    assert_same([backward(np.ones_like(y))["x0"]], [np.zeros_like(x)])
    assert_same([model.map({"x0": x.reshape(3, 4, 5)})], [y.reshape(3, 4, 1)])


def changed(name, place, value):
    options = forest("target", [0], trees=3, missing=False) | {"n_targets": 1}
    assert options["nodes_modes"][1] == "BRANCH_LEQ"
    options[name][place : place + 1] = value
    return REGRESSOR, options


@pytest.mark.parametrize(
    ("op", "options", "problem"),
    [
        (*changed("nodes_truenodeids", 1, [0]), "circle"),
        (*changed("nodes_falsenodeids", 1, [99]), "doesn't have"),
        (*changed("nodes_falsenodeids", 1, [-1]), "out of range"),
        (*changed("nodes_nodeids", 2, [0]), "one number"),
        (*changed("nodes_featureids", 1, [-1]), "nodes_featureids"),
        (*changed("nodes_featureids", 1, [2**32]), "nodes_featureids"),
        (*changed("nodes_modes", 1, ["BRANCH_SIDEWAYS"]), "unknown mode"),
        (*changed("nodes_values", 1, []), "nodes_values must have"),
        (*changed("target_ids", 0, [1]), "target must lie"),
        (*changed("target_treeids", 0, [1]), "doesn't have"),
        (ENSEMBLE, listed("float32", tree_roots=[6]), "out of range"),
        (ENSEMBLE, listed("float32", nodes_truenodeids=[1, 6, 2, 4, 4, 5]), "out of range"),
        (ENSEMBLE, listed("float32", nodes_falseleafs=[0, 1, 0, 0, 1, 1]), "circle"),
        (ENSEMBLE, listed("float32", membership_values=None), "no members"),
    ],
)
def test_damaged_trees_are_refused(tmp_path, op, options, problem):
    with pytest.raises(opserve.InvalidGraph, match=problem):
        opserve.load(one_node(tmp_path, op, [rows()], **options))


def test_rows_must_have_the_features_that_are_read(tmp_path):
    op, options = changed("nodes_featureids", 1, [5])
    with pytest.raises(opserve.ShapeMismatch, match="read 6 feature"):
        opserve.compile(opserve.load(one_node(tmp_path, op, [rows()], **options)))(x0=rows())


@pytest.mark.parametrize(
    "damage",
    [
        {"children": [0, -1]},
        {"children": [1, -1]},
        {"roots": [-3]},
        {"starts": [0, 1]},
        {"features": [-1]},
        {"values": [1.0]},
    ],
)
def test_the_primitive_checks_its_own_tables(damage):
    tables = {"features": [0], "thresholds": [0.0], "children": [-1, -2], "roots": [0], "starts": [0, 0]}
    tables, trees, x = tables | {"values": [3.0, 4.0]}, registry.builtins["np::trees"], np.float32([[0], [1]])
    assert trees(x, size=1, **tables).tolist() == [[3], [4]]
    with pytest.raises(opserve.InvalidInput, match="trees"):
        trees(x, size=1, **tables | damage)


def test_a_tables_text_is_short_unless_all_of_it_is_asked_for():
    table = Table(np.arange(100_000.0))
    assert len(repr(table)) < 200 and Table.read(str(table)) == table != Table(table.array[::-1])
    assert Table.read("(1, 2)") == Table.read([1, 2])  # as graphs were stored when this was a tuple
