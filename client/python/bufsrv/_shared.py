"""What a Buffer and a Bundle have in common: a name, a reference, and a place in a stream."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from bufsrv import _strays
from bufsrv._endings import fails_frame
from bufsrv._errors import Error
from bufsrv._streams import handle_of

_S = TypeVar("_S", bound="Shared")


class Shared:
    __slots__ = ()

    _handle: Any
    _place: tuple[int, bool]  # a frame's (sequence, redelivered); set by Reader.recv()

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
    def redelivered(self) -> bool:
        """Whether a reader took this frame before, and died, failed or was interrupted."""
        return hasattr(self, "_place") and self._place[1]

    def publish(
        self, name: str, metadata: Mapping[str, str] | None = None, stream: Any = None
    ) -> int:
        """Waits for queued writes, makes this the name's newest version, and returns its number."""
        return int(self._handle.publish(name, metadata, handle_of(stream)))

    def refresh(self, timeout: float | None = 0) -> bool:
        """Puts the name's newest version behind a follower's addresses, with no copy.

        It waits up to `timeout` for a newer version, and returns whether it has moved to one.
        Like sleep(), it waits for the process's queued GPU work, and no other thread may use the
        arrays meanwhile. If their keys, shapes, dtypes or ties differ, it raises InvalidArgument,
        and changes nothing.
        """
        has_moved: bool = self._handle.refresh(timeout)
        if has_moved:
            _strays.warn_of_moved()
        return has_moved

    def sleep(self) -> None:
        """Releases a follower's memory, and keeps its addresses. Do not touch them until wake()."""
        self._handle.sleep()

    def wake(self, timeout: float | None = None) -> None:
        """Puts the name's newest version behind a follower's addresses.

        If that is evicted, it waits up to `timeout` for room. After a failure it is still asleep.
        """
        self._handle.wake(timeout)
        _strays.warn_of_moved()

    def close(self, stream: Any = None) -> None:
        """Drops this object's share of the memory. Other views stay valid.

        If there are none, the memory is released once the work that `stream` names has ended.
        """
        self._handle.close(handle_of(stream))

    def __enter__(self: _S) -> _S:
        return self

    def __exit__(self, kind: object = None, error: BaseException | None = None, *_: object) -> None:
        """Closes it. A queue's frame whose block has failed goes back to the queue."""
        if error is not None and self._is_from_queue():
            if isinstance(error, GeneratorExit):
                return  # Whoever it was yielded to may have failed, which its drop will tell.
            if fails_frame(error):
                self._handle.give_back(seen=True)
        self.close()

    def _is_from_queue(self) -> bool:
        return not isinstance(self, Unopened) and self._handle.is_from_queue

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

    def close(self, stream: Any = None) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced

    def __repr__(self) -> str:
        return f"<bufsrv.{type(self).__bases__[-1].__name__} that did not open: {self._error}>"
