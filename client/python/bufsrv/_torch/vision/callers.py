"""Who is calling a transform: which kind of loader, and for which sample."""

from __future__ import annotations

import contextlib
import contextvars
import numbers
import os
import sys
from collections.abc import Iterator
from types import FrameType

from bufsrv._errors import InvalidArgument

# Whether the loader's device is a GPU. A worker has it under its pid, for all of its threads.
_workers: dict[int, bool] = {}
_fetch = contextvars.ContextVar[tuple[int, bool]]("bufsrv_fetch", default=(0, False))


def serve_as_worker(has_gpu: bool) -> None:
    _workers[os.getpid()] = has_gpu


@contextlib.contextmanager
def fetching(has_gpu: bool) -> Iterator[None]:
    """Surrounds the making of a batch, in a loader that has no workers."""
    token = _fetch.set((os.getpid(), has_gpu))
    try:
        yield
    finally:
        _fetch.reset(token)


def loader_has_gpu() -> bool:
    """False outside a loader too. Raises InvalidArgument under a loader that is not ours."""
    pid, (fetcher, has_gpu) = os.getpid(), _fetch.get()
    if fetcher == pid:
        return has_gpu
    if pid in _workers:
        return _workers[pid]
    if any(each.f_globals.get("__name__") == "torch.utils.data._utils.fetch" for each in _frames()):
        raise InvalidArgument(
            "a transform from bufsrv.torch.on_device() runs on the device of its loader, so use"
            " bufsrv.torch.DataLoader(..., device='cuda') in place of torch.utils.data.DataLoader;"
            " if a library rebuilds that loader, as Accelerate does, it needs num_workers > 0"
        )
    return False


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def find_sample() -> str:
    """Names the sample of the nearest __getitem__(), as "sample 17 of ImageFolder"; or is empty."""
    for frame in _frames():
        code = frame.f_code
        if code.co_name == "__getitem__" and code.co_argcount >= 2:
            dataset, index = map(frame.f_locals.get, code.co_varnames[:2])
            if isinstance(index, (str, numbers.Integral)):
                key = repr(index) if isinstance(index, str) else index
                return f"sample {key} of {type(dataset).__name__}"
    return ""


def name_sample(error: Exception, sample: str) -> None:
    """Puts the sample before the error's message. Its type stays, for the program to catch."""
    message = error.args[0] if len(error.args) == 1 else None
    if sample and isinstance(message, str) and not message.startswith(sample):
        error.args = (f"{sample}: {message}",)
