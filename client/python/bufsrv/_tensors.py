"""Finds the memory behind a PyTorch tensor, without importing PyTorch."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from bufsrv import _core, _dtypes, _streams
from bufsrv._errors import InvalidArgument

# For the tensors that only stand for others.
_WAYS_OUT = {
    "DTensor": "pass its full_tensor(), or its to_local() for this rank's shard",
    "ShardedTensor": "gather it, or pass the tensors of its local_shards()",
    "AsyncCollectiveTensor": "pass the result of its wait()",
    "MaskedTensor": "pass its get_data() and its get_mask()",
    "NestedTensor": "pass its values() and its offsets()",
}


def tensor_type() -> Any:
    """For isinstance(). Until PyTorch is imported, nothing is a tensor."""
    return getattr(sys.modules.get("torch"), "Tensor", ())


def is_tensor(obj: object) -> bool:
    return isinstance(obj, tensor_type())


_is_exchanged: Callable[[Any], bool] = functools.lru_cache(
    lambda kind: kind is tensor_type() and _core.can_exchange(kind)
)


def exchanged_type() -> type | None:
    """torch.Tensor, if PyTorch is imported and the extension can read its tensors directly."""
    kind = tensor_type()
    return kind if isinstance(kind, type) and _is_exchanged(kind) else None


def tensor_operand(tensor: Any, stream: int | None, may_copy: bool) -> Any:
    """The tensor itself if the extension can read that, which is quickest; else its capsule."""
    is_plain = _is_exchanged(type(tensor)) and not (tensor.is_conj() or tensor.is_neg())
    return tensor if is_plain else tensor_capsule(tensor, stream, may_copy)


def tensor_capsule(tensor: Any, stream: int | None, may_copy: bool) -> Any:
    """A DLPack capsule of the tensor's memory; with `may_copy`, perhaps of a copy of its values."""
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor:
        _check_has_memory(tensor)
    if not (tensor.is_conj() or tensor.is_neg()):
        return _capsule(torch, tensor)
    if not may_copy:
        raise InvalidArgument(
            "the tensor has a lazy conjugate or negative bit, so its memory does not hold its"
            " values; call resolve_conj().resolve_neg() first"
        )
    # Resolving reads the memory, so that is checked first, through a view without the bits.
    plain = tensor.conj() if tensor.is_conj() else tensor
    _capsule(torch, plain._neg_view() if plain.is_neg() else plain)
    with _torch_stream(torch, tensor, stream):
        return _capsule(torch, tensor.detach().resolve_conj().resolve_neg())


def _capsule(torch: Any, tensor: Any) -> Any:
    if tensor.element_size() == 1 and str(tensor.dtype).startswith("torch.float8"):
        # The DLPack of older versions has none.
        bits = _core.from_capsule(_capsule(torch, tensor.detach().view(torch.uint8)), None, False)
        return _core.to_capsule(bits.view(_dtypes.name_of(tensor.dtype)), False)
    try:
        # Unlike __dlpack__, this takes a tensor that requires grad, and touches no stream.
        capsule = torch.to_dlpack(tensor)
        _core.check_storage(tensor, capsule)
    except (RuntimeError, BufferError) as error:
        why = "it is on 'meta', so it has no memory" if tensor.is_meta else error
        why = str(why).partition("\n")[0][:200]  # PyTorch may list all of its back ends.
        raise InvalidArgument(f"the tensor is not a plain strided array: {why}") from error
    return capsule


def _check_has_memory(tensor: Any) -> None:
    """A subclass may have a shape, and even a storage, with no memory behind them."""
    with contextlib.suppress(RuntimeError, ValueError):
        storage = tensor.untyped_storage()
        if storage.device.type != "meta" and (storage.data_ptr() or not storage.nbytes()):
            return
    kind = type(tensor).__name__
    way_out = _WAYS_OUT.get(kind, "pass a plain tensor that has its values")
    raise InvalidArgument(f"it is a {kind}, which has no memory of its own; {way_out}")


def _torch_stream(torch: Any, tensor: Any, stream: int | None) -> Any:
    if not tensor.is_cuda:
        return contextlib.nullcontext()
    if stream is None:
        torch.cuda.synchronize(tensor.device)  # The values may come from any stream.
        return contextlib.nullcontext()
    stream = _streams.untagged(stream)
    if stream <= _streams.LEGACY:
        return torch.cuda.stream(torch.cuda.default_stream(tensor.device))
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, tensor.device))
