"""What a pipeline does to the values of pixels, and the resize that does it."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch

from bufsrv import _core
from bufsrv._images import ResizeOptions, pack_resizing
from bufsrv._imports import import_operand
from bufsrv._local import copy


class Recipe(NamedTuple):
    """Images with one recipe and one size are computed together."""

    filter: Literal["bilinear", "bicubic"]
    antialias: bool
    rounds: bool  # whether torchvision has 8-bit levels after its resampling
    dtype: torch.dtype
    scale: tuple[float, ...]  # for each channel
    offset: tuple[float, ...]

    @property
    def overshoots(self) -> bool:
        """Whether a value may lie well outside those of the levels 0 to 255."""
        return self.filter == "bicubic" and not self.rounds

    def in_bytes(self) -> Recipe:
        """The resampling alone."""
        channels = len(self.scale)
        return self._replace(dtype=torch.uint8, scale=(1.0,) * channels, offset=(0.0,) * channels)

    def apply(
        self,
        memory: Any,
        views: bytes,
        scratch: torch.Tensor,
        out: torch.Tensor,
        stream: int | None = None,
    ) -> None:
        """Fills `out`, N x C x H x W, from N packed views of `memory`.

        `scratch` has a byte for each element of `out`. On a GPU the work is queued on `stream`.
        """
        how: ResizeOptions = {"filter": self.filter, "antialias": self.antialias}
        resized = out
        if self.rounds and self.dtype.is_floating_point:
            resized = scratch[: out.numel()].view(out.shape)
        else:
            how |= {"scale": self.scale, "offset": self.offset}
        source, target = import_operand(memory, stream), import_operand(resized, stream)
        _core.resize_packed(source, views, target, pack_resizing(how), stream)
        if resized is not out:
            copy(resized, out, scale=self.scale, offset=self.offset, axis=1, stream=stream)
