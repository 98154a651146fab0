"""The actor that each node has. It runs the daemon, and holds that node's copies.

The origin of some data is the agent of the node where it was shared. It owns the tokens: objects
with no value, whose references Ray counts. When the last token goes, it has every copy dropped.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import os
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import ray

from bufsrv import _local
from bufsrv._errors import Error, NotFound, Unavailable
from bufsrv._ray import cluster, copies
from bufsrv._ray.copies import Copy, Description
from bufsrv._ray.daemon import NodeDaemon
from bufsrv._ray.mover import ChunkMover, Mover

_THREADS = 32


@dataclass
class _Item:
    """What this node has of one ref's data."""

    origin: str
    held: dict[str, Copy] = field(default_factory=dict)  # by place, the oldest first
    jobs: dict[str, asyncio.Task[bytes]] = field(default_factory=dict)  # making copies, by place
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # One job runs at a time.
    # At the origin alone.
    original: Copy | None = None
    tokens: int = 0
    destinations: dict[str, Any] = field(default_factory=dict)  # their agents, by node


def _gone() -> NotFound:
    return NotFound(
        "the data is gone: Ray counted no reference to its ref, or the agent of its node restarted"
    )


class Agent:
    """Its methods run on one event loop. Whatever may block goes to a thread."""

    async def __init__(self) -> None:  # type: ignore[misc]
        # Ray hides the GPUs from an actor that has reserved none.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        self._loop = asyncio.get_running_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        self._node = ray.get_runtime_context().get_node_id()
        self._items: dict[str, _Item] = {}
        self._origins: dict[str, Any] = {}  # the agents that we watch, by node
        self._background: set[asyncio.Task[None]] = set()
        self._mover: Mover = ChunkMover()
        folder = cluster.node_folder()
        self._directory = cluster.Directory(folder)
        self._directory.reset()
        self._daemon = NodeDaemon(folder)
        # After a restart, clients reconnect without a call. A failure shows again in address().
        with contextlib.suppress(Error):
            self._daemon.connect()

    # For this node's workers.

    async def address(self) -> str:
        return (await asyncio.to_thread(self._daemon.connect)).address

    async def adopt(self, key: str, reference: bytes) -> tuple[str, list[Any]]:
        """Becomes the origin, and returns this actor's id and a token."""
        original = await asyncio.to_thread(Copy, reference)
        token = await asyncio.to_thread(ray.put, None)
        self._items[key] = _Item(self._node, original=original)
        self._keep(key, original)
        return ray.get_runtime_context().get_actor_id(), self._count(key, token)

    async def fetch(self, key: str, origin: str, place: str) -> bytes:
        """Returns a reference to this node's copy. Callers that race share one job."""
        if key not in self._items and origin == self._node:
            raise _gone()
        item = self._items.setdefault(key, _Item(origin))
        if place not in item.jobs:
            item.jobs[place] = asyncio.create_task(self._provide(key, item, place))
        return await asyncio.shield(item.jobs[place])

    # At the origin, for any node.

    async def lease(self, key: str) -> list[Any]:
        """Another token, if the data is still there."""
        if (item := self._items.get(key)) is None:
            return []
        item.tokens += 1  # The others may go meanwhile.
        try:
            return self._count(key, await asyncio.to_thread(ray.put, None))
        finally:
            self._uncount(key)

    async def subscribe(self, key: str, node: str, agent: Any) -> Description:
        """Describes the data to `node`'s agent, and will tell that agent when to drop its copy."""
        original = await self._original(key)
        self._items[key].destinations[node] = agent
        return await asyncio.to_thread(original.describe)

    async def answer(self, key: str, *message: Any) -> Any:
        if key not in self._items or (original := self._items[key].original) is None:
            raise _gone()
        with self._tidying():
            return await self._mover.answer(original.payload, *message)

    async def confirm(self, key: str) -> None:
        """Raises if the original is gone, as after its daemon's death.

        A destination calls this after a transfer, since bytes read after that cannot be trusted.
        """
        await self._original(key)

    async def outlive(self) -> None:
        """Never returns, so the call fails when this process ends."""
        await asyncio.Future()

    # At a destination, for the origin.

    async def drop(self, key: str) -> None:
        self._drop(key)

    @contextlib.contextmanager
    def _tidying(self) -> Iterator[None]:
        """Schedules garbage collections if the block raises.

        The traceback holds views and may be in a cycle, which an idle process would never collect.
        """
        try:
            yield
        except BaseException:
            for delay in (0.1, 5):
                self._loop.call_later(delay, gc.collect)
            raise

    def _count(self, key: str, token: Any) -> list[Any]:
        self._items[key].tokens += 1
        # Ray has no public way to learn that an object's last reference has gone.
        ray._private.worker.global_worker.core_worker.add_object_out_of_scope_callback(
            token, lambda _: self._loop.call_soon_threadsafe(self._uncount, key)
        )
        return [token]  # in a list, so that Ray passes the reference and not its value

    def _uncount(self, key: str) -> None:
        self._items[key].tokens -= 1
        if self._items[key].tokens == 0:
            self._drop(key)

    def _keep(self, key: str, copy: Copy) -> None:
        self._items[key].held[copy.place] = copy
        self._directory.add(key, copy.place, copy.reference)

    def _drop(self, key: str) -> None:
        if (item := self._items.pop(key, None)) is None:
            return
        for place in item.held:
            self._directory.remove(key, place)
        item.held.clear()
        item.original = None
        for agent in item.destinations.values():
            agent.drop.options(max_task_retries=-1).remote(key)

    async def _original(self, key: str) -> Copy:
        original = self._items[key].original if key in self._items else None
        if original is not None and not await asyncio.to_thread(original.is_intact):
            raise Unavailable(
                f"the daemon on the Ray node {self._node} has stopped since the data was shared"
                " there; share it again"
            )
        if original is None or key not in self._items:
            raise _gone()
        return original

    async def _provide(self, key: str, item: _Item, place: str) -> bytes:
        try:
            async with item.lock:
                for copy in list(item.held.values()):
                    if not await asyncio.to_thread(copy.is_intact):
                        item.held.pop(copy.place, None)
                        self._directory.remove(key, copy.place)
                if place in item.held:
                    return item.held[place].reference
                with self._tidying():
                    copy = await self._make(key, item, place)
                if self._items.get(key) is not item:
                    raise _gone()
                self._keep(key, copy)
                return copy.reference
        finally:
            del item.jobs[place]
            if not (item.held or item.jobs or item.tokens) and self._items.get(key) is item:
                del self._items[key]

    async def _make(self, key: str, item: _Item, place: str) -> Copy:
        if item.origin == self._node:
            return await asyncio.to_thread(self._duplicate, await self._original(key), place)
        if item.held:
            return await asyncio.to_thread(self._duplicate, next(iter(item.held.values())), place)
        with cluster.calling(item.origin):
            return await self._pull(key, item.origin, place)

    def _make_room(self, description: Description, place: str) -> Any:
        return copies.make_room(self._daemon.connect(), description, place)

    def _duplicate(self, source: Copy, place: str) -> Copy:
        with self._make_room(source.describe(), place) as stored:
            _local.copy(source.payload, copies.payload_of(stored))
            return copies.seal(stored)

    async def _pull(self, key: str, node: str, place: str) -> Copy:
        origin = await self._watch(node)
        this = ray.get_runtime_context().current_actor
        description = await origin.subscribe.remote(key, self._node, this)
        with await asyncio.to_thread(self._make_room, description, place) as stored:
            peer = functools.partial(origin.answer.remote, key)
            await self._mover.pull(copies.payload_of(stored), peer)
            await origin.confirm.remote(key)
            return await asyncio.to_thread(copies.seal, stored)

    async def _watch(self, node: str) -> Any:
        """Returns that node's agent, and drops our copies of its data if that agent dies."""

        async def mourn(death: Any) -> None:
            with contextlib.suppress(ray.exceptions.RayError):
                await death
            del self._origins[node]
            for key in [key for key, item in self._items.items() if item.origin == node]:
                self._drop(key)

        if node not in self._origins:
            agent = await asyncio.to_thread(cluster.find_agent, node)
            if node not in self._origins:
                self._origins[node] = agent
                self._start(mourn(agent.outlive.remote()))
        return self._origins[node]

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)  # The loop's own reference is weak.
        task.add_done_callback(self._background.discard)
