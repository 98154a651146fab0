"""Keeps track of one of a follower's tensors, without keeping it alive."""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
import weakref
from typing import Any

from bufsrv import _core, _dtypes, _exports, _views
from bufsrv._errors import InvalidArgument

TABLES = "_parameters", "_buffers"  # of a module


def bytes_at(address: int, nbytes: int, is_on_gpu: bool) -> _core.Array:
    return _core.wrap(address, "uint8", [nbytes], None, is_on_gpu, False, ())


def storage_of(tensor: Any) -> Any:
    """None unless it is a dense tensor with memory of its own."""
    is_dense = tensor.layout is sys.modules["torch"].strided
    if is_dense and not (tensor.is_nested or tensor.is_quantized):
        with contextlib.suppress(RuntimeError, ValueError):  # from a wrapper, or a lazy parameter
            storage = tensor.untyped_storage()
            return storage if storage.device.type != "meta" and storage.data_ptr() else None
    return None


class Slots:
    """A module's tables. When the module goes, this passes each slot's watch to its last tensor.

    A weak reference to a tensor keeps PyTorch from swapping it, so there is none until then.
    """

    _numbers = itertools.count()

    def __init__(self, module: Any) -> None:
        self.number = next(self._numbers)  # Its id() could be reused while its watches last.
        self.tables = {table: getattr(module, table) for table in TABLES}
        self.watches: dict[str, Watched] = {}  # by key

    @staticmethod
    def of(module: Any) -> Slots:
        # The module alone must own it. Among its attributes, compilers and users would meet it.
        extras = vars(module._state_dict_hooks)
        if not isinstance(slots := extras.get("bufsrv"), Slots):
            slots = extras["bufsrv"] = Slots(module)
        return slots

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets a blank in its place, which any unpickler accepts."""
        return collections.OrderedDict, ()

    def __del__(self) -> None:
        for each in self.watches.values():
            each.leave(self)


class Watched:
    """A follower's tensor; or with a `module`, whichever one that has under `key` by now."""

    def __init__(self, tensor: Any, storage: Any, module: Any, table: str, key: str) -> None:
        owner = tensor
        self.place: object = id(tensor)  # A new watch on the same place replaces this one.
        self.name = "a tensor"
        if module is not None:
            owner = Slots.of(module)
            owner.watches[key] = self
            self.place, self.name = (owner.number, key), f"{type(module).__name__}.{key}"
        self.owner = weakref.ref(owner)
        self._table, self._key = table, key
        self._was_left_unmoved = False  # when its module went
        self._dtype, self._shape = tensor.dtype, None if tensor.is_nested else tensor.shape
        self._memory: tuple[int, int, bool] | None = None
        self._address = None
        if storage is not None:
            self._memory = storage.data_ptr(), storage.nbytes(), tensor.is_cuda
            self._address = tensor.data_ptr()
            place = tensor.storage_offset(), self._shape, tensor.stride()
            self._geometry = *place, tensor.is_conj(), tensor.is_neg()

    def is_unmoved(self, tensor: Any) -> bool:
        """A quick look, which may say no of a tensor that is still the follower's."""
        try:
            return self._address is not None and bool(tensor.data_ptr() == self._address)
        except (RuntimeError, ValueError):  # It has no memory of its own.
            return False

    def find(self) -> Any:
        """The tensor, or None if its owner has gone."""
        owner = self.owner()
        if owner is None:
            return None
        if not isinstance(owner, Slots):
            owner._fix_weakref()  # Only C++ may have kept it, as a TorchScript module does.
            # In PyTorch 2.4 the collector then empties it, until Python is next given it.
            return None if self._was_left_unmoved and not owner._use_count() else owner
        tensor = owner.tables[self._table].get(self._key)
        if tensor is None:  # weight_norm() and the like put values made from it in its place.
            raise InvalidArgument(f"{self.name} has been removed from its module")
        return tensor

    def leave(self, slots: Slots) -> None:
        if (tensor := slots.tables[self._table].get(self._key)) is not None:
            self.owner = type(self.owner)(tensor)  # At exit, `weakref` may be gone.
            self._was_left_unmoved = self.is_unmoved(tensor)

    def why_not_copy_to(self, tensor: Any) -> str:
        storage = storage_of(tensor)
        if self._memory is None or storage is None:
            return "it is not a dense tensor with memory of its own"
        if tensor.shape != self._shape:
            return f"its shape is now {tuple(tensor.shape)}"
        are_floats = tensor.is_floating_point() and self._dtype.is_floating_point
        if tensor.dtype != self._dtype and not are_floats:
            return f"its dtype is now {tensor.dtype}"
        if not (storage.resizable() or (tensor.is_cpu and storage.is_shared())):
            return "its memory is not PyTorch's own, and so may be read-only"
        return ""

    def copy_to(self, tensor: Any) -> None:
        assert self._memory is not None
        view = 0, _dtypes.name_of(self._dtype), *self._geometry
        source = _views.make_tensor(_exports.to_torch(bytes_at(*self._memory)), view)
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # if expanded
        tensor[once].copy_(source[once])
