"""Generators and comprehensions that `sum`, `max` and the like take whole are compiled as loops."""

import math

import numpy as np
import pytest

import opserve
from opserve.composites.traced import why_by_value
from tests.tracing.compare import assert_gradients, traced
from tests.tracing.test_native_loops import compiled, random


def branching(x):
    return sum(math.exp(-v) if v > 1 else v for v in x)


def with_a_start(x):
    return sum([a * b for a, b in zip(x, x[2:], strict=False)], 0.5)


def two_clauses(x):
    return sum(x[i] * x[j] for i in range(100) for j in range(i) if x[j] > 1)


def nested(x):
    return np.array([max(x[k] - x[i] for k in range(i + 1)) for i in range(200)])


def count(x):
    return sum(1 for v in x if v > 1) * x[0]


def truths(x):
    return sum(x > 1)


def rows(x):
    return sum(row * 2 for row in x.reshape(-1, 2))


def of_an_array(x):
    return sum(x) + max(x) - min(x[1:])


def pythons_floats(x):
    return min(math.cos(v) for v in x) * x[:2]


def mapped(x):
    return np.array(list(map(math.sqrt, x)))


def exact(x):
    return math.fsum(v * v for v in x)


DRAINED = [
    branching,
    with_a_start,
    two_clauses,
    nested,
    count,
    truths,
    rows,
    of_an_array,
    pythons_floats,
    mapped,
    exact,
]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("function", DRAINED)
def test_generators_that_are_drained_are_loops(function, dtype):
    x = random(10_000).astype(dtype)
    graph = traced(function)
    assert why_by_value(graph.outputs[0].node.bind(), [x]) == ""
    model = opserve.compile(graph)
    got, want = model(x0=x), np.asarray(function(x))
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want, rtol=100 * np.finfo(dtype).eps)
    if want.dtype.kind == "f" and dtype == "float64":
        assert_gradients(model, function, [x])


@pytest.mark.parametrize("place", [0, 1, -1])
@pytest.mark.parametrize("pick", [max, min])
def test_pythons_extremes_skip_nan_unless_it_is_first(pick, place):
    x = random(10_000)
    x[place] = np.nan
    np.testing.assert_array_equal(compiled(lambda x: pick(x))(x), pick(x))


def test_a_generator_with_no_items_is_pythons():
    def total(x):
        return sum(row for row in x.reshape(-1, 2) if row[0] > 9) + x[0]

    def largest(x):
        return max(v for v in x if v > 9)

    x = random(10_000)
    assert compiled(total)(x).shape == ()
    with pytest.raises(opserve.OpserveError, match="empty"):
        compiled(largest)(x)


def test_the_users_own_sum_gets_its_generator():
    def first(x):
        def sum(terms):
            return next(terms)

        return sum(v for v in x) + max(x)

    x = random(10_000)
    assert compiled(first)(x) == pytest.approx(first(x))
