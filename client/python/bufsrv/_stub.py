"""Stub: calls a function that other processes serve."""

from __future__ import annotations

import functools
import os
from typing import Any

from bufsrv import _core
from bufsrv._messages import Receiver, encode
from bufsrv._program import PROGRAM
from bufsrv._waiting import Wait


class Stub:
    """Calls one served name. It is thread-safe, works after a fork, and pickles."""

    __slots__ = ("__weakref__", "_handle", "_recipe")

    _handle: _core.Stub
    _recipe: tuple[bytes, str, bool]

    def __init__(self) -> None:
        raise TypeError("stubs come from Client.stub()")

    @classmethod
    def _of(cls, client: _core.Client, name: str, trusted: bool) -> Stub:
        stub = object.__new__(cls)
        stub._handle = _core.make_stub(client, name, trusted)
        stub._recipe = client.address, name, trusted
        return stub

    def __call__(self, request: Any, timeout: float | None = None) -> Any:
        """Returns the function's reply to an array, or to anything that pack() takes.

        The reply is the caller's to keep. Its arrays have the type and the device of the request's
        first array, or are NumPy's if that has none. If the function raises, so does this, with a
        RemoteError. `timeout` bounds the whole call, which is not started after that.

        If a replica or the daemon dies, the request is read and sent again.
        """
        message, first = encode(request, "the request")
        receiver = Receiver.of_reply(first)
        return receiver.decode(self._handle.call(message, timeout, bool(receiver.gpu)))

    async def acall(self, request: Any, timeout: float | None = None) -> Any:
        """The same for asyncio. Once it is cancelled, the call is not started."""
        message, first = encode(request, "the request")
        receiver = Receiver.of_reply(first)
        with Wait(timeout) as wait:
            call = self._handle.start(
                message, timeout, bool(receiver.gpu), wait.wake_queue, wait.key
            )
            try:
                while (needed := call.advance()) is not _core.Next.DONE:
                    if wait.is_over:
                        call.time_out()
                    await (wait.pause() if needed is _core.Next.WAIT else wait.in_thread(call.step))
                reply = call.take_reply()
            finally:
                del call  # or a traceback would keep the call going
        return receiver.decode(reply)

    def __repr__(self) -> str:
        return f"<bufsrv.Stub of {self._recipe[1]!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, self._recipe


@functools.lru_cache(64)
def _unpickled(address: bytes, name: str, trusted: bool) -> Stub:
    """A pool unpickles a stub for each task, so equal ones share their connection and their memory.

    It does not connect yet, since a failure here would hang the pool.
    """
    return Stub._of(_core.unconnected_client(address, os.fsencode(PROGRAM)), name, trusted)
