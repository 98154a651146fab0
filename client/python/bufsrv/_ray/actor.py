"""The class that Ray runs an agent as. Workers and agents of any release can call it."""

from __future__ import annotations

from typing import Any

# The first release makes the calls on the first line, so those keep their arguments.
_CALLS = """
    address adopt fetch lease subscribe answer confirm outlive drop
    route end_route serve watch
""".split()  # noqa: SIM905


def actor_class() -> type:
    """A class whose pickle names nothing of bufsrv's.

    Each process that gets a handle to an actor unpickles its class, and may be of another release.
    """

    class Agent:
        async def __init__(self) -> None:  # type: ignore[misc]
            from bufsrv._ray import agent

            self.agent = agent.Agent()

        # The handle to an agent of the first release seems to have every method of agent.Agent.
        # This one has a name of its own, so that a worker can tell.
        async def publish(self, *arguments: Any) -> bytes:
            return await self.agent.fetch_named(*arguments)

    def forward(name: str) -> Any:
        async def method(self: Agent, *arguments: Any) -> Any:
            return await getattr(self.agent, name)(*arguments)

        return method

    for name in _CALLS:
        setattr(Agent, name, forward(name))
    return Agent
