"""A real Ray cluster on this machine, with a daemon for each node."""

import os

import psutil
import pytest
import ray
from nodes import Nodes


def pytest_runtest_setup(item):
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        refuse = pytest.fail if os.environ.get("CI") else pytest.skip
        refuse("Ray listens on every interface; run these under scripts/loopback-only")


@pytest.fixture(scope="session")
def running_nodes():
    nodes = Nodes()
    yield nodes
    ray.shutdown()
    nodes.cluster.shutdown()


@pytest.fixture
def nodes(running_nodes):
    """The driver is on `here`. Afterwards, every node must have let go of everything."""
    yield running_nodes
    running_nodes.assert_all_freed()
