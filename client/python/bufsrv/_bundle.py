"""Bundle: several arrays in one allocation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from bufsrv import _core, _dtypes, _exports
from bufsrv._buffer import Buffer, Framed
from bufsrv._errors import InvalidArgument, NotFound
from bufsrv._imports import import_values
from bufsrv._streams import handle_of


class Bundle(Framed, Mapping[str, Buffer]):
    """A read-only mapping of keys to Buffers. Each of them keeps the whole bundle's memory."""

    __slots__ = ("__weakref__", "_handle", "_place")

    _handle: _core.Bundle

    def __init__(self) -> None:
        raise TypeError("bundles come from a Client and from channels")

    @classmethod
    def _of(cls, handle: _core.Bundle) -> Bundle:
        bundle = object.__new__(cls)
        bundle._handle = handle
        return bundle

    def __getitem__(self, key: str) -> Buffer:
        if key not in self:
            raise NotFound(f"the bundle has no key {key!r}")
        return Buffer._of(self._handle.get(key))

    def __contains__(self, key: object) -> bool:
        try:
            return isinstance(key, str) and self._handle.contains(key)
        except TypeError:  # UTF-8 cannot encode it
            return False

    def __iter__(self) -> Iterator[str]:
        return iter(self._handle.keys())

    def __len__(self) -> int:
        return self._handle.size

    # As for a Buffer. A Mapping's would compare Buffers that are made for the purpose.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def device(self) -> str:
        return self._handle.whole.device

    @property
    def nbytes(self) -> int:
        """With the padding that aligns each array."""
        return self._handle.whole.nbytes

    @property
    def metadata(self) -> dict[str, str]:
        return self._handle.whole.metadata

    def _export(self, export: Callable[[_core.Array], Any]) -> dict[str, Any]:
        return {key: export(self._handle.get(key)) for key in self}

    def torch(self) -> dict[str, Any]:
        return self._export(_exports.to_torch)

    def cupy(self) -> dict[str, Any]:
        return self._export(_exports.to_cupy)

    def jax(self) -> dict[str, Any]:
        return self._export(_exports.to_jax)

    def numpy(self) -> dict[str, Any]:
        """Views on the cpu, and copies from a GPU."""
        return self._export(_exports.to_numpy)

    def close(self, stream: Any = None) -> None:
        """Lets go of the memory. Views stay valid; if there are none, it follows only `stream`."""
        self._handle.whole.close(handle_of(stream))

    def __enter__(self) -> Bundle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer._of(self._handle.whole).__reduce__()

    def __repr__(self) -> str:
        keys = self._handle.keys()
        shown = ", ".join(map(repr, keys[:4])) + (f" and {len(keys) - 4} more" if keys[4:] else "")
        closed = "" if self._handle.whole.usable else " closed"
        return f"<bufsrv.Bundle of {shown or 'nothing'} on {self.device}{closed}>"


def wrap(handle: _core.Buffer | _core.Bundle) -> Buffer | Bundle:
    return Buffer._of(handle) if isinstance(handle, _core.Buffer) else Bundle._of(handle)


def fields_of(specs: Mapping[str, Any]) -> list[tuple[str, Any, str]]:
    """Reads {key: (shape, dtype)}."""
    fields = []
    for key, spec in specs.items():
        if not isinstance(spec, (tuple, list)) or len(spec) != 2:
            raise InvalidArgument(f"{key!r} must map to (shape, dtype), not to {spec!r}")
        fields.append((key, spec[0], _dtypes.name_of(spec[1])))
    return fields


def import_arrays(arrays: Mapping[str, Any], stream: int | None) -> list[tuple[str, _core.Array]]:
    imported = []
    for key, array in arrays.items():
        if isinstance(array, Mapping):
            raise InvalidArgument(
                f"{key!r} is a dict, and a bundle is flat; join the keys with '.'"
            )
        try:
            imported.append((key, import_values(array, stream)))
        except InvalidArgument as error:
            raise InvalidArgument(f"{key!r}: {error}") from error
    return imported
