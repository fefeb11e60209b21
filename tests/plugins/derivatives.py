"""Operators for the tests of derivatives."""

import numpy as np

import opserve


@opserve.op(trace=True)
def jitter_positive(data, *, rng: opserve.Random):
    return (data * rng.random(data.shape))[data > 0]


@opserve.op(shape="(...)->(...)")
def squared_head(data):
    return data**2


squared_head.register_backward(lambda output: output - 1)


@opserve.op(shape="(...)->(...)")
def opaque_cube(data):
    return data**3


@opaque_cube.register_backward
def _(grad, data):
    return grad * 3 * np.frombuffer(data.tobytes(), data.dtype).reshape(data.shape) ** 2


@opserve.op(trace=True)
def doubled_head(data):
    return 2 * opserve.get_op("MakeLoss")(data)
