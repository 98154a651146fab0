"""The agent: one actor on each node, which runs the node's daemon and holds the node's copies.

The home node of some data is the node where share() was called. Its agent owns the data's tokens:
Ray objects with no value, whose references Ray counts. So a Ref outlives the worker that made it.
When the last token has gone, that agent tells the other nodes to drop their copies. A new agent
cannot take over a dead one's refs, since Ray's count of an object ends with the object's owner.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import ray

from bufsrv import _core
from bufsrv._errors import Error, NotFound, Unavailable
from bufsrv._ray import cluster, copies
from bufsrv._ray.copies import Copy, Description
from bufsrv._ray.daemon import NodeDaemon
from bufsrv._ray.homes import Homes
from bufsrv._ray.idle import Idleness
from bufsrv._ray.mover import collect_on_error
from bufsrv._ray.movers import Movers
from bufsrv._ray.names import Names, Stamp
from bufsrv._ray.network import confine_nixl
from bufsrv._ray.relays import Link, Relays
from bufsrv._ray.settings import Settings
from bufsrv._ray.transfer import Transfer

_THREADS = 32


@dataclass
class _Item:
    """What this node has of one ref's data."""

    home: str
    copies: dict[str, Copy] = field(default_factory=dict)  # by place, the oldest first
    jobs: dict[str, asyncio.Task[bytes]] = field(default_factory=dict)  # making copies, by place
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # One job runs at a time.
    shared_at: int = 0  # see Stamp
    # Only on a destination.
    home_agent: Any = None
    relay: Transfer | None = None  # the running or finished transfer of a read-only buffer
    # Only on the home node.
    original: Copy | None = None
    tokens: int = 0
    destinations: dict[str, Any] = field(default_factory=dict)  # their agents, by node
    relays: Relays | None = None


def _gone() -> NotFound:
    return NotFound(
        f"the data is gone: Ray counted no reference to its ref, or {cluster.AGENT_KILLED}"
    )


class Agent:
    """All methods run on one event loop, and pass blocking work to threads."""

    def __init__(self) -> None:
        # The agent and its daemon serve every worker, so they must see every GPU. But a process
        # sees a MIG instance only by naming it.
        if "MIG-" not in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        self._loop = asyncio.get_running_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        self._node = ray.get_runtime_context().get_node_id()
        facts = next(each for each in ray.nodes() if each["NodeID"] == self._node)
        self._items: dict[str, _Item] = {}
        self._link = Link()
        self._homes = Homes(self._drop_all_from)
        self._startup_error: Error | None = None  # Ray would hide the cause if __init__ raised.
        try:
            settings = Settings.read()
            self._movers = Movers(settings.uses_nixl and confine_nixl(facts["NodeManagerAddress"]))
        except Error as error:
            self._startup_error, settings, self._movers = error, Settings(), Movers(uses_nixl=False)
        self._idleness = Idleness(settings.idle_seconds)
        folder = cluster.node_folder()
        self._directory = cluster.Directory(folder)
        self._directory.reset()
        self._names = Names(folder)
        self._daemon = NodeDaemon(folder, self._idleness.daemon_seconds, facts["RayletSocketName"])
        self._leaving = asyncio.create_task(
            self._idleness.leave_when_idle(
                lambda: bool(self._items),
                self._disconnect,
                lambda: not self._daemon.is_ours_running(),
            )
        )

    # For this node's workers.

    async def address(self) -> str:
        with self._serving():
            return (await asyncio.to_thread(self._daemon.connect)).address

    async def adopt(self, key: str, reference: bytes) -> tuple[str, list[Any]]:
        """Makes this node the data's home. Returns this actor's id, and a token in a list."""
        with self._serving():
            shared_at = time.monotonic_ns()
            original = await asyncio.to_thread(Copy, reference)
            token = await asyncio.to_thread(ray.put, None)
            self._items[key] = _Item(self._node, shared_at=shared_at, original=original)
            self._keep(key, original)
            return ray.get_runtime_context().get_actor_id(), self._add_token(key, token)

    async def fetch(self, key: str, home: str, place: str) -> bytes:
        """Returns a reference to this node's copy. Callers that race share one job."""
        with self._serving():
            if key not in self._items and home == self._node:
                raise _gone()
            item = self._items.setdefault(key, _Item(home))
            if place not in item.jobs:
                item.jobs[place] = asyncio.create_task(self._provide(key, item, place))
            return await asyncio.shield(item.jobs[place])

    async def fetch_named(self, key: str, home: str, place: str, name: str) -> bytes:
        """Like fetch(), and publishes the copy: see Names."""

        def publish(copy: Copy, shared_at: int) -> None:
            client, stamp = self._daemon.connect(), Stamp(*copy.label[:2], shared_at)
            self._names.publish(client, name, copy, home, stamp, is_local=home == self._node)

        with self._serving(), collect_on_error():
            reference = await self.fetch(key, home, place)
            if (item := self._items.get(key)) is None or place not in item.copies:
                raise _gone()
            await asyncio.to_thread(publish, item.copies[place], item.shared_at)
            return reference

    # On the home node, for any node.

    async def new_token(self, key: str) -> list[Any]:
        """Returns a list with a new token, or an empty list if the data is gone."""
        if (item := self._items.get(key)) is None:
            return []
        item.tokens += 1  # keeps the data if all other tokens go during ray.put()
        try:
            return self._add_token(key, await asyncio.to_thread(ray.put, None))
        finally:
            self._remove_token(key)

    async def subscribe(self, key: str, node: str, agent: Any) -> Description:
        """Describes the data to `node`'s agent, which later gets a call of drop()."""
        original = await self._original(key)
        item = self._items[key]
        item.destinations[node] = agent

        def describe() -> Description:
            nixl = self._movers.offers_nixl(original.payload)
            extras = {"bufsrv": _core.version, "shared_at": item.shared_at, "nixl": nixl}
            return original.describe() | extras

        return await asyncio.to_thread(describe)

    async def route(self, key: str, transfer: str, node: str) -> tuple[str, str, Any] | None:
        """Returns the transfer, node and agent of the relay to pull from; None means this node."""
        if (item := self._items.get(key)) is None or item.original is None:
            raise _gone()
        item.relays = item.relays or Relays(item.original.payload.array.nbytes, self._link)
        if (source := item.relays.route(transfer, node)) is None:
            return None
        relay = item.relays.node_of(source)
        return source, relay, item.destinations[relay]

    async def end_route(self, key: str, transfer: str, is_whole: bool) -> None:
        if key in self._items and (relays := self._items[key].relays) is not None:
            relays.end(transfer, is_whole=is_whole)

    async def confirm(self, key: str) -> None:
        """Raises if the original is gone, as after its daemon's death.

        A destination calls this after a transfer, since bytes read after a crash may be wrong.
        """
        await self._original(key)

    async def outlive(self) -> None:
        """Never returns, so the call fails when this process ends."""
        await asyncio.Future()

    # On the home node or a relay, for the nodes that pull from it.

    async def serve(self, key: str, transfer: str | None, mover: str, *message: Any) -> Any:
        """Passes `message` to the named mover. `transfer` is the relay's, or None at home."""
        if transfer is not None:
            source = self._relay(key, transfer).target
        elif key in self._items and (original := self._items[key].original) is not None:
            source = original.payload
        else:
            raise _gone()
        with collect_on_error():
            return await self._movers.answer(mover, source, *message)

    async def watch(self, key: str, transfer: str, known: int) -> int:
        with collect_on_error():
            return await self._relay(key, transfer).watch(known)

    # On a destination, for the home node.

    async def drop(self, key: str) -> None:
        self._drop(key)

    def _serving(self) -> contextlib.AbstractContextManager[None]:
        if self._startup_error is not None:
            raise type(self._startup_error)(f"{self._startup_error} (on the Ray node {self._node})")
        return self._idleness.busy()

    def _disconnect(self) -> None:
        self._daemon.disconnect()
        self._homes.forget_all()
        self._movers.close_ports()

    def _relay(self, key: str, transfer: str) -> Transfer:
        relay = self._items[key].relay if key in self._items else None
        if relay is None or relay.id != transfer:
            raise Unavailable("the relay no longer has the data")
        return relay

    def _add_token(self, key: str, token: Any) -> list[Any]:
        self._items[key].tokens += 1
        # Ray has no public way to learn that an object's last reference has gone.
        ray._private.worker.global_worker.core_worker.add_object_out_of_scope_callback(
            token, lambda _: self._loop.call_soon_threadsafe(self._remove_token, key)
        )
        return [token]  # in a list, so that Ray passes the reference and not its value

    def _remove_token(self, key: str) -> None:
        self._items[key].tokens -= 1
        if self._items[key].tokens == 0:
            self._drop(key)

    def _keep(self, key: str, copy: Copy) -> None:
        self._items[key].copies[copy.place] = copy
        self._directory.add(key, copy.place, copy.reference)

    def _drop(self, key: str) -> None:
        if (item := self._items.pop(key, None)) is None:
            return
        for place in item.copies:
            self._directory.remove(key, place)
        item.copies.clear()
        item.original = item.relay = None
        for agent in item.destinations.values():
            agent.drop.options(max_task_retries=-1).remote(key)

    def _drop_all_from(self, agent: Any) -> None:
        for key in [key for key, item in self._items.items() if item.home_agent is agent]:
            self._drop(key)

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
        """Returns a reference to an intact copy at `place`, which it makes if there is none."""
        try:
            async with item.lock:
                for copy in list(item.copies.values()):
                    if not await asyncio.to_thread(copy.is_intact):
                        item.relay = None
                        item.copies.pop(copy.place, None)
                        self._directory.remove(key, copy.place)
                if place in item.copies:
                    return item.copies[place].reference
                with collect_on_error():
                    copy = await self._make(key, item, place)
                if self._items.get(key) is not item:
                    raise _gone()
                self._keep(key, copy)
                return copy.reference
        finally:
            del item.jobs[place]
            if not (item.copies or item.jobs or item.tokens) and self._items.get(key) is item:
                del self._items[key]

    async def _make(self, key: str, item: _Item, place: str) -> Copy:
        if item.home == self._node:
            return await asyncio.to_thread(self._duplicate, await self._original(key), place)
        if item.copies:
            return await asyncio.to_thread(self._duplicate, next(iter(item.copies.values())), place)
        try:
            with cluster.calling(item.home):
                return await self._pull(key, item, place)
        except BaseException:
            item.relay = None
            raise

    def _duplicate(self, source: Copy, place: str) -> Copy:
        return copies.duplicate(self._daemon.connect(), source, place)

    async def _pull(self, key: str, item: _Item, place: str) -> Copy:
        def make_room() -> Any:
            return copies.make_room(self._daemon.connect(), description, place)

        this = ray.get_runtime_context().current_actor
        item.home_agent, description = await self._homes.ask(
            item.home, "subscribe", key, self._node, this
        )
        if (theirs := description.get("bufsrv", "of an earlier version")) != _core.version:
            raise Unavailable(
                f"the Ray node {item.home} runs bufsrv {theirs}, and the node {self._node} runs"
                f" {_core.version}; install one version on every node, and restart Ray"
            )
        item.shared_at = description["shared_at"]
        with await asyncio.to_thread(make_room) as stored:
            target = await asyncio.to_thread(copies.payload_of, stored)
            transfer = Transfer(key, description, target, self._movers)
            if transfer.is_relayed:
                item.relay = transfer
            await transfer.run(self._node, item.home, item.home_agent)
            return await asyncio.to_thread(copies.finish, stored)
