"""A plugin's version covers the user's modules that it imports, and nothing else."""

import shutil
import subprocess
import sys

FILES = {
    "plugin.py": "import json, numpy, opserve, physics, vendored\nfrom kit import tools\n"
    "@opserve.op\ndef f(x):\n    import late, absent\n    return x\n",
    "physics.py": "import units\n",
    "units.py": "import physics, importlib\nimportlib.import_module('plain.inner.named')\n",
    "late.py": "raise SystemExit('no one imports this yet')\n",
    "kit/__init__.py": "",
    "kit/tools.py": "from .deep.core import one\n",
    "kit/deep/core.py": "from .. import base\none = 1\n",
    "kit/base.py": "",
    "plain/inner/named.py": "",
}
IGNORED = ["unrelated.py", "kit/unused.py", "site-packages/vendored.py"]
PROGRAM = """
import pathlib, sys
sys.path.append("site-packages")
from opserve.operators.plugins import load_plugins
from opserve.operators.registry import registry
from opserve.operators.versions import version_of
load_plugins(["plugin.py"])
print(registry.plugins["f"].version)
for name in sys.argv[1:]:
    with open(name, "a") as file:
        file.write("edited = True\\n")
    print(version_of(registry.plugins["f"]._forward.function))
"""


def versions(folder, *edited):
    command = [sys.executable, "-c", PROGRAM, *edited]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.split()


def test_each_imported_file_counts_and_its_folder_does_not(tmp_path):
    for name, text in (FILES | dict.fromkeys(IGNORED, "")).items():
        (path := tmp_path / "here" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    shutil.copytree(tmp_path / "here", tmp_path / "replica")
    first, *others = versions(tmp_path / "here", *FILES)
    assert len({first, *others}) == 1 + len(FILES)
    assert versions(tmp_path / "replica", *IGNORED) == [first] * (1 + len(IGNORED))
