"""The kernel cache across an upgrade, on a copy of the package."""

import os
import shutil
import subprocess
import sys

from tests.servers import ROOT

# The kernel's number comes from a module outside the kernels' folders. An argument upgrades that module.
PROGRAM = """
import ctypes, pathlib, sys
from opserve import number
if sys.argv[1:] == ["early"]:
    pathlib.Path(number.__file__).write_text(f"VALUE = {number.VALUE + 1}")
from opserve.kernels.cpu import compiler, staging
if sys.argv[1:] == ["late"]:
    pathlib.Path(number.__file__).write_text(f"VALUE = {number.VALUE + 1}")

def build(words, task):
    print("emitted")
    staging.building.get().store(staging.I64(number.VALUE), words)

code, result = compiler.Code("number", build), ctypes.c_int64()
ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address)(ctypes.byref(result), 0)
print(result.value)
"""


def test_an_upgrade_under_a_running_process_files_no_old_code_as_new(tmp_path):
    shutil.copytree(ROOT / "ops" / "opserve", tmp_path / "opserve")
    (tmp_path / "opserve" / "number.py").write_text("VALUE = 1")

    def run(*upgrade):
        variables = os.environ | {"OPSERVE_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-Bc", PROGRAM, *upgrade]
        return subprocess.check_output(command, cwd=tmp_path, env=variables, text=True).split()

    assert (run("late"), run(), run()) == (["emitted", "1"], ["emitted", "2"], ["2"])
    assert (run("early"), run()) == (["emitted", "2"], ["emitted", "3"])
    assert len(list((tmp_path / "cache" / "objects").iterdir())) == 3
