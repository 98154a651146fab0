"""A read-only buffer on its way down a chain of nodes, over links that may be slow or cut."""

import contextlib
import os
import signal

import numpy as np
import pytest
import ray
from helpers import DTYPES, MIB, assert_same_bits, eventually, noise, paused
from probes import arrival, arrived, check_pattern, chunks_sent, filled, make, moving_by, stalled

import bufsrv
from bufsrv._ray import relays
from bufsrv._ray.transfer import Transfer
from bufsrv.ray import connect, fetch, share

SIZE = 24 * MIB


@pytest.fixture(scope="module")
def three(running_nodes):
    added = [running_nodes.add() for _ in range(3)]
    ray.get([node.worker().run.remote(lambda: connect().address) for node in added])
    for node in running_nodes.all:  # or these small buffers would go down a tree, after a quick one
        node.in_agent(lambda _: setattr(relays, "HOP_SECONDS", 0))
    yield added
    for node in added:
        if node in running_nodes.all:
            running_nodes.kill(node)


@pytest.fixture(params=["ray", "nixl"])
def nixl_failures(request, nodes, three):
    with moving_by(request.param, [nodes.here, *three]) as failures:
        yield failures


@contextlib.contextmanager
def limited(node, bits_per_second):
    node.host.limit(bits_per_second)
    try:
        yield
    finally:
        node.host.limit(None)


def start_chain(ref, chain):
    """Has each fetch, in that order, and returns once all have a part."""
    results = []
    for node in chain:
        results.append(node.worker().run.remote(check_pattern, ref))
        eventually(lambda node=node: filled(node) > 0)
    return results


def test_each_node_passes_it_on_while_it_receives_and_sends_it_once(
    nodes, three, nixl_failures, device
):
    ref, chain = make(device, SIZE, readonly=True), [nodes.here, *three]
    before = [node.host.traffic()[0] for node in chain]
    with stalled(three[0], after=8):
        results = start_chain(ref, three)
        eventually(lambda: len({filled(node) for node in three}) == 1)
        assert filled(three[0]) < SIZE
        assert ray.wait(results, timeout=0)[0] == []
        assert not any(
            node.in_agent(lambda a: any(i.copies for i in a._items.values())) for node in three
        )
    assert ray.get(results, timeout=60) == [device] * 3
    sent = [node.host.traffic()[0] - was for node, was in zip(chain, before, strict=True)]
    assert [round(each / SIZE) for each in sent] == [1, 1, 1, 0]
    assert nixl_failures() == []


@pytest.mark.parametrize(("readonly", "smallest"), [(True, MIB // 4), (False, 8 * MIB)])
def test_only_what_can_be_relayed_starts_in_small_chunks(nodes, readonly, smallest):
    sent = chunks_sent(nodes.here)
    assert nodes.there.run(check_pattern, make(size=SIZE, readonly=readonly)) == "cpu"
    sizes = [size for _, size in sorted(sent())]
    assert (sizes[:3], sum(sizes)) == ([smallest] * 3, SIZE)


def test_any_read_only_data_is_read_only_on_every_node(nodes, three, nixl_failures, device):
    def arrive(ref):
        item = fetch(ref)
        target = next(iter(item.values())) if isinstance(item, bufsrv.Bundle) else item
        with pytest.raises(bufsrv.InvalidArgument, match="read-only"):
            bufsrv.copy(target, target)
        assert item.readonly
        return arrival(ref)[0]

    def everywhere(stored):
        ref = share(stored)
        return ray.get([node.worker().run.remote(arrive, ref) for node in three], timeout=60)

    rng, client = np.random.default_rng(0), connect()
    arrays = {dtype: noise(rng, (301, 300), dtype) for dtype in reversed(DTYPES)}
    arrays |= {"a tie": arrays["int8"], "empty": np.zeros((0, 2)), "scalar": np.array(2.5)}
    for values in everywhere(client.put(arrays, device=device, readonly=True)):
        assert list(values) == list(arrays)
        for key, array in arrays.items():
            assert_same_bits(values[key], array)
    array = noise(rng, (3, 1100, 1001), "float32")
    whole = client.put(array, device=device, readonly=True)
    for key in np.s_[1:, ::-1, ::2], np.s_[1:], np.s_[:0]:
        for values in everywhere(whole[key]):
            assert_same_bits(values, array[key])
    assert nixl_failures() == []


@contextlib.contextmanager
def killed(relay, home):
    os.kill(relay.agent_pid(), signal.SIGKILL)
    yield
    assert relay.run(lambda: connect().address)


FAULTS = {
    "paused": lambda relay, home: paused(relay.agent_pid()),
    "unplugged": lambda relay, home: relay.host.unplugged(),
    "cut off from the home node": lambda relay, home: relay.host.cut_off_from(home.host),
    "killed": killed,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_those_below_a_relay_go_on_without_it(nodes, three, nixl_failures, fault):
    # The home node is not the head, so a relay that is cut off from it still reaches Ray.
    home, relay, last = three
    chain = [relay, last, nodes.here]

    def allow(seconds):
        for node in chain:
            node.in_agent(lambda _: setattr(Transfer, "BEAT_SECONDS", 0.2))
            node.in_agent(lambda _: setattr(Transfer, "STALL_SECONDS", seconds))

    ref, before = home.run(make, "cpu", SIZE, True), last.host.traffic()[1]
    with limited(relay, 40e6):
        allow(30)
        with stalled(relay, after=8):  # for NIXL, which may take seconds to start
            results = start_chain(ref, chain)
        was = filled(relay)
        eventually(lambda: filled(relay) > was)
        allow(1.5)
        eventually(lambda: arrived(last) > SIZE // 2)
        assert arrived(last) < SIZE
        with FAULTS[fault](relay, home):
            assert ray.get(results[1:], timeout=60) == ["cpu"] * 2
            relay.host.limit(None)
    assert ray.get(results[0], timeout=60) == "cpu"
    assert last.host.traffic()[1] - before < 1.5 * SIZE  # which a new start would exceed
    allow(5)


def test_a_node_that_comes_late_takes_a_whole_copy_that_is_free(nodes, three):
    ref = make(size=SIZE, readonly=True)
    three[0].run(check_pattern, ref)
    before = three[0].host.traffic()[0]
    with limited(nodes.here, 40e6):
        results = start_chain(ref, three[1:2])
        assert three[2].run(check_pattern, ref) == "cpu"
    assert round((three[0].host.traffic()[0] - before) / SIZE) == 1
    assert ray.get(results, timeout=60) == ["cpu"]


def test_a_relays_node_dies(nodes, three):
    """Last, since it takes a node away."""
    ref = make(size=SIZE, readonly=True)
    three[1].host.limit(40e6)
    results = start_chain(ref, three)
    assert filled(three[2]) < SIZE
    nodes.kill(three[1])
    assert ray.get(results[::2], timeout=60) == ["cpu"] * 2
