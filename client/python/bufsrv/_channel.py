"""Writer and Reader: the two ends of a stream of frames."""

from __future__ import annotations

import warnings
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from bufsrv import _core, _exit, _failures
from bufsrv._bundle import import_source, shape_and_dtype, wrap
from bufsrv._errors import EndOfStream, InvalidArgument, Timeout, WriterLost
from bufsrv._packing import JOINED, Packed
from bufsrv._streams import handle_of
from bufsrv._waiting import Wait, let_others_run

Mode = Literal["broadcast", "queue", "latest"]
# A Buffer or a Bundle, whichever was sent. The program knows which.
Frame = Any

_E = TypeVar("_E", bound="_Endpoint")


class _Endpoint:
    __slots__ = ("__weakref__", "_client_key", "_earlier", "_handle", "_name")

    _client_key: object  # identifies its Client, without keeping that alive
    _earlier: _failures.Earlier
    _handle: Any
    _name: str

    def __init__(self) -> None:
        raise TypeError("writers and readers come from a Client")

    @classmethod
    def _unopened(cls: type[_E], name: str, client_key: object) -> _E:
        """Returns an endpoint with no handle. The extension sets that when it opens one."""
        endpoint = object.__new__(cls)
        endpoint._handle = None
        endpoint._name = name
        endpoint._client_key = client_key
        endpoint._earlier = _failures.so_far()
        _exit.register(endpoint)
        return endpoint

    def _cancel_open(self) -> None:
        if self._handle is not None:
            self._handle.cancel_open()

    def _is_failure(self, error: BaseException | None) -> bool:
        raise NotImplementedError

    def _has_failed(self, failed: bool | None) -> bool:
        """Resolves close()'s `failed`, where None means: if this thread is handling a failure."""
        return (
            _failures.is_failing(self._earlier, self._is_failure)
            if failed is None
            else bool(failed)
        )

    def close(self, failed: bool | None = None) -> None:
        raise NotImplementedError

    def _abandon(self) -> None:
        """Ends it as the program's exit would."""
        self.close(failed=True)

    def __enter__(self: _E) -> _E:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(failed=self._is_failure(error))

    def __repr__(self) -> str:
        return f"<bufsrv.{type(self).__name__} of {self._name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise InvalidArgument(
            f"a {type(self).__name__} cannot be pickled; send the channel's name, and open it there"
        )


class Writer(_Endpoint):
    """The sending end of a channel. Thread-safe.

    Its stream ends well only by close(), or by a `with` block that does not fail. Otherwise the
    writer is lost, and readers get WriterLost.
    """

    __slots__ = ()

    _handle: _core.Writer

    def _is_failure(self, error: BaseException | None) -> bool:
        return _failures.fails_writer(error)

    def __del__(self) -> None:
        # Only the handle's destruction ends it, since another finalizer may yet close it.
        if getattr(self, "_handle", None) is not None and self._handle.count_readers() is not None:
            message = f"unclosed {self!r}, so its readers get WriterLost"
            del self  # or a warning that is an error would keep it open
            warnings.warn(message, ResourceWarning, stacklevel=2)

    def _abandon(self) -> None:
        try:
            self.__del__()
        finally:
            super()._abandon()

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
        """Copies an array, a flat dict of arrays or a Packed into a slot, and sends the frame.

        Raises Timeout if no slot comes free within `timeout`. The source may be changed once this
        returns. But with a `stream` and a source on the channel's GPU, the copy is only queued, so
        only later work on that stream may change the source at once.
        """
        handle = handle_of(stream)
        joined = JOINED if type(array) is Packed else ""
        self._handle.send(import_source(array, handle), metadata, timeout, handle, joined)

    async def asend(
        self,
        array: Any,
        *,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> None:
        """Like send(), for asyncio. If it is cancelled, it sends nothing.

        Calls that wait send their frames in the order in which they began.
        """
        handle = handle_of(stream)
        joined = JOINED if type(array) is Packed else ""
        steps = _core.start_send(
            self._handle, import_source(array, handle), metadata, handle, joined
        )
        try:
            with Wait(timeout, self._handle) as wait:
                await let_others_run()
                while not _try_lend(steps, wait):
                    await wait.pause()
                if steps.is_quick:
                    steps.fill()
                else:
                    await wait.in_thread(steps.fill)
                steps.publish()
        finally:
            del steps  # or a traceback would keep the slot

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

    def close(self, failed: bool | None = None) -> None:
        """Waits for its frames to finish. If it was the last writer, the stream ends here.

        If it has `failed`, readers get WriterLost instead. None means: if this thread is handling
        a failure that began after the writer was opened, as in a `finally` block.
        """
        self._handle.close(self._has_failed(failed))


def _try_lend(steps: _core.Sending, wait: Wait) -> bool:
    """Takes a slot if there is one, and it is this call's turn or its last chance."""
    if not (wait.has_turn or wait.is_over):
        return False
    try:
        steps.try_lend()
    except Timeout as error:
        if wait.is_over:
            raise _with_timeout_of(wait, error) from None
        return False
    return True


def _with_timeout_of(wait: Wait, error: Timeout) -> Timeout:
    """Rewrites the Timeout of a last try, which did not wait, to name the call's own timeout."""
    return Timeout(str(error).replace("so far", f"within {wait.seconds:g}s", 1))


class Loan:
    """A slot that Writer.loan() has taken. Only its `with` block sends the frame."""

    __slots__ = ("_frame", "_handle", "_writer")

    def __init__(self, handle: _core.Loan, frame: Frame, writer: Writer) -> None:
        self._handle = handle
        self._frame = wrap(frame)
        self._writer = writer  # Keeps the writer open: dropping its last reference ends it.

    def __enter__(self) -> Frame:
        return self._frame

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._frame._handle.close(None)
        self._handle.end(kind is None)


class Reader(_Endpoint):
    """The receiving end of a channel. Thread-safe.

    Iterating gives the frames up to the next EndOfStream. In `queue` mode, `with frame` or
    frame.close() acknowledges a frame, and so does the next recv() after it has been dropped. It
    returns to the queue if its block, its loop or its reader fails first.
    """

    __slots__ = ("_is_queue", "_key", "_undelivered")

    _handle: _core.Reader
    _is_queue: bool  # set once it is open
    _key: object  # identifies it in its own errors, without keeping it alive
    # What it has taken from the stream, and an interruption has kept from the program.
    _undelivered: list[Any]

    @classmethod
    def _unopened(cls, name: str, client_key: object) -> Reader:
        reader = super()._unopened(name, client_key)
        reader._key = object()
        reader._undelivered = []
        return reader

    def _is_failure(self, error: BaseException | None) -> bool:
        return _failures.fails_reader(error, self._key)

    def _tag_as_own(self, error: BaseException) -> BaseException:
        """Tags a WriterLost or a Timeout as this reader's, and returns it."""
        if isinstance(error, (WriterLost, Timeout)):
            vars(error)["_reader_key"] = self._key
        return error

    def recv(self, *, timeout: float | None = None, stream: Any = None) -> Frame:
        """Returns the next frame, or raises Timeout if none comes within `timeout`.

        The writer can reuse the slot when the frame's views are gone and `stream`'s work is done.
        EndOfStream and WriterLost each come once, and the next call goes on from there. A call that
        is interrupted takes nothing.
        """
        return self._take(timeout, stream, 0)

    async def arecv(self, *, timeout: float | None = None, stream: Any = None) -> Frame:
        """Like recv(), for asyncio. If it is cancelled, it takes nothing.

        It goes on waiting while this reader holds every slot, since other tasks may drop frames.
        """
        return await self._take_when_ready(timeout, stream, 0)

    async def _take_when_ready(self, timeout: float | None, stream: Any, loop: int) -> Frame:
        with Wait(timeout, self._handle) as wait:
            await let_others_run()
            while not wait.is_over:
                if wait.has_turn:
                    # Asking the daemon could block the loop. After a notification it does not: the
                    # watch's thread has just asked, and has the answer or an error.
                    frame = self._take(0, stream, loop, may_ask=wait.was_notified)
                    if frame is not None:
                        return frame
                    wait.was_notified = False
                await wait.pause()
            try:
                return self._take(0, stream, loop)
            except Timeout as error:
                raise self._tag_as_own(_with_timeout_of(wait, error)) from None

    def _take(
        self,
        timeout: float | None,
        stream: Any,
        loop: int,
        may_ask: bool | None = None,
    ) -> Frame:
        """With `may_ask`, true or false, it does not wait, and gives None if nothing is there.

        `loop` is the id of a LoopGuard, or 0.
        """
        # A signal's handler may raise after any call, so the return comes right after the last.
        taken: list[Any] = []
        try:
            if self._undelivered:
                self._handle.wait(0)  # which raises if the reader is closed
                taken, self._undelivered = self._undelivered[:1], self._undelivered[1:]
                self._handle.force_ready(bool(self._undelivered))
            if not taken:
                self._handle.recv(taken, timeout, may_ask, handle_of(stream), stream, loop)
                if not taken:
                    return None
            if type(taken[0]) is tuple:
                handle, sequence, deliveries = taken[0]
                frame = wrap(handle)
                job = (self._key, _failures.so_far()) if self._is_queue else None
                frame._place = sequence, deliveries, job
                return frame
            self._tag_as_own(taken[0])
        except BaseException as error:
            if taken:
                self._put_back(taken.pop())
            self._tag_as_own(error)
            raise
        try:
            raise taken[0]
        finally:
            del taken  # or the exception and its traceback would keep each other

    def _put_back(self, taken: Any) -> None:
        """Undoes an interrupted receive: returns a frame to its queue, or keeps it for the next."""
        if type(taken) is tuple:
            if self._is_queue:
                taken[0].give_back_unseen()
                return
            taken[0].forget_stream()
        self._undelivered.insert(0, taken)
        self._handle.force_ready(True)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until recv() has something to return or raise. False if `timeout` runs out.

        It takes no frame, so in `queue` mode another reader may get there first.
        """
        return self._handle.wait(0 if self._undelivered else timeout) or bool(self._undelivered)

    def fileno(self) -> int:
        """A descriptor for select() and event loops, which is readable when recv() would not wait.

        Never read or close it: it lasts as long as this object. In `queue` mode it is also readable
        while a dropped frame awaits the next recv(), so give that a timeout of 0.
        """
        return self._handle.descriptor()

    @property
    def dropped(self) -> int:
        """How many frames it has skipped in `latest` mode, or came too late for in `broadcast`."""
        return self._handle.dropped

    def __iter__(self) -> Iterator[Frame]:
        return _Loop(self, [])

    def __aiter__(self) -> AsyncIterator[Frame]:
        return _Loop(self, [])

    def __next__(self) -> Frame:
        return _next(self, [], 0)

    async def __anext__(self) -> Frame:
        return await _next_when_ready(self, [], 0)

    def close(self, failed: bool | None = None) -> None:
        """Detaches the reader, and ends other threads' waits. Frames stay valid.

        If it has `failed`, the frames that it has not acknowledged return to their queue. None
        means what it does for a Writer.
        """
        self._undelivered = []
        self._handle.close(self._has_failed(failed))


class _Loop:
    """Iterates over one stream, and then stays at its end, as Python asks of an iterator.

    It is no generator, which WriterLost would finish. If an exception ends a loop over a queue, the
    loop's unacknowledged frames return.
    """

    __slots__ = ("_ended", "_guard", "_id", "_reader")

    def __init__(self, reader: Reader, ended: list[bool]) -> None:
        self._reader = reader
        self._ended = ended  # empty until the end; the loops that __iter__() makes share it
        self._guard = _core.LoopGuard(reader._handle) if reader._is_queue else None
        self._id = self._guard.id if self._guard else 0

    def __iter__(self) -> _Loop:
        """A new one, which the loop alone refers to."""
        return _Loop(self._reader, self._ended)

    __aiter__ = __iter__

    def __next__(self) -> Frame:
        reader, ended, loop = self._reader, self._ended, self._id
        del self  # or a traceback would keep the guard
        return _next(reader, ended, loop)

    def __anext__(self) -> Awaitable[Frame]:
        return _next_when_ready(self._reader, self._ended, self._id)


def _next(reader: Reader, ended: list[bool], loop: int) -> Frame:
    if not ended:
        try:
            return reader._take(None, None, loop)
        except EndOfStream:
            ended.append(True)
    raise StopIteration


async def _next_when_ready(reader: Reader, ended: list[bool], loop: int) -> Frame:
    if not ended:
        try:
            return await reader._take_when_ready(None, None, loop)
        except EndOfStream:
            ended.append(True)
    raise StopAsyncIteration


def wait(readers: Iterable[Reader], timeout: float | None = None) -> list[Reader]:
    """Returns the readers whose recv() would not wait, once there are any; or [] after `timeout`.

    It takes no frame, so in `queue` mode another reader may get there first.
    """
    if isinstance(readers, (Reader, str)) or not isinstance(readers, Iterable):
        raise InvalidArgument(f"wait takes a list of Readers, not {readers!r}")
    given = list(readers)
    for reader in given:
        if not isinstance(reader, Reader):
            raise InvalidArgument(f"wait takes Readers, not a {type(reader).__name__}")
    return [given[index] for index in _core.wait_any([each._handle for each in given], timeout)]
