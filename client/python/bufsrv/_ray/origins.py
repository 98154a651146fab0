"""The agents that this node's copies have come from."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import ray

from bufsrv._ray import cluster


class _Watch(NamedTuple):
    agent: Any
    death: Any  # a call that fails when the agent ends
    mourning: asyncio.Task[None]


class Origins:
    """Calls `on_death` with each agent that it has given out, when that one ends."""

    def __init__(self, on_death: Callable[[Any], None]) -> None:
        self._on_death = on_death
        self._watches: dict[str, _Watch] = {}  # by node

    async def ask(self, node: str, method: str, *arguments: Any) -> tuple[Any, Any]:
        """Calls that node's agent, and returns the agent and the result."""
        agent = await self._find(node)
        try:
            return agent, await getattr(agent, method).remote(*arguments)
        except cluster.DEATHS:
            # It may have left when it was idle, and have a successor.
            if (watch := self._watches.get(node)) and watch.agent is agent:
                await asyncio.wait([watch.mourning])
        agent = await self._find(node)
        return agent, await getattr(agent, method).remote(*arguments)

    def forget_all(self) -> None:
        """For when there is no copy left. Each watch is a call that its origin has to keep."""
        for watch in self._watches.values():
            watch.mourning.cancel()
            ray.cancel(watch.death)
        self._watches.clear()

    async def _find(self, node: str) -> Any:
        if node not in self._watches:
            agent = await asyncio.to_thread(cluster.find_agent, node)
            if node not in self._watches:
                death = agent.outlive.remote()
                mourning = asyncio.create_task(self._mourn(node, death))
                self._watches[node] = _Watch(agent, death, mourning)
        return self._watches[node].agent

    async def _mourn(self, node: str, death: Any) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            await death
        self._on_death(self._watches.pop(node).agent)
