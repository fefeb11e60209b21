"""However an MXNet operator's forward leaves state for backward, a call in between changes nothing."""

import importlib

import numpy as np
import pytest

import opserve
import opserve.mxnet as mx

KEPT = {}
NOISY = """
import noise
import opserve.mxnet as mx

class Noisy(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.gain = noise.gain()
        out_data[0][:] = in_data[0] * self.gain

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        in_grad[0][:] = out_grad[0] * self.gain

@mx.operator.register("noisy_gain")
class NoisyProp(mx.operator.CustomOpProp):
    def create_operator(self, *_):
        return Noisy()
"""


class Square(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.x = KEPT["x"] = in_data[0].copy()
        out_data[0][:] = in_data[0] ** 2

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        in_grad[0][:] = 2 * self.x


def slope(operator):
    return 2 * operator.x


class InParent(Square):
    def backward(self, **arguments):
        super().backward(**arguments)


class InHelper(Square):
    def backward(self, in_grad, **_):
        in_grad[0][:] = slope(self)


class InTable(Square):
    def backward(self, in_grad, **_):
        in_grad[0][:] = 2 * KEPT["x"]


class UnderAnotherName(Square):
    def backward(this, in_grad, **_):
        in_grad[0][:] = 2 * this.x


@pytest.mark.parametrize(
    "create",
    [lambda *_: InParent(), lambda *_: InHelper(), lambda *_: InTable(), lambda *_: UnderAnotherName()],
    ids=["parent", "helper", "table", "name"],
)
def test_backward_sees_what_its_own_forward_left(create, request):
    name = f"square_{request.node.callspec.id}"
    mx.operator.register(name)(type(name, (mx.operator.CustomOpProp,), {"create_operator": create}))
    graph = opserve.Graph()
    graph.outputs = [graph.add("Custom", graph.input("data"), op_type=name)]
    model = opserve.compile(graph)
    _, backward = model.vjp(data=np.float32([3]))
    model.vjp(data=np.float32([100]))
    assert backward(np.float32([1])) == {"data": 6}


def test_draws_in_an_imported_module_are_the_same_in_backward(tmp_path, monkeypatch):
    (tmp_path / "noise.py").write_text(
        "from scipy import stats\n\ndef gain():\n    return stats.expon.rvs()\n"
    )
    (tmp_path / "noisy.py").write_text(NOISY)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("noisy")
    graph = opserve.Graph()
    graph.outputs = [graph.add("noisy_gain", graph.input("data"))]
    model = opserve.compile(graph)
    y, backward = model.vjp(data=np.float32([1]))
    model(data=np.float32([2]))
    assert backward(np.float32([1])) == {"data": y}
