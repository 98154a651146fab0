"""Divides an object's tensors into entries, which travel, and views of those entries.

Tensors that share memory share an entry, which has only the part of their storage that they span.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bufsrv import _core, _dtypes

# An entry's index, if the tensor is that entry. Otherwise: the index; the name of the tensor's
# dtype, unless that is the entry's; its offset, shape and strides, in elements; and its conjugate
# and negative bits. It has only built-in types, so that reading it runs no code.
View = int | tuple[int, str | None, int, tuple[int, ...], tuple[int, ...], bool, bool]

# The gaps between a view's elements travel with it, so that it keeps its strides; but not if it
# spans more than both of these, as a column of a large matrix does.
_MOST_SPAN_PER_BYTE = 4
_SMALL_SPAN_BYTES = 256 << 10
_LARGEST_ITEM = 16
_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


class Division(NamedTuple):
    entries: list[Any]  # tensors, which alias the originals
    views: list[View]
    axes: dict[int, list[int]]  # by index, for an entry that is a tensor with its axes permuted


class _Piece:
    """One tensor, without its lazy bits, and the bytes of its storage that it spans."""

    def __init__(self, index: int, tensor: Any) -> None:
        self.index = index
        self.bits: tuple[bool, bool] = tensor.is_conj(), tensor.is_neg()
        tensor = tensor.conj() if self.bits[0] else tensor
        self.tensor = tensor._neg_view() if self.bits[1] else tensor
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.strides: tuple[int, ...] = tensor.stride()
        self.offset: int = tensor.storage_offset()
        self.item: int = tensor.element_size()
        # The (stride, size) of each axis along which elements differ, the innermost first.
        self.steps = sorted(
            (stride, size)
            for stride, size in zip(self.strides, self.shape, strict=True)
            if size > 1 and stride
        )
        self.begin = self.offset * self.item
        self.end = self.begin + (1 + sum(a * (b - 1) for a, b in self.steps)) * self.item
        self.used = math.prod(size for _, size in self.steps) * self.item
        self.elements = tensor.dtype, self.offset, self.shape, self.strides

    def overlaps_itself(self) -> bool:
        """False only if that is certain. Repeats along an expanded axis do not count."""
        reach = 0
        for stride, size in self.steps:
            if stride <= reach:
                return True
            reach += stride * (size - 1)
        return False

    def view(self, entry: Any, index: int, offset: int, strides: tuple[int, ...]) -> View:
        dtype = None if entry.dtype == self.tensor.dtype else _dtypes.name_of(self.tensor.dtype)
        return index, dtype, offset, self.shape, strides, *self.bits


def divide(tensors: list[Any], first: int, *, joins_neighbours: bool = True) -> Division:
    """Returns the entries, whose indices start at `first`, and a view for each tensor.

    With `joins_neighbours`, tensors that lie side by side in a storage stay in one.
    """
    if _core.are_whole_and_apart(tensors):  # the usual case, in which each is an entry
        return Division(list(tensors), list(range(first, first + len(tensors))), {})
    division = Division([], [0] * len(tensors), {})
    by_storage: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors):
        storage = tensor.untyped_storage()._cdata if tensor.numel() else ~index
        by_storage.setdefault(storage, []).append(index)
    for indices in by_storage.values():
        if len(indices) == 1 and _is_usual(tensors[indices[0]]):
            division.views[indices[0]] = first + len(division.entries)
            division.entries.append(tensors[indices[0]])
            continue
        pieces = [_Piece(index, tensors[index]) for index in indices]
        for group in _groups(pieces, _core.alignment if joins_neighbours else 0):
            for part, is_dense in _parts(group):
                add = _add_dense if is_dense else _add_span
                division.entries.append(add(part, first + len(division.entries), division))
    return division


def _is_usual(tensor: Any) -> bool:
    """Whether a copy in C order has the same strides. An axis of size 1 may have any stride."""
    shape = tensor.shape
    return (
        tensor.is_contiguous()
        and _dtypes.entry_dtype(tensor.dtype) is not None
        and len(shape) <= _core.max_rank
        and not (tensor.is_conj() or tensor.is_neg() or 0 in shape)
        and (1 not in shape or tensor.stride() == c_strides(shape))
    )


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _groups(pieces: list[_Piece], slack: int) -> Iterator[list[_Piece]]:
    """Groups the pieces of a storage whose spans overlap, or are less than `slack` bytes apart."""
    pieces.sort(key=lambda piece: piece.begin)
    start, end = 0, pieces[0].end
    for at, piece in enumerate(pieces):
        if piece.begin >= end + slack:
            yield pieces[start:at]
            start = at
        end = max(end, piece.end)
    yield pieces[start:]


def _parts(group: list[_Piece]) -> list[tuple[list[_Piece], bool]]:
    """The pieces of each of the group's entries, and whether that has their elements alone."""
    if 0 in group[0].shape:
        return [(group, False)]
    alike: dict[object, list[_Piece]] = {}
    for piece in group:
        alike.setdefault(piece.elements, []).append(piece)
    distinct = [pieces[0] for pieces in alike.values()]
    used = sum(piece.used for piece in distinct)
    span = max(piece.end for piece in group) - group[0].begin
    is_dense = len(distinct) == 1 and span == used
    is_sparse = span > max(_MOST_SPAN_PER_BYTE * used, _SMALL_SPAN_BYTES)
    fits = all(len(piece.shape) <= _core.max_rank for piece in distinct)
    if fits and (is_dense or is_sparse) and _are_disjoint(distinct, span):
        return [(pieces, True) for pieces in alike.values()]
    return [(group, False)]


def _are_disjoint(pieces: list[_Piece], span: int) -> bool:
    """Whether the pieces certainly have no element twice. The first begins their `span`."""
    if len(pieces) == 1:
        return not pieces[0].overlaps_itself()
    item = pieces[0].item
    if any(piece.item != item for piece in pieces):
        return False
    torch = sys.modules["torch"]
    seen = torch.zeros(span // item, dtype=torch.bool, device="cpu")
    for piece in pieces:
        sizes, strides = [size for _, size in piece.steps], [stride for stride, _ in piece.steps]
        seen.as_strided(sizes, strides, piece.offset - pieces[0].offset).fill_(True)
    return int(seen.count_nonzero()) * item == sum(piece.used for piece in pieces)


def _storable(tensor: Any) -> Any:
    """The tensor; or if a bundle lacks its dtype, its bits as integers."""
    if _dtypes.entry_dtype(tensor.dtype):
        return tensor
    return tensor.view(getattr(sys.modules["torch"], _INTEGERS[tensor.element_size()]))


def _add_dense(pieces: list[_Piece], index: int, division: Division) -> Any:
    """Returns an entry of the elements that all the pieces have, in their order in memory."""
    piece = pieces[0]
    shape, strides = piece.shape, piece.strides
    axes = [axis for axis in range(len(shape)) if strides[axis] or shape[axis] == 1]
    moving = [axis for axis in axes if shape[axis] > 1]
    if moving != sorted(moving, key=strides.__getitem__, reverse=True):
        axes.sort(key=strides.__getitem__, reverse=True)
        division.axes[index] = axes
    sizes = [shape[axis] for axis in axes]
    entry = _storable(piece.tensor.as_strided(sizes, [strides[axis] for axis in axes]))
    if piece.used < piece.end - piece.begin:
        dense = dict(zip(axes, c_strides(sizes), strict=True))
        strides = tuple(dense.get(axis, 0) for axis in range(len(shape)))
    for each in pieces:
        division.views[each.index] = each.view(entry, index, 0, strides)
    return entry


def _add_span(pieces: list[_Piece], index: int, division: Division) -> Any:
    """Returns a flat entry of all that lies between the pieces' first element and their last."""
    first = pieces[0]
    begin, end = first.begin, max(piece.end for piece in pieces)
    if 0 in first.shape:
        shape = first.shape if len(first.shape) <= _core.max_rank else (0,)
        entry = _storable(first.tensor.new_empty(shape))
    elif all(piece.tensor.dtype == first.tensor.dtype for piece in pieces):
        entry = _storable(first.tensor.as_strided([(end - begin) // first.item], [1]))
    else:
        begin -= begin % _LARGEST_ITEM
        entry = over_storage(first.tensor.untyped_storage()).as_strided([end - begin], [1], begin)
    for piece in pieces:
        offset = (piece.begin - begin) // piece.item
        division.views[piece.index] = piece.view(entry, index, offset, piece.strides)
    return entry


def over_storage(storage: Any, dtype: Any = None) -> Any:
    """A flat tensor over all of an UntypedStorage, by default of bytes."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=dtype or torch.uint8, device=storage.device).set_(storage)


def make_tensor(entry: Any, view: tuple[Any, ...]) -> Any:
    """A view of an entry. To autograd it is a tensor of its own."""
    _, name, offset, shape, strides, is_conj, is_neg = view
    if not entry.is_contiguous():  # It was not copied, and so has kept its gaps.
        axes = zip(entry.shape, c_strides(entry.shape), entry.stride(), strict=True)
        actual = {dense: stride for size, dense, stride in axes if size > 1}
        strides = [actual.get(stride, stride) for stride in strides]
    begin = entry.storage_offset() * entry.element_size()
    if name is not None:
        entry = over_storage(entry.untyped_storage(), getattr(sys.modules["torch"], name))
    tensor = entry.as_strided(shape, strides, begin // entry.element_size() + offset)
    tensor = tensor.conj() if is_conj else tensor
    return (tensor._neg_view() if is_neg else tensor).detach()
