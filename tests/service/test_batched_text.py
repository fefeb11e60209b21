"""Text in batches."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve


def at_once(function, *arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def test_vectors_of_text_are_joined_and_strings_stay_apart_from_bytes(server, client):
    op, texts = client.op("text_in_threes"), [["é" * 45_000, ""], ["x" * 50_000], [b"\0\xff"]]
    alone = op.run(["the server learns from this call that it batches"])
    before = server.metric("batch_size_count")
    results = at_once(op.run, *texts)
    assert [result.outputs[0].tolist() for result in results] == texts
    assert server.metric("batch_size_count") - before == 2
    assert {result.version for result in results} == {alone.version}


@pytest.mark.parametrize(("outputs", "runs"), [(["total_output"], 1), (["codes_output"], 2)])
def test_a_graph_that_pads_is_batched_unless_the_padding_shows(server, client, outputs, runs):
    graph = opserve.Graph()
    codes = graph.add("padded_codes", graph.input("text", ("N",), "string"), name="codes")
    graph.outputs = [graph.add("np::sum", codes, axis=(1,), name="total")]
    texts, local = (["short", "brief"], ["longer"]), opserve.compile(graph)
    model = client.put_graph("padded", graph, batch_size=2, batch_wait=1)
    model(text=["first"])
    before = server.metric("batch_size_count")
    results = at_once(lambda text: model.run({"text": text}, outputs=outputs), *texts)
    assert server.metric("batch_size_count") - before == runs
    for text, result in zip(texts, results, strict=True):
        np.testing.assert_equal(dict(result), dict(local.run({"text": text}, outputs=outputs)))
    client.delete_graph("padded")
