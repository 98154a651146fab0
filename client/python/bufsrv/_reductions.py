"""Has multiprocessing send each PyTorch tensor over a buffer's memory by reference.

Importing this registers the reducers. They leave every other tensor to those that were there.

A tensor pickles as a place in a _core.Memory, and that as a reference. A pickler meets each Memory
once, so a message has one reference for each buffer, however many tensors lie in it.
"""

from __future__ import annotations

import io
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, SupportsIndex

import torch
import torch.multiprocessing  # which registers PyTorch's reducers
from torch.nn import Parameter

from bufsrv import _core, _dtypes, _pickler, _pickling, _twins, _views
from bufsrv._errors import Error, InvalidArgument
from bufsrv._pickler import Call, Reduction

_earlier = dict(ForkingPickler(io.BytesIO()).dispatch_table)


def _reduce_storage(storage: Any) -> Reduction:
    """A subclass of Tensor, whose own pickling is used, comes this way too."""
    if (spot := _locate(storage)) is None:
        return _earlier[torch.UntypedStorage](storage)
    if spot[0].is_slot:
        return _reduce_storage(_twins.share(spot[0], storage).untyped())
    return load_storage, spot


def _locate(storage: Any) -> tuple[_core.Memory, int, int] | None:
    """The memory that has an UntypedStorage, its offset there, and its size."""
    return _core.locate_storage(storage) if storage.device.type in ("cpu", "cuda") else None


def _reduce_tensor(tensor: Any) -> Reduction:
    if not (tensor.is_cuda or tensor.is_cpu):
        return _earlier[type(tensor)](tensor)
    if whole := _core.locate_whole(tensor):
        return load_whole, whole
    kind, requires_grad = type(tensor), tensor.requires_grad
    if requires_grad and not tensor.is_leaf:
        return _earlier[kind](tensor)  # which refuses it
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    reduction = (_reduce_dense if is_dense else _reduce_parts)(tensor.detach())
    if reduction is None:
        return _earlier[kind](tensor)
    if kind is torch.Tensor and not requires_grad:
        return reduction
    torch.utils.hooks.warn_if_has_hooks(tensor)
    return load_leaf, (Call(reduction[0], *reduction[1]), kind, requires_grad)


def _reduce_dense(tensor: Any) -> Reduction | None:
    if (spot := _core.locate_storage(tensor.untyped_storage())) is None:
        return None
    if spot[0].is_slot:
        return _reduce_tensor(_twins.share(spot[0], tensor))
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    view = 0, _dtypes.name_of(tensor.dtype), *place, tensor.is_conj(), tensor.is_neg()
    return load_view, (*spot, view)


def _reduce_parts(tensor: Any) -> Reduction | None:
    """For a tensor that consists of others, or has more than its memory, if any of that is ours."""
    rebuild, arguments = tensor.__reduce_ex__(4)
    parts = [each for values in _pickler.tuples_in(arguments) for each in values]
    storages = [each.untyped_storage() for each in parts if torch.is_tensor(each)]
    storages += [each._untyped_storage for each in parts if isinstance(each, torch.TypedStorage)]
    if not any(map(_locate, storages)):
        return None
    is_sparse = tensor.layout is not torch.strided
    return _pickling.rebuild_sparse_tensor if is_sparse else rebuild, arguments


def _reduce_memory(memory: _core.Memory) -> Reduction:
    return Received, (memory.share(),)


class Received:
    """A buffer, as the tensors of one message have it."""

    def __init__(self, reference: bytes) -> None:
        """It does not raise, since that would hang a pool."""
        self._reference = reference
        self.error: Error | None = None
        self.tensors: dict[int, Any] = {}  # by offset: the last that was given a new storage
        try:
            self.bytes = _core.Buffer.open(reference)
        except Error as error:
            self.error = error.with_traceback(None)

    def fail(self) -> NoReturn:
        assert self.error is not None
        raise type(self.error)(f"a tensor from another process did not arrive: {self.error}")

    def find_storage(self, offset: int, nbytes: int) -> Any:
        """The one that an earlier tensor of the message has, or None."""
        if offset not in self.tensors:
            return None
        storage = self.tensors[offset].untyped_storage()
        is_same = (storage.data_ptr(), storage.nbytes()) == (self.bytes.ptr + offset, nbytes)
        return storage if is_same else None

    def __reduce__(self) -> Reduction:
        """For one that did not open."""
        return Received, (self._reference,)


# Messages name the functions below.


def load_storage(memory: Received, offset: int, nbytes: int) -> Any:
    if memory.error is not None:
        memory.fail()
    storage = memory.find_storage(offset, nbytes)
    if storage is None:
        memory.tensors[offset] = _core.tensor_at(memory.bytes, offset, "uint8", (nbytes,))
        return memory.tensors[offset].untyped_storage()
    return storage


def load_whole(memory: Received, offset: int, dtype: str, shape: tuple[int, ...]) -> Any:
    """A tensor in C order that has all of its storage."""
    if memory.error is not None:
        return _UnopenedTensor.of(memory, load_whole, (memory, offset, dtype, shape))
    if offset not in memory.tensors:
        tensor = memory.tensors[offset] = _core.tensor_at(memory.bytes, offset, dtype, shape)
        return tensor
    nbytes = torch.Size(shape).numel() * _core.item_sizes[dtype]
    view = 0, dtype, 0, shape, _views.c_strides(shape), False, False
    return load_view(memory, offset, nbytes, view)


def load_view(memory: Received, offset: int, nbytes: int, view: tuple[Any, ...]) -> Any:
    if memory.error is not None:
        return _UnopenedTensor.of(memory, load_view, (memory, offset, nbytes, view))
    return _views.make_tensor(_views.over_storage(load_storage(memory, offset, nbytes)), view)


def load_leaf(tensor: Any, kind: type, requires_grad: bool) -> Any:
    if isinstance(tensor, _UnopenedTensor):
        return _UnopenedTensor.of(tensor.memory, load_leaf, (tensor, kind, requires_grad))
    if kind is Parameter:
        return Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


class _UnopenedTensor(torch.Tensor):  # type: ignore[misc]
    """A tensor whose reference did not open. It raises at first use, and can be passed on."""

    memory: Received
    reduction: Reduction

    @classmethod
    def of(cls, memory: Received, *reduction: Any) -> _UnopenedTensor:
        tensor: _UnopenedTensor = torch.empty(0, device="meta").as_subclass(cls)
        tensor.memory, tensor.reduction = memory, reduction
        return tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> NoReturn:
        values = [*arguments, *(keywords or {}).values()]
        for value in values:
            if isinstance(value, cls):
                value.memory.fail()
            if isinstance(value, (list, tuple)):
                values += value
        raise InvalidArgument("a tensor from another process did not arrive")

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        self.memory.fail()

    def __repr__(self, **_: object) -> str:
        return f"<a tensor that did not arrive: {self.memory.error}>"


ForkingPickler.register(torch.Tensor, _reduce_tensor)
ForkingPickler.register(Parameter, _reduce_tensor)
ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
ForkingPickler.register(_core.Memory, _reduce_memory)
ForkingPickler.register(_UnopenedTensor, lambda tensor: tensor.reduction)
