"""One budget of bytes bounds traces, constants and plans together."""

import gc
import tracemalloc

import numpy as np
import pytest

import opserve
from opserve.base.limits import limits
from opserve.execution.plan_cache import plan_cache_counts
from opserve.operators.call import Call
from opserve.runtime.device import open_device
from tests.graphs import floats
from tests.tracing.compare import traced

MIB = 1 << 20


def cosines(x):
    k = np.arange(len(x), dtype="float32")
    return x @ np.cos(np.outer(k, k) / len(k))  # a constant of about 1 MiB for each length


def alone(function):
    call, device = Call(traced(function).outputs[0].node.bind().operator, {}), open_device("cpu", 1)
    return lambda x: device.forward(call, [x], None).outputs[0]


def in_a_graph(function):
    model = opserve.compile(traced(function), threads=1)
    return lambda x: model(x0=x)


def held_after(calls):
    """Bytes, with the collector off: it doesn't see how large arrays are."""
    gc.disable()
    tracemalloc.start()
    try:
        for model, x in calls:
            model(x)
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("prepare", [alone, in_a_graph])
def test_the_constants_of_all_operators_and_sizes_share_a_quarter_of_the_memory_limit(prepare, monkeypatch):
    monkeypatch.setattr(limits, "memory", 64 * MIB)
    models = [prepare(cosines) for _ in range(6)]
    models[0](floats(8))
    assert held_after((models[n % 6], floats(500 + n)) for n in range(42)) < 20 * MIB


@pytest.mark.parametrize("prepare", [alone, in_a_graph])
def test_constant_weights_are_packed_once_for_all_sizes(prepare):
    weights = opserve.constant(floats(512, 1024))
    model = prepare(lambda x: x @ weights)
    model(floats(2, 512))
    assert held_after((model, floats(rows, 512)) for rows in range(3, 13)) < weights.nbytes


def test_models_larger_than_the_budget_keep_their_plans(monkeypatch):
    monkeypatch.setattr(limits, "memory", 8 * MIB)
    models = []
    for seed in range(2):
        graph = opserve.Graph()
        weight = graph.alloc_arg("weight", floats(1024, 1024, seed=seed))
        graph.outputs = [graph.add("FullyConnected", graph.input("x"), weight, num_hidden=1024, no_bias=True)]
        models.append(opserve.compile(graph, threads=1))
    plan_cache_counts()
    for model in 3 * models:
        model(x=floats(1, 1024)), model(x=floats(2, 1024))
    assert plan_cache_counts() == (8, 4)


def test_backward_sees_the_inputs_as_they_were():
    model, x = opserve.compile(traced(lambda x: x * x)), np.ones(4, "float32")
    backward = model.vjp(x0=x)[1]
    x[:] = 5
    assert [backward(np.ones(4, "float32"))["x0"].tolist() for _ in range(2)] == [[2] * 4] * 2
