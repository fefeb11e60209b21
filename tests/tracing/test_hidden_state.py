"""A loop that is traced once must not freeze state that it keeps outside its variables."""

import itertools
from functools import partial

import numpy as np
import pytest
from scipy import sparse

from tests.tracing.compare import assert_same
from tests.tracing.test_native_loops import compiled, random


def a_counter():
    return partial(next, itertools.count())


def a_bound_method():
    return itertools.cycle([1, 2, 3]).__next__


def a_generator():
    numbers = (2 * at for at in itertools.count())
    return lambda: sum(itertools.islice(numbers, 2))


def iterators_in_a_list():
    columns = [iter(range(10**5)), itertools.count(5)]
    return lambda: sum(next(zip(*columns, strict=False)))


def a_keyword_default():
    def step(*, count=[0.0]):  # noqa: B006
        count[0] += 1
        return count[0]

    return step


def an_attribute_of_a_function():
    def step():
        step.count += 1
        return step.count

    step.count = 0
    return step


def an_attribute_of_a_class():
    class Counter:
        count = 0

        def __call__(self):
            type(self).count += 1
            return self.count

    return Counter()


def an_attribute_of_a_dict():
    class Settings(dict):
        def __call__(self):
            self.count += self["step"]
            return self.count

    settings = Settings(step=2)
    settings.count = 0
    return settings


def methods_of_a_list():
    box = [0.0]
    put, get = box.__setitem__, box.__getitem__
    return lambda: put(0, get(0) + 1) or get(0)


def in_place(make):
    def source():
        box = make()

        def step():
            box[0] = (box[0] + 1) % 200
            return box[0]

        return step

    return source


def a_sparse_matrix():
    matrix = sparse.csr_array(np.eye(2))

    def step():
        matrix.data *= 1.001
        return matrix.data[0]

    return step


SOURCES = {
    **{
        source.__name__: source
        for source in (
            a_counter, a_bound_method, a_generator, iterators_in_a_list, a_keyword_default, methods_of_a_list,
            an_attribute_of_a_function, an_attribute_of_a_class, an_attribute_of_a_dict, a_sparse_matrix,
        )
    },
    "bytes": in_place(lambda: bytearray(1)),
    "objects": in_place(lambda: np.zeros(1, object)),
}  # fmt: skip


@pytest.mark.parametrize("in_a_branch", [False, True])
@pytest.mark.parametrize("name", SOURCES)
def test_each_turn_sees_what_the_last_has_left(name, in_a_branch):
    source = SOURCES[name]

    def function(x):
        step, total = source(), 0.0
        for v in x:
            if not in_a_branch or v > 1:
                total += v * step()
        return total

    x = random(2000)
    assert_same([compiled(function)(x)], [np.asarray(function(x))])
