"""Writer and Reader: the two ends of a stream of frames."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

from bufsrv import _core
from bufsrv._bundle import import_source, shape_and_dtype, wrap
from bufsrv._errors import EndOfStream, InvalidArgument, Timeout, WriterLost
from bufsrv._streams import handle_of

Mode = Literal["broadcast", "queue", "latest"]
# A Buffer or a Bundle, whichever was sent. The program knows which.
Frame = Any

_E = TypeVar("_E", bound="_Endpoint")


class _Endpoint:
    __slots__ = ("__weakref__", "_handle", "_name")

    _handle: Any
    _name: str
    # What its `with` block may raise without the endpoint counting as lost.
    _HARMLESS: ClassVar[tuple[type[BaseException], ...]] = ()

    def __init__(self) -> None:
        raise TypeError("writers and readers come from a Client")

    @classmethod
    def _of(cls: type[_E], handle: object, name: str) -> _E:
        endpoint = object.__new__(cls)
        endpoint._handle = handle
        endpoint._name = name
        return endpoint

    def __enter__(self: _E) -> _E:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        exits = isinstance(error, SystemExit) and error.code in (None, 0)
        self._handle.close(lost=not (error is None or exits or isinstance(error, self._HARMLESS)))

    def __repr__(self) -> str:
        return f"<bufsrv.{type(self).__name__} of {self._name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise InvalidArgument(
            f"a {type(self).__name__} cannot be pickled; send the channel's name, and open it there"
        )


class Writer(_Endpoint):
    """The sending end of a channel. Thread-safe.

    If its `with` block raises, the writer counts as lost, and readers get WriterLost.
    """

    __slots__ = ()

    _handle: _core.Writer

    def wait_readers(self, count: int, timeout: float | None = None) -> None:
        """Waits until at least `count` readers are attached."""
        self._handle.wait_readers(count, timeout)

    def send(
        self,
        array: Any,
        *,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> None:
        """Copies an array, or a flat dict of arrays, into a slot, and sends the frame.

        Raises Timeout if no slot comes free within `timeout`. The source may be changed once this
        returns. But with a `stream` and a source on the channel's GPU, the copy is only queued, so
        only later work on that stream may change the source at once.
        """
        handle = handle_of(stream)
        self._handle.send(import_source(array, handle), metadata, timeout, handle)

    def loan(
        self,
        shape: Any,
        dtype: Any = None,
        *,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Loan:
        """Waits up to `timeout` for a free slot, and lends it to a `with` block to write in.

        The block gets a Buffer, or a Bundle if `shape` is a dict of key to (shape, dtype).
        The frame is sent when the block ends, unless it raises.
        """
        shape, dtype = shape_and_dtype("loan", shape, dtype)
        return Loan(
            *self._handle.loan(shape, dtype, metadata, timeout, handle_of(stream), stream), self
        )

    def close(self) -> None:
        """Waits for its frames to finish. If it was the last writer, the stream ends here."""
        self._handle.close(lost=False)


class Loan:
    """A slot that Writer.loan() has taken. Only its `with` block sends the frame."""

    __slots__ = ("_frame", "_handle", "_writer")

    def __init__(self, handle: _core.Loan, frame: Frame, writer: Writer) -> None:
        self._handle = handle
        self._frame = wrap(frame)
        self._writer = writer  # Keeps the writer open: dropping its last reference closes it.

    def __enter__(self) -> Frame:
        return self._frame

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._frame.close()
        self._handle.end(kind is None)


class Reader(_Endpoint):
    """The receiving end of a channel. Thread-safe.

    Iterating gives the frames up to the next EndOfStream. If its `with` block fails, the reader
    counts as dead: in `queue` mode, the frames that it still holds go to another reader.
    """

    __slots__ = ()

    _handle: _core.Reader
    _HARMLESS = (EndOfStream, WriterLost, Timeout, GeneratorExit)

    def recv(self, *, timeout: float | None = None, stream: Any = None) -> Frame:
        """Returns the next frame, or raises Timeout if none comes within `timeout`.

        The writer can reuse the slot when the frame's views are gone and `stream`'s work is done.
        EndOfStream and WriterLost each come once, and the next call goes on from there.
        """
        handle, sequence, redelivered = self._handle.recv(timeout, handle_of(stream), stream)
        frame = wrap(handle)
        frame._place = sequence, redelivered
        return frame

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until recv() has something to return or raise. False if `timeout` runs out.

        It takes no frame, so in `queue` mode another reader may get there first.
        """
        return self._handle.wait(timeout)

    @property
    def dropped(self) -> int:
        """In `latest` mode, how many frames it has skipped."""
        return self._handle.dropped

    # Not a generator, which WriterLost would finish.
    def __iter__(self) -> Reader:
        return self

    def __next__(self) -> Frame:
        try:
            return self.recv()
        except EndOfStream:
            raise StopIteration from None

    def close(self) -> None:
        """Detaches the reader, and ends other threads' waits. Frames stay valid."""
        self._handle.close(lost=False)


@atexit.register
def _end_channels() -> None:
    # After an uncaught exception the endpoints count as lost, not closed: a writer's stream is
    # incomplete, and a reader has not finished with the frames that it holds.
    _core.end_channels(hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
