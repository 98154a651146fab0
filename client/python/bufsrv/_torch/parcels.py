"""A batch on its way from a worker: a pickle, and where each of its entries is."""

from __future__ import annotations

import contextlib
import math
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from bufsrv import _pickler, _pickling, _views
from bufsrv._errors import Error
from bufsrv._torch import overflow
from bufsrv._torch.slots import SMALLEST, OpenedSlots, WorkerSlots, tensor_in
from bufsrv._torch.uploads import Upload, Uploader
from bufsrv._torch.vision import jobs
from bufsrv._torch.vision.deferred import Images, pending_images


class _Place(NamedTuple):
    """Where an entry's elements are, in C order. At most one of the four places is set."""

    dtype: Any  # PyTorch's, or NumPy's for an array
    shape: tuple[int, ...]
    offset: int = 0  # in bytes, in the slot or the file
    slot: bytes = b""  # a reference
    file: int | None = None  # an index among the batch's overflow files
    shared: bytes = b""  # the pickle of a tensor in shared memory
    data: bytearray | None = None
    job: jobs.Job | None = None  # if the elements are the block of images to compute


class _BatchPickler(_pickler.Pickler, ForkingPickler):  # type: ignore[misc]
    """Leaves what it does not take to multiprocessing, as PyTorch does."""

    numpy_protocol = 4  # With 5, a read-only array would stay so.

    def takes_tensor(self, tensor: Any) -> bool:
        return bool(tensor.device.type == "cpu")

    def reduce_tensor(self, tensor: Any) -> _pickler.Reduction:
        images = pending_images(tensor)
        return self.take("torch", images) if images else super().reduce_tensor(tensor)

    def reduce_numpy(self, array: Any) -> _pickler.Reduction:
        return array.__reduce__() if array.nbytes < SMALLEST else super().reduce_numpy(array)

    def reduce_numpy_subclass(self, array: Any) -> _pickler.Reduction:
        if array.nbytes < SMALLEST:
            return array.__reduce_ex__(self.numpy_protocol)
        return super().reduce_numpy_subclass(array)

    def reduce_jax(self, array: Any) -> _pickler.Reduction:
        return NotImplemented

    reduce_cupy = reduce_bufsrv = reduce_jax


def _place(entry: Any, slots: WorkerSlots) -> _Place:
    if type(entry) is Images:
        job = jobs.lay_out(entry)
        block, place = _allocate(torch.uint8, (job.nbytes,), slots)
        jobs.write(entry, block)
        return place._replace(job=job)
    dtype, shape, nbytes = entry.dtype, tuple(entry.shape), entry.nbytes
    is_tensor = isinstance(entry, torch.Tensor)
    if not nbytes:
        return _Place(dtype, shape)
    if is_tensor and entry.is_contiguous():
        if found := slots.send(entry):
            return _Place(dtype, shape, *found)
        if entry.is_shared():
            # It fails for a mapped file, and without descriptors.
            with contextlib.suppress(OSError, RuntimeError):
                return _Place(dtype, shape, shared=bytes(ForkingPickler.dumps(entry)))
    memory, place = _allocate(dtype, shape, slots)
    if is_tensor:
        memory.view(dtype).view(shape).copy_(entry)
    else:
        sys.modules["numpy"].ndarray(shape, dtype, memory.numpy())[...] = entry
    return place


def _allocate(
    dtype: Any, shape: tuple[int, ...], slots: WorkerSlots
) -> tuple[torch.Tensor, _Place]:
    """Returns the bytes of a new entry, for the caller to fill, and their place."""
    nbytes = math.prod(shape) * dtype.itemsize
    memory = slots.empty((nbytes,), torch.uint8)
    if memory is not None and (found := slots.send(memory)):
        return memory, _Place(dtype, shape, *found)
    data = bytearray(nbytes)
    return torch.frombuffer(data, dtype=torch.uint8), _Place(dtype, shape, data=data)


class Parcel:
    """A worker makes it. The training process calls open(), perhaps upload(), and deliver()."""

    _entries: list[Any] | None = None
    _failure: Exception | None = None
    _upload: Upload | None = None

    def __init__(self, batch: object, slots: WorkerSlots) -> None:
        pickler = _BatchPickler()
        self._pickle = pickler.dumps(batch)
        division = _views.divide(pickler.tensors, len(pickler.arrays))
        self._views = division.views
        self._places = [_place(entry, slots) for entry in pickler.arrays + division.entries]
        self._files = slots.overflow.send()
        self._dropped = slots.end_batch()

    @property
    def is_large(self) -> bool:
        return any(place.data is None or place.job for place in self._places)

    @property
    def is_uploading(self) -> bool:
        return self._upload is not None

    def open(self, slots: OpenedSlots, will_upload: bool) -> Exception | None:
        """Takes views of its memory, the first time. Returns the failure, if that has failed."""
        if self._entries is None and self._failure is None:
            try:
                for place in self._places:
                    if place.slot:
                        slots.open(place.slot)
                files = [overflow.receive(*file) for file in self._files]
                with torch.inference_mode(False):
                    self._entries = [
                        _open(each, slots, files, will_upload) for each in self._places
                    ]
            except (Error, OSError, EOFError) as error:  # The last two are from a worker's end.
                self._failure = error.with_traceback(None)
            slots.forget(self._dropped)
        return self._failure

    def upload(self, uploader: Uploader) -> Upload:
        assert self._entries is not None
        if self._upload is None:
            self._upload, self._entries = uploader.start(self._entries), []
        return self._upload

    def deliver(self, uploader: Uploader | None) -> Any:
        # The call that makes a batch need not be the one that returns it, so it ignores the mode.
        with torch.inference_mode(False):
            entries = uploader.finish(self.upload(uploader)) if uploader else self._entries
            assert entries is not None
            device = str(uploader.device) if uploader else "cpu"
            return _pickling.loads(self._pickle, self._views, lambda at, _: entries[at], device)


def _open(place: _Place, slots: OpenedSlots, files: list[Any], will_upload: bool) -> Any:
    dtype, shape = place.dtype, place.shape
    is_tensor = isinstance(dtype, torch.dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    if place.shared:
        return ForkingPickler.loads(place.shared)
    if not nbytes:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if place.slot:
        view = slots.view(place.slot, for_program=not (is_tensor and will_upload))
        memory = tensor_in(view, place.offset, nbytes)
    elif place.file is not None:
        memory = tensor_in(files[place.file], place.offset, nbytes)
    else:
        memory = torch.frombuffer(place.data, dtype=torch.uint8)
    if place.job:
        return jobs.Packed(place.job, memory)
    if is_tensor:
        # Detached, so that to autograd it is no view of a tensor of bytes.
        return memory.view(dtype).view(shape).detach()
    import numpy

    return numpy.ndarray(shape, dtype, memory.numpy())
