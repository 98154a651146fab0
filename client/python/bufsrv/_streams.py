"""The frameworks' CUDA streams."""

import sys
from typing import Any

from bufsrv._errors import InvalidArgument

LEGACY = 1  # how DLPack and the CUDA Array Interface spell the default stream
_PER_THREAD = 2
# Every GPU's default stream has the same handle. This bit, with the GPU's index in the second byte,
# tells the extension whose is meant.
_TAG = 1 << 62


def handle_of(stream: Any) -> int | None:
    """The cudaStream_t behind a `stream=` argument. That of a default stream may have a tag."""
    if stream is None:
        return None
    handle = stream if type(stream) is int else getattr(stream, "cuda_stream", None)  # PyTorch
    if handle is None:
        handle = _other_handle(stream)
    if type(handle) is not int or not 0 <= handle < 1 << 63:
        raise InvalidArgument(f"stream must be a CUDA stream or its handle, not {stream!r}")
    if handle <= _PER_THREAD and stream is not handle and 0 <= (gpu := _gpu_of(stream)) < 256:
        return _TAG | gpu << 8 | handle
    return handle


def untagged(handle: int) -> int:
    """A result of handle_of(), as CUDA knows it."""
    return handle & 0xFF if handle >> 16 == _TAG >> 16 else handle


def _gpu_of(stream: Any) -> int:
    """The GPU that a stream of PyTorch or CuPy is on. -1 if it does not say."""
    gpu = getattr(stream, "device_index", None)
    if gpu is None:
        gpu = getattr(stream, "device_id", None)
    return gpu if type(gpu) is int else -1


def _other_handle(stream: Any) -> object:
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        return int((protocol() if callable(protocol) else protocol)[1])
    if not hasattr(stream, "synchronize"):  # Arrays have a `ptr` or a `handle` too.
        return None
    for attribute in ("ptr", "handle", "native_handle"):  # CuPy; Numba and PyCUDA; torch.Stream
        handle = getattr(stream, attribute, None)
        if handle is not None:
            return int(getattr(handle, "value", handle) or 0)
    return None


def is_capturing() -> bool:
    """Whether a loaded framework's current stream is capturing a graph. The extension calls it."""
    try:
        return _is_capturing()
    except (RuntimeError, AttributeError):  # Its context has failed, or it is half imported.
        return False


def _is_capturing() -> bool:
    torch = sys.modules.get("torch.cuda")
    if torch is not None and torch.is_initialized() and torch.is_current_stream_capturing():
        return True
    cupy = sys.modules.get("cupy.cuda")
    if cupy is not None:
        stream = cupy.get_current_stream()
        # The default stream cannot capture, and asking would make a context.
        return bool(stream.ptr > LEGACY and stream.is_capturing())
    return False
