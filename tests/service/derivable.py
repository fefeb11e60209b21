"""Operators and graphs of every kind, for the tests of derivatives and of `map`."""

import numpy as np

import opserve
from tests.graphs import network
from tests.onnx.models import written
from tests.operators import test_control as control

_rng = np.random.default_rng(0)


def draw(*shape, like=None):
    real = np.asarray(_rng.normal(size=shape))
    return np.asarray(real + 1j * _rng.normal(size=shape)) if np.iscomplexobj(like) else real


def close(got, want, tolerance=1e-5):
    for a, b in zip(got, want, strict=True):
        assert (a is None) == (b is None)
        if b is not None:
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            if b.dtype.kind in "fc":
                np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
            else:
                np.testing.assert_array_equal(a, b)


def listed(result):
    return [*result] if isinstance(result, tuple) else [result]


class Subject:
    """An operator with its inputs' names, or a graph with None. Either takes dicts, and gives lists."""

    def __init__(self, target, names, **mode):
        self.target, self._names, self._mode = target, names, mode

    def _in(self, named):
        return named if self._names is None else [*map(named.get, self._names)]

    def _out(self, grads):
        if self._names is None:
            return grads
        return {name: x for name, x in zip(self._names, listed(grads), strict=False) if x is not None}

    def ask(self, method, inputs, **options):
        given = [inputs] if self._names is None else self._in(inputs)
        return getattr(self.target, method)(*given, **self._mode, **options)

    def forward(self, inputs):
        results = self.ask("run", inputs)
        return [*results.values()] if self._names is None else results.outputs

    def map(self, inputs, **options):
        return listed(self.ask("map", inputs, **options))

    def grad(self, inputs, **options):
        outputs, grads = self.ask("grad", inputs, **options)
        return listed(outputs), self._out(grads)

    def jvp(self, inputs, tangents):
        return map(listed, self.target.jvp(self._in(inputs), self._in(tangents), **self._mode))

    def hvp(self, inputs, tangents, **options):
        return self._out(self.target.hvp(self._in(inputs), self._in(tangents), **self._mode, **options))


WIDE = {"data": draw(2, 3), "weight": draw(4, 3)}
NORMAL = {
    "data": draw(4, 2),
    "gamma": draw(2),
    "beta": draw(2),
    "moving_mean": draw(2),
    "moving_var": np.ones(2),
}

# The name, the kwargs, the inputs, what to differentiate by, and "training" for that mode.
OPERATORS = {
    "traced": ("misfit", {}, {"rates": draw(3), "data": draw(3)}, ["rates", "data"]),
    "integers": ("picked_cubes", {}, {"table": draw(4), "rows": np.array([1, 1, 3])}, ["table"]),
    "sizes from values": ("positive_energy", {}, {"data": np.array([1.0, -2, 0.5])}, ["data"]),
    "random": ("noisy_energy", {}, {"data": draw(3)}, ["data"]),
    "function": ("soft_dense", {"units": 4}, WIDE, ["data", "weight"]),
    "class with a state": ("center", {}, {"data": draw(2, 3), "mean": draw(3)}, ["data"], "training"),
    "text": ("weighted_length", {}, {"text": np.array(["a", "four"], "T"), "weights": draw(2)}, ["weights"]),
    "built-in with states": ("BatchNorm", {"fix_gamma": False}, NORMAL, ["data", "gamma"], "training"),
    "random built-in": ("Dropout", {}, {"data": draw(2, 5)}, ["data"], "training"),
    "composite": ("onnx::Softplus", {}, {"x": draw(3)}, ["x"]),
    "complex": ("np::multiply", {}, {"lhs": draw(2, like=1j), "rhs": draw(2, like=1j)}, ["lhs", "rhs"]),
}


def _onnx(text, **initializers):
    return lambda folder: opserve.load(written(folder, text, **initializers))


def _training(folder):
    graph = network()
    for group in graph.args, graph.aux:
        group.update({name: x.astype("float64") for name, x in group.items()})
    graph.outputs = [graph.add("tanh", graph.find(["fc_output"])[0])]
    return graph


_SIZES = "g (double[N,3] x) => (double[N,2] y) { p = MatMul(x, w)  y = Softmax(p) }"
_BRANCH = """g (double[N] x) => (double[N] y) { s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)
    y = If(c) <then_branch = t () => (double[N] a) { a = Mul(x, x) },
               else_branch = e () => (double[N] b) { b = Sin(x) }> }"""
_LOOP = """g (double[N] x, int64 count) => (double[N] y, double[?] sums) { y, sums = Loop(count, "", x) <
    body = b (int64 i, bool go, double[N] h) => (bool on, double[N] next, double sum) {
        on = Identity(go)  m = Mul(h, x)  next = Tanh(m)  sum = ReduceSum<keepdims=0>(next) }> }"""
_MASKED = """g (double[N] x) => (double y) { c = Greater(x, zero)  k = Compress(x, c)  e = Exp(k)
    y = ReduceSum<keepdims=0>(e) }"""
_CARRIED = {"h": draw(2, 3), "w": draw(3)}

# What builds it, what to differentiate by, and the inputs of each call.
GRAPHS = {
    "named sizes": (_onnx(_SIZES, w=draw(3, 2)), ["x"], {"x": draw(2, 3)}, {"x": draw(5, 3)}),
    "If": (_onnx(_BRANCH, zero=0.0), ["x"], {"x": np.array([1.0, 2])}, {"x": np.array([1.0, -2])}),
    "Loop": (_onnx(_LOOP), ["x"], {"x": draw(2), "count": np.array(3)}),
    "sizes from values": (_onnx(_MASKED, zero=0.0), ["x"], *({"x": np.array([1.0, x, -1])} for x in (2, -2))),
    "training": (_training, ["data"], {"data": draw(2, 3, 4, 4)}),
    "foreach": (lambda _: control.foreach(), ["rows", "h", "w"], {"rows": draw(3, 2, 3), **_CARRIED}),
    "while_loop": (lambda _: control.while_loop(), ["h", "w"], {"left": np.array([2.5]), **_CARRIED}),
    "cond": (
        lambda _: control.cond(),
        ["h", "w"],
        *({"flag": np.array([x]), **_CARRIED} for x in (1.0, -1.0)),
    ),
}
