"""Finds each array's place in a packed object, such as "encoder.layers.0.weight".

It reads the object's pickle, and runs none of its code. _core.outline() gives the objects that lead
to arrays as numbered nodes, each with its edges (role, label, node):

    item      the label is the index in a list or a tuple
    value     the label is a dict's key as text, in which a string has quotes
    argument  the label is the position among a constructor's arguments and the object's state
    member    of a set, or a dict's key
    keyed     a dict's value whose key leads to arrays too, as an optimizer's does; the label is
              the key's node
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from bufsrv import _core

# A module's state dict leaves these out of its keys too.
_UNSPOKEN = frozenset({"'_modules'", "'_parameters'", "'_buffers'"})
_LONGEST = 960  # of the 1,024 bytes that a key may have


class Place(NamedTuple):
    """Where something is in the object. It does not depend on the order of any dict or set."""

    path: str  # as in a state dict, after a dot
    exact: str  # It tells apart what `path` does not, such as the keys 1 and "1".
    is_certain: bool = True  # False if another version may have something else there

    def __str__(self) -> str:
        return self.path[1:] or "array"


class Leaf(NamedTuple):
    """An array in the pickle: a call of _pickling.array_at(), or of fixed_array()."""

    place: Place
    number: int  # the index that it is given, or -1 for a fixed array
    details: tuple[str, ...]  # the other arguments, or all of a fixed array, as text

    @property
    def is_view(self) -> bool:
        return self.details[0] == "'view'"


class Outline:
    """Gives each node the first of its places in sorted order."""

    def __init__(self, body: bytes) -> None:
        root, self._edges, arrays = _core.outline(body)
        self.places: dict[int, Place] = {}  # by node
        self.ties: list[tuple[Place, Place]] = []  # each other place of a node, and its first
        self._later: deque[tuple[Place, str, int, int]] = deque()
        if root in self._edges:
            self._visit(Place("", ""), root)
        while self._later:
            self._visit_unordered(*self._later.popleft())
        for node in arrays:  # Some may have been made only to be dropped.
            self.places.setdefault(node, Place("", "", False))
        self.leaves = [
            Leaf(place, int(arrays[node][0]), arrays[node][1:])
            for node, place in self.places.items()
            if node in arrays
        ]

    def _visit(self, start: Place, root: int) -> None:
        waiting = [(start, root)]
        while waiting:
            place, node = waiting.pop()
            if node in self.places:
                self.ties.append((place, self.places[node]))
                continue
            self.places[node] = place
            steps = []
            edges = self._edges[node]
            uses = Counter(edge[:2] for edge in edges) if len(edges) > 1 else None
            for role, label, target in edges:
                is_alone = uses is None or uses[role, label] == 1
                if role in ("member", "keyed") or not is_alone:
                    parent = place._replace(is_certain=place.is_certain and is_alone)
                    self._later.append((parent, role, label, target))
                else:
                    steps.append((_step(place, role, label), label, target))
            steps.sort(key=lambda step: (step[0], str(step[1])), reverse=True)
            waiting += ((step[0], step[2]) for step in steps)

    def _visit_unordered(self, parent: Place, role: str, label: int, node: int) -> None:
        """Visits what has no label of its own, once all that has one is placed."""
        if role == "keyed":
            key = self.places[label]
            path, exact = parent.path + key.path, f"{parent.exact}[{key.exact}]"
            self._visit(Place(path, exact, parent.is_certain and key.is_certain), node)
        elif node not in self.places:
            self._visit(parent._replace(exact=parent.exact + "{}"), node)


def _step(place: Place, role: str, label: int | str) -> Place:
    path, exact, is_certain = place
    if role == "argument":
        return Place(path, f"{exact}({label})" if label else exact, is_certain)
    if label in _UNSPOKEN:
        return place
    text = str(label)
    spoken = text[1:-1] if text.startswith("'") else text
    return Place(f"{path}.{spoken}", f"{exact}[{text}]", is_certain)


def make_keys(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Turns names into different valid keys, none of which is in `taken`."""
    keys = []
    uses = Counter(taken)
    for name in names:
        # Escaping doubles each backslash, so no name ends like a repeated one.
        key = name.encode("unicode_escape").decode()[-_LONGEST:]
        uses[key] += 1
        keys.append(key if uses[key] == 1 else f"{key}\\#{uses[key]}\\")
    return keys
