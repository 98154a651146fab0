"""The agents of the home nodes from which this node has copies."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import ray

from bufsrv._ray import cluster


class _Home(NamedTuple):
    agent: Any
    death: Any  # a call that fails when the agent ends
    monitor: asyncio.Task[None]


class Homes:
    """Calls `on_death(agent)` when an agent that ask() has used ends."""

    def __init__(self, on_death: Callable[[Any], None]) -> None:
        self._on_death = on_death
        self._homes: dict[str, _Home] = {}  # by node

    async def ask(self, node: str, method: str, *arguments: Any) -> tuple[Any, Any]:
        """Calls that node's agent, and returns the agent and the result."""
        agent = await self._find(node)
        try:
            return agent, await getattr(agent, method).remote(*arguments)
        except cluster.DEATHS:
            # The agent may have left because it was idle, and a new one may have started.
            if (home := self._homes.get(node)) and home.agent is agent:
                await asyncio.wait([home.monitor])
        agent = await self._find(node)
        return agent, await getattr(agent, method).remote(*arguments)

    def forget_all(self) -> None:
        """Cancels the outlive() calls, which pile up in the home agents. Call it with no copies."""
        for home in self._homes.values():
            home.monitor.cancel()
            ray.cancel(home.death)
        self._homes.clear()

    async def _find(self, node: str) -> Any:
        if node not in self._homes:
            agent = await asyncio.to_thread(cluster.find_agent, node)
            if node not in self._homes:
                death = agent.outlive.remote()
                monitor = asyncio.create_task(self._report_death(node, death))
                self._homes[node] = _Home(agent, death, monitor)
        return self._homes[node].agent

    async def _report_death(self, node: str, death: Any) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            await death
        self._on_death(self._homes.pop(node).agent)
