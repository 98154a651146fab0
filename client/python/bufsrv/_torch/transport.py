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
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import collate
from torch.utils.data._utils.worker import _IterableDatasetStopIteration

from bufsrv._client import Client
from bufsrv._errors import Error, NotFound, Unavailable
from bufsrv._torch import descriptors
from bufsrv._torch.clients import shared_client
from bufsrv._torch.messages import MessageReader
from bufsrv._torch.parcels import Parcel
from bufsrv._torch.slots import OpenedSlots, WorkerSlots
from bufsrv._torch.uploads import Uploader
from bufsrv._torch.vision import callers

_STOCK_STACK = collate.collate_tensor_fn


class _Worker(NamedTuple):
    slots: WorkerSlots
    is_stateful: bool  # torchdata's sends (index, (batch, worker, state)), and not (index, batch).


# Each worker's Process keeps the connection, so that a daemon that was started for it stays.
_clients = weakref.WeakKeyDictionary[Any, Client]()
_workers: dict[int, _Worker] = {}  # in a worker, under its pid: a process that it forks is none


@dataclass
class Route:
    """Which daemon a loader's batches go through, and where they end."""

    client: Client | None
    address: str | None
    device: torch.device | None  # a GPU
    pins: bool

    def connect(self) -> Client:
        return self.client or shared_client(self.address)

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
        client = self.route.connect()
        descriptors.reserve()
        args = (client.address, self.route.device is not None, target, *args)
        process = self.get_context().Process(target=_run_worker, args=args, **more)
        _clients[process] = client
        return process


def _run_worker(
    address: str, has_gpu: bool, loop: Callable[..., None], *arguments: Any, **more: Any
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    callers.serve_as_worker(has_gpu)
    slots = WorkerSlots(address)
    _workers[os.getpid()] = _Worker(slots, loop.__module__.startswith("torchdata."))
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
    worker = _workers.get(os.getpid())
    if worker is None or first.is_nested or first.is_quantized or first.layout is not torch.strided:
        return _STOCK_STACK(batch, **options)
    shape = (len(batch), *first.shape)
    is_plain = type(first) is torch.Tensor and first.is_cpu
    out = worker.slots.empty(shape, first.dtype) if is_plain else None
    return torch.stack(batch, out=first.new_empty(shape) if out is None else out)


class _Delivery(NamedTuple):
    """What a worker sends in place of a batch's message."""

    index_in_epoch: int
    parcel: Parcel
    beside: tuple[Any, ...] | None  # what a stateful worker sends after the batch


def _message(index: int, batch: Any, beside: tuple[Any, ...] | None) -> tuple[int, Any]:
    return index, batch if beside is None else (batch, *beside)


class BatchQueue(multiprocessing.queues.Queue):  # type: ignore[type-arg]
    """A queue with one reader, in which each batch that a worker puts travels as a Parcel."""

    _reader: Any
    _sem: Any

    def __init__(self, maxsize: int, context: BaseContext, route: Route) -> None:
        super().__init__(maxsize, ctx=context)
        self.inbox = Inbox(route)
        self._messages = MessageReader()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self.inbox = Inbox(Route(None, None, None, False))  # A worker gets no Parcel.
        self._messages = MessageReader()

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        worker = _workers.get(os.getpid())
        if worker is not None and type(obj) is tuple and len(obj) == 2 and type(obj[0]) is int:
            obj = _wrap_batch(*obj, worker)
        super().put(obj, block, timeout)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        early = self.inbox.early
        message = early.popleft() if early else self._read(timeout if block else 0)
        if type(message) is not _Delivery:
            return message
        index, parcel, beside = message
        return _message(index, self.inbox.receive(index, parcel), beside)

    def _read(self, timeout: float | None) -> Any:
        data = self._messages.read(self._reader.fileno(), timeout)
        if data is None:
            raise queue.Empty
        self._sem.release()
        return ForkingPickler.loads(data)

    def upload_next(self) -> None:
        """Starts on the upload of the next batch, if that has come."""
        with contextlib.suppress(queue.Empty):
            while True:
                self.inbox.note_early(self._read(0))
        self.inbox.upload_next()


def _wrap_batch(index: int, result: Any, worker: _Worker) -> tuple[Any, ...]:
    batch, beside = (result[0], result[1:]) if worker.is_stateful else (result, None)
    if isinstance(batch, (ExceptionWrapper, _IterableDatasetStopIteration)):
        return index, result
    try:
        return _Delivery(index, Parcel(batch, worker.slots), beside)
    except Exception:
        failure = ExceptionWrapper(where="while a DataLoader worker sent a batch")
        return _message(index, failure, beside)


def _lost_batch(cause: Exception) -> ExceptionWrapper:
    """PyTorch raises it in the batch's turn, as it does a worker's error, and can go on after."""
    kind = type(cause) if isinstance(cause, Error) and type(cause) is not NotFound else Unavailable
    error = kind(f"a batch is lost, since its memory could not be opened: {cause!r}")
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
        if failure := parcel.open(self._slots, will_upload=self.uploader is not None):
            return _lost_batch(failure)
        if self.defers:
            self._waiting[index] = parcel
            return parcel
        try:
            return parcel.deliver(self.uploader)
        except Exception:  # PyTorch raises it in the batch's turn.
            return ExceptionWrapper(where="while a DataLoader received a batch")

    def note_early(self, message: Any) -> None:
        self.early.append(message)
        if type(message) is _Delivery:
            self._waiting[message.index_in_epoch] = message.parcel

    def upload_next(self) -> None:
        waiting = dict(self._waiting)
        if self.uploader and waiting and sum(each.is_uploading for each in waiting.values()) < 2:
            parcel = waiting[min(waiting)]
            # What fails now fails again in the batch's own turn, which is the place to say so.
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                if not parcel.open(self._slots, will_upload=True):
                    parcel.upload(self.uploader)
