"""Scalar functions for the tests of derivatives and of `map`."""

import math

import numpy as np

import opserve


@opserve.op(trace=True)
def misfit(rates, data, *, steps: int = 3):
    state = np.ones_like(rates)
    for _ in range(steps):
        state = state + 0.1 * np.sin(rates * state)
    return np.sum((state - data) ** 2)


@opserve.op(trace=True, outputs=("total", "largest"))
def picked_cubes(table, rows):
    """It has an input and an output of integers."""
    return np.sum(table[rows.astype("int64")] ** 3), np.argmax(table)


@opserve.op(trace=True)
def positive_energy(data):
    """A size within it depends on values."""
    return np.sum(data[data > 0] ** 3)


@opserve.op(trace=True)
def noisy_energy(data, *, rng: opserve.Random):
    return np.sum(rng.random(data.shape) * data**3)


@opserve.op(trace=True)
def quartic(data):
    """It holds every product at once."""
    return np.sum(np.sort(np.outer(data, data), axis=None) ** 2)


@opserve.op(shape="(n)->()")
def foreign_energy(data):
    """Its backward hands all it gets to compiled code."""
    return sum(math.exp(x) for x in data)


foreign_energy.register_backward(lambda grad, data: np.array([float(grad) * math.exp(x) for x in data]))


@opserve.op(shape="(n),(n)->()", dtypes="float64")
def weighted_length(text: opserve.Text, weights):
    return np.strings.str_len(text) @ weights**2


weighted_length.register_backward(
    lambda grad, text, weights: (None, 2 * grad * weights * np.strings.str_len(text))
)
