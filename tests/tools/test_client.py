import asyncio
import subprocess
import sys

import numpy as np
import pytest

import opserve
from opserve.expr import Var
from opserve_client import AsyncClient, Client
from tests.graphs import assert_close, floats, network
from tests.servers import free_port

IMAGE, LABELS = floats(2, 3, 6, 6), np.float32([0, 3])


def test_operators(client):
    dense, x, w = client.op("soft_dense", units=4), floats(2, 3), floats(4, 3)
    assert dense.infer_shape(("N", 3)).outputs == [(Var("N"), 4)]
    y, backward = dense.vjp(x, w)
    inner = 1 - np.tanh(x @ w.T) ** 2
    assert_close([y, *backward(np.ones_like(y))], [np.tanh(x @ w.T), inner @ w, inner.T @ x])
    assert [part.tolist() for part in client.op("tally")([2, 1, 2])] == [[1, 2], [1, 2]]
    assert client.op("center", rate=0.5).run([[4]], [0], is_train=True).aux == [[2]]
    assert client.op("Concat", dim=0).vjp([1], [2])[1]([3, 4]) == ([3], [4])


def test_backward_keeps_forwards_mode_and_seed(client):
    y, backward = client.op("Dropout").vjp(np.ones(100, "float32"), is_train=True)
    assert set(y) == {0, 2} and np.array_equal(backward(np.ones_like(y)), y)


def test_a_remote_graph_answers_as_a_local_one(client):
    remote, local = client.put_graph("net", network()), opserve.compile(network())
    answers = []
    for model in remote, local:
        y, backward = model.vjp(
            data=IMAGE, softmax_label=LABELS, wrt=["data", "filters"], is_train=True, seed=5
        )
        answers.append(
            [y, *backward().values(), *model.run({"data": IMAGE}, outputs=["relu_output"]).values()]
        )
        assert [row["node"] for row in model.run({"data": IMAGE}, profile=True).profile][-1] == "softmax"
        with pytest.raises(opserve.ShapeMismatch, match="node 'conv'"):
            model(data=IMAGE[0])
    assert_close(*answers)
    assert remote.infer_shape({"data": ("N", 3, "H", 5)}) == local.infer_shape({"data": ("N", 3, "H", 5)})
    smaller = remote.apply_passes("optimize", ("scale_outputs", {"by": 2}), save_as="smaller")
    assert_close([smaller(data=IMAGE)], [2 * local(data=IMAGE)])
    assert [report["pass"] for report in smaller.reports] == ["optimize", "scale_outputs"]


def test_the_asynchronous_client(server):
    async def use():
        async with AsyncClient(server.url) as client:
            swish = await client.define_op("async_swish", ["x"], "x * sigmoid(beta * x)", {"beta": 0})
            (y, backward), large = await asyncio.gather(swish.vjp([4]), swish(np.ones(1 << 20, "float32")))
            model = await client.put_graph("async", await client.apply_pass("fold_batchnorm", network()))
            return y, await backward([1]), large.sum(), (await model(data=IMAGE)).shape

    assert asyncio.run(use()) == ([2], [0.5], 1 << 19, (2, 5))


def test_any_array_in_any_order_and_progress(server):
    class Packed:
        __dlpack__, __dlpack_device__ = staticmethod(IMAGE.__dlpack__), staticmethod(IMAGE.__dlpack_device__)

    reports = []
    with server.client(progress=lambda *done: reports.append(done)) as client:
        for given in Packed(), IMAGE.astype(">f4"), np.asfortranarray(IMAGE), IMAGE.tolist():
            np.testing.assert_array_equal(client.op("_copy")(given), IMAGE, strict=True)
        assert client.op("reshape", shape=np.array([1, -1]))(floats(1 << 20)).flags.writeable
    assert len(reports) > 3 and reports[-1][0] == reports[-1][1] > 4 << 20


def test_a_server_that_is_not_there():
    with pytest.raises(opserve.Unavailable, match="can't be reached"):
        Client(f"http://127.0.0.1:{free_port()}", retries=1).list_ops()


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import opserve_client", "fastapi llvmlite scipy"),
        ("import opserve_service.cli", "fastapi llvmlite numpy"),
    ],
)
def test_imports_stay_light(code, unwanted):
    check = f"{code}; import sys; sys.exit(any(name in sys.modules for name in {unwanted.split()}))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_an_operator_that_was_redefined_is_described_again(client):
    client.define_op("changing", ["x"], "2 * x")
    changing = client.op("changing")
    backward = changing.vjp([3])[1]
    assert backward([1]) == [2]
    client.define_op("changing", ["x"], "x * x")
    with pytest.raises(opserve.DigestMismatch, match="has the version"):
        backward([1])
    assert changing.vjp([3])[1]([1]) == [6]
    client.delete_op("changing")


def test_the_result_of_passes_keeps_its_batching(start):
    server = start()
    stored = server.client().put_graph("net", network(), batch_size=4)
    stored.apply_passes("optimize", save_as="net", shapes={"data": ("N", 3, 6, 6)})
    stored(data=floats(1, 3, 6, 6))
    assert server.metric("batch_size_count") == 1
