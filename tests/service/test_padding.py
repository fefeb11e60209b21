"""Calls of unequal lengths in one batch, and batching that costs nothing where it gains nothing."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve
from opserve_service.handlers.grouping import Timings
from tests.graphs import floats
from tests.onnx.models import written

HEAD = """g (float[N,L] x, int64[N,L] ids) => (float[N,L] each, float[N] whole)
    <int64[1] axes = {1}, float[4] table = {0,1,2,3}>"""
PAD = {"x": 0, "ids": 0}


@pytest.fixture
def read(tmp_path):
    def with_reduction(name):
        body = f"{{ w = Gather(table, ids)  each = Mul(x, w)  whole = {name}<keepdims=0>(each, axes) }}"
        return opserve.load(written(tmp_path, HEAD + body, opset=18))

    return with_reduction


def call(length, rows=1):
    return {"x": floats(rows, length, seed=length), "ids": np.arange(rows * length).reshape(rows, -1) % 3 + 1}


def test_each_caller_gets_its_own_and_a_bad_one_fails_alone(start, read):
    server, graph = start("--workers", 1), read("ReduceSum")
    model, local = (
        server.client().put_graph("sums", graph, batch_size=8, batch_wait=0.5, pad=PAD),
        opserve.compile(graph),
    )
    model(**call(3))

    def answer(inputs):
        try:
            return model(**inputs)
        except opserve.InvalidInput as error:
            return error

    for round_ in range(8):
        calls = [call(20 + at + round_, 1 + at % 2) for at in range(8)]
        calls[3]["ids"] += 9 * (round_ == 7)
        with ThreadPoolExecutor(8) as pool:
            answers = [*pool.map(answer, calls)]
        if round_ == 7:
            assert isinstance(answers.pop(3), opserve.InvalidInput) and calls.pop(3)
        for inputs, outputs in zip(calls, answers, strict=True):
            for got, want in zip(outputs, local(**inputs), strict=True):
                np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
    assert server.metric("batch_size_sum") > 1.5 * server.metric("batch_size_count")


def test_the_promise_is_checked_and_inherited(start, read):
    client = start("--workers", 1).client()
    with pytest.raises(opserve.InvalidGraph, match="'whole' changes when its inputs are padded"):
        client.put_graph("m", read("ReduceMean"), batch_size=4, pad=PAD, samples=[call(5), call(6)])
    with pytest.raises(opserve.InvalidGraph, match="'whole' changes"):
        client.put_graph("m", read("ReduceSum"), batch_size=4, pad={"x": 1, "ids": 1})
    for pad, problem in ({"y": 0}, "no input named 'y'"), ({"ids": 0.5}, r"pad\['ids'\]"):
        with pytest.raises(opserve.InvalidInput, match=problem):
            client.put_graph("m", read("ReduceSum"), pad=pad)
    client.put_graph("m", read("ReduceSum"), batch_size=4, pad=PAD)
    assert client.put_graph("m", read("ReduceL1")).info().pad == PAD
    assert client.graph("m").apply_passes("optimize", save_as="m").info().pad == PAD
    assert client.put_graph("copy", client.graph("m")).info().pad == PAD
    with pytest.raises(opserve.Conflict, match=r"would inherit pad.*pad=\{\}"):
        client.put_graph("m", read("ReduceMean"))
    assert client.put_graph("m", read("ReduceMean"), pad={}).info().pad == {}


def timed(seconds_for):
    timings = Timings()
    for work in [*2 ** np.arange(3, 13)] * 2:
        timings.add(work, seconds_for(work))
    return timings


def test_calls_are_grouped_so_that_little_is_wasted():
    groups = timed(lambda work: 30 + work).groups([1] * 7, [10, 11, 12, 100, 104, 105, 500])
    assert groups == [range(3), range(3, 6), range(6, 7)]


def test_calls_run_apart_where_a_batch_gains_nothing():
    assert timed(lambda work: work**1.1).groups([1] * 3, [64] * 3) == [range(x, x + 1) for x in range(3)]
    assert timed(lambda work: work**0.9).groups([1] * 3, [64] * 3) == [range(3)]


def test_a_lone_caller_soon_stops_waiting(start, read):
    server = start("--workers", 1)
    model = server.client().put_graph("lone", read("ReduceSum"), batch_size=8, batch_wait=1)
    for _ in range(20):
        model(**call(4))
    assert server.metric("call_queue_seconds_total") < 1  # a single wait in full would be that
