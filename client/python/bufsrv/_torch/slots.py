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

# A smaller array crosses the workers' pipe in less time than a slot's upkeep takes.
SMALLEST = 32 << 10

_COUNTS_BYTES = 256
_ENDED, _IS_SPOILED, _ARRIVED = range(3)
# A worker lets go of a slot that this many batches have not used, unless it is a spare: free, and
# of a size that is still in use.
_IDLE_BATCHES = 32
# A spare stays this long. The next hiccup wants it, and a new one costs page faults and pinning.
_SPARE_SECONDS = 60


class _Slot:
    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.counts = memoryview(buffer)[:_COUNTS_BYTES].cast("q")

    def view(self, for_program: bool) -> torch.Tensor:
        """Its bytes. They count as in use until every tensor over them is gone."""
        return _exports.to_torch(self.buffer._handle.counted_view(for_program))


class _OwnSlot(_Slot):
    """A slot as its worker has it."""

    def __init__(self, client: Client, size: int) -> None:
        super().__init__(client.empty(_COUNTS_BYTES + size, "uint8", "cpu"))
        self.counts[_ENDED] = self.counts[_IS_SPOILED] = self.counts[_ARRIVED] = 0
        self.size = size
        self.address = self.buffer.ptr + _COUNTS_BYTES
        self.reference = self.buffer._handle.refer()
        self.views = self.sent = self.last_batch = 0
        self.last_time = 0.0

    @property
    def is_free(self) -> bool:
        return self.counts[_ENDED] == self.views and not self.counts[_IS_SPOILED]


class WorkerSlots:
    """One worker's slots. It never waits for one: if none is free, it makes another."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._client: Client | None = None
        self._by_size: dict[int, list[_OwnSlot]] = {}
        self._by_address: dict[int, _OwnSlot] = {}
        self._batch = 0
        self._has_warned = False

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        """A new tensor in a slot. None if it is small, or the daemon has no memory to give."""
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        slot = (self._find(nbytes) or self._make(nbytes)) if nbytes >= SMALLEST else None
        if slot is None:
            return None
        slot.views += 1
        slot.last_batch, slot.last_time = self._batch, time.monotonic()
        return slot.view(for_program=True)[:nbytes].view(dtype).view(shape)

    def send(self, tensor: torch.Tensor) -> bytes | None:
        """If it lies in a slot, counts a view for the training process, and returns a reference."""
        slot = self._by_address.get(tensor.untyped_storage().data_ptr())
        if slot is None:
            return None
        slot.views += 1
        slot.sent += 1
        return slot.reference

    def end_batch(self) -> list[bytes]:
        """Lets go of idle slots, and returns their references."""
        self._batch += 1
        if self._batch % 8:
            return []
        idle = [
            slot
            for slot in self._by_address.values()
            if slot.counts[_IS_SPOILED] or (self._is_idle(slot) and not self._is_spare(slot))
            if slot.counts[_ARRIVED] == slot.sent  # Until then, only our hold keeps it.
        ]
        for slot in idle:
            del self._by_address[slot.address]
            self._by_size[slot.size].remove(slot)
        return [slot.reference for slot in idle]

    def close(self) -> None:
        """Returns the slots to the daemon's pool, where the next epoch's workers find them."""
        self._by_size.clear()
        self._by_address.clear()

    def _is_idle(self, slot: _OwnSlot) -> bool:
        return self._batch - slot.last_batch > _IDLE_BATCHES

    def _is_spare(self, slot: _OwnSlot) -> bool:
        return (
            slot.is_free
            and time.monotonic() - slot.last_time < _SPARE_SECONDS
            and not all(map(self._is_idle, self._by_size[slot.size]))
        )

    def _find(self, nbytes: int) -> _OwnSlot | None:
        sizes = sorted(size for size in self._by_size if nbytes <= size <= 3 * nbytes)
        return next((slot for size in sizes for slot in self._by_size[size] if slot.is_free), None)

    def _make(self, nbytes: int) -> _OwnSlot | None:
        step = 1 << nbytes.bit_length() - 3  # so that there are four sizes for each doubling
        try:
            self._client = self._client or connect(self._address)
            slot = _OwnSlot(self._client, -(-nbytes // step) * step)
        except Error as error:
            if not self._has_warned:
                self._has_warned = True
                message = f"a DataLoader worker gets no shared memory, so it is slower: {error}"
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
            buffer = Buffer._of(_core.Buffer.open(reference))
            if self._pin_for is not None:
                buffer._handle.pin(self._pin_for)
            self._slots[reference] = _Slot(buffer)

    def view(self, reference: bytes, for_program: bool) -> torch.Tensor:
        """Call it once for each WorkerSlots.send(), after open()."""
        slot = self._slots[reference]
        slot.counts[_ARRIVED] += 1
        return slot.view(for_program)

    def forget(self, references: list[bytes]) -> None:
        for reference in references:
            self._slots.pop(reference, None)
