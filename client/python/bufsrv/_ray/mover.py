"""Moves an array's bytes from one node's agent to another's."""

from __future__ import annotations

import asyncio
import math
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Protocol

import numpy

from bufsrv import _local
from bufsrv._array import Array

# Calls answer() of the source's mover. Ray carries the arguments and the result.
Peer = Callable[..., Awaitable[Any]]
Index = tuple[int | slice, ...]


class Mover(Protocol):
    """Each agent has one. With RDMA, `answer` describes the memory and `pull` reads it."""

    async def pull(self, target: Array, peer: Peer) -> None:
        """On the destination: fills `target`, which has the source's shape and is in C order.

        After a failure, nothing writes to the memory unless it also holds it.
        """

    async def answer(self, source: Array, *message: Any) -> Any:
        """On the source, which may have any strides: replies to what `pull` passed to its peer."""


class ChunkMover:
    """Asks for chunks through Ray's calls, in several lanes at a time.

    A source does not hear when its reply has left. So a lane has a turn there from one request
    until its next message, and the number of turns bounds the source's memory.
    """

    CHUNK_BYTES = 8 << 20  # Ray passes up to 10 MiB in a reply.
    LANES = 6  # of a transfer
    TURNS = 12  # of a source, and of a destination, in all their transfers
    TURN_SECONDS = 10  # for a lane that has died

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

    async def pull(self, target: Array, peer: Peer) -> None:
        if target.nbytes == 0:
            return
        itemsize = target.nbytes // math.prod(target.shape)
        indices = split(target.shape, self.CHUNK_BYTES // itemsize)

        async def run(lane: bytes) -> None:
            asked = False
            try:
                for index in indices:
                    if asked and self._room.locked():
                        peer(lane, None)  # The lanes that have the room may need its turn.
                    async with self._room:
                        asked = True
                        part = _bytes_of(target[index])
                        await asyncio.to_thread(_local.copy, await peer(lane, index), part)
            finally:
                if asked:
                    peer(lane, None)

        lanes = [asyncio.create_task(run(uuid.uuid4().bytes)) for _ in range(self.LANES)]
        try:
            await asyncio.gather(*lanes)
        finally:
            for each in lanes:
                each.cancel()

    async def answer(self, source: Array, *message: Any) -> Any:
        lane, index = message
        self._end_turn(lane)
        if index is None:
            return None
        await self._turns.acquire()
        loop = asyncio.get_running_loop()
        self._expiries[lane] = loop.call_later(self.TURN_SECONDS, self._end_turn, lane)
        return await asyncio.to_thread(_pack, source[index])

    def _end_turn(self, lane: bytes) -> None:
        if (expiry := self._expiries.pop(lane, None)) is not None:
            expiry.cancel()
            self._turns.release()


def split(shape: tuple[int, ...], most: int) -> Iterator[Index]:
    """Indices of parts with at most `most` elements, which follow each other in C order."""
    if math.prod(shape) <= most:
        yield ()
    elif rows := most // math.prod(shape[1:]):
        yield from ((slice(row, row + rows),) for row in range(0, shape[0], rows))
    else:
        for row in range(shape[0]):
            yield from ((row, *rest) for rest in split(shape[1:], most))


def _bytes_of(dense: Array) -> Array:
    return dense.reshape(-1).view("uint8")


def _pack(chunk: Array) -> Any:
    if chunk.device == "cpu" and chunk._handle.contiguous:
        return _bytes_of(chunk).numpy()
    data = numpy.empty(chunk.nbytes, numpy.uint8)
    _local.copy(chunk, _local.view(data).view(chunk.dtype).reshape(chunk.shape))
    return data
