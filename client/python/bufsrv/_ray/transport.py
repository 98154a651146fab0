"""The tensor transport behind @ray.method(tensor_transport="bufsrv")."""

from __future__ import annotations

import contextlib
import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

from bufsrv import _local
from bufsrv._errors import Timeout, Unavailable
from bufsrv._ray import refs

NAME = "bufsrv"
_SLICE_SECONDS = 1.0  # between checks of whether Ray has aborted the transfer


@dataclass
class Shipment(TensorTransportMetadata):  # type: ignore[misc]
    """One bundle for each device, in which a tensor's key is its index.

    Ray pickles this without counting references, so it has no Ref.
    """

    bundles: list[refs.Location] = field(default_factory=list)


@dataclass
class Collection(FetchRequest):  # type: ignore[misc]
    shipment: Shipment
    targets: list[Any] | None


class Transport(TensorTransportManager):  # type: ignore[misc]
    """The sender copies the tensors into its node's daemon. Receivers map their node's copy.

    The copy is read-only, so that no receiver can change what another gets.
    """

    def __init__(self) -> None:
        self._sent: dict[str, list[refs.Ref]] = {}
        self._wanted: set[str] = set()

    def tensor_transport_backend(self) -> str:
        return NAME.upper()

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True  # Otherwise Ray kills both actors when a transfer is slow.

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(self, *_: Any, **__: Any) -> Any:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> Shipment:
        by_device: dict[Any, dict[str, Any]] = {}
        for index, tensor in enumerate(rdt_object):
            by_device.setdefault(tensor.device, {})[str(index)] = tensor
        if by_device and obj_id not in self._sent:  # A task's retry asks again.
            with refs.connect() as client:
                self._sent[obj_id] = [
                    refs.share(client.put(tensors, device=device, readonly=True))
                    for device, tensors in by_device.items()
                ]
        return Shipment(
            tensor_meta=[(tensor.shape, tensor.dtype) for tensor in rdt_object],
            tensor_device=rdt_object[0].device.type if rdt_object else None,
            bundles=[ref._where for ref in self._sent.get(obj_id, [])],
        )

    def send_multiple_tensors(self, *_: Any) -> None:
        raise NotImplementedError("Ray does not call this for a one-sided transport")

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Shipment,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        def next_timeout() -> float:
            if obj_id not in self._wanted:
                raise Unavailable("Ray has aborted the transfer")
            return _SLICE_SECONDS

        self._wanted.add(obj_id)
        try:
            return _collect(tensor_transport_metadata, target_buffers, next_timeout)
        finally:
            self._wanted.discard(obj_id)

    # ray.get() calls these two instead, so that its timeout applies.

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Shipment,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> Collection:
        return Collection(obj_id, [], tensor_transport_metadata, target_buffers)

    def wait_fetch_complete(self, fetch_request: Collection, timeout: float = -1) -> list[Any]:
        deadline = time.monotonic() + timeout

        def next_timeout() -> float | None:
            if timeout < 0:
                return None
            if (left := deadline - time.monotonic()) < 0:
                raise Timeout("the tensors have yet to come")
            return left

        return _collect(fetch_request.shipment, fetch_request.targets, next_timeout)

    def garbage_collect(self, obj_id: str, *_: Any) -> None:
        self._sent.pop(obj_id, None)

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        self._wanted.discard(obj_id)


def _collect(
    shipment: Shipment, targets: list[Any] | None, next_timeout: Callable[[], float | None]
) -> list[Any]:
    """`next_timeout` gives the timeout of the next try, or raises."""
    found: dict[str, Any] = {}
    for where in shipment.bundles:
        bundle = None
        while bundle is None:
            timeout = next_timeout()
            with contextlib.suppress(Timeout):
                bundle = refs.fetch_from(where, None, timeout)
        found |= bundle.torch()
    tensors = [found[str(index)] for index in range(len(found))]
    for tensor, target in zip(tensors, targets or (), strict=False):
        _local.copy(tensor, target)
    return targets or tensors


def register() -> None:
    if importlib.util.find_spec("torch") is None:
        return
    import torch

    with contextlib.suppress(ValueError):  # In an actor, Ray may have done it already.
        register_tensor_transport(NAME, ["cuda", "cpu"], Transport, torch.Tensor)
