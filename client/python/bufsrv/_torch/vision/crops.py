"""The box of a RandomResizedCrop, from the same random numbers as torchvision's.

torchvision's own call makes a dozen tensors, which is a third of a worker's time on a file's bytes.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torchvision.transforms import v2

_ATTEMPTS = 10


@functools.lru_cache(16)
def _logarithms(ratios: tuple[float, ...], _default_dtype: torch.dtype) -> list[float]:
    logarithms: list[float] = torch.tensor(ratios).log().tolist()
    return logarithms


def draw(step: Any, height: int, width: int) -> tuple[int, int, int, int]:
    """Returns the top, the left, the height and the width of a box in an image of that size."""
    number = torch.empty(1)
    if type(step) is v2.RandomResizedCrop:
        logarithms = step._log_ratio.tolist()
    else:
        logarithms = _logarithms(tuple(step.ratio), number.dtype)
    for _ in range(_ATTEMPTS):
        area = height * width * number.uniform_(step.scale[0], step.scale[1]).item()
        ratio = number.uniform_(logarithms[0], logarithms[1]).exp_().item()
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top = torch.randint(height - rows + 1, ()).item()
            return top, torch.randint(width - columns + 1, ()).item(), rows, columns
    # The largest central box of an allowed ratio.
    rows = round(width / min(step.ratio)) if width / height < min(step.ratio) else height
    columns = round(height * max(step.ratio)) if width / height > max(step.ratio) else width
    return (height - rows) // 2, (width - columns) // 2, rows, columns
