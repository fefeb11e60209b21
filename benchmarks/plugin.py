"""The operators that the benchmarks serve."""

import numpy as np

import opserve


@opserve.op(shape="(...)->(...)")
def plugin_relu(data):
    """ReLU, as a user would write it."""
    return np.maximum(data, 0)


@opserve.op(trace=True)
def traced_norm(data):
    """A row with no mean and a spread of 1."""
    return (data - data.mean()) / data.std()
