"""The calls that need no daemon."""

from typing import Any, Literal

from bufsrv import _core
from bufsrv._array import Array
from bufsrv._errors import InvalidArgument
from bufsrv._imports import import_array, import_operand
from bufsrv._streams import handle_of

Rounding = Literal["trunc", "nearest"]


def pack_conversion(scale: Any, offset: Any, axis: int | None, rounding: Rounding) -> object:
    """The options of a conversion, as the extension reads them."""
    if scale is None and offset is None and axis is None and rounding == "trunc":
        return None
    words = "a scale or offset", "one number per index, and name the `axis`"
    return flat_numbers(scale, *words), flat_numbers(offset, *words), axis, rounding


def flat_numbers(values: Any, what: str, wanted: str) -> object:
    """Turns an array into a number or a list. `what` and `wanted` are for the error."""
    if isinstance(values, Array):
        values = values.numpy()
    if getattr(values, "ndim", 0) > 1:
        raise InvalidArgument(
            f"{what} of the shape {tuple(values.shape)} is not flat; give {wanted}"
        )
    return values.tolist() if hasattr(values, "tolist") else values


def view(obj: Any, stream: Any = None) -> Array:
    """Wraps any array without a copy, once the GPU work that `stream` names has ended.

    It takes DLPack, the CUDA Array Interface and the buffer protocol, and keeps `obj` alive.
    """
    handle = handle_of(stream)
    array = import_array(obj, handle).alias()
    array.follow(handle, None)  # waits for the stream
    return Array._of(array)


def copy(
    src: Any,
    dst: Any,
    *,
    scale: Any = None,
    offset: Any = None,
    axis: int | None = None,
    rounding: Rounding = "trunc",
    stream: Any = None,
) -> None:
    """Converts `src * scale + offset` into `dst`, in this process.

    It returns when the work is done. But given a `stream` and two arrays on one GPU, it only
    queues the work there.
    """
    handle = handle_of(stream)
    source, target = import_operand(src, handle, may_copy=True), import_operand(dst, handle)
    _core.copy(source, target, pack_conversion(scale, offset, axis, rounding), handle)
