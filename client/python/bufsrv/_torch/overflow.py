"""Memory for a batch's large arrays when the daemon has none to give.

It is an anonymous file, so it needs no room in /dev/shm. A batch has one for each GiB, and keeps no
descriptor once it has arrived.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from multiprocessing import reduction
from typing import Any

import torch

from bufsrv import _core
from bufsrv._torch import descriptors

_FILE_BYTES = 1 << 30  # Only the pages that are written take memory.


def _map(descriptor: int, nbytes: int) -> _core.Array:
    # Python's mmap would keep a descriptor for each mapping.
    path = f"/proc/self/fd/{descriptor}"
    tensor = torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu")
    return _core.wrap(tensor.data_ptr(), "uint8", [nbytes], None, False, False, tensor)


@dataclass
class _File:
    memory: _core.Array
    ticket: Any  # by which the training process gets the descriptor
    used: int = 0


class Overflow:
    """The files of the batch that a worker is making."""

    def __init__(self) -> None:
        self._files: list[_File] = []

    def allocate(self, nbytes: int) -> tuple[_core.Array, int] | None:
        """Returns a file's memory and an offset in it; or None, as when there is no descriptor."""
        if not self._files or self._files[-1].used + nbytes > self._files[-1].memory.nbytes:
            try:
                self._files.append(_make_file(max(nbytes, _FILE_BYTES)))
            except (OSError, RuntimeError):
                return None
        file = self._files[-1]
        offset = file.used
        file.used += nbytes + -nbytes % _core.alignment
        return file.memory, offset

    def find(self, address: int) -> tuple[int, int] | None:
        """The index of the file that has the address, and its offset there."""
        for index, file in enumerate(self._files):
            if 0 <= address - file.memory.ptr < file.used:
                return index, address - file.memory.ptr
        return None

    def send(self) -> list[tuple[Any, int]]:
        """Ends the batch. Returns the arguments of receive() for each file."""
        files, self._files = self._files, []
        return [(file.ticket, min(file.used, file.memory.nbytes)) for file in files]


def _make_file(nbytes: int) -> _File:
    descriptor = _core.memfd_create("bufsrv-batch")
    try:
        os.ftruncate(descriptor, nbytes)
        return _File(_map(descriptor, nbytes), reduction.DupFd(descriptor))
    finally:
        os.close(descriptor)


def receive(ticket: Any, nbytes: int) -> _core.Array:
    with descriptors.using_spares():
        descriptor = ticket.detach()
        try:
            return _map(descriptor, nbytes)
        finally:
            os.close(descriptor)
