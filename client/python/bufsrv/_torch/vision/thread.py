"""A GPU's thread and CUDA stream for nvJPEG's calls, which would block the training.

They last as long as the process. So a forked child never frees their CUDA objects, which would
abort it. More threads would slow the training's launches, with which they share the driver's lock.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from bufsrv._errors import Unavailable
from bufsrv._torch.vision import nvjpeg

# From cuda.h.
_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2
_PRIORITY = -1  # above the default, so that its short kernels do not wait for a training step

_threads: dict[tuple[int, int], StreamThread] = {}  # by pid and GPU


class StreamThread:
    """Runs tasks in order, with its stream as PyTorch's current one."""

    stream: torch.cuda.Stream
    decoder: nvjpeg.Decoder

    def __init__(self, gpu: torch.device) -> None:
        self._tasks = queue.SimpleQueue[tuple[Future[None], Callable[[], None]]]()
        threading.Thread(target=self._serve, name="bufsrv-images", daemon=True).start()
        self.submit(lambda: self._start(gpu)).result()

    def submit(self, task: Callable[[], None]) -> Future[None]:
        future = Future[None]()
        self._tasks.put((future, task))
        return future

    def wait_for_stream(self) -> None:
        """For a task. It sleeps, where Stream.synchronize() would spin."""
        self._idle.record(self.stream)
        self._idle.synchronize()

    def _start(self, gpu: torch.device) -> None:
        handle = _create_stream(gpu.index)
        self.stream = torch.cuda.ExternalStream(handle, gpu)
        torch.cuda.set_device(gpu)
        torch.cuda.set_stream(self.stream)
        self._idle = torch.cuda.Event(blocking=True)
        self.decoder = nvjpeg.Decoder(handle)

    def _serve(self) -> None:
        while True:
            future, task = self._tasks.get()
            try:
                task()
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold a batch and an event.
                del task
                future.set_exception(error)
            else:
                del task  # first, so that the memory is free for whoever has waited
                future.set_result(None)
            del future


def _create_stream(index: int) -> int:
    """Returns a new stream, and lets this thread use CUDA while another captures a graph.

    PyTorch's streams come from a pool, so one of those may also be the stream of a capture.
    """
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(driver, name)(*arguments):
            raise Unavailable(f"{name} failed with CUDA error {status}")

    device, context, stream = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuStreamCreateWithPriority", ctypes.byref(stream), _NON_BLOCKING, _PRIORITY)
    assert stream.value is not None
    return stream.value


def thread_of(gpu: torch.device) -> StreamThread:
    key = os.getpid(), gpu.index
    return _threads.get(key) or _threads.setdefault(key, StreamThread(gpu))


@atexit.register
def _finish_tasks() -> None:
    """A thread that is within nvJPEG while CUDA shuts down would crash the process."""
    for (pid, _), thread in list(_threads.items()):
        if pid == os.getpid():
            thread.submit(lambda: None).result()
