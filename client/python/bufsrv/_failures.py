"""Says which exceptions are failures of a writer, a reader or a frame."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

from bufsrv._errors import EndOfStream

# The failures from before an endpoint was opened or a frame received: the exception that the thread
# was handling, and whether the program had had an uncaught one.
Earlier = tuple[BaseException | None, bool]

_has_crashed = False


def fails_frame(error: BaseException | None) -> bool:
    return error is not None and not isinstance(
        error, (StopIteration, StopAsyncIteration, EndOfStream)
    )


def fails_writer(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return not (error.code is None or (isinstance(error.code, int) and error.code == 0))
    return fails_frame(error)


def fails_reader(error: BaseException | None, reader_key: object) -> bool:
    """A reader's own WriterLost and Timeout, which carry its `reader_key`, are not its failures."""
    return fails_frame(error) and getattr(error, "_reader_key", None) is not reader_key


def has_crashed() -> bool:
    """Whether the program has had an uncaught exception."""
    return _has_crashed or vars(sys).get("last_value") is not None  # getattr() is slower.


def note_exit() -> None:
    """Keeps has_crashed() right for finalizers, which run after Python has cleared `sys`."""
    global _has_crashed
    _has_crashed = has_crashed()


def so_far() -> Earlier:
    return sys.exc_info()[1], has_crashed()


def is_failing(earlier: Earlier, fails: Callable[[BaseException], bool]) -> bool:
    """Whether this thread is handling an exception that `fails`, and that began after `earlier`.

    A program's exit handlers and finalizers count as handling its uncaught exception.
    """
    error, crashed = so_far()
    if crashed and not earlier[1] and _is_exiting():
        return True
    return error is not None and fails(error) and not _is_or_precedes(error, earlier[0])


def _is_exiting() -> bool:
    main = threading.main_thread()
    return threading.get_ident() == main.ident and not main.is_alive()


def _is_or_precedes(error: BaseException, later: BaseException | None) -> bool:
    seen = set()
    while later is not None and later is not error and id(later) not in seen:
        seen.add(id(later))
        later = later.__context__
    return later is error
