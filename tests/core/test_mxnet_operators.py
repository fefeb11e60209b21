"""Operators written for MXNet, against what MXNet made of them."""

from pathlib import Path

import numpy as np
import pytest

import opserve
import opserve.mxnet as mx
from opserve.api.models import read_model
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.testing import check_op
from tests.graphs import assert_close, floats

RECORDED = np.load(Path(__file__).with_name("legacy.npz"))


def recorded(kind):
    return {key.partition("/")[2]: RECORDED[key] for key in RECORDED if key.startswith(kind + "/")}


@pytest.mark.parametrize("remote", [False, True])
def test_a_loss_and_a_proposal_layer_give_mxnets_answers(client, remote):
    graph, inputs = read_model(str(RECORDED["symbol"])), recorded("in")
    model = client.put_graph("legacy", graph) if remote else opserve.compile(graph)
    outputs, backward = model.vjp(inputs, wrt=list(recorded("grad")), is_train=True)
    assert_close(
        [*outputs, *backward(*outputs).values()], [*recorded("out").values(), *recorded("grad").values()]
    )
    del inputs["loss_label"]
    assert_close(model(**inputs), outputs)


def test_backward_finds_its_own_forwards_state_after_other_calls(client):
    best, boxes = client.op("best_boxes", count=1), floats(3, 4)
    (rois, score), backward = best.vjp([[1], [5], [2]], boxes)
    best([[9], [0], [0]], boxes)
    assert backward(rois, score)[0].tolist() == [[0], [5], [0]]


def test_its_declarations_shapes_and_kwargs(client):
    assert client.op("softmax_loss").describe().backward_dependency.inputs == ["label"]
    assert client.op("softmax_loss").infer_shape((4, 3)).inputs == [(4, 3), (4,)]
    assert client.op("softmax_loss").infer_shape(("N", 3)).outputs == [None]
    with pytest.raises(opserve.ShapeMismatch, match="too few boxes"):
        client.op("best_boxes", count=9)(floats(3, 1), floats(3, 4))
    for kwargs in {"count": "many"}, {"cuont": 1}:
        with pytest.raises(opserve.InvalidInput, match="kwargs"):
            client.op("best_boxes", **kwargs).describe()


def test_an_operator_is_created_once_per_shape():
    created = []

    @mx.operator.register("counted")
    class Counted(mx.operator.CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            created.append(shapes)
            return mx.operator.CustomOp()

    for size in 2, 3, 2:
        Call(registry.find("counted"), {}).forward([floats(size)])
    assert created == [[[2]], [[3]]]


@pytest.mark.parametrize("name", ["OldSquare", "OldCube"])
def test_the_older_kinds(name):
    check_op(name, floats(2, 3))


def test_check_op_asks_for_the_name_of_a_class_that_it_cannot_find():
    with pytest.raises(opserve.NotFound, match=r"CustomOpProp.*give the operator's name"):
        check_op(mx.operator.CustomOpProp, floats(2))


def test_contexts_name_devices():
    assert (mx.cpu(), mx.gpu(1)) == (mx.current_context(), mx.Context("gpu", 1))


def test_arrays_behave_as_mxnets():
    x = mx.nd.array(np.arange(6).reshape(2, 3))
    x[0][1] += 10
    assert (x.dtype, x[0][1].shape, x.sum().asscalar(), (x > 4).dtype) == (np.float32, (1,), 25, np.float32)
    assert mx.nd.concat(x, 2 - x, dim=0).reshape((0, -1, 1)).shape == (4, 3, 1)
    assert mx.nd.maximum(x, 4)[1].asnumpy().tolist() == [4, 4, 5]
