import os
import select
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from flower_base.cli.command import NO_TELEMETRY_ENV

os.environ.update(NO_TELEMETRY_ENV)  # Before any test imports Flower.

from sim.transports.processes import open_process_group

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# They run first and in this order, so that their waits overlap with CPU-bound tests, and all workers end together.
SLOW_PATHS = (
    "tests/test_node_failures.py",
    "tests/sim/transports/",
    "tests/dmlp/cli/",
    "tests/test_deployment.py",
    "tests/sim/",
    "tests/test_",
    "tests/onoc/cli/",
    "tests/dmlp/node/encrypted/",
    "tests/dmlp/",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(path) for path in SLOW_PATHS])


@pytest.fixture(scope="session")
def real_data():
    """The directory of published data sets."""
    if not (directory := os.environ.get("FLOWER_SIM_DATA")):
        pytest.skip("FLOWER_SIM_DATA is not set")
    return Path(directory)


@pytest.fixture
def group():
    """A group of child processes, without telemetry, that ends with the test."""
    with open_process_group() as children:
        yield children


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """A CA, and its certificate for a server on loopback."""
    from tests.support import create_certificates

    return create_certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def proxy(monkeypatch):
    """A socket on loopback that acts as a proxy, with no address exempt."""
    for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield SimpleNamespace(
            address=f"http://127.0.0.1:{server.getsockname()[1]}",
            called=lambda: bool(select.select([server], [], [], 0)[0]),
        )
