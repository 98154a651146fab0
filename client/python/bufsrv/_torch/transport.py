"""Carries a DataLoader's batches, by standing in for its multiprocessing context.

PyTorch gets its workers and its queues from that context, so all else stays PyTorch's own. And a
library that builds a new DataLoader from ours, as Accelerate does, takes the context along.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.queues
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import collate
from torch.utils.data._utils.worker import _IterableDatasetStopIteration

from bufsrv._client import Client, connect
from bufsrv._errors import Error, NotFound, Unavailable
from bufsrv._torch.parcels import Parcel
from bufsrv._torch.slots import OpenedSlots, WorkerSlots
from bufsrv._torch.uploads import Uploader

_STOCK_STACK = collate.collate_tensor_fn
# In a worker, under its pid: a process that it forks is none.
_worker_slots: dict[int, WorkerSlots] = {}


@dataclass
class Route:
    """Which daemon a loader's batches go through, and where they end."""

    client: Client | None
    address: str | None
    device: torch.device | None  # a GPU
    pins: bool

    def connect(self) -> str:
        self.client = self.client or connect(self.address)
        return self.client.address

    def find_gpu(self) -> torch.device | None:
        """The one that "cuda" means now."""
        if self.device is None:
            return None
        if (self.device.index or 0) >= torch.cuda.device_count():
            raise Unavailable(
                f"the loader's device is '{self.device}', and PyTorch sees"
                f" {torch.cuda.device_count()} GPUs; leave `device` out to stay on the host"
            )
        index = torch.cuda.current_device() if self.device.index is None else self.device.index
        return torch.device("cuda", index)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"client": None}


class Context(BaseContext):
    """Starts workers as `base` does, or as the default context does if that is None."""

    def __init__(self, base: BaseContext | None, route: Route) -> None:
        self.base = base
        self.route = route

    def get_context(self, method: str | None = None) -> Any:
        return (self.base or multiprocessing).get_context(method)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return (self.base or multiprocessing).get_start_method(allow_none)

    def Queue(self, maxsize: int = 0) -> BatchQueue:
        return BatchQueue(maxsize, self.get_context(), self.route)

    def Process(self, *, target: Callable[..., None], args: tuple[Any, ...], **more: Any) -> Any:
        args = (self.route.connect(), target, *args)
        return self.get_context().Process(target=_run_worker, args=args, **more)


def _run_worker(address: str, loop: Callable[..., None], *arguments: Any, **more: Any) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    slots = _worker_slots[os.getpid()] = WorkerSlots(address)
    if collate.default_collate_fn_map[torch.Tensor] is _STOCK_STACK:
        collate.default_collate_fn_map[torch.Tensor] = _stack
    try:
        loop(*arguments, **more)
    finally:
        slots.close()


def _exit_with_parent() -> None:
    """PyTorch's own check misses a worker that is starting, has a full pipe or a fork server."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _stack(batch: Any, **options: Any) -> torch.Tensor:
    """What default_collate does with tensors, but into a slot and not into /dev/shm."""
    first = batch[0]
    slots = _worker_slots.get(os.getpid())
    if slots is None or first.is_nested or first.is_quantized or first.layout is not torch.strided:
        return _STOCK_STACK(batch, **options)
    shape = (len(batch), *first.shape)
    out = slots.empty(shape, first.dtype) if type(first) is torch.Tensor and first.is_cpu else None
    return torch.stack(batch, out=first.new_empty(shape) if out is None else out)


class BatchQueue(multiprocessing.queues.Queue):  # type: ignore[type-arg]
    """A queue in which each batch that a worker puts travels as a Parcel."""

    def __init__(self, maxsize: int, context: BaseContext, route: Route) -> None:
        super().__init__(maxsize, ctx=context)
        self.inbox = Inbox(route)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self.inbox = Inbox(Route(None, None, None, False))  # A worker gets no Parcel.

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        slots = _worker_slots.get(os.getpid())
        if slots is not None and _is_batch(obj):
            try:
                obj = obj[0], Parcel(obj[1], slots)
            except Exception:
                obj = obj[0], ExceptionWrapper(where="while a DataLoader worker sent a batch")
        super().put(obj, block, timeout)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        early = self.inbox.early
        message = early.popleft() if early else super().get(block, timeout)
        return (message[0], self.inbox.receive(*message)) if _has_parcel(message) else message

    def upload_next(self) -> None:
        """Starts on the upload of the next batch, if that has come."""
        with contextlib.suppress(queue.Empty):
            while True:
                self.inbox.note_early(super().get(block=False))
        self.inbox.upload_next()


def _is_batch(message: Any) -> bool:
    is_result = type(message) is tuple and len(message) == 2 and type(message[0]) is int
    return is_result and not isinstance(
        message[1], (ExceptionWrapper, _IterableDatasetStopIteration)
    )


def _has_parcel(message: Any) -> bool:
    return type(message) is tuple and type(message[-1]) is Parcel


def _lost_batch(cause: Error) -> ExceptionWrapper:
    """PyTorch raises it in the batch's turn, as it does a worker's error, and can go on after."""
    kind = Unavailable if isinstance(cause, NotFound) else type(cause)
    error = kind(f"a batch is lost, since its daemon or its worker has failed: {cause}")
    return ExceptionWrapper((kind, error, None), "while a DataLoader received a batch")


class Inbox:
    """The training process's end of a BatchQueue."""

    def __init__(self, route: Route) -> None:
        gpu = route.find_gpu()
        self.uploader = Uploader(gpu) if gpu else None
        if gpu is None and route.pins and torch.cuda.is_available():
            gpu = torch.device("cuda", torch.cuda.current_device())
        self._slots = OpenedSlots(str(gpu) if gpu else None)
        # Whether receive() leaves it to its caller to deliver a Parcel, when that one's turn comes.
        # Batches that come out of order then take no GPU memory meanwhile.
        self.defers = False
        self.early: deque[Any] = deque()  # messages that were read before they were asked for
        self._waiting = weakref.WeakValueDictionary[int, Parcel]()  # by their place in the epoch

    def receive(self, index: int, parcel: Parcel) -> Any:
        try:
            parcel.open(self._slots, will_upload=self.uploader is not None)
        except Error as error:
            return _lost_batch(error)
        if not self.defers:
            return parcel.deliver(self.uploader)
        self._waiting[index] = parcel
        return parcel

    def note_early(self, message: Any) -> None:
        self.early.append(message)
        if _has_parcel(message):
            self._waiting[message[0]] = message[1]

    def upload_next(self) -> None:
        waiting = dict(self._waiting)
        if self.uploader and waiting and sum(each.is_uploading for each in waiting.values()) < 2:
            parcel = waiting[min(waiting)]
            # What fails now fails again in the batch's own turn, which is the place to say so.
            with contextlib.suppress(Error, torch.cuda.OutOfMemoryError):
                parcel.open(self._slots, will_upload=True)
                parcel.upload(self.uploader)
