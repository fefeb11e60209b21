"""Weights, models and plans on disk: shared, bounded, and never in the way."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import opserve
from opserve.api import kept_models
from opserve.base import disk_cache
from opserve.execution.plan_cache import plan_cache_counts
from tests.graphs import assert_close, floats
from tests.onnx.models import runtimes, written

MODEL = """g (float[N, 512] x) => (float[] y) {
    p = MatMul(x, w)  r = Relu(p)  i = NonZero(r)  t = Transpose(i)  g = GatherND(p, t)  y = Sqrt(g) }"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSERVE_CACHE_DIR", str(folder := tmp_path / "cache"))
    monkeypatch.setattr(kept_models, "_SETTLED", 0)
    return folder


def stored(folder, seed=0):
    return written(folder, MODEL, w=floats(512, 600, seed=seed))


def misses_of_a_run(path, x):
    model = opserve.compile(opserve.load(path), threads=1)
    plan_cache_counts()
    assert_close([model(x=x)], runtimes(path, {"x": x}), 1e-3)
    return plan_cache_counts()[1]


def test_a_model_is_planned_once_and_holds_its_weights_in_files(cache, tmp_path):
    path = stored(tmp_path)
    assert [misses_of_a_run(path, floats(rows, 512)) for rows in (3, 7)] == [2, 0]
    assert isinstance(disk_cache.mapping_of(opserve.load(path).args["w"]), disk_cache.Mapped)
    assert len([*(cache / "weights").iterdir()]) == 2  # as they came, and packed


def test_a_kept_stage_goes_on_to_one_that_was_never_planned(cache, tmp_path):
    path = stored(tmp_path)
    misses_of_a_run(path, floats(3, 512))
    assert misses_of_a_run(path, np.zeros((3, 512), "float32"))
    assert misses_of_a_run(path, np.zeros((4, 512), "float32")) == 0


def test_a_file_that_is_written_over_changes_no_loaded_graph_and_is_read_again(cache, tmp_path):
    path, x = stored(tmp_path), floats(3, 512)
    model, want = opserve.compile(opserve.load(path)), runtimes(path, {"x": x})
    time.sleep(0.02)  # for a clock that ticks coarsely
    stored(tmp_path, seed=1)
    assert_close([model(x=x)], want, 1e-3)
    assert misses_of_a_run(path, x)


@pytest.mark.parametrize("kind", ["weights", "models", "plans"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 1000)], ids=["gone", "cut short"])
def test_damaged_entries_are_made_again(cache, tmp_path, kind, harm):
    path = stored(tmp_path)
    script = f"import opserve; opserve.compile(opserve.load({str(path)!r}), threads=1)(x=[[1.0] * 512] * 3)"
    if kind == "weights":  # which no process may have open when they are cut
        subprocess.run([sys.executable, "-c", script], check=True)
    else:
        misses_of_a_run(path, floats(3, 512))
    for file in [x for x in (cache / kind).rglob("*") if x.is_file()]:
        harm(file)
    misses_of_a_run(path, floats(3, 512))


def test_it_does_without_a_cache_that_can_not_be_written(cache, tmp_path, monkeypatch):
    path = stored(tmp_path, seed=2)
    monkeypatch.setenv("OPSERVE_CACHE_DIR", str(path / "inside a file"))
    assert [misses_of_a_run(path, floats(3, 512)) for _ in range(2)] == [2, 2]


def test_the_cache_stays_within_its_limit_and_leaves_other_files(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("OPSERVE_CACHE_BYTES", str(limit := 6 << 20))
    (cache / "cupy").mkdir(parents=True)
    (cache / "cupy" / "theirs").write_text("kept")
    (draft := cache / "weights" / f"{disk_cache.DRAFTS_PREFIX}killed").mkdir(parents=True)
    os.utime(draft, (0, 0))
    for seed in range(3, 8):
        misses_of_a_run(stored(tmp_path, seed), floats(3, 512))
    assert limit // 2 < sum(x.stat().st_size for x in cache.rglob("*") if x.is_file()) <= limit
    assert (cache / "cupy" / "theirs").exists() and not draft.exists()


@pytest.mark.slow
def test_processes_fill_one_cache_at_once(cache, tmp_path):
    path = stored(tmp_path)
    script = f"""import opserve
print(opserve.compile(opserve.load({str(path)!r}), threads=1)(x=[[1.0] * 512] * 3).tolist())"""
    runs = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    want = runtimes(path, {"x": np.ones((3, 512), "float32")})
    for run in runs:
        assert_close([np.float32(json.loads(run.communicate()[0]))], want, 1e-3)
    assert len([*(cache / "weights").iterdir()]) == 2


@pytest.mark.slow
def test_no_caller_waits_for_planning_after_a_roll_out_or_a_restart(cache, tmp_path, start):
    text = "g (float[N, T, 512] x) => (float[] y) { p = MatMul(x, w)  y = Relu(p) }"
    path = written(tmp_path, text, w=floats(512, 600))

    def misses_of_calls(server):
        before = server.metric('plan_cache_total{result="miss"}')
        for shape in (1, 9), (1, 30), (4, 7), (3, 3):
            x = floats(*shape, 512)
            assert_close([server.client().graph("model")(x=x)], runtimes(path, {"x": x}), 1e-3)
        return server.metric('plan_cache_total{result="miss"}') - before

    server = start("--workers", 2)
    server.client().put_graph("model", opserve.load(path))
    assert misses_of_calls(server) == 0
    assert misses_of_calls(start("--workers", 1)) == 0
