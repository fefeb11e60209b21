"""A pass that swaps a pattern for a custom operator."""

import numpy as np

import opserve
from opserve import Pattern


@opserve.op(shape="(...)->(...)")
def silu(data):
    """x * sigmoid(x)."""
    return data * (0.5 + 0.5 * np.tanh(data / 2))


@silu.register_backward
def _(grad, data):
    gate = 0.5 + 0.5 * np.tanh(data / 2)
    return grad * gate * (1 + data * (1 - gate))


@opserve.graph_pass
def use_silu(graph):
    """Replace x * sigmoid(x) by the operator silu."""
    for gate in Pattern("sigmoid", "x"), Pattern("Activation", "x", act_type="sigmoid"):
        for match in Pattern(("elemwise_mul", "broadcast_mul"), "x", gate).find(graph):
            match.replace(graph.add("silu", match["x"]))
