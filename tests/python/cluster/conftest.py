"""A real Ray cluster on this machine: each node has a network namespace, a link and a daemon."""

import os

import pytest
from nodes import Nodes
from testbed import is_isolated

ISOLATED = is_isolated()


def pytest_runtest_setup(item):
    if not ISOLATED:
        refuse = pytest.fail if os.environ.get("CI") else pytest.skip
        refuse("Ray listens on every interface; run these under scripts/loopback-only")


@pytest.fixture(scope="session")
def running_nodes():
    nodes = Nodes()
    yield nodes
    nodes.testbed.close()


@pytest.fixture
def nodes(running_nodes):
    """The driver is on `here`. Afterwards, every node must have let go of everything."""
    yield running_nodes
    running_nodes.assert_all_freed()
