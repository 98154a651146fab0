"""A batch on its way from a worker: a pickle, and where each of its arrays is."""

from __future__ import annotations

import ctypes
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from bufsrv import _pickling
from bufsrv._torch.slots import SMALLEST, OpenedSlots, WorkerSlots
from bufsrv._torch.uploads import Upload, Uploader


class _Place(NamedTuple):
    is_numpy: bool
    dtype: torch.dtype
    shape: tuple[int, ...]
    data: bytearray | None = None  # the array in C order, unless it is in a slot
    slot: bytes = b""  # a reference
    strides: tuple[int, ...] = ()
    offset: int = 0


class _BatchPickler(_pickling.ArrayPickler, ForkingPickler):  # type: ignore[misc]
    """Leaves what it does not take to multiprocessing, as PyTorch does."""

    def takes(self, kind: _pickling.Kind, array: Any) -> bool:
        if kind == "torch":
            return bool(array.is_cpu)
        is_large = kind == "numpy" and array.nbytes >= SMALLEST
        return is_large and array.dtype.kind in "biufc" and super().takes(kind, array)


def _place(array: Any, slots: WorkerSlots) -> _Place:
    is_numpy = not isinstance(array, torch.Tensor)
    if is_numpy:
        # PyTorch takes neither negative strides nor read-only memory.
        is_plain = array.flags.c_contiguous and array.flags.writeable
        array = torch.from_numpy(array if is_plain else array.copy())
    tensor = array.resolve_conj().resolve_neg()
    shape = tuple(tensor.shape)
    slot = slots.send(tensor)
    if slot is None:
        copy = slots.empty(shape, tensor.dtype)
        if copy is None:
            tensor = tensor.contiguous()
            data = bytearray(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
            return _Place(is_numpy, tensor.dtype, shape, data)
        tensor = copy.copy_(tensor)
        slot = slots.send(tensor)
    assert slot is not None
    return _Place(
        is_numpy, tensor.dtype, shape, None, slot, tensor.stride(), tensor.storage_offset()
    )


class Parcel:
    """A worker makes it. The training process calls open(), perhaps upload(), and deliver()."""

    _arrays: list[Any] | None = None
    _upload: Upload | None = None

    def __init__(self, batch: object, slots: WorkerSlots) -> None:
        pickler = _BatchPickler()
        self._pickle = pickler.dumps(batch)
        self._places = [_place(array, slots) for array in pickler.arrays]
        self._dropped = slots.end_batch()

    @property
    def is_large(self) -> bool:
        return any(place.slot for place in self._places)

    @property
    def is_uploading(self) -> bool:
        return self._upload is not None

    def open(self, slots: OpenedSlots, will_upload: bool) -> None:
        """Takes views of its slots. If that fails, it may be called again."""
        if self._arrays is not None:
            return
        for place in self._places:
            if place.slot:
                slots.open(place.slot)
        self._arrays = [_array_at(place, slots, will_upload) for place in self._places]
        slots.forget(self._dropped)

    def upload(self, uploader: Uploader) -> Upload:
        assert self._arrays is not None
        if self._upload is None:
            self._upload, self._arrays = uploader.start(self._arrays), []
        return self._upload

    def deliver(self, uploader: Uploader | None) -> Any:
        arrays = uploader.finish(self.upload(uploader)) if uploader else self._arrays
        assert arrays is not None
        return _pickling.loads(self._pickle, lambda index, _: arrays[index])


def _array_at(place: _Place, slots: OpenedSlots, will_upload: bool) -> Any:
    if place.slot:
        memory = slots.view(place.slot, for_program=place.is_numpy or not will_upload)
        tensor = memory.view(place.dtype).as_strided(place.shape, place.strides, place.offset)
    elif place.data:
        tensor = torch.frombuffer(place.data, dtype=place.dtype).view(place.shape)
    else:
        tensor = torch.empty(place.shape, dtype=place.dtype, device="cpu")
    # Detached, so that to autograd and to pickle it is no view of a tensor of bytes.
    return tensor.numpy() if place.is_numpy else tensor.detach()
