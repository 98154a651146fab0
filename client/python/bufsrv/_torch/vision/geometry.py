"""Reduces a chain of crops and flips, with at most one resampling, to one box of the source."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

_CUBIC_RADIUS = 2
_PACKED_VIEW = struct.Struct("7q4f")  # PackedImage of images.cc


class Span(NamedTuple):
    """The source pixels [first, last) that one axis of the result reads, and its edges in them.

    If it is flipped, the edges count from the last pixel.
    """

    first: int
    last: int
    edges: tuple[float, float]
    is_flipped: bool


class Axis:
    """One axis of an image on its way through the steps.

    `_size` source pixels from `_first` are resampled to `_scaled`. The image is `length` of those
    from `_start`, in reverse if it is flipped.
    """

    def __init__(self, length: int) -> None:
        self._first = self._start = 0
        self._size = self._scaled = self.length = length
        self._is_flipped = False

    def crop(self, offset: int, length: int) -> None:
        self._start += self.length - offset - length if self._is_flipped else offset
        self.length = length

    def flip(self) -> None:
        self._is_flipped = not self._is_flipped

    def resample(self, length: int) -> None:
        """Call it at most once. The filter sees no pixel that was cropped before."""
        self._first, self._size, self._start = self._start, self.length, 0
        self._scaled = self.length = length

    def span(self) -> Span:
        ratio = self._size / self._scaled
        low, high = self._start * ratio, min((self._start + self.length) * ratio, self._size)
        reach = 0 if ratio == 1 else math.ceil(_CUBIC_RADIUS * max(ratio, 1)) + 1
        first, last = max(math.floor(low) - reach, 0), min(math.ceil(high) + reach, self._size)
        edges = (last - high, last - low) if self._is_flipped else (low - first, high - first)
        return Span(self._first + first, self._first + last, edges, self._is_flipped)


class View(NamedTuple):
    """A uint8 image within flat memory, and the box to resize."""

    offset: int
    shape: tuple[int, int, int]  # H x W x C
    strides: tuple[int, int, int]
    box: tuple[float, float, float, float]

    def pack(self, at: int = 0) -> bytes:
        """As resize_packed() reads it, if that flat memory starts `at` bytes into its own."""
        return _PACKED_VIEW.pack(at + self.offset, *self.shape, *self.strides, *self.box)


def view_of(
    rows: Span, columns: Span, channels: int, strides: tuple[int, int, int], offset: int = 0
) -> View:
    """`offset` is where the spans' first pixel lies. A flip becomes a negative stride."""
    height, width = rows.last - rows.first, columns.last - columns.first
    down, across, deep = strides
    if rows.is_flipped:
        offset, down = offset + (height - 1) * down, -down
    if columns.is_flipped:
        offset, across = offset + (width - 1) * across, -across
    box = columns.edges[0], rows.edges[0], columns.edges[1], rows.edges[1]
    return View(offset, (height, width, channels), (down, across, deep), box)
