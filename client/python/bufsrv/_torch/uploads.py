"""Copies batches to a GPU on a stream of their own, beside the training step."""

from __future__ import annotations

import functools
import os
from collections import deque
from typing import Any, NamedTuple

import torch

# How many batches the host may run ahead of the GPU. Each takes memory on both sides.
_MOST_AHEAD = 3


class Upload(NamedTuple):
    arrays: list[Any]  # with the tensors on the GPU
    done: torch.cuda.Event


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch pools memory by stream, so a new one for each epoch would take more and more."""
    return torch.cuda.Stream(device)


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self._pid = os.getpid()
        self._copies: deque[tuple[torch.cuda.Event, list[Any]]] = deque()  # with their sources
        self._steps: deque[torch.cuda.Event] = deque()  # where each batch's step begins
        self._device = device
        self._stream = _upload_stream(device)

    def start(self, arrays: list[Any]) -> Upload:
        """Queues a copy of each tensor, and keeps the sources until those have ended."""
        self.drop_sources(most_running=_MOST_AHEAD)
        done = torch.cuda.Event()
        self._copies.append((done, arrays))
        with torch.cuda.stream(self._stream):
            try:
                moved = [
                    each.to(self._device, non_blocking=True) if torch.is_tensor(each) else each
                    for each in arrays
                ]
            finally:
                done.record(self._stream)
        return Upload(moved, done)

    def finish(self, upload: Upload) -> list[Any]:
        """Makes the current stream follow the copies, and returns the arrays."""
        current = torch.cuda.current_stream(self._device)
        current.wait_event(upload.done)
        for array in upload.arrays:
            if torch.is_tensor(array):
                array.record_stream(current)
        self._steps.append(current.record_event())
        if len(self._steps) > _MOST_AHEAD:
            self._steps.popleft().synchronize()
        return upload.arrays

    def drop_sources(self, most_running: int = _MOST_AHEAD) -> None:
        """Frees the slots whose copies have ended, and waits if too many have not."""
        while self._copies and (len(self._copies) > most_running or self._copies[0][0].query()):
            self._copies[0][0].synchronize()
            self._copies.popleft()

    def __del__(self) -> None:
        if os.getpid() == self._pid:
            self.drop_sources(most_running=0)
