"""Clients in other languages, and replicas behind nginx."""

import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opserve
from opserve_client import Client
from tests.graphs import scaled
from tests.servers import ROOT, nginx, wait_for


@pytest.mark.skipif(
    not (ROOT / "examples" / "node" / "node_modules").exists(), reason="needs `npm install` in examples/node"
)
def test_the_node_example(server):
    assert (
        subprocess.check_output(["node", ROOT / "examples" / "node" / "client.js", server.url], text=True)
        == "[3,7]\n"
    )


def test_the_example_that_needs_only_msgpack_and_httpx(server):
    command = [sys.executable, ROOT / "examples" / "plain_msgpack.py", server.url]
    assert subprocess.check_output(command, text=True) == "(3.0, 7.0)\n"


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ["go", "java", "curl"])), reason="needs go, java and curl")
def test_the_go_example_with_a_generated_client(server, client, tmp_path):
    pytest.importorskip("openapi_generator_cli")
    folder = shutil.copytree(
        ROOT / "examples" / "go", tmp_path / "go", ignore=shutil.ignore_patterns("opserve")
    )
    text = (folder / "main.go").read_text().replace("http://127.0.0.1:8000", server.url)
    _install, *commands = re.findall(r"^//\t(.*)", text, re.M)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "GOPROXY": "off", "GOTOOLCHAIN": "local", "CGO_ENABLED": "0"}
    printed = subprocess.check_output(["sh", "-ec", "\n".join(commands)], cwd=folder, env=env, text=True)
    shown = dict(line.split(": ") for line in printed.splitlines()[-4:])
    x = np.float32([1, 2, 3, 4])
    output = client.op("Dropout", p=0.5)(x, is_train=True, seed=int(shown["seed"]))
    for name, expected in ("output", output), ("gradient", output / x):
        assert [*map(float, shown[name].strip("[]").split())] == expected.tolist()
    assert shown["error"] == "not_found"
    assert "DisallowUnknownFields" not in (folder / "opserve" / "model_op_outputs.go").read_text()


def test_the_openapi_description_suits_generators(server):
    """Its numbers have 64 bits, its unions have names that stay, and its replies may gain fields."""

    def check(schema):
        if schema.get("type") in ("integer", "number"):
            assert schema["format"] in ("int64", "double")
        if sum(option != {"type": "null"} for option in schema.get("anyOf", ())) > 1:
            assert "title" in schema, schema
            assert not {"integer", "number"} <= {option.get("type") for option in schema["anyOf"]}, schema
        return schema

    document = server.http.get("/openapi.json").json(object_hook=check)
    reply = document["components"]["schemas"]["OpOutputs"]
    assert reply["properties"]["outputs"]["items"] == {"$ref": "#/components/schemas/Tensor"}
    assert reply["additionalProperties"] is True
    backward = document["components"]["schemas"]["OpBackward"]
    assert [x for x in backward["properties"] if x in backward["required"]] == ["out_grads", "inputs"]


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("nginx", path="/usr/sbin:/usr/bin:/usr/local/bin"), reason="needs nginx")
def test_replicas_share_a_store_and_lose_no_request(start, tmp_path):
    servers = [start(), start()]
    one, other = (server.client() for server in servers)
    for factor in 2, 3:
        one.put_graph("model", scaled(factor))
        assert other.graph("model")(data=[1]) == [factor]
    one.delete_graph("model")
    with pytest.raises(opserve.NotFound):
        other.graph("model")(data=[1])

    stop, answers = threading.Event(), []
    with nginx(tmp_path, *servers) as front, Client(front.url) as client, ThreadPoolExecutor() as pool:
        model = client.put_graph("model", scaled(2))

        def load():
            for value in range(100_000):
                if stop.is_set():
                    break
                answers.append(np.array_equal(model(data=[value]), [2 * value]))

        loads = [pool.submit(load) for _ in range(3)]
        try:
            for index, how in (0, "kill"), (1, "terminate"), (0, "terminate"):
                wait_for(lambda enough=len(answers) + 100: len(answers) > enough)  # noqa: B008
                getattr(servers[index].process, how)()
                servers[index].process.wait(20)
                servers[index] = start(port=servers[index].port)
                wait_for(lambda index=index: servers[index].metric('requests_total{route="forward_graph"'))
        finally:
            stop.set()
        assert [future.result() for future in loads] == [None] * 3 and all(answers)
