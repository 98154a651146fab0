"""Keeps track of one of a follower's tensors, without keeping it alive."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import os
import sys
import weakref
from typing import Any

from bufsrv import _core, _dtypes, _exports, _views
from bufsrv._errors import InvalidArgument

TABLES = "_parameters", "_buffers"  # of a module


def storage_of(tensor: Any) -> Any:
    """None unless it is a dense tensor with memory of its own."""
    is_dense = tensor.layout is sys.modules["torch"].strided
    if is_dense and not (tensor.is_nested or tensor.is_quantized):
        with contextlib.suppress(RuntimeError, ValueError):  # from a wrapper, or a lazy parameter
            storage = tensor.untyped_storage()
            return storage if storage.device.type != "meta" and storage.data_ptr() else None
    return None


def _is_writable(address: int) -> bool:
    """Has the kernel write a byte of host memory over itself, which gives an error and no fault."""
    byte = (ctypes.c_char * 1).from_address(address)
    reader, writer = os.pipe()
    try:
        os.write(writer, byte)
        return os.readv(reader, [byte]) == 1
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)


def _are_equal(left: Any, right: Any) -> bool:
    """NaN equals NaN."""
    torch = sys.modules["torch"]
    if left.element_size() == 1:  # PyTorch does not compare every kind of fp8.
        if torch.equal(left.view(torch.uint8), right.view(torch.uint8)):
            return True
        left, right = left.float(), right.float()
    return bool(torch.equal(left, right) or ((left == right) | left.isnan() & right.isnan()).all())


class Slots:
    """A module's tables. When the module goes, this passes each slot's watch to its last tensor.

    A weak reference to a tensor keeps PyTorch from swapping it, so there is none until then.
    """

    _numbers = itertools.count()
    _is_finalizing = staticmethod(sys.is_finalizing)  # By then this module's globals may be gone.

    def __init__(self, module: Any) -> None:
        self.number = next(self._numbers)  # Its id() could be reused while its watches last.
        self.module = weakref.ref(module)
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
        for each in () if self._is_finalizing() else self.watches.values():
            each.leave(self)


class Watched:
    """A follower's tensor; or with a `module`, whichever one that has under `key` by now.

    When the module has gone it is the last of those, and then that one's storage.
    """

    def __init__(self, tensor: Any, storage: Any, module: Any, table: str, key: str) -> None:
        owner = tensor
        self.place: object = id(tensor)  # A new watch on the same place replaces this one.
        self.name = "a tensor"
        if module is not None:
            owner = Slots.of(module)
            owner.watches[key] = self
            self.place, self.name = (owner.number, key), f"{type(module).__name__}.{key}"
        self._owner = weakref.ref(owner)
        self._table, self._key = table, key
        self._remains: tuple[weakref.ref[Any], Any, tuple[int, ...], int] | None = None
        self._dtype, self._shape = tensor.dtype, None if tensor.is_nested else tensor.shape
        self._memory: tuple[int, int, bool] | None = None
        self._address = None
        if storage is not None:
            self._memory = storage.data_ptr(), storage.nbytes(), tensor.is_cuda
            self._address = tensor.data_ptr()
            place = tensor.storage_offset(), self._shape, tensor.stride()
            self._geometry = *place, tensor.is_conj(), tensor.is_neg()
        self.is_edited = False  # as last seen while the follower's values could be read

    def is_gone(self) -> bool:
        return self._owner() is None and (self._remains is None or self._remains[0]() is None)

    def is_unmoved(self, tensor: Any) -> bool:
        """A quick look, which may say no of a tensor that is still the follower's."""
        try:
            return self._address is not None and bool(tensor.data_ptr() == self._address)
        except (RuntimeError, ValueError):  # It has no memory of its own.
            return False

    def find(self) -> Any:
        """The tensor, or None if it has gone, or its slot has been given another follower's."""
        owner = self._owner()
        if isinstance(owner, Slots):
            return self._find_in(owner) if owner.watches[self._key] is self else None
        # In PyTorch 2.4 the collector empties a tensor that only C++ keeps, until its next use.
        # Unless it was unmoved, it is then refused.
        if owner is not None and (owner._use_count() or self._remains):
            owner._fix_weakref()
            return owner
        if self._remains is not None and (storage := self._remains[0]()) is not None:
            _, dtype, strides, offset = self._remains
            with contextlib.suppress(RuntimeError):  # It had another shape.
                return _views.over_storage(storage, dtype).as_strided(self._shape, strides, offset)
        return None

    def _find_in(self, slots: Slots) -> Any:
        tensor = slots.tables[self._table].get(self._key)
        if tensor is not None:
            return tensor
        # torch.export makes it a plain attribute. weight_norm() puts values made from it there.
        tensor = getattr(slots.module(), "__dict__", {}).get(self._key)
        if not (sys.modules["torch"].is_tensor(tensor) and self.is_unmoved(tensor)):
            raise InvalidArgument(f"{self.name} has been removed from its module")
        return tensor

    def leave(self, slots: Slots) -> None:
        if (tensor := slots.tables[self._table].get(self._key)) is not None:
            self._owner = weakref.ref(tensor)
            self._note_remains(tensor)

    def _note_remains(self, tensor: Any) -> None:
        """Notes a stray's storage, which may outlive it, as in a state dict."""
        self._remains = None
        if not self.is_unmoved(tensor) and (storage := storage_of(tensor)) is not None:
            place = tensor.stride(), tensor.storage_offset()
            self._remains = weakref.ref(storage), tensor.dtype, *place

    def why_not_copy_to(self, tensor: Any) -> str:
        storage = storage_of(tensor)
        if self._memory is None or storage is None:
            return "it is not a dense tensor with memory of its own"
        if tensor.shape != self._shape:
            return f"its shape is now {tuple(tensor.shape)}"
        are_floats = tensor.is_floating_point() and self._dtype.is_floating_point
        if tensor.dtype != self._dtype and not are_floats:
            return f"its dtype is now {tensor.dtype}"
        if not (storage.resizable() or (tensor.is_cpu and _is_writable(storage.data_ptr()))):
            return "its memory is not PyTorch's own, and may be read-only"
        return ""

    def _source(self) -> Any:
        assert self._memory is not None
        address, nbytes, is_on_gpu = self._memory
        memory = _core.wrap(address, "uint8", [nbytes], None, is_on_gpu, False, ())
        view = 0, _dtypes.name_of(self._dtype), *self._geometry
        return _views.make_tensor(_exports.to_torch(memory), view)

    def is_copied_in(self, tensor: Any) -> bool:
        """Whether `tensor` has the follower's values, after at most two casts."""
        torch, source = sys.modules["torch"], self._source()
        between = [torch.float16, torch.bfloat16, torch.float32] * source.is_floating_point()
        return any(
            _are_equal(source.to(tensor.device, dtype).to(tensor.dtype), tensor)
            for dtype in (tensor.dtype, *between)
        )

    def copy_to(self, tensor: Any) -> None:
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # if expanded
        tensor[once].copy_(self._source()[once])
        self._note_remains(tensor)
