"""`samples` arrive wherever `verify` is accepted."""

import asyncio
import subprocess

import numpy as np
import pytest

import opserve
from opserve.dialects.mxnet.files.symbol import write_symbol
from opserve_client import AsyncClient
from tests.servers import OPSERVE, ROOT

SAMPLES = [{"x": np.int32([[1, 2]])}, {"x": [[3, 4], [5, 6]]}]
SEEN = "int32 [[1, 2]]; int32 [[3, 4], [5, 6]]"


@pytest.fixture
def graph():
    graph = opserve.Graph()
    graph.outputs = [graph.add("negative", graph.input("x", ("N", 2), "int32"))]
    return graph


def test_through_both_clients_and_json(server, client, graph):
    async def awaited():
        async with AsyncClient(server.url) as other:
            await other.apply_pass("tell_samples", graph, samples=SAMPLES)

    stored = client.put_graph("sampled", graph)
    for call in (
        lambda: client.apply_pass("tell_samples", graph, samples=iter(SAMPLES)),
        lambda: stored.apply_passes("tell_samples", save_as="sampled", samples=SAMPLES),
        lambda: asyncio.run(awaited()),
    ):
        with pytest.raises(opserve.InvalidInput) as told:
            call()
        assert SEEN in str(told.value)
    samples = [{"x": {"dtype": "int32", "shape": [1, 2], "data": [1, 2]}}, SAMPLES[1]]
    steps = {"passes": [{"name": "tell_samples"}], "save_as": "sampled"}
    assert SEEN in server.post("/v1/graphs/sampled/passes", **steps, samples=samples).text
    sent = {"symbol": write_symbol(graph)}
    assert SEEN in server.post("/v1/passes/tell_samples", graph=sent, samples=samples).text
    client.delete_graph("sampled")


def test_through_the_command_line(server, client, graph, tmp_path):
    def command(line):
        words = [*OPSERVE, *line.split(), "--samples", "first.npy", "--samples", "second.npz"]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=100)
        return done.stdout + done.stderr

    np.save(tmp_path / "first.npy", SAMPLES[0]["x"])
    np.savez(tmp_path / "second.npz", **SAMPLES[1])
    opserve.save(graph, tmp_path / "m-symbol.json")
    assert SEEN in command(f"optimize m -o out --pass tell_samples --plugin {ROOT}/tests/plugins/rows.py")
    assert "up to 4, checked" in command(f"push sampled m --batch-size 4 --url {server.url}")
    assert SEEN in command(f"optimize sampled -o sampled --pass tell_samples --url {server.url}")
    client.delete_graph("sampled")
