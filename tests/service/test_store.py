import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import opserve
from opserve_service.store import Store
from tests.graphs import network, scaled
from tests.servers import wait_for

LARGE = 16 << 20  # floats


def blobs(server):
    return sorted((server.store / "blobs").iterdir(), key=lambda path: path.stat().st_size)


@pytest.mark.slow
def test_what_was_acknowledged_survives_a_kill_during_the_next_write(start):
    server = start()
    server.client().define_op("triple", ["x"], "3 * x")
    server.client().put_graph("model", scaled(2))
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(server.client().put_graph, "model", scaled(5, LARGE))
        wait_for((server.store / "draft").exists)
        for process in server.family:
            process.kill()
    client = start().client()
    assert isinstance(writing.exception(), opserve.OpserveError)
    assert client.graph("model")(data=[1]) == [2] and client.op("triple")([1]) == [3]
    client.put_graph("model", scaled(3))
    assert len(blobs(server)) == 2 and not (server.store / "draft").exists()


def test_a_write_that_the_disk_refuses_leaves_the_old_version(tmp_path):
    graphs, limits = Store(str(tmp_path)).graphs, resource.getrlimit(resource.RLIMIT_FSIZE)
    old = graphs.put("model", scaled(2))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(opserve.OpserveError, match="can't be written"):
            graphs.put("model", scaled(3, LARGE))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert graphs.load("model")[0] == old and len(list(tmp_path.glob("*/*"))) == 3


@pytest.mark.slow
def test_two_servers_replace_a_graph_under_load_and_say_which_answered(start):
    writer, reader = start().client(), start("--workers", 2).client()
    factors = {writer.put_graph("model", scaled(1)).digest: 1}
    with ThreadPoolExecutor(3) as pool:
        runs = pool.map(lambda _: reader.graph("model").run({"data": [1]}), range(400))
        for factor in range(2, 20):
            factors[writer.put_graph("model", scaled(factor)).digest] = factor
        assert all(run["scale_output"] == [factors[run.digest]] for run in runs)
    assert reader.graph("model")(data=[1]) == [19]


def test_rolling_out_and_back(client):
    first = client.put_graph("live", scaled(1))
    backup = client.put_graph("backup", first)
    second = client.put_graph("live", scaled(2), if_match=first.digest)
    with pytest.raises(opserve.DigestMismatch):
        client.put_graph("live", scaled(3), if_match=first.digest)
    with pytest.raises(opserve.DigestMismatch):
        second.run({"data": [1]}, digest=first.digest)
    lacking = scaled(1)
    lacking.outputs = [lacking.add("Custom", lacking.outputs[0], op_type="absent")]
    with pytest.raises(opserve.Conflict, match="'absent'"):
        client.put_graph("live", lacking)
    with pytest.raises(opserve.PluginFailed):
        second.apply_passes("optimize", ("break_graph", {"how": "empty"}), save_as="live")
    assert client.put_graph("live", backup, if_match=second.digest).digest == first.digest


def test_damage_is_reported_and_the_rest_serves(start):
    server = start()
    client = server.client()
    for name, graph in {"record": scaled(1), "weights": scaled(2, 9999), "whole": scaled(3)}.items():
        client.put_graph(name, graph)
    record, weights = server.store / "graphs" / "record.json", blobs(server)[-1]
    record.write_text(record.read_text().replace('"batch_size":1', '"batch_size":2'))
    weights.write_bytes(b"\1" + weights.read_bytes()[1:])
    for name in "record", "weights":
        with pytest.raises(opserve.OpserveError, match=f"{name}.* is damaged"):
            client.graph(name)(data=[1])
    assert [bool(entry.error) for entry in client.list_graphs()] == [True, False, False]
    assert client.graph("whole")(data=[1]) == client.put_graph("weights", scaled(2, 9999))(data=[1.5]) == [3]
    for name in "record", "weights", "whole":
        client.delete_graph(name)
    assert blobs(server) == []


@pytest.mark.parametrize("name", ["..", "../outside", ".hidden", "a\0b", "x" * 200, "é"])
def test_a_name_cannot_leave_the_folder(server, client, name):
    before = set(server.store.parent.rglob("*"))
    with pytest.raises((opserve.InvalidInput, opserve.NotFound)):
        client.put_graph(name, scaled(1))
    assert set(server.store.parent.rglob("*")) == before


def test_a_store_with_onnx_graphs_and_text_opens_whole(start, tmp_path):
    """The folder was written by the second release, and must never be written again."""
    shutil.copytree(Path(__file__).with_name("store-format-1-onnx"), tmp_path / "store")
    client = start().client()
    info, (best, y) = client.graph("labels").info(), client.graph("labels")(x=[[1, 0], [0, 1]])
    assert (info.digest[:8], info.batch_size, info.batch_wait, info.pad) == ("ba403073", 4, 0.01, {})
    assert (best.tolist(), y.tolist()) == ([1, 0], [[1, 2], [3, 0]])
    assert client.graph("words")().tolist() == [2, 1] and client.op("halve")([3]) == 1.5
    assert client.graph("words").download().args["lines"].tolist() == ["one twö", "three"]


def test_a_store_of_format_1_opens_whole_and_a_newer_one_is_refused(start, tmp_path):
    """The folder was written by the first release, and must never be written again."""
    shutil.copytree(Path(__file__).with_name("store-format-1"), tmp_path / "store")
    server = start()
    client = server.client()
    assert client.op("swish", beta=0)([4]) == client.graph("uses_swish")(x=[4]) == [2]
    stored = client.graph("network").download()
    assert all((stored.args[name] == x).all() for name, x in network().args.items()) and list(stored.aux) == [
        "mean",
        "var",
    ]
    (server.store / "format").write_text("2\n")
    with pytest.raises(opserve.OpserveError, match="has format '2'"):
        Store(str(server.store))
