"""Updates, by a copy, the arrays that came from a follower and are not in its memory.

NumPy arrays from a GPU never were. PyTorch moves a storage in share_memory_(), a parameter in
Module.to() and in cuDNN's flatten_parameters(), and replaces a module's buffer in Module.to().
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from bufsrv import _core
from bufsrv._errors import InvalidArgument
from bufsrv._watched import TABLES, Watched, storage_of

Stray = tuple[Watched, Any]  # and its tensor
Layout = tuple[str, tuple[int, ...], tuple[int, ...]]  # a dtype, a shape and strides


def memory_behind(array: Any) -> Any:
    """The object that lives for as long as an exported array, or any view of it."""
    if hasattr(array, "untyped_storage"):
        return array.untyped_storage()
    return array.base if isinstance(array.base, type(array)) else array


def _locate(memory: Any) -> tuple[int, bool]:
    """Its address, and whether that is on a GPU."""
    if hasattr(memory, "data_ptr"):  # PyTorch, on the host
        return memory.data_ptr(), False
    if hasattr(memory, "ctypes"):  # NumPy
        return memory.ctypes.data, False
    return memory.data.ptr, True


def _addresses_of(tensor: Any) -> list[int]:
    """Of the tensor's storage, or of the storages of the tensors that it consists of."""
    torch = sys.modules["torch"]
    if (storage := storage_of(tensor)) is not None:
        return [storage.data_ptr()]
    parts = []
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        parts = [each for each in vars(tensor).values() if torch.is_tensor(each)]
    elif tensor.is_nested or "sparse" in str(tensor.layout):
        parts = [tensor._values() if tensor.is_sparse else tensor.values()]
    return [address for part in parts for address in _addresses_of(part)]


def _list_script_buffers(ids: set[int]) -> list[tuple[str, Any]]:
    """The named buffers of each TorchScript module that has a parameter with one of `ids`."""
    kind = sys.modules["torch"].jit.RecursiveScriptModule
    scripts = [x for x in gc.get_referrers(kind) if type(x) is kind and not x._initializing]
    return [
        (f"{module.original_name}.{key}", buffer)
        for script in scripts
        if not ids.isdisjoint(map(id, script.parameters()))
        for module in script.modules()
        for key, buffer in module.named_buffers(recurse=False)
    ]


@contextlib.contextmanager
def _using(strays: list[Stray]) -> Iterator[None]:
    """Within it they may be read and written. Their GPUs' work ends before it, and with it."""
    if not strays:
        yield
        return
    torch = sys.modules["torch"]
    gpus = {tensor.device for _, tensor in strays if tensor.is_cuda}
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    with torch.inference_mode():  # which may write to any tensor
        yield
    for gpu in gpus:
        torch.cuda.synchronize(gpu)


def _note_edits(strays: list[Stray]) -> None:
    with _using(strays):
        for each, tensor in strays:
            each.is_edited = not each.is_copied_in(tensor)


class Strays:
    """It keeps no array alive, and knows the follower's memory only by its addresses."""

    def __init__(self) -> None:
        self._home = range(0)  # The addresses that span all that the follower has given.
        # By the address of its source, whether that is on a GPU, its layout, and its own id().
        self._memories = weakref.WeakValueDictionary[tuple[int, bool, Layout, int], Any]()
        self._tensors: dict[object, Watched] = {}  # by place
        # By the id() of the parent, and the key there.
        self._children: dict[tuple[int, str], tuple[weakref.ref[Any], weakref.ref[Any]]] = {}
        self._buffer_names: set[str] = set()
        # What _check_scripts() last accepted: by id(), each stray's address and count of holders.
        self._held: dict[int, tuple[int, int]] = {}

    def add_memory(self, entry: _core.Array, array: Any) -> None:
        if not entry.nbytes:
            return
        memory, begin = memory_behind(array), entry.ptr
        is_storage, is_on_gpu = hasattr(memory, "data_ptr"), entry.gpu >= 0
        if not (is_storage and is_on_gpu):  # which PyTorch never moves
            if is_storage:
                layout: Layout = "uint8", (memory.nbytes(),), (1,)
            else:
                layout = entry.dtype, entry.shape, entry.strides
            self._memories[begin, is_on_gpu, layout, id(memory)] = memory
        if is_storage:
            if not self._home:
                _watch_assignments(self)
            home = self._home or range(begin, begin)
            self._home = range(min(home.start, begin), max(home.stop, begin + memory.nbytes()))

    def is_home(self, tensor: Any) -> bool:
        return any(address in self._home for address in _addresses_of(tensor))

    def add_tensor(self, tensor: Any, module: Any = None, table: str = "", key: str = "") -> None:
        if tensor is None:
            return
        storage = storage_of(tensor)
        if self.is_home(tensor) if storage is None else storage.data_ptr() in self._home:
            watched = Watched(tensor, storage, module, table, key)
            self._tensors[watched.place] = watched
            if table == "_buffers":
                self._buffer_names.add(watched.name)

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
        for module, table in itertools.product(modules, TABLES):
            for key, tensor in getattr(module, table, {}).items():
                self.add_tensor(tensor, module, table, key)
                owned.add(id(tensor))
        loose = [weakref.ref(each) for each in select(torch.Tensor) if id(each) not in owned]
        objects.clear()  # Most of those were only the makings of a parameter.
        for reference in loose:
            self.add_tensor(reference())
        for module in modules:
            for key, child in getattr(module, "_modules", {}).items():
                if child is not None:
                    self._children[id(module), key] = weakref.ref(module), weakref.ref(child)

    def _forget_dropped(self) -> None:
        self._tensors = {at: it for at, it in self._tensors.items() if not it.is_gone()}
        self._children = {at: it for at, it in self._children.items() if it[0]() is not None}

    def check(self, is_current: bool) -> None:
        """Raises InvalidArgument unless update() can give everything the new values.

        `is_current` says that the follower is awake, and has the values of the last update().
        """
        with contextlib.suppress(InvalidArgument):
            return self._check(is_current)
        gc.collect()  # The cause may be a model that the program has dropped.
        return self._check(is_current)

    def note_edits(self) -> None:
        """Does for a later check() what needs a current follower."""
        strays = []
        for each in list(self._tensors.values()):
            with contextlib.suppress(InvalidArgument):  # which check() raises in its turn
                if stray := self._find_stray(each):
                    strays.append(stray)
        _note_edits(strays)

    def _check(self, is_current: bool) -> None:
        strays = self._find_strays()
        if is_current:
            _note_edits(strays)
        for each, _ in strays:
            if each.is_edited:
                raise InvalidArgument(
                    f"{each.name} has been given other values, which the new ones would overwrite"
                )
        self._check_scripts([tensor for _, tensor in strays])
        self._check_children()

    def _check_scripts(self, strays: list[Any]) -> None:
        """Refuses a TorchScript module that was converted after it was made from a follower's.

        It shares the parameters, but has put copies in place of the buffers, and no hook tells of
        it. A search takes milliseconds, so there is one only when C++ has a new hold on a stray.
        """
        held = {id(x): (x.data_ptr(), x._use_count()) for x in strays if x._use_count() > 1}
        if held and held != self._held and self._buffer_names:
            followed = set(map(id, strays))
            for name, buffer in _list_script_buffers(followed):
                if name in self._buffer_names and not (
                    id(buffer) in followed or self.is_home(buffer)
                ):
                    raise InvalidArgument(
                        f"a TorchScript module has its own copy of {name} (convert a model before"
                        " it is scripted or traced)"
                    )
        self._held = held

    def _check_children(self) -> None:
        """Refuses a replacement that may have been made from the old values, as in quantization."""
        replacements = []
        for (_, key), (parent, child) in list(self._children.items()):
            now = getattr(parent(), "_modules", {}).get(key)
            if not (now is None or now is child() or any(x is child() for x in now.modules())):
                replacements.append((f"{type(parent()).__name__}.{key}", now))
        if not replacements:
            return
        is_tensor = sys.modules["torch"].is_tensor
        found = [each.find() for each in self._tensors.values()]  # kept, so that no id is reused
        watched = set(map(id, found))
        for name, module in replacements:
            state = module.state_dict(keep_vars=True).values()
            if not all(id(x) in watched or (is_tensor(x) and self.is_home(x)) for x in state):
                raise InvalidArgument(
                    f"{name} has been replaced by a module with weights of its own"
                )

    def _find_strays(self) -> list[Stray]:
        return list(filter(None, map(self._find_stray, list(self._tensors.values()))))

    def _find_stray(self, each: Watched) -> Stray | None:
        """None unless it is a stray. Raises InvalidArgument for one that cannot take a copy."""
        tensor = each.find()
        if tensor is None or each.is_unmoved(tensor) or self.is_home(tensor):
            return None
        if why := each.why_not_copy_to(tensor):
            raise InvalidArgument(
                f"{each.name} has left the shared memory, and cannot take a copy since {why}"
            )
        return each, tensor

    def update(self) -> None:
        """Copies the follower's values to each stray, and returns when that is done."""
        for (home, is_home_on_gpu, layout, _), memory in list(self._memories.items()):
            address, is_on_gpu = _locate(memory)
            if address != home:  # A copy is in C order.
                source = _core.wrap(home, *layout, is_home_on_gpu, False, ())
                target = _core.wrap(address, *layout[:2], None, is_on_gpu, False, ())
                _core.copy(source, target, None, None)
        strays = self._find_strays()
        with _using(strays):
            for each, tensor in strays:
                each.copy_to(tensor)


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
    parameters, buffers = (functools.partial(on_assignment, table) for table in TABLES)
    hooks.register_module_parameter_registration_hook(parameters)
    hooks.register_module_buffer_registration_hook(buffers)
