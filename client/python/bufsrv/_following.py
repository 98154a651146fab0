"""Keeps all that a follower has given up to date, or refuses the new version.

The extension maps a version behind the follower's addresses, and checks its entries' keys, shapes
and dtypes. This checks what only a packed object's pickle says, and updates the arrays that have
left those addresses.
"""

from __future__ import annotations

import functools
import hashlib
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from bufsrv import _core, _exports, _paths, _pickling, _strays, _views
from bufsrv._errors import InvalidArgument
from bufsrv._packing import PICKLE, Entries, Header

Read = Callable[[str], bytes]  # an entry of the new version


class _Fact(NamedTuple):
    """What is at one place of a packed object."""

    name: str
    content: object  # a description of the arrays there; or of any other object, its first place
    is_array: bool = False  # whether it is an array's first place


Facts = dict[str, _Fact]  # by exact place


def record_of(handle: _core.Array | _core.Bundle) -> Record | None:
    """None unless it is a follower or a view of one."""
    record: Record | None = handle.attachment(Record)
    return record


def to_torch(handle: _core.Buffer) -> Any:
    """As _exports.to_torch(). A follower watches its tensor, and any module that is given it."""
    tensor = _exports.to_torch(handle)
    if (record := record_of(handle)) is not None:
        record.strays.add_memory(handle, tensor)
    return tensor


def move(handle: Any, how: Callable[[Any, Callable[[Read], None]], Any], timeout: Any) -> bool:
    """Runs the handle's refresh or wake. Returns whether the arrays have new values."""
    record = record_of(handle) or Record()
    record.version = record.version or handle.version
    try:
        has_moved = bool(how(timeout, functools.partial(record.check, handle)))
        if handle.version != record.version and handle.usable:
            record.update(handle.version)
            has_moved |= record.was_interrupted
    except BaseException:
        record.was_interrupted = handle.version != record.version
        raise
    record.was_interrupted = False
    return has_moved


def sleep(handle: Any) -> None:
    if (record := record_of(handle)) is not None and record.is_current(handle):
        record.strays.note_edits()
    handle.sleep()


class Record:
    """What one follower has given. The follower keeps it, so it must keep no view of that."""

    def __init__(self) -> None:
        self.strays = _strays.Strays()
        self.version = 0  # whose values all that was given has; 0 before the first move
        self.was_interrupted = False  # after a move, which the next call then finishes and reports
        self._facts: Facts = {}
        # The last header that was unpacked or accepted. As a rule the next version has the same,
        # so the facts of an unpacked one are listed only when another comes.
        self._header = b""
        self._is_listed = True
        self._copied: dict[str, bytes] = {}  # digests of the entries that unpickling has copied

    def unpack(
        self,
        entries: Entries,
        data: bytes,
        export: Callable[[_core.Buffer, _pickling.Kind], Any],
    ) -> Any:
        """`data` is the bytes of their header."""
        bundle, header = entries.bundle, entries.header
        if header.unplaced is not None:
            raise _unplaced(header.unplaced)
        memories: list[tuple[str, weakref.ref[Any]]] = []

        def fetch(index: int, kind: _pickling.Kind) -> Any:
            entry = entries.get(index)
            array = export(entry, kind)
            if kind != "bufsrv" and entry.nbytes:
                self.strays.add_memory(entry, array)
                memories.append((entries.key(index), weakref.ref(_strays.memory_behind(array))))
            return array

        made: list[Any] = []
        loaded = _pickling.loads(header.body, header.views, fetch, bundle.device, made)
        if "torch" in sys.modules:
            self.strays.add_objects(made)
        made.clear()
        for key, memory in memories:
            if memory() is None:
                self._copied[key] = _digest(bundle.get(key).read())
        if data != self._header:
            self._list_own_facts()
        self._header, self._is_listed = data, False
        return loaded

    def _list_own_facts(self) -> Facts:
        if not self._is_listed:
            self._facts |= _list_facts(Header.parse(self._header))
            self._is_listed = True
        return self._facts

    def is_current(self, handle: Any) -> bool:
        """Whether the follower is awake, and all that was given has been updated from it."""
        return bool(handle.usable) and self.version in (0, handle.version)

    def check(self, handle: Any, read: Read) -> None:
        """Raises InvalidArgument unless all that was given can take the new version's values."""
        self.strays.check(self.is_current(handle))
        if self._header and (data := read(PICKLE)) != self._header:
            _compare(self._list_own_facts(), _list_facts(Header.parse(data)))
            self._header = data
        for key, digest in self._copied.items():
            if _digest(read(key)) != digest:
                raise InvalidArgument(
                    f"{key!r} has changed, and its owner made a copy of it when it was unpickled"
                )

    def update(self, version: int) -> None:
        """Makes all that was given show `version`, to which the follower has moved."""
        self.strays.update()
        if "torch" in sys.modules:  # Autocast keeps its casts until its outermost block ends.
            sys.modules["torch"].clear_autocast_cache()
        self.version = version


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _unplaced(path: str) -> InvalidArgument:
    return InvalidArgument(
        f"the arrays in {path!r} cannot be told apart from one version to the next, since they lie"
        " in a set, or under keys that pickle alike"
    )


def _list_facts(header: Header) -> Facts:
    """What is at each place that leads to an array."""
    outline = _paths.Outline(header.body)
    keys = header.list_keys()
    facts = {place.exact: _Fact(str(place), place.exact) for place in outline.places.values()}
    arrays: dict[str, list[object]] = {}  # A fixed array and the first array in it share a place.
    for leaf in outline.leaves:
        if not leaf.place.is_certain:
            raise _unplaced(str(leaf.place))
        arrays.setdefault(leaf.place.exact, []).append(_describe(leaf, header, keys))
    facts |= {exact: _Fact(facts[exact].name, each, True) for exact, each in arrays.items()}
    for place, first in outline.ties:
        if place.is_certain:
            facts.setdefault(place.exact, _Fact(str(place), facts[first.exact].content))
    return facts


def _describe(leaf: _paths.Leaf, header: Header, keys: list[str]) -> object:
    if leaf.number < 0:
        return _digest(leaf.details[0].encode())
    if not leaf.is_view:
        return keys[leaf.number], leaf.details[1:]
    view = header.views[leaf.number]
    if isinstance(view, int):
        shape = header.fields[view][0]
        view = view, None, 0, shape, _views.c_strides(shape), False, False
    index, dtype, offset, shape, strides, *bits = view
    steps = [stride * (size > 1) for size, stride in zip(shape, strides, strict=True)]
    return keys[index], dtype, offset, shape, steps if 0 not in shape else None, bits


def _compare(own: Facts, new: Facts) -> None:
    for exact, fact in own.items():
        found = new.get(exact)
        if found is None and fact.is_array:
            raise InvalidArgument(f"{fact.name!r} lies under another key or field")
        if found is None or found.content == fact.content:
            continue
        if isinstance(fact.content, list) and isinstance(fact.content[0], bytes):
            raise InvalidArgument(f"{fact.name!r} has changed, and the pickle has part of it")
        raise InvalidArgument(
            f"{fact.name!r} has other strides or another type, or is tied to other arrays"
        )
