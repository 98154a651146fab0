"""Deaths in the middle of a transfer, and a destination with no room."""

import gc
import os
import signal

import pytest
import ray
from helpers import MIB, eventually, is_running, paused
from nodes import run
from probes import SIZE, check_pattern, count_transfers, make, pattern, stalled

import bufsrv
from bufsrv._ray.cluster import find_agent
from bufsrv.ray import connect, fetch, share


def test_a_worker_killed_in_mid_fetch_costs_the_others_nothing(nodes, device):
    ref, victim, sent = make(device), nodes.there.new_worker(), count_transfers(nodes.here)
    pid = run(victim, os.getpid)
    with stalled(nodes.there) as waiting:
        victim.run.remote(check_pattern, ref)
        eventually(waiting)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(bufsrv.Timeout, match="the transfer goes on"):
            nodes.there.run(lambda ref: fetch(ref, timeout=0.1), ref)
    assert (nodes.there.run(check_pattern, ref), sent()) == (device, 1)


def test_a_ref_that_goes_in_mid_transfer_leaves_nothing(nodes):
    ref = nodes.there.run(make)
    with stalled(nodes.here) as waiting:
        with pytest.raises(bufsrv.Timeout):
            fetch(ref, timeout=0)
        eventually(waiting)
        del ref
        eventually(lambda: not nodes.there.in_agent(lambda agent: [*agent._items]))


def test_the_source_nodes_death_ends_its_transfers_and_frees_its_copies(nodes, device):
    source = nodes.add()
    done, moving = source.run(make, device, MIB), source.run(make, device)
    view = fetch(done)
    with stalled(nodes.there) as waiting:
        result = nodes.there.worker().run.remote(check_pattern, moving)
        eventually(waiting)
        nodes.kill(source)
    with pytest.raises(bufsrv.Unavailable, match=f"node {source.id} is lost"):
        ray.get(result, timeout=60)
    eventually(lambda: nodes.there.used_bytes() == 0)
    assert (view.numpy() == pattern(MIB)).all()
    del view
    eventually(lambda: nodes.here.used_bytes() == 0)
    for ref in (done, moving):
        with pytest.raises(bufsrv.Unavailable, match="is lost"):
            nodes.there.run(check_pattern, ref)


def test_a_full_destination_says_so_and_succeeds_once_there_is_room(nodes, serve, device):
    server, client = serve(memory_limit="80MiB")
    small = nodes.add(BUFSRV_ADDRESS=server.address)
    try:
        assert small.address == server.address
        client.empty(SIZE, "uint8", device).publish("hog")
        ref = make(device)
        with pytest.raises(bufsrv.OutOfMemory, match="Largest names: 'hog'"):
            small.run(check_pattern, ref)
        assert client.stats().buffers == 1
        client.delete("hog")
        assert small.run(check_pattern, ref) == device
    finally:
        nodes.kill(small)
    eventually(lambda: client.stats().buffers == 0)  # That daemon is not the node's to end.


def test_a_destinations_agent_restarts_however_slowly_and_the_fetch_goes_on(nodes):
    ref, pid, daemon = make(), nodes.there.agent_pid(), nodes.there.daemon_pid()
    with stalled(nodes.there) as waiting:
        result = nodes.there.worker().run.remote(check_pattern, ref)
        eventually(waiting)
        with paused(daemon):  # The next agent waits for its answer.
            os.kill(pid, signal.SIGKILL)
            assert ray.wait([result], timeout=6)[0] == []
        assert ray.get(result, timeout=60) == "cpu"


def test_a_killed_agent_leaves_the_daemon_to_the_next_and_that_ends_with_the_node(nodes):
    node = nodes.add()
    ref, client, daemon = node.run(make, "cpu", MIB), node.client(), node.daemon_pid()
    client.put([7], "kept", device="cpu")
    os.kill(node.agent_pid(), signal.SIGKILL)
    eventually(lambda: client.stats().buffers == 1)
    with pytest.raises((bufsrv.Unavailable, bufsrv.NotFound)):
        fetch(ref)
    assert node.run(lambda: connect().get("kept").numpy().item()) == 7
    assert node.daemon_pid() == daemon
    nodes.kill(node)
    eventually(lambda: not is_running(daemon))


def test_a_share_that_fails_leaves_no_reference_behind(nodes, client):
    node = nodes.add(BUFSRV_RAY_MOVER="rdma")
    address = client.address

    def try_to_share():
        with pytest.raises(bufsrv.InvalidArgument, match="BUFSRV_RAY_MOVER must be"):
            share(bufsrv.connect(address).put([1], device="cpu"))
        gc.collect()

    try:
        node.run(try_to_share)
        eventually(lambda: client.stats().buffers == 0)  # while the worker lives
    finally:
        nodes.kill(node)


def test_a_reply_that_nobody_opens_keeps_nothing(nodes):
    ref = make(size=MIB)
    key, home, _, place = ref._where
    assert nodes.there.address  # which has started the agent
    for _ in range(2):  # The first makes the copy.
        assert ray.get(find_agent(nodes.there.id).fetch.remote(key, home, place))
    assert nodes.there.used_bytes() == MIB
    del ref
    eventually(lambda: nodes.there.used_bytes() == 0)


def test_nodes_of_different_versions_say_so(nodes):
    def pretend(version):
        nodes.there.in_agent(lambda _: setattr(bufsrv._core, "version", version))

    ref, ours = nodes.there.run(make, "cpu", MIB), bufsrv.__version__
    pretend("9.9")
    try:
        with pytest.raises(bufsrv.Unavailable, match=f"runs bufsrv 9.9, .* runs {ours}; install"):
            fetch(ref)
    finally:
        pretend(ours)
    assert check_pattern(ref) == "cpu"


def kill_daemon(node):
    pid = node.daemon_pid()
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))


def test_a_copy_comes_again_after_its_daemon_has_crashed(nodes):
    ref, sent = make(size=MIB), count_transfers(nodes.here)
    nodes.there.run(check_pattern, ref)
    kill_daemon(nodes.there)
    assert (nodes.there.run(check_pattern, ref), sent()) == ("cpu", 2)


def test_data_that_was_read_after_its_daemons_crash_is_not_delivered(nodes):
    ref = make()
    durable = share(connect().put(pattern(MIB), "kept", device="cpu", durable=True))
    with stalled(nodes.there) as waiting:
        result = nodes.there.worker().run.remote(check_pattern, ref)
        eventually(waiting)
        kill_daemon(nodes.here)
    with pytest.raises(bufsrv.Unavailable, match="has stopped since the data was shared"):
        ray.get(result, timeout=60)
    with pytest.raises(bufsrv.Unavailable, match="has stopped since the data was shared"):
        fetch(ref)
    assert nodes.there.run(check_pattern, durable) == "cpu"
    connect().delete("kept")


def test_the_next_call_replaces_an_agent_that_was_killed_for_good(nodes):
    old = nodes.there.run(make, "cpu", MIB)
    fetch(old)
    assert ray.get(old._own_token)
    ray.kill(find_agent(nodes.there.id))
    eventually(lambda: nodes.here.used_bytes() == 0)
    new = nodes.there.run(make, "cpu", MIB)
    assert check_pattern(new) == "cpu"
    assert ray.get(new._own_token)  # from the new agent
    with pytest.raises(bufsrv.NotFound, match="its agent was killed"):
        fetch(old)
