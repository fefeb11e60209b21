"""Plans and their kernels against the reference operators. OPSERVE_CPU chooses the target."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import opserve
from opserve.api.warm import warm_up
from opserve.execution.interpreter import Interpreter
from opserve.execution.plan_cache import MAX_PLANS
from opserve.execution.point import Point
from opserve.graph.runner import GraphRunner, run_graph
from opserve.kernels.cpu import compiler, launch, outliers, winograd
from opserve.kernels.cpu.threads import side_by_side
from opserve.primitives.layers.windows import Window
from opserve.runtime import slicing
from opserve.runtime.device import Cpu
from opserve.runtime.rules import lower
from tests.graphs import RandomGraph, assert_close, floats, network, seeds
from tests.operators import table

TARGET = os.environ.get("OPSERVE_CPU")


def always(*inputs, **kwargs):
    return True


def is_planar(x, *weights, layout=None, **kwargs):
    return x.ndim <= 4 and layout in (None, "NCW", "NCHW")


def pools_in_a_kernel(x, pool_type="max", **kwargs):
    if not is_planar(x, **kwargs) or pool_type == "lp":
        return False
    slides = Window.of_pooling(x.shape, **kwargs).slides
    return all(max(slide.before, slide.after) < slide.kernel for slide in slides)


def resizes_both_axes(x, *like, **kwargs):
    graph = opserve.Graph()
    resized = graph.add("_contrib_BilinearResize2D", *(graph.alloc_arg("x", a) for a in (x, *like)), **kwargs)
    return resized.shape[2] != x.shape[2] and resized.shape[3] != x.shape[3]


# For each operator with a kernel rule: which of its float32 calls must not fall back to the reference.


def interpreted(graph, inputs, grads, is_train=False):
    outcome = Point(GraphRunner(graph, Interpreter()), inputs, is_train=is_train).grad(list(inputs), grads)
    return [*outcome.outputs, *outcome.aux.values(), *outcome.grads.values()]


MOVES = """Reshape Flatten expand_dims squeeze reshape_like transpose SwapAxis slice slice_axis slice_like
    SliceChannel Crop BlockGrad""".split()  # noqa: SIM905
TWINNED = {
    "Convolution": is_planar,
    "Deconvolution": is_planar,
    "FullyConnected": always,
    "Pooling": pools_in_a_kernel,
    "_contrib_AdaptiveAvgPooling2D": lambda x, output_size=(), **_: np.prod(output_size) == 1,
    "_contrib_BilinearResize2D": resizes_both_axes,
    "InstanceNorm": lambda x, *_, **__: x.ndim == 4,
    "BatchNorm": lambda *_, output_mean_var=False, **__: not output_mean_var,
    "LayerNorm": lambda *_, output_mean_var=False, **__: not output_mean_var,
    "softmax": lambda *_, temperature=None, dtype=None, **__: not temperature and dtype in (None, "float32"),
    "RNN": lambda *_, **kwargs: (
        not any(map(kwargs.get, ("projection_size", "use_sequence_length", "lstm_state_clip_min")))
    ),
    "Pad": lambda x, pad_width, **_: x.ndim == 4 and all(pad_width < np.repeat(x.shape, 2)),
    "UpSampling": lambda *inputs, **_: len(inputs) == 1,
    "sum": lambda x, axis=(), exclude=False, **_: (
        x.ndim > 1 and axis is not None and np.size(axis) == 1 and not exclude
    ),
    **dict.fromkeys(("Concat", "Activation", "broadcast_mul", *MOVES), always),
    **{f"_contrib_interleaved_matmul_selfatt_{part}": always for part in ("qk", "valatt")},
}
TWINNED_ROWS = [row for row in table.load_rows() if row.op in TWINNED]


@pytest.fixture(autouse=True)
def harsh(monkeypatch):
    """Threads for the smallest work, and an arena full of NaN."""
    monkeypatch.setattr(launch, "WORK_FOR_THREADS", 0)
    monkeypatch.setattr(launch, "WORK_FOR_TASK", 500)
    for arena in Cpu._idle:
        arena.memory.fill(0xFF)


def single(op, x, *weights, **kwargs):
    graph = opserve.Graph()
    results = graph.add(op, graph.input("data"), *(graph.alloc_arg("w", w) for w in weights), **kwargs)
    graph.outputs = list(results) if isinstance(results, tuple) else [results]
    compiled = opserve.compile(graph, threads=2).run({"data": x}, seed=0, profile=True)
    assert_close(compiled.values(), run_graph(graph, {"data": x}))
    return {row["kind"] for row in compiled.profile}


@pytest.mark.parametrize("seed", range(15) if TARGET else seeds(40, 80))
def test_kernels_on_random_graphs(monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr(slicing, "CACHED_FLOATS", 16)
    drawn = RandomGraph(seed)
    assert_close(
        opserve.compile(drawn.graph, threads=1 + seed % 3)(**drawn.inputs),
        run_graph(drawn.graph, drawn.inputs),
    )


@pytest.mark.parametrize("seed", range(8) if TARGET else seeds(20, 40))
def test_kernels_for_gradients_and_changing_weights(seed):
    drawn = RandomGraph(seed, layers=3)
    used = {node.name for node in drawn.graph.nodes}
    inputs = drawn.inputs | {name: -x for name, x in drawn.graph.args.items() if name in used}
    outputs, backward = opserve.compile(drawn.graph, threads=2).vjp(inputs)
    grads = [floats(*x.shape) for x in outputs]
    assert_close([*outputs, *backward(*grads).values()], interpreted(drawn.graph, inputs, grads))


def check_samples(row, count):
    """Each gives the reference's answer, and runs as a kernel or a view just where `TWINNED` says."""
    for sample in map(row.draw, range(count)):
        x, *others = (a.astype("float32") if a.dtype.kind == "f" else a for a in sample.inputs)
        if x.dtype != "float32" or not all(a.size for a in (x, *others)):
            continue
        graph = opserve.Graph()
        from_a_kernel = graph.add("negative", graph.input("data"))  # views are taken of those only
        weights = [graph.alloc_arg("w", a) for a in others]
        results = graph.add(row.op, from_a_kernel, *weights, name="twin", **sample.kwargs)
        graph.outputs = list(results) if isinstance(results, tuple) else [results]
        compiled = opserve.compile(graph, threads=2).run({"data": -x}, seed=0, profile=True)
        assert_close(compiled.values(), run_graph(graph, {"data": -x}))
        fell_back = ("twin", "reference") in {(step["node"], step["kind"]) for step in compiled.profile}
        assert fell_back != TWINNED[row.op](x, *others, **sample.kwargs), f"{fell_back=} for {sample}"


@pytest.mark.parametrize("row", TWINNED_ROWS, ids=lambda row: row.key(""))
def test_kernels_on_the_operators_samples(row):
    check_samples(row, 4 if TARGET else 20)


@pytest.mark.parametrize("op", TWINNED)
def test_the_samples_notice_a_rule_that_is_turned_off(monkeypatch, op):
    monkeypatch.setattr("opserve.runtime.plan.lower", lambda plan, step: step.op != op and lower(plan, step))
    with pytest.raises(AssertionError, match="fell_back=True"):
        for row in TWINNED_ROWS:
            check_samples(row, 20 if row.op == op else 0)


@pytest.mark.parametrize(
    ("op", "shapes", "kwargs"),
    [
        ("Convolution", [(2, 3, 6, 7), (5, 3, 3, 2), (5,)], {"kernel": (3, 2), "num_filter": 5}),
        ("Pooling", [(2, 3, 6, 7)], {"kernel": (3, 2)}),
        ("Activation", [(2, 9)], {"act_type": "relu"}),
        ("relu", [(2, 9)], {}),
        ("elemwise_add", [(2, 9)] * 2, {}),
        ("add_n", [(2, 9)] * 3, {}),
    ],
)
def test_kernels_take_these_gradients(monkeypatch, op, shapes, kwargs):
    taken = set()

    def noting(plan, step):
        taken.add(is_taken := lower(plan, step) or step.call.traits.moves is not None)
        return is_taken

    monkeypatch.setattr("opserve.runtime.plan.lower", noting)
    graph, inputs = opserve.Graph(), {f"x{i}": floats(*shape, seed=i) for i, shape in enumerate(shapes)}
    graph.outputs = [graph.add(op, *map(graph.input, inputs), **kwargs)]
    output, backward = opserve.compile(graph).vjp(inputs)
    grads = [floats(*output.shape)]
    want = interpreted(graph, inputs, grads)
    assert_close([output, *backward(*grads).values()], want)
    assert taken == {True}


@pytest.mark.parametrize("fix_gamma", [True, False])
@pytest.mark.parametrize("shape", [(3, 19, 7, 10), (1, 8, 4, 3)])
def test_kernels_for_training(shape, fix_gamma):
    graph, vector = opserve.Graph(), partial(floats, shape[1])
    parameters = [graph.alloc_arg(name, vector(seed=seed)) for seed, name in enumerate(("gamma", "beta"))]
    parameters += [graph.alloc_aux(name, 3 + vector()) for name in ("mean", "var")]
    x = graph.add("relu", graph.add("BatchNorm", graph.input("data"), *parameters, fix_gamma=fix_gamma))
    graph.outputs = [graph.add("Pooling", x, kernel=(3, 2), stride=(2, 1), pad=(1, 1))]
    inputs = {"data": 10 + floats(*shape).round()} | graph.args  # rounded, so that maxima tie
    model = opserve.compile(graph, threads=2)
    request = [floats(*model(**inputs).shape)], list(inputs)
    got = Point(model._runner, inputs, is_train=True, profile=True).grad(request[1], request[0])
    want = interpreted(graph, inputs, request[0], is_train=True)
    assert_close([*got.outputs, *got.aux.values(), *got.grads.values()], want)
    assert {row["kind"] for row in got.profile} == {"copy", "kernel"}


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_large_batch_goes_through_in_slices(threads):
    graph, images = opserve.Graph(), floats(7, 16, 96, 96)
    layer = {"kernel": (1, 1), "num_filter": 16, "no_bias": True}
    x = first = graph.add(
        "Convolution", graph.input("data"), graph.alloc_arg("w", floats(16, 16, 1, 1)), **layer
    )
    for _ in range(2):
        x = graph.add("Concat", x, graph.add("Pooling", x, kernel=(3, 3), pad=(1, 1)))
    graph.outputs = [graph.add("Pooling", x, global_pool=True), first]
    model = opserve.compile(graph, threads=threads)
    results = model.run({"data": images}, profile=True)
    assert_close(results.values(), run_graph(graph, {"data": images}))
    timed = [row["node"] for row in results.profile if row["kind"] == "kernel"]
    assert len(timed) == len(set(timed)) and {
        node.name for node in graph.nodes if node.op == "Pooling"
    } <= set(timed)
    ((_, plan, *_),) = model._runner.plans.plans()
    assert plan.arena_size < 4 * images.nbytes  # as many as the last Concat alone has


@pytest.mark.parametrize(
    ("op", "shape", "kwargs"),
    [
        ("LeakyReLU", (4, 3), {"act_type": "prelu"}),
        ("UpSampling", (4, 3, 6, 6), {"sample_type": "nearest", "scale": 2, "num_args": 2}),
        ("Concat", (4, 3, 6, 6), {}),
        ("broadcast_add", (4, 1, 1, 1), {}),
    ],
)
def test_slices_leave_out_a_constant_that_differs_by_image(monkeypatch, op, shape, kwargs):
    monkeypatch.setattr(slicing, "CACHED_FLOATS", 16)
    graph, inputs = opserve.Graph(), {"data": floats(4, 3, 7, 7)}
    x = graph.add("Pooling", graph.input("data"), kernel=(2, 2), pool_type="avg")
    x = graph.add(op, x, graph.alloc_arg("constant", floats(*shape)), **kwargs)
    graph.outputs = [graph.add("Pooling", x, kernel=(2, 2))]
    assert_close([opserve.compile(graph)(**inputs)], run_graph(graph, inputs))


@pytest.mark.parametrize("size", [(1024, 1024), (1, 1 << 20), (1 << 20, 1)])
def test_kernels_sum_a_million_pixels_without_drift(size):
    graph = opserve.Graph()
    x, ones = graph.input("data"), graph.alloc_arg("ones", np.ones(2, "float32"))
    graph.outputs = [
        graph.add("Pooling", x, global_pool=True, pool_type="avg"),
        graph.add("InstanceNorm", x, ones, ones),
    ]
    mean, standardized = opserve.compile(graph)(data=np.full((1, 2, *size), 0.7, "float32"))
    np.testing.assert_allclose(mean, 0.7, rtol=1e-6)
    np.testing.assert_allclose(standardized, 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("condition", "is_kernel"),
    [(np.float64([1e-60, 0]), False), (np.int64([2**40, 0]), True), (np.float16([1e-7, 0]), True)],
)
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_condition_is_not_rounded(condition, is_kernel, is_constant):
    graph = opserve.Graph()
    x = graph.input("x")
    chosen = graph.alloc_arg("c", condition) if is_constant else graph.input("c")
    graph.outputs = [graph.add("where", chosen, x, graph.add("negative", x))]
    inputs = {"x": np.ones(2, "float32")} | ({} if is_constant else {"c": condition})
    results = opserve.compile(graph).run(inputs, profile=True)
    assert [x.tolist() for x in results.values()] == [[1, -1]]
    assert all(row["kind"] != "reference" for row in results.profile) == is_kernel


@pytest.mark.parametrize(("size", "length"), [(4, 3 - 1e-12), (2**24 + 2, 2**24)])
def test_the_length_of_a_softmax_is_not_rounded(size, length):
    graph = opserve.Graph()
    graph.outputs = [graph.add("softmax", graph.input("x"), graph.input("length"), use_length=True)]
    weights = opserve.compile(graph)(x=np.zeros((1, size), "float32"), length=np.array([length]))
    assert np.count_nonzero(weights) == int(length)


def test_resizing_stays_inside_a_row_too_long_for_float32_to_count():
    graph, row = opserve.Graph(), np.zeros((1, 1, 1, 2**24 + 4), "float32")
    row[..., -1] = 7
    graph.outputs = [graph.add("_contrib_BilinearResize2D", graph.input("data"), height=2, width=2)]
    assert opserve.compile(graph)(data=row).tolist() == [[[[0, 7], [0, 7]]]]


def test_work_side_by_side_is_done_once_and_a_failure_comes_back():
    done = []
    side_by_side(lambda item, lane: done.append((item, lane)), range(500), 3)
    assert sorted(item for item, _ in done) == list(range(500)) and {lane for _, lane in done} <= {0, 1, 2}
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda item, lane: 1 / (item - 250), range(500), 3)


@pytest.mark.parametrize("tile", [None, 2, 4])
@pytest.mark.parametrize(
    ("shape", "filters", "pad"), [((2, 19, 9, 14), 37, 1), ((1, 16, 60, 47), 16, 0), ((3, 32, 1, 3), 24, 2)]
)
def test_kernels_for_3x3(monkeypatch, tile, shape, filters, pad):
    monkeypatch.setattr(winograd, "best_tile", lambda *_: tile)
    kwargs = {"kernel": (3, 3), "pad": (pad, pad), "num_filter": filters}
    assert single(
        "Convolution", floats(*shape), floats(filters, shape[1], 3, 3) / 9, floats(filters), **kwargs
    ) - {"copy"} == {"kernel"}


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize(("shape", "filters", "pad"), [((2, 19, 9, 14), 37, 1), ((1, 16, 12, 7), 16, 0)])
def test_kernels_for_3x3_in_training(monkeypatch, tile, shape, filters, pad):
    monkeypatch.setattr(winograd, "best_tile", lambda *_: tile)
    inputs = {"x": floats(*shape), "w": floats(filters, shape[1], 3, 3) / 9, "b": floats(filters)}
    inputs["x"][0, 3, 4, 5] = -1e9  # its patch is done directly, from the weights of this run
    graph, kwargs = opserve.Graph(), {"kernel": (3, 3), "pad": (pad, pad), "num_filter": filters}
    graph.outputs = [graph.add("Convolution", *map(graph.input, inputs), **kwargs)]
    output, backward = opserve.compile(graph, threads=2).vjp(inputs)
    want = interpreted(graph, inputs, grads := [floats(*output.shape)])
    assert_close_by_pixel(output, want[0])
    assert_close(backward(*grads).values(), want[1:])


def assert_close_by_pixel(got, want):
    """Relative to each pixel's largest channel, so that a huge value elsewhere excuses nothing."""
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    got, want = np.where(finite, got, 0), np.where(finite, want, 0)
    scale = np.maximum(np.abs(want).max(axis=1, keepdims=True), 1)
    np.testing.assert_allclose(got / scale, want / scale, rtol=0, atol=1e-4)


def layers_3x3(*weights, pad=1):
    """Each with all that a kernel absorbs: a bias, BatchNorm, a residual after the first, and a slope."""
    graph = opserve.Graph()
    x = graph.input("data")
    for depth, weight in enumerate(weights):
        vectors = [graph.alloc_arg("v", 3 + floats(len(weight), seed=seed)) for seed in range(3)]
        vectors += [graph.alloc_aux("moving", 3 + floats(len(weight), seed=seed)) for seed in (3, 4)]
        layer = {"kernel": (3, 3), "pad": (pad, pad), "num_filter": len(weight)}
        y = graph.add("Convolution", x, graph.alloc_arg("w", weight), vectors[0], **layer)
        y = graph.add("BatchNorm", y, *vectors[1:], fix_gamma=False)
        x = graph.add("LeakyReLU", graph.add("elemwise_add", x, y) if depth else y)
    graph.outputs = [x]
    return graph


NO_DATA = [-1e9, -9999, np.finfo("float32").min / 1e4, np.nan, -np.inf]
PLACES = {
    "pixel": np.s_[:, :, 5, 6],
    "channel": np.s_[:, 18, 5, 6],
    "corners": np.s_[1, :, ::13, ::16],
    "region": np.s_[1, :, 3:, 2:12],
    "region of a channel": np.s_[2, 0, 3:, 2:12],
}


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("pad", "background"), [(0, 1), (1, 1), (1, 0), (3, 1)])
def test_kernels_keep_no_data_inside_its_windows(monkeypatch, tile, place, pad, background):
    monkeypatch.setattr(winograd, "best_tile", lambda *_: tile)
    graph = layers_3x3(floats(21, 19, 3, 3) / 9, pad=pad)
    model = opserve.compile(graph, threads=2)
    for missing in NO_DATA:
        x = background * floats(3, 19, 14, 17)
        x[PLACES[place]] = missing
        assert_close_by_pixel(model(data=x), run_graph(graph, {"data": x})[0])


@pytest.mark.parametrize("missing", NO_DATA)
@pytest.mark.parametrize("in_slices", [False, True])
def test_kernels_keep_no_data_inside_its_windows_in_deeper_layers(monkeypatch, missing, in_slices):
    monkeypatch.setattr(winograd, "best_tile", lambda *_: 4)
    monkeypatch.setattr(winograd, "_BAND_FLOATS", 1)
    monkeypatch.setattr(slicing, "CACHED_FLOATS", 16 if in_slices else 1 << 30)
    graph, x = layers_3x3(*(floats(16, 16, 3, 3, seed=seed) / 30 for seed in range(3))), floats(5, 16, 50, 41)
    x[1, 3, 45, 20] = x[4, :, 7, 7] = missing
    assert_close_by_pixel(opserve.compile(graph, threads=2)(data=x), run_graph(graph, {"data": x})[0])


def test_no_data_does_not_hide_behind_a_channel_in_larger_units(monkeypatch):
    monkeypatch.setattr(winograd, "best_tile", lambda *_: 4)
    weight, x = floats(16, 16, 3, 3) / 9, floats(1, 16, 12, 12)
    weight[:, 0] /= 1e6
    x[:, 0] *= 1e6
    x[:, 1, 5, 5] = -1e6
    graph = layers_3x3(weight)
    assert_close_by_pixel(opserve.compile(graph)(data=x), run_graph(graph, {"data": x})[0])


@pytest.mark.parametrize("tile", [2, 4])
def test_ordinary_data_stays_with_winograd(monkeypatch, tile):
    """Sparse activations with a long tail, as after a ReLU, and an image of zeros."""
    monkeypatch.setattr(winograd, "best_tile", lambda *_: tile)
    plain = outliers.PlainFilters.of  # the direct path is given wrong weights, so that any use of it shows
    monkeypatch.setattr(outliers.PlainFilters, "of", lambda weight, scale: plain(-weight, scale))
    graph, x = layers_3x3(floats(16, 16, 3, 3) / 9), np.maximum(floats(3, 16, 29, 30) - 0.5, 0) ** 3
    x[0, :, 10, 10] = x[1] = 0
    assert_close([opserve.compile(graph)(data=x)], run_graph(graph, {"data": x}))


@pytest.mark.parametrize("op", ["Convolution", "Deconvolution"])
@pytest.mark.parametrize(("channels", "filters"), [(1, 1), (1, 2), (3, 1), (4, 4), (5, 3)])
@pytest.mark.parametrize("missing", [np.nan, np.inf])
def test_kernels_keep_groups_apart(op, channels, filters, missing):
    x = floats(2, 8 * channels, 6, 7)
    x[0, 2 * channels, 3, 3] = missing
    sizes = (8 * filters, channels) if op == "Convolution" else (8 * channels, filters)
    layer = {"kernel": (3, 3), "pad": (1, 1), "num_filter": 8 * filters, "num_group": 8, "no_bias": True}
    assert single(op, x, floats(*sizes, 3, 3), **layer) == {"copy", "kernel"}


@pytest.mark.parametrize("seed", range(8 if TARGET else 40))
def test_kernels_spread_nan_no_further_than_the_references(seed):
    drawn = RandomGraph(seed, layers=3)
    drawn.inputs["data"].flat[drawn.draw.randint(drawn.inputs["data"].size)] = np.nan
    assert_close(opserve.compile(drawn.graph)(**drawn.inputs), run_graph(drawn.graph, drawn.inputs))


@pytest.mark.parametrize(
    "window", [{"kernel": (3, 3), "pad": (1, 1)}, {"kernel": (8, 8)}, {"global_pool": True}]
)
def test_kernels_pool_windows_of_minus_infinity(window):
    """MXNet gives the lowest finite number, and passes no gradient."""
    graph, x = opserve.Graph(), np.full((2, 3, 9, 9), -np.inf, "float32")
    graph.outputs = [graph.add("Pooling", graph.input("data"), pool_type="max", **window)]
    maxima, backward = opserve.compile(graph).vjp(data=x)
    assert (maxima == np.finfo("float32").min).all()
    assert not backward(np.ones_like(maxima))["data"].any()


def test_kernels_sum_long_rows_without_drift():
    graph, row = opserve.Graph(), np.tile(np.float32([0.7, 0.7, 1.3]), (1, 1 << 20))
    x, ones = graph.input("data"), graph.alloc_arg("ones", np.ones(row.size, "float32"))
    graph.outputs = [graph.add("softmax", x), graph.add("LayerNorm", x, ones, ones, eps=0)]
    weights, standardized = opserve.compile(graph)(data=row)
    exact = row.astype("float64")
    np.testing.assert_allclose(weights, np.exp(exact) / np.exp(exact).sum(), rtol=1e-5)
    np.testing.assert_allclose(standardized, (exact - exact.mean()) / exact.std() + 1, rtol=1e-5)


@pytest.mark.sweep
@pytest.mark.skipif(TARGET is not None, reason="this is the run for one target")
@pytest.mark.parametrize("target", ["avx512", "avx2", "neon", "generic"])
def test_other_targets(target):
    if compiler.TARGET.lanes == {"avx512": 16, "avx2": 8}.get(target):
        pytest.skip("the host's own target")
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", __file__, "-k", "kernels"]
    command.append(str(Path(__file__).parents[1] / "tracing" / "test_layers.py"))
    command.append(str(Path(__file__).parents[1] / "onnx" / "test_low_precision.py"))
    run = subprocess.run(command, env=os.environ | {"OPSERVE_CPU": target}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]


def test_threads_share_a_graph_and_results_are_their_own():
    model, images = (
        opserve.compile(network(), threads=2),
        [floats(2, 3, 6 + i % 3, 9, seed=i) for i in range(60)],
    )
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda image: model(data=image), images))
    assert_close(results, [run_graph(network(), {"data": image})[0] for image in images])


def test_a_new_size_compiles_nothing_and_memory_stays_flat():
    graph = opserve.Graph()
    x, channels = graph.input("data"), 3
    for _ in range(2):
        x = graph.add(
            "relu",
            graph.add(
                "Convolution",
                x,
                graph.alloc_arg("w", floats(32, channels, 3, 3)),
                kernel=(3, 3),
                pad=(1, 1),
                num_filter=32,
                no_bias=True,
            ),
        )
        channels = 32
    graph.outputs = [x]
    model, sizes = opserve.compile(graph), [(h, w) for h in range(41, 1, -1) for w in range(26, 1, -1)]
    model(data=floats(1, 3, 2, 2))
    compiled, memory = launch._code.cache_info().misses, []
    for height, width in sizes:
        model(data=np.zeros((1, 3, height, width), "float32"))
        memory.append(psutil.Process().memory_info().rss)
    assert launch._code.cache_info().misses == compiled
    assert len(sizes) == 1000 and memory[-1] - memory[MAX_PLANS + 50] < 8 << 20


def test_compiled_code_is_kept_on_disk_and_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSERVE_CACHE_DIR", str(tmp_path))
    builds = []
    for _ in range(2):
        compiler.Code("empty", lambda *_: builds.append(1))
    (stored,) = (tmp_path / "kernels").iterdir()
    stored.write_bytes(stored.read_bytes()[:-5])
    assert (
        len(builds) == 1 and compiler.Code("empty", lambda *_: builds.append(1)).address and len(builds) == 2
    )


def test_warming_up_covers_an_ordinary_network():
    warm_up()
    compiled = launch._code.cache_info().misses
    assert single(
        "Convolution",
        floats(1, 24, 9, 9),
        floats(24, 1, 3, 3),
        floats(24),
        kernel=(3, 3),
        num_filter=24,
        num_group=24,
    )
    assert launch._code.cache_info().misses == compiled
