"""Updates, by a copy, the arrays that came from a follower and are not in its memory.

NumPy arrays from a GPU never were. PyTorch moves a storage in share_memory_(), a parameter in
Module.to() and in cuDNN's flatten_parameters(), and replaces a module's buffer in Module.to().
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import weakref
from typing import Any

from bufsrv import _core, _dtypes, _exports, _views
from bufsrv._errors import InvalidArgument

_TABLES = "_parameters", "_buffers"  # of a module


def memory_behind(array: Any) -> Any:
    """The object that lives for as long as an exported array, or any view of it."""
    if hasattr(array, "untyped_storage"):
        return array.untyped_storage()
    return array.base if isinstance(array.base, type(array)) else array


def _bytes_at(address: int, nbytes: int, is_on_gpu: bool) -> _core.Array:
    return _core.wrap(address, "uint8", [nbytes], None, is_on_gpu, False, ())


def _extent_of(memory: Any) -> tuple[int, int, bool]:
    """The arguments of _bytes_at()."""
    if hasattr(memory, "data_ptr"):  # PyTorch, on the host
        return memory.data_ptr(), memory.nbytes(), False
    if hasattr(memory, "ctypes"):  # NumPy
        return memory.ctypes.data, memory.nbytes, False
    return memory.data.ptr, memory.nbytes, True


def _storage_of(tensor: Any) -> Any:
    """None unless it is a dense tensor with memory of its own."""
    is_dense = tensor.layout is sys.modules["torch"].strided
    if is_dense and not (tensor.is_nested or tensor.is_quantized):
        with contextlib.suppress(RuntimeError, ValueError):  # from a wrapper, or a lazy parameter
            storage = tensor.untyped_storage()
            return storage if storage.device.type != "meta" and storage.data_ptr() else None
    return None


def _addresses_of(tensor: Any) -> list[int]:
    """Of the tensor's storage, or of the storages of the tensors that it consists of."""
    torch = sys.modules["torch"]
    if (storage := _storage_of(tensor)) is not None:
        return [storage.data_ptr()]
    parts = []
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        parts = [each for each in vars(tensor).values() if torch.is_tensor(each)]
    elif tensor.is_nested or "sparse" in str(tensor.layout):
        parts = [tensor._values() if tensor.is_sparse else tensor.values()]
    return [address for part in parts for address in _addresses_of(part)]


class _Watched:
    """A follower's tensor; or with a `table`, whichever one a module has under `key` by now."""

    def __init__(self, tensor: Any, storage: Any, owner: Any, table: str, key: str) -> None:
        self.owner = weakref.ref(owner)
        self._table, self._key = table, key
        self.name = f"{type(owner).__name__}.{key}" if table else "a tensor"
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
        if owner is None or not self._table:
            return owner
        tensor = getattr(owner, self._table).get(self._key)
        if tensor is None:  # weight_norm() and the like put values made from it in its place.
            raise InvalidArgument(f"{self.name} has been removed from its module")
        return tensor

    def why_not_copy_to(self, tensor: Any) -> str:
        storage = _storage_of(tensor)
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
        source = _views.make_tensor(_exports.to_torch(_bytes_at(*self._memory)), view)
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # if expanded
        tensor[once].copy_(source[once])


class Strays:
    """It keeps no array alive, and knows the follower's memory only by its addresses."""

    def __init__(self) -> None:
        self._home = range(0)  # The addresses that span all that the follower has given.
        # By the address of its entry, whether that is on a GPU, and its own id().
        self._memories = weakref.WeakValueDictionary[tuple[int, bool, int], Any]()
        # Both by the id() of the owner, and the key there.
        self._tensors: dict[tuple[int, str], _Watched] = {}
        self._children: dict[tuple[int, str], tuple[weakref.ref[Any], weakref.ref[Any]]] = {}

    def add_memory(self, entry: _core.Array, array: Any) -> None:
        if not entry.nbytes:
            return
        memory, begin = memory_behind(array), entry.ptr
        is_storage, is_on_gpu = hasattr(memory, "data_ptr"), entry.gpu >= 0
        if not (is_storage and is_on_gpu):  # which PyTorch never moves
            self._memories[begin, is_on_gpu, id(memory)] = memory
        if is_storage:
            if not self._home:
                _watch_assignments(self)
            home = self._home or range(begin, begin)
            self._home = range(min(home.start, begin), max(home.stop, begin + memory.nbytes()))

    def is_home(self, tensor: Any) -> bool:
        return any(address in self._home for address in _addresses_of(tensor))

    def add_tensor(self, tensor: Any, owner: Any, table: str = "", key: str = "") -> None:
        if tensor is None:
            return
        storage = _storage_of(tensor)
        if self.is_home(tensor) if storage is None else storage.data_ptr() in self._home:
            self._tensors[id(owner), key] = _Watched(tensor, storage, owner, table, key)

    def add_objects(self, objects: list[Any]) -> None:
        """Watches the follower's tensors among `objects`, and its modules. It empties the list."""
        torch = sys.modules["torch"]
        self._forget_dropped()
        kinds = set(map(type, objects))  # Asking about each object would take much longer.

        def select(base: type) -> list[Any]:
            wanted = {kind for kind in kinds if issubclass(kind, base)}
            return [each for each in objects if type(each) in wanted]

        modules = select(torch.nn.Module)
        owned = set()  # A weak reference to a module's tensor would keep PyTorch from swapping it.
        for module, table in itertools.product(modules, _TABLES):
            for key, tensor in getattr(module, table, {}).items():
                self.add_tensor(tensor, module, table, key)
                owned.add(id(tensor))
        loose = [weakref.ref(each) for each in select(torch.Tensor) if id(each) not in owned]
        objects.clear()  # Most of those were only the makings of a parameter.
        for reference in loose:
            self.add_tensor(reference(), reference())
        for module in modules:
            for key, child in getattr(module, "_modules", {}).items():
                if child is not None:
                    self._children[id(module), key] = weakref.ref(module), weakref.ref(child)

    def _forget_dropped(self) -> None:
        self._tensors = {at: it for at, it in self._tensors.items() if it.owner() is not None}
        self._children = {at: it for at, it in self._children.items() if it[0]() is not None}

    def check(self) -> None:
        """Raises InvalidArgument unless update() can give everything the new values."""
        self._find_strays()
        for (_, key), (parent, child) in list(self._children.items()):
            now = getattr(parent(), "_modules", {}).get(key)
            if now is None or now is child() or any(each is child() for each in now.modules()):
                continue
            # What has taken its place may have been made from its values, as in quantization.
            is_tensor = sys.modules["torch"].is_tensor
            watched = {id(each.find()) for each in self._tensors.values()}
            state = now.state_dict(keep_vars=True).values()
            if not all(id(x) in watched or (is_tensor(x) and self.is_home(x)) for x in state):
                raise InvalidArgument(
                    f"{type(parent()).__name__}.{key} has been replaced by a module with weights of"
                    " its own"
                )

    def _find_strays(self) -> list[tuple[_Watched, Any]]:
        strays = []
        for each in list(self._tensors.values()):
            tensor = each.find()
            if tensor is None or each.is_unmoved(tensor) or self.is_home(tensor):
                continue
            if why := each.why_not_copy_to(tensor):
                raise InvalidArgument(
                    f"{each.name} has left the shared memory, and cannot take a copy since {why}"
                )
            strays.append((each, tensor))
        return strays

    def update(self) -> None:
        """Copies the follower's values to each stray, and returns when that is done."""
        for (address, is_on_gpu, _), memory in list(self._memories.items()):
            extent = _extent_of(memory)
            if extent[0] != address:
                _core.copy(_bytes_at(address, extent[1], is_on_gpu), _bytes_at(*extent), None, None)
        strays = self._find_strays()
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


_watching = weakref.WeakValueDictionary[int, Strays]()  # by id()


def _watch_assignments(strays: Strays) -> None:
    """Has `strays` watch any module that is given one of its tensors from now on.

    load_state_dict(assign=True) does that, and on a GPU cuDNN then moves an RNN's weights at once.
    """
    _watching[id(strays)] = strays
    _register_hooks()


@functools.cache
def _register_hooks() -> None:
    import torch

    def on_assignment(table: str, module: Any, key: str, tensor: Any) -> None:
        for reference in () if torch.compiler.is_compiling() else _watching.valuerefs():
            if (strays := reference()) is not None:
                strays.add_tensor(tensor, module, table, key)

    hooks = torch.nn.modules.module
    parameters, buffers = (functools.partial(on_assignment, table) for table in _TABLES)
    hooks.register_module_parameter_registration_hook(parameters)
    hooks.register_module_buffer_registration_hook(buffers)
