"""Data that can be checked anywhere, and ways to watch or hold up an agent's transfers."""

import asyncio
import contextlib

import numpy as np

from bufsrv._ray.refs import connect, fetch, share

SIZE = 64 << 20  # eight chunks


def pattern(nbytes):
    return np.arange(nbytes // 4, dtype=np.uint32)


def make(device="cpu", size=SIZE):
    return share(connect().put(pattern(size), device=device))


def arrival(ref):
    item = fetch(ref)
    return item.numpy(), item.name, item.version, item.metadata


def check_pattern(ref, device=None):
    buf = fetch(ref, device)
    assert np.array_equal(buf.numpy(), pattern(buf.nbytes))
    return buf.device


def count_transfers(node):
    """Returns a function that says how many that node has begun to send since."""

    def install(agent):
        mover, agent.sent = agent._mover, []

        def answer(source, lane, index):
            if index is not None and not any(getattr(each, "start", each) for each in index):
                agent.sent.append(1)
            return type(mover).answer(mover, source, lane, index)

        mover.answer = answer

    node.in_agent(install)
    return lambda: node.in_agent(lambda agent: len(agent.sent))


@contextlib.contextmanager
def stalled(node):
    """That node takes two chunks, and the rest wait for the block's end.

    Gives a function that says whether any is waiting.
    """

    def install(agent):
        mover, agent.chunks = agent._mover, 0

        async def hold_up(reply):
            data = await reply
            agent.chunks += 1
            while agent.chunks > 2 and "pull" in vars(mover):
                await asyncio.sleep(0.005)
            return data

        def pull(target, peer):
            def slow_peer(lane, index):
                reply = peer(lane, index)
                return reply if index is None else hold_up(reply)

            return type(mover).pull(mover, target, slow_peer)

        mover.pull = pull

    node.in_agent(install)
    try:
        yield lambda: node.in_agent(lambda agent: agent.chunks > 2)
    finally:
        node.in_agent(lambda agent: bool(vars(agent._mover).pop("pull", None)))
