"""The host buffers that a loader's large arrays travel in, one in each.

A worker makes them, and reuses one when every view of it has ended, in the worker and in the
training process. The counts for that lie in the slot's first bytes (see counted_view.h), so in a
steady state neither side calls the daemon.
"""

from __future__ import annotations

import time
import warnings

import torch

from bufsrv import _core, _exports
from bufsrv._buffer import Buffer
from bufsrv._client import Client, connect
from bufsrv._errors import Error
from bufsrv._torch import descriptors
from bufsrv._torch.overflow import Overflow

# A smaller array crosses the workers' pipe in less time than a slot's upkeep takes.
SMALLEST = 32 << 10

_COUNTS_BYTES = 256
_ENDED, _IS_SPOILED, _ARRIVED = range(3)
# A worker lets go of a slot that this many batches have not used, unless it is a spare of a size
# that is still in use.
_IDLE_BATCHES = 32
# A spare stays this long. The next hiccup wants it, and a new one costs page faults and pinning.
_SPARE_SECONDS = 60


def tensor_in(memory: _core.Array, offset: int, nbytes: int) -> torch.Tensor:
    """A tensor of bytes whose storage has only those, so that torch.save() writes no others."""
    return _exports.to_torch(memory.index((slice(offset, offset + nbytes),)))


class _Slot:
    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.counts = memoryview(buffer)[:_COUNTS_BYTES].cast("q")

    def view(self, for_program: bool) -> _core.Array:
        """Its bytes. They count as in use until every tensor over them is gone."""
        return self.buffer._handle.counted_view(for_program)


class _OwnSlot(_Slot):
    """A slot as its worker has it."""

    def __init__(self, client: Client, size: int) -> None:
        super().__init__(client.empty(_COUNTS_BYTES + size, "uint8", "cpu"))
        self.counts[_ENDED] = self.counts[_IS_SPOILED] = self.counts[_ARRIVED] = 0
        self.size = size
        self.address = self.buffer.ptr + _COUNTS_BYTES
        self.reference = self.buffer._handle.share(opens=0)
        self.views = self.sent = self.last_batch = 0
        self.last_time = 0.0

    @property
    def is_free(self) -> bool:
        return self.counts[_ENDED] == self.views and not self.counts[_IS_SPOILED]

    @property
    def is_spare(self) -> bool:
        return self.is_free and time.monotonic() - self.last_time < _SPARE_SECONDS


class WorkerSlots:
    """One worker's slots. It never waits for one: if none is free, it makes another."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._client: Client | None = None
        self._by_size: dict[int, list[_OwnSlot]] = {}
        self._by_address: dict[int, _OwnSlot] = {}
        self._batch = 0
        self._has_warned = False
        self.overflow = Overflow()
        # What this batch has found out, so that its other arrays need not.
        self._looked_at: dict[int, int] = {}  # by size: how many of the first slots are in use
        self._is_refused = False

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        """A new tensor in a slot or an overflow file. None if it is small, or neither has room."""
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        if nbytes < SMALLEST:
            return None
        if slot := self._find(nbytes) or self._make(nbytes):
            slot.views += 1
            slot.last_batch, slot.last_time = self._batch, time.monotonic()
            place: tuple[_core.Array, int] | None = slot.view(for_program=True), 0
        else:
            place = self.overflow.allocate(nbytes)
        return None if place is None else tensor_in(*place, nbytes).view(dtype).view(shape)

    def send(self, tensor: torch.Tensor) -> tuple[int, bytes, int | None] | None:
        """If empty() has made the tensor's memory: its offset, and a slot's reference or a file.

        For a slot, it counts a view for the training process.
        """
        if slot := self._by_address.get(tensor.untyped_storage().data_ptr()):
            slot.views += 1
            slot.sent += 1
            return tensor.data_ptr() - slot.address, slot.reference, None
        found = self.overflow.find(tensor.data_ptr())
        return None if found is None else (found[1], b"", found[0])

    def end_batch(self) -> list[bytes]:
        """Lets go of idle slots, and returns their references."""
        self._batch += 1
        self._looked_at.clear()
        self._is_refused = False
        if self._batch % 8:
            return []
        busy_sizes = {slot.size for slot in self._by_address.values() if not self._is_idle(slot)}
        idle = [
            slot
            for slot in self._by_address.values()
            if slot.counts[_IS_SPOILED]
            or (self._is_idle(slot) and not (slot.size in busy_sizes and slot.is_spare))
            if slot.counts[_ARRIVED] == slot.sent  # Until then, only our hold keeps it.
        ]
        for slot in idle:
            del self._by_address[slot.address]
        for size in {slot.size for slot in idle}:
            self._by_size[size] = [s for s in self._by_size[size] if s.address in self._by_address]
        return [slot.reference for slot in idle]

    def close(self) -> None:
        """Returns the slots to the daemon's pool, where the next epoch's workers find them."""
        self._by_size.clear()
        self._by_address.clear()

    def _is_idle(self, slot: _OwnSlot) -> bool:
        return self._batch - slot.last_batch > _IDLE_BATCHES

    def _find(self, nbytes: int) -> _OwnSlot | None:
        for size in sorted(size for size in self._by_size if nbytes <= size <= 3 * nbytes):
            slots = self._by_size[size]
            for index in range(self._looked_at.get(size, 0), len(slots)):
                self._looked_at[size] = index
                if slots[index].is_free:
                    return slots[index]
        return None

    def _make(self, nbytes: int) -> _OwnSlot | None:
        if self._is_refused:
            return None
        step = 1 << nbytes.bit_length() - 3  # so that there are four sizes for each doubling
        try:
            self._client = self._client or connect(self._address)
            slot = _OwnSlot(self._client, -(-nbytes // step) * step)
        except Error as error:
            self._is_refused = True
            if not self._has_warned:
                self._has_warned = True
                message = (
                    f"a DataLoader worker gets no memory from the daemon, so it is slower: {error}"
                )
                warnings.warn(message, RuntimeWarning, 1)
            return None
        self._by_size.setdefault(slot.size, []).append(slot)
        self._by_address[slot.address] = slot
        return slot


class OpenedSlots:
    """The workers' slots, as the training process has them."""

    def __init__(self, pin_for: str | None) -> None:
        self._pin_for = pin_for  # a GPU
        self._slots: dict[bytes, _Slot] = {}

    def open(self, reference: bytes) -> None:
        if reference not in self._slots:
            with descriptors.using_spares():
                buffer = Buffer._of(_core.Buffer.open(reference))
            if self._pin_for is not None:
                buffer._handle.pin(self._pin_for)
            self._slots[reference] = _Slot(buffer)

    def view(self, reference: bytes, for_program: bool) -> _core.Array:
        """Call it once for each WorkerSlots.send(), after open()."""
        slot = self._slots[reference]
        slot.counts[_ARRIVED] += 1
        return slot.view(for_program)

    def forget(self, references: list[bytes]) -> None:
        for reference in references:
            self._slots.pop(reference, None)
