"""The GPU back end against the CPU's answers: on a stand-in or, under `make test-gpu`, on a real one."""

import importlib.util
import re
import shutil
import subprocess

import numpy as np
import pytest

import opserve
from opserve.graph.runner import run_graph
from opserve.kernels.cuda.sources import LAYERS, formula_source
from opserve.kernels.formulas import generalized
from opserve.operators.call import Call
from opserve.runtime.cuda import driver
from opserve.runtime.device import open_device
from tests.core.stand_in_gpu import ON_REAL_GPU, StandInDriver
from tests.core.test_formulas import FORMULAS, defined
from tests.graphs import RandomGraph, assert_close, floats, network, seeds
from tests.operators import table
from tests.servers import OPSERVE, ROOT
from tests.tracing.compare import traced

IMAGE = {"data": floats(2, 3, 6, 6)}
stand_in_only = pytest.mark.skipif(ON_REAL_GPU, reason="looks inside the stand-in")
real_only = pytest.mark.skipif(not ON_REAL_GPU, reason="needs a GPU")


@pytest.fixture
def gpu(monkeypatch):
    if ON_REAL_GPU:
        return driver.open_driver(0)
    if not shutil.which("g++"):
        pytest.skip("the stand-in needs g++")
    stand_in = StandInDriver()
    monkeypatch.setattr(driver, "open_driver", lambda index: stand_in)
    return stand_in


@pytest.mark.parametrize("seed", range(200) if ON_REAL_GPU else seeds(16, 40))
def test_random_graphs_first_eagerly_then_replayed(gpu, seed):
    drawn = RandomGraph(seed)
    model = opserve.compile(drawn.graph, device="cuda")
    for scale in 1, -1, 0.5:
        inputs = {"data": scale * drawn.inputs["data"]}
        assert_close(model(**inputs), run_graph(drawn.graph, inputs))


@pytest.mark.parametrize("seed", range(10))
def test_graph_gradients(gpu, seed):
    drawn = RandomGraph(seed, layers=3)
    (outputs, on_gpu), (_, on_cpu) = (
        opserve.compile(drawn.graph, device).vjp(drawn.inputs) for device in ("cuda", "cpu")
    )
    assert_close(on_gpu(*outputs).values(), on_cpu(*outputs).values())


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(8))
def test_every_operator_forward_and_backward(gpu, part):
    device = open_device("cuda")
    for row in list(table.load_rows())[part::8]:
        for sample in map(row.draw, range(row.recorded if ON_REAL_GPU else 1)):
            call = table.bind(row.op, sample)
            ours, theirs = (
                run(sample.inputs, 0).outputs
                for run in (lambda *a, c=call: device.forward(c, *a), call.forward)
            )
            if call.dependency() is not None:
                request = (table.out_grads(theirs), sample.inputs, None, None, 0)
                ours, theirs = ours + device.backward(call, *request), theirs + call.backward(*request)
            tolerance = table.TOLERANCES[
                min((x.itemsize for x in sample.inputs if x.dtype.kind == "f"), default=8)
            ]
            for got, want in zip(ours, theirs, strict=True):
                assert (got is None) == (want is None) and (got is None or got.shape == want.shape), row.op
                if got is not None and not call.is_random:
                    np.testing.assert_allclose(
                        got, want, tolerance, tolerance / 5, err_msg=row.op, strict=True
                    )


@pytest.mark.parametrize("text", FORMULAS)
def test_formulas(gpu, text):
    call, inputs = Call(defined(text), {}), [floats(3, 1, 5), floats(4, 1, seed=1)]
    got = open_device("cuda").forward(call, inputs, None).outputs[0]
    np.testing.assert_allclose(got, call.forward(inputs).outputs[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("function", [np.log, np.log2, np.sign, lambda x: x > 0, np.cumsum, np.max])
def test_subnormal_numbers_are_kept(gpu, function):
    x = np.float32([1e-40, 3e-42])
    got = opserve.compile(traced(lambda x: function(x)), "cuda")(x0=x)
    np.testing.assert_allclose(got, function(x), rtol=1e-5)


@real_only
def test_a_server_runs_operators_graphs_and_gradients_there(start):
    graph, x = opserve.apply_pass("strip_training", network()), floats(5000)
    with start("--device", "cuda", "--workers", 2).client() as client:
        model = client.put_graph("network", graph)
        for _ in range(6):
            assert_close([model(**IMAGE)], run_graph(graph, IMAGE))
        y, backward = client.op("exp").vjp(x)
        assert_close([y, backward(x)], [np.exp(x), x * np.exp(x)])


def test_a_plugin_gets_host_copies_and_the_profile_shows_it(gpu):
    graph = opserve.Graph()
    centered = graph.add(
        "center", graph.add("exp", graph.input("x")), graph.alloc_aux("mean", [0, 0]), rate=1
    )
    graph.outputs = [centered]
    result = opserve.compile(graph, "cuda").run({"x": [[0, 0]]}, is_train=True, profile=True)
    assert result.aux["mean"].tolist() == [1, 1] and [row["kind"] for row in result.profile] == [
        "kernel",
        "host",
    ]


@stand_in_only
def test_weights_stay_on_the_device_and_the_plan_is_replayed(gpu):
    model = opserve.compile(opserve.apply_pass("strip_training", network()), "cuda")
    model(**IMAGE), model(**IMAGE)
    gpu.uploads = gpu.replays = 0
    model(**IMAGE)
    assert (gpu.uploads, gpu.replays) == (1, 1)


def test_running_out_of_memory_fails_that_call_alone(gpu):
    graph = opserve.Graph()
    graph.outputs = [graph.add("broadcast_add", graph.input("a"), graph.input("b"))]
    model = opserve.compile(graph, "cuda")
    with pytest.raises(opserve.TooLarge, match="out of memory"):
        model(a=np.zeros((1 << 23, 1), "float32"), b=np.zeros(1 << 23, "float32"))
    assert model(a=[1], b=[2]) == [3]


def test_every_cuda_source_compiles():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    general = [generalized(defined(text)._formula.value, ("x", "y", "beta")) for text in FORMULAS]
    sources = [
        LAYERS,
        *(formula_source(f, (False, True, True), len(constants), 3) for f, constants in general),
    ]
    for source in [*sources, formula_source(general[0][0], (False, False), 0, 0), "not CUDA"]:
        program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])[1]
        (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_80"])
        assert (status == nvrtc.nvrtcResult.NVRTC_SUCCESS) == (source != "not CUDA"), source


@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="CuPy is installed")
def test_without_cupy_there_is_one_message_and_no_fallback(tmp_path):
    with pytest.raises(opserve.Unavailable, match="needs CuPy"):
        opserve.compile(network(), "cuda")
    run = subprocess.run(
        [*OPSERVE, "serve", "--port=0", f"--store={tmp_path}", "--device=cuda"],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (
        run.returncode == 1 and "needs CuPy" in run.stderr.splitlines()[-1] and "Traceback" not in run.stderr
    )


def test_the_image_compiles_kernels_on_its_one_writable_volume():
    stage = (ROOT / "Dockerfile").read_text()
    variables = dict(re.findall(r"(\w+)=(\S+)", stage))
    assert variables["TMPDIR"] == "/data"  # Python passes over a folder that doesn't exist yet
    assert variables["CUPY_CACHE_DIR"].startswith("/data/")


@pytest.mark.skipif(not shutil.which("kubectl"), reason="needs kubectl")
def test_the_overlay_keeps_its_image_when_the_base_is_renamed(tmp_path):
    shutil.copytree(ROOT / "deploy/kubernetes", tmp_path, dirs_exist_ok=True)
    for name in "base", "gpu":
        file = tmp_path / name / "kustomization.yaml"
        file.write_text(file.read_text().replace("newName: opserve", "newName: registry.example/opserve"))
    built = subprocess.check_output(["kubectl", "kustomize", tmp_path / "gpu"], text=True)
    (image,) = re.findall(r"image: (\S+)", built)
    assert re.fullmatch(r"registry\.example/opserve:[\d.]+-cuda", image)
