"""An agent and its daemon leave a node that holds nothing, and come back for the next call."""

import contextlib
import os
import random
import socket
import sys
import time
from pathlib import Path

import pytest
import ray
from helpers import MIB, eventually, is_running
from nodes import in_agent
from probes import check_pattern, make
from ray.autoscaler.v2.sdk import get_cluster_resource_state

import bufsrv
from bufsrv._ray import cluster, idle
from bufsrv._ray.daemon import NodeDaemon
from bufsrv._ray.refs import connect, fetch, share
from bufsrv._ray.settings import Settings


@pytest.fixture(scope="module")
def node(running_nodes):
    """It has no actor of the tests', and is not among the nodes that they keep busy."""
    node = running_nodes.add(BUFSRV_RAY_IDLE_SECONDS="1", BUFSRV_RAY_MOVER="nixl")
    running_nodes.all.remove(node)
    yield node
    node.host.kill()


def task(node, function, *arguments):
    remote = ray.remote(lambda *given: function(*given)).options(max_retries=0, **node.placed)
    return ray.get(remote.remote(*arguments), timeout=100)


def has_agent(node):
    return cluster.agent_name(node.id) in [
        actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)
    ]


def idle_for_the_autoscaler(node):
    state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
    return next(n.idle_duration_ms for n in state.node_states if n.node_id.hex() == node.id) > 0


def test_what_is_held_keeps_the_node_and_then_the_autoscaler_sees_it_idle(nodes, node):
    def stays():
        time.sleep(2)
        return in_agent(node, lambda _: os.getpid()) == agent and not idle_for_the_autoscaler(node)

    ref = make(size=2 * MIB)
    task(node, check_pattern, ref)  # The worker lives on, with the session that fetch has opened.
    agent = in_agent(node, lambda _: os.getpid())
    daemon = in_agent(node, lambda agent: agent._daemon._child.pid)
    assert in_agent(node, lambda agent: agent._movers.nixl is not None)
    assert stays()
    task(node, lambda: setattr(sys, "client", connect()))
    del ref
    assert stays()
    task(node, lambda: sys.client.put([1], "x", device="cpu").version and delattr(sys, "client"))
    assert stays()
    task(node, lambda: connect().delete("x"))
    eventually(lambda: not (is_running(agent) or is_running(daemon) or has_agent(node)))
    eventually(lambda: idle_for_the_autoscaler(node))


def test_calls_that_come_just_as_it_leaves_lose_nothing(nodes, node):
    def leave_slowly(agent):
        """The call then comes after the choice to leave, and before the agent's end."""
        leave = idle._leave
        idle._leave = lambda: (marker.touch(), time.sleep(0.3), leave())

    def poll(ref):
        while True:
            with contextlib.suppress(bufsrv.Timeout):
                return fetch(ref, timeout=0.001).nbytes

    marker, theirs = cluster.node_folder() / "leaving", make(size=MIB)
    other = bufsrv.connect(nodes.here.address).put([3], "kept", device="cpu")
    calls = [
        lambda: fetch(task(node, lambda: share(connect().put([3], device="cpu")))).numpy() == 3,
        lambda: fetch(task(node, share, other)).numpy() == 3,
        lambda: task(node, poll, theirs) == MIB,
    ]
    task(node, lambda: connect().address)
    for call in calls:
        in_agent(node, leave_slowly)
        eventually(marker.exists)
        marker.unlink()
        assert call()
    connect().delete("kept")


@pytest.fixture
def raylet_socket(folder):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/raylet")
        listener.listen(1024)
        yield listener.getsockname()


def test_clients_that_come_just_as_the_daemon_leaves_lose_nothing(folder, raylet_socket):
    choose, daemon = random.Random(0), NodeDaemon(Path(folder), 0.03, raylet_socket)
    pids = set()
    for value in range(30):
        client = daemon.connect()
        client.put([value], "x", device="cpu")
        pids.add(daemon._child.pid)
        assert client.get("x").numpy() == value
        client.delete("x")
        del client
        daemon.disconnect()
        time.sleep(choose.uniform(0.02, 0.05))
    eventually(lambda: not daemon.is_ours_running())
    assert len(pids) > 1


@pytest.mark.parametrize(
    ("variable", "value"),
    [("MOVER", "rdma"), *(("IDLE_SECONDS", each) for each in ("0", "-1", "nan", "1m"))],
)
def test_a_bad_setting_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(f"BUFSRV_RAY_{variable}", value)
    with pytest.raises(bufsrv.InvalidArgument, match=f"BUFSRV_RAY_{variable} must be .*'{value}'"):
        Settings.read()
