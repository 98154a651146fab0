"""Computes a loader's images on its GPU, beside the training step."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import Future

import torch

from bufsrv._torch.vision import jobs, nvjpeg
from bufsrv._torch.vision.deferred import Images
from bufsrv._torch.vision.threads import StreamThread, threads_of


class ImageComputer:
    """One iterator's. It holds the scratch memory in which each thread decodes."""

    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._scratch: dict[StreamThread, torch.Tensor] = {}
        self._turns = itertools.count()

    def start(self, packed: jobs.Packed, tasks: list[Future[None]]) -> torch.Tensor:
        """Returns a tensor in the current stream's memory. It is filled when `tasks` are done.

        All memory is taken here, since PyTorch's allocator must not grow in another thread while
        this one captures a graph.
        """
        job, block = packed
        with torch.inference_mode(False):  # The threads are not in this one's mode.
            out = torch.empty(job.shape, dtype=job.recipe.dtype, device=self._gpu)
            rows = out.view(-1, *job.shape[-3:])
            is_free = torch.cuda.Event()  # The queued steps may still be using that memory.
            is_free.record(torch.cuda.current_stream(self._gpu))
            threads = threads_of(self._gpu)
            for chunk in job.chunks(at_least=len(threads)):
                thread = threads[next(self._turns) % len(threads)]
                scratch = self._reserve(thread, chunk.nbytes)
                arguments = thread, job, chunk, block, scratch, rows[chunk.rows], is_free
                tasks.append(thread.submit(functools.partial(_compute, *arguments)))
            return out.as_subclass(job.kind)

    def compute(self, images: Images, tasks: list[Future[None]]) -> torch.Tensor:
        """As start(), for images that have not been packed."""
        job = jobs.lay_out(images)
        block = torch.empty(job.nbytes, dtype=torch.uint8, device="cpu")
        jobs.write(images, job, block)
        return self.start(jobs.Packed(job, block), tasks)

    def _reserve(self, thread: StreamThread, nbytes: int) -> torch.Tensor:
        if thread not in self._scratch or len(self._scratch[thread]) < nbytes:
            size = 1 << (nbytes - 1).bit_length()  # so that it seldom grows
            with torch.cuda.stream(thread.stream):
                self._scratch[thread] = torch.empty(size, dtype=torch.uint8, device=self._gpu)
        return self._scratch[thread]


def _compute(
    thread: StreamThread,
    job: jobs.Job,
    chunk: jobs.Chunk,
    block: torch.Tensor,
    scratch: torch.Tensor,
    out: torch.Tensor,
    is_free: torch.cuda.Event,
) -> None:
    def decode(files: Sequence[nvjpeg.File]) -> bool:
        is_queued = thread.decoder.decode(files)
        thread.wait_for_stream()  # nvJPEG's next call reuses this one's buffers.
        return is_queued

    try:
        loaded = chunk.load(block, scratch, decode)
        thread.stream.wait_event(is_free)
        job.recipe.apply(*loaded, out, thread.stream.cuda_stream)
    finally:
        thread.wait_for_stream()  # Its memory may be reused once it returns.


def wait(tasks: Sequence[Future[None]]) -> None:
    """Waits for all the tasks, and raises the first one's error."""
    concurrent.futures.wait(tasks)
    for task in tasks:
        task.result()
