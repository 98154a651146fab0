"""Computes a loader's images on its GPU, beside the training step."""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Sequence
from concurrent.futures import Future

import torch

from bufsrv._torch.vision import jobs, nvjpeg
from bufsrv._torch.vision.deferred import Images
from bufsrv._torch.vision.thread import StreamThread, thread_of


class ImageComputer:
    """One iterator's. It holds the scratch memory in which the images are decoded."""

    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._scratch: torch.Tensor | None = None

    def start(self, packed: jobs.Packed, tasks: list[Future[None]]) -> torch.Tensor:
        """Returns a tensor in the current stream's memory. It is filled when `tasks` are done.

        All memory is taken here, since PyTorch's allocator must not grow in another thread while
        this one captures a graph.
        """
        job = packed.job
        with torch.inference_mode(False):  # The thread is not in this one's mode.
            out = torch.empty(job.shape, dtype=job.recipe.dtype, device=self._gpu)
            is_free = torch.cuda.Event()  # The queued steps may still be using that memory.
            is_free.record(torch.cuda.current_stream(self._gpu))
            thread = thread_of(self._gpu)
            scratch = self._reserve(thread, max(chunk.nbytes for chunk in job.chunks))
            task = functools.partial(_compute, thread, packed, scratch, out, is_free)
            tasks.append(thread.submit(task))
            return out.as_subclass(job.kind)

    def compute(self, images: Images, tasks: list[Future[None]]) -> torch.Tensor:
        """As start(), for images that have not been packed."""
        job = jobs.lay_out(images)
        block = torch.empty(job.nbytes, dtype=torch.uint8, device="cpu")
        jobs.write(images, block)
        return self.start(jobs.Packed(job, block), tasks)

    def _reserve(self, thread: StreamThread, nbytes: int) -> torch.Tensor:
        if self._scratch is None or len(self._scratch) < nbytes:
            size = 1 << (nbytes - 1).bit_length()  # so that it seldom grows
            with torch.cuda.stream(thread.stream):
                self._scratch = torch.empty(size, dtype=torch.uint8, device=self._gpu)
        return self._scratch


def _compute(
    thread: StreamThread,
    packed: jobs.Packed,
    scratch: torch.Tensor,
    out: torch.Tensor,
    is_free: torch.cuda.Event,
) -> None:
    def decode(files: nvjpeg.Files, host: int, device: int) -> bool:
        is_queued = thread.decoder.decode(files, host, device)
        thread.wait_for_stream()  # nvJPEG's next call reuses this one's buffers.
        return is_queued

    job, block = packed
    rows = out.view(-1, *job.shape[-3:])
    for chunk in job.chunks:
        try:
            loaded = chunk.load(block, scratch, decode)
            thread.stream.wait_event(is_free)
            job.recipe.apply(*loaded, rows[chunk.rows], thread.stream.cuda_stream)
        finally:
            # The memory is reused next, and the hardware decoder ignores the stream's order.
            thread.wait_for_stream()


def wait(tasks: Sequence[Future[None]]) -> None:
    """Waits for all the tasks, and raises the first one's error."""
    concurrent.futures.wait(tasks)
    for task in tasks:
        task.result()
