"""Moves chunks with NIXL, which uses RDMA where a node has it, and TCP elsewhere."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from bufsrv._ray.chunks import Chunks, Payload
from bufsrv._ray.mover import MoverFailed, Peer, collect_on_error, run_together
from bufsrv._ray.nixl_engine import Engine, Opening, load_nixl


class NixlMover:
    """The destination says where a chunk goes, and the source writes it there and then replies.

    Over TCP a write is quicker than a read, and the source knows when its memory is no longer in
    use. Only a reply of None tells the destination that the writing has ended. After any other
    outcome, the destination closes the engine that was written to.
    """

    CHUNK_BYTES = 32 << 20
    LANES = 4  # Over TCP, one thread at each end sets the pace of a lane.

    def __init__(self) -> None:
        """Raises Unavailable if NIXL is not installed."""
        nixl = load_nixl()
        self._inbound = _Engines([Engine(nixl) for _ in range(self.LANES)])
        self._outbound = _Engines([Engine(nixl) for _ in range(self.LANES)])

    async def pull(self, chunks: Chunks, peer: Peer) -> None:
        async def run(lane: int) -> None:
            # Always paced, or on a slow link a chunk would outlast Engine.WRITE_SECONDS.
            while (chunk := await chunks.take(self.CHUNK_BYTES, is_paced=True)) is not None:
                async with self._inbound.borrow(lane) as engine:
                    opening = await engine.open(chunks.target)
                    with chunks.moving(chunk):
                        failure = await peer(lane, tuple(opening), chunk.start, chunk.nbytes)
                        if failure is not None:
                            raise MoverFailed(failure)

        await run_together(*map(run, range(self.LANES)))

    async def answer(self, source: Payload, *message: Any) -> str | None:
        """The source must be in C order. Returns None once the chunk is there, or else why not."""
        lane, opening, start, nbytes = message
        try:
            with collect_on_error():
                async with self._outbound.borrow(lane) as engine:
                    await engine.write(source, Opening(*opening), start, nbytes)
        except MoverFailed as error:
            return str(error)
        return None

    def close(self) -> None:
        """Closes the engines that are not in use."""
        for engine in self._inbound.free + self._outbound.free:
            engine.close()


class _Engines:
    """Lends each engine for one chunk at a time, so that closing it harms no other transfer."""

    def __init__(self, engines: list[Engine]) -> None:
        self._all, self.free = engines, list(engines)
        self._turns = asyncio.Semaphore(len(engines))

    @contextlib.asynccontextmanager
    async def borrow(self, lane: int) -> AsyncIterator[Engine]:
        """Lends an engine, the lane's usual one if it is free. Closes it if the block raises."""
        async with self._turns:
            own = self._all[lane % len(self._all)]
            engine = own if own in self.free else self.free[0]
            self.free.remove(engine)
            try:
                yield engine
            except BaseException:
                await asyncio.shield(asyncio.wrap_future(engine.close()))
                raise
            finally:
                self.free.append(engine)
