"""Users are told whether a traced function is compiled, and its gradient is checked either way."""

import asyncio
import json
import subprocess
import sys

import numpy as np
import pytest

import opserve
from opserve.base.errors import InvalidInput
from opserve.testing import Tier, check_op, tier_of
from opserve_client import AsyncClient
from tests.servers import Server

PLUGIN = """
import numpy as np
import opserve

WEIGHTS = np.ones((7, 2))

@opserve.op(trace=True)
def whole(x, y):
    return np.sin(x) * y

@opserve.op(trace=True)
def wordy(x):
    return np.sin(x) * len(str(x.max() > 0))

@opserve.op(trace=True)
def depends(x):
    return x * len(str(x.max())) if x.dtype.kind == "i" or len(x) > 50 else x

@opserve.op(trace=True)
def dense(x):
    return x @ WEIGHTS

@opserve.op
def untraced(x):
    return x * len(str(x.max() > 0))
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    (path := tmp_path_factory.mktemp("tiers") / "tiered.py").write_text(PLUGIN)
    return path


@pytest.fixture(scope="module")
def server(plugin):
    with Server(plugin.parent, "--plugin", plugin, "--workers", 1) as running:
        yield running


def test_describe_tells_the_tier_and_the_line(client):
    whole, wordy = client.op("whole").describe(), client.op("wordy").describe()
    assert (whole.compiled, whole.reason, wordy.compiled) == (True, None, False)
    assert "tiered.py:13 in wordy, `return np.sin(x) * len(str(x.max() > 0))`" in wordy.reason
    for name in "untraced", "relu":
        described = client.op(name).describe(shapes=[(2,)])
        assert described.compiled is described.reason is None


def test_describe_takes_shapes_and_dtypes(client):
    describe = client.op("depends").describe
    assert describe().compiled and describe(shapes=[("N", None)]).compiled
    assert describe(shapes=[(60,)]).compiled is describe(dtypes=["int32"]).compiled is False
    assert client.op("dense").describe().compiled is None  # no guess fits
    assert client.op("dense").describe(shapes=[("N", "K")]).compiled
    with pytest.raises(InvalidInput, match="none for the input 'y'"):
        client.op("whole").describe(shapes=[(2,)])


def test_the_async_client_describes_too(server):
    async def ask():
        async with AsyncClient(server.url) as client:
            return await client.op("depends").describe(shapes=[(2,)], dtypes=[np.int64])

    assert asyncio.run(ask()).compiled is False


def command(*arguments):
    line = [sys.executable, "-m", "opserve_service", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=True, timeout=60).stdout


def test_the_command_line_tells_the_tier(plugin, server):
    names = ["--op=whole", "--op=wordy", "--op=untraced"]
    whole, wordy, untraced = json.loads(command("check", plugin, "--json", *names))
    assert whole["compiled"] and whole["detail"].startswith("gradients agree; compiled")
    assert not wordy["compiled"] and wordy["detail"].startswith("gradients agree; runs by value: ")
    assert "tiered.py:13" in wordy["reason"]
    assert "compiled" not in untraced and "could be traced" not in untraced["detail"]
    assert "runs by value: " in command("ops", "wordy", "--plugin", plugin)
    assert "tiered.py:13" in command("ops", "wordy", "--url", server.url)


@pytest.mark.parametrize("is_compiled", [True, False])
def test_check_op_compares_the_gradient_with_differences(is_compiled):
    def operator(name, function):
        def scaled(x):
            return function(x) * (1 if is_compiled else len(str(x.max() > 0)))

        return opserve.op(trace=True, name=f"{name}_{is_compiled}")(scaled)

    x = np.array([0.3, 0.7])
    tier = check_op(smooth := operator("smooth", np.sin), x)
    assert tier == tier_of(smooth, x) and (tier == Tier(True)) == is_compiled
    with pytest.raises(AssertionError, match="finite differences"):
        check_op(operator("stairs", lambda x: np.round(x, 9)), x)
    assert check_op("relu", x) is None
