"""Decodes batches of JPEGs with the nvJPEG that torchvision has loaded.

torchvision's own call does not interpolate the chroma, so its pixels are not libjpeg's.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

# From nvjpeg.h.
_BACKENDS = (3, 2)  # NVJPEG_BACKEND_HARDWARE, then NVJPEG_BACKEND_GPU_HYBRID
_UPSAMPLING_WITH_INTERPOLATION = 1 << 5
_OUTPUT_RGBI = 5
_WORDS_PER_IMAGE = 8  # nvjpegImage_t has four pointers, and then four pitches.


class File(NamedTuple):
    address: int  # on the host
    nbytes: int
    pixels: int  # the address on the GPU
    pitch: int


@functools.cache
def _find_library() -> ctypes.CDLL | None:
    importlib.import_module("torchvision.io")
    libraries = map(ctypes.CDLL, sorted(torch.ops.loaded_libraries))
    return next((each for each in libraries if hasattr(each, "nvjpegDecodeBatched")), None)


def is_available() -> bool:
    """It does not start CUDA."""
    return _find_library() is not None


class Decoder:
    """For one thread, on its current GPU. It lasts as long as the process."""

    def __init__(self, stream: int) -> None:
        self._stream = ctypes.c_void_p(stream)

    @functools.cached_property
    def _session(self) -> tuple[ctypes.CDLL, ctypes.c_void_p, ctypes.c_void_p] | None:
        if (library := _find_library()) is None:
            return None
        handle, state = ctypes.c_void_p(), ctypes.c_void_p()
        for backend in _BACKENDS:
            flags = _UPSAMPLING_WITH_INTERPOLATION
            if library.nvjpegCreateEx(backend, None, None, flags, ctypes.byref(handle)) == 0:
                if library.nvjpegJpegStateCreate(handle, ctypes.byref(state)) == 0:
                    return library, handle, state
                library.nvjpegDestroy(handle)
        return None

    def decode(self, files: Sequence[File]) -> bool:
        """Queues the decoding to interleaved RGB. False if nvJPEG refuses any of the files."""
        if self._session is None:
            return False
        library, handle, state = self._session
        count = len(files)
        addresses, sizes, pixels, pitches = zip(*files, strict=True)
        images = (ctypes.c_size_t * (_WORDS_PER_IMAGE * count))()
        images[::_WORDS_PER_IMAGE], images[4::_WORDS_PER_IMAGE] = [*pixels], [*pitches]
        words = ctypes.c_size_t * count
        return not (
            library.nvjpegDecodeBatchedInitialize(handle, state, count, 1, _OUTPUT_RGBI)
            or library.nvjpegDecodeBatched(
                handle, state, words(*addresses), words(*sizes), images, self._stream
            )
        )
