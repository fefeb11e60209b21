"""The mark `doors` names what a test runs against: `opserve serve`, or `create_app()` under uvicorn."""

import functools

import pytest

import opserve
from tests.conftest import PLUGIN_FLAGS
from tests.servers import DOORS, Server


def pytest_generate_tests(metafunc):
    if (mark := metafunc.definition.get_closest_marker("doors")) and "door" in metafunc.fixturenames:
        slow = [pytest.param(name, marks=pytest.mark.slow) for name in mark.kwargs.get("slow", ())]
        metafunc.parametrize("door", [*mark.args, *slow])


@pytest.fixture
def door():
    return "serve"


@pytest.fixture(scope="session")
def app_server(tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("app"), *PLUGIN_FLAGS, "--workers", 1, command=DOORS["app"]
    ) as running:
        yield running


@pytest.fixture
def server(server, door, request):
    return request.getfixturevalue("app_server") if door == "app" else server


@pytest.fixture
def start(start, door):
    return functools.partial(start, command=DOORS[door])


@pytest.fixture(params=["served", "compiled"])
def ops(request):
    """As `client.op`."""
    if request.param == "served":
        return request.getfixturevalue("client").op
    return lambda name, **kwargs: opserve.compile(opserve.get_op(name), threads=1, kwargs=kwargs)


@pytest.fixture(params=["served", "compiled"])
def models(request):
    """Makes a graph callable, stored or compiled."""
    if request.param == "compiled":
        yield lambda graph: opserve.compile(graph, threads=1)
        return
    client, stored = request.getfixturevalue("client"), []
    yield lambda graph: stored.append(client.put_graph(f"derivable{len(stored)}", graph)) or stored[-1]
    for model in stored:
        client.delete_graph(model.name)
