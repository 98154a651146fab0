"""A destination's side of one transfer: it pulls, from one source after another, and relays."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
import uuid
from typing import Any

from ray.exceptions import RayError

from bufsrv._errors import Unavailable
from bufsrv._ray.chunks import Chunks, Filled, Payload, Progress
from bufsrv._ray.copies import Description
from bufsrv._ray.mover import collect_on_error
from bufsrv._ray.movers import Movers


class Transfer:
    """Fills `target` with the data of `key`. Other nodes may read what it has so far.

    A read-only buffer has the same bytes at every source. So a new source sends only what is
    lacking, and a chunk that comes late from the previous source does no harm.
    """

    BEAT_SECONDS = 1.0  # the longest that a relay delays its answer to watch()
    STALL_SECONDS = 5.0  # without that answer, after which the relay counts as failed
    STUCK_SECONDS = 30.0  # for a relay that answers, but does not send its data

    def __init__(self, key: str, description: Description, target: Payload, movers: Movers) -> None:
        self.id = uuid.uuid4().hex
        self.target = target
        self.is_relayed: bool = description["readonly"]
        self._key, self._description, self._movers = key, description, movers
        self._filled = Filled()
        self._is_at_home = False

    async def run(self, here: str, node: str, home: Any) -> None:
        """Returns once the data is whole. `home` is the agent of the home node, `node`.

        Raises Ray's errors.
        """
        if not self.is_relayed:
            await self._pull_from_home(node, home)
            await home.confirm.remote(self._key)
            return
        is_whole = False
        try:
            while (relay := await home.route.remote(self._key, self.id, here)) is not None:
                with contextlib.suppress(RayError, asyncio.TimeoutError), collect_on_error():
                    await self._pull_from_relay(*relay)
                    break
            else:
                await self._pull_from_home(node, home)
            await home.confirm.remote(self._key)
            is_whole = True
        finally:
            home.end_route.remote(self._key, self.id, is_whole)

    async def watch(self, known: int) -> int:
        """Long poll for a downstream node: returns the bytes here, once they exceed `known`.

        After BEAT_SECONDS it answers anyway. It raises if the home node has stopped sending to this
        node, so that the caller tries another source.
        """
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._filled.exceed(known), self.BEAT_SECONDS)
        silence = time.monotonic() - self._filled.grown_at
        if self._is_at_home and silence > 2 * self.STALL_SECONDS:
            raise Unavailable("the relay is getting nothing from the home node")
        return self._filled.count

    async def _pull_from_home(self, node: str, home: Any) -> None:
        self._is_at_home, self._filled.grown_at = True, time.monotonic()
        await self._pull(node, home, None, Progress(self.target.array.nbytes))
        self._is_at_home = False

    async def _pull_from_relay(self, transfer: str, node: str, agent: Any) -> None:
        offered = Progress()
        pull = asyncio.create_task(self._pull(node, agent, transfer, offered))
        listen = asyncio.create_task(self._listen(agent, transfer, offered))
        try:
            await asyncio.wait([pull, listen], return_when=asyncio.FIRST_COMPLETED)
            await (pull if pull.done() else listen)
        finally:
            pull.cancel()
            listen.cancel()

    async def _listen(self, agent: Any, transfer: str, offered: Progress) -> None:
        """Keeps `offered` up to date, and ends only by raising, when the relay has failed."""
        owed_since = time.monotonic()
        while time.monotonic() - max(owed_since, self._filled.grown_at) < self.STUCK_SECONDS:
            beat = agent.watch.remote(self._key, transfer, offered.count)
            count = await asyncio.wait_for(beat, self.STALL_SECONDS)
            if offered.count <= self._filled.count:
                owed_since = time.monotonic()
            offered.advance(count)
        raise asyncio.TimeoutError

    async def _pull(self, node: str, agent: Any, transfer: str | None, offered: Progress) -> None:
        serve = functools.partial(agent.serve.remote, self._key, transfer)
        by_ray = functools.partial(serve, "ray")
        by_nixl = functools.partial(serve, "nixl") if self._description["nixl"] else None
        remainder = functools.partial(
            Chunks, self.target, self._filled, offered, is_relayed=self.is_relayed
        )
        await self._movers.pull(remainder, node, by_ray, by_nixl)
