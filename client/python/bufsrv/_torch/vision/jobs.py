"""A tensor's images in one block of memory, and the chunks in which a device computes them.

A worker does all the work that takes a step for each image. The training process gets tables, since
its time and its GIL are the model's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from bufsrv._torch.vision.deferred import Images
from bufsrv._torch.vision.nvjpeg import Files
from bufsrv._torch.vision.recipes import Recipe
from bufsrv._torch.vision.sources import Jpeg, Source

_ALIGNMENT = 256
# A chunk's pixels take at most this much of a device's memory, unless it is a single image.
_MOST_CHUNK_BYTES = 256 << 20

# Takes the files, the block's address and the scratch memory's. False if it refuses them.
Decode = Callable[[Files, int, int], bool]


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


class Loaded(NamedTuple):
    """The first arguments of Recipe.apply()."""

    memory: torch.Tensor
    views: bytes
    rest: torch.Tensor


class _Group(NamedTuple):
    """A chunk's JPEGs of one sampling. The hardware is several times slower on a mixture."""

    files: Files
    jpegs: list[tuple[Any, ...]]  # a column for each of Jpeg's fields

    def decode_on_cpu(self, block: torch.Tensor, scratch: torch.Tensor) -> None:
        places = self.files.table.T.tolist()
        for jpeg, (begin, nbytes, at, _) in zip(map(Jpeg, *self.jpegs), places, strict=True):
            pixels = jpeg.decode_on_cpu(block[begin : begin + nbytes].numpy())
            scratch[at : at + jpeg.nbytes].copy_(pixels)


class Chunk(NamedTuple):
    """Consecutive images of a job.

    Its scratch memory has the `copied` part of the block, the JPEGs' pixels, and then the rest.
    """

    rows: slice
    copied: slice  # empty if all its images are JPEGs
    groups: list[_Group]
    views: bytes
    rest: int  # an offset
    nbytes: int

    def load(self, block: torch.Tensor, scratch: torch.Tensor, decode: Decode) -> Loaded:
        """Queues the images' pixels into `scratch`, on the current stream.

        Files that `decode` refuses are decoded on the CPU, which raises for a damaged one.
        """
        if nbytes := self.copied.stop - self.copied.start:
            scratch[:nbytes].copy_(block[self.copied], non_blocking=True)
        for group in self.groups:
            if not decode(group.files, block.data_ptr(), scratch.data_ptr()):
                group.decode_on_cpu(block, scratch)
        return Loaded(scratch, self.views, scratch[self.rest :])


class Job(NamedTuple):
    """All of an Images but its data."""

    recipe: Recipe
    shape: tuple[int, ...]
    kind: type
    chunks: list[Chunk]
    nbytes: int  # of its block


class Packed(NamedTuple):
    job: Job
    block: torch.Tensor  # of bytes, on the host


def _bounds(sources: Sequence[Source]) -> list[int]:
    """Where each source's data begins in the block, and then the block's size."""
    bounds = [0]
    for source in sources:
        bounds.append(bounds[-1] + _aligned(len(source.data)))
    return bounds


def _divide(sources: Sequence[Source], resized: int) -> Iterator[slice]:
    first = nbytes = 0
    for index, (data, _, jpeg) in enumerate(sources):
        needed = _aligned(len(data)) + _aligned(jpeg.nbytes if jpeg else 0) + resized
        if index > first and nbytes + needed > _MOST_CHUNK_BYTES:
            yield slice(first, index)
            first, nbytes = index, 0
        nbytes += needed
    yield slice(first, len(sources))


def _chunk(rows: slice, sources: Sequence[Source], bounds: Sequence[int], resized: int) -> Chunk:
    first = bounds[rows.start]
    has_pixels = any(source.jpeg is None for source in sources[rows])
    copied = slice(first, bounds[rows.stop] if has_pixels else first)
    views, free = [], copied.stop - first
    by_sampling: dict[int, list[tuple[tuple[int, int, int, int], Jpeg]]] = {}
    for (data, view, jpeg), begin in zip(sources[rows], bounds[rows], strict=True):
        at = begin - first
        if jpeg is not None:
            at, free = free, free + _aligned(jpeg.nbytes)
            place = begin, len(data), at, 3 * jpeg.width
            by_sampling.setdefault(jpeg.sampling, []).append((place, jpeg))
        views.append(view.pack(at))
    groups = []
    for sampling, listed in by_sampling.items():
        places, jpegs = zip(*listed, strict=True)
        files = Files(sampling, numpy.array(places, numpy.uint64).T.copy())
        groups.append(_Group(files, list(zip(*jpegs, strict=True))))
    return Chunk(rows, copied, groups, b"".join(views), free, free + len(views) * resized)


def lay_out(images: Images) -> Job:
    recipe, shape, sources, kind = images
    bounds, resized = _bounds(sources), math.prod(shape[-3:])
    chunks = [_chunk(rows, sources, bounds, resized) for rows in _divide(sources, resized)]
    return Job(recipe, shape, kind, chunks, bounds[-1])


def write(images: Images, block: torch.Tensor) -> None:
    memory = memoryview(block.numpy())
    for source, begin in zip(images.sources, _bounds(images.sources), strict=False):
        memory[begin : begin + len(source.data)] = source.data
