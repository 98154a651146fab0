"""Any object as a bundle: its arrays, and a pickle of the rest.

The entry PICKLE has three things in one pickle: each array's shape and dtype, the object's own
pickle, and perhaps the arrays' keys. Without those, array i has the key str(i). A frame has few
keys, so there the arrays lie in the same places, but within the one entry JOINED.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from bufsrv import _core, _dtypes, _exports, _paths, _pickling, _strays
from bufsrv._array import Array
from bufsrv._buffer import Buffer
from bufsrv._errors import InvalidArgument, PermissionDenied

PICKLE: str = _core.pickle_key
JOINED = "bufsrv.arrays"
_EXPORTS: dict[str, Callable[[Any], Any]] = {
    "torch": _exports.to_torch,
    "numpy": _exports.to_numpy,
    "cupy": _exports.to_cupy,
    "jax": _exports.to_jax,
    "bufsrv": Buffer._of,
}


class Packed:
    """An object that is ready for `put` or `send`. It refers to the object's arrays."""

    __slots__ = ("_entries", "_nbytes")

    _entries: dict[str, Any]
    _nbytes: int

    def __init__(self) -> None:
        raise TypeError("packed objects come from bufsrv.pack()")

    @property
    def nbytes(self) -> int:
        """The `slot_bytes` that a writer needs for it."""
        return self._nbytes

    def __repr__(self) -> str:
        return f"<bufsrv.Packed of {len(self._entries) - 1} arrays, {self._nbytes} bytes>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise InvalidArgument("a Packed cannot be pickled; put it, and send the Bundle")


class _Packer(_pickling.ArrayPickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Array):  # Its own pickle would be a reference, not its data.
            return self.take("bufsrv", Array._of(obj._handle.alias()))
        return super().reducer_override(obj)


def pack(obj: object) -> Packed:
    """Prepares anything that pickles for `put` or `send`, and copies no array.

    Those calls copy the arrays of PyTorch, NumPy, CuPy and JAX, at any depth, as they are by then.
    """
    packer = _Packer()
    try:
        body = packer.dumps(obj)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidArgument(f"pack: the object does not pickle: {error}") from error
    fields = [(tuple(array.shape), _dtypes.name_of(array.dtype)) for array in packer.arrays]
    data = pickle.dumps((fields, body, None), 5)
    packed = object.__new__(Packed)
    packed._entries = {str(index): array for index, array in enumerate(packer.arrays)}
    packed._entries[PICKLE] = memoryview(data)
    packed._nbytes = len(data) + sum(a.nbytes + -a.nbytes % _core.alignment for a in packer.arrays)
    return packed


def keyed_by_path(packed: Packed) -> dict[str, Any]:
    """The bundle's entries, with each array's place in the object as its key.

    A follower matches two versions' arrays by key. Numbers would match arrays that only happen to
    be pickled in the same turn. And a cast knows quantized weights by their keys.
    """
    *arrays, data = packed._entries.values()
    fields, body, _ = pickle.loads(data)
    keys = _paths.find_paths(body, len(arrays), taken={PICKLE, JOINED})
    entries = dict(zip(keys, arrays, strict=True))
    entries[PICKLE] = memoryview(pickle.dumps((fields, body, keys), 5))
    return entries


def export(array: _core.Buffer, kind: _pickling.Kind) -> Any:
    return _EXPORTS[kind](array)


def export_tracked(array: _core.Buffer, kind: _pickling.Kind) -> Any:
    exported = export(array, kind)
    if kind == "torch":
        _strays.track(exported)
    return exported


def unpack(
    bundle: _core.Bundle,
    trusted: bool,
    make_array: Callable[[_core.Buffer, _pickling.Kind], Any] = export,
) -> Any:
    is_untrusted = bundle.is_untrusted  # which raises if it is closed
    if not bundle.contains(PICKLE):
        raise InvalidArgument("unpack: the bundle was not made from bufsrv.pack(); use its torch()")
    if is_untrusted and not trusted:
        raise PermissionDenied(
            "unpack: it runs pickle, and so whatever code the bundle's maker chose. It is from"
            " a file, or from a daemon that other users can write to, or is a copy of such a one;"
            " if you trust whoever can have made it, pass trusted=True"
        )
    fields, body, keys = pickle.loads(bundle.read(PICKLE))
    if bundle.is_follower:
        _strays.warn_of_pickled(body)
    key_of = keys.__getitem__ if keys else str
    if bundle.contains(JOINED):
        bundle = bundle.carve([(str(index), *field) for index, field in enumerate(fields)])
    return _pickling.loads(body, lambda index, kind: make_array(bundle.get(key_of(index)), kind))
