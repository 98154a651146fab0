"""A Buffer or a Bundle as an agent holds it, and how to allocate a copy in another daemon."""

from __future__ import annotations

import functools
import os
from typing import Any

from bufsrv import _core, _local
from bufsrv._buffer import Buffer
from bufsrv._bundle import Bundle
from bufsrv._client import Client
from bufsrv._errors import NotFound, Timeout, Unavailable
from bufsrv._ray.chunks import Payload

# What a destination needs to allocate and label a copy.
Description = dict[str, Any]

# Ray may be about to report that an old version's last ref has gone, which frees memory.
_WAIT_FOR_MEMORY_SECONDS = 2


_BUNDLE, _BUFFER = b"B", b"A"


def make_reference(stored: Buffer | Bundle, stream: int | None = None) -> bytes:
    """Returns bytes for open_reference(), which unlike unpickling raises if they do not open."""
    return (_BUNDLE if isinstance(stored, Bundle) else _BUFFER) + stored._handle.share(stream)


def open_reference(reference: bytes) -> Buffer | Bundle:
    if reference.startswith(_BUNDLE):
        return Bundle._of(_core.Bundle.open(reference[1:]))
    return Buffer._of(_core.Buffer.open(reference[1:]))


class Copy:
    """One copy of shared data. It holds the memory, so `reference` opens while this lives.

    The constructor opens `reference`, and an opened reference keeps nothing alive. So the agent can
    give the reference to callers that may never open it.
    """

    def __init__(self, reference: bytes) -> None:
        self.reference = reference
        self._stored = open_reference(reference)
        self.place = _core.place_of(self._stored.device)

    def is_intact(self) -> bool:
        """Whether the data is still there. Only a durable name outlives its daemon's death."""
        try:
            self._stored = open_reference(self.reference)
        except (NotFound, Unavailable):
            return False
        return True

    @property
    def address(self) -> str:
        """The folder of its daemon."""
        return os.fsdecode(_core.daemon_of(_bytes_or_array(self._stored)._handle))

    @property
    def label(self) -> tuple[str, int, dict[str, str]]:
        """The name, version and metadata that the data had when it was shared."""
        return self._stored.name or "", self._stored.version or 0, self._stored.metadata

    @functools.cached_property
    def payload(self) -> Payload:
        """The memory, for movers. The first use maps it, and may block."""
        return payload_of(self._stored)

    def describe(self) -> Description:
        stored = self._stored
        both = {"label": self.label, "readonly": stored.readonly}
        if isinstance(stored, Bundle):
            return both | {"table": _core.table_of(stored._handle)}
        return both | {"shape": stored.shape, "dtype": stored.dtype}


def _bytes_or_array(stored: Buffer | Bundle) -> Buffer:
    """Returns a buffer itself, or a bundle's bytes, in which tied entries stay tied."""
    return Buffer._of(stored._handle.memory) if isinstance(stored, Bundle) else stored


def payload_of(stored: Buffer | Bundle) -> Payload:
    return Payload(_bytes_or_array(stored))


def make_room(client: Client, description: Description, place: str) -> Buffer | Bundle:
    """Allocates a copy, to fill and then to finish()."""
    readonly = description["readonly"]
    device = _core.device_at(place)
    if device is None:
        raise Unavailable(f"this node's agent does not see the GPU {place}")

    def allocate(timeout: float) -> Buffer | Bundle:
        if "table" in description:
            table = description["table"]
            return Bundle._of(_core.empty_bundle(client._handle, table, device, timeout, readonly))
        shape, dtype = description["shape"], description["dtype"]
        return client.empty(shape, dtype, device, timeout=timeout, readonly=readonly)

    try:
        stored = allocate(_WAIT_FOR_MEMORY_SECONDS)
    except Timeout:
        stored = allocate(0)  # raises OutOfMemory, which says who has the memory
    _core.set_label(stored._handle, *description["label"])
    return stored


def seal(stored: Buffer | Bundle) -> None:
    """Ends the maker's writing, if the buffer is a read-only one."""
    _core.seal(_bytes_or_array(stored)._handle)


def finish(stored: Buffer | Bundle) -> Copy:
    seal(stored)
    return Copy(make_reference(stored))


def duplicate(client: Client, source: Copy, place: str) -> Copy:
    """Returns a new copy of `source`, at `place` in the client's daemon."""
    with make_room(client, source.describe(), place) as stored:
        _local.copy(_bytes_or_array(source._stored), _bytes_or_array(stored))
        return finish(stored)
