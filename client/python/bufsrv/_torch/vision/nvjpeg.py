"""Decodes batches of JPEGs with the nvJPEG that torchvision has loaded.

torchvision's own call does not interpolate the chroma, so its pixels are not libjpeg's.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray

# From nvjpeg.h.
_BACKEND_GPU_HYBRID, _BACKEND_HARDWARE = 2, 3
_HW_DECODE_NO_PIPELINE = 1
_UPSAMPLING_WITH_INTERPOLATION = 1 << 5
_OUTPUT_RGBI = 5
_WORDS_PER_IMAGE = 8  # nvjpegImage_t has four pointers, and then four pitches.


class Files(NamedTuple):
    """JPEGs of one sampling."""

    sampling: int
    # 4 x N: the files' offsets on the host and their sizes, their pixels' offsets and pitches.
    table: NDArray[numpy.uint64]


@functools.cache
def _find_library() -> ctypes.CDLL | None:
    importlib.import_module("torchvision.io")
    libraries = map(ctypes.CDLL, sorted(torch.ops.loaded_libraries))
    return next((each for each in libraries if hasattr(each, "nvjpegDecodeBatched")), None)


def is_available() -> bool:
    """It does not start CUDA."""
    return _find_library() is not None


def _create_handle(library: ctypes.CDLL) -> ctypes.c_void_p | None:
    """Without its pipeline, the hardware back end has one stream for each engine, and not two.

    CUDA has 8 queues for all streams, and one that lands in the training's waits for a whole step.
    """
    handle = ctypes.c_void_p()
    for backend, flags in ((_BACKEND_HARDWARE, _HW_DECODE_NO_PIPELINE), (_BACKEND_GPU_HYBRID, 0)):
        flags |= _UPSAMPLING_WITH_INTERPOLATION
        if library.nvjpegCreateEx(backend, None, None, flags, ctypes.byref(handle)) == 0:
            return handle
    return None


class Decoder:
    """For one thread, on its current GPU. It lasts as long as the process."""

    def __init__(self, stream: int) -> None:
        self._stream = ctypes.c_void_p(stream)
        # A state takes milliseconds to change its sampling, so each sampling has its own.
        self._states: dict[int, ctypes.c_void_p] = {}

    @functools.cached_property
    def _handle(self) -> ctypes.c_void_p | None:
        library = _find_library()
        return None if library is None else _create_handle(library)

    def decode(self, files: Files, host: int, device: int) -> bool:
        """Queues the decoding to RGB. Offsets count from those addresses. False on a refusal."""
        library, handle = _find_library(), self._handle
        if library is None or handle is None:
            return False
        if (state := self._states.get(files.sampling)) is None:
            if library.nvjpegJpegStateCreate(handle, ctypes.byref(state := ctypes.c_void_p())):
                return False
            self._states[files.sampling] = state
        begins, sizes, offsets, pitches = files.table
        addresses = begins + host
        images = numpy.zeros((len(begins), _WORDS_PER_IMAGE), numpy.uint64)
        images[:, 0], images[:, 4] = offsets + device, pitches
        return not (
            library.nvjpegDecodeBatchedInitialize(handle, state, len(images), 1, _OUTPUT_RGBI)
            or library.nvjpegDecodeBatched(
                handle, state, addresses.ctypes, sizes.ctypes, images.ctypes, self._stream
            )
        )
