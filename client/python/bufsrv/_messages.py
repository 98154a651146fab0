"""Turns a request or a reply into a message for the extension, and back.

An array, or a flat dict of arrays, needs no pickle, and so suits C++ too. Plain arrays arrive as
the receiver's framework has them. Any other, such as a sparse tensor, keeps its class.
"""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Iterator
from typing import Any, cast

from bufsrv import _core, _dtypes, _exports, _pickler, _pickling
from bufsrv._array import Array
from bufsrv._bundle import Bundle, import_source
from bufsrv._errors import InvalidArgument
from bufsrv._unpacking import export

# (kind, [key, array, key, array, ...], a pickle or an error's text)
Message = tuple[int, list[Any], bytes]
ARRAY, DICT, OBJECT, ERROR = range(4)

_ANY = cast(_pickling.Kind, "any")  # the kind of a plain array in a pickle
_KINDS: dict[str | None, _pickling.Kind] = {
    "reduce_numpy": "numpy",
    "reduce_tensor": "torch",
    "reduce_cupy": "cupy",
    "reduce_jax": "jax",
    "reduce_bufsrv": "bufsrv",
}


@functools.lru_cache(1024)
def _kind_of_type(kind: type) -> _pickling.Kind | None:
    if kind is getattr(sys.modules.get("numpy"), "memmap", None):
        return "numpy"
    found = _KINDS.get(_pickler.reducer_for(kind))
    return None if found == "torch" and kind is not sys.modules["torch"].Tensor else found


def kind_of(obj: Any) -> _pickling.Kind | None:
    """The framework of a plain array: one that is dense, and that any framework could have."""
    kind = _kind_of_type(type(obj))  # type: ignore[arg-type]
    if kind is None or kind == "bufsrv":
        return kind
    if kind == "torch":
        is_dense = obj.layout is sys.modules["torch"].strided and not obj.is_nested
        if not is_dense or not (obj.is_cuda or obj.is_cpu):
            return None
    elif kind == "jax" and len(obj.devices()) > 1:
        return None
    return kind if obj.ndim <= _core.max_rank and _dtypes.entry_dtype(obj.dtype) else None


class _MessagePickler(_pickler.Pickler):
    """Takes each plain array out as it is, whatever memory it shares with others."""

    is_read_later = False

    def __init__(self) -> None:
        super().__init__()
        self.first: Any = None  # of the plain arrays
        self.unusual: type | None = None  # of the first array that is not plain
        self._parts: dict[int, Any] = {}  # of such arrays, by id()

    def append(self, trailer: bytes) -> bytes:
        """Returns the pickle, the trailer and the trailer's size, without a copy of the pickle."""
        self._file.write(trailer + len(trailer).to_bytes(8, "little"))
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> _pickler.Reduction:
        if kind_of(obj) is not None and id(obj) not in self._parts:
            self.first = obj if self.first is None else self.first
            return self.take(_ANY, obj)
        if isinstance(obj, Bundle):
            return dict, (list(obj.items()),)
        reduction = super().reducer_override(obj)
        if _pickler.reducer_for(type(obj)) not in (None, "reduce_generator"):
            self.unusual = self.unusual or type(obj)
            self._parts.update((id(part), part) for part in _leaves(reduction))
        return reduction


class _ResultPickler(_MessagePickler):
    """Also notes whether a list of a stacked result may have items that belong to single calls."""

    def __init__(self, calls: int) -> None:
        super().__init__()
        self._calls = calls
        self.has_doubtful_list = False

    def persistent_id(self, obj: Any) -> None:
        if type(obj) is list and obj and self._calls > 1 and not self.has_doubtful_list:
            self.has_doubtful_list = len(obj) == self._calls or not has_arrays(obj)


class DoubtfulList(InvalidArgument):
    """A stacked result could be split in more than one way."""


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) not in (tuple, list, dict):
        yield value
        return
    for each in value.values() if type(value) is dict else value:
        yield from _leaves(each)


def has_arrays(obj: object) -> bool:
    pickler = _MessagePickler()
    pickler.take_apart(obj, "the reply")
    return pickler.first is not None or pickler.unusual is not None


def encode(obj: Any, what: str, calls: int = 0) -> tuple[Message, Any]:
    """Returns the message, and its first plain array or None. A stacked result has its `calls`."""
    if kind_of(obj) is not None:
        return (ARRAY, ["", import_source(obj, None)], b""), obj
    is_mapping = type(obj) is dict or type(obj) is Bundle
    if is_mapping and all(type(key) is str and kind_of(value) for key, value in obj.items()):
        return (DICT, import_source(obj, None), b""), next(iter(obj.values()), None)
    pickler = _ResultPickler(calls) if calls else _MessagePickler()
    division = pickler.take_apart(obj, what)[1]
    if calls and pickler.unusual:
        raise _unstackable(what, pickler.unusual.__name__)
    if (
        isinstance(pickler, _ResultPickler)
        and pickler.has_doubtful_list
        and pickler.first is not None
    ):
        raise DoubtfulList
    arrays = import_source(dict(enumerate(pickler.arrays + division.entries)), None)
    arrays[::2] = [""] * (len(arrays) // 2)
    unusual = pickler.unusual and pickler.unusual.__name__
    text = pickler.append(pickle.dumps((division.views, unusual), 5))
    return (OBJECT, arrays, text), pickler.first


def _unstackable(what: str, name: str) -> InvalidArgument:
    return InvalidArgument(
        f"{what} has a {name} that is not a plain dense array of numbers, and only those can be"
        " stacked and split; convert it, or serve with stack=False"
    )


class Receiver:
    """Makes objects of messages, with their plain arrays as one kind.

    With a `gpu`, it copies each tensor there by PyTorch, and does not wait for that. PyTorch could
    not send GPU memory to another process unless it had allocated that itself.
    """

    def __init__(self, kind: _pickling.Kind, gpu: str | None = None) -> None:
        self._kind = kind
        self.gpu = gpu

    @staticmethod
    def of_reply(first: Any) -> Receiver:
        """For the reply to a request whose first plain array is that."""
        kind = _kind_of_type(type(first)) or "numpy"  # type: ignore[arg-type]
        return Receiver(kind, str(first.device) if kind == "torch" and first.is_cuda else None)

    def _make(self, array: _core.Array, kind: _pickling.Kind) -> Any:
        if kind == "bufsrv":
            return Array._of(array)
        made = export(array, kind)
        return (
            made.to(self.gpu, non_blocking=True, copy=True)
            if self.gpu and kind == "torch"
            else made
        )

    def decode(self, message: Message, *, is_stacked: bool = False) -> Any:
        form, arrays, text = message
        if form == ARRAY:
            return self._make(arrays[1], self._kind)
        if form == DICT:
            pairs = zip(arrays[::2], arrays[1::2], strict=True)
            return {key: self._make(array, self._kind) for key, array in pairs}
        views, unusual = pickle.loads(text[-8 - int.from_bytes(text[-8:], "little") : -8])
        if is_stacked and unusual:
            raise _unstackable("the request", unusual)

        def fetch(index: int, own: _pickling.Kind) -> Any:
            return self._make(arrays[2 * index + 1], self._kind if own == _ANY else own)

        if views:
            _exports.import_torch()
        return _pickling.loads(
            text, views, fetch, self.gpu or (arrays[-1].device if arrays else "cpu")
        )
