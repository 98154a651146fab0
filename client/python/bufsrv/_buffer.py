"""Buffer: an Array that the daemon owns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from bufsrv import _core
from bufsrv._array import Array
from bufsrv._errors import Error
from bufsrv._streams import handle_of


@dataclass(frozen=True)
class IpcHandle:
    """What a program without bufsrv needs to map a GPU buffer. It holds nothing."""

    handle: bytes  # the 64 bytes of a cudaIpcMemHandle_t
    offset: int  # of the first element, in the allocation
    allocation_size: int
    device_uuid: str


class Framed:
    """What a Buffer or a Bundle knows if it came from a reader."""

    __slots__ = ()

    _place: tuple[int, bool]

    @property
    def sequence(self) -> int | None:
        """Counts the frames of its writer from 0. None unless a reader returned this object."""
        return self._place[0] if hasattr(self, "_place") else None

    @property
    def redelivered(self) -> bool:
        """Whether another reader has died holding this frame."""
        return hasattr(self, "_place") and self._place[1]


class Buffer(Framed, Array):
    """Shared memory. It is not reused while any view of it lives, or GPU work on it is queued.

    It pickles into a small reference, so it passes through any queue, pool or RPC.
    """

    __slots__ = ("_place",)

    _handle: _core.Buffer

    @property
    def name(self) -> str | None:
        """None unless the buffer came from a name, or was published."""
        return self._handle.name or None

    @property
    def version(self) -> int | None:
        return self._handle.version or None

    @property
    def metadata(self) -> dict[str, str]:
        return self._handle.metadata

    def publish(
        self, name: str, metadata: Mapping[str, str] | None = None, stream: Any = None
    ) -> int:
        """Waits for queued writes, makes this the name's newest version, and returns that."""
        return self._handle.publish(name, metadata, handle_of(stream))

    def ipc_handle(self) -> IpcHandle:
        return IpcHandle(*self._handle.ipc_handle())

    def close(self, stream: Any = None) -> None:
        """Lets go of the memory. Views stay valid; if there are none, it follows only `stream`."""
        self._handle.close(handle_of(stream))

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_reference, (self._handle.share(),)

    def _describe(self) -> str:
        name = f" name={self.name!r} version={self.version}" if self.name else ""
        return f"{super()._describe()}{name}{'' if self._handle.usable else ' closed'}"


class _UnopenedBuffer(Buffer):
    """A reference that did not open. It raises at first use, and can still be passed on."""

    __slots__ = ("_error", "_reference")

    def __init__(self, reference: bytes, error: Error) -> None:
        self._reference = reference
        self._error = error.with_traceback(None)

    @property
    def _handle(self) -> NoReturn:  # type: ignore[override]
        raise type(self._error)(*self._error.args)

    def close(self, stream: Any = None) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_reference, (self._reference,)

    def __repr__(self) -> str:
        return f"<bufsrv.Buffer that did not open: {self._error}>"


def _open_reference(reference: bytes) -> Buffer:
    # Pickles name this function. It must not raise: that would hang a multiprocessing pool.
    try:
        return Buffer._of(_core.Buffer.open(reference))
    except Error as error:
        return _UnopenedBuffer(reference, error)
