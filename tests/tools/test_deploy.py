"""The image's steps without Docker, and the manifests against their schemas."""

import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from opserve_client import Client
from tests.graphs import floats, network
from tests.servers import ROOT, Process, free_port

DOCKERFILE = (ROOT / "Dockerfile").read_text()
NOBODY = 65534


def tool(name):
    return shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}") or pytest.skip(
        f"needs {name}"
    )


def test_the_dockerfile_passes_its_linter():
    subprocess.run([tool("hadolint"), ROOT / "Dockerfile"], check=True)


def test_the_image_pins_every_dependency_to_a_version_that_is_allowed():
    lines = (ROOT / "deploy/constraints.txt").read_text().splitlines()[1:]
    pinned = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for needed in map(Requirement, project["dependencies"] + extras["cuda"] + extras["grpc"]):
        assert pinned[canonicalize_name(needed.name)] in needed.specifier, needed


@pytest.mark.sweep
def test_the_images_steps_run_unprivileged_in_a_clean_folder():
    """From the files that .dockerignore admits, with the Dockerfile's own command and variables."""
    system = shutil.which("python3", path="/usr/bin")  # one that any user may run
    usable = (
        system
        and not subprocess.run([system, "-c", "import ensurepip, tomllib"], capture_output=True).returncode
    )
    python, user = (
        (system, {"user": NOBODY, "group": NOBODY}) if usable and os.geteuid() == 0 else (sys.executable, {})
    )
    with tempfile.TemporaryDirectory() as scratch:
        root, port = Path(scratch), free_port()
        root.chmod(0o755)
        for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
            (root / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, root / "source" / name)

        def rooted(text):
            return re.sub(r"(?<![\w/])/(opt|data|plugins)", rf"{root}/\1", text)

        install = re.search(r"^RUN python (-m venv .*)", DOCKERFILE, re.M)[1].replace(
            "--no-cache-dir", "-q --no-compile"
        )
        subprocess.run(f"{python} {rooted(install)}", shell=True, cwd=root / "source", check=True)
        shutil.rmtree(root / "source")
        shutil.copytree(ROOT / "examples" / "plugins", root / "plugins")
        (root / "data").mkdir()
        (root / "data").chmod(0o777)
        variables = dict(re.findall(r"(OPSERVE_\w+)=(\S+)", rooted(DOCKERFILE.partition("AS cuda")[0])))
        variables |= {"OPSERVE_HOST": "127.0.0.1", "OPSERVE_PORT": str(port), "HOME": "/nonexistent"}
        command = [root / "opt/opserve/bin/opserve", "serve"]
        with (
            Process(command, port, root / "log", variables, "/readyz", cwd="/", **user) as server,
            Client(server.url) as client,
        ):
            assert len(list((root / "data/cache/kernels").iterdir())) > 10
            check = yaml.safe_load(re.search(r"HEALTHCHECK .* CMD (.*)", DOCKERFILE)[1])
            subprocess.run([python, *check[1:]], env=variables, check=True)
            assert client.op("silu")([0]) == [0] and server.http.get("/page/models/layout.js").is_success
            assert client.put_graph("net", network())(data=floats(1, 3, 5, 5)).shape == (1, 5)
        assert server.process.returncode == 0
        subprocess.run([command[0], "new", root / "data/mine"], env=variables, check=True, **user)
        assert (root / "data/mine/Dockerfile").exists()


@pytest.mark.parametrize("file", ["base/deployment.yaml", "kserve.yaml"])
def test_a_pod_asks_for_all_the_memory_that_the_server_will_plan_with(file):
    spec = next(yaml.safe_load_all((ROOT / "deploy/kubernetes" / file).read_text()))["spec"]
    (container,) = spec.get("template", {"spec": spec})["spec"]["containers"]
    assert container["resources"]["requests"]["memory"] == container["resources"]["limits"]["memory"]


def test_every_image_keeps_temporary_files_on_its_volume():
    base = DOCKERFILE.partition("AS base")[2].partition("\nFROM")[0]
    assert re.search(r"TMPDIR=(\S+)", base)[1] == re.search(r"VOLUME (\S+)", base)[1]


@pytest.mark.parametrize("overlay", ["base", "gpu"])
def test_kubernetes_manifests(overlay):
    validator = pytest.importorskip("kubernetes_validate")
    built = list(
        yaml.safe_load_all(
            subprocess.check_output([tool("kubectl"), "kustomize", ROOT / "deploy/kubernetes" / overlay])
        )
    )
    kinds = [validator.validate(resource, "1.33", strict=True) and resource["kind"] for resource in built]
    assert len(set(kinds)) == 6 and ("nvidia.com/gpu" in str(built)) == (overlay == "gpu")


def test_the_kserve_example():
    """Its own fields against the models that KServe generates from its schema, and the rest as a pod."""
    runtime, service = yaml.safe_load_all((ROOT / "deploy/kubernetes/kserve.yaml").read_text())
    spec, model = runtime["spec"], service["spec"]["predictor"]["model"]
    assert model["runtime"] == runtime["metadata"]["name"]
    assert model["protocolVersion"] in spec["protocolVersions"]
    assert model["modelFormat"]["name"] in [entry["name"] for entry in spec["supportedModelFormats"]]

    validator = pytest.importorskip("kubernetes_validate")
    kserve = next(iter(importlib.metadata.distributions(name="kserve")), None) or pytest.skip("needs kserve")
    for kind, given in {
        "v1alpha1_serving_runtime_spec": spec,
        "v1alpha1_supported_model_format": spec["supportedModelFormats"][0],
        "v1beta1_model_spec": model,
    }.items():
        source = kserve.locate_file(f"kserve/models/{kind}.py").read_text()
        fields = re.search(r"attribute_map = ({.*?})", source, re.S)[1]
        assert given.keys() <= set(yaml.safe_load(fields).values())
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "x"},
        "spec": {key: spec[key] for key in ("containers", "volumes")},
    }
    validator.validate(pod, "1.33", strict=True)


def test_the_compose_file():
    command = [tool("docker-compose"), "-f", ROOT / "deploy/compose.yaml", "config", "--services"]
    services = subprocess.check_output(command, env=os.environ | {"OPSERVE_API_KEY": "x"}, text=True)
    assert sorted(shlex.split(services)) == ["first", "proxy", "second"]
