import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opserve
from opserve.api.models import read_model
from opserve_service.cli.projects import new
from tests.graphs import assert_close, floats, network
from tests.servers import OPSERVE, ROOT

IMAGE = floats(1, 3, 6, 6)


@pytest.fixture
def opserve_command(tmp_path):
    opserve.save(network(), tmp_path / "net-symbol.json", tmp_path / "net-0007.params")
    np.save(tmp_path / "image.npy", IMAGE)
    np.savez(tmp_path / "inputs.npz", data=IMAGE)

    def run(line, status=0):
        done = subprocess.run(
            [*OPSERVE, *line.split()], cwd=tmp_path, capture_output=True, text=True, timeout=100
        )
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout) if "--json" in line else done.stdout + done.stderr

    return run


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_from_files_or_on_a_server(opserve_command, server, tmp_path, remote):
    where = f"--url {server.url}" if remote else ""
    if remote:
        assert len(opserve_command(f"push net net-0007.params {where} --json")["digest"]) == 64
    assert "num_hidden: int >= 1" in opserve_command(f"ops FullyConnected {where}")
    assert "fold_batchnorm" in opserve_command(f"passes {where}")
    summary = opserve_command(f"inspect net --shape data=1,3,6,6 --json {where}")
    assert (summary["flops"], summary["parameters"]) == (2 * (16 * 4 * 27 + 20), 148)
    assert "(N, 4, H - 2, 4)" in opserve_command(f"inspect net --shape data=N,3,H,6 {where}")
    assert "7 -> 5 nodes" in opserve_command(f"optimize net -o small --verify --shape data=1,3,6,6 {where}")
    assert "kernel" in opserve_command(f"run small image.npy -o out.npy --profile {where}")
    opserve_command(f"run net inputs.npz -o out.npz {where}")
    assert_close(
        [np.load(tmp_path / "out.npy"), np.load(tmp_path / "out.npz")["softmax_output"]],
        [opserve.compile(network())(data=IMAGE)] * 2,
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect nothing", "nothing-symbol.json"),
        ("inspect /", "holds more than 10,000 files"),
        ("run net net-symbol.json", "not a whole .npy"),
        ("ops convolutoin", "'Convolution'"),
        ("check nothing.py", "nothing.py"),
    ],
)
def test_an_error_is_one_line(opserve_command, line, message):
    (error,) = (x for x in opserve_command(line, status=1).splitlines() if not x.startswith("reading "))
    assert message in error


def test_check(opserve_command, tmp_path):
    source = (ROOT / "examples" / "plugins" / "basics.py").read_text()
    assert all(result["ok"] for result in opserve_command(f"check {ROOT}/examples/plugins --json"))
    (tmp_path / "wrong.py").write_text(source.replace("inner @ weight", "-inner @ weight"))
    assert [
        result["op"] for result in opserve_command("check wrong.py --json", status=1) if not result["ok"]
    ] == ["soft_dense"]


TRACING_PLUGIN = """
import numpy as np
import opserve

@opserve.op(trace=True)
def spectrum(x, *, bins: int = 8):
    return np.abs(np.fft.rfft(x - x.mean(0), bins)) / len(x)

@opserve.op(trace=True)
def solved(matrix, right):
    return np.linalg.solve(matrix + np.eye(len(matrix)), right)

@opserve.op(trace=True)
def noisy(x, *, rng: opserve.Random):
    return x * rng.standard_normal(x.shape)

@opserve.op(trace=True)
def wordy(x):
    return x * len(str(x.sum() > 0))

@opserve.op
def smooth(x, *, width: float):
    return np.tanh(x / width)

@opserve.op
def branching(x):
    return x if str(x.sum() > 0) == "True" else -x
"""


def test_check_knows_of_tracing(opserve_command, tmp_path):
    (tmp_path / "tracing.py").write_text(TRACING_PLUGIN)
    details = {x["op"]: x["detail"] for x in opserve_command("check tracing.py --json")}
    assert [name for name in details if "agree; compiled" in details[name]] == ["spectrum", "solved", "noisy"]
    assert [name for name in details if "could be traced" in details[name]] == ["smooth"]
    assert "agree; runs by value" in details["wordy"] and "`return x * len(str(" in details["wordy"]


def test_serve_stores_a_checkpoint(opserve_command, start, tmp_path):
    assert start("--model", f"faces={tmp_path}/net").client().graph("faces")(data=IMAGE).shape == (1, 5)


def test_a_servers_plugins_are_not_reported_missing(opserve_command, client, server):
    nodes = [
        {"op": "null", "name": "x", "inputs": []},
        {"op": "Custom", "name": "y", "attrs": {"op_type": "silu"}, "inputs": [[0, 0, 0]]},
    ]
    client.put_graph("with_plugin", read_model({"nodes": nodes, "heads": [[1, 0, 0]], "arg_nodes": [0]}))
    assert opserve_command(f"inspect with_plugin --json --url {server.url}")["missing_ops"] == []
    client.delete_graph("with_plugin")


def test_a_new_project_passes_its_test_and_serves(opserve_command, start, tmp_path):
    assert "cd work/My-filter" in opserve_command("new work/My-filter")
    project = tmp_path / "work" / "My-filter"
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --import-mode=importlib")  # must not apply
    tested = subprocess.check_output([sys.executable, "-Pm", "pytest", "-q"], cwd=project, text=True)
    assert "3 passed" in tested
    readme = (project / "README.md").read_text()
    path, body, reply = re.search(r"curl \S+:8000(\S+).*?-d '(.*?)'\n# (\S+)", readme, re.S).groups()
    server = start("--plugin", "ops.py", plugins=[], cwd=project)
    assert server.post(path, **json.loads(body)).json()["outputs"] == json.loads(reply)["outputs"]
    assert "docker build -t my-filter ." in readme


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("taken", "already exists"),
        ("taken/ops.py", "already exists"),
        (".", "already exists"),
        *((name, "starting with a letter") for name in ("3d", "a b", "x-", "é", 'a"b', "a.py", "x" * 65)),
        *((name, "already uses that word") for name in ("class", "np", "opserve")),
    ],
)
def test_a_new_project_needs_a_free_and_usable_name(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (mine := tmp_path / "taken" / "ops.py").parent.mkdir()
    mine.write_text("mine")
    with pytest.raises(opserve.OpserveError, match=message):
        new(Path(name))
    assert sorted(tmp_path.rglob("*")) == [mine.parent, mine] and mine.read_text() == "mine"


def test_low_precision(opserve_command):
    line = "optimize net-0007.params -o small.onnx --pass quantize --samples inputs.npz --shape data=1,3,6,6"
    assert "largest difference" in opserve_command(line)
    assert "bfloat16, got 'half'" in opserve_command("run small.onnx image.npy --precision half", status=1)
