"""Reads a multiprocessing queue's pipe, and keeps its timeout in the middle of a message too.

The queue's own get() waits for ever for the rest of a message whose sender has been killed.
"""

from __future__ import annotations

import os
import select
import struct
import time

# A Connection sends each message after its length; or after -1 and then its length, if it is long.
_LENGTH, _LONG_LENGTH = struct.Struct("!i"), struct.Struct("!Q")


class MessageReader:
    """For a pipe's only reader."""

    def __init__(self) -> None:
        self._expect(_LENGTH.size, _LENGTH)

    def _expect(self, nbytes: int, length: struct.Struct | None) -> None:
        self._part, self._filled, self._length = bytearray(nbytes), 0, length

    def read(self, descriptor: int, timeout: float | None) -> bytearray | None:
        """Returns the next message; or None after `timeout`, and the next call goes on with it."""
        deadline = None if timeout is None else time.monotonic() + timeout
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        while True:
            while self._filled < len(self._part):
                left = None if deadline is None else max(deadline - time.monotonic(), 0) * 1000
                if not poll.poll(left):
                    return None
                count = os.readv(descriptor, [memoryview(self._part)[self._filled :]])
                if not count:
                    raise EOFError
                self._filled += count
            part = self._part
            if self._length is None:
                self._expect(_LENGTH.size, _LENGTH)
                return part
            (nbytes,) = self._length.unpack(part)
            if nbytes == -1:
                self._expect(_LONG_LENGTH.size, _LONG_LENGTH)
            else:
                self._expect(nbytes, None)
