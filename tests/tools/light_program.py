"""What a user of opserve-client does, run where only that is installed: light_program.py URL MODEL_PREFIX."""

import asyncio
import contextlib
import importlib.util
import sys
from pathlib import Path

import numpy as np

import opserve
from opserve_client import AsyncClient, Client

url, prefix = sys.argv[1:]
client, x, w = Client(url), np.ones((2, 3), "float32"), np.ones((4, 3), "float32")
image = np.ones((1, 3, 6, 6), "float32")


@contextlib.contextmanager
def failing(kind, message):
    try:
        yield
    except kind as error:
        assert message in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


assert not any(map(importlib.util.find_spec, ["opserve_service", "fastapi", "llvmlite", "scipy", "onnx"]))

dense = client.op("soft_dense", units=4)
assert str(dense.infer_shape(("N", 3)).outputs) == "[(N, 4)]"
y, backward = dense.vjp(x, w)
np.testing.assert_allclose(y, np.tanh(x @ w.T), 1e-6)
assert [grad.shape for grad in backward(np.ones_like(y))] == [x.shape, w.shape]
assert dense.jvp([x, w], [x, None])[1].shape == y.shape
assert dense.jacobian(x, w, wrt=["data"])["output"]["data"].shape == (*y.shape, *x.shape)
assert client.op("count_words")(["one two", "three"]).tolist() == [2, 1]
reports = []
client.op("count_up", steps=2).run(x[0], on_progress=lambda *report: reports.append(report))
assert reports and reports[-1][1] == 2
assert asyncio.run(AsyncClient(url).op("erf")([0, 10])).tolist() == [0, 1]
assert client.define_op("light_twice", ["x"], "2 * x")([1]) == [2]
assert "light_twice" in [entry.name for entry in client.list_ops()]
client.delete_op("light_twice")
with failing(opserve.ShapeMismatch, "soft_dense"):
    dense(x, x)
with failing(opserve.NotFound, "soft_dense"):
    client.op("soft_dens")(x)
assert "opserve.primitives" not in sys.modules, (
    "calling operators must not wait for the built-in ones to load"
)

graph = opserve.load(f"{prefix}-symbol.json", f"{prefix}-0000.params")
model = client.put_graph("light", graph)
expected = model(data=image)
assert "fold_batchnorm" in [entry.name for entry in client.list_passes()]
folded = client.apply_pass("fold_batchnorm", graph)
assert len(folded.nodes) < len(graph.nodes)
opserve.save(folded, "folded-symbol.json", "folded-0000.params")
model = client.put_graph("light", opserve.load("folded")).apply_passes("optimize", save_as="light")
np.testing.assert_allclose(model(data=image), expected, 1e-4)
assert str(model.infer_shape({"data": ("N", 3, 6, 6)}).outputs) == "[(N, 5)]"
assert model.vjp(data=image)[1](expected)["data"].shape == image.shape
assert model.info().digest == {entry.name: entry.digest for entry in client.list_graphs()}["light"]
np.testing.assert_allclose(client.put_graph("light", model.download())(data=image), expected, 1e-4)
client.delete_graph("light")

Path("model.onnx").write_bytes(b"\x08\x09")
for needs_more in (
    lambda: opserve.compile(graph),
    lambda: opserve.load("model.onnx"),
    lambda: opserve.save(graph, "model.onnx"),
    lambda: opserve.get_op("erf")(x),
):
    with failing(Exception, "Install the full opserve"):
        needs_more()
