"""Client.serve(): runs a Python function on the batches that the extension gathers."""

from __future__ import annotations

import importlib
import traceback
import warnings
from collections.abc import Callable
from typing import Any, Literal

from bufsrv import _core
from bufsrv._errors import InvalidArgument
from bufsrv._messages import ERROR, ColumnError, Message, Receiver, encode, has_arrays

Framework = Literal["torch", "numpy", "cupy", "jax"]


def _failure(error: BaseException) -> Message:
    """Its traceback starts at the first frame that is not bufsrv's."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return ERROR, [], text.encode(errors="backslashreplace")


def _reply(result: object) -> Message:
    """For an item of a list, which fails its own call alone."""
    if isinstance(result, BaseException):
        return _failure(result)
    try:
        return encode(result, "the reply")[0]
    except Exception as error:
        return _failure(error)


class _Handler:
    """Each method takes the requests of that many calls.

    It returns a list of replies, or one message for all the calls.
    """

    def __init__(self, function: Callable[[Any], Any], framework: Framework) -> None:
        self._function, self._decode = function, Receiver(framework).decode

    def single(self, requests: list[Message], calls: int) -> Message:
        try:
            return encode(self._function(self._decode(requests[0])), "the reply")[0]
        except Exception as error:
            return _failure(error)

    def listed(self, requests: list[Message], calls: int) -> Message | list[Message]:
        try:
            results = self._function([self._decode(each) for each in requests])
            if not isinstance(results, (list, tuple)):
                raise InvalidArgument(
                    "with stack=False the function must return a list with a reply for each call,"
                    f" not a {type(results).__name__}"
                )
        except Exception as error:
            return _failure(error)
        return list(map(_reply, results))

    def stacked(self, requests: list[Message], calls: int) -> Message | list[Message]:
        try:
            result = self._function(self._decode(requests[0], is_stacked=True))
            if type(result) is list and not has_arrays(result):
                return list(map(_reply, result))
            return encode(result, "the reply", calls)[0]
        except ColumnError as error:
            warnings.warn(
                "a stacked result has a list with as many items as the batch has calls, and only"
                " arrays are split; so those calls are run again singly. Return an array, or for a"
                " value that is the same in each reply, a tuple",
                RuntimeWarning,
                stacklevel=3,
            )
            return _failure(error)
        except Exception as error:
            return _failure(error)


def serve(
    client: _core.Client,
    name: str,
    function: Callable[[Any], Any],
    max_batch: int | None,
    max_wait: float,
    stack: bool,
    framework: Framework,
    device: Any,
    trusted: bool,
) -> None:
    if not callable(function):
        raise InvalidArgument(f"serve takes a function, not a {type(function).__name__}")
    if framework not in ("torch", "numpy", "cupy", "jax"):
        raise InvalidArgument(
            f"serve: the framework {framework!r} is unknown; use 'torch', 'numpy', 'cupy' or 'jax'"
        )
    if device is None:
        device = {"numpy": "cpu", "cupy": "cuda"}.get(framework)
    elif framework == ("cupy" if str(device) == "cpu" else "numpy"):
        raise InvalidArgument(f"serve: {framework} has no arrays on {str(device)!r}")
    try:
        importlib.import_module(framework)
    except ImportError as error:
        raise InvalidArgument(
            f"serve: {error}; install it, or name another, such as framework='numpy'"
        ) from error
    handler = _Handler(function, framework)
    handle = handler.single if max_batch is None else handler.stacked if stack else handler.listed
    _core.serve(client, name, handle, max_batch, max_wait, stack, device, trusted)
