"""Hands memory to each framework, by the route that keeps it alive and copies nothing."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any

from bufsrv import _core, _dtypes
from bufsrv._errors import NotExportable

if TYPE_CHECKING:
    from numpy.typing import NDArray

DL_CPU = 1
DL_CUDA = 2
_JAX_ALIGNMENT = 16


def dlpack_device(handle: _core.Array) -> tuple[int, int]:
    return (DL_CUDA, handle.gpu) if handle.gpu >= 0 else (DL_CPU, 0)


def interface(handle: _core.Array, typestr: str | None = None) -> dict[str, Any]:
    """The dict of NumPy's array interface, or of CUDA's."""
    description = {
        "version": 3,
        "shape": handle.shape,
        "strides": None if handle.contiguous else handle.strides,
        "typestr": typestr or _dtypes.TYPESTRS[handle.dtype],
        "data": (handle.ptr, handle.readonly),
    }
    if handle.gpu >= 0:
        description["stream"] = None
    return description


def _share_on_gpu(handle: _core.Array, framework: str, *also: str) -> _core.Array:
    """Keeps the memory alive, for a framework that takes a pointer, strides and an owner."""
    _core.check_exportable(handle, negative_strides=True)
    if handle.gpu < 0:
        raise NotExportable(f"{framework} needs GPU memory; move the array with convert or put")
    if handle.dtype not in _dtypes.TYPESTRS and handle.dtype not in also:
        raise NotExportable(f"{framework} has no {handle.dtype}; convert it, or view() its bits")
    return handle.alias()


@functools.cache
def import_torch() -> Any:
    """Returns PyTorch. From then on, multiprocessing sends tensors over buffers by reference."""
    importlib.import_module("bufsrv._reductions")
    return sys.modules["torch"]


def expect_tensors() -> None:
    """Does the same for a program that has imported PyTorch, and may make such tensors itself."""
    if "torch" in sys.modules:
        import_torch()


def to_torch(handle: _core.Array) -> Any:
    torch = import_torch()
    if (dtype := handle.dtype).startswith("float8"):  # The DLPack of older versions has none.
        if not hasattr(torch, dtype):
            raise NotExportable(f"this PyTorch has no {dtype}; update it, or view() the bits")
        return to_torch(handle.view("uint8")).view(getattr(torch, dtype))
    # A capsule, because asking an object for one takes PyTorch many times longer. Unversioned,
    # because every version takes it, and PyTorch has no read-only tensors anyway.
    return torch.from_dlpack(_core.to_capsule(handle, False))


def to_cupy(handle: _core.Array) -> Any:
    share = _share_on_gpu(handle, "CuPy", "bfloat16")
    import cupy

    dtype = _dtypes.to_numpy(share.dtype)
    with cupy.cuda.Device(share.gpu):
        if share.nbytes == 0:
            return cupy.empty(share.shape, dtype)
        reaches = [(n - 1) * stride for n, stride in zip(share.shape, share.strides, strict=True)]
        behind = -sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + dtype.itemsize
        memory = cupy.cuda.UnownedMemory(share.ptr - behind, size, share, share.gpu)
        pointer = cupy.cuda.MemoryPointer(memory, behind)
        return cupy.ndarray(share.shape, dtype, pointer, share.strides)


def to_numba(handle: _core.Array) -> Any:
    share = _share_on_gpu(handle, "Numba")
    from numba import cuda

    with cuda.gpus[share.gpu]:
        return cuda.from_cuda_array_interface(interface(share), owner=share, sync=False)


@functools.cache
def _pycuda_pointer() -> Any:
    from pycuda import driver

    class Pointer(driver.PointerHolderBase):  # type: ignore[misc]
        """An array's `gpudata`. PyCUDA keeps this object alive, and this keeps the memory."""

        def __init__(self, share: _core.Array) -> None:
            super().__init__()
            self._share = share

        def get_pointer(self) -> int:
            return self._share.ptr

        __int__ = __index__ = get_pointer

    return Pointer


def to_pycuda(handle: _core.Array) -> Any:
    share = _share_on_gpu(handle, "PyCUDA")
    from pycuda.gpuarray import GPUArray

    dtype = _dtypes.to_numpy(share.dtype)
    return GPUArray(share.shape, dtype, gpudata=_pycuda_pointer()(share), strides=share.strides)


class _ForJax:
    """Gives JAX an unversioned capsule even for read-only memory, since JAX never writes."""

    def __init__(self, handle: _core.Array) -> None:
        self._handle = handle

    def __dlpack__(self, **_: object) -> Any:
        return _core.to_capsule(self._handle, False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self._handle)


def to_jax(handle: _core.Array) -> Any:
    import jax

    if handle.is_follower:
        raise NotExportable(
            "JAX assumes that an array never changes, and a follower's does; use get() for each"
            " version, or pack NumPy arrays"
        )
    _core.check_exportable(handle, negative_strides=False)
    dtype = _dtypes.to_numpy(handle.dtype)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise NotExportable(f"JAX would narrow {handle.dtype}; set jax_enable_x64, or convert it")
    if handle.ptr % _JAX_ALIGNMENT:
        raise NotExportable(
            f"JAX needs a pointer aligned to {_JAX_ALIGNMENT} bytes; make a copy with convert"
        )
    try:
        array = jax.dlpack.from_dlpack(_ForJax(handle), copy=False)
    except (RuntimeError, ValueError) as error:
        raise NotExportable(
            f"JAX cannot view this array in place ({error}); make a copy with convert"
        ) from error
    if handle.nbytes and array.unsafe_buffer_pointer() != handle.ptr:
        raise NotExportable("JAX would copy this array; make an aligned copy with convert")
    return array


class _ForNumpy:
    def __init__(self, handle: _core.Array, itemsize: int) -> None:
        self._share = handle.alias()
        self.__array_interface__ = interface(handle, f"|V{itemsize}")


def to_numpy(handle: _core.Array) -> NDArray[Any]:
    import numpy

    dtype = _dtypes.to_numpy(handle.dtype)
    if handle.gpu < 0 and handle.nbytes:
        shared: numpy.ndarray = numpy.asarray(_ForNumpy(handle, dtype.itemsize)).view(dtype)
        return shared
    array = numpy.empty(handle.shape, dtype)
    _core.copy(handle, _core.wrap_buffer(array, handle.dtype), None, None)
    return array
