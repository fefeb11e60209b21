"""What the table of samples can't show of `mx.np`: its files, its aliases and its distributions."""

import json

import numpy as np
import pytest
import scipy.stats

import opserve
from opserve.api.models import read_model
from opserve.dialects.mxnet.files.params import read_params
from opserve.dialects.mxnet.files.symbol import write_symbol


def one_node(op, input_count=0, is_numpy=True, **kwargs):
    nodes = [{"op": "null", "name": f"x{place}", "inputs": []} for place in range(input_count)]
    attrs = {key: str(value) for key, value in kwargs.items()}
    nodes.append({"op": op, "name": "n", "attrs": attrs, "inputs": [[x, 0, 0] for x in range(input_count)]})
    flags = {"mxnet_version": ["int", 10901]} | ({"is_np_shape": ["int", 1]} if is_numpy else {})
    return read_model(json.dumps({"nodes": nodes, "heads": [[input_count, 0, 0]], "attrs": flags}))


@pytest.mark.parametrize(
    ("op", "kwargs", "given", "shape"),
    [
        ("_full", {"shape": (), "value": 2}, None, ()),
        ("_ones", {"shape": ()}, None, ()),
        ("_zeros", {"shape": (0, 2)}, None, (0, 2)),
        ("Reshape", {"shape": ()}, (1,), ()),
        ("SliceChannel", {"num_outputs": 2, "axis": 0, "squeeze_axis": True}, (2,), ()),
        ("_linalg_det", {}, (2, 2), ()),
        ("sum", {}, (2,), (1,)),
    ],
)
def test_classic_operators_have_the_shapes_that_mxnet_gives_them_in_such_a_file(op, kwargs, given, shape):
    inputs = {} if given is None else {"x0": np.ones(given, "float32")}
    graph = one_node(op, len(inputs), **kwargs)
    for each in graph, read_model(json.dumps(write_symbol(graph))):
        assert opserve.compile(each)(**inputs).shape == shape


def test_a_size_of_minus_one_is_inferred_from_its_use():
    graph = one_node("_npi_zeros", shape=(-1, 2))
    graph.outputs = [graph.add("elemwise_add", graph.outputs[0], graph.input("x"))]
    assert opserve.compile(graph)(x=np.ones((3, 2), "float32")).shape == (3, 2)


@pytest.mark.parametrize("is_numpy", [True, False])
def test_saved_files_keep_their_rules_for_shapes(tmp_path, is_numpy):
    graph = one_node("_npi_add", 2, is_numpy)
    graph.args["x1"] = np.ones(2, "float32")
    opserve.save(graph.copy(), tmp_path / "m.json", tmp_path / "m.params")
    assert ("is_np_shape" in json.loads((tmp_path / "m.json").read_text())["attrs"]) == is_numpy
    params = (tmp_path / "m.params").read_bytes()
    assert params[24] == (0xCA if is_numpy else 0xC9) and read_params(params)[1] == ["arg:x1"]


def test_an_alias_is_the_classic_operator_and_what_stays_out_is_missing():
    assert one_node("_npi_multiply_scalar", 1, scalar=2).outputs[0].node.op == "_mul_scalar"
    assert one_node("_npi_eig", 1).missing_ops == ["_npi_eig"]


def test_a_violated_constraint_gives_its_message():
    model = opserve.compile(one_node("_npx_constraint_check", 1, msg="scale must be positive"))
    with pytest.raises(opserve.InvalidInput, match="scale must be positive"):
        model(x0=np.array([True, False]))


def drawn(op, **kwargs):
    return opserve.compile(one_node(op, size=(4000,), **kwargs)).run({}, seed=2).popitem()[1]


@pytest.mark.parametrize(
    ("name", "kwargs", "distribution"),
    [
        ("uniform", {"low": 1, "high": 3}, scipy.stats.uniform(1, 2)),
        ("normal_n", {"loc": 1, "scale": 3}, scipy.stats.norm(1, 3)),
        ("logistic", {"loc": 1, "scale": 3}, scipy.stats.logistic(1, 3)),
        ("gumbel", {"loc": 1, "scale": 3}, scipy.stats.gumbel_r(1, 3)),
        ("gamma", {"shape": 0.3, "scale": 3}, scipy.stats.gamma(0.3, 0, 3)),
        ("gamma", {"shape": 7, "scale": 1}, scipy.stats.gamma(7)),
        ("exponential", {"scale": 3}, scipy.stats.expon(0, 3)),
        ("rayleigh", {"scale": 3}, scipy.stats.rayleigh(0, 3)),
        ("weibull", {"a": 3}, scipy.stats.weibull_min(3)),
        ("pareto", {"a": 3}, scipy.stats.lomax(3)),
        ("powerd", {"a": 3}, scipy.stats.powerlaw(3)),
    ],
)
def test_draws_follow_their_distribution(name, kwargs, distribution):
    values = drawn(f"_npi_{name}", **kwargs)
    assert values.dtype == "float32" and scipy.stats.kstest(values, distribution.cdf).pvalue > 1e-3


def test_outcomes_come_as_often_as_they_should():
    chances = np.float32([0.2, 0, 0.8])
    assert drawn("_npi_bernoulli", prob=None, logit=1, is_logit=True).mean() == pytest.approx(0.731, abs=0.03)
    counts = drawn("_npi_multinomial", n=5, pvals=(0.2, 0, 0.8))
    assert (counts.sum(1) == 5).all() and counts.mean(0) / 5 == pytest.approx(chances, abs=0.02)
    choice = opserve.compile(one_node("_npi_choice", 1, a=3, size=(4000,), weighted=True))
    assert np.bincount(choice.run({"x0": chances}, seed=1)["n_output"]) / 4000 == pytest.approx(
        chances, abs=0.03
    )
    assert sorted(drawn("_npi_choice", a=4000, replace=False)) == list(range(4000))
