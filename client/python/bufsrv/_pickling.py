"""Pickles an object without its arrays, which travel beside the pickle.

Pickles name the functions of this module, so they must keep their names and their arguments.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any, Literal, NoReturn

from bufsrv import _core, _dtypes
from bufsrv._errors import InvalidArgument

Kind = Literal["torch", "numpy", "cupy", "jax", "bufsrv"]

# A subclass of Tensor that overrides any of these is more than its memory and its __dict__.
_PICKLING_METHODS = ("__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__")


class ArrayPickler(pickle.Pickler):
    """Takes the arrays out of one object. Each is a plain one that nothing else can resize."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5)
        self.arrays: list[Any] = []

    def dumps(self, obj: object) -> bytes:
        self.dump(obj)
        return self._file.getvalue()

    def takes(self, kind: Kind, array: Any) -> bool:
        """Whether to take the array out. Otherwise it pickles as it always does."""
        return bool(array.ndim <= _core.max_rank and _is_supported(array.dtype))

    def take(self, kind: Kind, array: Any) -> tuple[Any, ...]:
        self.arrays.append(array)
        return array_at, (len(self.arrays) - 1, kind)

    def reducer_override(self, obj: Any) -> Any:
        modules = sys.modules
        if isinstance(obj, getattr(modules.get("torch"), "Tensor", ())):
            return self._reduce_tensor(obj)
        for kind in ("numpy", "cupy"):
            if type(obj) is getattr(modules.get(kind), "ndarray", None) and self.takes(kind, obj):
                if obj.flags.f_contiguous and not obj.flags.c_contiguous:
                    return transpose_array, (obj.T,)
                return self.take(kind, obj.view())
        is_jax = isinstance(obj, getattr(modules.get("jax"), "Array", ()))
        if is_jax and self.takes("jax", obj) and len(obj.devices()) == 1:
            return self.take("jax", obj)
        return NotImplemented

    def _reduce_tensor(self, tensor: Any) -> Any:
        torch = sys.modules["torch"]
        kind = type(tensor)
        # A Parameter pickles as its `data`, which then comes here.
        if kind is not torch.Tensor and any(
            getattr(kind, name, None) is not getattr(torch.Tensor, name, None)
            for name in _PICKLING_METHODS
        ):
            return NotImplemented
        is_strided = tensor.layout is torch.strided and not (
            tensor.is_nested or tensor.is_quantized
        )
        if not (is_strided and (tensor.is_cpu or tensor.is_cuda) and self.takes("torch", tensor)):
            return NotImplemented
        if kind is not torch.Tensor or tensor.requires_grad or tensor.__dict__:
            arguments = tensor.as_subclass(torch.Tensor).detach(), kind, tensor.requires_grad
            return dress_tensor, arguments, tensor.__dict__ or None, None, None, set_attributes
        if not tensor.is_contiguous():
            # A tensor such as a channels-last one keeps its strides.
            order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
            if (dense := tensor.permute(order)).is_contiguous():
                return permute_tensor, (dense, sorted(range(tensor.ndim), key=order.__getitem__))
        return self.take("torch", tensor.detach())


class _ArrayUnpickler(pickle.Unpickler):
    fetch: Callable[[int, Kind], Any]

    def find_class(self, module: str, name: str, /) -> Any:
        if (module, name) == (__name__, array_at.__name__):
            return self.fetch
        return super().find_class(module, name)


def loads(data: bytes, fetch: Callable[[int, Kind], Any]) -> Any:
    """Undoes ArrayPickler.dumps(). `fetch` gives the array with an index, once for each."""
    unpickler = _ArrayUnpickler(io.BytesIO(data))
    unpickler.fetch = fetch
    return unpickler.load()


def _is_supported(dtype: Any) -> bool:
    try:
        return _core.is_dtype(_dtypes.name_of(dtype))
    except InvalidArgument:
        return False


def array_at(index: int, kind: Kind) -> NoReturn:
    raise InvalidArgument("this pickle's arrays lie in its bundle; call the bundle's unpack()")


def transpose_array(array: Any) -> Any:
    return array.T


def permute_tensor(tensor: Any, order: list[int]) -> Any:
    return tensor.permute(order)


def dress_tensor(tensor: Any, kind: type, requires_grad: bool) -> Any:
    return sys.modules["torch"].Tensor._make_subclass(kind, tensor, requires_grad)


def set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)
