"""Buffer: an Array that the daemon owns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bufsrv import _core, _following
from bufsrv._array import Array
from bufsrv._errors import Error
from bufsrv._shared import Shared, Unopened

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class IpcHandle:
    """What a program without bufsrv needs to map a GPU buffer.

    It does not keep the memory alive: keep the Buffer while the handle is in use.
    """

    handle: bytes  # the 64 bytes of a cudaIpcMemHandle_t
    offset: int  # of the first element, in the allocation
    allocation_size: int
    device_uuid: str


class Buffer(Shared, Array):
    """An Array in memory that the daemon owns, and that other processes can map.

    The memory is not reused while any view of it lives, or GPU work on it is queued. A Buffer
    pickles into a small reference, so it passes through any queue, pool or RPC.
    """

    __slots__ = ("_place",)

    _handle: _core.Buffer

    def torch(self) -> Tensor:
        """A torch.Tensor over the same memory."""
        return _following.to_torch(self._handle)

    def ipc_handle(self) -> IpcHandle:
        return IpcHandle(*self._handle.ipc_handle())

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_reference, (self._handle.share(),)

    def _describe(self) -> str:
        return super()._describe() + self._label()


class _UnopenedBuffer(Unopened, Buffer):  # type: ignore[misc]
    pass


def _open_reference(reference: bytes) -> Buffer:
    # Pickles name this function. It must not raise: that would hang a multiprocessing pool.
    try:
        return Buffer._of(_core.Buffer.open(reference))
    except Error as error:
        return _UnopenedBuffer((_open_reference, (reference,)), error)
