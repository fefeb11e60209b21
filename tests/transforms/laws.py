"""What holds between an operator's derivatives, whatever the operator."""

import logging
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from opserve.base.errors import note_fallback
from opserve.execution.interpreter import interpreted
from opserve.execution.operators import CallPoint
from opserve.transforms.opaque import Deferred

SEED = 3


def random_like(x, rng):
    if x is None or x.dtype.kind not in "fc":
        return None
    values = rng.standard_normal(x.shape) + (1j * rng.standard_normal(x.shape) if x.dtype.kind == "c" else 0)
    return np.asarray(values, x.dtype)


def inner(first, second):
    pairs = zip(first, second, strict=False)
    return sum(np.vdot(a, b).real for a, b in pairs if a is not None and b is not None)


def assert_alike(got, want, tolerance):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            is_floating = theirs.dtype.kind in "fc"
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1) if is_floating else 0
            np.testing.assert_allclose(ours, theirs, tolerance * is_floating, tolerance * scale)


@contextmanager
def fallbacks():
    """The reasons that are given for slower code."""
    given, logger, handler = [], logging.getLogger("opserve"), logging.Handler()
    handler.emit, level = lambda record: given.append(record.getMessage()), logger.level
    note_fallback.cache_clear()
    logger.addHandler(handler), logger.setLevel(logging.INFO)
    try:
        yield given
    finally:
        logger.removeHandler(handler), logger.setLevel(level)


class Laws:
    def __init__(self, call, inputs, engine=interpreted, wrt=None):
        self.call, self.inputs, self.engine, rng = call, list(inputs), engine, np.random.default_rng(0)
        self.wrt = call.differentiable(inputs) if wrt is None else wrt
        self.outputs = self.at().forward().outputs
        self.weights = [random_like(y, rng) for y in self.outputs]
        pairs = zip(call.inputs, inputs, strict=False)
        self.tangents = [random_like(x, rng) if name in self.wrt else None for name, x in pairs]

    def keeping_whole_numbers(self):
        """They may be indices, or sit on a kink."""
        pairs = zip(self.inputs, self.tangents, strict=True)
        self.tangents = [t if t is None else np.asarray(t * (x != x.round())) for x, t in pairs]
        return self

    def at(self, step=0, inputs=None, mapped=None):
        if step:
            pairs = zip(self.inputs, self.tangents, strict=True)
            inputs = [x if t is None else np.asarray(x + step * t) for x, t in pairs]
        return CallPoint(self.engine, self.call, inputs or self.inputs, SEED, mapped)

    def gradients(self, point=None):
        return (point or self.at()).grad(self.wrt, self.weights)[1]

    def slopes(self, function, step):
        pairs = zip(function(self.at(step)), function(self.at(-step)), strict=True)
        return [
            None if a is None or a.dtype.kind not in "fc" else np.asarray((a - b) / (2 * step))
            for a, b in pairs
        ]

    def vjp_is_backward(self, tolerance):
        want = self.call.backward(self.weights, self.inputs, self.outputs, self.wrt, SEED)
        assert_alike(self.gradients(), want, tolerance)

    def jvp_is_the_transpose_of_vjp(self, tolerance=1e-8, is_traced=True):
        by_elements = AssertionError("backward wasn't traced") if is_traced else Deferred._by_elements
        with patch.object(Deferred, "_by_elements", autospec=True, side_effect=by_elements):
            pushed = self.at().jvp(self.tangents)[1]
        got, want = inner(self.weights, pushed), inner(self.tangents, self.gradients())
        assert abs(got - want) <= tolerance * max(1, abs(want)), (got, want)

    def jvp_is_the_slope(self, step=1e-6, tolerance=1e-5):
        assert_alike(
            self.at().jvp(self.tangents)[1], self.slopes(lambda at: at.forward().outputs, step), tolerance
        )

    def hvp_is_the_slope_of_the_gradient(self, step=1e-6, tolerance=1e-5):
        got = self.at().hvp(self.tangents, self.wrt, self.weights)[1]
        assert_alike(got, self.slopes(self.gradients, step), tolerance)

    def map_is_a_loop(self, mapped, tolerance=1e-9, with_gradients=True):
        """The rows differ in what may vary, and otherwise by their order."""
        pairs = zip(self.inputs, self.tangents, strict=True)
        other = [x if t is None else np.asarray(x * (1 + t / 64), x.dtype) for x, t in pairs]
        is_mapped = [name in mapped for name in self.call.inputs]
        rows = [self.inputs, [b if m else a for a, b, m in zip(self.inputs, other, is_mapped, strict=False)]]
        stacks = [np.stack(xs) if m else xs[0] for *xs, m in zip(*rows, is_mapped, strict=False)]

        def results(point):
            return point.forward().outputs + (self.gradients(point) if with_gradients else [])

        each = zip(*(results(self.at(inputs=row)) for row in rows), strict=True)
        want = [None if xs[0] is None else np.stack(xs) for xs in each]
        assert_alike(results(self.at(inputs=stacks, mapped=mapped)), want, tolerance)
