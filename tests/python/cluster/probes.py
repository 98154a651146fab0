"""Data that can be checked anywhere, and ways to watch or stall an agent's transfers."""

import asyncio
import contextlib

import numpy as np

from bufsrv._ray.movers import Movers
from bufsrv._ray.refs import connect, fetch, share

SIZE = 64 << 20


def pattern(nbytes):
    return np.arange(nbytes // 4, dtype=np.uint32)


def make(device="cpu", size=SIZE, readonly=False):
    return share(connect().put(pattern(size), device=device, readonly=readonly))


def arrival(ref):
    item = fetch(ref)
    return item.numpy(), item.name, item.version, item.metadata


def check_pattern(ref, device=None):
    buf = fetch(ref, device)
    assert np.array_equal(buf.numpy(), pattern(buf.nbytes))
    return buf.device


def chunks_sent(node):
    """Returns a function that lists what Ray's calls have taken from that node since.

    Each chunk is its offset in the source and its size.
    """

    def install(agent):
        mover, agent.sent = agent._movers.ray, []

        def answer(source, lane, index):
            if index is not None:
                chunk = source.array[index]
                agent.sent.append((chunk.ptr - source.array.ptr, chunk.nbytes))
            return type(mover).answer(mover, source, lane, index)

        mover.answer = answer

    node.in_agent(install)
    return lambda: node.in_agent(lambda agent: agent.sent)


def count_transfers(node):
    """Returns a function that says how many that node has begun to send since."""
    sent = chunks_sent(node)
    return lambda: sum(offset == 0 for offset, _ in sent())


@contextlib.contextmanager
def stalled(node, after=2):
    """That node takes a few chunks, and the rest wait for the block's end.

    The buffer's first chunk is among those few, even if other lanes overtake it. Gives a function
    that says whether any is waiting.
    """

    def install(agent):
        movers, agent.chunks = agent._movers, 1

        async def stall(reply):
            data = await reply
            agent.chunks += 1
            while agent.chunks > after and "pull" in vars(movers):
                await asyncio.sleep(0.005)
            return data

        def pull(remainder, node, by_ray, by_nixl):
            def slow_ray(lane, index):
                reply = by_ray(lane, index)
                is_later = any(getattr(at, "start", at) for at in index or ())
                return stall(reply) if is_later else reply

            def slow_nixl(lane, opening, start, nbytes):
                reply = by_nixl(lane, opening, start, nbytes)
                return stall(reply) if start else reply

            return type(movers).pull(movers, remainder, node, slow_ray, by_nixl and slow_nixl)

        movers.pull = pull

    node.in_agent(install)
    try:
        yield lambda: node.in_agent(lambda agent: agent.chunks > after)
    finally:
        node.in_agent(lambda agent: bool(vars(agent._movers).pop("pull", None)))


def filled(node):
    """How much that node has of the one read-only buffer that it is fetching."""
    return node.in_agent(
        lambda agent: sum(item.relay._filled.count for item in agent._items.values() if item.relay)
    )


def arrived(node):
    """The same, with the chunks that lie beyond a gap."""

    def total(agent):
        (filled,) = (item.relay._filled for item in agent._items.values() if item.relay)
        return filled.count + sum(end - start for start, end in filled._early.items())

    return node.in_agent(total)


@contextlib.contextmanager
def moving_by(mover, nodes):
    """As if they had been started with that BUFSRV_RAY_MOVER, which would take longer.

    Gives a function that returns the nodes from which NIXL has failed.
    """

    def choose(agent, mover):
        agent._movers.close_ports()
        agent._movers = Movers(mover == "nixl")

    for node in nodes:
        node.in_agent(lambda agent: choose(agent, mover))
    try:
        yield lambda: [
            source
            for node in nodes
            for source in node.in_agent(lambda a: [*a._movers._nixl_retry_at])
        ]
    finally:
        for node in nodes:
            node.in_agent(lambda agent: choose(agent, "ray"))
