"""What a Buffer and a Bundle have in common: a name, a reference, and a place in a stream."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn, SupportsIndex, TypeVar

from bufsrv import _failures, _following
from bufsrv._errors import Error, InvalidArgument
from bufsrv._streams import handle_of

_S = TypeVar("_S", bound="Shared")


class Shared:
    __slots__ = ()

    _handle: Any
    # Reader.recv() sets it: a frame's sequence and deliveries; and in a queue, its reader's key
    # and the failures from before it came.
    _place: tuple[int, int, tuple[object, _failures.Earlier] | None]

    @property
    def name(self) -> str | None:
        """None unless it came from a name, or was published."""
        return self._handle.name or None

    @property
    def version(self) -> int | None:
        return self._handle.version or None

    @property
    def metadata(self) -> dict[str, str]:
        metadata: dict[str, str] = self._handle.metadata
        return metadata

    @property
    def durable(self) -> bool:
        """Whether, while it has a name, it outlives a crash of the daemon."""
        return bool(self._handle.durable)

    @property
    def sequence(self) -> int | None:
        """Counts the frames of its writer from 0. None unless a reader returned this object."""
        return self._place[0] if hasattr(self, "_place") else None

    @property
    def deliveries(self) -> int | None:
        """How many times readers have taken this frame, from 1. None where `sequence` is."""
        return self._place[1] if hasattr(self, "_place") else None

    @property
    def redelivered(self) -> bool:
        """Whether `deliveries` is above 1."""
        return hasattr(self, "_place") and self._place[1] > 1

    def publish(
        self, name: str, metadata: Mapping[str, str] | None = None, stream: Any = None
    ) -> int:
        """Waits for queued writes, makes this the name's newest version, and returns its number."""
        return int(self._handle.publish(name, metadata, handle_of(stream)))

    def refresh(self, timeout: float | None = 0) -> bool:
        """Puts the name's newest version behind a follower's addresses, with no copy.

        It waits up to `timeout` for a newer version, and returns whether it has moved to one.
        Like sleep(), it waits for the process's queued GPU work, and no other thread may use the
        arrays meanwhile. What unpack() gave and has left those addresses, as after Module.to(), is
        updated by a copy. If that cannot be done or would undo an edit, or the arrays' keys,
        shapes, dtypes or ties differ, it raises InvalidArgument, and changes nothing.
        """
        return _following.move(self._handle, self._handle.refresh, timeout)

    def sleep(self) -> None:
        """Releases a follower's memory, and keeps its addresses. Do not touch them until wake()."""
        _following.sleep(self._handle)

    def wake(self, timeout: float | None = None) -> None:
        """Puts the name's newest version behind a follower's addresses.

        If that is evicted, it waits up to `timeout` for room. After a failure it is still asleep.
        """
        _following.move(self._handle, self._handle.wake, timeout)

    def close(self, stream: Any = None, *, failed: bool | None = None) -> None:
        """Drops this object's share of the memory. Other views stay valid.

        If there are none, the memory is released once the work that `stream` names has ended.

        It also acknowledges a queue's frame; or if that has `failed`, returns it to the queue. None
        means: if this thread is handling a failure that began after the frame was received.
        """
        place = getattr(self, "_place", None)
        if place is None or place[2] is None:
            self._handle.close(handle_of(stream))
            return
        reader_key, earlier = place[2]
        if failed is None:
            failed = _failures.is_failing(
                earlier, lambda each: _failures.fails_reader(each, reader_key)
            )
        self._handle.close_frame(handle_of(stream), bool(failed))

    def __enter__(self: _S) -> _S:
        if hasattr(self, "_place") and self._place[2] is not None:  # a queue's frame
            self._handle.expect_close()
        return self

    def __exit__(self, kind: object = None, error: BaseException | None = None, *_: object) -> None:
        """Closes it. A queue's frame whose block has failed returns to the queue."""
        self.close(failed=error is not None and _failures.fails_frame(error))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # torch.save() uses protocol 2, and multiprocessing, Ray and the like 4 or 5.
        if int(protocol) < 4:
            raise InvalidArgument(
                "a Buffer or a Bundle pickles as a reference, which has none of its data; to save"
                " the data, save its torch() or its numpy(). (Pickle protocols below 4, such as"
                " torch.save's, are refused.)"
            )
        return self.__reduce__()

    def __deepcopy__(self: _S, memo: object) -> _S:
        """A copy with no name, in the same daemon and on the same device."""
        return self._of(self._handle.duplicate())  # type: ignore[attr-defined, no-any-return]

    def _label(self) -> str:
        name = f" name={self.name!r} version={self.version}" if self.name else ""
        state = " asleep" if self._handle.is_asleep else " closed" * (not self._handle.usable)
        return name + " durable" * self.durable + state


class Unopened:
    """Mixed into a reference that did not open. It raises at first use, and can be passed on."""

    def __init__(self, reduced: tuple[Any, ...], error: Error) -> None:
        self._reduced = reduced
        self._error = error.with_traceback(None)

    @property
    def _handle(self) -> NoReturn:
        raise type(self._error)(*self._error.args)

    def close(self, stream: Any = None, *, failed: bool | None = None) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced

    def __repr__(self) -> str:
        return f"<bufsrv.{type(self).__bases__[-1].__name__} that did not open: {self._error}>"
