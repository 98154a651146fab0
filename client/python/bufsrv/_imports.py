"""Finds the memory behind any framework's array, without importing a framework."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from bufsrv import _core, _dtypes, _lists, _streams
from bufsrv._array import Array
from bufsrv._errors import Error, InvalidArgument
from bufsrv._tensors import is_tensor, tensor_capsule, tensor_operand

_DL_CUDA_DEVICES = (2, 13)  # device and managed memory
_NO_MASKS = "arrays with a mask are not supported; fill it, or share the mask on its own"
PACK_ADVICE = "; to put or send any other object, use bufsrv.pack"


def import_array(obj: Any, stream: int | None, *, may_copy: bool = False) -> _core.Array:
    """Views `obj`. Work that it has pending is ordered before the work that `stream` names.

    With `may_copy`, only the values matter, and the result need not be `obj`'s own memory.
    """
    if isinstance(obj, Array):
        return obj._handle
    if is_tensor(obj):
        return _core.from_capsule(tensor_capsule(obj, stream, may_copy), obj, False)
    if type(obj).__name__ == "PyCapsule":
        return _core.from_capsule(obj, obj, False)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(obj, numpy.ndarray):
        return _from_numpy(obj)
    if numpy is not None and isinstance(obj, numpy.generic):
        return _from_numpy(numpy.asarray(obj), readonly=True)

    refusal = None
    if hasattr(obj, "__dlpack__"):
        try:
            return _from_dlpack(obj, stream)
        except Error:
            raise
        except Exception as error:  # Producers refuse with all sorts, and may offer another way.
            refusal = error
    try:
        description = getattr(obj, "__cuda_array_interface__", None)
    except Exception as error:
        description, refusal = None, refusal or error
    if description is not None:
        return _from_cuda_interface(obj, description, stream)
    try:
        memory = memoryview(obj)
    except (TypeError, BufferError):
        pass
    except ValueError as error:  # It has been closed, or released.
        refusal = refusal or error
    else:
        return _from_buffer(memory)
    if not refusal and (has_array_interface(obj) or hasattr(obj, "__array__")):
        try:
            return _through_numpy(obj)  # such as a PIL image or a pandas Series
        except Error:
            raise
        except (TypeError, ValueError, ImportError) as error:
            refusal = error
    why = f"it refused ({refusal})" if refusal else "it is not an array"
    raise InvalidArgument(
        f"cannot view a {type(obj).__name__}: {why}. bufsrv takes DLPack, the CUDA Array Interface,"
        f" the buffer protocol and __array__{PACK_ADVICE}"
    ) from refusal


def import_operand(obj: Any, stream: int | None, *, may_copy: bool = False) -> Any:
    """Like import_array(), for one call of the extension, which may read a tensor directly."""
    if is_tensor(obj):
        return tensor_operand(obj, stream, may_copy)
    return import_array(obj, stream, may_copy=may_copy)


def import_values(obj: Any, stream: int | None) -> _core.Array:
    """A source to copy from: any array, or a nested list."""
    if _lists.is_literal(obj):
        return _lists.import_literal(
            obj, lambda leaf: import_array(leaf, stream, may_copy=True), stream
        )
    return import_array(obj, stream, may_copy=True)


def import_plain_numpy(obj: Any) -> _core.Array | None:
    """A short cut of import_values() for the usual NumPy array. None for anything else."""
    if type(obj) is not getattr(sys.modules.get("numpy"), "ndarray", None):
        return None
    return _core.wrap_buffer(obj, _numpy_name(obj.dtype))


_numpy_name = functools.lru_cache(_dtypes.name_of)  # NumPy is slow to name a dtype.


def has_array_interface(obj: object) -> bool:
    """It asks the class first, since a PIL image copies its pixels each time that it is asked."""
    return hasattr(type(obj), "__array_interface__") or hasattr(obj, "__array_interface__")


def _through_numpy(obj: Any) -> _core.Array:
    import numpy

    # __array__() may give a copy, where a write would be lost.
    return _from_numpy(numpy.asarray(obj), readonly=not has_array_interface(obj))


def _from_numpy(array: Any, *, readonly: bool = False) -> _core.Array:
    if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise InvalidArgument(_NO_MASKS)
    # NumPy's own DLPack export knows nothing of ml_dtypes.
    return _core.wrap_buffer(array, _numpy_name(array.dtype), array.strides, readonly)


def _from_dlpack(obj: Any, stream: int | None) -> _core.Array:
    ordering = {}
    if obj.__dlpack_device__()[0] in _DL_CUDA_DEVICES:
        ordering["stream"] = _streams.untagged(stream or 0) or _streams.LEGACY
    try:
        capsule = obj.__dlpack__(max_version=(1, 1), **ordering)
    except TypeError:
        capsule = obj.__dlpack__(**ordering)
    immutable = type(obj).__module__.partition(".")[0] in ("jax", "jaxlib")
    return _core.from_capsule(capsule, obj, immutable)


def _from_cuda_interface(obj: Any, description: Any, stream: int | None) -> _core.Array:
    try:
        if not isinstance(description, Mapping) or description.get("version", 0) not in range(4):
            raise ValueError("it is not a dict of version 0 to 3")
        pointer, readonly = description["data"]
        shape, typestr = description["shape"], str(description["typestr"])
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgument(f"the CUDA Array Interface is malformed: {error!r}") from error
    if description.get("mask") is not None:
        raise InvalidArgument(_NO_MASKS)
    dtype = _dtypes.from_typestr(typestr, description.get("descr"))
    strides = description.get("strides")
    handle = _core.wrap(pointer or 0, dtype, shape, strides, True, bool(readonly), obj)
    producer = _streams.handle_of(description.get("stream"))
    if producer is not None and producer != stream:
        handle.follow(producer, stream)
    return handle


def _from_buffer(memory: memoryview) -> _core.Array:
    if memory.suboffsets:
        raise InvalidArgument("buffers with suboffsets are not supported")
    return _core.wrap_buffer(memory, _dtypes.from_format(memory.format, memory.itemsize))
