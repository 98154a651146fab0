"""Moves an array's bytes from one node's agent to another's.

A mover's pull() runs on the destination, and moves every chunk into a target that has the source's
shape, in C order. Its answer() runs on the source, and replies to what pull() passed to its peer.
After a failure, any thread that may still write to the target must hold the buffer.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

import numpy

from bufsrv import _local
from bufsrv._array import Array
from bufsrv._ray.chunks import Chunks, Index, Payload

# Calls answer() of the source's mover. Ray carries the arguments and the result.
Peer = Callable[..., Awaitable[Any]]


class MoverFailed(Exception):
    """The mover cannot move the data between these two nodes, though Ray's calls may."""


async def run_together(*work: Coroutine[None, None, None]) -> None:
    """Like asyncio.gather(), but a failure cancels the others, and waits for their end."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@contextlib.contextmanager
def collect_on_error() -> Iterator[None]:
    """Schedules garbage collections if the block raises.

    The traceback refers to views and may be in a cycle, which an idle process would never collect.
    """
    try:
        yield
    except BaseException:
        for delay in (0.1, 5):
            asyncio.get_running_loop().call_later(delay, gc.collect)
        raise


class ChunkMover:
    """Asks for chunks through Ray's calls, in several lanes. The source may have any strides.

    A lane is a task that asks for one chunk at a time. The source cannot tell when Ray has sent a
    reply and freed its bytes. So each request takes one of the source's TURNS, which the lane's
    next message gives back. That bounds the source's memory.
    """

    CHUNK_BYTES = 8 << 20  # Ray passes up to 10 MiB in a reply.
    LANES = 6  # of a transfer
    TURNS = 12  # of a source, and of a destination, in all their transfers
    TURN_SECONDS = 10  # after which the source takes back the turn of a silent lane

    # For the agent's process. Chunks then stay out of the object store, which frees lazily, and
    # reuse the pages of one heap.
    ENVIRONMENT = (
        ("RAY_max_direct_call_object_size", str(2 * CHUNK_BYTES)),
        ("MALLOC_ARENA_MAX", "1"),
        ("MALLOC_MMAP_THRESHOLD_", str(4 * CHUNK_BYTES)),
        ("MALLOC_TRIM_THRESHOLD_", str(16 * CHUNK_BYTES)),
    )

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(self.TURNS)
        self._room = asyncio.Semaphore(self.TURNS)
        self._expiries: dict[bytes, asyncio.TimerHandle] = {}  # by lane

    async def pull(self, chunks: Chunks, peer: Peer) -> None:
        async def run(lane: bytes) -> None:
            has_turn = False
            try:
                while True:
                    # Give the turn back before waiting, since another lane may need it.
                    if has_turn and chunks.must_wait:
                        peer(lane, None)
                        has_turn = False
                    # A relay can pass a chunk on only when all of it has come.
                    chunk = await chunks.take(self.CHUNK_BYTES, is_paced=chunks.is_relayed)
                    if chunk is None:
                        return
                    if has_turn and self._room.locked():
                        peer(lane, None)
                    async with self._room:
                        has_turn = True
                        part = _bytes_of(chunks.target.array[chunk.where])
                        with chunks.moving(chunk):
                            await asyncio.to_thread(
                                _local.copy, await peer(lane, chunk.where), part
                            )
            finally:
                if has_turn:
                    peer(lane, None)

        await run_together(*(run(uuid.uuid4().bytes) for _ in range(self.LANES)))

    async def answer(self, source: Payload, lane: bytes, index: Index | None) -> Any:
        self._end_turn(lane)
        if index is None:
            return None
        await self._turns.acquire()
        loop = asyncio.get_running_loop()
        self._expiries[lane] = loop.call_later(self.TURN_SECONDS, self._end_turn, lane)
        return await asyncio.to_thread(_pack, source.array[index])

    def _end_turn(self, lane: bytes) -> None:
        if (expiry := self._expiries.pop(lane, None)) is not None:
            expiry.cancel()
            self._turns.release()


def _bytes_of(dense: Array) -> Array:
    return dense.reshape(-1).view("uint8")


def _pack(chunk: Array) -> Any:
    if chunk.device == "cpu" and chunk._handle.contiguous:
        return _bytes_of(chunk).numpy()
    data = numpy.empty(chunk.nbytes, numpy.uint8)
    _local.copy(chunk, _local.view(data).view(chunk.dtype).reshape(chunk.shape))
    return data
