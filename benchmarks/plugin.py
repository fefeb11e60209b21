"""The operator that the wire benchmark serves."""

import numpy as np

import opserve


@opserve.op(shape="(...)->(...)")
def plugin_relu(data):
    """ReLU, as a user would write it."""
    return np.maximum(data, 0)
