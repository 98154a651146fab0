"""The chunked mover of bufsrv.ray between two daemons, with plain calls in place of Ray's."""

import asyncio
import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same_bits, noise

from bufsrv._ray.chunks import Chunks, Filled, Payload, Progress
from bufsrv._ray.mover import ChunkMover


class SmallMover(ChunkMover):
    CHUNK_BYTES = 256


def all_of(target):
    return Chunks(Payload(target), Filled(), Progress(target.nbytes))


class Network:
    """Notes the replies that a source has made, and that have yet to arrive."""

    def __init__(self, mover, source):
        self.mover, self.source = mover, Payload(source)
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
        await SmallMover().pull(all_of(target), network)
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
            await mover.answer(network.source, f"dead {lane}", (slice(0, 1),))
        del mover.TURN_SECONDS
        await asyncio.gather(*(SmallMover().pull(all_of(target), network) for target in targets))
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
            await there.pull(all_of(target), Network(here, source))
            ended.append(target.numpy().tolist())

        await asyncio.wait_for(asyncio.gather(*map(move, sources)), 60)

    asyncio.run(gather())
    assert ended == [[0], *[list(range(8192))] * 5]


@pytest.mark.parametrize("seed", range(10))
def test_a_pull_goes_on_where_the_last_stopped_and_takes_only_what_is_offered(client, seed):
    choose = random.Random(seed)
    shape = tuple(choose.choice([1, 3, 11, 23]) for _ in range(3))
    array = noise(np.random.default_rng(seed), shape, choose.choice(["uint8", "complex128"]))
    source = client.put(array, device="cpu")
    target = client.zeros(shape, source.dtype, "cpu")
    filled, mover, added = Filled(), SmallMover(), []

    def add(start, nbytes):
        added.extend(range(start, start + nbytes))
        Filled.add(filled, start, nbytes)

    filled.add = add

    async def attempt():
        offered, network = Progress(), Network(mover, source)

        async def unreliable(lane, index):
            end = source[index].ptr - source.ptr + source[index].nbytes
            assert before <= source[index].ptr - source.ptr < end <= offered.count
            await asyncio.sleep(choose.random() / 1000)
            if choose.random() < 0.05:
                raise ConnectionError
            return await network(lane, index)

        def peer(lane, index):
            return network(lane, index) if index is None else unreliable(lane, index)

        before = filled.count
        chunks = Chunks(Payload(target), filled, offered, is_relayed=True)
        pull = asyncio.create_task(SmallMover().pull(chunks, peer))
        while not pull.done():
            step = array.itemsize * choose.randrange(200)
            offered.advance(min(array.nbytes, max(offered.count, before - step) + step))
            await asyncio.sleep(0.001)
        assert target.numpy().tobytes()[: filled.count] == array.tobytes()[: filled.count]
        with contextlib.suppress(ConnectionError):
            await pull

    async def move():
        mover.TURN_SECONDS = 0.05
        while filled.count < array.nbytes:
            await attempt()

    asyncio.run(move())
    assert_same_bits(target.numpy(), array)
    assert sorted(added) == list(range(array.nbytes))  # Nothing came twice.


def test_what_came_after_a_chunk_that_failed_does_not_come_again(client):
    source, target = client.put(np.arange(640), device="cpu"), client.zeros(640, "int64", "cpu")
    filled, network, asked = Filled(), Network(SmallMover(), source), []

    async def lose_the_second(lane, index):
        if index != (slice(32, 64),):
            return await network(lane, index)
        while filled.gap(512, source.nbytes):
            await asyncio.sleep(0.001)
        raise ConnectionError

    def pull(carry):
        def peer(lane, index):
            asked.append(index)
            return (network if index is None else carry)(lane, index)

        return SmallMover().pull(Chunks(Payload(target), filled, Progress(source.nbytes)), peer)

    async def move():
        with pytest.raises(ConnectionError):
            await pull(lose_the_second)
        assert filled.count <= 256
        asked.clear()
        await pull(network)

    asyncio.run(move())
    assert (slice(32, 64),) in asked
    assert all(index is None or index[0].stop <= 64 for index in asked)
    assert (filled.count, target.numpy().tolist()) == (source.nbytes, list(range(640)))


def test_threads_map_one_read_only_buffer_at_once(client, device):
    buf = client.put(np.arange(3), device=device, readonly=True)
    with ThreadPoolExecutor(4) as threads:
        lasts = threads.map(lambda _: Payload(buf).array.numpy()[-1], range(400), timeout=60)
        assert set(lasts) == {2}
