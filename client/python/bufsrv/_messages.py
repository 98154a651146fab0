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
        self.first_kind: _pickling.Kind | None = None
        self.unusual: type | None = None  # of the first array that is not plain
        self._parts: dict[int, Any] = {}  # of such arrays, by id()

    def reducer_override(self, obj: Any) -> _pickler.Reduction:
        if (kind := kind_of(obj)) is not None and id(obj) not in self._parts:
            self.first_kind = self.first_kind or kind
            return self.take(_ANY, obj)
        if isinstance(obj, Bundle):
            return dict, (list(obj.items()),)
        reduction = super().reducer_override(obj)
        if _pickler.reducer_for(type(obj)) not in (None, "reduce_generator"):
            self.unusual = self.unusual or type(obj)
            self._parts.update((id(part), part) for part in _leaves(reduction))
        return reduction


class _ResultPickler(_MessagePickler):
    """Also notes whether a list with no array has as many items as the batch has calls."""

    def __init__(self, calls: int) -> None:
        super().__init__()
        self._calls = calls
        self.has_column = False

    def persistent_id(self, obj: Any) -> None:
        if type(obj) is list and len(obj) == self._calls > 1:
            self.has_column = self.has_column or not has_arrays(obj)


class ColumnError(InvalidArgument):
    """A stacked result has a list that may, or may not, have an item for each call."""


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) not in (tuple, list, dict):
        yield value
        return
    for each in value.values() if type(value) is dict else value:
        yield from _leaves(each)


def has_arrays(obj: object) -> bool:
    pickler = _MessagePickler()
    pickler.take_apart(obj, "the reply")
    return bool(pickler.first_kind or pickler.unusual)


def encode(obj: Any, what: str, calls: int = 0) -> tuple[Message, _pickling.Kind]:
    """Returns the message, and the kind of the first array. A stacked result has its `calls`."""
    if (kind := kind_of(obj)) is not None:
        return (ARRAY, ["", import_source(obj, None)], b""), kind
    if type(obj) is dict or isinstance(obj, Bundle):
        kinds = [type(key) is str and kind_of(value) for key, value in obj.items()]
        if all(kinds):
            first = kinds[0] if kinds else None
            return (DICT, import_source(obj, None), b""), first or "numpy"
    pickler = _ResultPickler(calls) if calls else _MessagePickler()
    body, division = pickler.take_apart(obj, what)
    if calls and pickler.unusual:
        raise _unstackable(what, pickler.unusual.__name__)
    if isinstance(pickler, _ResultPickler) and pickler.has_column:
        raise ColumnError
    arrays = import_source(dict(enumerate(pickler.arrays + division.entries)), None)
    arrays[::2] = [""] * (len(arrays) // 2)
    unusual = pickler.unusual and pickler.unusual.__name__
    text = pickle.dumps((body, division.views, unusual), 5)
    return (OBJECT, arrays, text), pickler.first_kind or "numpy"


def _unstackable(what: str, name: str) -> InvalidArgument:
    return InvalidArgument(
        f"{what} has a {name} that is not a plain dense array of numbers, and only those can be"
        " stacked and split; convert it, or serve with stack=False"
    )


def _export(array: _core.Array, kind: _pickling.Kind) -> Any:
    return Array._of(array) if kind == "bufsrv" else export(array, kind)


def export_reply(array: _core.Array, kind: _pickling.Kind) -> Any:
    """PyTorch cannot send GPU memory to another process unless it has allocated that itself."""
    is_foreign = kind == "torch" and array.gpu >= 0
    return _exports.to_torch(array).clone() if is_foreign else _export(array, kind)


def decode(
    message: Message, kind: _pickling.Kind, *, is_stacked: bool = False, is_reply: bool = False
) -> Any:
    """Returns the object, with its plain arrays as that kind."""
    form, arrays, text = message
    make = export_reply if is_reply else _export
    if form == ARRAY:
        return make(arrays[1], kind)
    if form == DICT:
        pairs = zip(arrays[::2], arrays[1::2], strict=True)
        return {key: make(array, kind) for key, array in pairs}
    body, views, unusual = pickle.loads(text)
    if is_stacked and unusual:
        raise _unstackable("the request", unusual)

    def fetch(index: int, own: _pickling.Kind) -> Any:
        return make(arrays[2 * index + 1], kind if own == _ANY else own)

    if views:
        _exports.import_torch()
    device = arrays[-1].device if arrays else "cpu"
    return _pickling.loads(body, views, fetch, device)
