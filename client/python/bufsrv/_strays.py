"""Updates, by a copy, the arrays that came from a follower and are not in its memory.

NumPy arrays from a GPU never were. PyTorch moves a storage in share_memory_(), a parameter in
Module.to() and in cuDNN's flatten_parameters(), and replaces a module's buffer in Module.to().
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from bufsrv import _core, _exports, _views
from bufsrv._errors import InvalidArgument


def memory_behind(array: Any) -> Any:
    """The object that lives for as long as an exported array, or any view of it."""
    if hasattr(array, "untyped_storage"):
        return array.untyped_storage()
    return array.base if isinstance(array.base, type(array)) else array


def _bytes_at(address: int, nbytes: int, is_on_gpu: bool) -> _core.Array:
    return _core.wrap(address, "uint8", [nbytes], None, is_on_gpu, False, ())


def _bytes_of(memory: Any) -> _core.Array:
    if hasattr(memory, "data_ptr"):  # PyTorch
        return _bytes_at(memory.data_ptr(), memory.nbytes(), memory.is_cuda)
    if hasattr(memory, "ctypes"):  # NumPy
        return _bytes_at(memory.ctypes.data, memory.nbytes, False)
    return _bytes_at(memory.data.ptr, memory.nbytes, True)


def _storage_of(tensor: Any) -> Any:
    """None unless it is a dense tensor with memory of its own."""
    is_dense = tensor.layout is sys.modules["torch"].strided
    if is_dense and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta):
        with contextlib.suppress(RuntimeError):  # from a subclass that wraps other tensors
            storage = tensor.untyped_storage()
            return storage if storage.data_ptr() else None
    return None


def _addresses_of(tensor: Any) -> list[int]:
    """Of the tensor's storage, or of the storages of the tensors that it consists of."""
    torch = sys.modules["torch"]
    if (storage := _storage_of(tensor)) is not None:
        return [storage.data_ptr()]
    parts = [each for each in vars(tensor).values() if torch.is_tensor(each)]
    if not parts and (tensor.is_nested or tensor.layout is not torch.strided):
        parts = [tensor._values() if tensor.is_sparse else tensor.values()]
    return [address for part in parts for address in _addresses_of(part)]


class _Watched:
    """A tensor that unpack() gave; or with a `table`, whichever one a module has under `key`."""

    def __init__(
        self, tensor: Any, home: range, owner: Any, table: str = "", key: str = ""
    ) -> None:
        self.owner = weakref.ref(owner)
        self._home, self._table, self._key = home, table, key
        self._name = f"{type(owner).__name__}.{key}" if table else "a tensor"
        self._dtype, self._shape = tensor.dtype, None if tensor.is_nested else tensor.shape
        storage = _storage_of(tensor)
        self._storage = None if storage is None else weakref.ref(storage)
        if storage is not None:
            self._memory = storage.data_ptr(), storage.nbytes(), storage.is_cuda
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            dtype = str(tensor.dtype).removeprefix("torch.")
            self._view = 0, dtype, *place, tensor.is_conj(), tensor.is_neg()

    def find_stray(self) -> Any:
        """The tensor, if it needs a copy. Raises InvalidArgument if it cannot take one."""
        owner = self.owner()
        if owner is None:
            return None
        tensor = getattr(owner, self._table).get(self._key) if self._table else owner
        if tensor is None:
            # Pruning and parametrizations move a parameter to another key.
            if self._storage is not None and self._storage() is None:
                raise InvalidArgument(f"{self._name} has been removed, or moved and converted")
            return None
        if any(address in self._home for address in _addresses_of(tensor)):
            return None
        if why := self._why_not_copy_to(tensor):
            raise InvalidArgument(
                f"{self._name} has left the shared memory, and cannot take a copy since {why}"
            )
        return tensor

    def _why_not_copy_to(self, tensor: Any) -> str:
        storage = _storage_of(tensor)
        if self._storage is None or storage is None:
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
        source = _views.make_tensor(_exports.to_torch(_bytes_at(*self._memory)), self._view)
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # if expanded
        tensor[once].copy_(source[once])


class Strays:
    """It keeps no array alive, and knows the follower's memory only by its addresses."""

    def __init__(self) -> None:
        # By the address of its entry, whether that is on a GPU, and its own id().
        self._memories = weakref.WeakValueDictionary[tuple[int, bool, int], Any]()
        self._tensors: list[_Watched] = []

    def add_memory(self, entry: _core.Array, array: Any) -> None:
        if entry.nbytes:
            memory = memory_behind(array)
            self._memories[entry.ptr, entry.gpu >= 0, id(memory)] = memory

    def add_tensors(self, objects: Iterable[Any], bundle: _core.Array) -> None:
        """Watches those tensors among `objects`, and in its modules, that lie in the bundle."""
        torch = sys.modules["torch"]
        home = range(bundle.ptr, bundle.ptr + bundle.nbytes)
        found = [each for each in objects if isinstance(each, (torch.Tensor, torch.nn.Module))]
        places = [
            (tensor, module, table, key)
            for module in found
            if isinstance(module, torch.nn.Module)
            for table in ("_parameters", "_buffers")
            for key, tensor in getattr(module, table, {}).items()
            if tensor is not None
        ]
        # A weak reference to a module's tensor would keep PyTorch from swapping it.
        owned = {id(place[0]) for place in places}
        loose = (each for each in found if torch.is_tensor(each) and id(each) not in owned)
        places += ((each, each, "", "") for each in loose)
        self._tensors = [each for each in self._tensors if each.owner() is not None] + [
            _Watched(tensor, home, *place)
            for tensor, *place in places
            if any(address in home for address in _addresses_of(tensor))
        ]

    def check(self) -> None:
        """Raises InvalidArgument if update() would fail."""
        for each in self._tensors:
            each.find_stray()

    def update(self) -> None:
        """Copies the follower's values to each stray, and returns when that is done."""
        for (address, is_on_gpu, _), memory in list(self._memories.items()):
            target = _bytes_of(memory)
            if target.ptr != address:
                _core.copy(_bytes_at(address, target.nbytes, is_on_gpu), target, None, None)
        strays = [(each, t) for each in self._tensors if (t := each.find_stray()) is not None]
        if not strays:
            return
        torch = sys.modules["torch"]
        gpus = {tensor.device for _, tensor in strays if tensor.is_cuda}
        for gpu in gpus:  # Any stream may still be reading the old values.
            torch.cuda.synchronize(gpu)
        with torch.inference_mode():  # which may write to any tensor
            for each, tensor in strays:
                each.copy_to(tensor)
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
