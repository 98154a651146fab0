"""The conversions that are measured, on the GPU and, scaled down, on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

SCALE = [0.0171, 0.0175, 0.0174, 0.0039]
OFFSET = [-2.118, -2.036, -1.804, 0.0]


def _swap(*axes: int) -> Callable[[Any], Any]:
    return lambda x: x.permute(axes) if isinstance(x, torch.Tensor) else x.transpose(axes)


@dataclass(frozen=True)
class Case:
    label: str
    shape: tuple[int, ...]  # of the source, in C order
    source: str
    target: str
    view: Callable[[Any], Any] = lambda x: x
    axis: int | None = None  # of the result, if each of its indices has a scale and an offset

    def make_source(self, device: str, shape: tuple[int, ...] | None = None) -> torch.Tensor:
        """Random values from 0 to 255."""
        values = torch.randint(
            0,
            2 if self.source == "bool" else 256,
            shape or self.shape,
            dtype=torch.uint8,
            device=device,
        )
        return values.to(getattr(torch, self.source))

    def how(self, shape: tuple[int, ...]) -> dict[str, Any]:
        if self.axis is None:
            return {}
        count = shape[self.axis]
        return {"scale": SCALE[:count], "offset": OFFSET[:count], "axis": self.axis}

    def table_shape(self, shape: tuple[int, ...]) -> list[int]:
        return [size if axis == self.axis else 1 for axis, size in enumerate(shape)]


_FLAT = (1 << 28,)
_IMAGES = (64, 1080, 1920, 3)
_PLANAR, _INTERLEAVED = _swap(0, 3, 1, 2), _swap(0, 2, 3, 1)

CASES = [
    Case("float32 to float16, 2^28", _FLAT, "float32", "float16"),
    Case("bfloat16 to fp8 e4m3, 2^28", _FLAT, "bfloat16", "float8_e4m3fn"),
    Case("uint8 to float32, 2^28", _FLAT, "uint8", "float32"),
    Case("bool to float32, 2^28", _FLAT, "bool", "float32"),
    Case("transpose float32 16384x16384", (16384, 16384), "float32", "float32", _swap(1, 0)),
    Case("transpose float16 8191x16385", (8191, 16385), "float16", "float16", _swap(1, 0)),
    Case("uint8 64x1080x1920x3, NHWC to NCHW", _IMAGES, "uint8", "uint8", _PLANAR),
    Case("the same, normalized to float16", _IMAGES, "uint8", "float16", _PLANAR, 1),
    Case(
        "float16 64x64x256x256, NCHW to NHWC",
        (64, 64, 256, 256),
        "float16",
        "float16",
        _INTERLEAVED,
    ),
    Case(
        "uint8 crop [:, 7:1031, 13:1805]",
        _IMAGES,
        "uint8",
        "uint8",
        lambda x: x[:, 7:1031, 13:1805],
    ),
    Case(
        "bfloat16 16x4096x32x128, swap the middle axes",
        (16, 4096, 32, 128),
        "bfloat16",
        "bfloat16",
        _swap(0, 2, 1, 3),
    ),
    Case(
        "float32 32x3x1080x1920, scaled to uint8 NHWC",
        (32, 3, 1080, 1920),
        "float32",
        "uint8",
        _INTERLEAVED,
        3,
    ),
    Case(
        "float16 64x3x1080x1920, scaled to uint8 NHWC",
        (64, 3, 1080, 1920),
        "float16",
        "uint8",
        _INTERLEAVED,
        3,
    ),
    Case(
        "uint8 48x1080x1920x4, normalized to float16 NCHW",
        (48, 1080, 1920, 4),
        "uint8",
        "float16",
        _PLANAR,
        1,
    ),
    Case(
        "uint8 61x1087x1913x3, normalized to float16 NCHW",
        (61, 1087, 1913, 3),
        "uint8",
        "float16",
        _PLANAR,
        1,
    ),
    Case("transpose float32 10007x20011", (10007, 20011), "float32", "float32", _swap(1, 0)),
]

# Other kinds of layout, to see that nothing is tuned to the shapes above.
MORE_CASES = [
    Case("float64 to float32, 2^27", (1 << 27,), "float64", "float32"),
    Case("int64 to int32, 2^27", (1 << 27,), "int64", "int32"),
    Case("int32 to float32, 2^27", (1 << 27,), "int32", "float32"),
    Case("float32 to float16, from an odd address", _FLAT, "float32", "float16", lambda x: x[1:]),
    Case("every second float32", _FLAT, "float32", "float32", lambda x: x[::2]),
    Case("transpose uint8 16384x32768", (16384, 32768), "uint8", "uint8", _swap(1, 0)),
    Case("transpose uint8 20011x30011", (20011, 30011), "uint8", "uint8", _swap(1, 0)),
    Case("transpose float64 8192x8192", (8192, 8192), "float64", "float64", _swap(1, 0)),
    Case(
        "transpose float32 to bfloat16 4096x50257",
        (4096, 50257),
        "float32",
        "bfloat16",
        _swap(1, 0),
    ),
    Case("uint8 NHWC, normalized to float16 NHWC", _IMAGES, "uint8", "float16", axis=3),
    Case("uint8 NHWC, normalized to float32 NCHW", _IMAGES, "uint8", "float32", _PLANAR, 1),
    Case("uint8 NCHW to NHWC", (64, 3, 1080, 1920), "uint8", "uint8", _INTERLEAVED),
    Case("uint8 4 channels, NHWC to NCHW", (48, 1080, 1920, 4), "uint8", "uint8", _PLANAR),
    Case("uint8 61x1087x1913x3, NHWC to NCHW", (61, 1087, 1913, 3), "uint8", "uint8", _PLANAR),
    Case(
        "uint8 2048x224x224x3, normalized to float16 NCHW",
        (2048, 224, 224, 3),
        "uint8",
        "float16",
        _PLANAR,
        1,
    ),
    Case(
        "uint8 crop, normalized to float16 NCHW",
        _IMAGES,
        "uint8",
        "float16",
        lambda x: _PLANAR(x[:, 7:1031, 13:1805]),
        1,
    ),
    Case("float16 256x56x56x256, NHWC to NCHW", (256, 56, 56, 256), "float16", "float16", _PLANAR),
    Case(
        "float32 512x2048x7x7, NCHW to NHWC", (512, 2048, 7, 7), "float32", "float32", _INTERLEAVED
    ),
    Case(
        "float16 64x21x513x513, NCHW to NHWC",
        (64, 21, 513, 513),
        "float16",
        "float16",
        _INTERLEAVED,
    ),
    Case(
        "float32 509x503x499, reverse the axes",
        (509, 503, 499),
        "float32",
        "float32",
        _swap(2, 1, 0),
    ),
    Case(
        "float16 64x1500x20x77, swap the middle axes",
        (64, 1500, 20, 77),
        "float16",
        "float16",
        _swap(0, 2, 1, 3),
    ),
]
