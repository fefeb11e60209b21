"""However an MXNet operator's forward leaves state for backward, a call in between changes nothing."""

import numpy as np
import pytest

import opserve
import opserve.mxnet as mx

KEPT = {}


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
