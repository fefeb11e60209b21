"""The distribution opserve-client, in a new environment."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import opserve
from tests.graphs import network
from tests.servers import ROOT

CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, **options):
    return subprocess.check_output([*map(str, command)], env=CLEAN, text=True, **options)


def test_its_requirements_are_among_the_full_ones():
    full, light = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    assert set(light["dependencies"]) < set(full["dependencies"])
    assert light["optional-dependencies"] == {
        extra: full["optional-dependencies"][extra] for extra in ("torch", "jax")
    }


@pytest.mark.slow
def test_it_installs_from_git_works_and_shares_no_file_with_the_full_opserve(server, tmp_path):
    for name in "client", "ops", "service", "LICENSE", "README.md", "pyproject.toml":
        (clone := tmp_path / "clone").mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, clone / name)
    git = "git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"
    for step in ("init", "-q"), ("add", ".", ":!*.pyc"), ("commit", "-qm", "test", "--no-gpg-sign"):
        run(*git, *step)
    run(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    python = venv / "bin" / "python"
    pip = sys.executable, "-m", "pip", "--quiet", "--python", python

    def files():
        return {file for file in (venv / "lib").rglob("*") if file.is_file()}

    def home():
        return Path(run(python, "-Bc", "import opserve_client; print(opserve_client.__file__)")).parts[-3]

    run(*pip, "install", f"git+{clone.as_uri()}#subdirectory=client")
    light = files()
    assert sum(file.stat().st_size for file in light) < 130e6

    opserve.save(network(), tmp_path / "net-symbol.json", tmp_path / "net-0000.params")
    run(python, "-B", Path(__file__).with_name("light_program.py"), server.url, "net", cwd=tmp_path)

    run(*pip, "install", "--no-deps", "--no-compile", clone)
    assert home() == "site-packages"
    run(*pip, "uninstall", "--yes", "opserve")
    assert files() == light and home() == "opserve_light"


@pytest.mark.slow
def test_its_source_distribution_gives_the_same_wheel_as_a_clone(tmp_path):
    pip = sys.executable, "-m", "pip", "--quiet"
    run(*pip, "install", "--target", tmp_path / "tools", "hatchling")
    build = f"import sys; sys.path.insert(0, {str(tmp_path / 'tools')!r}); import hatchling.build as build"
    run(sys.executable, "-c", f"{build}; build.build_sdist({str(tmp_path)!r})", cwd=ROOT / "client")
    listings = []
    for index, source in enumerate([ROOT / "client", *tmp_path.glob("*.tar.gz")]):
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path / str(index), source)
        with zipfile.ZipFile(next((tmp_path / str(index)).iterdir())) as wheel:
            listings.append(sorted(name for name in wheel.namelist() if ".dist-info/" not in name))
    from_clone, from_source = listings
    assert from_source == from_clone and "opserve_light/opserve/base/files.py" in from_clone
