"""When an agent leaves. Ray's autoscaler does not count a node as idle while it has an actor."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

import ray

_FIRST_CALL_SECONDS = 30


class Idleness:
    """Ends this actor once it has held nothing and had no call for `seconds`.

    After a quarter of that time the agent closes its connections. The rest of the time is its
    daemon's --idle-exit.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.daemon_seconds = seconds * 3 / 4
        self._calls = 0
        # The call that has started the agent may be slow to arrive, and the agent waits for it.
        self._busy_at = time.monotonic() + _FIRST_CALL_SECONDS

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._busy_at = time.monotonic()

    async def leave_when_idle(
        self,
        has_data: Callable[[], bool],
        disconnect: Callable[[], None],
        may_leave: Callable[[], bool],
    ) -> None:
        """Calls `disconnect` repeatedly while the agent is idle. Never returns."""
        while True:
            await asyncio.sleep(min(self._seconds / 8, 1))
            if self._calls or has_data():
                self._busy_at = time.monotonic()
            idle = time.monotonic() - self._busy_at
            if idle >= self._seconds / 4:
                disconnect()
            if idle >= self._seconds and may_leave():
                _leave()


def _leave() -> None:
    """Kills this actor, and blocks the event loop so that no call begins meanwhile.

    Ray frees the actor's name before it fails the pending calls, so their callers can start
    another agent at once.
    """
    ray.kill(ray.get_runtime_context().current_actor, no_restart=True)
    while True:
        time.sleep(1)
