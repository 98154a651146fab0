"""The NIXL mover, over UCX's TCP transport."""

import importlib.util
import os

import numpy as np
import psutil
import pytest
from helpers import MIB, eventually
from probes import check_pattern, count_transfers, make, moving_by, pattern

import bufsrv
from bufsrv._ray.movers import Movers
from bufsrv._ray.nixl_engine import Engine
from bufsrv._ray.nixl_mover import NixlMover
from bufsrv.ray import connect, fetch, share

SIZE = 8 * MIB


@pytest.fixture
def failures(nodes):
    with moving_by("nixl", [nodes.here, nodes.there]) as failures:
        yield failures


def registered(node):
    def look(agent):
        nixl = agent._movers.nixl
        engines = nixl._inbound._all + nixl._outbound._all
        return {size for engine in engines for _, size in list(engine._registered)}

    return node.in_agent(look)


def ports(node):
    connections = node.in_agent(lambda _: psutil.Process().net_connections("tcp"))
    return {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}


def test_it_moves_what_is_dense_and_registers_the_whole_allocation(nodes, failures, device):
    by_ray, before = count_transfers(nodes.here), ports(nodes.there)
    buf = connect().put(pattern(SIZE), device=device)
    refs = [share(buf[: SIZE // 8]), share(buf)]
    assert [nodes.there.run(check_pattern, ref) for ref in refs] == [device] * 2
    assert (by_ray(), failures(), registered(nodes.here)) == (0, [], {SIZE})
    assert ports(nodes.there) > before
    del refs[1]
    eventually(lambda: nodes.there.used_bytes() == SIZE // 2)
    assert registered(nodes.here) == {SIZE}
    del buf, refs
    eventually(lambda: nodes.here.used_bytes() == nodes.there.used_bytes() == 0)
    assert registered(nodes.here) == registered(nodes.there) == set()
    nodes.there.in_agent(lambda agent: agent._movers.rest())
    eventually(lambda: ports(nodes.there) == before)


def test_many_transfers_to_reused_addresses_leak_nothing_and_it_sleeps_between(
    nodes, failures, device
):
    agents = [psutil.Process(node.agent_pid()) for node in (nodes.here, nodes.there)]

    def descriptors_after(count):
        for value in range(count):
            ref = share(
                connect().put(np.full((2 + value % 7) * MIB, value, np.uint8), device=device)
            )
            assert nodes.there.run(lambda ref: set(fetch(ref).numpy()[::999]), ref) == {value}
        del ref
        eventually(lambda: nodes.here.used_bytes() == nodes.there.used_bytes() == 0)
        return sum(agent.num_fds() for agent in agents)

    settled = descriptors_after(5)
    assert descriptors_after(60) <= settled + 2 * NixlMover.LANES * Engine.MOST_DROPS
    assert max(agent.cpu_percent(0.5) for agent in agents) < 50
    assert failures() == []


def test_rays_calls_take_over_where_it_cannot_connect(nodes, failures, device):
    by_ray = count_transfers(nodes.here)
    nodes.there.in_agent(lambda _: os.environ.update(UCX_NET_DEVICES="lo"))
    try:
        for _ in range(2):
            assert nodes.there.run(check_pattern, make(device, SIZE)) == device
    finally:
        nodes.there.in_agent(lambda _: os.environ.update(UCX_NET_DEVICES="eth0"))
    assert (by_ray(), failures()) == (2, [nodes.here.id])


def test_nothing_lands_after_a_pull_has_been_given_up(client, spawn, device):
    code = f"""
        import asyncio
        from bufsrv._ray.chunks import Chunks, Filled, Payload, Progress
        from bufsrv._ray.nixl_mover import NixlMover

        async def main():
            here, there, connected, late = NixlMover(), NixlMover(), set(), []
            source = Payload(client.put(bytearray([7]) * {SIZE}, device={device!r}))
            target = client.zeros({SIZE}, "uint8", {device!r})
            filled, payload = Filled(), Payload(target)

            async def peer(*message):
                if message[0] not in connected:
                    connected.add(message[0])
                    return await there.answer(source, *message)
                late.append(message)
                await asyncio.Future()

            pull = asyncio.create_task(here.pull(Chunks(payload, filled, Progress({SIZE})), peer))
            while len(late) < here.LANES:
                await asyncio.sleep(0.01)
            pull.cancel()
            await asyncio.wait([pull])
            before = int(target.numpy().sum())
            replies = [await there.answer(source, *message) for message in late]
            send((before, int(target.numpy().sum()), all(replies)))

        asyncio.run(main())
    """
    child = spawn(client.address, code, env={"UCX_TLS": "tcp,cuda_copy", "UCX_NET_DEVICES": "lo"})
    before, after, all_failed = child.result()
    assert 7 * MIB <= before == after < 7 * SIZE
    assert all_failed


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(bufsrv.Unavailable, match=r"pip install 'bufsrv\[nixl\]'"):
        Movers(uses_nixl=True)
