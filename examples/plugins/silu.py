"""Passes that rewrite a pattern: into a custom operator, and into the nodes that NumPy code comes to."""

import numpy as np

import opserve
from opserve import Pattern


@opserve.op(trace=True)
def silu(data):
    """x * sigmoid(x), a smooth ReLU.

    Args:
        data: Any numbers.
    """
    return data * (0.5 + 0.5 * np.tanh(data / 2))


@opserve.graph_pass
def use_silu(graph):
    """Replace x * sigmoid(x) by the operator silu."""
    for gate in Pattern("sigmoid", "x"), Pattern("Activation", "x", act_type="sigmoid"):
        for match in Pattern(("elemwise_mul", "broadcast_mul"), "x", gate).find(graph):
            match.replace(graph.add("silu", match["x"]))


@opserve.graph_pass
def expand_sigmoid(graph):
    """Spell each sigmoid out."""
    for match in Pattern("sigmoid", "x").find(graph):
        match.replace(graph.trace(lambda x: 1 / (1 + np.exp(-x)), match["x"]))
