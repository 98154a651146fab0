"""Any object over the daemon's memory: Client.share() and Client.dumps().

Unlike a packed object, a twin has no bundle. Its pickle stays with the caller, and its arrays lie
in one plain buffer for each device, or wherever they were in the daemon's memory.
"""

from __future__ import annotations

import pickle
import weakref
from typing import Any, NamedTuple

from bufsrv import _core, _exports, _pickler, _pickling, _unpacking, _views
from bufsrv._bundle import Bundle
from bufsrv._imports import import_entry

Daemon = _core.Client | _core.Memory  # A Memory stands for the daemon that has it.
Traits = tuple[bool, bool, bool]  # durable, readonly, evictable
# An entry: the index of its buffer, and its offset, dtype, shape and strides there.
Place = tuple[int, int, str, tuple[int, ...], tuple[int, ...]]

_NO_TRAITS = False, False, False
_JAX_ALIGNMENT = 64  # on the host


class _TwinPickler(_pickler.Pickler):
    """Also takes out the tensors that must stay on the host, so that those too can be sent."""

    def __init__(self, device: Any, opens: int) -> None:
        super().__init__()
        self.host_storages: set[int] = set()
        self._device, self._opens = device, opens

    def alias(self, tensor: Any) -> Any:
        return tensor  # It is read before the program can change it.

    def wrapper_device(self, own: Any) -> Any:
        if own.type not in ("cpu", "cuda"):
            return own
        return _pickler.Call(device_at, _core.place_of(self._device or own))

    def host_tensor(self, storage: Any) -> Any:
        self.host_storages.add(storage._cdata)
        return _views.over_storage(storage)

    def take(self, kind: _pickling.Kind, array: Any, *details: Any) -> _pickler.Reduction:
        if any(each is not None for each in details[1:]) and not array.flags.c_contiguous:
            array = array.copy()  # Such an array is rebuilt over a buffer, which has no gaps.
        return super().take(kind, array, *details)

    def reduce_bundle(self, bundle: Bundle) -> _pickler.Reduction:
        return bundle._reduce(self._opens)


class _Gathered(NamedTuple):
    body: bytes  # the object's own pickle
    views: list[_views.View]
    buffers: list[_core.Buffer]
    entries: list[_core.Buffer]
    indices: list[int]  # of each entry's buffer


def _gather(
    daemon: Daemon, obj: object, device: Any, timeout: float | None, traits: Traits, opens: int
) -> _Gathered:
    pickler = _TwinPickler(device, opens)
    body, division = pickler.take_apart(obj, "share")
    # An empty tensor gets an element's room, so that its address tells which GPU it is on.
    entries = pickler.arrays + [x if x.numel() else x.new_empty(1) for x in division.entries]
    kinds = [_pickler.reducer_for(type(array)) for array in pickler.arrays]
    # NumPy has no GPU memory, and CuPy no other.
    fixed = ["reduce_numpy", *["reduce_cupy"] * (str(device) == "cpu")]
    staying = [index for index, kind in enumerate(kinds) if kind in fixed]
    if pickler.host_storages:
        for index, entry in enumerate(division.entries, len(kinds)):
            if entry.untyped_storage()._cdata in pickler.host_storages:
                staying.append(index)
    alignment = _JAX_ALIGNMENT if "reduce_jax" in kinds else 1
    sources = [import_entry(entry, None) for entry in entries]
    gathered = _core.gather(daemon, sources, staying, alignment, device, timeout, traits)
    return _Gathered(body, division.views, *gathered)


def share(
    daemon: Daemon,
    obj: object,
    device: Any = None,
    timeout: float | None = 0,
    traits: Traits = _NO_TRAITS,
) -> Any:
    body, views, _, entries, _ = _gather(daemon, obj, device, timeout, traits, 1)
    return _rebuild(body, views, entries)


def dumps(daemon: Daemon, obj: object, device: Any, opens: int) -> bytes:
    body, views, buffers, entries, indices = _gather(daemon, obj, device, 0, _NO_TRAITS, opens)
    places = [
        (index, _core.offset_of(entry), entry.dtype, entry.shape, entry.strides)
        for index, entry in zip(indices, entries, strict=True)
    ]
    references = [buffer.share(opens=opens) for buffer in buffers]
    return pickle.dumps(_pickler.Call(load, body, views, references, places), 5)


def load(
    body: bytes, views: list[_views.View], references: list[bytes], places: list[Place]
) -> Any:
    """The result of dumps() names this function."""
    buffers = [_core.Buffer.open(reference) for reference in references]
    entries = [_core.view_at(buffers[index], *place) for index, *place in places]
    return _rebuild(body, views, entries)


def device_at(place: str) -> Any:
    """Another process may have another number for the same GPU."""
    return _exports.import_torch().device(_core.device_at(place))


def _rebuild(body: bytes, views: list[_views.View], entries: list[_core.Buffer]) -> Any:
    def fetch(index: int, kind: _pickling.Kind) -> Any:
        entry = entries[index]
        return to_shared_tensor(entry) if kind == "torch" else _unpacking.export(entry, kind)

    return _pickling.loads(body, views, fetch)


def to_shared_tensor(entry: _core.Buffer) -> Any:
    """A tensor that is_shared(), and that share_memory_() leaves where it is.

    PyTorch takes that for granted on a GPU. On the host it asks the storage object.
    """
    tensor = _exports.to_torch(entry)
    if entry.gpu < 0:
        storage = tensor.untyped_storage()
        storage.is_shared, storage.share_memory_ = _yes, weakref.ref(storage)
    return tensor


def _yes() -> bool:
    return True
