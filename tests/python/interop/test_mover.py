"""The chunked mover of bufsrv.ray between two daemons, with plain calls in place of Ray's."""

import asyncio
import random

import numpy as np
from helpers import assert_same_bits, noise

from bufsrv._ray.mover import ChunkMover


class SmallMover(ChunkMover):
    CHUNK_BYTES = 256


class Network:
    """Notes the replies that a source has made, and that have yet to arrive."""

    def __init__(self, mover, source):
        self.mover, self.source = mover, source
        self.in_flight = self.most_in_flight = self.largest = 0
        self.calls = []

    def __call__(self, *message):
        self.calls.append(asyncio.create_task(self.carry(message)))
        return self.calls[-1]

    async def carry(self, message):
        if (reply := await self.mover.answer(self.source, *message)) is not None:
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
            self.largest = max(self.largest, reply.nbytes)
            await asyncio.sleep(0.002)
            self.in_flight -= 1
        return reply


def test_any_view_arrives_in_chunks_of_bounded_size(serve, device):
    (_, here), (_, there) = serve(), serve()
    rng, choose = np.random.default_rng(0), random.Random(0)

    async def move(source, target):
        network = Network(SmallMover(), source)
        await SmallMover().pull(target, network)
        await asyncio.gather(*network.calls)
        assert network.largest <= SmallMover.CHUNK_BYTES
        assert not network.mover._expiries

    for _ in range(40):
        shape = [choose.choice([0, 1, 2, 3, 5, 70]) for _ in range(choose.randrange(4))]
        dtype = choose.choice(["uint8", "float16", "int64"])
        array = noise(rng, tuple(shape), dtype)
        key = (*(slice(None, None, choose.choice([1, -1, 2])) for _ in shape), ...)
        axes = choose.sample(range(len(shape)), len(shape))
        source = here.put(array, device=device)[key].permute(axes)
        target = there.empty(source.shape, dtype, device)
        asyncio.run(move(source, target))
        assert_same_bits(target.numpy(), array[key].transpose(axes))


def test_many_destinations_take_turns_and_a_dead_one_gives_its_turns_back(client):
    source = client.put(np.arange(512), device="cpu")
    targets = [client.zeros(512, "int64", "cpu") for _ in range(30)]

    async def broadcast():
        network = Network(mover := SmallMover(), source)
        mover.TURN_SECONDS = 0.05
        for lane in range(mover.TURNS):
            await mover.answer(source, f"dead {lane}", (slice(0, 1),))
        del mover.TURN_SECONDS
        await asyncio.gather(*(SmallMover().pull(target, network) for target in targets))
        return network.most_in_flight

    assert 1 < asyncio.run(broadcast()) <= SmallMover.TURNS
    assert all(target.numpy().tolist() == list(range(512)) for target in targets)


def test_one_destinations_transfers_share_its_room_and_a_small_one_is_not_last(client):
    sources = [client.put(np.arange(size), device="cpu") for size in [8192] * 5 + [1]]
    ended = []

    async def gather():
        here, there = SmallMover(), SmallMover()
        here.TURN_SECONDS = 1000  # No turn is left to expire.

        async def move(source):
            target = client.empty(source.shape, "int64", "cpu")
            await there.pull(target, Network(here, source))
            ended.append(target.numpy().tolist())

        await asyncio.wait_for(asyncio.gather(*map(move, sources)), 60)

    asyncio.run(gather())
    assert ended == [[0], *[list(range(8192))] * 5]
