"""Has multiprocessing send each PyTorch tensor over a buffer's memory by reference.

Importing this registers the reducers. They leave every other tensor to those that were there.

A tensor pickles as a place in a _core.Memory, and that as a reference. A pickler meets each Memory
once, so a message has one reference for each buffer, however many tensors lie in it.
"""

from __future__ import annotations

import io
import operator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.multiprocessing  # which registers PyTorch's reducers
from torch.nn import Parameter

from bufsrv import _core, _dtypes, _pickler, _pickling, _received, _twins, _views
from bufsrv._errors import Error
from bufsrv._imports import import_array
from bufsrv._pickler import Call, Reduction

_earlier = dict(ForkingPickler(io.BytesIO()).dispatch_table)


def _reduce_storage(storage: Any) -> Reduction:
    """A subclass of Tensor, whose own pickling is used, comes this way too."""
    if (spot := _locate(storage)) is None:
        return _earlier[torch.UntypedStorage](storage)
    if spot[0].is_slot:
        return operator.methodcaller("untyped_storage"), (_views.over_storage(storage),)
    return _received.load_storage, spot


def _locate(storage: Any) -> tuple[_core.Memory, int, int] | None:
    """The memory that has an UntypedStorage, its offset there, and its size."""
    return _core.locate_storage(storage) if storage.device.type in ("cpu", "cuda") else None


def _reduce_tensor(tensor: Any) -> Reduction:
    if not (tensor.is_cuda or tensor.is_cpu):
        return _earlier[type(tensor)](tensor)
    if whole := _core.locate_whole(tensor):
        return _received.load_whole, whole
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
    return _received.load_leaf, (Call(reduction[0], *reduction[1]), kind, requires_grad)


def _reduce_dense(tensor: Any) -> Reduction | None:
    if (spot := _core.locate_storage(tensor.untyped_storage())) is None:
        return None
    if spot[0].is_slot:
        return _reduce_copy(tensor, spot[0])
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    view = 0, _dtypes.name_of(tensor.dtype), *place, tensor.is_conj(), tensor.is_neg()
    return _received.load_view, (*spot, view)


def _reduce_copy(tensor: Any, slot: _core.Memory) -> Reduction:
    """If the daemon has no room for the copy, the message carries the values."""
    try:
        return _reduce_tensor(_twins.share(slot, tensor))
    except Error:
        data = import_array(tensor, None, may_copy=True).clone("cpu").read()
        return _received.load_values, (
            data,
            tensor.dtype,
            tuple(tensor.shape),
            _core.place_of(tensor.device),
        )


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
    try:
        return _received.Received, (memory.share(),)
    except Error as error:  # A Queue's thread would drop the message, and its reader would wait.
        return _received.Received, (error.with_traceback(None),)


ForkingPickler.register(torch.Tensor, _reduce_tensor)
ForkingPickler.register(Parameter, _reduce_tensor)
ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
ForkingPickler.register(_core.Memory, _reduce_memory)
ForkingPickler.register(_received.UnopenedTensor, lambda tensor: tensor.reduction)
