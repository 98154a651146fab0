"""A tensor's images in one block of memory, and the chunks in which a device computes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from bufsrv._torch.vision.deferred import Images
from bufsrv._torch.vision.geometry import View
from bufsrv._torch.vision.nvjpeg import File
from bufsrv._torch.vision.recipes import Recipe
from bufsrv._torch.vision.sources import Jpeg

_ALIGNMENT = 256
# A chunk's pixels take at most this much of a device's memory, unless it is a single image.
_MOST_CHUNK_BYTES = 128 << 20

Decode = Callable[[Sequence[File]], bool]


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


class _Item(NamedTuple):
    begin: int  # in the block
    end: int
    view: View
    jpeg: Jpeg | None


class Job(NamedTuple):
    """All of an Images but its data."""

    recipe: Recipe
    shape: tuple[int, ...]
    items: list[_Item]
    kind: type

    @property
    def nbytes(self) -> int:
        """Of its block."""
        return self.items[-1].end

    def chunks(self, at_least: int) -> Iterator[Chunk]:
        most_images = -(-len(self.items) // at_least)
        resized = math.prod(self.shape[-3:])
        first = nbytes = 0
        for index, item in enumerate(self.items):
            decoded = item.jpeg.nbytes if item.jpeg else 0
            needed = sum(map(_aligned, (item.end - item.begin, decoded, resized)))
            if index > first and (
                index - first == most_images or nbytes + needed > _MOST_CHUNK_BYTES
            ):
                yield Chunk(slice(first, index), self.items[first:index], nbytes)
                first, nbytes = index, 0
            nbytes += needed
        yield Chunk(slice(first, None), self.items[first:], nbytes)


class Packed(NamedTuple):
    job: Job
    block: torch.Tensor  # of bytes, on the host


def lay_out(images: Images) -> Job:
    items, begin = [], 0
    for data, view, jpeg in images.sources:
        items.append(_Item(begin, begin + len(data), view, jpeg))
        begin += _aligned(len(data))
    return Job(images.recipe, images.shape, items, images.kind)


def write(images: Images, job: Job, block: torch.Tensor) -> None:
    memory = memoryview(block.numpy())
    for source, item in zip(images.sources, job.items, strict=True):
        memory[item.begin : item.end] = source.data


class Loaded(NamedTuple):
    """The first arguments of Recipe.apply()."""

    memory: torch.Tensor
    views: list[View]
    rest: torch.Tensor


class Chunk(NamedTuple):
    """Consecutive images of a job."""

    rows: slice
    items: list[_Item]
    nbytes: int  # of the scratch memory that it needs

    def load(self, block: torch.Tensor, scratch: torch.Tensor, decode: Decode) -> Loaded:
        """Queues the images' pixels into `scratch`, on the current stream.

        Files that `decode` refuses are decoded on the CPU, which raises for a damaged one.
        """
        begin, end = self.items[0].begin, self.items[-1].end
        views, free = [], _aligned(end - begin)
        # The hardware decoder is several times slower on a mixture of samplings.
        by_sampling: dict[int, list[tuple[_Item, Jpeg, int]]] = {}
        for item in self.items:
            at = item.begin - begin
            if item.jpeg is not None:
                at, free = free, free + _aligned(item.jpeg.nbytes)
                by_sampling.setdefault(item.jpeg.sampling, []).append((item, item.jpeg, at))
            views.append(View(at + item.view.offset, *item.view[1:]))
        if any(item.jpeg is None for item in self.items):
            scratch[: end - begin].copy_(block[begin:end], non_blocking=True)
        host, device = block.data_ptr(), scratch.data_ptr()
        for sampling, group in by_sampling.items():
            files = [
                File(
                    host + item.begin, item.end - item.begin, device + at, 3 * jpeg.width, sampling
                )
                for item, jpeg, at in group
            ]
            if not decode(files):
                for item, jpeg, at in group:
                    pixels = jpeg.decode_on_cpu(block[item.begin : item.end].numpy())
                    scratch[at : at + jpeg.nbytes].copy_(pixels)
        return Loaded(scratch, views, scratch[free:])
