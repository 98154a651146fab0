"""What a pipeline does to the values of pixels, and the resize that does it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from bufsrv import _core
from bufsrv._images import pack_resizing
from bufsrv._imports import import_operand
from bufsrv._torch.vision.geometry import View


class Recipe(NamedTuple):
    """Images with one recipe and one size are one call of the kernel."""

    filter: Literal["bilinear", "bicubic"]
    antialias: bool
    is_clamped: bool  # Resampling in 8 bits cuts off bicubic's overshoot.
    dtype: torch.dtype
    scale: tuple[float, ...]  # for each channel
    offset: tuple[float, ...]

    @property
    def overshoots(self) -> bool:
        return self.filter == "bicubic" and not self.is_clamped

    def in_bytes(self) -> Recipe:
        """The resampling alone."""
        channels = len(self.scale)
        return self._replace(dtype=torch.uint8, scale=(1.0,) * channels, offset=(0.0,) * channels)

    def apply(
        self, memory: Any, views: Sequence[View], out: torch.Tensor, stream: int | None = None
    ) -> None:
        """Fills `out`, N x C x H x W. On a GPU it queues that on `stream`, the current one."""
        how = pack_resizing(
            {
                "filter": self.filter,
                "antialias": self.antialias,
                "scale": self.scale,
                "offset": self.offset,
            }
        )
        source, target = import_operand(memory, stream), import_operand(out, stream)
        _core.resize_packed(source, views, target, how, stream)
        if self.filter == "bicubic" and self.is_clamped and self.dtype.is_floating_point:
            for channel, (scale, offset) in enumerate(zip(self.scale, self.offset, strict=True)):
                out[:, channel].clamp_(*sorted((offset, 255 * scale + offset)))
