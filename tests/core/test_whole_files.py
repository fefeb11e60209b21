"""Files appear whole or not at all, and a model's files together."""

import contextlib
import errno
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import opserve
import opserve.mxnet as mx
from opserve.base.files import replacing
from opserve.dialects.onnx.files import writing
from opserve_service.cli.projects import new

X = np.ones((1, 100), "float32")
NAMES = {"onnx": ["m.onnx"], "external": ["m.onnx"], "mxnet": ["m-symbol.json", "m-0000.params"]}


def scaling(factor, then="relu"):
    graph = opserve.Graph()
    weight = graph.alloc_arg("w", factor * np.eye(100, dtype="float32"))
    graph.outputs = [graph.add(then, graph.add("dot", graph.input("x", X.shape, "float32"), weight))]
    return graph


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write(*paths, text="new"):
    with replacing(*paths) as drafts:
        for draft in drafts:
            draft.write_text(text)


@contextlib.contextmanager
def disk_full_after(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(params=NAMES)
def files(request, tmp_path, monkeypatch):
    """Where a model has been saved."""
    if request.param == "external":
        monkeypatch.setattr(writing, "LARGEST_FILE", 5000)
    opserve.save(scaling(2), *(paths := [tmp_path / name for name in NAMES[request.param]]))
    assert len(contents(tmp_path)) == 1 + (request.param != "onnx")
    return paths


def test_a_full_disk_leaves_the_model_that_was_there(files, tmp_path):
    before = contents(tmp_path)
    with disk_full_after(10_000):
        opserve.save(scaling(3, "negative"), *files)
    assert contents(tmp_path) == before


def test_a_model_is_saved_over_the_one_that_it_was_loaded_from(files):
    opserve.save(graph := opserve.load(*files), *files)
    opserve.save(scaling(3), *files)
    assert opserve.compile(graph)(x=X).sum() == 200
    assert opserve.compile(opserve.load(*files))(x=X).sum() == 300


@pytest.mark.parametrize("error", [OSError(errno.EIO, "failed"), KeyboardInterrupt()])
def test_no_moment_has_a_mixture_of_two_models(files, tmp_path, monkeypatch, error):
    """Each rename fails in turn, and what a killed process would have left is loaded before each."""
    before, rename, seen = contents(tmp_path), os.replace, set()

    def failing(*paths):
        if files[0].exists():
            seen.add(opserve.compile(opserve.load(*files))(x=X).sum())
        if next(countdown) == 0:
            raise error
        rename(*paths)

    opserve.compile(scaling(2))(x=X)  # so that no kernel is written meanwhile
    monkeypatch.setattr(os, "replace", failing)
    for step in range(5):
        countdown = iter(range(step, -10, -1))
        try:
            opserve.save(scaling(3, "negative"), *files)
            break
        except type(error):
            assert contents(tmp_path) == before
    monkeypatch.setattr(os, "replace", rename)
    assert step > 0 and seen == {200}
    assert opserve.compile(opserve.load(*files))(x=X).sum() == -300


def test_old_files_that_cannot_be_put_back_are_not_deleted(tmp_path, monkeypatch):
    write(*(paths := [tmp_path / "a", tmp_path / "b"]), text="old")
    rename, calls = os.replace, []

    def failing(*names):
        calls.append(names)
        if len(calls) > 1:
            raise OSError(errno.EIO, "failed")
        rename(*names)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(OSError, match="failed"):
        write(*paths)
    assert [file.read_text() for file in tmp_path.rglob("*") if file.is_file()].count("old") == 2


def test_a_new_epoch_never_takes_the_symbol_away(tmp_path):
    opserve.save(scaling(2), symbol := tmp_path / "m-symbol.json", tmp_path / "m-0001.params")
    before = symbol.stat()
    opserve.save(scaling(3), symbol, tmp_path / "m-0002.params")
    assert symbol.stat().st_ino == before.st_ino
    assert opserve.compile(opserve.load(tmp_path / "m"))(x=X).sum() == 300


def test_external_data_lies_beside_a_linked_model_under_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "LARGEST_FILE", 5000)
    (tmp_path / "blobs").mkdir()
    (link := tmp_path / "m.onnx").symlink_to("blobs/1234")
    opserve.save(scaling(2), link)
    assert link.is_symlink() and os.listdir(tmp_path / "blobs") == ["1234"]  # noqa: PTH208
    assert onnx.numpy_helper.to_array(onnx.load(link).graph.initializer[0]).sum() == 200


def test_permissions_are_kept_or_follow_the_umask(tmp_path):
    (private := tmp_path / "private").touch(0o600)
    (usual := tmp_path / "usual").touch()
    if os.geteuid() == 0:
        os.chown(private, 1234, 5678)
    before = private.stat()
    write(private, tmp_path / "fresh")
    after = private.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert (tmp_path / "fresh").stat().st_mode == usual.stat().st_mode


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_bytes_reach_the_disk_before_their_name_does(tmp_path, monkeypatch):
    synced, target = [], tmp_path / "a"
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((Path(f"/proc/self/fd/{fd}").readlink().name, target.exists()))
    )
    write(target)
    assert synced == [("a", False), (tmp_path.name, True)]


def test_errors_name_the_users_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/a'"):
        write(tmp_path / "absent" / "a")
    with pytest.raises(OSError, match="the same file"):
        write(tmp_path / "a", tmp_path / "a")
    with pytest.raises(IsADirectoryError):
        write(tmp_path / "a", tmp_path)
    assert not contents(tmp_path)


def test_pipes_and_standard_output_are_written_directly(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(pipe)
        assert reader.read() == "new" and pipe.is_fifo()
    (link := tmp_path / "out.json").symlink_to("/dev/stdout")
    code = "import sys, opserve.base.files as f\nwith f.replacing(sys.argv[1]) as (x,): x.write_text('new')"
    for path in "/dev/stdout", link:
        with (tmp_path / "redirected").open("w+") as output:
            subprocess.run([sys.executable, "-c", code, path], stdout=output, check=True)
            assert output.read() == "new"


def test_a_project_that_cannot_be_written_leaves_nothing(tmp_path):
    with disk_full_after(400):
        new(tmp_path / "mine")
    assert not contents(tmp_path)


def test_mxnets_arrays_are_saved_whole(tmp_path):
    one, two, path = mx.nd.ones(3, dtype="int32"), mx.nd.ones((2, 5000)), tmp_path / "arrays"
    mx.nd.save(path, one)
    with disk_full_after(1000):
        mx.nd.save(path, [one, two])
    (kept,) = mx.nd.load(path)
    assert kept.dtype is np.int32 and kept.shape == (3,)
    mx.nd.save(path, {"a": one, "b": two})
    assert {name: x.shape for name, x in mx.nd.load(path).items()} == {"a": (3,), "b": (2, 5000)}
