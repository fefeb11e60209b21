import contextlib
import os
import tempfile

import hypothesis
import pytest

from opserve.operators.plugins import load_plugins
from opserve.program import verifier
from tests.servers import ROOT, Server

PLUGINS = [ROOT / "examples" / "plugins", ROOT / "tests" / "plugins"]
PLUGIN_FLAGS = [flag for folder in PLUGINS for flag in ("--plugin", folder)]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
load_plugins(map(str, PLUGINS))
verifier.after_transforms.append(verifier.verify)


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "doors(*names, slow=()): runs against each; see tests/service/conftest.py"
    )
    if not hasattr(config, "workerinput"):  # no run finds what another has left; its processes share one
        cache = tempfile.TemporaryDirectory(prefix="opserve-cache-", ignore_cleanup_errors=True)
        os.environ["OPSERVE_CACHE_DIR"] = cache.name
        config.add_cleanup(cache.cleanup)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server for the tests that leave it as they found it."""
    with Server(tmp_path_factory.mktemp("server"), *PLUGIN_FLAGS, "--workers", 1) as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as connection:
        yield connection


@pytest.fixture
def start(tmp_path):
    """Starts servers of a test's own, on one store."""
    with contextlib.ExitStack() as stack:

        def started(*flags, plugins=PLUGIN_FLAGS, **options):
            return stack.enter_context(Server(tmp_path, *plugins, "--threads", 1, *flags, **options))

        yield started
