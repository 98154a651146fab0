"""Makes the tensors of a message from multiprocessing. _reductions.py names what is here."""

from __future__ import annotations

from typing import Any, NoReturn, SupportsIndex

import torch
from torch.nn import Parameter

from bufsrv import _core, _exports, _pickling, _twins, _views
from bufsrv._errors import Error, InvalidArgument
from bufsrv._pickler import Reduction


class Received:
    """A buffer, as the tensors of one message have it."""

    def __init__(self, reference: bytes | Error) -> None:
        """It does not raise, since that would hang a pool."""
        _exports.import_torch()  # so that this process can pass the tensors on
        self._reference = reference
        self.error = reference if isinstance(reference, Error) else None
        self.tensors: dict[int, Any] = {}  # by offset: the last that was given a new storage
        try:
            if isinstance(reference, bytes):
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
        return UnopenedTensor.of(memory, load_whole, (memory, offset, dtype, shape))
    if offset not in memory.tensors:
        tensor = memory.tensors[offset] = _core.tensor_at(memory.bytes, offset, dtype, shape)
        return tensor
    nbytes = torch.Size(shape).numel() * _core.item_sizes[dtype]
    view = 0, dtype, 0, shape, _views.c_strides(shape), False, False
    return load_view(memory, offset, nbytes, view)


def load_view(memory: Received, offset: int, nbytes: int, view: tuple[Any, ...]) -> Any:
    if memory.error is not None:
        return UnopenedTensor.of(memory, load_view, (memory, offset, nbytes, view))
    return _views.make_tensor(_views.over_storage(load_storage(memory, offset, nbytes)), view)


def load_values(data: bytes, dtype: Any, shape: tuple[int, ...], place: str) -> Any:
    return _pickling.tensor_of_bytes(data).view(dtype).view(shape).to(_twins.device_at(place))


def load_leaf(tensor: Any, kind: type, requires_grad: bool) -> Any:
    if isinstance(tensor, UnopenedTensor):
        return UnopenedTensor.of(tensor.memory, load_leaf, (tensor, kind, requires_grad))
    if kind is Parameter:
        return Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


class UnopenedTensor(torch.Tensor):  # type: ignore[misc]
    """A tensor whose reference did not open. It raises at first use, and can be passed on."""

    memory: Received
    reduction: Reduction

    @classmethod
    def of(cls, memory: Received, *reduction: Any) -> UnopenedTensor:
        tensor: UnopenedTensor = torch.empty(0, device="meta").as_subclass(cls)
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
