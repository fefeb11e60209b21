"""Limits that come from control groups, which are folders here, and a root that can't be written."""

import itertools
import os
import shutil
import sys
import threading

import psutil
import pytest

import opserve
from opserve.base import system
from opserve_service.settings import MIB, settings_for
from tests.graphs import floats, network
from tests.servers import wait_for

GIB = 1024 * MIB
NONE = 9223372036854771712  # as version 1 writes it
VERSION_1 = "5:memory:{0}\n3:cpu,cpuacct:{0}\n1:name=systemd:{0}\n0::/\n"


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """Lays out the groups' files, on a machine with 64 cores."""
    monkeypatch.setattr(system, "MOUNT", tmp_path / "cgroup")
    monkeypatch.setattr(system, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def lay_out(files, membership="0::/\n"):
        system.MEMBERSHIP.write_text(membership)
        for name, value in files.items():
            (system.MOUNT / name).parent.mkdir(parents=True, exist_ok=True)
            (system.MOUNT / name).write_text(f"{value}\n")

    return lay_out


def patched(code):
    """The command `opserve`, after this code."""
    return [sys.executable, "-c", f"{code}\nfrom opserve_service.cli import main\nmain()"]


def version_1(folder, quota, memory):
    return {
        f"cpu/{folder}/cpu.cfs_quota_us": quota,
        f"cpu/{folder}/cpu.cfs_period_us": 100_000,
        f"memory/{folder}/memory.limit_in_bytes": memory,
    }


def version_2(folder, quota, memory):
    return {f"{folder}/cpu.max": f"{quota} 100000", f"{folder}/memory.max": memory}


LAYOUTS = {
    "no groups": ({}, "", 64, None),
    "no limits": (version_2("a", "max", "max"), "0::/a", 64, None),
    "container": (version_2(".", 250_000, GIB), "0::/", 2, GIB),
    "part of a core": (version_2(".", 20_000, "max"), "0::/", 1, None),
    "service": (version_2("a.slice/b:c.service", 300_000, GIB), "0::/a.slice/b:c.service", 3, GIB),
    "parents": (
        version_2("a", 300_000, 2 * GIB) | version_2("a/b", 800_000, GIB) | version_2("a/b/c", "max", "max"),
        "0::/a/b/c",
        3,
        GIB,
    ),
    "a neighbour's": (version_2("a", "max", "max") | version_2("b", 100_000, GIB), "0::/a", 64, None),
    "v1, no limits": (version_1("a", -1, NONE), VERSION_1.format("/a"), 64, None),
    "v1, parent": (
        version_1("a", 300_000, GIB) | version_1("a/b", -1, NONE),
        VERSION_1.format("/a/b"),
        3,
        GIB,
    ),
    "v1, container": (version_1(".", 200_000, GIB), VERSION_1.format("/docker/12ab"), 2, GIB),
    "v1, service in a container": (version_1("b", 200_000, GIB), VERSION_1.format("/docker/12ab/b"), 2, GIB),
    "v1, hidden parent": (
        version_1(".", -1, NONE) | {"memory/memory.stat": f"cache 0\nhierarchical_memory_limit {GIB}"},
        VERSION_1.format("/ecs/task/12ab"),
        64,
        GIB,
    ),
}


@pytest.mark.parametrize(("files", "membership", "cores", "memory"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_lowest_limit_of_a_group_and_its_parents_holds(groups, files, membership, cores, memory):
    groups(files, membership)
    assert (system.available_cores(), system.memory_limit()) == (cores, memory)


def settings(tmp_path, workers=None, **flags):
    return settings_for((), tmp_path, workers, None, "cpu", **flags)


def test_the_default_limits_together_fit_the_container(groups, tmp_path):
    for gib, workers in itertools.product([0.5, 1, 2, 8, 24, 100, 1000], [None, 1, 4]):
        if (workers or 1) > 4 * gib - 1:
            continue
        groups({"memory.max": int(gib * GIB)})
        fitted = settings(tmp_path, workers)
        held = max(fitted.max_queue_bytes, fitted.max_call_bytes)
        each = 100 * MIB + fitted.max_memory_bytes * 5 // 4  # with its caches
        assert 100 * MIB + held + fitted.workers * each <= fitted.room_needed <= gib * GIB
        assert fitted.max_graph_bytes * 3 < gib * GIB
        assert fitted.threads == 64 // fitted.workers
        assert workers or fitted.workers == 1 or fitted.max_memory_bytes >= GIB


def test_a_container_with_room_changes_nothing_and_flags_always_hold(groups, tmp_path):
    unlimited = settings(tmp_path, 1)
    groups({"memory.max": 8 * GIB})
    assert settings(tmp_path, 1) == unlimited
    assert (settings(tmp_path).workers, settings(tmp_path, max_memory_bytes="3GiB").workers) == (4, 1)
    chosen = settings(tmp_path, 8, max_memory_bytes="3GiB", max_queue_bytes="2GiB")
    assert (chosen.workers, chosen.max_memory_bytes, chosen.max_queue_bytes) == (8, 3 * GIB, 2 * GIB)


def test_only_a_limit_that_would_kill_every_process_is_guarded(groups):
    limits = {"pod/memory.max": 2 * GIB, "pod/ours/memory.max": "max", "pod/ours/memory.oom.group": 0}
    groups(limits, "0::/pod/ours")
    assert not system.groups_killed_whole()
    use = {"pod/memory.current": 2 * GIB, "pod/memory.stat": "file 90\nactive_file 30\ninactive_file 40"}
    groups({"pod/ours/memory.oom.group": 1} | use, "0::/pod/ours")
    assert [*map(system.memory_left, system.groups_killed_whole())] == [70]


HOARDER = """
import time
import numpy as np
import opserve

@opserve.op
def hoard(x):
    kept = np.ones(int(x[0]) << 20, "uint8")
    time.sleep(20)
    return x + kept[0]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
def test_a_server_keeps_inside_its_container(groups, start, tmp_path):
    groups({"memory.max": 512 * MIB, "memory.oom.group": 1, "memory.current": 0})
    (tmp_path / "hoarder.py").write_text(HOARDER)
    places = str(system.MOUNT), str(system.MEMBERSHIP)
    code = f"import opserve.base.system as s; s.MOUNT, s.MEMBERSHIP = map(s.Path, {places})"
    server = start(plugins=["--plugin", tmp_path / "hoarder.py"], command=patched(code))
    client, (worker,) = server.client(), server.workers
    graph = opserve.Graph()
    graph.outputs = [
        graph.add("sum", graph.add("sort", graph.add("tile", graph.input("x"), reps=(100 * MIB,))))
    ]
    with pytest.raises(opserve.TooLarge, match="working memory"):
        client.put_graph("large", graph)(x=[1])

    def count_as_the_kernel_does():
        wait_for(lambda: worker.memory_info().rss > 400 * MIB)
        groups({"memory.current": 500 * MIB})
        psutil.wait_procs([worker], 30)

    (kernel := threading.Thread(target=count_as_the_kernel_does)).start()
    with pytest.raises(opserve.WorkerDied, match="container had run out of memory"):
        client.op("hoard")([350])
    kernel.join()
    assert client.op("negative")([1]) == -1  # the new worker is small, and is left alone
    assert server.metric('worker_restarts_total{reason="memory"}') == 1
    assert "limits fit the container" in [event["event"] for event in server.events]


def test_an_archive_is_served_where_only_the_store_can_be_written(start, tmp_path):
    (tmp_path / "model").mkdir()
    opserve.save(network(), tmp_path / "model/net-symbol.json", tmp_path / "model/net-0000.params")
    archive = shutil.make_archive(tmp_path / "model", "gztar", tmp_path / "model")
    code = "import os, tempfile; tempfile._candidate_tempdir_list = lambda: [os.environ['TMPDIR']]"
    options = {"command": patched(code), "env": {"TMPDIR": str(tmp_path / "absent")}, "plugins": []}
    server = start("--model", f"net={archive}", **options)
    assert server.client().graph("net")(data=floats(1, 3, 5, 5)).shape == (1, 5)
    assert not list(server.store.glob("opserve-*"))
