"""What a name keeps from one version to the next, and over a restart."""

import functools
import json
import shutil
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import opserve
from opserve_service.handlers import readiness
from opserve_service.store import Store
from opserve_service.store.models import store_files
from tests.servers import OPSERVE


def times(factor):
    graph = opserve.Graph()
    weight = graph.alloc_arg("factor", np.full((1, 512), factor, "float32"))
    graph.outputs = [graph.add("broadcast_mul", graph.input("x", ("N", 512), "float32"), weight, name="y")]
    return graph


def factor_of(graph):
    return next(iter(graph.args.values())).flat[0]


def batching(graph):
    info = graph.info()
    return info.batch_size, info.batch_wait


def command(*words):
    done = subprocess.run([*OPSERVE, *map(str, words)], capture_output=True, text=True, timeout=100)
    return done.stdout + done.stderr


def test_every_way_to_a_new_version_keeps_the_settings(server, client, tmp_path):
    live = client.put_graph("kept", times(1))
    assert batching(live) == (1, 0.002)
    client.put_graph("kept", times(1), batch_size=16, batch_wait=0.5)
    assert batching(client.put_graph("kept", times(2))) == (16, 0.5)
    assert batching(client.put_graph("kept", times(3), batch_wait=0.25)) == (16, 0.25)
    opserve.save(times(4), file := tmp_path / "model.onnx")
    files = {"onnx": file.read_bytes()}
    assert server.http.put("/v1/graphs/kept", files=files).json()["batch_size"] == 16
    assert "batches of up to 16, checked" in command("push", "kept", file, "--url", server.url)
    assert batching(live.apply_passes("optimize", save_as="kept")) == (16, 0.25)

    other = client.put_graph("kept.other", times(5), batch_size=2)
    assert batching(other.apply_passes("optimize", save_as="kept")) == (16, 0.25)
    assert batching(live.apply_passes("optimize", save_as="kept.new")) == (16, 0.25)
    assert batching(live.apply_passes("optimize", save_as="kept.new", batch_size=1)) == (1, 0.25)
    assert batching(client.put_graph("kept", other)) == (2, 0.002)

    form = {"batch_size": "8", "batch_wait": "0", "samples": json.dumps([{"x": [[1] * 512]}])}
    server.http.put("/v1/graphs/kept", files=files, data=form).raise_for_status()
    assert batching(live) == (8, 0)
    for wrong in {"batch_size": "0"}, {"batch_size": "many"}, {"samples": '[{"z": [1]}]'}:
        assert server.http.put("/v1/graphs/kept", files=files, data=wrong).status_code == 422
    for name in "kept", "kept.other", "kept.new":
        client.delete_graph(name)


def as_onnx(graph, folder):
    opserve.save(graph, folder / "model.onnx")
    return folder / "model.onnx"


def with_external_data(graph, folder):
    """The model's own file is the same for all weights."""
    model = onnx.load(path := as_onnx(graph, folder))
    (folder / "weights").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="weights")
    return path


def as_checkpoint(graph, folder):
    opserve.save(graph, folder / "net-symbol.json", folder / "net-0000.params")
    return folder / "net"


def as_archive(graph, folder):
    """Packing the same model again gives other bytes."""
    with tarfile.open(path := folder / "model.tar.gz", "w:gz") as archive:
        archive.add(as_onnx(graph, folder), "model.onnx")
    return path


@pytest.mark.parametrize("saved", [as_onnx, with_external_data, as_checkpoint, as_archive])
def test_files_are_stored_only_when_they_have_changed(saved, tmp_path):
    graphs = Store(str(tmp_path / "store")).graphs

    def started_with(factor):
        store_files(graphs, "m", saved(times(factor), tmp_path), opserve.load)
        return factor_of(graphs.load("m")[1])

    assert started_with(1) == 1
    graphs.put("m", times(2), batch_size=8, batch_checked=True)
    assert started_with(1) == 2
    assert started_with(3) == 3
    assert (graphs.record("m").batch_size, graphs.record("m").batch_checked) == (8, False)
    assert started_with(1) == 1
    graphs.delete("m")
    assert started_with(1) == 1


def test_a_graph_that_an_earlier_release_stored_is_not_replaced_at_first(tmp_path):
    """Nothing says whether it was rolled out over the very files that the flag names."""
    shutil.copytree(Path(__file__).with_name("store-format-1"), tmp_path / "store")
    graphs = Store(str(tmp_path / "store")).graphs
    digest = graphs.record("network").digest
    for _ in range(2):
        store_files(graphs, "network", as_onnx(times(1), tmp_path), opserve.load)
        assert graphs.load("network")[0].digest == digest
    store_files(graphs, "network", as_onnx(times(2), tmp_path), opserve.load)
    assert factor_of(graphs.load("network")[1]) == 2


def test_a_replica_that_is_slow_to_read_its_files_undoes_no_roll_out(tmp_path):
    first, second = (Store(str(tmp_path / "store")).graphs for _ in range(2))

    def read_while_the_other_starts_and_serves(path):
        store_files(second, "m", path, opserve.load)
        second.put("m", times(2))
        return opserve.load(path)

    store_files(first, "m", as_onnx(times(1), tmp_path), read_while_the_other_starts_and_serves)
    assert factor_of(first.load("m")[1]) == 2


@pytest.mark.doors("serve")
def test_a_second_replica_keeps_a_roll_out_and_its_copy_of_another_name(start, tmp_path):
    flags = "--workers", 1, "--model", f"m={as_onnx(times(1), tmp_path)}"
    client = start(*flags, plugins=[]).client()
    client.put_graph("m", client.put_graph("next", times(2)))
    replica = start(*flags, plugins=[])
    assert factor_of(replica.client().graph("m").download()) == 2
    assert any(event["event"].startswith("model kept") for event in replica.events)


def test_a_model_that_takes_too_long_to_compile_is_left_to_its_first_call(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSERVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(readiness, "_PLANNING_SECONDS", 0)
    graph, x = opserve.Graph(), np.linspace(0, 1, 4096, dtype="float32")
    value = graph.input("x", ("N",), "float32")
    for _ in range(300):
        value = graph.add("sin", graph.add("_plus_scalar", value, scalar=0.0123))
    graph.outputs = [value]
    model = opserve.compile(graph)
    context = SimpleNamespace(settings=SimpleNamespace(timeout=0.005), set_timeout=lambda seconds: None)
    assert not readiness.prepare(context, model._runner)
    want = functools.reduce(lambda y, _: np.sin(y + 0.0123), range(300), x)
    np.testing.assert_allclose(model(x=x), want, rtol=1e-4)
