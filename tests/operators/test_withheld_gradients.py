"""A gradient that MXNet withholds is never zeros for one who asks for it, and ONNX's RoiAlign has it."""

import numpy as np
import pytest

import opserve
from opserve.base.arrays import to_host
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.testing import strict
from tests.graphs import floats

IMAGES = floats(2, 4, 6, 7).astype(float)
ROIS = np.float64([[0, 1.23, 0.71, 9.37, 7.13], [1, -3.17, -1.31, 15.43, 12.87], [1, 2.31, 3.17, 3.03, 4.29]])


def assert_slopes(call, inputs, xp=np):
    (output,) = call.forward(inputs).outputs
    grad, rois = floats(*output.shape).astype(float), inputs[1]
    found = to_host(call.backward([xp.asarray(grad)], [*map(xp.asarray, inputs)], wrt=["rois"], xp=xp)[1])
    want = np.zeros_like(rois)
    for place in np.ndindex(len(rois), 4):
        step = np.zeros_like(rois)
        step[:, -4:][place] = 1e-6
        low, high = (call.forward([inputs[0], rois + h, *inputs[2:]]).outputs[0] for h in (-step, step))
        want[:, -4:][place] = np.vdot(grad, high - low) / 2e-6
    np.testing.assert_allclose(found, want, atol=1e-6)


@pytest.mark.parametrize("xp", [np, strict], ids=["host", "device"])
@pytest.mark.parametrize("kwargs", [{}, {"aligned": True, "sample_ratio": 2}, {"position_sensitive": True}])
def test_the_gradient_of_regions(kwargs, xp):
    kwargs = {"pooled_size": (2, 2), "spatial_scale": 0.5, "rois_gradient": True, **kwargs}
    assert_slopes(Call(registry.builtins["_contrib_ROIAlign"], kwargs), [IMAGES, ROIS], xp)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_onnxs_regions_have_a_gradient(mode):
    kwargs = {"mode": mode, "output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    call = Call(registry.builtins["onnx::RoiAlign"], kwargs, input_count=3)
    assert_slopes(call, [IMAGES, ROIS[:, 1:], np.int64([0, 1, 1])])


@pytest.mark.parametrize(
    ("op", "kwargs", "inputs", "name"),
    [
        ("_contrib_ROIAlign", {"pooled_size": (2, 2), "spatial_scale": 1}, [IMAGES, ROIS], "rois"),
        (
            "_contrib_RROIAlign",
            {"pooled_size": (2, 2), "spatial_scale": 1},
            [IMAGES, np.c_[ROIS, [9, 9, 9]]],
            "rois",
        ),
        ("_contrib_box_iou", {}, [ROIS[:, 1:], ROIS[:, 1:] + 1], "rhs"),
    ],
)
def test_asking_by_name_is_an_error(client, op, kwargs, inputs, name):
    y, backward = client.op(op, **kwargs).vjp(*inputs)
    assert not np.any(backward(y)[1])
    y, backward = client.op(op, **kwargs).vjp(*inputs, wrt=[name])
    with pytest.raises(opserve.InvalidInput, match=f"'{name}' isn't implemented"):
        backward(y)

    graph = opserve.Graph()
    first, second = graph.input("a"), graph.add("relu", graph.input("b"))
    graph.outputs = [graph.add("tanh", graph.add(op, first, second, **kwargs))]
    y, backward = opserve.compile(graph, threads=1).vjp(a=inputs[0], b=inputs[1], wrt=["b"])
    with pytest.raises(opserve.InvalidInput, match=f"'{name}' isn't implemented"):
        backward(y)
    graph.outputs = [*graph.outputs, second]  # with another way to the outputs, it is held fixed as in MXNet
    ys, backward = opserve.compile(graph, threads=1).vjp(a=inputs[0], b=inputs[1], wrt=["b"])
    np.testing.assert_array_equal(backward(*map(np.ones_like, ys))["b"], inputs[1] > 0)
