"""An array that is on its way between nodes, and the chunks in which it moves."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from bufsrv import _core
from bufsrv._array import Array
from bufsrv._buffer import Buffer

Index = tuple[int | slice, ...]


class Progress:
    """A number of bytes that only grows, and that tasks can wait for."""

    def __init__(self, count: int = 0) -> None:
        self.count = count
        self.grown_at = time.monotonic()
        self._grown = asyncio.Event()

    def advance(self, count: int) -> None:
        if count > self.count:
            self.count, self.grown_at = count, time.monotonic()
            self._grown.set()
            self._grown.clear()

    async def exceed(self, count: int) -> None:
        while self.count <= count:
            await self._grown.wait()


class Filled(Progress):
    """The bytes of a target that have arrived. `count` is those before the first gap."""

    def __init__(self) -> None:
        super().__init__()
        self._early: dict[int, int] = {}  # the ends of chunks that lie beyond a gap, by their start

    def add(self, start: int, nbytes: int) -> None:
        self._early[start] = start + nbytes
        while (end := self._early.pop(self.count, None)) is not None:
            self.advance(end)

    def gap(self, start: int, size: int) -> range:
        """Returns the first missing range at or after `start`, which must be a chunk's end."""
        start = max(start, self.count)
        while start in self._early:
            start = self._early[start]
        return range(start, min((at for at in self._early if at > start), default=size))


class Payload:
    """Holds a buffer, and gives movers its memory.

    A read-only buffer gets a second, writable mapping, since a network card registers only
    writable memory.
    """

    def __init__(self, buffer: Buffer) -> None:
        handle, start, size = _core.map_for_transfer(buffer._handle)
        self.array = Array._of(handle)
        self.allocation = start, size


class Chunk(NamedTuple):
    where: Index  # in the array
    start: int  # in bytes, in C order
    nbytes: int


class Chunks:
    """Splits a target's missing bytes into chunks, for the lanes of one pull from one source.

    `filled` lasts from one pull to the next. `offered` is how much the source has, from its start.
    `is_relayed` says that other nodes may take the data from the target.

    A paced chunk is sized to arrive in about QUICK_SECONDS, since a relay can pass on only whole
    chunks. Pacing costs more calls.
    """

    SMALLEST = 256 << 10
    QUICK_SECONDS = 0.04

    def __init__(
        self, target: Payload, filled: Filled, offered: Progress, *, is_relayed: bool = False
    ) -> None:
        self.target, self.is_relayed = target, is_relayed
        self._filled, self._offered = filled, offered
        self._taken = 0  # the end of the last chunk
        self._size = self.SMALLEST
        self._quickest = math.inf

    @property
    def must_wait(self) -> bool:
        """Whether take() would wait for the source."""
        gap = self._next_gap()
        return bool(gap) and self._offered.count <= gap.start

    async def take(self, most: int, *, is_paced: bool) -> Chunk | None:
        """The next chunk, of at most `most` bytes, once the source has it. None after the last."""
        array = self.target.array
        while self.must_wait:
            await self._offered.exceed(self._offered.count)
        if not (gap := self._next_gap()):
            return None
        itemsize = array.nbytes // math.prod(array.shape)
        if is_paced:
            most = min(most, self._size)
        most = min(most, len(gap), self._offered.count - gap.start)
        index, elements = part_at(array.shape, gap.start // itemsize, most // itemsize)
        chunk = Chunk(index, gap.start, elements * itemsize)
        self._taken = chunk.start + chunk.nbytes
        return chunk

    @contextlib.contextmanager
    def moving(self, chunk: Chunk) -> Iterator[None]:
        """Marks the chunk as arrived if the `with` block ends without an exception."""
        began = time.monotonic()
        yield
        self._pace(chunk.nbytes, time.monotonic() - began)
        self._filled.add(chunk.start, chunk.nbytes)

    def _next_gap(self) -> range:
        return self._filled.gap(self._taken, self.target.array.nbytes)

    def _pace(self, nbytes: int, seconds: float) -> None:
        self._quickest = min(self._quickest, seconds)
        quick = max(self.QUICK_SECONDS, 2 * self._quickest)  # A distant source needs more at once.
        if seconds < quick:
            self._size = max(self._size, 2 * nbytes)
        elif seconds > 2 * quick:
            self._size = max(self.SMALLEST, min(self._size, nbytes // 2))


def part_at(shape: tuple[int, ...], start: int, most: int) -> tuple[Index, int]:
    """An index of 1 to `most` elements that follow `start` others in C order, and their number."""
    if start == 0 and math.prod(shape) <= most:
        return (), math.prod(shape)
    step = math.prod(shape[1:])
    row, within = divmod(start, step)
    if within == 0 and step <= most:
        rows = min(most // step, shape[0] - row)
        return (slice(row, row + rows),), rows * step
    index, elements = part_at(shape[1:], within, most)
    return (row, *index), elements
