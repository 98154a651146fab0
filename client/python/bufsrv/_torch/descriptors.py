"""Spare file descriptors, so that a training process that has used its own up loses no batch.

Opening a batch's memory takes a few for a moment.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_COUNT = 4
_spares: list[int] = []


def reserve() -> None:
    """Opens the spares, as far as there are descriptors. All loaders share them."""
    with contextlib.suppress(OSError):
        while len(_spares) < _COUNT:
            _spares.append(os.open(os.devnull, os.O_RDONLY))


@contextlib.contextmanager
def using_spares() -> Iterator[None]:
    """Closes the spares for the block."""
    with contextlib.suppress(IndexError):
        while True:
            os.close(_spares.pop())
    try:
        yield
    finally:
        reserve()
