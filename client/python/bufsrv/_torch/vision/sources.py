"""An image whose random choices are drawn and whose pixels are not yet computed."""

from __future__ import annotations

import io
from typing import Any, NamedTuple

import torch

from bufsrv import _core
from bufsrv._torch.vision import callers
from bufsrv._torch.vision.geometry import Span, View, view_of

# A larger JPEG is decoded in the worker, so that one image always fits a GPU's scratch memory.
_MOST_JPEG_PIXELS = 1 << 24


class Jpeg(NamedTuple):
    """A file that nvJPEG can decode."""

    height: int
    width: int
    sampling: int
    by_pillow: bool  # as decode() takes it
    sample: str  # as an error names it

    @property
    def nbytes(self) -> int:
        """Of its pixels."""
        return 3 * self.height * self.width

    def decode_on_cpu(self, file: Any) -> torch.Tensor:
        """Returns its pixels, H x W x 3, in flat memory."""
        try:
            image = decode(bytes(file), self.by_pillow)
            if self.by_pillow:
                return _tensor_of(image.tobytes())
        except Exception as error:
            callers.name_sample(error, self.sample)
            raise
        return image.permute(1, 2, 0).reshape(-1)


class Source(NamedTuple):
    """It has its own copy of the data, so a dataset may reuse its memory."""

    data: Any  # a flat buffer: the pixels that the view reads, or a JPEG
    view: View  # within those pixels, or within the JPEG's
    jpeg: Jpeg | None = None

    def pixels(self) -> Any:
        return self.data if self.jpeg is None else self.jpeg.decode_on_cpu(self.data)


def _tensor_of(data: bytes) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def decode(file: bytes, by_pillow: bool) -> Any:
    """Returns the RGB image, as ImageFolder's PIL image or as decode_image()'s tensor."""
    if by_pillow:
        from PIL import Image

        image = Image.open(io.BytesIO(file))
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")
    from torchvision.io import ImageReadMode, decode_image

    return decode_image(_tensor_of(file), ImageReadMode.RGB)


def inspect(file: bytes, by_pillow: bool) -> Jpeg | None:
    """None unless the file is one for nvJPEG."""
    header = _core.inspect_jpeg(file)
    if header is None or header[0] * header[1] > _MOST_JPEG_PIXELS:
        return None
    return Jpeg(*header, by_pillow, callers.find_sample())


def of_jpeg(file: bytes, jpeg: Jpeg, rows: Span, columns: Span) -> Source:
    pitch = 3 * jpeg.width
    view = view_of(rows, columns, 3, (pitch, 3, 1), rows.first * pitch + 3 * columns.first)
    return Source(file, view, jpeg)


def of_pil(image: Any, rows: Span, columns: Span) -> Source:
    channels = len(image.mode)
    box = columns.first, rows.first, columns.last, rows.last
    part = image if box == (0, 0, *image.size) else image.crop(box)
    strides = channels * part.width, channels, 1
    return Source(part.tobytes(), view_of(rows, columns, channels, strides))


def of_tensor(image: torch.Tensor, rows: Span, columns: Span) -> Source:
    part = image.numpy()[:, rows.first : rows.last, columns.first : columns.last].copy(order="K")
    deep, down, across = part.strides
    return Source(part.ravel(order="K"), view_of(rows, columns, len(part), (down, across, deep)))
