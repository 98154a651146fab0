"""Warns of tensors that came from a follower, and will not see its next version."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

# The host tensors of followers, by storage, and the address that each had. A GPU's never move.
_addresses = weakref.WeakKeyDictionary[Any, int]()


def track(tensor: Any) -> None:
    if tensor.is_cpu and tensor.numel():
        storage = tensor.untyped_storage()
        _addresses[storage] = storage.data_ptr()


def warn_of_moved() -> None:
    """Warns, once for each, of the tracked tensors that PyTorch has moved to other memory."""
    storages = (reference() for reference in _addresses.keyrefs())
    moved = [
        storage
        for storage in storages
        if storage is not None and storage.data_ptr() != _addresses.get(storage)
    ]
    if sum(_addresses.pop(storage, None) is not None for storage in moved):
        warnings.warn(
            f"{len(moved)} tensors of a follower keep their old values from now on: share_memory_()"
            " has copied them, as multiprocessing does to what it sends. Call unpack() again, and"
            " have the other process follow the name itself",
            RuntimeWarning,
            stacklevel=3,
        )


def warn_of_pickled(body: bytes) -> None:
    """Warns if a packed object's pickle has tensors in it, which PyTorch loads by this function."""
    if b"_load_from_bytes" in body:
        warnings.warn(
            "unpack: the object has tensors that a bundle cannot hold, such as those of"
            " torch.ao.quantization. They are private copies, which refresh() does not update",
            RuntimeWarning,
            stacklevel=4,
        )
