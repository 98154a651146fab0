"""Copies batches to a GPU on a stream of their own, beside the training step.

PyTorch aborts a forked child that frees a CUDA event, or a tensor that has had record_stream(). A
worker does free things: its collector finds its parent's garbage. So a batch's memory is the
current stream's from the start, and only an Uploader has events.
"""

from __future__ import annotations

import ctypes
import os
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from bufsrv._torch.vision import computing
from bufsrv._torch.vision.jobs import Packed

# How many batches the host may run ahead of the GPU. Each takes memory on both sides.
_MOST_AHEAD = 3


class Upload(NamedTuple):
    arrays: list[Any]  # with the tensors on the GPU
    owner: torch.cuda.Stream  # whose memory those are
    tasks: list[Future[None]]  # that compute its images


class _Copy(NamedTuple):
    upload: Upload
    sources: list[Any]
    done: torch.cuda.Event


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self._pid = os.getpid()
        self._copies: deque[_Copy] = deque()  # that may still be running
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._images = computing.ImageComputer(device)

    def start(self, arrays: list[Any]) -> Upload:
        """Queues a copy of each tensor, and the computing of each Packed.

        They follow the queued steps, and no later one.
        """
        self.drop_sources(most_running=_MOST_AHEAD - 1)
        with torch.inference_mode(False):  # The batch may be returned in another mode.
            moved = [
                torch.empty_like(each, device=self.device) if torch.is_tensor(each) else each
                for each in arrays
            ]
        upload = Upload(moved, torch.cuda.current_stream(self.device), [])
        for index, each in enumerate(arrays):
            if type(each) is Packed:
                moved[index] = self._images.start(each, upload.tasks)
        self._stream.wait_stream(upload.owner)  # which may still be using that memory
        self._copies.append(_Copy(upload, arrays, torch.cuda.Event()))
        with torch.cuda.stream(self._stream):
            try:
                for source, target in zip(arrays, moved, strict=True):
                    if torch.is_tensor(source):
                        target.copy_(source, non_blocking=True)
            finally:
                self._copies[-1].done.record(self._stream)
        return upload

    def finish(self, upload: Upload) -> list[Any]:
        """Makes the current stream follow the copies, and returns the arrays.

        Raises the error of an image that could not be computed.
        """
        current = torch.cuda.current_stream(self.device)
        for copy in self._copies:
            if copy.upload is upload:
                current.wait_event(copy.done)
        computing.wait(upload.tasks)
        if current == upload.owner:
            return upload.arrays
        # The program has changed streams since start().
        arrays = [each.clone() if torch.is_tensor(each) else each for each in upload.arrays]
        upload.owner.wait_stream(current)
        return arrays

    def drop_sources(self, most_running: int = _MOST_AHEAD) -> None:
        """Frees the slots whose copies have ended, and waits if too many have not."""
        copies = self._copies
        while copies and (len(copies) > most_running or copies[0].done.query()):
            copies[0].done.synchronize()
            copies.popleft()

    def __del__(self) -> None:
        if os.getpid() == self._pid:
            self.drop_sources(most_running=0)
        else:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._copies))  # so that it is never freed
