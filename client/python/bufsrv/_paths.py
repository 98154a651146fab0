"""Names each array of a packed object by its place there, such as "encoder.layers.0.weight".

It reads the object's pickle with a stand-in for every class and function, and so runs no code.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from bufsrv import _pickling

# A module's state dict leaves these out of its keys too.
_UNSPOKEN = frozenset({"_modules", "_parameters", "_buffers"})
_LONGEST = 960  # of the 1,024 bytes that a key may have


class _Anything:
    """Stands for any object, and keeps what the pickle gives it."""

    unnamed: list[Any]
    items: dict[Any, Any]

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> _Anything:
        made = super().__new__(cls)
        made.unnamed = list(arguments)
        made.items = keywords
        return made

    def __call__(self, *arguments: Any) -> _Anything:
        return _Anything(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        # A pair is an object's __dict__ and its slots.
        self.unnamed += state if type(state) is tuple else [state]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        self.items.update(enumerate(values, len(self.items)))


class _ArrayAt:
    order = ""  # how its axes are stored, unless that is in C order

    def __init__(self, index: int, kind: str) -> None:
        self.index = index


def _reordered(array: _ArrayAt, order: list[int] | None = None) -> _ArrayAt:
    # A part of the key, since the same numbers in another order are another array to a follower.
    array.order = f" (with its axes {'reversed' if order is None else f'permuted by {order}'})"
    return array


_OURS = {
    _pickling.array_at.__name__: _ArrayAt,
    _pickling.permute_tensor.__name__: _reordered,
    _pickling.transpose_array.__name__: _reordered,
}


class _Outliner(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> Any:
        return _OURS.get(name, _Anything) if module == _pickling.__name__ else _Anything


def find_paths(body: bytes, count: int, taken: set[str]) -> list[str]:
    """Returns a different key for each of the `count` arrays of an ArrayPickler's pickle.

    An array that is in several places gets the first in sorted order, so that the order in which a
    dict was filled makes no difference. No key is in `taken`.
    """
    keys: dict[int, str] = {}
    uses = dict.fromkeys(taken, 1)
    seen: set[int] = set()
    outline = _Outliner(io.BytesIO(body)).load()
    waiting = [("", outline)]
    while waiting:
        path, node = waiting.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if type(node) is not _ArrayAt:
            waiting += reversed([(path + step, part) for step, part in _parts(node)])
            continue
        # Escaping doubles each backslash, so no path ends like a repeated one.
        key = ((path[1:] or "array") + node.order).encode("unicode_escape").decode()[-_LONGEST:]
        uses[key] = uses.get(key, 0) + 1
        keys[node.index] = key if uses[key] == 1 else f"{key}\\#{uses[key]}\\"
    return [keys.get(index, f"\\#{index}\\") for index in range(count)]


def _parts(node: Any) -> Iterator[tuple[str, Any]]:
    """What the node contains, each with the step that leads there."""
    if type(node) is _Anything:
        yield from (("", part) for part in (*node.unnamed, node.items))
    elif type(node) is dict:
        steps = [(_step(key), value) for key, value in node.items()]
        yield from sorted(steps, key=lambda step: step[0])
        yield from (("", key) for key in node)
    elif type(node) in (list, tuple):
        yield from ((f".{index}", part) for index, part in enumerate(node))
    elif type(node) in (set, frozenset):
        yield from (("", part) for part in node)


def _step(key: object) -> str:
    return f".{key}" if type(key) in (str, int) and key not in _UNSPOKEN else ""
