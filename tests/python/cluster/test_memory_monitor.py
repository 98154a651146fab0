"""Ray's real memory monitor, on a node whose threshold is a little above the memory in use."""

import os
import sys
import time

import pytest
import ray
from helpers import MIB, eventually, is_running
from nodes import run
from probes import check_pattern, make

import bufsrv
from bufsrv._ray.refs import connect, fetch

HEADROOM = 3 << 30  # for the node's own processes, and for whatever else the machine runs


def hog():
    """Takes memory until Ray kills it."""
    sys.taken = []
    for _ in range(2 * HEADROOM // (64 * MIB)):
        sys.taken.append(b"x" * (64 * MIB))
        time.sleep(0.02)
    time.sleep(30)


def memory_in_use():
    """The bytes in use and the limit, as Ray counts them: in a container, those of its cgroup."""
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_used_memory

    return get_used_memory(), get_system_memory()


@pytest.fixture
def node(nodes):
    used, total = memory_in_use()
    if used + 2 * HEADROOM > 0.9 * total:
        pytest.skip("needs 6 GiB of free memory")
    node = nodes.add(
        RAY_memory_usage_threshold=str((used + HEADROOM) / total),
        # Ray kills until it is this far below the threshold. The default grows with the machine.
        RAY_max_kill_memory_buffer_bytes=str(256 * MIB),
    )
    yield node
    nodes.kill(node)


def test_it_kills_a_newer_actor_and_spares_the_agent(node):
    ref, agent = node.run(make, "cpu", MIB), node.agent_pid()
    with pytest.raises(ray.exceptions.OutOfMemoryError):
        run(node.new_worker(), hog)
    assert node.agent_pid() == agent
    assert check_pattern(ref) == "cpu"


def test_names_and_clients_last_when_it_kills_the_agent_before_an_older_actor(node):
    older = node.new_worker()
    run(older, os.getpid)
    ref, client, agent = node.run(make, "cpu", MIB), node.client(), node.agent_pid()
    client.put([7], "kept", device="cpu")
    with pytest.raises(ray.exceptions.OutOfMemoryError):
        run(older, hog)
    eventually(lambda: not is_running(agent))  # Ray kills the newest first.
    assert client.get("kept").numpy() == 7
    # First with no agent on that node, and then with a new one.
    with pytest.raises(bufsrv.Unavailable, match="Ray's memory monitor"):
        fetch(ref)
    assert run(node.new_worker(), lambda: connect().get("kept").numpy().item()) == 7
    with pytest.raises(bufsrv.NotFound, match="Ray's memory monitor"):
        fetch(ref)
