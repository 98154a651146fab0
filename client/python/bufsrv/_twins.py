"""Any object over the daemon's memory: Client.share() and Client.dumps().

Unlike a packed object, a twin has no bundle. Its pickle stays with the caller, and its arrays lie
in one plain buffer for each device, or wherever they were in the daemon's memory.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from bufsrv import _core, _exports, _pickler, _pickling, _unpacking, _views
from bufsrv._bundle import Bundle, import_source
from bufsrv._tensors import exchanged_type
from bufsrv._watched import storage_of

Daemon = _core.Client | _core.Memory  # A Memory stands for the daemon that has it.
Traits = tuple[bool, bool, bool]  # durable, readonly, evictable
# An entry: the index of its buffer, and its offset, dtype, shape and strides there.
Place = tuple[int, int, str, tuple[int, ...], tuple[int, ...]]

_NO_TRAITS = False, False, False
_JAX_ALIGNMENT = 64  # on the host


class _TwinPickler(_pickler.Pickler):
    """Also takes out the tensors that must stay on the host, so that those too can be sent."""

    is_read_later = False

    def __init__(self, device: Any, opens: int) -> None:
        super().__init__()
        self.host_storages: set[int] = set()
        self.originals: list[Any] = []
        self._device, self._opens = device, opens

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

    def reduce_tensor(self, tensor: Any) -> _pickler.Reduction:
        """One that requires grad, and is not copied, stays the same object.

        Gradients belong to the object. So an optimizer's twin still trains its model.
        """
        reduction = super().reduce_tensor(tensor)
        is_call = tensor.requires_grad and isinstance(reduction, tuple) and len(reduction) == 2
        if not (is_call and storage_of(tensor) is not None and tensor.numel()):
            return reduction
        self.originals.append(tensor)
        call = _pickler.Call(reduction[0], *reduction[1])
        return _pickling.original_or, (len(self.originals) - 1, call)

    def reduce_bundle(self, bundle: Bundle) -> _pickler.Reduction:
        return bundle._reduce(self._opens)


class _Gathered(NamedTuple):
    body: bytes  # the object's own pickle
    views: list[_views.View]
    originals: list[Any]
    buffers: list[_core.Buffer]
    entries: list[_core.Buffer]
    indices: list[int]  # of each entry's buffer


def _gather(
    operation: str,
    daemon: Daemon,
    obj: object,
    device: Any,
    timeout: float | None,
    traits: Traits,
    opens: int,
) -> _Gathered:
    pickler = _TwinPickler(device, opens)
    body, division = pickler.take_apart(obj, operation)
    for view in division.views:
        if not isinstance(view, int) and 0 in view[3]:
            # An empty tensor gets an element's room, so that its address tells where it is.
            at = view[0] - len(pickler.arrays)
            division.entries[at] = division.entries[at].new_empty(1)
    kinds = [_pickler.reducer_for(type(array)) for array in pickler.arrays]
    # NumPy has no GPU memory, and CuPy no other.
    fixed = ["reduce_numpy", *["reduce_cupy"] * (str(device) == "cpu")]
    staying = [index for index, kind in enumerate(kinds) if kind in fixed]
    if pickler.host_storages:
        for index, entry in enumerate(division.entries, len(kinds)):
            if entry.untyped_storage()._cdata in pickler.host_storages:
                staying.append(index)
    alignment = _JAX_ALIGNMENT if "reduce_jax" in kinds else 1
    sources = pickler.arrays + division.entries
    if pickler.arrays or not exchanged_type():  # Otherwise the extension reads them as they are.
        sources = import_source(dict(enumerate(sources)), None)[1::2]
    gathered = _core.gather(operation, daemon, sources, staying, alignment, device, timeout, traits)
    return _Gathered(body, division.views, pickler.originals, *gathered)


def share(
    daemon: Daemon,
    obj: object,
    device: Any = None,
    timeout: float | None = 0,
    traits: Traits = _NO_TRAITS,
) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # or a model's twin could never be trained
            return share(daemon, obj, device, timeout, traits)
    if torch is not None and isinstance(daemon, _core.Client):
        _exports.import_torch()
        if (twin := _core.share_batch(daemon, obj, device, timeout, traits)) is not None:
            return twin
    found = _gather("share", daemon, obj, device, timeout, traits, 1)
    return _rebuild(found.body, found.views, found.entries, found.originals)


def dumps(daemon: Daemon, obj: object, device: Any, opens: int) -> bytes:
    body, views, _, buffers, entries, indices = _gather(
        "dumps", daemon, obj, device, 0, _NO_TRAITS, opens
    )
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
    entries = [_core.view_at(buffers[place[0]], *place[1:]) for place in places]
    return _rebuild(body, views, entries)


def device_at(place: str) -> Any:
    """Another process may have another number for the same GPU."""
    return _exports.import_torch().device(_core.device_at(place))


def _rebuild(
    body: bytes,
    views: list[_views.View],
    entries: list[_core.Buffer],
    originals: Sequence[Any] = (),
) -> Any:
    def fetch(index: int, kind: _pickling.Kind) -> Any:
        entry = entries[index]
        return _core.to_shared_tensor(entry) if kind == "torch" else _unpacking.export(entry, kind)

    if views:
        _exports.import_torch()
    return _pickling.loads(body, views, fetch, originals=originals)
