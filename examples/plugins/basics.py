"""Operators in the short form and in the long form, and a pass."""

import numpy as np

import opserve


@opserve.op(trace=True)
def smooth(field, *, steps: int = 4):
    """Let heat spread along the first axis. The shape rule and the gradient follow from the body.

    Args:
        field: Temperatures along a rod. Its two ends stay as they are.
        steps: How many times heat moves to the neighbours.

    Example:
        smooth([0, 0, 0, 10, 0, 0, 0], steps=4)
    """
    field = field.copy()
    for _ in range(steps):
        field[1:-1] += 0.1 * np.diff(field, 2, axis=0)
    return field


@opserve.op(shape="(n,k),(units,k)->(n,units)")
def soft_dense(data, weight, *, units: int, limit: float = 1.0):
    """A dense layer whose result is squashed into (-limit, limit).

    Args:
        data: A row of features for each sample.
        weight: A row for each unit.
        units: The number of features in the result.
        limit: The bound that the result approaches.
    """
    if limit <= 0:
        raise opserve.InvalidInput("limit must be positive")
    return limit * np.tanh(data @ weight.T / limit)


@soft_dense.register_backward
def _(grad, data, weight, output, *, limit):
    inner = grad * (1 - (output / limit) ** 2)
    return inner @ weight, inner.T @ data


@opserve.op(shape="(...)->(...)")
def jitter(data, *, scalar: float, rng: opserve.Random):
    """Add uniform noise from [0, scalar).

    Args:
        data: Any numbers.
        scalar: The width of the noise.
    """
    return data + scalar * rng.random(data.shape)


@opserve.op(outputs=("values", "counts"))
def tally(data):
    """Distinct values, and how often each occurs.

    Args:
        data: The values to count, in any shape.

    Example:
        tally([3, 1, 3, 3, 2, 1])
    """
    return np.unique(data, return_counts=True)


@opserve.register("center")
class Center(opserve.Operator):
    """Subtract a running mean.

    Args:
        data: A row for each sample.
        mean: The mean so far. In training it moves towards the data's, by the kwarg `rate` (0.1).
    """

    def list_auxiliary_states(self, env):
        return ["mean"]

    def infer_shape(self, env, shapes):
        data = shapes[0]
        return (shapes, [None]) if data is None else ([data, data[1:]], [data])

    def forward(self, env, inputs, aux):
        output = inputs[0] - aux[0]
        if env.is_train:
            aux[0] += float(env.kwargs.get("rate", 0.1)) * output.mean(axis=0)
        return [output]

    def declare_backward_dependency(self, env, out_grads, inputs, outputs):
        return out_grads

    def backward(self, env, out_grads, inputs, outputs, aux):
        return [out_grads[0]]


@opserve.graph_pass
def scale_outputs(graph, *, by: float):
    """Multiply every output by a new parameter."""
    factor = graph.alloc_arg("factor", np.float32([by]))
    graph.outputs = [graph.add("broadcast_mul", out, factor) for out in graph.outputs]
