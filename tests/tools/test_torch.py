import subprocess
import sys

import pytest

from tests.graphs import floats, network
from tests.servers import ROOT

torch = pytest.importorskip("torch")
as_function = pytest.importorskip("opserve_client.torch").as_function


def doubles(*shape):
    return torch.tensor(floats(*shape), dtype=torch.float64, requires_grad=True)


def test_gradcheck(client):
    assert torch.autograd.gradcheck(
        as_function(client.op("soft_dense", units=2)), (doubles(2, 3), doubles(2, 3))
    )
    assert torch.autograd.gradcheck(as_function(client.op("split", num_outputs=2)), doubles(1, 2))
    graph = network()
    graph.outputs = graph.find(["fc_output"])
    graph.args, graph.aux = (
        {name: x.astype("float64") for name, x in group.items()} for group in (graph.args, graph.aux)
    )
    model = as_function(client.put_graph("wide", graph), is_train=True, seed=1)
    assert torch.autograd.gradcheck(lambda x, b: model(data=x, beta=b), (doubles(1, 3, 3, 4), doubles(4)))


def test_it_keeps_the_seed_and_saves_only_what_is_declared(client):
    x = torch.ones(50, requires_grad=True)
    y = as_function(client.op("Dropout"), is_train=True)(x)
    assert y.grad_fn.saved_tensors == (None, None)
    y.sum().backward()
    assert torch.equal(x.grad, y) and set(y.tolist()) == {0, 2}


def test_the_example_trains(server):
    run = subprocess.run(
        [sys.executable, ROOT / "examples" / "train_with_torch.py", server.url],
        capture_output=True,
        text=True,
        check=True,
    )
    first, last = (float(line.split()[-1]) for line in run.stdout.splitlines())
    assert last < first / 20
