"""Client.serve(): runs a Python function on the batches that the extension gathers."""

from __future__ import annotations

import functools
import importlib
import inspect
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from bufsrv import _core
from bufsrv._errors import InvalidArgument
from bufsrv._messages import ERROR, DoubtfulList, Message, Receiver, encode, has_arrays

Framework = Literal["torch", "numpy", "cupy", "jax"]
_Results = TypeVar("_Results")


def _failure(error: BaseException) -> Message:
    """Its traceback starts at the first frame that is not bufsrv's."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return ERROR, [], text.encode(errors="backslashreplace")


def _guarded(step: Callable[..., _Results], *arguments: Any) -> _Results | Message:
    """Whatever the step raises fails its calls, except what is meant to end the process."""
    try:
        return step(*arguments)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        return _failure(error)


def _reply(result: object) -> Message:
    return encode(result, "the reply")[0]


def _replies(results: Sequence[object]) -> list[Message]:
    """An item that is an exception, or cannot be sent, fails its own call alone."""
    return [
        _failure(each) if isinstance(each, BaseException) else _guarded(_reply, each)
        for each in results
    ]


class _Handler:
    """Each method takes the requests of that many calls.

    It returns a list of replies, or one message for all the calls.
    """

    def __init__(self, function: Callable[[Any], Any], framework: Framework) -> None:
        self._function, self._decode = function, Receiver(framework).decode

    def single(self, requests: list[Message], calls: int) -> Message:
        return _reply(self._function(self._decode(requests[0])))

    def listed(self, requests: list[Message], calls: int) -> list[Message]:
        results = self._function(list(map(self._decode, requests)))
        if not isinstance(results, (list, tuple)):
            raise InvalidArgument(
                "with stack=False the function must return a list with a reply for each call,"
                f" not a {type(results).__name__}"
            )
        return _replies(results)

    def stacked(self, requests: list[Message], calls: int) -> Message | list[Message]:
        result = self._function(self._decode(requests[0], is_stacked=True))
        if type(result) is list and not has_arrays(result):
            return _replies(result)
        try:
            message, first = encode(result, "the reply", calls)
        except DoubtfulList:
            warnings.warn(
                "a list in a stacked result may have an item for each call, and only arrays are"
                " split; so those calls are run again singly. Return an array with a row for each"
                " call, or a tuple if every reply is to have all the items",
                RuntimeWarning,
                stacklevel=4,
            )
            raise
        was_stacked = bool(requests[0][1])
        if first is None and result is not None and was_stacked:
            raise InvalidArgument(
                f"the function has returned a {type(result).__name__} with no array, which cannot"
                " be split; return an array with a row for each call, or a list of their replies"
            )
        return message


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
    if inspect.iscoroutinefunction(function):
        raise InvalidArgument(
            "serve takes a plain function, not an async one; call asyncio.run in it"
        )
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
    guarded = functools.partial(_guarded, handle)
    _core.serve(client, name, guarded, max_batch, max_wait, stack, device, trusted)
