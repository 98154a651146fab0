"""What a transform is given: an image, a file, or for v2 a structure that has one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
from PIL import Image
from torchvision import tv_tensors

_BUFFERS = (bytes, bytearray, memoryview)
_ARRAYS = (torch.Tensor, Image.Image, numpy.ndarray)
_IMAGE_TENSORS = (torch.Tensor, tv_tensors.Image)


class Pixels(NamedTuple):
    """A gray or RGB image of 8-bit levels."""

    kind: type
    channels: int
    height: int
    width: int


def is_single(inputs: Any) -> bool:
    return isinstance(inputs, _ARRAYS + _BUFFERS)


def is_file(image: Any) -> bool:
    if type(image) is torch.Tensor:
        return image.ndim == 1 and image.dtype is torch.uint8
    return isinstance(image, _BUFFERS)


def bytes_of(file: Any) -> bytes:
    return bytes(file.cpu().numpy().data if isinstance(file, torch.Tensor) else file)


def describe(image: Any) -> Pixels | None:
    if isinstance(image, Image.Image):
        is_plain = image.mode in ("L", "RGB")
        return Pixels(Image.Image, len(image.mode), image.height, image.width) if is_plain else None
    if type(image) not in _IMAGE_TENSORS or image.ndim != 3:
        return None
    is_plain = image.is_cpu and image.dtype is torch.uint8 and image.shape[0] in (1, 3)
    return Pixels(type(image), *image.shape) if is_plain else None


def find_file(leaves: Sequence[Any]) -> int | None:
    """The index of the first file in a structure that has no decoded image."""
    for leaf in leaves:
        is_array = isinstance(leaf, _ARRAYS) and not isinstance(leaf, tv_tensors.Mask)
        if isinstance(leaf, Image.Image) or (is_array and leaf.ndim >= 3):
            return None
    return next((at for at, leaf in enumerate(leaves) if is_file(leaf)), None)


def find_sole_image(leaves: Sequence[Any]) -> int | None:
    """The index of a structure's image or file, if v2 leaves all else in it as it is."""
    file = find_file(leaves)
    arrays = [at for at, leaf in enumerate(leaves) if at == file or isinstance(leaf, _ARRAYS)]
    if not arrays or any(type(leaves[at]) is not torch.Tensor for at in arrays[1:]):
        return None
    first = arrays[0]
    return first if first == file or describe(leaves[first]) else None
