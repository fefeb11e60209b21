"""Which files a model's or a plugin's name stands for."""

import os
import subprocess

import numpy as np
import pytest

import opserve
from tests.graphs import scaled
from tests.servers import OPSERVE


def arrange(folder, names):
    """Files of one model. Each params file holds its place in the list as the factor."""
    for place, name in enumerate(names.split()):
        files = (name, "spare") if name.lower().endswith("json") else ("spare", name)
        opserve.save(scaled(place), *(folder / file for file in files))
    (folder / "config.json").write_text("{}")


def command(folder, line):
    return subprocess.run([*OPSERVE, *line.split()], cwd=folder, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize(
    ("files", "named", "taken"),
    [
        ("model.json model.params", "model.params", 1),
        ("model.json model.params", "model", 1),
        ("m-symbol.JSON m-0000.PARAMS", "m", 1),
        ("symbol.json model.params", "", 1),
        ("symbol.json model.params", "model.params", 1),
        ("net-symbol.json net.params net-2-symbol.json net-2.params", "net", 1),
        ("net-symbol.json net.params net-2-symbol.json net-2.params", "net-2.params", 3),
        ("net-symbol.json net-0009.params net-10000.params net-50-symbol.json net-50-20000.params", "net", 2),
        ("net-symbol.json net-2-symbol.json net-2.params", "net", None),
    ],
)
def test_a_name_finds_its_own_weights(tmp_path, files, named, taken):
    arrange(tmp_path, files)
    assert opserve.load(tmp_path / named).args == ({} if taken is None else {"factor": [taken]})


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ("net-symbol.json net.params net-0003.params", "net"),
        ("net-symbol.json net-3.params net-0003.params", "net"),
        ("symbol.json best.params last.params", ""),
        ("a-symbol.json b-symbol.json weights.params", "weights.params"),
    ],
)
def test_between_two_files_it_does_not_guess(tmp_path, files, named):
    arrange(tmp_path, files)
    with pytest.raises(opserve.InvalidGraph, match="name the file that you mean"):
        opserve.load(tmp_path / named)


def test_commands_say_which_files_they_took_and_leave_no_stale_epoch(tmp_path):
    arrange(tmp_path, "m-symbol.json m-0001.params m-0009.params")
    os.utime(tmp_path / "m-0009.params", (0, 0))
    told = command(tmp_path, "inspect m").stderr
    assert "m-symbol.json and m-0009.params" in told and "m-0001.params is newer" in told
    assert "m-0009.params would be taken" in command(tmp_path, "optimize m -o m").stderr
    assert not (tmp_path / "m-0000.params").exists()


def test_a_model_without_its_weights_replaces_no_live_one(tmp_path, start):
    arrange(tmp_path, "m-symbol.json x.json m-0000.params")
    server = start("--model", f"live={tmp_path}/m")
    (tmp_path / "m-0000.params").unlink()
    for line in f"push live m --url {server.url}", "serve --port 0 --store store --model live=m":
        assert "no weights were found for 'factor'" in command(tmp_path, line).stderr
    assert server.client().graph("live")(data=[1]) == [2]
    assert command(tmp_path, f"push other m --url {server.url}").returncode == 0


def write(folder, **files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def plugin(name, imports="import numpy"):
    return f"import opserve\n@opserve.op\ndef {name}(x):\n    {imports}\n    return x\n"


@pytest.mark.parametrize("imports", ["import helpers", "from helpers import FACTOR", "import shared"])
def test_two_plugins_never_share_a_helper(tmp_path, imports):
    for name, factor in ("a", 2), ("b", 10):
        files = {
            "model.py": plugin(name, imports),
            "helpers.py": f"FACTOR = {factor}",
            "shared.py": "import helpers",
        }
        write(tmp_path / name, **files)
    error = command(tmp_path, "ops --plugin a/model.py --plugin b/model.py").stderr
    assert "a/helpers.py in place of" in error and "b/helpers.py" in error


def test_plugins_as_people_name_them(tmp_path):
    write(tmp_path, **{"P.PY": plugin("upper"), "idle.py": "def plain(x): return x"})
    write(tmp_path / "package", **{"module.py": plugin("dotted")})
    for name in "ab":
        (tmp_path / name).mkdir()
        write(tmp_path / name / "ops", **{"__init__.py": "", "inner.py": plugin(f"inside_{name}")})
    flags = " --plugin ".join(["", "P.PY", "package.module", "a/ops", "b/ops", "idle.py", "P.PY"])
    done = subprocess.run(
        [OPSERVE[0], "-P", *OPSERVE[1:], "ops", *flags.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert {"upper", "dotted", "inside_a", "inside_b"} <= set(done.stdout.split())
    assert done.stderr.count("defines no operator") == 1 and "idle.py defines no" in done.stderr
    assert (
        "nothing.here is no file, folder or module" in command(tmp_path, "ops --plugin nothing.here").stderr
    )


def test_a_missing_operator_and_a_misspelt_pattern_are_named(tmp_path):
    opserve.save(scaled(2), tmp_path / "m.json")
    (tmp_path / "m.json").write_text((tmp_path / "m.json").read_text().replace("broadcast_mul", "Vendor"))
    with pytest.raises(opserve.MissingOp, match=r"'Vendor' \(node 'scale'\)"):
        opserve.compile(opserve.load(tmp_path / "m.json"))(data=np.ones(1), factor=np.ones(1))

    @opserve.graph_pass
    def misspelt(graph):
        assert not list(opserve.Pattern("max", opserve.Pattern("negatve"), axis=0).find(graph))

    reasons = [skip["reason"] for skip in misspelt(scaled(2)).report["skipped"]]
    assert "did you mean 'negative'" in reasons[0]
