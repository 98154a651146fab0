"""Waits of an asyncio event loop. The library's threads wake the loop when one is over."""

from __future__ import annotations

import contextvars
import functools
import itertools
import math
import os
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, TypeVar

from bufsrv import _core
from bufsrv._errors import Timeout

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Executor

_T = TypeVar("_T")

_STEP_THREADS = 16
_GRACE_SECONDS = 0.4  # for a step that begins just as its call's time is up


@functools.cache
def _step_threads() -> Executor:
    """For blocking steps. A loop's default executor may be full of the program's own jobs."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_STEP_THREADS, "bufsrv")


class _LoopState:
    """One event loop's waits."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wake_queue = _core.WakeQueue()
        self.keys = itertools.count()
        self.waits: dict[int, Wait] = {}
        self.lines: dict[object, OrderedDict[int, Wait]] = {}
        # In an empty context, or the first caller's variables would live as long as the loop.
        contextvars.Context().run(loop.add_reader, self.wake_queue.descriptor, self._wake_notified)

    def _wake_notified(self) -> None:
        for key in self.wake_queue.take_keys():
            if wait := self.waits.get(key):
                wait.was_notified = True
                wait.wake()


_states = weakref.WeakKeyDictionary["asyncio.AbstractEventLoop", _LoopState]()
os.register_at_fork(after_in_child=_states.clear)
os.register_at_fork(after_in_child=_step_threads.cache_clear)


class Wait:
    """One call's wait, for the length of a `with` block.

    Calls on one endpoint queue up, and only the first of them asks to be notified.
    """

    __slots__ = (
        "_deadline", "_endpoint", "_future", "_is_awake", "_line", "_loop", "_state",
        "_subscription", "_timer", "is_over", "key", "seconds", "wake_queue", "was_notified",
    )  # fmt: skip

    def __init__(self, timeout: float | None, endpoint: Any = None) -> None:
        import asyncio

        self.seconds = _core.seconds_of(timeout)
        self.is_over = self.seconds == 0
        self.was_notified = self._is_awake = False
        self._endpoint = endpoint
        self._loop = loop = asyncio.get_running_loop()
        self._deadline = loop.time() + self.seconds
        self._state = _states.get(loop) or _states.setdefault(loop, _LoopState(loop))
        self.wake_queue = self._state.wake_queue
        self.key = next(self._state.keys)
        self._future: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._subscription: _core.Subscription | None = None

    def __enter__(self) -> Wait:
        self._state.waits[self.key] = self
        if self._endpoint is not None:
            self._line = self._state.lines.setdefault(self._endpoint, OrderedDict())
            self._line[self.key] = self
        if 0 < self.seconds < math.inf:
            self._timer = self._loop.call_later(self.seconds, self._run_out)
        return self

    def __exit__(self, *_: object) -> None:
        del self._state.waits[self.key]
        self._subscription = None
        if self._timer is not None:
            self._timer.cancel()
        if self._endpoint is None:
            return
        was_first = len(self._line) > 1 and self.has_turn
        del self._line[self.key]
        if not self._line:
            del self._state.lines[self._endpoint]
        elif was_first and not self._loop.is_closed():
            next(iter(self._line.values())).wake()

    @property
    def has_turn(self) -> bool:
        return next(iter(self._line)) == self.key

    def wake(self) -> None:
        if self._future is None or self._future.done():
            self._is_awake = True
        else:
            self._future.set_result(None)

    def _run_out(self) -> None:
        self.is_over = True
        self.wake()

    def pause(self) -> asyncio.Future[None]:
        """Ends when the library notifies this wait, the call's turn comes, or its time runs out."""
        self._future = self._loop.create_future()
        if self._is_awake:
            self._is_awake = False
            self._future.set_result(None)
        elif self._endpoint is not None and self.has_turn:
            self._subscription = _core.notify_when_ready(self._endpoint, self.wake_queue, self.key)
        return self._future

    async def in_thread(self, step: Callable[..., _T], *arguments: Any) -> _T:
        """Runs a step that may block. If the call is cancelled meanwhile, its result is dropped.

        Raises Timeout, and never runs the step, if no thread is free before the call's time is up.
        """
        import asyncio

        job = _step_threads().submit(step, *arguments)
        result = asyncio.wrap_future(job)
        try:
            if self._timer is not None:
                left = max(self._deadline - self._loop.time(), 0)
                await asyncio.wait([result], timeout=left + _GRACE_SECONDS)
                if job.cancel():
                    raise Timeout(
                        f"earlier asyncio calls kept all of bufsrv's {_STEP_THREADS} threads busy"
                        f" for longer than {self.seconds:g}s"
                    )
            return await result
        finally:
            job.cancel()
            result.cancel()
            del step, job, result  # or a traceback would keep the step's slot or buffer


@types.coroutine
def let_others_run() -> Generator[None, None, None]:
    """Without this, a stream that is always ready would keep the loop from its other tasks."""
    yield
