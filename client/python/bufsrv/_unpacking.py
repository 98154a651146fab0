"""Makes the object that a bundle was packed from. See _packing.py for the format."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from bufsrv import _core, _dtypes, _exports, _following, _pickling
from bufsrv._buffer import Buffer
from bufsrv._errors import InvalidArgument, PermissionDenied
from bufsrv._packing import JOINED, PICKLE, Entries, Header

# NumPy arrays are read from a GPU at least this much at a time, since a transfer is slow to start.
_READ_AHEAD_BYTES = 128 << 10

_numpy_dtype = functools.cache(_dtypes.to_numpy)


def _to_cupy(array: _core.Array) -> Any:
    if array.gpu >= 0:
        return _exports.to_cupy(array)
    import cupy

    return cupy.asarray(_exports.to_numpy(array))


_EXPORTS: dict[str, Callable[[Any], Any]] = {
    "torch": _exports.to_torch,
    "numpy": _exports.to_numpy,
    "cupy": _to_cupy,
    "jax": _exports.to_jax,
    "bufsrv": Buffer._of,
}


def export(array: _core.Array, kind: _pickling.Kind) -> Any:
    return _EXPORTS[kind](array)


def unpack(
    bundle: _core.Bundle,
    trusted: bool,
    make_array: Callable[[_core.Buffer, _pickling.Kind], Any] | None = None,
) -> Any:
    """`make_array` turns an entry into an array. By default that is over the entry's memory."""
    is_untrusted = bundle.is_untrusted  # which raises if it is closed
    if not bundle.contains(PICKLE):
        raise InvalidArgument("unpack: the bundle was not made from bufsrv.pack(); use its torch()")
    if is_untrusted and not trusted:
        raise PermissionDenied(
            "unpack: it runs pickle, and so whatever code the bundle's maker chose. It is from"
            " a file, or from a daemon that other users can write to, or is a copy of such a one;"
            " if you trust whoever can have made it, pass trusted=True"
        )
    data, joined = _read_pickle(bundle)
    header = Header.parse(data)
    entries = Entries(bundle, header)
    if (record := _following.record_of(bundle)) is not None:
        return record.unpack(entries, data, export)
    numpy_arrays: _NumpyArrays | None = None

    def fetch(index: int, kind: _pickling.Kind) -> Any:
        nonlocal numpy_arrays
        if kind != "numpy" or make_array is not None:
            return (make_array or export)(entries.get(index), kind)
        numpy_arrays = numpy_arrays or _NumpyArrays(entries, joined)
        return numpy_arrays.make(index)

    return _pickling.loads(header.body, header.views, fetch, bundle.device)


def _read_pickle(bundle: _core.Bundle) -> tuple[bytes, bytes]:
    """The entry PICKLE; and of a small frame on a GPU, JOINED too, from the same transfer."""
    is_small = bundle.nbytes <= _READ_AHEAD_BYTES and bundle.device != "cpu"
    if is_small and bundle.keys() == [JOINED, PICKLE] and not bundle.memory.is_follower:
        whole = bundle.memory.read()
        (joined_at, _), (pickle_at, _) = bundle.list_offsets([JOINED, PICKLE])
        return whole[pickle_at:], whole[joined_at:]
    return bundle.get(PICKLE).read(), b""


class _NumpyArrays:
    """Does what _exports.to_numpy() does for each entry, in a fraction of the time."""

    def __init__(self, entries: Entries, start: bytes) -> None:
        """`start` is as much of the memory as has been read from the GPU."""
        import numpy

        self._ndarray = numpy.ndarray
        self._entries, self._fields = entries, entries.header.fields
        self._memory, self._offsets = entries.locate()
        self._is_on_gpu = self._memory.gpu >= 0
        # All of the memory, or the part that was last read from the GPU.
        self._bytes: Any = start if self._is_on_gpu else _exports.to_numpy(self._memory)
        self._begin = 0

    def make(self, index: int) -> Any:
        offset, name = self._offsets[index]
        shape, dtype = self._fields[index][0], _numpy_dtype(name)
        if not self._is_on_gpu:
            return self._ndarray(shape, dtype, self._bytes, offset)
        nbytes = math.prod(shape) * dtype.itemsize
        if not 0 < nbytes < _READ_AHEAD_BYTES:
            return _exports.to_numpy(self._entries.get(index))
        if not 0 <= offset - self._begin <= len(self._bytes) - nbytes:
            ahead = self._memory.index((slice(offset, offset + _READ_AHEAD_BYTES),))
            self._bytes, self._begin = _exports.to_numpy(ahead), offset
        return self._ndarray(shape, dtype, self._bytes, offset - self._begin).copy()
