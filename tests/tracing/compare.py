"""Holding a traced function to NumPy's values and dtypes, to finite differences, and to its own shapes."""

import itertools
import re
import warnings

import numpy as np

import opserve
from opserve.composites.traced import why_by_value
from opserve.graph.runner import GraphRunner
from opserve.runtime.cuda.device import Gpu
from tests.core.stand_in_gpu import ON_REAL_GPU, StandInDriver
from tests.transforms.laws import Laws, random_like

_serial = itertools.count()
_transformed = set()


def several(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def numpys(function, inputs):
    with warnings.catch_warnings(action="ignore"):
        return [np.asarray(x) for x in several(function(*(x.copy() for x in inputs)))]


def traced(function, input_count=1, output_count=1):
    """Registers the function, and gives a graph of it on the inputs x0, x1 and so on."""
    name, graph = f"traced{next(_serial)}", opserve.Graph()
    opserve.op(name=name, trace=True, outputs=[f"result{i}" for i in range(output_count)])(function)
    graph.outputs = several(graph.add(name, *(graph.input(f"x{i}") for i in range(input_count))))
    return graph


def named(inputs):
    return {f"x{i}": x for i, x in enumerate(inputs)}


def assert_same(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind in "fc":
            slack = 50 * np.finfo(theirs.dtype).resolution
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=slack, atol=slack * largest)
        else:
            np.testing.assert_array_equal(ours, theirs)


def widened(x):
    return x.astype(np.result_type(x.dtype, "float64")) if x.dtype.kind in "fc" else x


def assert_gradients(model, function, inputs, step=1e-6):
    """Along a random direction for each floating input, in float64."""
    rng, inputs = np.random.default_rng(0), [*map(widened, inputs)]
    varying = [place for place, x in enumerate(inputs) if x.dtype.kind in "fc"]
    outputs, backward = model.vjp(named(inputs), wrt=[f"x{place}" for place in varying])
    weights = [random_like(x, rng) for x in several(outputs)]
    grads = backward(*weights)
    for place in varying:
        direction = random_like(inputs[place], rng)
        moved = (
            [*inputs[:place], np.asarray(inputs[place] + x * direction), *inputs[place + 1 :]]
            for x in (step, -step)
        )
        ends = zip(*(numpys(function, x) for x in moved), weights, strict=True)
        want = sum(np.vdot(w, up - down).real for up, down, w in ends if w is not None) / (2 * step)
        got = np.vdot(grads[f"x{place}"], direction).real
        assert abs(got - want) <= 1e-5 * max(1, abs(want)), f"input {place}: {got} for {want}"


def check_new_transforms(model, call, inputs):
    """Transforms take one primitive at a time, so a trace is checked only if it uses one in a new way."""
    steps = model._runner.plans.plans()[-1].stage.whole.steps
    is_complex = any(x.dtype.kind == "c" for x in inputs)
    uses = {(x.op, is_complex, *(k for k in x.call.kwargs.values() if type(k) in (str, bool))) for x in steps}
    if not uses <= _transformed:
        _transformed.update(uses)
        Laws(call, inputs).jvp_is_the_transpose_of_vjp()


def assert_shapes(graph, inputs, want, may_be_unknown):
    """With a name for the first input's first size, wherever that size occurs as a first size."""
    size = inputs[0].shape[:1]
    shapes = [
        ("N", *x.shape[1:]) if size and size[0] > 1 and x.shape[:1] == size else x.shape for x in inputs
    ]
    call = graph.outputs[0].node.bind()
    for shape, real in zip(call.infer(shapes, [x.dtype for x in inputs]).outputs, want, strict=True):
        if shape is None or None in shape:
            assert may_be_unknown, f"the shape {shape} isn't known"
        else:
            assert tuple(eval(str(dim), {"N": size and size[0]}) for dim in shape) == real.shape


def on_stand_in_gpu(graph):
    """Or, under `make test-gpu`, on a real one."""
    if ON_REAL_GPU:
        return opserve.compile(graph, "cuda")
    model = opserve.compile(graph)
    model._runner = GraphRunner(graph, Gpu(StandInDriver()))
    return model


def check(function, *inputs, gradient=True, unknown_shapes=False):
    """Compiled, on the stand-in for a GPU, with a named size, and by its gradient."""
    inputs = [*map(np.asarray, inputs)]
    want = numpys(function, inputs)
    graph = traced(function, len(inputs), len(want))
    model = opserve.compile(graph, threads=1)
    assert why_by_value(graph.outputs[0].node.bind(), inputs) == ""
    assert_same(several(model(**named(inputs))), want)
    on_gpu = on_stand_in_gpu(graph)
    assert_same(several(on_gpu(**named(inputs))), want)
    assert_shapes(graph, inputs, want, unknown_shapes)
    if gradient:
        assert_gradients(model, function, inputs)
        assert_gradients(on_gpu, function, inputs)
        check_new_transforms(model, graph.outputs[0].node.bind(), [*map(widened, inputs)])


def check_by_value(function, *inputs, reason, gradient=True):
    """It isn't compiled, for this reason, and still has NumPy's result and the gradient of its path."""
    inputs = [*map(np.asarray, inputs)]
    want = numpys(function, inputs)
    graph = traced(function, len(inputs), len(want))
    model = opserve.compile(graph, threads=1)
    assert re.search(reason, told := why_by_value(graph.outputs[0].node.bind(), inputs)), told
    assert_same(several(model(**named(inputs))), want)
    if gradient:
        assert_gradients(model, function, inputs)


def through_onnx(graph, inputs, folder, named_sizes=()):
    """ONNX Runtime's answers on the saved graph, then ours on it once it is loaded again."""
    import onnx
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    path, names = folder / "model.onnx", dict(named_sizes)
    shapes = {name: [names.get(size, size) for size in x.shape] for name, x in inputs.items()}
    opserve.save(graph, path, shapes=shapes, dtypes={name: x.dtype for name, x in inputs.items()})
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    used = {entry.name: inputs[entry.name] for entry in session.get_inputs()}
    return session.run(None, used), list(opserve.compile(opserve.load(path)).run(used).values())


def floats(*shape, low=0.5, high=1.5, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape).astype(dtype)
